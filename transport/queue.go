package transport

import (
	"math/bits"
	"sort"

	"github.com/valyala/bytebufferpool"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
)

const (
	// A write of lendWrites bytes or more is copied into a lent send buffer; smaller ones may coalesce instead. A frame
	// of lendFrames bytes or more stays in its receive buffer until it is read.
	lendWrites = rawconn.MinLoan
	lendFrames = 4 << 10
	// piece bounds what a Read or a Write copies under the lock at a time, and so how long a completion handler may
	// wait for the lock.
	piece = 256 << 10
	// lendBehind is the most owned bytes that a lent run may queue behind. Behind more it would get stuck again and
	// again, and each time the whole queue would be copied to free its buffer.
	lendBehind = 4 << 20
)

// A streamQueue holds one direction's bytes, in order. Large runs of them may lie in buffers that the link has lent,
// which saves a copy. All other bytes are in a byteQueue, which the Conn owns.
type streamQueue struct {
	len   int
	owned byteQueue
	lent  fifo.Queue[lentRun]

	// front is the position of the first byte in the stream, and ownedFront that of the first owned byte among the
	// owned ones. Only lent runs refer to positions, so these advance only while there are any.
	front, ownedFront int64
	aged              bool // the first run was already there at the last tick
}

// A lentRun is bytes in a lent buffer, with a hold on it. The first may be partly dropped.
type lentRun struct {
	loan    *link.Loan
	data    []byte
	frame   []byte // outbound only: room for a header, and then data
	at      int64  // the position of data
	ownedAt int64  // the position, among the owned bytes, of the first that follows the run
}

func (r *lentRun) end() int64 { return r.at + int64(len(r.data)) }

func (q *streamQueue) push(p []byte) {
	q.owned.push(p)
	q.len += len(p)
}

// pushLent takes over a hold on loan, in which data lies.
func (q *streamQueue) pushLent(loan *link.Loan, data, frame []byte) {
	q.lent.Push(lentRun{loan, data, frame, q.front + int64(q.len), q.ownedFront + int64(q.owned.len)})
	q.len += len(data)
}

// pushFrame adds the payload of an outbound frame that lies in loan, with a hold of its own.
func (q *streamQueue) pushFrame(loan *link.Loan, frame []byte) {
	loan.Hold()
	q.pushLent(loan, frame[codec.FrameHeaderSize:], frame)
}

// locate returns how many bytes from offset on are all owned, or all in one lent run. In the latter case
// it returns the run, and otherwise their offset among the owned bytes.
func (q *streamQueue) locate(offset int) (n int, run *lentRun, ownedOffset int) {
	runs, at := q.lent.All(), q.front+int64(offset)
	i := 0
	if offset > 0 {
		i = sort.Search(len(runs), func(i int) bool { return runs[i].end() > at })
	}
	if i == len(runs) {
		n = q.len - offset
		return n, nil, q.owned.len - n
	}
	run = &runs[i]
	if run.at <= at {
		return int(run.end() - at), run, 0
	}
	n = int(run.at - at)
	return n, nil, int(run.ownedAt-q.ownedFront) - n
}

// peek copies bytes from offset on into p, and returns how many.
func (q *streamQueue) peek(p []byte, offset int) int {
	if q.lent.Len() == 0 {
		return q.owned.peek(p, offset)
	}
	p = p[:min(len(p), q.len-offset)]
	for done := 0; done < len(p); {
		n, run, ownedOffset := q.locate(offset + done)
		if run != nil {
			done += copy(p[done:], run.data[len(run.data)-n:])
		} else {
			done += q.owned.peek(p[done:min(done+n, len(p))], ownedOffset)
		}
	}
	return len(p)
}

// drop removes the first n bytes.
func (q *streamQueue) drop(n int) {
	for n > 0 && q.lent.Len() > 0 {
		n -= q.dropStretch(n)
	}
	q.owned.drop(n)
	q.len -= n
}

// dropStretch removes up to most bytes that are all owned or all in one run, and returns how many.
func (q *streamQueue) dropStretch(most int) int {
	left, run, _ := q.locate(0)
	n := min(left, most)
	switch {
	case run == nil:
		q.owned.drop(n)
		q.ownedFront += int64(n)
	case n == left:
		q.lent.Pop().loan.Release()
		q.aged = false
	}
	q.front += int64(n)
	q.len -= n
	return n
}

func (q *streamQueue) pop(p []byte) int {
	n := q.peek(p, 0)
	q.drop(n)
	return n
}

// putBack puts taken, whose buffer it takes over, in front of the queue.
func (q *streamQueue) putBack(taken byteQueue) {
	q.copyLent()
	first, second := q.owned.spans(0, q.len)
	taken.push(first)
	taken.push(second)
	q.release()
	q.owned, q.len = taken, taken.len
}

// copyLent copies the lent runs into the Conn's own memory, and gives their buffers back.
func (q *streamQueue) copyLent() {
	if q.lent.Len() == 0 {
		return
	}
	all := byteQueue{buf: getBuffer(q.len)}
	all.len = q.peek(all.buf.B, 0)
	q.release()
	q.owned, q.len = all, all.len
}

// copyLentIfStuck calls copyLent if the first run has been there since the last tick. A stopped reader or a silent peer
// must not keep buffers that other links need.
func (q *streamQueue) copyLentIfStuck() {
	if q.aged {
		q.copyLent()
	}
	q.aged = q.lent.Len() > 0
}

// release empties the queue and gives its buffers back.
func (q *streamQueue) release() {
	for _, run := range q.lent.All() {
		run.loan.Release()
	}
	q.owned.release()
	*q = streamQueue{}
}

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

// spans returns up to n bytes from offset on. They are in two parts if they wrap around the buffer's end.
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
		q.start = 0 // reuse the part that is in the cache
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
