package resume

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
)

// A candidate is a link that may come to carry a session, and that link's [link.Handler] for all its
// life. It takes the messages of the handshake. If it wins, it passes all else to the protocol's channel.
type candidate struct {
	path    path
	session atomic.Pointer[Session] // on a listener, nil until a commit names one
	channel atomic.Pointer[Channel] // nil until the link is attached
	spokeAt atomic.Duration         // when this side last sent what the peer answers, by link.Now

	// Once the candidate has a session, that session's lock guards these.
	id     attempt
	link   *link.Link // on a dialer, nil until its queue pair is made
	peer   Peer
	opened Channel // from Attach; if that was early, channel is set only at the confirmation
	beats  beats
	cause  error // why the machine first dropped the link

	// On a dialer.
	silence *silence // nil unless the link is silent
	timing  timing
	probed  struct { // the last probe, until it is counted in timing
		took  time.Duration
		bytes int
	}

	stopDial context.CancelFunc // on a dialer
	settled  link.Signal        // on a dialer: the link is attached or dropped
	recycled chan struct{}      // on a dialer: closed when the next link can have its buffers
	pending  *handshake         // on a listener
}

func (c *candidate) Receive(msg []byte) {
	switch channel := c.channel.Load(); {
	case channel != nil:
		(*channel).Receive(msg)
	case c.pending != nil:
		c.pending.receive(msg)
	case !c.receiveAnswer(msg):
		(*c.channel.Load()).Receive(msg)
	}
}

func (c *candidate) Polled() {
	if channel := c.channel.Load(); channel != nil {
		(*channel).Polled()
	}
}

func (c *candidate) Tick(ping bool) {
	if channel := c.channel.Load(); channel != nil {
		(*channel).Tick(ping)
	} else if s := c.session.Load(); s != nil && ping {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.beatLocked(c)
	}
}

// Stopped is the session's first news of the link's failure, on which a dialer starts to replace it. If a standby takes
// over, Stopped then holds up the drain; see takeoverTime.
func (c *candidate) Stopped() {
	s := c.session.Load()
	if s == nil {
		return
	}
	ev := c.failure()
	ev.kind = evStopped
	s.mu.Lock()
	s.stepLocked(ev)
	takeover, replaced := s.takeover, c.cause != nil
	s.mu.Unlock()
	if takeover != nil && replaced {
		<-takeover.Done()
	}
}

func (c *candidate) Awaits() bool {
	owed, _ := (*c.channel.Load()).Owed()
	return owed
}

func (c *candidate) Silent(timeout time.Duration) {
	s := c.session.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	ev := event{kind: evSilent, attempt: c.id, timeout: timeout}
	if s.dialer != nil && c.cause == nil {
		ev.pathUnderTest = s.dialer.dest.noteSilent(c, silenceKey{c.path, s.machine.hasOtherLinks(), c.peer.Hello.Instance})
	}
	s.stepLocked(ev)
}

func (c *candidate) Heard() {
	s := c.session.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dialer != nil {
		s.dialer.dest.endSilence(c, true)
	}
	s.stepLocked(event{kind: evHeard, attempt: c.id})
}

// Down lets a redial that waits for the link's buffers go on, and reports the failure, for which a listener has waited.
func (c *candidate) Down() {
	if c.recycled != nil {
		close(c.recycled)
	}
	if s := c.session.Load(); s != nil {
		s.step(c.failure())
	}
}

func (c *candidate) failure() event {
	return event{kind: evFailed, attempt: c.id, err: rejectError(c.link.Err()), activity: c.link.Activity()}
}

func (c *candidate) Drained(took time.Duration, err error) {
	if c.pending != nil {
		c.pending.leave()
	}
	s := c.session.Load()
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.machine.stats.DrainTime += took
	if errors.Is(err, link.ErrDrainTimeout) {
		s.machine.stats.DrainTimeouts++
	}
	if err != nil {
		s.announceLocked(DrainFailed, err)
	}
	s.retireLocked(c, c.failure()) // Down may not have run yet, if its timer calls it
}

// retireLocked tells the machine that a link has failed, unless it knows, and that nothing is left of it.
func (s *Session) retireLocked(c *candidate, failure event) {
	s.stepLocked(failure)
	s.addToTotalsLocked(c)
	s.stepLocked(event{kind: evDrained, attempt: c.id})
	s.candidates = slices.DeleteFunc(s.candidates, func(other *candidate) bool { return other == c })
}

// settleLocked ends the handshake of a link that has been attached or has become the standby.
func (c *candidate) settleLocked() {
	c.peer.State = nil
	if !c.peer.Foreign {
		c.link.EnableKeepalive()
	}
	if c.pending != nil {
		c.pending.leave()
	}
	c.settled.Notify()
}

func (c *candidate) dropLocked(cause error) {
	c.cause, c.beats.standing = cmp.Or(c.cause, cause), false
	if d := c.session.Load().dialer; d != nil {
		d.dest.endSilence(c, false)
	}
	if c.link != nil {
		c.link.Fail(cause)
	}
	if c.stopDial != nil {
		c.stopDial()
	}
	c.settled.Notify()
}
