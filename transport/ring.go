package transport

import (
	"math/bits"

	"github.com/valyala/bytebufferpool"
)

const minRingBits = 10

// pools holds buffers by size, a power of two, so that a few bytes never pin a large one.
var pools [bits.UintSize]bytebufferpool.Pool

// getBuffer returns a buffer whose length is the first power of two that holds n bytes.
func getBuffer(n int) *bytebufferpool.ByteBuffer {
	class := max(minRingBits, bits.Len(uint(max(n, 1)-1)))
	b := pools[class].Get()
	if cap(b.B) < 1<<class {
		b.B = make([]byte, 1<<class)
	}
	b.B = b.B[:1<<class]
	return b
}

// putBuffer takes back a buffer from getBuffer, at its full length.
func putBuffer(b *bytebufferpool.ByteBuffer) { pools[bits.Len(uint(len(b.B)-1))].Put(b) }

// A ring is a queue of bytes in a pooled buffer. It is outside registered memory, so what it holds
// outlives links and devices. Its users bound its length.
type ring struct {
	buf   *bytebufferpool.ByteBuffer
	start int
	len   int
}

func (r *ring) push(p []byte) {
	if len(p) == 0 {
		return
	}
	if r.buf == nil || r.len+len(p) > len(r.buf.B) {
		larger := getBuffer(r.len + len(p))
		n := r.peek(larger.B, 0)
		r.release()
		r.buf, r.len = larger, n
	}
	b := r.buf.B
	n := copy(b[(r.start+r.len)&(len(b)-1):], p)
	copy(b, p[n:])
	r.len += len(p)
}

// size returns the memory that the ring holds.
func (r *ring) size() int {
	if r.buf == nil {
		return 0
	}
	return len(r.buf.B)
}

// spans returns up to n bytes from offset on, in two parts.
func (r *ring) spans(offset, n int) (first, second []byte) {
	if n = min(n, r.len-offset); n <= 0 {
		return nil, nil
	}
	b := r.buf.B
	first = b[(r.start+offset)&(len(b)-1):]
	first = first[:min(n, len(first))]
	return first, b[:n-len(first)]
}

// peek copies bytes from offset on into p, and returns how many.
func (r *ring) peek(p []byte, offset int) int {
	first, second := r.spans(offset, len(p))
	n := copy(p, first)
	return n + copy(p[n:], second)
}

// drop removes the first n bytes.
func (r *ring) drop(n int) {
	if r.len -= n; r.len == 0 {
		r.start = 0 // stay in the warm part
	} else {
		r.start = (r.start + n) & (len(r.buf.B) - 1)
	}
}

func (r *ring) pop(p []byte) int {
	n := r.peek(p, 0)
	r.drop(n)
	return n
}

// release empties the ring and gives its buffer back.
func (r *ring) release() {
	if r.buf != nil {
		putBuffer(r.buf)
	}
	*r = ring{}
}
