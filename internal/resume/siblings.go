package resume

import (
	"cmp"

	"go.uber.org/atomic"
)

// Siblings are the dialers' sessions of one client, which spread over its paths. Each prefers a hand of them, as
// if they had been dealt out.
type Siblings struct {
	seats int
	home  atomic.Pointer[home] // of the latest one that has not joined
}

// NewSiblings returns room for n sessions.
func NewSiblings(n int) *Siblings { return &Siblings{seats: n} }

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

// take tells a new session's machine of the seat.
func (seat Seat) take(d *dialing) {
	if seat.Siblings == nil {
		return
	}
	d.hand, d.joins = hand{seat.Index, seat.Siblings.seats}, seat.Joins
	if at := seat.Siblings.home.Load(); seat.Joins && at != nil {
		d.home.instance, d.home.paths = at.instance, at.paths
	}
}

// settle follows the session's first link.
func (seat Seat) settle(at home) {
	if seat.Siblings != nil && !seat.Joins {
		seat.Siblings.home.Store(new(at))
	}
}
