package soft

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const qpName = "queue pair"

// A link carries one queue pair's traffic, in memory or over TCP.
type link interface {
	// transmitLocked runs the send queue as far as it can without waiting. It needs sq.mu.
	transmitLocked()
	// retryRecv tries again to deliver a message that found no receive posted (RNR).
	retryRecv()
	// qpFailed is called once, after the queue pair has moved to the error state.
	qpFailed()
	// qpClosed is called when the queue pair is closed.
	qpClosed()
}

// A qp has a lock for its requester, sq.mu, and one for its responder, rq.mu. In memory a sender
// holds its own sq.mu and then the peer's rq.mu; over TCP a receiver holds rq.mu and then sq.mu.
// Code common to both therefore holds one at a time. All other locks come after these.
//
// Failing takes two steps, because flushing needs both locks. fail stops new work, and may be called
// under any lock. Its caller then calls flushIfFailed, once it holds none.
type qp struct {
	dev       *device
	pd        *pd
	cq        *cq
	srq       *srq
	link      link
	num       uint32
	maxInline int
	failed    atomic.Bool // in the error state
	maySend   atomic.Bool // it dialed, or the peer has sent something; as on iWARP, the dialer sends first

	_  pad
	sq sendQueue
	// polled is written under cq.out.mu.
	polled struct {
		sends, recvs atomic.Uint32 // work requests whose entries have been freed
		closed       bool          // the queue pair is closed, and has freed all its entries of the SRQ
	}
	_  pad
	rq recvQueue
	_  pad

	closed   atomic.Bool
	linkTold atomic.Bool // link.qpFailed has been called
	events   struct {
		mu sync.Mutex
		fn func(verbs.Event)
	}
}

// A workQueue counts a queue's work requests. The counters wrap.
type workQueue struct {
	mu       sync.Mutex
	depth    uint32
	posted   uint32
	flushed  uint32 // the position of the last flushed request, if flushing
	flushing bool
	stranded int // how many of the newest requests were posted late, and wait for Drain or are lost
}

// flushesWaiting reports whether any of the queue's flushed completions is still unpolled.
func (w *workQueue) flushesWaiting(polled *atomic.Uint32) bool {
	return w.flushing && int32(w.flushed-polled.Load()) > 0
}

func (d *device) newQP(domain verbs.PD, cfg verbs.QPConfig, l link) (*qp, error) {
	q := &qp{dev: d, link: l}
	q.pd, _ = domain.(*pd)
	q.cq, _ = cfg.CQ.(*cq)
	q.srq, _ = cfg.SRQ.(*srq)
	switch limit := d.attr.MaxQPWR; {
	case q.pd == nil || q.pd.dev != d:
		return nil, invalid("the protection domain is not from device %s", d.attr.Name)
	case q.cq == nil || q.cq.dev != d:
		return nil, invalid("the completion queue is not from device %s", d.attr.Name)
	case cfg.SRQ != nil && (q.srq == nil || q.srq.pd.dev != d):
		return nil, invalid("the shared receive queue is not from device %s", d.attr.Name)
	case cfg.SendDepth < 1 || cfg.SendDepth > limit:
		return nil, invalid("a send queue holds 1 to %d requests, not %d", limit, cfg.SendDepth)
	case q.srq == nil && (cfg.RecvDepth < 1 || cfg.RecvDepth > limit):
		return nil, invalid("a receive queue holds 1 to %d requests, not %d", limit, cfg.RecvDepth)
	}
	q.sq.depth, q.rq.depth = uint32(cfg.SendDepth), uint32(cfg.RecvDepth)
	q.events.fn = cfg.OnEvent
	if !d.traits.NoInline {
		q.maxInline = min(max(cfg.MaxInline, 0), maxInline)
	}

	if err := q.pd.users.add(pdName); err != nil {
		return nil, err
	}
	if q.srq != nil {
		if err := q.srq.users.add(srqName); err != nil {
			q.pd.users.done()
			return nil, err
		}
	}
	var err error
	if q.num, err = d.allocQPNum(); err == nil {
		if err = q.cq.join(q); err == nil {
			return q, nil
		}
		d.freeQPNum(q.num)
	}
	q.releaseParents()
	return nil, err
}

func (q *qp) releaseParents() {
	if q.srq != nil {
		q.srq.users.done()
	}
	q.pd.users.done()
}

// negotiated holds the outcome of the handshake, from this side's point of view.
type negotiated struct {
	dialer               bool
	initiator, responder uint8
	rnrRetries           uint8
}

