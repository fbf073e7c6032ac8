package transport

import (
	"fmt"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

const (
	// stallLimit is how long Close waits without progress.
	stallLimit = 5 * time.Second
	// Close first looks at the Conn after minPatience or patientTrips round trips, whichever is longer,
	// and then at doubling intervals. None is over maxPatience.
	minPatience  = 20 * time.Millisecond
	maxPatience  = 250 * time.Millisecond
	patientTrips = 4
	// surelyTaken is the most that a paused peer's TCP is sure to take. More may still be in this host's
	// kernel, which drops it if the peer speaks after the program has exited.
	surelyTaken = 64 << 10
	// On a slow path even that stays here for long, but for TCP's first flight. More than firstFlight is
	// left to a peer only after it has acknowledged nothing for pausedAfter: one that runs does so at each tick.
	firstFlight = 8 << 10
	pausedAfter = 2 * time.Second
)

// A closer is a Close that waits.
type closer struct {
	interrupt chan error    // holds the first cause
	returned  chan struct{} // for further calls of Close

	// As Close found them.
	acked   uint64
	channel *channel
}

func (c *Conn) newCloserLocked() *closer {
	if c.channel != nil {
		c.channel.heard = false
	}
	return &closer{interrupt: make(chan error, 1), returned: make(chan struct{}), acked: c.out.acked, channel: c.channel}
}

// interruptCloseLocked ends the wait of Close, if there is one.
func (c *Conn) interruptCloseLocked(cause error) {
	if c.closer != nil && len(c.closer.interrupt) == 0 {
		c.closer.interrupt <- cause
	}
}

// awaitDeliveryLocked is the wait of Close, and returns its result. It releases mu.
func (c *Conn) awaitDeliveryLocked() error {
	patience := max(minPatience, patientTrips*c.roundTrip)
	for ; !c.ended; patience *= 2 {
		patience = min(patience, maxPatience)
		if cause := c.pauseCloseLocked(c.linkLocked(), patience); cause != nil {
			return c.undeliveredLocked(cause)
		}
		if c.ended {
			break
		}
		stall, silent := c.stalledForLocked(), c.takeSilenceLocked()
		stalled := stall >= stallLimit
		if silent || stalled {
			c.sendFINWithLastCreditLocked()
		}
		away := silent && !c.stillDeliveringLocked()
		paused := away && (c.out.unacked() <= firstFlight || stall >= pausedAfter)
		switch {
		case (stalled || paused) && c.leftOnLiveLinkLocked():
			return nil
		case stalled, away && (c.out.unacked() == 0 || c.out.discarded):
			return c.undeliveredLocked(errStalled)
		}
	}
	_ = c.pauseCloseLocked(nil, closeWait) // only the drain is left
	return c.undeliveredLocked(errPeerClosed)
}

// pauseCloseLocked waits until the session's resources are freed, for limit at most, and returns what
// interrupted it, if anything did. It releases mu.
func (c *Conn) pauseCloseLocked(l *link.Link, limit time.Duration) (cause error) {
	interrupt, timer := c.closer.interrupt, time.NewTimer(limit)
	defer timer.Stop()
	c.mu.Unlock()
	defer c.mu.Lock()
	l.WhileArmed(func() {
		select {
		case cause = <-interrupt:
		case <-c.session.Done():
		case <-timer.C:
		}
	})
	return cause
}

// takeSilenceLocked reports whether no frame has come since the last look.
func (c *Conn) takeSilenceLocked() bool {
	ch := c.channel
	if ch == nil {
		return true
	}
	silent := !ch.heard
	ch.heard = false
	return silent
}

// sendFINWithLastCreditLocked gives a silent peer, which grants nothing, the end of the stream.
func (c *Conn) sendFINWithLastCreditLocked() {
	if ch := c.channel; ch != nil {
		ch.parting = true
		ch.sender.PumpLocked()
	}
}

// stillDeliveringLocked reports whether the peer has taken bytes or a new link since Close began, and has more to
// take. Its silence is then that of a slow path. It would speak after the program's exit, and so cut off the rest.
func (c *Conn) stillDeliveringLocked() bool {
	awake := c.out.acked > c.closer.acked || c.channel != nil && c.channel != c.closer.channel
	return awake && c.out.acked < c.out.end() && !c.out.discarded
}

// leftOnLiveLinkLocked reports whether a paused peer will find the rest of the stream when it wakes.
func (c *Conn) leftOnLiveLinkLocked() bool {
	ch := c.channel
	live := ch != nil && !ch.unconfirmed && ch.link.Err() == nil
	return live && ch.finLeft.Load() && !c.out.discarded && c.out.unacked() <= surelyTaken
}

// undeliveredLocked returns nil if the peer has every byte, and else says why it may not.
func (c *Conn) undeliveredLocked(cause error) error {
	switch {
	case c.out.unacked() == 0:
		return nil
	case c.user == userAborted:
		cause = errAborted
	case c.err != nil:
		cause = c.err
	case c.out.peerClosed:
		cause = errPeerClosed
	}
	return fmt.Errorf("the peer may lack the last %d bytes: %w", c.out.unacked(), cause)
}
