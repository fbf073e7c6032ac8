package soft

import (
	"fmt"

	"github.com/goxprt/xprt/verbs"
)

var (
	errSendFull = fmt.Errorf("soft: the send queue frees a slot only when a completion is polled: %w", verbs.ErrQueueFull)
	errLatePost = invalid("this device refuses work for a queue pair in the error state")
	errNotReady = invalid("cannot send on a queue pair that is not connected yet")
)

// A sendWQE is a send work request that has not completed.
type sendWQE struct {
	id         uint64
	buf        []byte
	landing    []byte // where a Read's answer goes: buf, unless the device has OvertakenReads
	addr       uint64
	lkey, rkey uint32
	op         verbs.Opcode
	flags      verbs.SendFlags
	access     verbs.Access
	status     verbs.Status // a failure that waits for earlier requests to complete
	window     *window
	region     *region
	inline     *[maxInline]byte // stays with the slot
}

type sendQueue struct {
	workQueue
	wqes     ring[sendWQE]
	sent     int // the oldest wqes, which have run but wait for a Read at the front
	maxReads int
	ready    bool
	repeated bool // a flush, with RepeatedFlush
	held     heldReads
}

func (q *qp) PostSend(wrs []verbs.SendWR) (int, error) {
	sq := &q.sq
	sq.mu.Lock()
	n, err := q.queueSendsLocked(wrs)
	if n > 0 && !q.failed.Load() {
		if q.heard.Load() {
			q.link.transmitLocked()
		} else {
			q.failSendLocked(verbs.StatusOther) // the accepting side spoke first
		}
	}
	// Inline data that has not left yet must outlive the caller's buffer.
	for i := max(sq.sent, sq.wqes.len()-n); i < sq.wqes.len(); i++ {
		if e := sq.wqes.at(i); e.flags&verbs.SendInline != 0 {
			if e.inline == nil {
				e.inline = new([maxInline]byte)
			}
			e.buf = e.inline[:copy(e.inline[:], e.buf)]
		}
	}
	sq.mu.Unlock()
	q.settle()
	return n, err
}

func (q *qp) queueSendsLocked(wrs []verbs.SendWR) (n int, err error) {
	sq := &q.sq
	strand := false
	if q.failed.Load() {
		if strand, err = q.admitLate(); err != nil {
			return 0, err
		}
	} else if !sq.ready {
		return 0, errNotReady
	}
	for i := range wrs {
		wr := &wrs[i]
		if sq.posted-q.polled.sends.Load() >= sq.depth {
			return i, errSendFull
		}
		if err := q.checkSend(wr); err != nil {
			return i, err
		}
		e := sq.wqes.push()
		e.id, e.buf, e.addr, e.lkey, e.rkey = wr.ID, wr.Buf, wr.RemoteAddr, wr.LKey, wr.RKey
		e.op, e.flags, e.status = wr.Op, wr.Flags, verbs.StatusOK
		switch {
		case wr.Op == verbs.OpBind:
			e.window, e.region, e.access = wr.Bind.Window.(*window), wr.Bind.Region.(*region), wr.Bind.Access
		case wr.Op == verbs.OpRead && q.dev.traits.OvertakenReads:
			e.landing = make([]byte, len(wr.Buf))
		case wr.Op == verbs.OpRead:
			e.landing = wr.Buf
		}
		sq.posted++
		if strand {
			sq.stranded++
		}
	}
	return len(wrs), nil
}

// checkSend refuses malformed requests. Keys are checked only when the request runs.
func (q *qp) checkSend(wr *verbs.SendWR) error {
	if wr.Flags&verbs.SendInline != 0 {
		if wr.Op != verbs.OpSend && wr.Op != verbs.OpWrite {
			return invalid("only a Send or a Write can be inline")
		}
		if len(wr.Buf) > q.maxInline {
			return invalid("%d bytes inline, but the queue pair allows %d", len(wr.Buf), q.maxInline)
		}
	}
	switch wr.Op {
	case verbs.OpSend, verbs.OpWrite:
	case verbs.OpRead:
		if len(wr.Buf) == 0 {
			return invalid("a Read needs a buffer")
		}
	case verbs.OpBind:
		if wr.Bind == nil {
			return invalid("OpBind needs a Bind")
		}
		_, isWindow := wr.Bind.Window.(*window)
		_, isRegion := wr.Bind.Region.(*region)
		if !isWindow || !isRegion {
			return invalid("OpBind needs a window and a region of this device")
		}
		return nil
	case verbs.OpInvalidate:
		return nil
	default:
		return invalid("unknown opcode %d", wr.Op)
	}
	if len(wr.Buf) > maxMessage {
		return invalid("%d bytes in one request, but the limit is %d", len(wr.Buf), maxMessage)
	}
	return nil
}

// pinBuf pins the local memory of a Send, Write or Read. The grant is nil if it needs none.
func (q *qp) pinBuf(e *sendWQE) (g *grant, ok bool) {
	if len(e.buf) == 0 || e.flags&verbs.SendInline != 0 {
		return nil, true
	}
	var need verbs.Access
	if e.op == verbs.OpRead {
		need = verbs.AccessLocalWrite
	}
	g = q.pd.pinLocal(e.lkey, e.buf, need)
	return g, g != nil
}

// completeSendLocked ends the oldest request.
func (q *qp) completeSendLocked(status verbs.Status) {
	sq := &q.sq
	e := sq.wqes.at(0)
	sq.wqes.pop()
	sq.sent = max(sq.sent-1, 0)
	switch position := sq.posted - sq.wqes.n; {
	case e.op == verbs.OpRead && status == verbs.StatusOK && q.dev.traits.OvertakenReads:
		q.holdReadLocked(e, position)
	case status != verbs.StatusOK || e.flags&verbs.SendSignaled != 0:
		sq.held.reported = position
		q.cq.add(q, e.id, status, 0, position, false)
	}
	e.buf, e.landing = nil, nil
}

// failSendLocked fails the queue pair, and blames the oldest request if there is one.
func (q *qp) failSendLocked(status verbs.Status) {
	q.fail()
	if q.sq.wqes.len() > q.sq.stranded {
		q.completeSendLocked(status)
	}
}

// flushSends reports whether flushes of the queue wait to be polled.
func (q *qp) flushSends() bool {
	sq := &q.sq
	sq.mu.Lock()
	defer sq.mu.Unlock()
	for len(sq.held.reads) > 0 {
		q.completeHeldLocked(verbs.StatusFlushed)
	}
	for sq.wqes.len() > sq.stranded {
		id, op := sq.wqes.at(0).id, sq.wqes.at(0).op
		q.completeSendLocked(verbs.StatusFlushed)
		sq.flushing, sq.flushed = true, sq.posted-sq.wqes.n
		if op == verbs.OpRead && q.dev.traits.RepeatedFlush && !sq.repeated {
			sq.repeated = true
			q.cq.add(q, id, verbs.StatusFlushed, 0, sq.flushed, false)
		}
	}
	return sq.flushesWaiting(&q.polled.sends)
}
