package transport

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

// probeEvery is how many round trips a sender must have been blocked for to measure again, which costs it two.
const probeEvery = 64

// A pathProbe keeps a blocked sender's round trip true, for the peer's tuner. The handshake's may be out of date,
// and one that is measured under load includes the queue that the window has built, and would let that grow without
// end. So, like BBR, the sender now and then lets the path drain, and times one frame on its own.
type pathProbe struct {
	state   probeState
	since   time.Duration // by link.Now: when the state began
	awaited uint64        // the acknowledgement that ends it
	drained time.Duration // how long the draining took
	blocked bool          // since the last tick
}

type probeState uint8

const (
	probeIdle     probeState = iota // the sender is not blocked
	probeWaiting                    // it is
	probeDraining                   // data is held back until all before it is acknowledged
	probeReady                      // the next frame is timed
	probeTiming                     // data is held back until that is acknowledged
	probeDone                       // until the next tick, so that a short path is not probed all the time
)

// holds reports whether data must wait.
func (p *pathProbe) holds() bool { return p.state == probeDraining || p.state == probeTiming }

// probePathLocked runs for a frame with data.
func (ch *channel) probePathLocked(frame *codec.Frame) {
	c, p := ch.conn, &ch.pathProbe
	bulk := ch.blocked && c.out.unacked() >= firstWindow/2 && c.maxWindow > firstWindow
	p.blocked = p.blocked || bulk
	switch {
	case p.state == probeIdle && bulk:
		p.state, p.since = probeWaiting, link.Now()
	case p.state == probeReady, p.state == probeWaiting && bulk && link.Now()-p.since >= probeEvery*c.roundTrip:
		p.state, p.since, p.awaited = p.state+1, link.Now(), c.out.sent
		frame.Flags |= codec.FramePing
	}
}

// acknowledged follows a frame that arrives while data is held back, and updates roundTrip at the probe's end.
func (p *pathProbe) acknowledged(acked uint64, roundTrip *time.Duration) {
	if acked < p.awaited {
		return
	}
	took := link.Now() - p.since
	if p.state == probeDraining {
		p.state, p.drained = probeReady, took
		return
	}
	p.state, *roundTrip = probeDone, min(took, p.drained) // either may have met a pause of the peer
}

func (p *pathProbe) tick() {
	if p.state == probeDone || p.state == probeWaiting && !p.blocked {
		p.state = probeIdle
	}
	p.blocked = false
}
