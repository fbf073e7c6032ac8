package soft

import (
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A memLink runs each request in the goroutine that posts it, with one copy. Only a Send that
// finds no receive stays queued, for the peer's next PostRecv to run.
type memLink struct {
	q    *qp
	peer atomic.Pointer[memLink] // nil until connected
	down atomic.Bool             // disconnected
}

func (l *memLink) transmitLocked() {
	q := l.q
	for q.sq.wqes.len() > 0 && !q.failed.Load() {
		status, done := l.run(q.sq.wqes.at(0))
		switch {
		case !done:
			return
		case status == verbs.StatusOK:
			q.completeSendLocked(status)
		default:
			q.failSendLocked(status)
		}
	}
}

func (l *memLink) run(e *sendWQE) (status verbs.Status, done bool) {
	q := l.q
	if e.op == verbs.OpBind || e.op == verbs.OpInvalidate {
		return q.runLocal(e), true
	}
	peer := l.peer.Load()
	if peer == nil || l.down.Load() && !q.dev.traits.LateSuccess {
		return verbs.StatusRetryExceeded, true
	}
	mk, ok := q.acquireBuf(e)
	if !ok {
		return verbs.StatusLocalProtection, true
	}
	peer.q.rq.mu.Lock()
	status, done = peer.respondLocked(e)
	peer.q.rq.mu.Unlock()
	mk.release()
	return status, done
}

// respondLocked serves the peer's request, under rq.mu. A Send is not done while it waits for a
// receive.
func (l *memLink) respondLocked(e *sendWQE) (status verbs.Status, done bool) {
	q := l.q
	if q.failed.Load() {
		t := &q.dev.traits
		if t.LoseSRQRecv && t.NoLastWQE && e.op == verbs.OpSend && q.srq != nil && !q.closed.Load() {
			q.srq.take(q, false)
		}
		return verbs.StatusRetryExceeded, true
	}
	q.allowSending()
	if e.op == verbs.OpSend {
		r, status := q.claimRecvLocked(len(e.buf))
		if r == nil {
			return status, status != verbs.StatusOK
		}
		mk := q.acquireRecvLocked(r)
		if mk == nil {
			return verbs.StatusOther, true
		}
		copy(r.buf, e.buf)
		mk.release()
		q.completeRecvLocked(verbs.StatusOK, len(e.buf))
		return verbs.StatusOK, true
	}

	need := verbs.AccessRemoteWrite
	switch {
	case e.op == verbs.OpRead && q.rq.maxReads == 0:
		q.fail()
		return verbs.StatusRemoteInvalid, true
	case e.op == verbs.OpRead:
		need = verbs.AccessRemoteRead
	case len(e.buf) == 0:
		return verbs.StatusOK, true
	}
	mk, mem := q.acquireRemote(e.rkey, e.addr, len(e.buf), need)
	switch {
	case mk == nil:
		q.fail()
		return verbs.StatusRemoteAccess, true
	case e.op == verbs.OpRead:
		copy(e.readDst, mem)
	default:
		copy(mem, e.buf)
	}
	mk.release()
	return verbs.StatusOK, true
}

// retry runs this side's waiting requests.
func (l *memLink) runSends() {
	l.q.sq.mu.Lock()
	l.transmitLocked()
	l.q.sq.mu.Unlock()
	l.q.flushIfFailed()
}

func (l *memLink) retryRecv() {
	if peer := l.peer.Load(); peer != nil {
		peer.runSends()
	}
}

// qpFailed runs the peer's send queue. A Send there may be waiting for a receive that will never come,
// or the peer may have failed too and need flushing.
func (l *memLink) qpFailed() { l.retryRecv() }

func (l *memLink) qpClosed() { l.retryRecv() }
