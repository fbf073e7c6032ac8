package link

import (
	"math/rand/v2"
	stdatomic "sync/atomic"

	"go.uber.org/atomic"
)

// States of a Signal.
const (
	signalClear = iota
	signalSet
	signalParked
)

// A Signal wakes one goroutine that waits for something that a completion will bring about. While
// it waits, that goroutine polls and runs the handlers itself, so the hot path has no hand-off.
// The zero Signal is ready to use.
//
// The waiter calls Reset under the lock that guards its condition, unlocks, and calls Wait.
// Whoever changes the condition, or the link that the waiter should poll, calls Notify.
type Signal struct {
	state stdatomic.Uint32
	// Set by the waiter before it parks.
	wake     chan struct{}
	waitedOn *poller
	wakes    *wakeCounter
}

// Reset forgets earlier notifications.
func (s *Signal) Reset() { s.state.Store(signalClear) }

func (s *Signal) isSet() bool { return s.state.Load() == signalSet }

// Notify ends the current or next Wait. It never blocks.
func (s *Signal) Notify() {
	if s.state.Load() != signalSet {
		s.set()
	}
}

func (s *Signal) set() {
	if s.state.Swap(signalSet) == signalParked {
		s.unpark()
		s.wakes.woken.Inc()
		s.wake <- struct{}{}
	}
}

// unpark stops counting the waiter. If it was the only one, it is the likeliest to poll next, so the CQ is leased to it
// rather than armed again.
func (s *Signal) unpark() {
	p := s.waitedOn
	if p == nil {
		return
	}
	p.noteWaiters()
	if p.waiting.Dec() == 0 {
		p.extendLease()
	}
}

// A Canceller ends a wait: a context, or a link. Only a waiter that parks asks for its channel, which a context has to
// allocate.
type Canceller interface {
	Done() <-chan struct{}
}

// Wait returns true once Notify has been called since Reset, or false if cancel is done first.
// Either of l and cancel may be nil. The caller holds no lock that a handler takes.
func (s *Signal) Wait(l *Link, cancel Canceller) bool {
	var p *poller
	if l != nil {
		p = l.poller
		// Spinning on a failed link would only keep a processor from its drain and from the next dial.
		if p.pollOnce(s) || !l.failed.Load() && p.spin(s) {
			p.leave()
			return true
		}
		l.AddWaiter()
		s.wakes = p.wakes
	} else {
		s.wakes = wakeCounterAt(rand.Uint32()) //nolint:gosec // only to spread the waiters
	}
	s.waitedOn = p
	if s.wake == nil {
		s.wake = make(chan struct{}, 1)
	}
	if !s.state.CompareAndSwap(signalClear, signalParked) {
		s.unpark()
		return true
	}
	if cancel != nil && cancel.Done() != nil {
		select {
		case <-s.wake:
			s.wakes.woken.Dec()
			return true
		case <-cancel.Done():
			if s.state.CompareAndSwap(signalParked, signalClear) {
				s.unpark()
				return false
			}
		}
	}
	<-s.wake
	s.wakes.woken.Dec()
	return true
}

// KeepArmed says whether the link has work that waits for a completion though no goroutine does, so
// that the CQ is kept armed. Call it inside a batch. From outside a handler, follow KeepArmed(true)
// with Arm; without that the completion may be seen a few milliseconds late.
func (l *Link) KeepArmed(on bool) {
	if l.keptArmed.Load() == on || l.keptArmed.Swap(on) == on {
		return
	}
	if on {
		l.poller.waiting.Inc()
		l.poller.keptArmed.Inc()
	} else {
		l.poller.keptArmed.Dec()
		l.poller.waiting.Dec()
	}
}

// Arm arms the CQ if it is not. It may run handlers, so the caller holds no lock of theirs.
func (l *Link) Arm() {
	l.poller.arm()
}

// Poll handles what has completed, for a sender that will be back soon. That saves a notification for each of its
// sends. The caller holds no lock that a handler takes.
func (l *Link) Poll() {
	l.poller.pollOnce(nil)
	l.poller.leave()
}

// AddWaiter counts someone who waits for a completion without polling, so that the CQ stays armed. l may be nil.
func (l *Link) AddWaiter() {
	if l != nil {
		l.poller.waiting.Inc()
		l.poller.noteWaiters()
		l.poller.arm()
	}
}

// RemoveWaiter undoes AddWaiter.
func (l *Link) RemoveWaiter() {
	if l != nil {
		l.poller.waiting.Dec()
	}
}

// WhileArmed counts a waiter while wait runs, for a goroutine that waits on something other than a [Signal].
func (l *Link) WhileArmed(wait func()) {
	l.AddWaiter()
	defer l.RemoveWaiter()
	wait()
}

// Wake signals ch, which has a capacity of 1, unless a signal is waiting there already.
func Wake(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// A wakeCounter counts waiters that have been woken and do not run yet. While there are any, a spinner would probably
// be keeping a processor from them. A single counter would be written by every processor, so there is one for every
// few.
type wakeCounter struct {
	woken atomic.Int32
	_     [64]byte // a cache line of its own
}

const procsPerWakeCounter = 4

var wakeCounters struct {
	all   [64]wakeCounter
	inUse atomic.Uint32 // beyond the first
	next  atomic.Uint32 // deals them out to pollers
}

func sizeWakeCounters(procs int32) {
	wakeCounters.inUse.Store(uint32(min(int(procs-1)/procsPerWakeCounter, len(wakeCounters.all)-1)))
}

func wakeCounterAt(n uint32) *wakeCounter {
	return &wakeCounters.all[n%(wakeCounters.inUse.Load()+1)]
}
