package link

import "time"

// A link is alive while anything arrives on it: a message, or a piece of a Read. Each check for silence sets its
// mark, and each arrival clears all marks. So if a check finds its mark still set, nothing has arrived.
const (
	markTick    = 1 << iota
	markCheck   // for the monitor
	markOverdue // the handler has been told of a silence
)

// heardSince reports whether anything has arrived since it was last called with that mark.
func (l *Link) heardSince(mark uint32) bool { return l.marks.Or(mark)&mark == 0 }

// noteArrival runs under the poller's lock.
func (l *Link) noteArrival() {
	if l.marks.Load() != 0 && l.marks.Swap(0)&markOverdue != 0 {
		l.startChecks()
		l.handler.Heard()
	}
}

// RequestTick asks for one call of the handler's Tick.
func (l *Link) RequestTick() {
	if !l.tickDue.Load() {
		l.tickDue.Store(true)
	}
}

// NoteRead counts the completion of a Read as an arrival from the peer. It runs in a handler.
func (l *Link) NoteRead() {
	if !l.failed.Load() {
		l.reading = true
		l.noteArrival()
	}
}

// EnableKeepalive turns keepalives on, for a peer that answers pings.
func (l *Link) EnableKeepalive() { l.keepalive.Store(true) }

// tick runs the keepalive. It counts ticks and not time, so that a pause of this process fails no link.
func (l *Link) tick() {
	cfg := &l.dom.resources.cfg
	enabled := l.keepalive.Load() && cfg.KeepAlive > 0
	// The peer sees nothing of this side's Reads, and its own ping would queue behind their data.
	ping := l.reading && enabled
	l.reading = false
	if l.heardSince(markTick) || !enabled {
		l.quiet = 0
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
	if (ping || l.tickDue.Load()) && !l.failed.Load() {
		l.tickDue.Store(false)
		l.handler.Tick(ping)
	}
}
