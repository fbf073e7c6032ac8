package recvpool

import "math"

// none stands in for the number of a buffer.
const none = math.MaxUint32

// A Borrowed is a registered buffer that a pool has from an [Allocator].
type Borrowed interface {
	Bytes() []byte
	LKey() uint32
	Return()
}

// An Allocator returns a buffer for a pool to borrow, or nil if it has none. It must not block.
type Allocator func() Borrowed

type buffer struct {
	mem      []byte
	lkey     uint32
	serial   uint64   // of its posting on an SRQ; 0 unless the device owns it
	borrowed Borrowed // nil unless it is an Allocator's
}

// A table numbers buffers. It reuses the numbers of those that have been given back, so it grows only with their count.
type table struct {
	buffers []buffer // by number
	vacant  []uint32
}

func (t *table) count() int { return len(t.buffers) - len(t.vacant) }

func (t *table) add(b buffer) (number uint32) {
	if n := len(t.vacant); n > 0 {
		number, t.vacant = t.vacant[n-1], t.vacant[:n-1]
		t.buffers[number] = b
		return number
	}
	t.buffers = append(t.buffers, b)
	return uint32(len(t.buffers) - 1)
}

// giveBack returns a borrowed buffer to its Allocator.
func (t *table) giveBack(number uint32) {
	t.buffers[number].borrowed.Return()
	t.buffers[number] = buffer{}
	t.vacant = append(t.vacant, number)
}
