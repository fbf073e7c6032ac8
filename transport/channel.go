package transport

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/resume"
)

// A channel is the state of a Conn on one link, guarded by Conn.mu. It is the link's [resume.Channel] and its
// [link.Source]. This file has its life and its receiving side, and channel_send.go its sending side.
type channel struct {
	conn                     *Conn
	link                     *link.Link
	sender                   link.Sender
	open                     bool
	since                    time.Duration // when it was attached, by link.Now
	overlaps                 bool          // the peer resends from its last acknowledged byte, so some data may come twice
	unconfirmed              bool          // this side sends ahead of the answer to its commit
	bytesSent, bytesReceived uint64
	noted                    link.Activity // what the link has been told already

	sideband     rawconn.Sideband // nil unless RPC's bulk transfers use the link too
	carriesReads bool             // both sides may post RDMA Reads

	credits        credits
	tuner          tuner
	rttSampler     rttSampler
	wantedReceives int // how many receives the tuner wants the link to have
	baseSends      int // the send contexts that the link has without borrowing

	maxFrame   int // the largest frame that fits both the peer's receive buffers and this side's send buffers
	maxAtOnce  int // the most that writeAtOnceLocked takes
	loanSize   int // the payload of a lent send buffer; 0 if loans are not worthwhile
	lowCredits int // with this few credits left, the peer is sure to grant more once it has reposted its receives

	toldFlags  codec.FrameFlags // the lasting flags that have been sent
	askFlags   codec.FrameFlags // flags to send once
	answerDue  bool             // the peer wants a frame
	recalling  bool             // this side has sent a recall, and waits for the yield
	yieldDue   bool             // the peer has sent a recall, and waits for the yield
	blocked    bool             // a frame has had to wait, and the peer has not been told
	ackSent    uint64           // the Ack of the last frame sent
	limitSent  uint64           // the Limit of the last frame sent
	flushAsked uint64           // Flush has asked for an acknowledgement up to here

	burst   int // small frames since the user last waited for input
	cork    cork
	stalled bool // data waits for a credit, and that has been counted

	port uint16 // the closed listener's private port, as last passed to the session; only Receive uses it

	// For Close.
	heard      bool // a frame has come since Close last checked
	peerSilent bool // Close has found the peer silent, so the FIN may take the last credit
	finLeft    finMark
}

func newChannel(c *Conn, l *link.Link, peer resume.Peer) *channel {
	ch := &channel{
		conn: c, link: l, open: true, since: link.Now(),
		credits:    credits{held: peer.Left(int(peer.Hello.Credits)), granted: peer.Left(l.InitialCredits())},
		overlaps:   peer.Early && c.listener != nil,
		maxFrame:   min(int(min(peer.Hello.RecvSize, codec.MaxFragment)), l.Shape().LargeSendSize),
		lowCredits: int(peer.Hello.Credits) / 4,
	}
	ch.baseSends = l.Shape().SendDepth
	ch.carriesReads = peer.Params.InitiatorDepth > 0 && peer.Params.ResponderDepth > 0
	ch.maxAtOnce = min(smallFrame, ch.maxFrame) - codec.FrameHeaderSize
	ch.loanSize = loanSize(l.Shape().LargeSendSize, ch.maxFrame)
	ch.sender = l.Sender(ch, &c.mu)
	l.LendTo(ch)
	c.moved = false // this link has not been asked for a tick
	return ch
}

func (ch *channel) Close() {
	ch.conn.mu.Lock()
	ch.closeLocked()
	ch.conn.unlockAndTell()
}

func (ch *channel) closeLocked() {
	if !ch.open {
		return
	}
	c := ch.conn
	c.noteLinkLossLocked()
	ch.open, c.channel = false, nil
	c.delivery.link.Store(nil)
	if ch.sideband != nil {
		ch.sideband.Close()
	}
	c.in.queue.copyLent()
	c.out.queue.copyLent()
	c.updateHeldLocked()
}

