package soft

import (
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const srqName = "shared receive queue"

type srq struct {
	pd    *pd
	depth uint32
	users refCount

	_       pad
	retired atomic.Uint32 // receives whose entries have been freed
	_       pad

	mu      sync.Mutex
	posted  uint32
	wqes    ring[recvWQE]
	waiters []*qp // queue pairs with a message that is waiting for a receive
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
		q.link.retryRecv()
	}
	return n, err
}

// take moves the oldest receive to q, whose rq.mu is held. If there is none and wait is set, the next
// PostRecv retries q's message.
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
