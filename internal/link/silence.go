package link

import (
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// Keepalives find a dead link in seconds. This file finds a silent one in milliseconds, while an answer is owed
// on it. The data path sets no timer for that: one goroutine checks the links that wait.

const (
	minCheck = 2 * time.Millisecond
	// While a peer answers pings and still owes, as during a long call, the pings slow down to this.
	slowestPings = 250 * time.Millisecond
)

// A watch is what the monitor knows of one link.
type watch struct {
	floor   atomic.Duration // of the time-out; 0 while the link is not watched
	idle    atomic.Bool     // no data has been sent since the last check
	doubted atomic.Bool     // it is to ping even if nothing is owed
	listed  atomic.Bool     // changed under the monitor's lock

	// The monitor goroutine's own. It counts its checks and not the clock, so that a pause of this
	// process condemns no path.
	state    watchState
	quiet    time.Duration // since the last arrival or ping
	interval time.Duration // of quiet before a ping
	pings    roundTrips
}

type watchState uint8

const (
	watchResting watchState = iota // nothing is owed, or the link has only just been listed
	watchWaiting
	watchPinged
)

// roundTrips estimates how long a link stays silent after a ping, under its present load. See RFC 9002, section 5.3.
type roundTrips struct {
	smoothed, variance time.Duration
	sampledAt          time.Duration
}

func (r *roundTrips) add(sample, now time.Duration) {
	r.variance = (3*r.variance + (r.smoothed - sample).Abs()) / 4
	r.smoothed = (7*r.smoothed + sample) / 8
	r.sampledAt = now
}

// timeout is the RFC's probe time-out. A link that answers promptly is not pinged, so each while without a sample counts
// as one of no delay. Else the time-out would outlast the load.
func (r *roundTrips) timeout(floor, now time.Duration) time.Duration {
	for {
		timeout := r.smoothed + max(4*r.variance, floor)
		next := r.sampledAt + max(timeout, slowestPings)
		if timeout == floor || now < next {
			return timeout
		}
		r.add(0, next)
	}
}

// A monitor checks the links of some [Resources] that wait for an answer. Its goroutine runs while there are any.
type monitor struct {
	period atomic.Duration // suits the lowest floor so far; 0 until a link is watched

	mu    sync.Mutex
	links []*Link
}

// WatchSilence has a peer that owes an answer pinged after half of the link's time-out, which is floor at least, and reported
// if it leaves that unanswered for all of it. With 0 the watch ends.
func (l *Link) WatchSilence(floor time.Duration) {
	if l.watch.floor.Swap(floor) == floor || floor == 0 {
		return
	}
	m, period := &l.dom.resources.monitor, min(max(floor/4, minCheck), slowestPings)
	m.mu.Lock()
	if old := m.period.Load(); old == 0 || period < old {
		m.period.Store(period)
	}
	m.mu.Unlock()
	l.expect()
}

// Doubt has a watched link pinged even if nothing is owed on it.
func (l *Link) Doubt() {
	l.watch.doubted.Store(true)
	l.expect()
}

// CatchUp handles all that has arrived for the link, and waits a while for a post in progress, behind which
// the answers queue. It may run handlers.
func (l *Link) CatchUp() {
	l.poller.pollAll()
	for began := Now(); l.posting() && Now()-began < 2*slowestPings; {
		time.Sleep(minCheck / 10)
	}
}

func (l *Link) posting() bool { return !l.failed.Load() && l.buffers.ring.InBatch() }

// expect lists a watched link with the monitor.
func (l *Link) expect() {
	w, m := &l.watch, &l.dom.resources.monitor
	w.idle.Store(false)
	if w.listed.Load() || w.floor.Load() == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if w.listed.Swap(true) {
		return
	}
	m.links = append(m.links, l)
	if len(m.links) == 1 { // only the goroutine takes links off, and it ends with the last
		go m.run()
	}
}

func (m *monitor) run() {
	var links []*Link
	for period := time.Duration(0); ; time.Sleep(period) {
		m.mu.Lock()
		m.links = slices.DeleteFunc(m.links, (*Link).restLocked)
		links = append(links[:0], m.links...)
		m.mu.Unlock()
		if len(links) == 0 {
			return
		}
		now := Now()
		for _, l := range links {
			l.check(period, now)
		}
		period = m.period.Load()
	}
}

// restLocked takes a link off the list if there is nothing to check, and reports whether it did.
func (l *Link) restLocked() bool {
	w := &l.watch
	w.listed.Store(false) // first, so that expect either sees that or is seen below
	if w.state == watchResting && w.idle.Load() || l.marks.Load()&markOverdue != 0 || w.floor.Load() == 0 || l.failed.Load() {
		return true
	}
	w.listed.Store(true)
	return false
}

// check follows a time in which the link may have been silent.
func (l *Link) check(elapsed, now time.Duration) {
	w := &l.watch
	heard := l.heardSince(markCheck)
	if w.state == watchPinged {
		w.pings.sampledAt = now // one is on its way
	}
	timeout := w.pings.timeout(w.floor.Load(), now)
	if w.state == watchPinged && heard {
		w.pings.add(w.quiet, now)
		w.interval = min(2*w.interval, max(timeout, slowestPings))
	}
	if sent := !w.idle.Swap(true); sent {
		w.interval = timeout / 2
	}
	w.quiet += elapsed
	switch {
	case heard, w.state == watchResting:
		w.state, w.quiet = watchWaiting, 0
	case w.state == watchWaiting && w.quiet >= w.interval:
		l.pingIfOwed()
	case w.state == watchWaiting, w.quiet < timeout:
	case l.posting(): // the ping may not have left
		w.quiet = 0
	default:
		l.poller.pollAll()
		l.reportSilence(timeout)
	}
}

func (l *Link) pingIfOwed() {
	w := &l.watch
	if doubted := w.doubted.Swap(false); !doubted && !l.handler.Awaits() {
		w.state = watchResting
		return
	}
	w.state, w.quiet = watchPinged, 0
	l.poller.token.Lock()
	if !l.failed.Load() {
		l.handler.Tick(true)
	}
	l.poller.token.Unlock()
	l.Arm()
}

// reportSilence takes the token, so that Heard cannot overtake Silent. However long the silence lasts, it counts as
// twice the time-out. So a peer that was paused does not delay the finding of a failure just after.
func (l *Link) reportSilence(timeout time.Duration) {
	w := &l.watch
	l.poller.token.Lock()
	defer l.poller.token.Unlock()
	if l.marks.Load()&markCheck != 0 && !l.failed.Load() {
		w.quiet = 2 * timeout
		l.marks.Or(markOverdue)
		l.handler.Silent(timeout)
	}
}