// Receive takes one frame, in the completion handler. It leaves any answer to Polled.
func (ch *channel) Receive(msg []byte) {
	if len(msg) == 0 {
		ch.receiveFiller()
		return
	}
	var frame codec.Frame
	payload, err := frame.Parse(msg)
	c := ch.conn
	c.mu.Lock()
	if !ch.open {
		c.mu.Unlock()
		return
	}
	if err == nil {
		err = ch.receiveLocked(&frame, payload)
	}
	if err != nil {
		ch.closeLocked() // ignore whatever follows a protocol violation
	}
	if c.delivery.to != nil {
		c.deliverLocked()
	}
	reset := err == nil && frame.Flags&codec.FrameReset != 0
	if err == nil && ch.credits.exhausted() {
		err = errNoCredits // fail the link, since a new one starts with fresh credits
	}
	if err == nil && frame.Flags&(codec.FrameReset|codec.FrameBye|codec.FrameMoved) == 0 {
		c.mu.Unlock()
		return
	}
	finished := c.finishedLocked()
	c.mu.Unlock()
	switch {
	case reset:
		c.session.End(errReset)
	case err != nil:
		ch.link.Fail(err)
	case c.listener != nil: // only a listener sends the flags below
	case frame.Flags&codec.FrameBye != 0 && finished:
		c.session.End(nil)
	case frame.Flags&codec.FrameMoved != 0 && frame.Port != ch.port:
		ch.port = frame.Port
		c.session.ListenerMoved(frame.Port)
	}
}

// receiveFiller takes an empty message, with which the peer gives up a recalled credit.
func (ch *channel) receiveFiller() {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	if err := ch.credits.receive(0); err != nil && ch.open {
		ch.closeLocked()
		ch.link.Fail(err)
	}
}

func (ch *channel) receiveLocked(frame *codec.Frame, payload []byte) error {
	c := ch.conn
	if err := ch.credits.receive(int(frame.Grant)); err != nil {
		return err
	}
	ch.heard = true
	if frame.Ack > c.out.acked {
		ch.noteLocked(link.Delivered)
	}
	if err := c.acknowledgeLocked(frame.Ack, frame.Limit); err != nil {
		return err
	}
	if frame.Flags&codec.FrameNotices != 0 {
		if err := ch.takeNoticesLocked(payload); err != nil {
			return err
		}
		payload = nil
	}
	ch.bytesReceived += uint64(len(payload))
	if ch.overlaps {
		payload = c.in.dropKnown(frame, payload)
	}
	// A closed Conn acknowledges nothing more, so that the peer's Flush tells the truth.
	if fin := frame.Flags&codec.FrameFIN != 0; (len(payload) > 0 || fin) && c.user == userOpen {
		if err := ch.acceptLocked(frame, payload); err != nil {
			return err
		}
		ch.tuner.arrived(len(payload), c.in.consumed)
		ch.noteLocked(link.Advanced)
		ch.answerDue = ch.answerDue || fin
	}
	if ch.rttSampler.holds() {
		ch.rttSampler.acknowledged(c.out.acked, &c.roundTrip)
	}
	if frame.Flags&^codec.FrameMessages != 0 {
		ch.applyFlagsLocked(frame)
	}
	c.noteFinishedLocked()
	return nil
}

// noteLocked tells the link of a kind of progress, the first time.
func (ch *channel) noteLocked(a link.Activity) {
	if ch.noted&a == 0 {
		ch.noted |= a
		ch.link.Note(a)
	}
}

// applyFlagsLocked acts on the flags that few frames have.
func (ch *channel) applyFlagsLocked(frame *codec.Frame) {
	c, flags := ch.conn, frame.Flags
	if flags&codec.FrameClosed != 0 {
		c.peerClosedLocked()
	}
	if flags&codec.FrameClosedSeen != 0 && c.user != userOpen {
		c.in.refusalSeen = true
	}
	if flags&codec.FrameRecall != 0 {
		ch.yieldDue = true
		ch.credits.recall()
	}
	if flags&codec.FrameYield != 0 && ch.recalling {
		ch.recalling = false
		c.yieldedLocked()
	}
	if flags&codec.FrameBlocked != 0 {
		ch.tuner.peerBlocked(frame.RoundTrip)
	}
	if flags&codec.FramePing != 0 {
		ch.answerDue = true
	}
}

// Polled sends what a batch of completions has made due or possible: grants, answers, and data that had to wait.
func (ch *channel) Polled() {
	ch.conn.mu.Lock()
	if ch.open {
		ch.fitLocked()
		if ch.Due() {
			ch.sender.PumpLocked()
		}
	}
	ch.conn.unlockAndTell()
}

func (ch *channel) Tick(ping bool) {
	c := ch.conn
	c.mu.Lock()
	if ch.open {
		ch.tickLocked(ping)
	}
	c.mu.Unlock()
}

