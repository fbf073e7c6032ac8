package soft

import (
	"time"

	"github.com/goxprt/xprt/verbs"
)

// readLag is how long a device with OvertakenReads holds back an answered Read.
const readLag = 2 * time.Millisecond

// heldReads are the Reads whose answers wait in their landing buffers, while later requests
// complete. They are under sq.mu.
type heldReads struct {
	reads    []heldRead
	timer    *time.Timer // runs while there are any
	reported uint32      // queue position of the newest completion
}

type heldRead struct {
	sendWQE
	position uint32
}

// holdReadLocked takes the oldest request, an answered Read, out of the send queue.
func (q *qp) holdReadLocked(e *sendWQE, position uint32) {
	h := &q.sq.held
	h.reads = append(h.reads, heldRead{*e, position})
	if h.timer == nil {
		h.timer = time.AfterFunc(readLag, q.placeHeldReads)
	}
}

// placeHeldReads ends the held Reads, but not before the completions that overtook them have been
// polled: a slow poller must see the fault too.
func (q *qp) placeHeldReads() {
	defer q.settle()
	q.sq.mu.Lock()
	defer q.sq.mu.Unlock()
	h := &q.sq.held
	switch {
	case q.failed.Load():
		return
	case int32(h.reported-h.reads[0].position) > 0 && h.reported != q.polled.sends.Load():
		h.timer.Reset(readLag)
		return
	}
	h.timer = nil
	for len(h.reads) > 0 {
		e := &h.reads[0].sendWQE
		g, ok := q.pinBuf(e)
		if !ok {
			q.fail()
			q.completeHeldLocked(verbs.StatusLocalProtection)
			return
		}
		copy(e.buf, e.landing)
		g.unpin()
		q.completeHeldLocked(verbs.StatusOK)
	}
}

// completeHeldLocked ends the oldest held Read.
func (q *qp) completeHeldLocked(status verbs.Status) {
	h := &q.sq.held
	r := h.reads[0]
	h.reads = h.reads[1:]
	if status == verbs.StatusOK && r.flags&verbs.SendSignaled == 0 {
		return
	}
	if int32(r.position-h.reported) > 0 { // slots that were freed stay free
		h.reported = r.position
	}
	q.cq.add(q, r.id, status, 0, h.reported, false)
}

// drop forgets the Reads of a closed queue pair.
func (h *heldReads) drop() {
	if h.timer != nil {
		h.timer.Stop()
	}
	*h = heldReads{}
}
