package sim

import (
	"time"

	"github.com/goxprt/xprt/verbs/verbstest"
)

// startFaults has the plan's faults strike at their times, and returns when the last of them will have passed.
func (r *run) startFaults() time.Time {
	var last Duration
	start := func(f Fault, victim string, strike func() (mend func())) {
		last = max(last, f.At+f.For)
		time.AfterFunc(time.Duration(f.At), func() {
			r.log("%s: %s, for %v", victim, f.Kind, time.Duration(f.For))
			if mend := strike(); mend != nil {
				time.AfterFunc(time.Duration(f.For), mend)
			}
		})
	}
	for _, f := range r.plan.Faults {
		start(f, "the device", func() func() { return r.strike(f) })
	}
	for _, p := range r.peers {
		if p.host.first != p {
			continue
		}
		for _, f := range p.group.Faults {
			start(f, p.String(), func() func() { return p.host.strike(f) })
		}
	}
	return time.Now().Add(time.Duration(last))
}

func (r *run) strike(f Fault) (mend func()) {
	switch f.Kind {
	case Lag:
		r.faults.DelayCompletions(time.Duration(f.For) / 4)
		return func() { r.faults.DelayCompletions(0) }
	case Remove:
		r.faults.RemoveDevice()
		return r.faults.RestoreDevice
	case FailCalls:
		return r.faults.Chaos(verbstest.ChaosConfig{Seed: uint64(f.At), Faults: verbstest.FaultCall, Every: 200})
	}
	r.faults.KillLinks()
	return nil
}

func (h *host) strike(f Fault) (mend func()) {
	g := h.first.group
	i := f.Path % len(h.paths)
	switch {
	case f.Kind == Kill:
		h.paths[i].KillLinks()
	case f.Kind == Throttle:
		h.shape(i, Path{Rate: max(slowest, g.Paths[i].Rate/100), Delay: min(Duration(farthest), 10*g.Paths[i].Delay)})
		return func() { h.shape(i, g.Paths[i]) }
	case f.Kind == Silence && h.healthy(i):
		h.paths[i].BlackHole()
		return h.paths[i].Restore
	case f.Kind == Cut && g.cut():
		h.paths[0].BlackHole()
	case f.Kind == Vanish:
		for _, path := range h.paths {
			path.BlackHole()
		}
	}
	return nil
}
