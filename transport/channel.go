package transport

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/direct"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// A channel is the state of a Conn on one link, guarded by Conn.mu. It is the link's
// [resume.Channel] and its [link.Source].
type channel struct {
	conn                     *Conn
	link                     *link.Link
	sender                   link.Sender
	open                     bool
	since                    time.Duration // by link.Now
	overlaps                 bool          // the peer sends from its last acknowledgement, not knowing what has arrived
	unconfirmed              bool          // this side does, and waits for the answer to its commit
	bytesSent, bytesReceived uint64
	noted                    link.Activity

	passenger    direct.Passenger // or nil
	carriesReads bool             // both ways

	credits        credits
	tuner          tuner
	pathProbe      pathProbe
	wantedReceives int // by the tuner
	baseSends      int // the contexts that the link has without borrowing

	maxFrame   int // the peer's receive size, or that of this side's send buffers
	maxAtOnce  int // the payload of a small send buffer
	loanSize   int // the payload of a lent send buffer; 0 if it takes none
	lowCredits int // so few that the peer grants more, as soon as it has reposted its receives

	toldFlags  codec.FrameFlags // the lasting flags that have been sent
	askFlags   codec.FrameFlags // flags to send once
	answerDue  bool             // the peer wants a frame
	recalling  bool             // this side has sent a recall, and waits for the yield
	yieldDue   bool             // the peer has
	blocked    bool             // a frame has had to wait, and the peer has not been told
	ackSent    uint64
	limitSent  uint64
	flushAsked uint64 // Flush has asked for an acknowledgement up to here

	burst   int // small frames since the user last waited for input
	cork    cork
	stalled bool // data waits for a credit, and that has been counted

	port uint16 // the listener's private one, as the session knows it; for Receive alone

	// For Close.
	heard   bool // a frame has come since it last looked
	parting bool // it has found the peer silent
	finLeft finMark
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
	ch.maxAtOnce = min(l.Shape().CellSize, ch.maxFrame) - codec.FrameHeaderSize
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
	if ch.passenger != nil {
		ch.passenger.Close()
	}
	c.in.queue.own()
	c.out.queue.own()
	c.tidyHeldLocked()
}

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
		ch.closeLocked() // nothing is believed after a violation
	}
	if c.delivery.to != nil {
		c.deliverLocked()
	}
	reset := err == nil && frame.Flags&codec.FrameReset != 0
	if err == nil && ch.credits.exhausted() {
		err = errNoCredits // a new link brings new ones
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
	case c.listener != nil: // the flags below are a listener's
	case frame.Flags&codec.FrameBye != 0 && finished:
		c.session.End(nil)
	case frame.Flags&codec.FrameMoved != 0 && frame.Port != ch.port:
		ch.port = frame.Port
		c.session.ListenerMoved(frame.Port)
	}
}

// receiveFiller takes an empty message, which only uses up a credit.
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
	if ch.pathProbe.holds() {
		ch.pathProbe.acknowledged(c.out.acked, &c.roundTrip)
	}
	if frame.Flags&^codec.FrameMessages != 0 {
		ch.heedLocked(frame)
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

func (ch *channel) heedLocked(frame *codec.Frame) {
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

// tickLocked sends the acknowledgement that nothing else has carried, and makes an idle Conn cheap.
func (ch *channel) tickLocked(ping bool) {
	c := ch.conn
	ch.answerDue = ch.answerDue || ch.ackSent != c.in.received
	if ping {
		ch.askFlags |= codec.FramePing
	}
	c.sampleProgressLocked()
	c.in.queue.ownIfStuck()
	c.out.queue.ownIfStuck()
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
	if ch.passenger != nil {
		owed, bytes = ch.passenger.Owed()
	}
	owed, bytes = owed || out.end() > out.acked || blocked, bytes+int(out.sent-out.acked)
	c.mu.Unlock()
	return live && (owed || to != nil && to.Awaits()), bytes
}

// Traffic implements [resume.Channel].
func (ch *channel) Traffic() (sent, received uint64) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	if ch.passenger != nil {
		sent, received = ch.passenger.Traffic()
	}
	return sent + ch.bytesSent, received + ch.bytesReceived
}