// tickLocked sends an acknowledgement that no other frame has carried, and frees the memory of an idle Conn.
func (ch *channel) tickLocked(ping bool) {
	c := ch.conn
	ch.answerDue = ch.answerDue || ch.ackSent != c.in.received
	if ping {
		ch.askFlags |= codec.FramePing
	}
	c.sampleProgressLocked()
	c.in.queue.copyLentIfStuck()
	c.out.queue.copyLentIfStuck()
	if !c.moved {
		c.trimLocked()
	}
	ch.shrinkLocked()
	if c.moved || c.in.queue.len+c.out.queue.len > 0 {
		ch.link.RequestTick()
	}
	c.moved = false
	ch.sender.PumpLocked()
}

// Owed implements [resume.Channel].
func (ch *channel) Owed() (owed bool, bytes int) {
	c := ch.conn
	c.mu.Lock()
	out, to, live := &c.out, c.delivery.to, ch.open && !c.out.discarded
	blocked := out.limit-out.written < c.window/2 // it may be waiting to hear that the peer has read on
	if ch.sideband != nil {
		owed, bytes = ch.sideband.Owed()
	}
	owed, bytes = owed || out.end() > out.acked || blocked, bytes+int(out.sent-out.acked)
	c.mu.Unlock()
	return live && (owed || to != nil && to.Awaits()), bytes
}

// Traffic implements [resume.Channel].
func (ch *channel) Traffic() (sent, received uint64) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	if ch.sideband != nil {
		sent, received = ch.sideband.Traffic()
	}
	return sent + ch.bytesSent, received + ch.bytesReceived
}

// acceptLocked takes a frame's payload and FIN.
func (ch *channel) acceptLocked(frame *codec.Frame, payload []byte) error {
	c, in := ch.conn, &ch.conn.in
	m := modeBytes
	if frame.Flags&codec.FrameMessages != 0 {
		m = modeMessages
	}
	end := frame.Seq + uint64(len(payload))
	switch {
	case frame.Seq != in.received || in.fin:
		return protocolError("data at %d does not follow what came up to %d", frame.Seq, in.received)
	case end > in.window.promised:
		return protocolError("data up to %d overruns the window, which ends at %d", end, in.window.promised)
	case len(payload) > 0 && in.mode != modeUnset && in.mode != m:
		return protocolError("data from %d to %d switches between bytes and messages", frame.Seq, end)
	}
	in.received = end
	if len(payload) > 0 {
		in.mode = m
		ch.placeLocked(payload)
	}
	if frame.Flags&codec.FrameFIN != 0 {
		in.received++
		in.fin = true
	}
	c.noteMovedLocked()
	c.readers.signal.Notify()
	return nil
}

// placeLocked puts payload into the inbound stream. The payload lies in a receive buffer, and is valid only until the
// completion handler returns, unless the link lends that buffer.
func (ch *channel) placeLocked(payload []byte) {
	in := &ch.conn.in
	if d := &ch.conn.delivery; d.to != nil && !d.busy && in.queue.len == 0 {
		d.next = payload
		return
	}
	if len(payload) >= lendFrames && !ch.conn.unaccepted && in.queue.owned.len <= lendBehind {
		if loan := ch.link.LendReceived(); loan != nil {
			in.queue.pushLent(loan, payload, nil)
			return
		}
	}
	if in.mode == modeBytes && in.queue.len == 0 {
		n := copy(in.into[in.intoN:], payload)
		in.intoN += n
		if n == len(payload) {
			return
		}
		payload = payload[n:]
	}
	in.queue.push(payload)
}

// GiveBack implements [link.LoanHolder].
func (ch *channel) GiveBack() { ch.Close() }

// Confirmed implements [resume.Channel].
func (ch *channel) Confirmed(state []byte) error {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.unconfirmed = false
	err := ch.confirmLocked(state)
	ch.conn.noteFinishedLocked()
	return err
}

// Refused implements [resume.Channel].
func (ch *channel) Refused() {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	if ch.open {
		ch.conn.delivery.refused = ch.link
	}
}

func (ch *channel) confirmLocked(state []byte) error {
	c := ch.conn
	acked := c.out.acked
	err := c.applyStateLocked(state)
	if c.out.acked > acked {
		ch.link.Note(link.Advanced)
	}
	return err
}
