package soft

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const qpName = "queue pair"

// A link carries one queue pair's traffic.
type link interface {
	// transmitLocked works off the send queue as far as it can without waiting. It needs sq.mu.
	transmitLocked()
	// resume looks again at a message that found no receive.
	resume()
	// stopped follows the move to the error state, once.
	stopped()
	// release follows the close of the queue pair.
	release()
}

// A qp has a lock for its requester, sq.mu, and one for its responder, rq.mu. In memory a sender
// holds its own sq.mu and then the peer's rq.mu; over TCP a receiver holds rq.mu and then sq.mu.
// Code common to both therefore holds one at a time. All other locks come after these.
//
// Failing takes two steps: fail, under any lock, stops new work; settle, under none, flushes.
type qp struct {
	dev       *device
	pd        *pd
	cq        *cq
	srq       *srq
	link      link
	num       uint32
	maxInline int
	failed    atomic.Bool // in the error state
	heard     atomic.Bool // it dialed, or the peer has sent something

	_  pad
	sq sendQueue
	// polled is written under cq.out.mu.
	polled struct {
		sends, recvs atomic.Uint32 // work requests that have given up their slots
		gone         bool          // closed: the SRQ has its slots back
	}
	_  pad
	rq recvQueue
	_  pad

	closed  atomic.Bool
	stopped atomic.Bool // settle has run
	events  struct {
		mu sync.Mutex
		fn func(verbs.Event)
	}
}

// A workQueue counts a queue's work requests. The counters wrap.
type workQueue struct {
	mu       sync.Mutex
	depth    uint32
	posted   uint32
	flushed  uint32 // position of the last flush, if flushing
	flushing bool
	stranded int // the newest requests, which only Drain flushes, if anything does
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

// terms are what the handshake settled, in this side's view.
type terms struct {
	dialer               bool
	initiator, responder uint8
	rnrRetries           uint8
}

// establish makes the queue pair ready to send.
func (q *qp) establish(t terms) {
	if t.dialer {
		q.heard.Store(true)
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

// hear notes that the peer has spoken.
func (q *qp) hear() {
	if !q.heard.Load() {
		q.heard.Store(true)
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

// retire frees the slots of a completion that was just polled.
func (q *qp) retire(upto uint32, recv bool) {
	switch {
	case !recv:
		q.polled.sends.Store(upto)
	case q.srq == nil:
		q.polled.recvs.Store(upto)
	case !q.polled.gone:
		q.polled.recvs.Inc()
		q.srq.retired.Inc()
	}
}

// fail is the device's own move to the error state.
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
	q.settle()
	return nil
}

// settle flushes what may be flushed, if the queue pair has failed.
func (q *qp) settle() {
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
	if q.stopped.Swap(true) {
		return
	}
	if q.srq != nil && !t.NoLastWQE && !t.NeverFlush {
		q.raise(verbs.EventLastWQE)
	}
	q.link.stopped()
}

// admitLate says whether a queue pair in the error state takes a post, and whether it strands it.
func (q *qp) admitLate() (strand bool, err error) {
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
	q.sq.held.drop()
	q.sq.mu.Unlock()

	q.link.release()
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
