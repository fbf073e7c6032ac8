package region

import "math/rand/v2"

// An index is a set of Buffers that do not overlap, ordered by address. The nil index is empty.
//
// It is a treap that never changes: an update copies one path, of logarithmic length, and shares the rest. So a
// look-up needs no lock.
type index struct {
	buffer      *Buffer
	start       uintptr // of the Buffer's memory
	priority    uint64  // random, and no lower than any below it, which keeps the tree shallow
	left, right *index
}

// floor returns the last Buffer that starts at or before addr, or nil.
func (x *index) floor(addr uintptr) (found *Buffer) {
	for x != nil {
		if addr < x.start {
			x = x.left
		} else {
			found, x = x.buffer, x.right
		}
	}
	return found
}

// with returns x and b.
func (x *index) with(b *Buffer) *index {
	leaf := &index{buffer: b, start: Address(b.mem), priority: rand.Uint64()}
	before, after := x.split(leaf.start)
	return before.join(leaf).join(after)
}

// without returns x less b.
func (x *index) without(b *Buffer) *index {
	before, rest := x.split(Address(b.mem))
	_, after := rest.split(Address(b.mem) + 1)
	return before.join(after)
}

// split returns the Buffers that start before addr, and the others.
func (x *index) split(addr uintptr) (before, rest *index) {
	if x == nil {
		return nil, nil
	}
	if x.start < addr {
		before, rest = x.right.split(addr)
		return x.over(x.left, before), rest
	}
	before, rest = x.left.split(addr)
	return before, x.over(rest, x.right)
}

// join returns x and y, all of which comes after x.
func (x *index) join(y *index) *index {
	switch {
	case x == nil:
		return y
	case y == nil:
		return x
	case x.priority > y.priority:
		return x.over(x.left, x.right.join(y))
	}
	return y.over(x.join(y.left), y.right)
}

// over returns the root of x with the given children.
func (x *index) over(left, right *index) *index {
	if left == x.left && right == x.right {
		return x
	}
	return &index{buffer: x.buffer, start: x.start, priority: x.priority, left: left, right: right}
}
