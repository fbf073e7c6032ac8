package transport

import (
	"math/bits"

	"github.com/valyala/bytebufferpool"
)

const minBufferBits = 10

// pools holds buffers by size, a power of two, so that a few bytes never pin a large one.
var pools [bits.UintSize]bytebufferpool.Pool

// getBuffer returns a buffer whose length is the first power of two that holds n bytes.
func getBuffer(n int) *bytebufferpool.ByteBuffer {
	class := max(minBufferBits, bits.Len(uint(max(n, 1)-1)))
	b := pools[class].Get()
	if cap(b.B) < 1<<class {
		b.B = make([]byte, 1<<class)
	}
	b.B = b.B[:1<<class]
	return b
}

// putBuffer takes back a buffer from getBuffer, at its full length.
func putBuffer(b *bytebufferpool.ByteBuffer) { pools[bits.Len(uint(len(b.B)-1))].Put(b) }

// A byteQueue is a queue of bytes in a pooled buffer. It is outside registered memory, so what it holds
// outlives links and devices. Its users bound its length.
type byteQueue struct {
	buf   *bytebufferpool.ByteBuffer
	start int
	len   int
}

func (q *byteQueue) push(p []byte) {
	if len(p) == 0 {
		return
	}
	if q.buf == nil || q.len+len(p) > len(q.buf.B) {
		q.grow(len(p))
	}
	b := q.buf.B
	at := (q.start + q.len) & (len(b) - 1)
	q.len += len(p)
	if n := copy(b[at:], p); n < len(p) {
		copy(b, p[n:])
	}
}

func (q *byteQueue) grow(more int) {
	larger := getBuffer(q.len + more)
	n := q.peek(larger.B, 0)
	q.release()
	q.buf, q.len = larger, n
}

// size returns the memory that the queue holds.
func (q *byteQueue) size() int {
	if q.buf == nil {
		return 0
	}
	return len(q.buf.B)
}

// spans returns up to n bytes from offset on, in two parts.
func (q *byteQueue) spans(offset, n int) (first, second []byte) {
	n = min(n, q.len-offset)
	if n <= 0 {
		return nil, nil
	}
	b := q.buf.B
	first = b[(q.start+offset)&(len(b)-1):]
	first = first[:min(n, len(first))]
	return first, b[:n-len(first)]
}

// peek copies bytes from offset on into p, and returns how many.
func (q *byteQueue) peek(p []byte, offset int) int {
	first, second := q.spans(offset, len(p))
	n := copy(p, first)
	return n + copy(p[n:], second)
}

// drop removes the first n bytes.
func (q *byteQueue) drop(n int) {
	q.len -= n
	if q.len == 0 {
		q.start = 0 // stay in the warm part
	} else {
		q.start = (q.start + n) & (len(q.buf.B) - 1)
	}
}

// release empties the queue and gives its buffer back.
func (q *byteQueue) release() {
	if q.buf != nil {
		putBuffer(q.buf)
	}
	*q = byteQueue{}
}
