package resume

import (
	"cmp"
	"maps"
	"slices"
	"sync"
)

// Siblings are the dialers' sessions of one client, which spread over its paths. Each prefers a hand of them, as
// if they had been dealt out, and they tell each other which paths answer.
type Siblings struct {
	seats int

	mu       sync.Mutex        // comes after the lock of a session
	sessions map[*Session]path // each with the path that it doubts, while it waits for another's answer
	home     home              // of the latest one that has not joined
}

// NewSiblings returns room for n sessions.
func NewSiblings(n int) *Siblings { return &Siblings{seats: n, sessions: make(map[*Session]path)} }

// A Seat is a session's place among its siblings. The zero Seat is that of a session which has none.
type Seat struct {
	Siblings *Siblings
	Index    int
	Joins    bool // it must reach the listener that an earlier sibling has
}

// A hand says which paths are a dialer's own: of every so many, the one at index.
type hand struct{ index, of int }

func (h hand) hasSiblings() bool { return h.of > 1 }

// holds reports whether p is one of the hand. Paths on RDMA and their fallbacks are dealt apart, and in an order that
// a name's answers cannot change.
func (h hand) holds(p path, known []path) bool {
	if !h.hasSiblings() {
		return true
	}
	before, all := 0, 0
	for _, q := range known {
		if q.fallback == p.fallback {
			all++
			before += count(cmp.Or(q.order-p.order, cmp.Compare(q.addr, p.addr)) < 0)
		}
	}
	hands := max(1, min(all, h.of))
	return before%hands == h.index%hands
}

// take lists a new session, and tells its machine of the seat.
func (seat Seat) take(s *Session) {
	all, d := seat.Siblings, s.machine.dialing
	if all == nil {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	all.sessions[s] = path{}
	d.hand, d.joins = hand{seat.Index, all.seats}, seat.Joins
	if seat.Joins {
		d.home.instance, d.home.paths = all.home.instance, all.home.paths
	}
}

// settle follows the session's first link.
func (seat Seat) settle(at home) {
	if all := seat.Siblings; all != nil && !seat.Joins {
		all.mu.Lock()
		defer all.mu.Unlock()
		all.home = at
	}
}

func (seat Seat) leave(s *Session) {
	if all := seat.Siblings; all != nil {
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.sessions, s)
	}
}

// ask pings the links of the others that are not on the doubtful path. The first answer gives the asker evVouched.
func (all *Siblings) ask(asker *Session, doubtful path) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.sessions[asker] = doubtful
	others := slices.DeleteFunc(slices.Collect(maps.Keys(all.sessions)), func(s *Session) bool { return s == asker })
	go func() {
		for _, s := range others {
			if c := s.soundLink(); c != nil && c.path != doubtful {
				asker.afterCatchingUp(c, c.link.Ping)
			}
		}
	}()
}

// soundLink returns the active link, unless there is none or it is silent.
func (s *Session) soundLink() *candidate {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l := s.machine.active(); l != nil && !l.silent {
		return s.candidateLocked(l.id)
	}
	return nil
}

// heard follows an answer that s has had on p.
func (seat Seat) heard(s *Session, p path) {
	all := seat.Siblings
	if all == nil {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	for other, doubtful := range all.sessions {
		if other != s && doubtful != (path{}) && doubtful != p {
			all.sessions[other] = path{}
			go other.step(event{kind: evVouched, path: p})
		}
	}
}
