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
	// While a peer answers pings but still owes an answer, as during a long call, the pings slow down to this.
	slowestPings = 250 * time.Millisecond
)

// A watch is what the monitor knows of one link.
type watch struct {
	floor     atomic.Duration // the least time-out; 0 while the link is not watched
	idle      atomic.Bool     // no data has been sent since the last check
	forcePing atomic.Bool     // see ForcePing
	listed    atomic.Bool     // the link is in the monitor's list; changed under the monitor's lock

	// Only the monitor's goroutine uses these. It counts its checks and not the clock, so that a pause of this process
	// is not taken for silence.
	state    watchState
	quiet    time.Duration // since the last arrival or ping
	interval time.Duration // how long the link may be quiet before a ping
	pings    roundTrips
}

type watchState uint8

const (
	watchResting watchState = iota // nothing is owed, or the link has only just been listed
	watchWaiting                   // an answer may be owed
	watchPinged                    // a ping is unanswered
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

// timeout is the RFC's PTO. A link that answers promptly is not pinged, so a long time without a sample counts as a
// sample of zero. Otherwise a time-out that load had raised would never fall.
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

// WatchSilence watches for a peer that owes an answer and gives none. It is pinged after half of the link's time-out,
// which is at least floor, and the handler's Silent runs if the ping goes unanswered for all of it. A floor of 0 ends
// the watch.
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
	l.startChecks()
}

// ForcePing has a watched link pinged even if nothing is owed on it.
func (l *Link) ForcePing() {
	l.watch.forcePing.Store(true)
	l.startChecks()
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

// startChecks lists a watched link with the monitor.
func (l *Link) startChecks() {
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
		m.links = slices.DeleteFunc(m.links, (*Link).stopChecksLocked)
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

// stopChecksLocked reports whether the link has nothing to check, and if so marks it as off the monitor's list.
func (l *Link) stopChecksLocked() bool {
	w := &l.watch
	w.listed.Store(false) // first, so that a concurrent startChecks either sees this or is seen below
	if w.state == watchResting && w.idle.Load() || l.marks.Load()&markOverdue != 0 || w.floor.Load() == 0 || l.failed.Load() {
		return true
	}
	w.listed.Store(true)
	return false
}

// check pings the link or reports its silence, if either is due. elapsed is the time since the last check.
func (l *Link) check(elapsed, now time.Duration) {
	w := &l.watch
	heard := l.heardSince(markCheck)
	if w.state == watchPinged {
		w.pings.sampledAt = now // a sample is on its way, so the estimate must not decay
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
	if forcePing := w.forcePing.Swap(false); !forcePing && !l.handler.Awaits() {
		w.state = watchResting
		return
	}
	w.state, w.quiet = watchPinged, 0
	l.poller.mu.Lock()
	if !l.failed.Load() {
		l.handler.Tick(true)
	}
	l.poller.mu.Unlock()
	l.Arm()
}

// reportSilence takes the poller's lock, so that Heard cannot overtake Silent. However long the silence lasts, its
// sample is twice the time-out. So a peer that was paused does not delay the detection of a failure just after.
func (l *Link) reportSilence(timeout time.Duration) {
	w := &l.watch
	l.poller.mu.Lock()
	defer l.poller.mu.Unlock()
	if l.marks.Load()&markCheck != 0 && !l.failed.Load() {
		w.quiet = 2 * timeout
		l.marks.Or(markOverdue)
		l.handler.Silent(timeout)
	}
}
