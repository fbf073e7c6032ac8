package calls

import (
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// This file balances calls among the trunks of a group.

const (
	// callWeight is what any call costs a connection, in bytes.
	callWeight = 4 << 10
	// decay is the weight that a meter's moving averages keep at each answer.
	decay = 7.0 / 8
	// An idle trunk is tried again after retryIdle, or retryTurns times what its last call took if that is
	// more. So one slow handler does not rule a path out, and a slow path costs a lone caller little.
	retryIdle  = 100 * time.Millisecond
	retryTurns = 32
)

// A meter measures how fast a trunk is moving. It is kept only while its group has several.
type meter struct {
	backlog     int     // the weight of the work in the trunk
	busy, moved float64 // nanoseconds and weight of the work that is done, the latest counting most
	answeredAt  time.Duration
	lastTook    time.Duration
}

// An Assignment is the part that a call, or other work, has in the backlog of a trunk.
type Assignment struct {
	Trunk *Trunk

	weight int           // 0 if it is not counted
	since  time.Duration // by link.Now
}

// Choose returns the trunk that will be free first, for work of n bytes that is no call. Done must follow. It
// fails with a [*wire.Ended] once the group takes no more calls.
func (g *Group) Choose(n int) (Assignment, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.refusalLocked(); err != nil {
		return Assignment{}, err
	}
	return g.chooseLocked(n), nil
}

// Done ends the assignment. Only work that is complete counts towards its trunk's speed.
func (a *Assignment) Done(complete bool) {
	if a.weight > 0 {
		a.Trunk.mu.Lock()
		defer a.Trunk.mu.Unlock()
		a.doneLocked(complete)
	}
}

func (g *Group) chooseLocked(n int) Assignment {
	if len(g.trunks) == 1 {
		return Assignment{Trunk: g.trunks[0]}
	}
	now := link.Now()
	assigned := Assignment{Trunk: soonestFree(g.trunks, now), weight: callWeight + n, since: now}
	assigned.Trunk.meter.backlog += assigned.weight
	return assigned
}

// soonestFree returns the trunk that will be free first, and of idle ones the fastest.
func soonestFree(trunks []*Trunk, now time.Duration) *Trunk {
	best := trunks[0]
	for _, t := range trunks[1:] {
		if t.usable() && (!best.usable() || t.meter.rank(now).before(best.meter.rank(now))) {
			best = t
		}
	}
	return best
}

// nextInTurnLocked returns the trunk for a stream, whose load nobody knows beforehand.
func (g *Group) nextInTurnLocked() *Trunk {
	for range g.trunks {
		if g.turn = (g.turn + 1) % len(g.trunks); g.trunks[g.turn].usable() {
			break
		}
	}
	return g.trunks[g.turn]
}

// usable reports whether a call could leave in the trunk now.
func (t *Trunk) usable() bool { return t.phase != ended && !t.unproven && t.carrier.connected() }

// rerouteLocked is called when any trunk's link changes. It moves unsent calls to trunks that have a link.
func (g *Group) rerouteLocked() {
	if !slices.ContainsFunc(g.trunks, (*Trunk).usable) {
		g.failUnsentLocked((*outgoing).withoutLink)
		return
	}
	for _, t := range g.trunks {
		if t.unsent.Len() > 0 && !t.usable() {
			t.moveUnsentLocked()
		}
	}
}

// doneLocked charges complete work with the time since the work before it, so that waiting behind that does not count.
func (a *Assignment) doneLocked(complete bool) {
	if a.weight == 0 {
		return
	}
	p := &a.Trunk.meter
	if complete {
		now := link.Now()
		p.lastTook, p.answeredAt = now-max(p.answeredAt, a.since), now
		p.busy = decay*p.busy + float64(p.lastTook)
		p.moved = decay*p.moved + float64(a.weight)
	}
	p.backlog -= a.weight
	a.weight = 0
}

// perByte returns the nanoseconds that a byte takes.
func (p *meter) perByte() float64 { return p.busy / max(p.moved, 1) }

// A rank orders trunks for the next call. The lowest wins.
type rank struct {
	wait    float64 // until the trunk has worked its backlog off
	perByte float64
}

func (p *meter) rank(now time.Duration) rank {
	switch {
	case p.backlog == 0 && now-p.answeredAt > max(retryIdle, retryTurns*p.lastTook):
		return rank{}
	case p.backlog > 0 && p.moved == 0: // nothing is known, so one call at a time finds out
		return rank{wait: float64(p.backlog) * float64(time.Second)}
	}
	return rank{wait: float64(p.backlog) * p.perByte(), perByte: p.perByte()}
}

func (r rank) before(o rank) bool {
	return r.wait < o.wait || r.wait == o.wait && r.perByte < o.perByte
}
