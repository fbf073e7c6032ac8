package transport

import (
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/sendctx"
)

const (
	// After burstLimit small frames with no wait for input, the user is streaming. Data of less than
	// smallFrame bytes then waits for the last small frame's completion, and so coalesces.
	burstLimit = 4
	smallFrame = 16 << 10
)

// flow is the state of a Conn that starts anew with each link.
//
// Credits count posted receives. They return without waiting for the user, so a reader that stops
// holds up data, through the window, but never control frames. The last credit is spent only on
// returning credits, so the two sides cannot both run dry; and credits alone are returned only when
// two or more are owed, so such frames do not answer each other for ever.
type flow struct {
	credits  int // messages that this side may send
	granted  int // messages that the peer may send
	owed     int // receives posted that the peer has not been granted
	maxFrame int // the peer's receive size

	told         codec.FrameFlags // the lasting flags that have been sent
	ask          codec.FrameFlags // flags to send once
	answer       bool             // the peer wants a frame
	recalled     bool             // the peer wants its spare credits back
	ackSent      uint64
	consumedSent uint64
	asked        uint64 // Flush has asked for an acknowledgement up to here

	burst   int
	cork    *cork
	stalled bool
}

// A cork is set while a small frame that others should wait for is in flight.
type cork struct{ set atomic.Bool }

// Completed implements [sendctx.Completer]. Polled follows, and sends what has gathered.
func (k *cork) Completed(error) { k.set.Store(false) }

// pumpLocked sends what is due and may be sent. It releases mu while it posts; what others queue
// meanwhile goes out in its next batch.
func (c *Conn) pumpLocked() {
	for l := c.link; l != nil && c.posting != l; l = c.link {
		backlog := c.unsentLocked() > 0
		if !backlog && !c.controlDueLocked() {
			return
		}
		ring := l.Begin()
		if ring == nil {
			return
		}
		frames := 0
		for c.frameLocked(ring) {
			frames++
		}
		l.Want(c.unsentLocked() > 0)
		if frames == 0 {
			l.End()
			return
		}
		c.posting = l
		c.mu.Unlock()
		l.End()
		c.mu.Lock()
		if c.posting == l {
			c.posting = nil
		}
	}
}

func (c *Conn) unsentLocked() int {
	if c.out.peerClosed || c.out.sent >= c.out.written {
		return 0
	}
	return int(c.out.written - c.out.sent)
}

// lastingLocked returns the flags that every frame repeats once they hold.
func (c *Conn) lastingLocked() (flags codec.FrameFlags) {
	if c.closed {
		flags |= codec.FrameClosed
	}
	if c.reset {
		flags |= codec.FrameReset
	}
	if c.out.peerClosed {
		flags |= codec.FrameClosedSeen
	}
	if c.listener != nil && c.settledLocked() {
		flags |= codec.FrameBye
	}
	return flags
}

// settledLocked reports whether both directions are finished, as far as this side is concerned.
func (c *Conn) settledLocked() bool {
	return (c.in.fin || c.closedSeen) && (c.out.peerClosed || c.out.acked > c.out.written)
}

func (c *Conn) windowDueLocked() bool { return c.in.consumed-c.flow.consumedSent >= c.window/4 }

func (c *Conn) finDueLocked() bool {
	return c.out.fin && c.out.sent == c.out.written && !c.out.peerClosed && !c.reset
}

func (c *Conn) flushDueLocked() bool {
	return c.out.flushers > 0 && c.out.sent > max(c.flow.asked, c.out.acked)
}

// controlDueLocked reports whether a frame is due even if it carries no data.
func (c *Conn) controlDueLocked() bool {
	f := &c.flow
	return f.owed >= 2 && f.owed >= f.granted || f.answer || f.ask != 0 ||
		c.windowDueLocked() || c.finDueLocked() || c.flushDueLocked() || c.lastingLocked() != f.told
}

// frameLocked adds one frame to the batch, and reports whether it did.
func (c *Conn) frameLocked(ring *sendctx.Ring) bool {
	f, out := &c.flow, &c.out
	unsent := c.unsentLocked()
	n := min(unsent, f.maxFrame-codec.FrameHeaderSize)
	small := n == unsent && n < smallFrame
	coalesce := small && f.burst >= burstLimit && !out.fin && out.flushers == 0
	if (n == 0 || coalesce && f.cork.set.Load()) && !c.controlDueLocked() {
		return false
	}
	if f.credits == 0 || f.credits == 1 && f.owed == 0 {
		if n > 0 && !f.stalled {
			f.stalled = true
			c.count.stalls++
		}
		return false
	}
	buf := ring.Stage(codec.FrameHeaderSize + n)
	if buf == nil && c.controlDueLocked() { // control must not wait for a large buffer
		buf, n = ring.Stage(0), 0
	}
	if buf == nil {
		return false
	}

	frame := codec.Frame{Seq: out.sent}
	n = min(n, len(buf)-codec.FrameHeaderSize)
	var done sendctx.Completer
	if n > 0 {
		out.queue.peek(buf[codec.FrameHeaderSize:][:n], int(out.sent-out.acked))
		c.session.Strain()
		c.count.replayed += min(uint64(n), out.high-out.sent)
		if out.sent += uint64(n); out.mode == modeMessages {
			frame.Flags |= codec.FrameMessages
		}
		if f.stalled = false; small {
			f.burst = min(f.burst+1, burstLimit)
		}
		if coalesce && !f.cork.set.Swap(true) {
			done = f.cork
		}
	}
	c.signLocked(&frame)
	frame.Put(buf)
	ring.Send(codec.FrameHeaderSize+n, done)
	return true
}

// signLocked puts into frame all that the peer should know, and spends its credit.
func (c *Conn) signLocked(frame *codec.Frame) {
	f, out := &c.flow, &c.out
	if c.finDueLocked() {
		frame.Flags |= codec.FrameFIN
		out.sent++
	}
	out.high = max(out.high, out.sent)
	if c.flushDueLocked() {
		frame.Flags |= codec.FramePing
		f.asked = out.sent
	}
	f.told = c.lastingLocked()
	frame.Flags |= f.told | f.ask
	frame.Ack, frame.Consumed = c.in.received, c.in.consumed
	f.ackSent, f.consumedSent, f.ask, f.answer = frame.Ack, frame.Consumed, 0, false

	frame.Grant = uint16(f.owed)
	f.granted, f.owed = f.granted+f.owed, 0
	if f.credits--; f.recalled {
		spare := max(0, f.credits-2)
		frame.Return, f.credits, f.recalled = uint16(spare), f.credits-spare, false
	}
}
