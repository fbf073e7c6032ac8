package calls

import (
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// This file balances calls among the sessions of a group.

const (
	// callWeight is what any call costs a connection, in bytes.
	callWeight = 4 << 10
	// decay is the weight that a meter's moving averages keep at each answer.
	decay = 7.0 / 8
	// An idle session is tried again after retryIdle, or retryTurns times what its last call took if that is
	// more. So one slow handler does not rule a path out, and a slow path costs a lone caller little.
	retryIdle  = 100 * time.Millisecond
	retryTurns = 32
)

// A meter measures how fast a session is moving. It is kept only while its group has several.
type meter struct {
	backlog     int     // the weight of the work in the session
	busy, moved float64 // nanoseconds and weight of the work that is done, the latest counting most
	answeredAt  time.Duration
	lastTook    time.Duration
}

// A Load is the part that a call, or other work, has in the backlog of a session.
type Load struct {
	Session *Session

	weight int           // 0 if it is not counted
	since  time.Duration // by link.Now
}

// Choose returns the session that will be free first, for work of n bytes that is no call. Done must follow. It
// fails with a [*wire.Ended] once the group takes no more calls.
func (g *Group) Choose(n int) (Load, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.refusalLocked(); err != nil {
		return Load{}, err
	}
	return g.chooseLocked(n), nil
}

// Done ends the load. Only work that is complete counts towards its session's speed.
func (l *Load) Done(complete bool) {
	if l.weight > 0 {
		l.Session.mu.Lock()
		defer l.Session.mu.Unlock()
		l.doneLocked(complete)
	}
}

func (g *Group) chooseLocked(n int) Load {
	if len(g.sessions) == 1 {
		return Load{Session: g.sessions[0]}
	}
	now := link.Now()
	load := Load{Session: soonestFree(g.sessions, now), weight: callWeight + n, since: now}
	load.Session.meter.backlog += load.weight
	return load
}

// soonestFree returns the session that will be free first, and of idle ones the fastest.
func soonestFree(sessions []*Session, now time.Duration) *Session {
	best := sessions[0]
	for _, s := range sessions[1:] {
		if s.usable() && (!best.usable() || s.meter.rank(now).before(best.meter.rank(now))) {
			best = s
		}
	}
	return best
}

// nextInTurnLocked returns the session for a stream, whose load nobody knows beforehand.
func (g *Group) nextInTurnLocked() *Session {
	for range g.sessions {
		if g.turn = (g.turn + 1) % len(g.sessions); g.sessions[g.turn].usable() {
			break
		}
	}
	return g.sessions[g.turn]
}

// usable reports whether a call could leave in the session now.
func (s *Session) usable() bool { return s.phase != ended && !s.unproven && s.carrier.connected() }

// rerouteLocked is called when any session's link changes. It moves unsent calls to sessions that have a link.
func (g *Group) rerouteLocked() {
	if !slices.ContainsFunc(g.sessions, (*Session).usable) {
		g.failUnsentLocked((*outgoing).withoutLink)
		return
	}
	for _, s := range g.sessions {
		if s.unsent.Len() > 0 && !s.usable() {
			s.moveUnsentLocked()
		}
	}
}

// doneLocked charges complete work with the time since the work before it, so that waiting behind that does not count.
func (l *Load) doneLocked(complete bool) {
	if l.weight == 0 {
		return
	}
	p := &l.Session.meter
	if complete {
		now := link.Now()
		p.lastTook, p.answeredAt = now-max(p.answeredAt, l.since), now
		p.busy = decay*p.busy + float64(p.lastTook)
		p.moved = decay*p.moved + float64(l.weight)
	}
	p.backlog -= l.weight
	l.weight = 0
}

// perByte returns the nanoseconds that a byte takes.
func (p *meter) perByte() float64 { return p.busy / max(p.moved, 1) }

// A rank orders sessions for the next call. The lowest wins.
type rank struct {
	wait    float64 // until the session has worked its backlog off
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
