package link

import (
	"runtime"
	"time"
)

// Polling says how a goroutine waits for completions.
type Polling uint8

// Ways to wait.
const (
	PollAdaptive Polling = iota // spin briefly while that pays, then park
	PollBusy                    // spin for up to busySpin, then park
	PollEvents                  // park at once
)

// A spin is a series of laps: poll for lapTime, then offer the core to another thread, which may be
// the peer or the device. The whole is a few times what parking costs. Laps stretch on a slow device.
const (
	lapTime = 1500 * time.Nanosecond
	// adaptiveSteps is how many laps and yields a spin has. It is not a duration, since a lap may do long work for the waiter.
	adaptiveSteps = 80
	// A yield delays a completion that lands during it. So after one that has returned within idleYield, and thus
	// found no other thread ready, lapsPerIdleYield laps pass before the next.
	idleYield        = 2 * lapTime
	lapsPerIdleYield = 8
	busyYield        = 500 * time.Microsecond // PollBusy expects a core of its own, and yields only this often
	busySpin         = 20 * time.Millisecond
	// A yield that takes longYield has lost the core to a thread with long work, and no spin follows for yieldBackoff.
	// That is a time, and not a number of waits, so that one garbage collection does not slow the next thousand large calls.
	longYield    = time.Millisecond
	yieldBackoff = 50 * longYield
	// A woken waiter that has not run within maxWokenLaps lacks a processor, so the spin ends. It does not end sooner:
	// the waiter may be the peer on its way to an idle processor, and then both ends of a ping-pong would keep
	// sleeping.
	maxWokenLaps = 3
	// maxPenalty is the most waits between two spins, where spinning keeps failing.
	maxPenalty = 1023
	// crowdPenalty is how many waits in a row must find no other waiter ready before the next spin.
	crowdPenalty = 64
	// kernelStretch is for a device that the kernel emulates. Its work needs the same processors, so a sleep, a
	// yield or a timer there costs more than a whole round trip.
	kernelStretch = 16
)

var started = time.Now()

// Now reads the monotonic clock alone, at half the cost of time.Now.
func Now() time.Duration { return time.Since(started) }

// pollOnce polls once, unless the CQ is armed or someone else is polling it, and reports whether s is set. s may be
// nil. The caller must then call leave or AddWaiter.
func (p *poller) pollOnce(s *Signal) bool {
	if !p.armed.Load() && !p.spinning.Load() && p.mu.TryLock() {
		p.pollLocked(s)
		p.mu.Unlock()
	}
	return s != nil && s.isSet()
}

// spin polls until s is set, for a short time. The caller must then call leave or AddWaiter.
func (p *poller) spin(s *Signal) bool {
	mode := p.dom.resources.cfg.Polling
	if mode == PollEvents || mode == PollAdaptive && !p.worthSpinning() || p.spinning.Load() || p.spinning.Swap(true) {
		return false
	}
	if mode == PollBusy {
		p.spinBusily(s)
	} else if paid, crowded := p.spinBriefly(s); paid {
		p.penalty /= 2
	} else {
		p.penalty = min(2*p.penalty+1, maxPenalty)
		if crowded {
			p.spinAfter.Store(Now() + yieldBackoff*p.dom.stretch)
		}
		p.skip.Store(p.penalty)
	}
	p.spinning.Store(false)
	return s.isSet()
}

// worthSpinning counts a wait, and reports whether to spin in it. With many busy waiters there are short gaps in which
// none is ready to run, and crowdPenalty keeps them from spinning in those.
func (p *poller) worthSpinning() bool {
	skip := p.skip.Load()
	switch {
	case p.dom.oneProcessor.Load():
	case p.wakes.woken.Load() > 0:
		if skip < crowdPenalty {
			p.skip.Store(crowdPenalty)
		}
	case skip > 0:
		p.skip.Dec()
	case p.spinAfter.Load() == 0:
		return true
	case Now() >= p.spinAfter.Load():
		p.spinAfter.Store(0)
		return true
	}
	return false
}

func (p *poller) spinBriefly(s *Signal) (paid, crowded bool) {
	waited := 0 // laps in a row in which another waiter was ready
	for steps, laps := 0, 1; steps < adaptiveSteps; steps, laps = steps+1, laps+1 {
		end, set := p.lap(s)
		waited++
		if p.wakes.woken.Load() == 0 {
			waited = 0
		}
		if set || waited > maxWokenLaps {
			return set, false
		}
		if p.coreIsFree && waited == 0 && laps%lapsPerIdleYield != 0 {
			continue
		}
		yieldCore()
		steps++
		away := (Now() - end) / p.dom.stretch
		p.coreIsFree = away < idleYield
		if away > longYield {
			return false, true
		}
	}
	return false, false
}

func (p *poller) spinBusily(s *Signal) {
	began := Now()
	for yielded := began; ; {
		end, set := p.lap(s)
		if set || end-began > busySpin {
			return
		}
		if end-yielded > busyYield || p.dom.oneProcessor.Load() || p.wakes.woken.Load() > 0 {
			yielded = end
			runtime.Gosched()
			yieldCore()
		}
	}
}

// lap polls until s is set or lapTime has passed, and in that case returns the time.
func (p *poller) lap(s *Signal) (end time.Duration, set bool) {
	for began := time.Duration(0); ; {
		if p.mu.TryLock() {
			p.pollLocked(s)
			p.mu.Unlock()
		}
		if s.isSet() {
			return 0, true
		}
		end = Now()
		if began == 0 {
			began = end
		} else if end-began >= lapTime*p.dom.stretch {
			return end, false
		}
	}
}
