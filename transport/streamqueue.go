package transport

import (
	"sort"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
)

// A streamQueue holds one direction's bytes. Large runs of them may lie in buffers that the link has lent, where
// the device reads or wrote them. All others are in a byteQueue, and so are those too after own.
type streamQueue struct {
	len   int
	owned byteQueue
	lent  fifo.Queue[lentRun]

	// The positions of the first byte and of the first owned one. They advance only while there are
	// lent runs, which are all that refer to them.
	front, ownedFront int64
	aged              bool // the first run was there at the last look
}

// A lentRun is bytes in a lent buffer, with a hold on it. The first may be partly dropped.
type lentRun struct {
	loan    *link.Loan
	data    []byte
	frame   []byte // on the way out: room for a header, and then data
	at      int64  // the position of data
	ownedAt int64  // of the first owned byte behind it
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
	q.own()
	first, second := q.owned.spans(0, q.len)
	taken.push(first)
	taken.push(second)
	q.release()
	q.owned, q.len = taken, taken.len
}

// own copies the lent runs, and gives their buffers back.
func (q *streamQueue) own() {
	if q.lent.Len() == 0 {
		return
	}
	all := byteQueue{buf: getBuffer(q.len)}
	all.len = q.peek(all.buf.B, 0)
	q.release()
	q.owned, q.len = all, all.len
}

// ownIfStuck does that if the first run has been there since the last call.
func (q *streamQueue) ownIfStuck() {
	if q.aged {
		q.own()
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
