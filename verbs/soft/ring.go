package soft

import "math/bits"

// A ring is a FIFO that grows as it fills, so that a deep queue costs only what it has held.
type ring[T any] struct {
	buf     []T // its length is zero or a power of two
	head, n uint32
}

func (r *ring[T]) len() int { return int(r.n) }

// at returns the i-th oldest element, valid until the next push.
func (r *ring[T]) at(i int) *T { return &r.buf[(int(r.head)+i)&(len(r.buf)-1)] }

// push appends an element for the caller to fill. It still holds its old value, whose buffers can be
// reused.
func (r *ring[T]) push() *T {
	if int(r.n) == len(r.buf) {
		r.reserve(1)
	}
	r.n++
	return r.at(int(r.n) - 1)
}

func (r *ring[T]) pop() {
	r.head++
	r.n--
}

// reserve makes room for n more elements.
func (r *ring[T]) reserve(n int) {
	if n += r.len(); n <= len(r.buf) {
		return
	}
	buf := make([]T, 1<<bits.Len(uint(n-1)))
	for i := range r.len() {
		buf[i] = *r.at(i)
	}
	r.buf, r.head = buf, 0
}
