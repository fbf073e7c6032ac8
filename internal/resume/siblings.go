package resume

import (
	"cmp"

	"go.uber.org/atomic"
)

// Siblings are the sessions of one client, which spread over its paths. Each prefers the paths assigned to it.
type Siblings struct {
	count    int
	listener atomic.Pointer[listenerInfo] // as found by the latest sibling that did not join another
}

// NewSiblings returns room for n sessions.
func NewSiblings(n int) *Siblings { return &Siblings{count: n} }

// A Sibling says which of its client's sessions a session is. It is zero for a client's only session.
type Sibling struct {
	Siblings *Siblings
	Index    int
	Joins    bool // it must reach the listener that an earlier sibling has
}

// An assignment says which paths a sibling prefers. They are dealt out in turn to `of` siblings, and it is number
// index.
type assignment struct{ index, of int }

func (a assignment) hasSiblings() bool { return a.of > 1 }

// includes reports whether p is assigned. RDMA paths and their fallbacks are dealt separately, and in an order that
// does not depend on the order of a resolver's answers.
func (a assignment) includes(p path, known []path) bool {
	if !a.hasSiblings() {
		return true
	}
	before, all := 0, 0
	for _, q := range known {
		if q.fallback == p.fallback {
			all++
			before += count(cmp.Or(q.order-p.order, cmp.Compare(q.addr, p.addr)) < 0)
		}
	}
	takers := max(1, min(all, a.of))
	return before%takers == a.index%takers
}

// apply tells a new session's machine of its siblings.
func (s Sibling) apply(d *dialing) {
	if s.Siblings == nil {
		return
	}
	d.assignment, d.joins = assignment{s.Index, s.Siblings.count}, s.Joins
	if at := s.Siblings.listener.Load(); s.Joins && at != nil {
		d.listener.instance, d.listener.paths = at.instance, at.paths
	}
}

// publish tells later siblings which listener the session has reached.
func (s Sibling) publish(at listenerInfo) {
	if s.Siblings != nil && !s.Joins {
		s.Siblings.listener.Store(new(at))
	}
}
