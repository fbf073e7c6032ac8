package rpc

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// unsent ranks a reply that has not been sent yet above all that have.
const unsent = 1 << 63

// A cache is the budget of the replies that a server's slots keep. A reply that finds no room is
// still sent on the link that waits for it, and is dropped after that.
type cache struct {
	limit     int64
	used      atomic.Int64
	clock     atomic.Uint64
	evictions atomic.Uint64
	evicting  sync.Mutex
}

func (c *cache) take(n int64) bool {
	for {
		used := c.used.Load()
		if used+n > c.limit {
			return false
		}
		if c.used.CompareAndSwap(used, used+n) {
			return true
		}
	}
}

// admit charges r to the cache if there is room or it can make some. The caller holds no lock, and
// nobody else has r yet.
func (s *Server) admit(r *result) {
	c, n := &s.cache, r.size()
	r.rank = unsent | c.clock.Inc()
	if !c.take(n) && (n > c.limit || !s.evictFor(n)) {
		c.evictions.Inc()
		return
	}
	r.charged = n
}

// evictFor drops the oldest replies and takes n bytes. It frees a quarter of the cache besides, so
// that the search is rare.
func (s *Server) evictFor(n int64) bool {
	c := &s.cache
	c.evicting.Lock()
	defer c.evicting.Unlock()
	if c.take(n) {
		return true
	}
	type victim struct {
		peer *peer
		slot *slot
		rank uint64
	}
	var victims []victim
	var gain int64
	for _, p := range s.snapshot() {
		p.mu.Lock()
		for _, sl := range p.slots {
			if sl.evictable() {
				victims, gain = append(victims, victim{p, sl, sl.kept.rank}), gain+sl.kept.charged
			}
		}
		p.mu.Unlock()
	}
	if c.used.Load()-gain+n > c.limit {
		return false
	}
	slices.SortFunc(victims, func(a, b victim) int { return cmp.Compare(a.rank, b.rank) })
	for _, v := range victims {
		if used := c.used.Load(); used+n <= c.limit-c.limit/4 || used+n <= c.limit && v.rank >= unsent {
			break
		}
		v.peer.mu.Lock()
		if v.slot.evictable() && v.slot.kept.rank == v.rank {
			v.peer.forgetLocked(v.slot)
			c.evictions.Inc()
		}
		v.peer.mu.Unlock()
	}
	return c.take(n)
}

// evictable reports whether the slot keeps a reply that no client is fetching now.
func (s *slot) evictable() bool {
	return s.kept != nil && s.kept.charged > 0 && s.waiter == nil && !s.fetching
}

// expireFetchesLocked stops sparing the replies that the client has not come back for.
func (p *peer) expireFetchesLocked() {
	for _, s := range p.slots {
		switch {
		case !s.fetching:
		case s.waiter != nil || time.Now().Before(s.fetchBy):
			p.link.RequestTick()
		case s.kept.charged == 0:
			p.forgetLocked(s)
		default:
			s.fetching = false
		}
	}
}

// forgetLocked drops the reply that s keeps, if any.
func (p *peer) forgetLocked(s *slot) {
	if r := s.kept; r != nil {
		p.srv.cache.used.Sub(r.charged)
		s.kept, s.fetching, r.charged = nil, false, 0
		r.unrefLocked()
		p.noteHeldLocked()
	}
}
