package link

import (
	"runtime"
	"time"

	"go.uber.org/atomic"
)

// Polling says how a goroutine waits for completions.
type Polling uint8

// Ways to wait.
const (
	PollAdaptive Polling = iota // spin briefly while that pays, then park
	PollBusy                    // spin for up to busySpin, then park
	PollEvents                  // park at once
)

const (
	adaptiveSpin = 60 * time.Microsecond
	busySpin     = 20 * time.Millisecond
	maxPenalty   = 1023 // waits between two spins, where spinning keeps failing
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
	state atomic.Uint32
	// Set by the waiter before it parks.
	wake     chan struct{}
	attended *poller
}

// Reset forgets earlier notifications.
func (s *Signal) Reset() { s.state.Store(signalClear) }

func (s *Signal) set() bool { return s.state.Load() == signalSet }

// Notify ends the current or next Wait. It never blocks.
func (s *Signal) Notify() {
	if !s.set() && s.state.Swap(signalSet) == signalParked {
		s.unpark()
		s.wake <- struct{}{}
	}
}

// unpark counts the waiter out. If it was the only one, it is the likeliest to poll next, so the
// CQ need not be armed again on its way there.
func (s *Signal) unpark() {
	if p := s.attended; p != nil && p.waiting.Dec() == 0 {
		p.lend()
	}
}

// Wait returns true once Notify has been called since Reset, or false if cancel is closed first.
// Either of l and cancel may be nil. The caller holds no lock that a handler takes.
func (s *Signal) Wait(l *Link, cancel <-chan struct{}) bool {
	var p *poller
	if l != nil {
		if p = l.poller; p.spin(s) || p.glance(s) {
			p.leave()
			return true
		}
		p.attend(1)
	}
	if s.attended = p; s.wake == nil {
		s.wake = make(chan struct{}, 1)
	}
	if !s.state.CompareAndSwap(signalClear, signalParked) {
		s.unpark()
		return true
	}
	if cancel != nil {
		select {
		case <-s.wake:
			return true
		case <-cancel:
			if s.state.CompareAndSwap(signalParked, signalClear) {
				s.unpark()
				return false
			}
		}
	}
	<-s.wake
	return true
}

// glance polls once, unless someone else is seeing to the CQ, and reports whether s is set. s may
// be nil. The caller must then leave or attend.
func (p *poller) glance(s *Signal) bool {
	if !p.armed.Load() && !p.spinning.Load() && p.token.TryLock() {
		p.pollLocked(s)
		p.token.Unlock()
	}
	return s != nil && s.set()
}

// spin polls until s is set, for a short time. The caller must then leave or attend.
func (p *poller) spin(s *Signal) bool {
	mode, limit := p.dom.set.cfg.Polling, busySpin
	switch mode {
	case PollEvents:
		return false
	case PollAdaptive:
		if limit = adaptiveSpin; p.dom.procs < 2 || p.skip.Load() > 0 && p.skip.Dec() >= 0 {
			return false
		}
	}
	if p.spinning.Load() || p.spinning.Swap(true) {
		return false
	}
	hit := p.spinFor(s, limit)
	if hit {
		p.penalty /= 2
	} else {
		p.penalty = min(2*p.penalty+1, maxPenalty)
		p.skip.Store(p.penalty)
	}
	p.spinning.Store(false)
	return hit
}

func (p *poller) spinFor(s *Signal, limit time.Duration) bool {
	var began time.Time
	for i := 1; ; i++ {
		n := 0
		if p.token.TryLock() {
			n, _ = p.pollLocked(s)
			p.token.Unlock()
		}
		if s.set() {
			return true
		}
		// Those completions may have woken others, who now wait for this processor.
		if n > 0 && p.waiting.Load() > 1 && limit != busySpin {
			return false
		}
		switch {
		case i%8 != 0:
		case began.IsZero():
			began = time.Now()
		case time.Since(began) > limit:
			return false
		case limit == busySpin && (i%256 == 0 || p.dom.procs < 2):
			runtime.Gosched()
		}
	}
}

// Want says whether the link has work that waits for a completion though no goroutine does, so
// that the CQ is kept armed. Call it inside a batch. From outside a handler, follow Want(true)
// with Attend; without that the completion may be seen a few milliseconds late.
func (l *Link) Want(on bool) {
	if l.wanting.Load() == on || l.wanting.Swap(on) == on {
		return
	}
	if on {
		l.poller.waiting.Inc()
	} else {
		l.poller.waiting.Dec()
	}
}

// Attend arms the CQ if it is not. It may run handlers, so the caller holds no lock of theirs.
func (l *Link) Attend() {
	l.poller.arm()
}

// Poll handles what has completed, for a sender that will be back soon: it spares each of its
// sends a notification. The caller holds no lock of the handlers.
func (l *Link) Poll() {
	l.poller.glance(nil)
	l.poller.leave()
}

// Await keeps the CQ armed while wait runs, for a goroutine that waits on something other than a
// [Signal]. A nil link just waits.
func (l *Link) Await(wait func()) {
	if l != nil {
		l.poller.attend(1)
		defer l.poller.attend(-1)
	}
	wait()
}
