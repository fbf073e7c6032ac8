package verbstest

import (
	"sync"

	"github.com/goxprt/xprt/verbs"
)

type sharedRecv struct {
	request
	seq uint64 // position in the order of posting, from 1
}

type auditSRQ struct {
	object
	inner   verbs.SRQ
	pd      *auditPD
	posting sync.Mutex

	posted    map[uint64]sharedRecv // by id
	seq       uint64                // of the last receive posted
	lastDone  uint64                // the highest seq that completed
	lastClose uint64                // seq when a QP was last closed
}

func (s *auditSRQ) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if err := s.enter("PostRecv"); err != nil {
		return 0, err
	}
	defer s.leave()
	a := s.a
	s.posting.Lock()
	defer s.posting.Unlock()
	a.mu.Lock()
	for _, wr := range wrs {
		if _, ok := s.posted[wr.ID]; ok && !s.retireIfLostLocked(wr.ID) {
			a.violateLocked("receive %#x was posted while the device owns its buffer, or one with its id", wr.ID)
			s.retireLocked(wr.ID)
		}
		r := a.recordPostLocked(s.pd, span{id: wr.ID, use: useRecv, srq: s}, wr.Buf, wr.LKey)
		s.seq++
		s.posted[wr.ID] = sharedRecv{r, s.seq}
	}
	a.mu.Unlock()
	n, err := s.inner.PostRecv(wrs)
	if n < len(wrs) {
		a.mu.Lock()
		defer a.mu.Unlock()
		for _, wr := range wrs[n:] {
			s.retireLocked(wr.ID)
			a.stats.Posted--
		}
	}
	return n, err
}

func (s *auditSRQ) retireLocked(id uint64) {
	if r, ok := s.posted[id]; ok {
		s.a.retireLocked(&r.request)
		delete(s.posted, id)
	}
}

// retireIfLostLocked retires a receive if a closed QP may have taken it: a later one has completed, so
// it has left the SRQ, and a QP was closed since it was posted.
func (s *auditSRQ) retireIfLostLocked(id uint64) bool {
	if seq := s.posted[id].seq; seq >= s.lastDone || seq > s.lastClose {
		return false
	}
	s.retireLocked(id)
	s.a.stats.Recovered++
	return true
}

func (s *auditSRQ) Close() error {
	return s.end(func() error {
		if err := s.inner.Close(); err != nil {
			return err
		}
		s.a.mu.Lock()
		defer s.a.mu.Unlock()
		for id := range s.posted {
			s.retireLocked(id)
		}
		return nil
	})
}
