package transport

import (
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// protocol is a Conn as its session sees it: the [resume.Protocol] methods, kept out of the API.
type protocol Conn

func nonsense(format string, a, b uint64) error {
	return fmt.Errorf("%w from the peer: %s", codec.ErrMalformed, fmt.Sprintf(format, a, b))
}

func (p *protocol) AppendState(b []byte) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	// The peer learns nothing from this that a frame need not repeat, so flow does not note it.
	return codec.StreamState{
		Ack: p.in.received, Consumed: p.in.consumed,
		Window: uint32(p.cfg.Window), MaxMessage: uint32(p.cfg.MaxMessage),
	}.Append(b)
}

func (p *protocol) Attach(l *link.Link, peer resume.Peer) error {
	state, err := codec.ParseStreamState(peer.State)
	if err != nil {
		return err
	}
	c := (*Conn)(p)
	c.mu.Lock()
	first := c.window == 0
	err = c.attachLocked(l, peer.Hello, state)
	c.mu.Unlock()
	if err == nil && first && c.listener != nil {
		c.listener.offer(c)
	}
	return err
}

func (c *Conn) attachLocked(l *link.Link, hello codec.Hello, state codec.StreamState) error {
	if c.window == 0 {
		if state.Window < resume.MinWindow {
			return nonsense("a window of %d bytes is below %d", uint64(state.Window), resume.MinWindow)
		}
		c.window = min(uint64(c.cfg.Window), uint64(state.Window))
		c.maxMessage = int(min(uint32(c.cfg.MaxMessage), state.MaxMessage))
	}
	if err := c.acknowledgeLocked(state.Ack, state.Consumed, c.out.high); err != nil {
		return err
	}
	if l == nil {
		if !c.in.fin && !c.closed {
			return fmt.Errorf("%w: it ended before the end of its stream", ErrConnLost)
		}
		c.peerClosedLocked()
		return nil
	}
	// Everything past the peer's acknowledgement is framed afresh, for this link's buffers.
	c.link, c.out.sent = l, c.out.acked
	c.flow = flow{
		credits: int(hello.Credits) - 1, granted: l.Credits() - 1,
		maxFrame: int(min(hello.RecvSize, codec.MaxFragment)), cork: new(cork),
	}
	c.touchLocked()
	c.settleLocked()
	c.wakeAllLocked() // waiters move to the new link's poller
	return nil
}

func (p *protocol) Detach() {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link = nil
	c.trimLocked() // no tick will come
}

func (p *protocol) End(err error) {
	c := (*Conn)(p)
	c.mu.Lock()
	c.ended, c.err = true, err
	c.out.queue.release()
	c.trimLocked()
	if c.linger != nil {
		c.linger.Stop()
	}
	c.wakeAllLocked()
	c.mu.Unlock()
	if c.listener != nil {
		go c.listener.retire(c)
	}
}

func (p *protocol) Held() int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	held := p.out.queue.size() + p.in.queue.size()
	if saved := p.in.message.saved; saved != nil {
		held += cap(saved.B)
	}
	return int64(held)
}

func (p *protocol) Receive(l *link.Link, msg []byte) {
	var frame codec.Frame
	payload, err := frame.Parse(msg)
	c := (*Conn)(p)
	c.mu.Lock()
	current := c.link == l
	if current && err == nil {
		err = c.receiveLocked(l, &frame, payload)
	}
	if err != nil && current {
		c.link = nil // nothing after nonsense is believed
	}
	heeded, settled := current && c.listener == nil, c.settledLocked()
	c.mu.Unlock()
	switch {
	case err != nil:
		l.Fail(err)
	case heeded && frame.Flags&codec.FrameReset != 0:
		c.session.End(errNotAccepted)
	case heeded && frame.Flags&codec.FrameBye != 0 && settled:
		c.session.End(nil)
	}
}

func (c *Conn) receiveLocked(l *link.Link, frame *codec.Frame, payload []byte) error {
	f := &c.flow
	if spent := 1 + int(frame.Return); spent > f.granted {
		return nonsense("it used %d credits and had %d", uint64(spent), uint64(f.granted))
	}
	f.granted -= 1 + int(frame.Return)
	if f.credits += int(frame.Grant); f.credits > resume.MaxDepth {
		return nonsense("%d credits are more than %d", uint64(f.credits), resume.MaxDepth)
	}
	if err := c.acknowledgeLocked(frame.Ack, frame.Consumed, c.out.sent); err != nil {
		return err
	}
	if !c.closed { // a closed Conn acknowledges nothing more, so the peer's Flush tells the truth
		if err := c.acceptLocked(frame, payload); err != nil {
			return err
		}
	}
	switch {
	case len(payload) > 0 && 2*f.granted <= l.Backed():
		l.Borrow()
	case frame.Return > 0:
		c.repayLocked(l)
	}
	if frame.Flags&^codec.FrameMessages != 0 {
		c.heedLocked(frame.Flags)
	}
	c.settleLocked()
	return nil
}