// establish makes the queue pair ready to send.
func (q *qp) establish(t negotiated) {
	if t.dialer {
		q.maySend.Store(true)
	}
	if q.dev.traits.NoRNR {
		t.rnrRetries = 0
	}
	q.rq.mu.Lock()
	q.rq.rnrRetries, q.rq.maxReads = t.rnrRetries, int(t.responder)
	q.rq.mu.Unlock()
	q.sq.mu.Lock()
	q.sq.ready, q.sq.maxReads = true, int(t.initiator)
	q.sq.mu.Unlock()
}

// allowSending is called for each request from the peer. It stores only once, to keep the cache line
// shared.
func (q *qp) allowSending() {
	if !q.maySend.Load() {
		q.maySend.Store(true)
	}
}

func (q *qp) Num() uint32    { return q.num }
func (q *qp) MaxInline() int { return q.maxInline }

func (q *qp) raise(e verbs.Event) {
	q.events.mu.Lock()
	defer q.events.mu.Unlock()
	if q.events.fn != nil {
		q.events.fn(e)
	}
}

// retire frees the work queue entries of a completion that was just polled.
func (q *qp) retire(upto uint32, recv bool) {
	switch {
	case !recv:
		q.polled.sends.Store(upto)
	case q.srq == nil:
		q.polled.recvs.Store(upto)
	case !q.polled.closed:
		q.polled.recvs.Inc()
		q.srq.retired.Inc()
	}
}

// fail moves the queue pair to the error state on the device's own account, which raises an event.
func (q *qp) fail() {
	if !q.failed.Swap(true) {
		q.raise(verbs.EventQPError)
	}
}

func (q *qp) SetError() error {
	if q.closed.Load() {
		return closed(qpName)
	}
	q.failed.Store(true)
	q.flushIfFailed()
	return nil
}

// flushIfFailed completes a move to the error state. The caller holds no lock.
func (q *qp) flushIfFailed() {
	if q.failed.Load() {
		q.flush()
	}
}

func (q *qp) flush() {
	t := &q.dev.traits
	// Wait out work in progress, such as the responder filling a Read's buffer. Whoever gets either
	// lock after this sees failed.
	q.rq.mu.Lock()
	q.rq.stopWaitingLocked()
	q.rq.mu.Unlock()
	q.sq.mu.Lock()
	q.sq.ready = false
	q.sq.mu.Unlock()

	switch {
	case t.NeverFlush:
	case t.FlushOrder == FlushSendsFirst:
		// What was taken from an SRQ must complete before EventLastWQE.
		if waiting := q.flushSends(); !waiting || q.srq != nil {
			q.flushRecvs()
		}
	default:
		if waiting := q.flushRecvs(); !waiting || t.FlushOrder == FlushTogether {
			q.flushSends()
		}
	}
	if q.linkTold.Swap(true) {
		return
	}
	if q.srq != nil && !t.NoLastWQE && !t.NeverFlush {
		q.raise(verbs.EventLastWQE)
	}
	q.link.qpFailed()
}

// checkLatePost returns an error if a queue pair in the error state refuses posts, and otherwise
// reports whether it strands them.
func (q *qp) checkLatePost() (strand bool, err error) {
	switch {
	case q.closed.Load():
		return false, closed(qpName)
	case q.dev.traits.LatePosts == LateRefused:
		return false, errLatePost
	}
	return q.dev.traits.LatePosts != LateFlushed, nil
}

func (q *qp) Close() error {
	if q.closed.Swap(true) {
		return closed(qpName)
	}
	q.events.mu.Lock()
	q.events.fn = nil
	q.events.mu.Unlock()
	q.failed.Store(true)

	q.rq.mu.Lock()
	q.rq.stopWaitingLocked()
	q.rq.wqes, q.rq.stranded = ring[recvWQE]{}, 0
	q.rq.mu.Unlock()
	q.sq.mu.Lock()
	q.sq.wqes, q.sq.stranded, q.sq.sent = ring[sendWQE]{}, 0, 0
	q.sq.delayed.drop()
	q.sq.mu.Unlock()

	q.link.qpClosed()
	if q.srq != nil {
		q.srq.forget(q)
	}
	q.cq.leave(q)
	q.dev.freeQPNum(q.num)
	q.releaseParents()
	return nil
}

// A drainerQP is a queue pair that strands late posts.
type drainerQP struct{ *qp }

func (q drainerQP) Drain() error {
	switch {
	case q.closed.Load():
		return closed(qpName)
	case !q.failed.Load():
		return invalid("Drain needs a queue pair in the error state; call SetError first")
	}
	for _, w := range []*workQueue{&q.rq.workQueue, &q.sq.workQueue} {
		w.mu.Lock()
		w.stranded = 0
		w.mu.Unlock()
	}
	q.flush()
	return nil
}
