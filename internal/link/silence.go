package link

import (
	"slices"
	"sync"
	stdatomic "sync/atomic"
	"time"

	"go.uber.org/atomic"
)

// Keepalives find a dead link in seconds. This file finds one in milliseconds, while an answer is owed
// on it. The data path sets no timer for that: it tests one flag for each message, and one goroutine
// looks at the links that wait.

const (
	minLook = 2 * time.Millisecond
	// While a peer answers pings and still owes, as during a long call, the pings slow down to this.
	slowestPings = 250 * time.Millisecond
	// timePerByte allows for an answer that queues behind data: 1 Gbit/s.
	timePerByte = 8 * time.Nanosecond
	// False alarms add to everyone's patience: minLag at first, and twice as much whenever that has not
	// been enough, up to maxLag. It halves each lagHalfLife.
	minLag      = 4 * time.Millisecond
	maxLag      = 500 * time.Millisecond
	lagHalfLife = time.Second
)

// A Watcher is told of a link's silence.
type Watcher interface {
	// Owed reports whether the peer owes an answer, and how many bytes may be ahead of that.
	Owed() (owed bool, bytes int)
	// Silent reports that a ping has gone unanswered. Heard follows if the link speaks again.
	Silent(bytes int)
	// Heard reports the first message after Silent or [Link.Ping]. It runs in a handler.
	Heard()
}

// The bits of vigil.ears. The next message clears them all.
const (
	earSentry  = 1 << iota // the sentry's: still set at its next look, it shows silence
	earWatcher             // the Watcher is to be told
)

// A vigil is the watch on one link.
type vigil struct {
	watcher  Watcher
	patience atomic.Duration // 0 while the link is not watched
	ears     stdatomic.Uint32
	deaf     atomic.Bool     // no data has been sent since the sentry's last look
	doubted  atomic.Bool     // it is to ping even if nothing is owed
	lateAt   atomic.Duration // when the ping went that Silent has reported; else 0

	listed atomic.Bool // changed under the sentry's lock

	// The sentry goroutine's own. It counts its looks and not the clock, so that a pause of this
	// process condemns no path.
	state    vigilState
	quiet    time.Duration
	interval time.Duration // of quiet before a ping
	deadline time.Duration // of quiet for the ping's answer
	pingedAt time.Duration
	bytes    int
}

type vigilState uint8

const (
	vigilResting vigilState = iota // nothing is owed, or the link has only just been listed
	vigilWaiting
	vigilPinged
)

// A sentry looks at the links of some [Resources] that wait for an answer. Its goroutine runs while there are any.
type sentry struct {
	mu      sync.Mutex
	links   []*Link
	running bool
	lag     time.Duration // added to the wait for an answer, as of lagAt
	lagAt   time.Duration
}

// SetWatcher names the link's Watcher, before the link is connected.
func (l *Link) SetWatcher(w Watcher) { l.vigil.watcher = w }

// WatchSilence has a peer that owes an answer pinged after half of patience, and reported if it leaves that
// unanswered for all of it. With 0 the watch ends.
func (l *Link) WatchSilence(patience time.Duration) {
	if l.vigil.patience.Swap(patience) != patience && patience > 0 {
		l.dom.resources.watched.Store(true)
		l.expect()
	}
}

// Doubt has a watched link pinged even if nothing is owed on it.
func (l *Link) Doubt() {
	l.vigil.doubted.Store(true)
	l.expect()
}

// Ping asks the peer to speak, and has the Watcher told when it does. It runs a handler.
func (l *Link) Ping() {
	l.vigil.ears.Or(earWatcher)
	l.ping()
}

func (l *Link) ping() {
	p := l.poller
	p.token.Lock()
	if !l.failed.Load() {
		l.handler.Tick(true)
	}
	p.token.Unlock()
	p.arm()
}

// CatchUp handles all that has arrived for the link, and waits a while for a post in progress, behind which
// the answers queue. It may run handlers.
func (l *Link) CatchUp() {
	l.poller.pollAll()
	for began := Now(); l.posting() && Now()-began < maxLag; {
		time.Sleep(minLook / 10)
	}
}

func (l *Link) posting() bool { return !l.failed.Load() && l.buffers.ring.InBatch() }

