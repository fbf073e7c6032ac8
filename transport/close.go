package transport

import (
	"net"
	"time"

	"github.com/goxprt/xprt/codec"
)

const (
	// closeWait is the longest that Close waits before it leaves the rest to the background, and how long
	// that tries to deliver a reset.
	closeWait = time.Second
	// A peer counts as silent after minPatience or patientTrips round trips, whichever is longer.
	minPatience  = 20 * time.Millisecond
	patientTrips = 4
	// surelyTaken is the most that a paused peer's TCP is sure to take. More may still be in this host's
	// kernel, which drops it if the peer speaks after the program has exited.
	surelyTaken = 64 << 10
)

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
// What was written is still delivered, through link failures too. Close waits for a peer that answers.
// For a silent one it waits only 20 ms or four round trips if at most 64 KiB are unacknowledged and
// have left this process, and else a second. The rest goes on in the background, for up to [Config].ResumeWindow. Call
// [Conn.Flush] first to be sure that the peer has it all.
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.user != userOpen {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	c.shutLocked(userClosed, c.cfg.ResumeWindow, ErrResumeExpired)
	c.endStreamLocked()
	l, patience := c.linkLocked(), min(max(minPatience, patientTrips*c.roundTrip), closeWait/4)
	if c.channel != nil {
		c.channel.heard = false
	}
	c.mu.Unlock()
	l.WhileArmed(func() { c.awaitEnd(patience) })
	return nil
}

func (c *Conn) awaitEnd(patience time.Duration) {
	limit := time.NewTimer(closeWait)
	defer limit.Stop()
	look := time.NewTicker(patience)
	defer look.Stop()
	for {
		select {
		case <-c.session.Done():
			return
		case <-limit.C:
			c.waitsInVain() // for its last word
			return
		case <-look.C:
			if c.waitsInVain() {
				return
			}
		}
	}
}

// waitsInVain reports whether the peer has been silent since the last look, and the program could exit
// now without taking anything from it.
func (c *Conn) waitsInVain() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	out, ch := &c.out, c.channel
	delivered := out.acked >= out.written || out.discarded
	switch {
	case c.ended: // only the drain is left
		return false
	case ch == nil:
		return delivered
	case ch.heard:
		ch.heard = false
		return false
	}
	ch.parting = true
	ch.sender.PumpLocked()
	return delivered && !c.finDueLocked() || ch.finLeft.Load() && out.written-min(out.acked, out.written) <= surelyTaken
}

// Abort ends the Conn at once, and does not wait. What the peer lacks is dropped, and after reading what
// it has the peer gets [ErrConnLost], not io.EOF. Blocked calls return [net.ErrClosed], as does Abort
// after Close, when it does nothing.
//
// A peer that cannot be told within a second finds out when it redials, or else when its resume window
// has passed.
func (c *Conn) Abort() error {
	c.mu.Lock()
	if c.user != userOpen {
		c.mu.Unlock()
		return c.opError("close", net.ErrClosed)
	}
	c.shutLocked(userAborted, closeWait, errAborted)
	c.out.discard()
	c.tidyHeldLocked()
	c.session.MarkFinished()
	c.pumpLocked()
	c.mu.Unlock()
	return nil
}

// shutLocked takes the Conn from its user. If the session has not ended within limit, it ends with cause.
func (c *Conn) shutLocked(how userState, limit time.Duration, cause error) {
	c.user = how
	c.in.queue.release()
	c.in.message.release()
	c.tidyHeldLocked()
	c.readers.stop()
	c.writers.stop()
	c.readers.interrupt()
	c.writers.interrupt()
	if !c.ended {
		c.linger = time.AfterFunc(limit, func() { c.session.End(cause) })
	}
	c.changeLocked()
}

// spendsLastCreditLocked reports whether the frame that is due may take the credit that is kept for
// grants. That is so for a last word that a silent peer would otherwise never get: n bytes and the FIN,
// or the reset. It is also so for the first data behind a commit, when the peer has all its own credits.
func (ch *channel) spendsLastCreditLocked(n int) bool {
	c := ch.conn
	if c.user == userAborted {
		return ch.toldFlags&codec.FrameReset == 0
	}
	if ch.unconfirmed && ch.bytesSent == 0 && n > 0 {
		return true
	}
	return ch.parting && n == c.out.unsent() && c.out.sent <= c.out.written && !c.out.discarded
}
