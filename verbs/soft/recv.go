package soft

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const (
	srqName    = "shared receive queue"
	rnrDelay   = 50 * time.Millisecond // per retry
	rnrForever = 7
)

var (
	errRecvFull  = fmt.Errorf("soft: a receive queue frees a slot only when its completion is polled: %w", verbs.ErrQueueFull)
	errRecvEmpty = invalid("a receive needs a buffer")
	errRecvOnSRQ = invalid("the queue pair has no receive queue of its own; post to its SRQ")
)

type recvWQE struct {
	id   uint64
	buf  []byte
	lkey uint32
}

type recvQueue struct {
	workQueue
	wqes       ring[recvWQE] // on an SRQ, at most the one taken for the current message
	maxReads   int
	rnrRetries uint8
	waiting    bool        // a message found no receive
	rnrTimer   *time.Timer // ends that wait
	rnrEnd     time.Time
}

func (rq *recvQueue) stopWaitingLocked() {
	rq.waiting = false
	if rq.rnrTimer != nil {
		rq.rnrTimer.Stop()
		rq.rnrTimer = nil
	}
}

// queueRecvs appends as many of wrs as there is room for.
func queueRecvs(wqes *ring[recvWQE], wrs []verbs.RecvWR, room uint32) (int, error) {
	wqes.reserve(min(len(wrs), int(room)))
	for i := range wrs {
		wr := &wrs[i]
		switch {
		case i >= int(room):
			return i, errRecvFull
		case len(wr.Buf) == 0:
			return i, errRecvEmpty
		}
		e := wqes.push()
		e.id, e.buf, e.lkey = wr.ID, wr.Buf, wr.LKey
	}
	return len(wrs), nil
}

func (q *qp) PostRecv(wrs []verbs.RecvWR) (n int, err error) {
	if q.srq != nil {
		return 0, errRecvOnSRQ
	}
	rq := &q.rq
	rq.mu.Lock()
	strand := false
	if q.failed.Load() {
		strand, err = q.admitLate()
	}
	if err == nil {
		n, err = queueRecvs(&rq.wqes, wrs, rq.depth-(rq.posted-q.polled.recvs.Load()))
		rq.posted += uint32(n)
		if strand {
			rq.stranded += n
		}
	}
	waiting := rq.waiting
	rq.mu.Unlock()
	if waiting {
		q.link.resume()
	}
	q.settle()
	return n, err
}

// claimRecvLocked finds the receive for a message of n bytes. With neither a receive nor a failure,
// the message must wait for link.resume. A failure is what the sender is to see.
func (q *qp) claimRecvLocked(n int) (*recvWQE, verbs.Status) {
	rq := &q.rq
	if rq.wqes.len() == 0 && (q.srq == nil || !q.srq.take(q, rq.rnrRetries > 0)) {
		switch {
		case rq.rnrRetries == 0, rq.rnrTimer != nil && !time.Now().Before(rq.rnrEnd):
			rq.stopWaitingLocked()
			return nil, verbs.StatusRNRExceeded
		case !rq.waiting && rq.rnrRetries != rnrForever:
			wait := time.Duration(rq.rnrRetries) * rnrDelay
			rq.rnrEnd = time.Now().Add(wait)
			rq.rnrTimer = time.AfterFunc(wait, q.link.resume)
		}
		rq.waiting = true
		return nil, verbs.StatusOK
	}
	if rq.waiting {
		rq.stopWaitingLocked()
	}
	e := rq.wqes.at(0)
	if n > len(e.buf) {
		q.failRecvLocked(verbs.StatusLocalLength)
		return nil, verbs.StatusRemoteInvalid
	}
	return e, verbs.StatusOK
}

// pinRecvLocked pins the oldest receive's memory, or fails the queue pair and returns nil.
func (q *qp) pinRecvLocked(e *recvWQE) *grant {
	domain := q.pd
	if q.srq != nil {
		domain = q.srq.pd
	}
	g := domain.pinLocal(e.lkey, e.buf, verbs.AccessLocalWrite)
	if g == nil {
		q.failRecvLocked(verbs.StatusLocalProtection)
	}
	return g
}

// completeRecvLocked ends the oldest receive.
func (q *qp) completeRecvLocked(status verbs.Status, n int) {
	rq := &q.rq
	id := rq.wqes.at(0).id
	rq.wqes.pop()
	q.cq.add(q, id, status, uint32(n), rq.posted-rq.wqes.n, true)
}

func (q *qp) failRecvLocked(status verbs.Status) {
	q.fail()
	q.completeRecvLocked(status, 0)
}

// flushRecvs reports whether flushes of the queue wait to be polled.
func (q *qp) flushRecvs() bool {
	rq := &q.rq
	rq.mu.Lock()
	defer rq.mu.Unlock()
	if q.srq != nil && q.dev.traits.LoseSRQRecv {
		return false
	}
	for rq.wqes.len() > rq.stranded {
		q.completeRecvLocked(verbs.StatusFlushed, 0)
		rq.flushing, rq.flushed = true, rq.posted-rq.wqes.n
	}
	return rq.flushesWaiting(&q.polled.recvs)
}

type srq struct {
	pd    *pd
	depth uint32
	users users

	_       pad
	retired atomic.Uint32 // receives that have given up their slots
	_       pad

	mu      sync.Mutex
	posted  uint32
	wqes    ring[recvWQE]
	waiters []*qp // whose messages found no receive
	closed  bool
}

func (p *pd) CreateSRQ(depth int) (verbs.SRQ, error) {
	switch attr := &p.dev.attr; {
	case attr.MaxSRQWR == 0:
		return nil, invalid("%s has no shared receive queues", attr.Name)
	case depth < 1 || depth > attr.MaxSRQWR:
		return nil, invalid("a shared receive queue holds 1 to %d requests, not %d", attr.MaxSRQWR, depth)
	}
	if err := p.users.add(pdName); err != nil {
		return nil, err
	}
	return &srq{pd: p, depth: uint32(depth)}, nil
}

func (s *srq) PostRecv(wrs []verbs.RecvWR) (int, error) {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return 0, closed(srqName)
	}
	n, err := queueRecvs(&s.wqes, wrs, s.depth-(s.posted-s.retired.Load()))
	s.posted += uint32(n)
	waiters := s.waiters
	s.waiters = nil
	s.mu.Unlock()
	for _, q := range waiters {
		q.link.resume()
	}
	return n, err
}

// take moves the oldest receive to q, whose rq.mu is held. If there is none, q may wait for one.
func (s *srq) take(q *qp, wait bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wqes.len() == 0 {
		if wait && !slices.Contains(s.waiters, q) {
			s.waiters = append(s.waiters, q)
		}
		return false
	}
	*q.rq.wqes.push() = *s.wqes.at(0)
	q.rq.posted++
	s.wqes.pop()
	return true
}

func (s *srq) forget(q *qp) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiters = slices.DeleteFunc(s.waiters, func(w *qp) bool { return w == q })
}

func (s *srq) Close() error {
	if err := s.users.close(srqName, "queue pairs"); err != nil {
		return err
	}
	s.mu.Lock()
	s.closed, s.wqes = true, ring[recvWQE]{}
	s.mu.Unlock()
	s.pd.users.done()
	return nil
}
