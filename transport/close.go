package transport

import (
	"net"
	"time"

	"github.com/goxprt/xprt/codec"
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

// endIfStalled ends a closed Conn that has made no progress for its resume window, and else looks again later.
func (c *Conn) endIfStalled() {
	c.mu.Lock()
	limit := c.cfg.ResumeWindow
	if c.out.unacked() > 0 { // acknowledgements may be further apart than a short window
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
	c.tidyHeldLocked()
	c.session.MarkFinished()
	c.pumpLocked()
	c.mu.Unlock()
	return nil
}

// shutLocked takes the Conn from its user. If the session has not ended within limit, it calls expire.
func (c *Conn) shutLocked(how userState, limit time.Duration, expire func()) {
	c.user = how
	c.in.queue.release()
	c.in.message.release()
	c.tidyHeldLocked()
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
