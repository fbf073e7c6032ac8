package transport

import (
	"fmt"
	"net"
	"time"

	"github.com/goxprt/xprt/internal/link"
)

// closeWait is how long Close waits for the last link's drain, and how long a reset is offered to the peer.
const closeWait = time.Second

// CloseWrite ends the sending direction: the peer reads io.EOF after the last byte written.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	err := c.err
	if c.user != userOpen {
		err = net.ErrClosed
	}
	if err == nil {
		c.endStreamLocked()
	}
	c.mu.Unlock()
	return c.opError("close", err)
}

func (c *Conn) endStreamLocked() {
	if c.out.midMessage {
		c.abortMessageLocked()
	}
	c.out.fin = true
	c.wakeAllLocked()
	c.pumpLocked()
}

// Close ends the Conn. Blocked calls return [net.ErrClosed], unread input is discarded, and the
// peer's writes fail.
//
// What was written is still delivered, through link failures too, and Close waits for as long as that
// makes progress, whatever the deadlines. It returns nil if the peer has it all, or is silent and the
// rest, 64 KiB at most, has left this process on a live link. Any other result means that bytes may be lost.
//
// Close gives up 5 s after the last progress or the link's loss, and at once if it interrupts a Write.
// Delivery then goes on while the process runs, until it has stood still for [Config].ResumeWindow.
// To choose the limit yourself, call [Conn.Flush] first, or interrupt Close with [Conn.Abort].
//
// A second Close waits until the first has returned, and then returns [net.ErrClosed].
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.user != userOpen {
		first := c.closer
		c.mu.Unlock()
		if first != nil {
			<-first.returned
		}
		return c.opError("close", net.ErrClosed)
	}
	c.closer = c.newCloserLocked()
	c.shutLocked(userClosed, c.cfg.ResumeWindow, c.endIfStalled)
	c.sampleProgressLocked()
	c.endStreamLocked()
	err := c.awaitDeliveryLocked()
	close(c.closer.returned)
	c.closer = nil
	c.mu.Unlock()
	return c.opError("close", err)
}

// endIfStalled ends a closed Conn that has made no progress for its resume window. Otherwise it checks again later.
func (c *Conn) endIfStalled() {
	c.mu.Lock()
	limit := c.cfg.ResumeWindow
	if c.out.unacked() > 0 { // acknowledgements may be further apart than a short resume window
		limit = max(limit, stallLimit)
	}
	left := limit - c.stalledForLocked()
	if left > 0 && c.user == userClosed && !c.ended {
		c.linger.Reset(left)
	}
	c.mu.Unlock()
	if left <= 0 {
		c.session.End(ErrResumeExpired)
	}
}

// Abort ends the Conn at once, and does not wait. What the peer lacks is dropped, and after reading what
// it has the peer gets [ErrConnLost], not io.EOF. Blocked calls return [net.ErrClosed], and a Close that
// waits returns too. Once Close has returned, Abort does nothing and returns [net.ErrClosed].
//
// A peer that cannot be told within a second finds out when it redials, or else when its resume window
// has passed.
func (c *Conn) Abort() error {
	c.mu.Lock()
	if c.user == userAborted || c.user == userClosed && c.closer == nil {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	c.shutLocked(userAborted, closeWait, func() { c.session.End(errAborted) })
	c.interruptCloseLocked(errAborted)
	c.out.discard()
	c.updateHeldLocked()
	c.session.MarkFinished()
	c.pumpLocked()
	c.mu.Unlock()
	return nil
}

// shutLocked ends the user's calls and discards unread input. It calls expire if the session has not ended within
// limit.
func (c *Conn) shutLocked(how userState, limit time.Duration, expire func()) {
	c.user = how
	c.in.queue.release()
	c.in.message.release()
	c.updateHeldLocked()
	c.readers.stop()
	c.writers.stop()
	c.readers.interrupt()
	c.writers.interrupt()
	c.stopLingerLocked()
	if !c.ended {
		c.linger = time.AfterFunc(limit, expire)
	}
	c.changeLocked()
}

func (c *Conn) stopLingerLocked() {
	if c.linger != nil {
		c.linger.Stop()
	}
}

const (
	// stallLimit is how long Close waits without progress.
	stallLimit = 5 * time.Second
	// Close first checks on the Conn after minCloseCheck or closeCheckTrips round trips, whichever is longer. The
	// interval then doubles, up to maxCloseCheck.
	minCloseCheck   = 20 * time.Millisecond
	maxCloseCheck   = 250 * time.Millisecond
	closeCheckTrips = 4
	// surelyTaken is the most that a paused peer's TCP is sure to take. More may still be in this host's
	// kernel, which drops it if the peer speaks after the program has exited.
	surelyTaken = 64 << 10
	// On a slow path only TCP's first flight leaves this host at once. So Close leaves more than firstFlight bytes to a
	// peer only if that has acknowledged nothing for pausedAfter. A running peer acknowledges at each tick.
	firstFlight = 8 << 10
	pausedAfter = 2 * time.Second
)

// A closer is the state of a call of Close that waits for delivery.
type closer struct {
	interrupt chan error    // holds the first cause
	returned  chan struct{} // closed when it returns; further calls of Close wait for that

	// The Conn's state when Close began.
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

// awaitDeliveryLocked waits for as long as delivery makes progress, and returns the result of Close. It releases mu.
func (c *Conn) awaitDeliveryLocked() error {
	interval := max(minCloseCheck, closeCheckTrips*c.roundTrip)
	for ; !c.ended; interval *= 2 {
		interval = min(interval, maxCloseCheck)
		if cause := c.pauseCloseLocked(c.linkLocked(), interval); cause != nil {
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

// takeSilenceLocked reports whether no frame has come since it was last called.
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
		ch.peerSilent = true
		ch.sender.PumpLocked()
	}
}

// stillDeliveringLocked reports whether the peer has acknowledged bytes or taken a new link since Close began, and
// still lacks some. Its silence then means a slow path and not a pause. Close must wait: if the program exited, the
// peer's next packet would make the kernel drop the rest.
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

// progress times how long written bytes have gone without an acknowledgement. Ticks and Close sample it,
// so that the data path reads no clock. A stall is thus found up to a tick late, and never early.
type progress struct {
	at       time.Time // when a sample last found progress
	acked    uint64    // at that sample
	awaited  bool      // the peer owed an acknowledgement at the last sample
	linkLost bool      // the loss of a link has restarted the clock since the last progress
}

func (c *Conn) sampleProgressLocked() {
	p := &c.progress
	if c.out.acked > p.acked || !p.awaited && c.channel != nil {
		*p = progress{at: time.Now(), acked: c.out.acked}
	}
	p.awaited = c.out.unacked() > 0 || c.user != userOpen
}

// noteLinkLossLocked restarts the clock, so that the Conn has time to resume. It does so only once, since links that
// keep failing are no progress.
func (c *Conn) noteLinkLossLocked() {
	c.sampleProgressLocked()
	if p := &c.progress; !p.linkLost {
		p.at, p.linkLost = time.Now(), true
	}
}

// stalledForLocked returns the time since the last progress.
func (c *Conn) stalledForLocked() time.Duration {
	c.sampleProgressLocked()
	return time.Since(c.progress.at)
}