// acknowledgeLocked applies the peer's two counts. sent is the most that it can have.
func (c *Conn) acknowledgeLocked(ack, consumed, sent uint64) error {
	out := &c.out
	switch {
	case ack > sent:
		return nonsense("it acknowledged %d, and only %d was sent", ack, sent)
	case ack < out.acked:
		return nonsense("it acknowledged %d after %d", ack, out.acked)
	case consumed > min(ack, out.written) || consumed < out.consumed:
		return nonsense("it has read %d of the %d that it has", consumed, ack)
	}
	if ack > out.acked {
		if !out.peerClosed {
			out.queue.drop(int(min(ack, out.written) - out.acked))
		}
		out.acked = ack
		c.session.Progress()
		c.changeLocked()
	}
	if consumed > out.consumed {
		out.consumed = consumed
		c.writer.signal.Notify()
	}
	return nil
}

// acceptLocked takes a frame's payload and FIN.
func (c *Conn) acceptLocked(frame *codec.Frame, payload []byte) error {
	in, fin := &c.in, frame.Flags&codec.FrameFIN != 0
	if len(payload) == 0 && !fin {
		return nil
	}
	m := modeBytes
	if frame.Flags&codec.FrameMessages != 0 {
		m = modeMessages
	}
	end := frame.Seq + uint64(len(payload))
	switch {
	case frame.Seq != in.received || in.fin:
		return nonsense("data at %d does not follow what came up to %d", frame.Seq, in.received)
	case end > in.consumed+c.window:
		return nonsense("data up to %d overruns the window, which ends at %d", end, in.consumed+c.window)
	case len(payload) > 0 && in.mode != modeUnset && in.mode != m:
		return nonsense("data from %d to %d switches between bytes and messages", frame.Seq, end)
	}
	if in.received = end; len(payload) > 0 {
		if in.mode = m; m == modeBytes && in.queue.len == 0 {
			n := copy(in.direct[in.directN:], payload)
			in.directN, payload = in.directN+n, payload[n:]
		}
		in.queue.push(payload)
	}
	if fin {
		in.received++
		in.fin, c.flow.answer = true, true
	}
	c.session.Progress()
	c.touchLocked()
	c.reader.signal.Notify()
	return nil
}

func (c *Conn) heedLocked(flags codec.FrameFlags) {
	if flags&codec.FrameClosed != 0 {
		c.peerClosedLocked()
	}
	if flags&codec.FrameClosedSeen != 0 && c.closed {
		c.closedSeen = true
	}
	if flags&codec.FrameRecall != 0 {
		c.flow.recalled = true
	}
	if flags&(codec.FramePing|codec.FrameRecall) != 0 {
		c.flow.answer = true
	}
}

func (c *Conn) peerClosedLocked() {
	c.out.peerClosed = true
	c.out.queue.release()
	c.wakeAllLocked()
}

func (c *Conn) settleLocked() {
	if c.settledLocked() {
		c.session.Settle()
	}
}

func (p *protocol) Polled(l *link.Link) {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == l {
		c.flow.owed = max(0, l.Backed()-c.flow.granted)
		c.pumpLocked()
	}
}

// touchLocked notes that data has moved, so that a tick will tidy up when it stops.
func (c *Conn) touchLocked() {
	if c.active = true; c.link != nil {
		c.link.RequestTick()
	}
}

// Tick sends the acknowledgement that nothing else has carried, and makes an idle Conn cheap.
func (p *protocol) Tick(l *link.Link, probe bool) {
	c := (*Conn)(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != l {
		return
	}
	f := &c.flow
	f.answer = f.answer || f.ackSent != c.in.received
	if probe {
		f.ask |= codec.FramePing
	}
	again := c.active
	if !c.active {
		c.trimLocked()
		again = c.in.queue.len+c.out.queue.len > 0
		if c.repayLocked(l); l.Borrowed() > 0 {
			f.ask |= codec.FrameRecall
		}
	}
	if c.active = false; again {
		l.RequestTick()
	}
	c.pumpLocked()
}

// trimLocked gives back the buffers of empty queues.
func (c *Conn) trimLocked() {
	for _, queue := range []*ring{&c.in.queue, &c.out.queue} {
		if queue.len == 0 {
			queue.release()
		}
	}
}

// repayLocked gives back what the link has borrowed from the SRQ and the peer has no credit for.
func (c *Conn) repayLocked(l *link.Link) {
	if l.Borrowed() > 0 {
		f := &c.flow
		l.Repay(min(l.Borrowed(), l.Backed()-f.granted))
		f.owed = l.Backed() - f.granted
	}
}