func (l *Link) noteHeard() {
	v := &l.vigil
	if v.ears.Swap(0)&earWatcher == 0 {
		return
	}
	if pingedAt := v.lateAt.Swap(0); pingedAt != 0 && !l.failed.Load() { // a path that was left may return
		l.dom.resources.sentry.noteLateAnswer(pingedAt)
		l.expect()
	}
	v.watcher.Heard()
}

// expect lists a watched link with the sentry.
func (l *Link) expect() {
	v, s := &l.vigil, &l.dom.resources.sentry
	v.deaf.Store(false)
	if v.listed.Load() || v.patience.Load() == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if v.listed.Swap(true) {
		return
	}
	s.links = append(s.links, l)
	if !s.running {
		s.running = true
		go s.run()
	}
}

// noteLateAnswer counts a stall once, however long it was and however many links it held up. So a peer
// that was paused does not delay the finding of a failure just after.
func (s *sentry) noteLateAnswer(pingedAt time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if pingedAt >= s.lagAt {
		s.lag, s.lagAt = min(max(2*s.lagLocked(), minLag), maxLag), Now()
	}
}

func (s *sentry) lagLocked() time.Duration {
	return s.lag >> (max(Now()-s.lagAt, 0) / lagHalfLife)
}

func (s *sentry) run() {
	var links []*Link
	for period := time.Duration(0); ; time.Sleep(period) {
		s.mu.Lock()
		s.links = slices.DeleteFunc(s.links, (*Link).restLocked)
		links = append(links[:0], s.links...)
		s.running = len(links) > 0
		lag := s.lagLocked()
		s.mu.Unlock()
		if len(links) == 0 {
			return
		}
		next := slowestPings
		for _, l := range links {
			l.look(period, lag)
			next = min(next, l.vigil.patience.Load()/4)
		}
		period = max(next, minLook)
	}
}

// restLocked takes a link off the list if there is nothing to look for, and reports whether it did.
func (l *Link) restLocked() bool {
	v := &l.vigil
	v.listed.Store(false) // first, so that expect either sees that or is seen below
	idle := v.state == vigilResting && v.deaf.Load()
	if idle || v.lateAt.Load() != 0 || v.patience.Load() == 0 || l.failed.Load() {
		v.state = vigilResting
		return true
	}
	v.listed.Store(true)
	return false
}

// look follows a time in which the link may have been silent.
func (l *Link) look(elapsed, lag time.Duration) {
	v := &l.vigil
	patience := v.patience.Load()
	heard := v.ears.Or(earSentry)&earSentry == 0
	sent := !v.deaf.Swap(true)
	v.quiet += elapsed
	if sent {
		v.interval = patience / 2
	}
	switch {
	case heard && v.state == vigilPinged && !sent:
		v.state, v.quiet = vigilWaiting, 0
		v.interval = min(2*v.interval, max(patience, slowestPings))
	case heard, v.state == vigilResting:
		v.state, v.quiet = vigilWaiting, 0
	case v.state == vigilWaiting && v.quiet >= v.interval:
		l.pingIfOwed(patience)
	case v.state == vigilPinged && v.quiet >= v.deadline+lag:
		if l.posting() { // the ping may not have left
			v.deadline = v.quiet + patience
			return
		}
		l.poller.pollAll()
		l.reportSilence()
	}
}

func (l *Link) pingIfOwed(patience time.Duration) {
	v := &l.vigil
	owed, bytes := v.watcher.Owed()
	if doubted := v.doubted.Swap(false); !owed && !doubted {
		v.state = vigilResting
		return
	}
	v.state, v.deadline = vigilPinged, v.quiet+patience+time.Duration(bytes)*timePerByte
	v.pingedAt, v.bytes = max(Now(), 1), bytes
	l.ping()
}

// reportSilence takes the token, so that Heard cannot overtake Silent.
func (l *Link) reportSilence() {
	v := &l.vigil
	l.poller.token.Lock()
	defer l.poller.token.Unlock()
	if v.ears.Load()&earSentry != 0 && !l.failed.Load() {
		v.lateAt.Store(v.pingedAt)
		v.ears.Or(earWatcher)
		v.watcher.Silent(v.bytes)
	}
}
