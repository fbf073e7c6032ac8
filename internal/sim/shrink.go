package sim

import (
	"slices"
)

// Shrink returns a plan as small as it can find for which fails is still true.
func Shrink(plan Plan, fails func(Plan) bool) Plan {
	for shrunk := true; shrunk; {
		shrunk = false
		for n := 0; n < len(plan.edits()); n++ {
			smaller := plan.clone()
			if smaller.edits()[n](); smaller.String() != plan.String() && fails(smaller) {
				plan, shrunk = smaller, true
				n-- // the same edit may work again
			}
		}
	}
	return plan
}

// edits returns the ways to make the plan simpler, the largest simplifications first.
func (p *Plan) edits() []func() {
	edits := slices.Concat(drops(&p.Groups, 1), drops(&p.Faults, 0))
	for i := range p.Groups {
		g := &p.Groups[i]
		edits = slices.Concat(edits, []func(){halve(&g.Peers)}, drops(&g.Faults, 0), drops(&g.Jobs, 1), drops(&g.Paths, 1))
	}
	edits = append(edits, zero(&p.Procs), zero(&p.LowMemory), zero(&p.Sharing), zero(&p.MoreServers), zero(&p.MaxMemory), zero(&p.Trusted), zero(&p.TLS))
	edits = append(append(edits, p.Settings.edits()...), zero(&p.Device))
	for i := range p.Groups {
		g := &p.Groups[i]
		edits = append(edits, g.Settings.edits()...)
		edits = append(edits, zero(&g.Standby), zero(&g.Links), zero(&g.OneHost), zero(&g.Messages), zero(&g.Server), zero(&g.Late), zero(&g.Start))
		for k := range g.Jobs {
			j := &g.Jobs[k]
			edits = append(edits, zero(&j.Gap), zero(&j.Hold), zero(&j.Timeout), zero(&j.Bulk))
			edits = append(edits, halve(&j.Count), halve(&j.Workers), halve(&j.Depth), halve(&j.Size), halve(&j.Reply))
		}
	}
	return edits
}

func (s *Settings) edits() []func() {
	return []func(){zero(s), zero(&s.SendDepth), zero(&s.RecvDepth), zero(&s.BufferSize), zero(&s.Window), zero(&s.Credits), zero(&s.PeerTimeout)}
}

// drops returns edits that each drop one element, if there are more than must be kept.
func drops[T any](list *[]T, keep int) (edits []func()) {
	for i := 0; i < len(*list) && len(*list) > keep; i++ {
		edits = append(edits, func() {
			if *list = slices.Delete(*list, i, i+1); len(*list) == 0 {
				*list = nil
			}
		})
	}
	return edits
}

func halve(n *int) func() { return func() { *n -= *n / 2 } }

func zero[T any](v *T) func() { return func() { *v = *new(T) } }
