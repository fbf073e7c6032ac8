package rpc

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
)

const (
	// callWeight is what any call costs a link, in bytes.
	callWeight = 4 << 10
	// paceMemory is how much of a measure outlasts the next answer.
	paceMemory = 7.0 / 8
	// An idle lane is tried again after retryIdle, or retryTurns times what its last call took if that is
	// more. So one slow handler condemns no link, and a slow link costs a lone caller little.
	retryIdle  = 100 * time.Millisecond
	retryTurns = 32
)

// A pace says how fast a lane is moving. It is kept only while there are several.
type pace struct {
	backlog     int     // the weight of the calls on the lane
	busy, moved float64 // nanoseconds and weight of the answered ones, the latest counting most
	answeredAt  time.Duration
	lastTook    time.Duration
}

// A burden is the part that a call or an access has in a lane's backlog. The zero burden is none.
type burden struct {
	weight   int
	loadedAt time.Duration // by link.Now
}

func (m *pace) add(b *burden, bytes int) {
	b.weight, b.loadedAt = callWeight+bytes, link.Now()
	m.backlog += b.weight
}

func (m *pace) remove(b *burden) {
	m.backlog -= b.weight
	b.weight = 0
}

// measure charges an answered call with the time since the answer before it, so that waiting behind others does not count.
func (m *pace) measure(b *burden) {
	if b.weight == 0 {
		return
	}
	now := link.Now()
	m.lastTook, m.answeredAt = now-max(m.answeredAt, b.loadedAt), now
	m.busy = paceMemory*m.busy + float64(m.lastTook)
	m.moved = paceMemory*m.moved + float64(b.weight)
}

// perByte returns the nanoseconds that a byte takes.
func (m *pace) perByte() float64 { return m.busy / max(m.moved, 1) }

// A rank orders lanes for the next call. The lowest wins.
type rank struct {
	wait    float64 // until the lane has worked its backlog off
	perByte float64
}

func (m *pace) rank(now time.Duration) rank {
	switch {
	case m.backlog == 0 && now-m.answeredAt > max(retryIdle, retryTurns*m.lastTook):
		return rank{}
	case m.backlog > 0 && m.moved == 0: // nothing is known, so one call at a time finds out
		return rank{wait: float64(m.backlog) * float64(time.Second)}
	}
	return rank{wait: float64(m.backlog) * m.perByte(), perByte: m.perByte()}
}

func (r rank) before(o rank) bool {
	return r.wait < o.wait || r.wait == o.wait && r.perByte < o.perByte
}

// chooseLaneLocked returns the lane that will be free first, and of idle ones the fastest. There is one at least.
func (d *dispatcher) chooseLaneLocked() *lane {
	if len(d.lanes) == 1 {
		return d.lanes[0]
	}
	return bestLane(d.lanes, link.Now())
}

func bestLane(lanes []*lane, now time.Duration) *lane {
	best := lanes[0]
	for _, l := range lanes[1:] {
		if l.connected() && (!best.connected() || l.pace.rank(now).before(best.pace.rank(now))) {
			best = l
		}
	}
	return best
}
