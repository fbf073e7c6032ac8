package transport

import (
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

const (
	// After burstLimit small frames with no wait for input, the user is taken to be streaming. Data of less than
	// smallFrame bytes then waits for the previous small frame's completion, so that writes coalesce.
	burstLimit = 4
	smallFrame = lendWrites
)

// A cork is set while a small frame is in flight and further small writes should wait for it.
type cork struct{ set atomic.Bool }

// Completed implements [sendctx.Completer]. Polled follows, and sends what has gathered.
func (k *cork) Completed(error) { k.set.Store(false) }

// joinsCorkedLocked reports whether the last n bytes have joined a small frame that already waits for the cork. They
// then need no pump, since the cork's completion brings one.
func (ch *channel) joinsCorkedLocked(n int) bool {
	unsent := ch.conn.out.unsent()
	return n < unsent && unsent <= ch.maxAtOnce && ch.cork.set.Load()
}

// A finMark is set once the FIN, and so all data before it, has left the process.
type finMark struct{ atomic.Bool }

// Completed implements [sendctx.Completer].
func (m *finMark) Completed(err error) { m.Store(err == nil) }

// pumpLocked sends what is due, if there is a link. It releases mu while it posts.
func (c *Conn) pumpLocked() {
	if c.channel != nil {
		c.channel.sender.PumpLocked()
	}
}

// Due implements [link.Source].
func (ch *channel) Due() bool {
	return ch.open && (ch.conn.out.unsent() > 0 || ch.controlDueLocked() || ch.sidebandDue() || ch.credits.surplus > 0)
}

// Fill implements [link.Source].
func (ch *channel) Fill(batch *sendctx.Ring) (added bool) {
	added = ch.sidebandDue() && ch.addSidebandLocked(batch)
	for ch.addFrameLocked(batch) {
		added = true
	}
	for ch.credits.surplus > 0 && batch.Room() > 1 && ch.credits.discard() {
		batch.Add(verbs.SendWR{Op: verbs.OpSend}, nil) // an empty message uses up a recalled credit
		added = true
	}
	ch.link.KeepArmed(ch.conn.out.unsent() > 0 || ch.sidebandDue() || ch.credits.surplus > 0)
	return added
}

// controlDueLocked reports whether a frame is due even if it carries no data.
func (ch *channel) controlDueLocked() bool {
	return ch.credits.grantDue() || ch.answerDue || ch.askFlags != 0 || ch.yieldDue && ch.conn.out.unsent() == 0 ||
		ch.windowDueLocked() || ch.conn.mayAwaitAckLocked() && ch.flushDueLocked() || !ch.conn.steadyLocked() && ch.endingDueLocked()
}

// steadyLocked reports whether nothing has begun to end, so that there is no FIN and no lasting flag.
func (c *Conn) steadyLocked() bool {
	return c.user == userOpen && !c.out.fin && !c.out.peerClosed && c.movedTo == 0
}

func (ch *channel) endingDueLocked() bool {
	return ch.conn.finDueLocked() || ch.conn.lastingFlagsLocked() != ch.toldFlags
}

func (ch *channel) windowDueLocked() bool {
	in := &ch.conn.in
	return in.consumed+in.window.size >= ch.limitSent+in.window.size/4
}

// mayAwaitAckLocked is a cheap test ahead of flushDueLocked. Only a Flush, or a Write into a window that has grown,
// waits for an acknowledgement.
func (c *Conn) mayAwaitAckLocked() bool {
	return c.out.flushers > 0 || c.out.limit > c.out.acked+c.window
}

// flushDueLocked reports whether to ask for an acknowledgement, since a Flush or a Write waits for one.
func (ch *channel) flushDueLocked() bool {
	out := &ch.conn.out
	return (out.flushers > 0 || ch.conn.overQuotaLocked()) && out.sent > max(ch.flushAsked, out.acked)
}

func (c *Conn) finDueLocked() bool {
	return c.out.fin && c.out.sent == c.out.written && !c.out.discarded
}

// lastingFlagsLocked returns the flags that every frame repeats once they hold.
func (c *Conn) lastingFlagsLocked() (flags codec.FrameFlags) {
	switch c.user {
	case userClosed:
		flags = codec.FrameClosed
	case userAborted:
		flags = codec.FrameClosed | codec.FrameReset
	}
	if c.out.peerClosed {
		flags |= codec.FrameClosedSeen
	}
	if c.movedTo != 0 {
		flags |= codec.FrameMoved
	}
	if c.listener != nil && c.finishedLocked() {
		flags |= codec.FrameBye
	}
	return flags
}

// addFrameLocked adds one frame to the batch, and reports whether it did.
func (ch *channel) addFrameLocked(batch *sendctx.Ring) bool {
	c, out := ch.conn, &ch.conn.out
	unsent := out.unsent()
	n := min(unsent, ch.maxFrame-codec.FrameHeaderSize)
	mayWait := !out.fin && out.flushers == 0
	if mayWait && ch.rttSampler.holds() {
		n = 0
	}
	small := n == unsent && n < smallFrame
	coalesce := small && ch.burst >= burstLimit && mayWait
	// A paused peer grants nothing, so the last credits are kept for full frames and for the close.
	saving := n < ch.maxFrame/2 && ch.credits.held <= ch.lowCredits && mayWait
	if (n == 0 || saving || coalesce && ch.cork.set.Load()) && !ch.controlDueLocked() {
		return false
	}
	last := !ch.credits.canSend()
	if ch.credits.held == 0 || last && !ch.spendsLastCreditLocked(n) {
		ch.blocked = true
		if n > 0 && !ch.stalled {
			ch.stalled = true
			c.count.stalls++
		}
		return false
	}
	if out.queue.lent.Len() > 0 && n > 0 && !last {
		var run *lentRun
		if run, n = ch.cutLocked(n); run != nil {
			return ch.addLentLocked(batch, run)
		}
	}
	buf := batch.Stage(codec.FrameHeaderSize + n)
	if buf == nil && !last && ch.controlDueLocked() { // control must not wait for a large buffer
		buf, n = batch.Stage(0), 0
	}
	// The last credit is not spent on a part of the data, which is all that a small send buffer would hold.
	if buf == nil || last && len(buf) < codec.FrameHeaderSize+n {
		return false
	}

	frame := codec.Frame{Seq: out.sent}
	n = min(n, len(buf)-codec.FrameHeaderSize)
	var done sendctx.Completer
	if n > 0 {
		out.queue.peek(buf[codec.FrameHeaderSize:][:n], int(out.sent-out.acked))
		ch.carryLocked(&frame, n)
		if small {
			ch.burst = min(ch.burst+1, burstLimit)
		}
		// What a short buffer has left over must not wait, or it would leave at one such buffer a round trip.
		if coalesce && n == unsent && !ch.cork.set.Swap(true) {
			done = &ch.cork
		}
	}
	ch.fillHeaderLocked(&frame)
	frame.Put(buf)
	batch.Send(codec.FrameHeaderSize+n, ch.completerOf(&frame, done))
	return true
}

// completerOf returns what to notify when frame has left: finLeft if it carries the FIN, and otherwise other.
func (ch *channel) completerOf(frame *codec.Frame, other sendctx.Completer) sendctx.Completer {
	if frame.Flags&codec.FrameFIN != 0 {
		return &ch.finLeft
	}
	return other
}

// cutLocked shortens a frame of n bytes so that it ends where a lent run begins or ends. If the frame is then exactly
// one run, it returns that run, which can be sent without a copy. While credits are few it makes no short frames, which
// would waste them.
func (ch *channel) cutLocked(n int) (whole *lentRun, cut int) {
	out := &ch.conn.out
	left, run, _ := out.queue.locate(int(out.sent - out.acked))
	switch {
	case left > n, left < n && left < ch.maxFrame/2 && ch.credits.held <= ch.lowCredits:
		return nil, n
	case run == nil, left < len(run.data):
		return nil, left
	case out.fin && left == out.unsent(): // the FIN's frame has a Completer of its own
		return nil, left
	}
	return run, left
}

// addLentLocked adds the frame that run lies in to the batch, and reports whether there was room.
func (ch *channel) addLentLocked(batch *sendctx.Ring, run *lentRun) bool {
	if batch.Room() == 0 {
		return false
	}
	frame := codec.Frame{Seq: ch.conn.out.sent}
	ch.carryLocked(&frame, len(run.data))
	ch.fillHeaderLocked(&frame)
	frame.Put(run.frame)
	run.loan.Send(batch, run.frame)
	return true
}

// carryLocked accounts for the next n bytes as frame's payload.
func (ch *channel) carryLocked(frame *codec.Frame, n int) {
	c, out := ch.conn, &ch.conn.out
	c.count.replayed += min(uint64(n), out.high-out.sent)
	out.sent += uint64(n)
	ch.bytesSent += uint64(n)
	ch.link.Note(link.Sent)
	ch.stalled = false
	ch.blocked = ch.blocked || out.limit-out.written < c.window/8 || ch.credits.held <= 2 && out.sent < out.written
	if ch.blocked || ch.rttSampler.state != samplerIdle {
		ch.sampleRTTLocked(frame)
	}
	if out.mode == modeMessages {
		frame.Flags |= codec.FrameMessages
	}
}

// fillHeaderLocked puts into frame all that the peer should know, and spends its credit.
func (ch *channel) fillHeaderLocked(frame *codec.Frame) {
	c, out := ch.conn, &ch.conn.out
	if !c.steadyLocked() {
		ch.addEndingLocked(frame)
	}
	out.high = max(out.high, out.sent)
	if c.mayAwaitAckLocked() && ch.flushDueLocked() {
		frame.Flags |= codec.FramePing
		ch.flushAsked = out.sent
	}
	frame.Flags |= ch.askFlags
	ch.askFlags, ch.answerDue = 0, false

	if ch.blocked {
		frame.Flags |= codec.FrameBlocked
		frame.RoundTrip, ch.blocked = c.roundTrip, false
	}
	if ch.yieldDue && out.unsent() == 0 {
		frame.Flags |= codec.FrameYield
		ch.yieldDue = false
	}

	frame.Ack, frame.Limit = c.in.received, c.in.advertise()
	ch.ackSent, ch.limitSent = frame.Ack, frame.Limit
	frame.Grant = uint16(ch.credits.send())
}

func (ch *channel) addEndingLocked(frame *codec.Frame) {
	c := ch.conn
	if c.finDueLocked() {
		frame.Flags |= codec.FrameFIN
		c.out.sent++
		ch.link.Note(link.Sent)
	}
	ch.toldFlags = c.lastingFlagsLocked()
	frame.Flags |= ch.toldFlags
	frame.Port = c.movedTo
}

// spendsLastCreditLocked reports whether a frame of n bytes may take the credit that is normally kept for a grant. A
// reset may, and so may the last data and the FIN, since a silent peer grants nothing and would never get them. The
// first data behind a commit may too, since the peer then still has all of its own credits.
func (ch *channel) spendsLastCreditLocked(n int) bool {
	c := ch.conn
	if c.user == userAborted {
		return ch.toldFlags&codec.FrameReset == 0
	}
	if ch.unconfirmed && ch.bytesSent == 0 && n > 0 {
		return true
	}
	return ch.peerSilent && n == c.out.unsent() && c.out.sent <= c.out.written && !c.out.discarded
}
