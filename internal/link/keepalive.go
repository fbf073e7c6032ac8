package link

import "time"

// RequestTick asks for one call of the handler's Tick.
func (l *Link) RequestTick() {
	if !l.ticking.Load() {
		l.ticking.Store(true)
	}
}

// Hear counts a completion as word from the peer, as that of a Read is. It runs in a handler.
func (l *Link) Hear() {
	if l.failed.Load() {
		return
	}
	l.heard = true
	if l.vigil.ears.Load() != 0 {
		l.noteHeard()
	}
}

// Watch turns keepalives on, for a peer that answers pings.
func (l *Link) Watch() { l.watched.Store(true) }

// tick counts ticks, not time, so that a pause of this process condemns no peer.
func (l *Link) tick() {
	cfg := &l.dom.resources.cfg
	ping := false
	if l.heard || !l.watched.Load() || cfg.KeepAlive <= 0 {
		l.heard, l.quiet = false, 0
	} else {
		l.quiet++
		period := cfg.tick()
		silence := time.Duration(l.quiet) * period
		due := cfg.KeepAlive
		if l.accepted && due+4*period <= cfg.PeerTimeout {
			due += 2 * period // one ping serves both sides, so let the dialer go first
		}
		if silence >= cfg.PeerTimeout && silence >= due+period {
			l.Fail(ErrSilent)
		}
		ping = silence >= due && silence-period < due
	}
	if (ping || l.ticking.Load()) && !l.failed.Load() {
		l.ticking.Store(false)
		l.handler.Tick(ping)
	}
}
