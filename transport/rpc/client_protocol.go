package rpc

import (
	"fmt"
	"net"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

var (
	errReplaced = fmt.Errorf("%w: another kind of server answers at the address", resume.ErrLost)
	errClosing  = fmt.Errorf("%w: the server is shutting down", resume.ErrRefused)
)

// clientProtocol is a Client as its session sees it: the [resume.Protocol] methods, kept out of the
// API. A client's sessions do not overlap.
type clientProtocol Client

func (*clientProtocol) AppendState(b []byte) []byte { return b }

func (cp *clientProtocol) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	c := (*Client)(cp)
	state := codec.RPCState{Slots: codec.MaxSlots, MaxPayload: maxPayload}
	if !peer.Foreign {
		var err error
		if state, err = codec.ParseRPCState(peer.State); err != nil {
			return nil, err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return nil, net.ErrClosed
	case c.session != nil && c.foreign != peer.Foreign:
		return nil, errReplaced
	case c.session == nil && state.Closing:
		return nil, errClosing
	case c.session == nil:
		c.beginLocked(peer.Foreign, state)
	}
	c.link, c.leaving = l, c.leaving || state.Closing
	c.clientFlow = clientFlow{mostCredits: min(grant(l.Credits()), len(c.slots))}
	c.sendLimit, c.recvLimit = thresholds(l, peer)
	if !c.foreign {
		c.credits = max(1, min(c.mostCredits, grant(int(peer.Hello.Credits))))
	}
	c.probation.calm = time.Now()
	for i := range c.slots {
		s := &c.slots[i]
		// A release may have gone down with the last link.
		if s.kept = !c.foreign && s.xid != codec.SlotXID(i); s.call != nil && s.call.abandoned {
			c.enqueueLocked(s.call)
		}
	}
	l.RequestTick()
	c.admitLocked()
	c.wakeAllLocked()
	c.channel = &channel{end: cp, link: l}
	c.channel.sender = l.Sender(c.channel, &c.mu)
	return c.channel, nil
}

// beginLocked sets up a session at its first link.
func (c *Client) beginLocked(foreign bool, state codec.RPCState) {
	c.session, c.foreign, c.leaving = c.starting, foreign, false
	c.maxPayload = int(min(uint32(c.cfg.MaxPayload), state.MaxPayload))
	c.slots = make([]callSlot, min(c.cfg.Credits, int(state.Slots)))
	for i := len(c.slots) - 1; i >= 0; i-- {
		c.slots[i].xid = codec.SlotXID(i)
		c.free = append(c.free, &c.slots[i])
	}
	c.count.sessions++
}

func (cp *clientProtocol) Detach() {
	c := (*Client)(cp)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.link, c.lostAt = nil, time.Now()
	for i := range c.slots {
		s := &c.slots[i]
		p := s.call
		if s.notice = 0; p == nil {
			continue
		}
		if p.state == stateSent && !p.abandoned && !c.dropped && c.probation.blame(p, c.lostAt) {
			p.err = errBreaksLink
		}
		if p.fetching = false; p.state != stateAnswered {
			p.state = stateHeld
		}
		c.wakeLocked(p)
		if p.abandoned && c.foreign {
			c.vacateLocked(p)
		}
	}
	c.probation.reset()
	c.ready.reset()
	c.ops.reset()
	if s := c.session; c.closed || c.byeSent {
		go s.End(nil)
	}
}

func (cp *clientProtocol) End(err error) {
	c := (*Client)(cp)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.session == nil {
		return // a dial failed
	}
	for i := range c.slots {
		p := c.slots[i].call
		if p == nil {
			continue
		}
		if p.slot = nil; p.sent && !p.idempotent && p.err == nil {
			if p.err = ErrOutcomeUnknown; err != nil {
				p.err = fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
			}
		}
		c.wakeLocked(p)
	}
	c.session, c.slots, c.free, c.maxPayload = nil, nil, nil, c.cfg.MaxPayload
	if c.waiting.len() > 0 {
		c.redialLocked()
	}
}

func (cp *clientProtocol) Receive(l *link.Link, msg []byte) {
	c := (*Client)(cp)
	c.mu.Lock()
	if c.link != l || c.deaf {
		c.mu.Unlock()
		return
	}
	c.count.bytesReceived += uint64(len(msg))
	body, err := c.scratch.Parse(msg)
	switch h := &c.scratch; {
	case c.foreign:
		// The RFC has a requester drop what it cannot use. A call would be of a backchannel.
		if err == nil && !h.Extended() && h.Fault <= codec.FaultChunk && (h.Proc != codec.ProcMsg || !codec.IsCall(body)) {
			c.foreignReplyLocked(h, body)
		}
		err = nil
	case err != nil:
	case h.Proc == codec.ProcControl:
		err = c.controlLocked(body)
	case h.Proc == codec.ProcAck:
		c.controlBusy = false
	default:
		err = c.replyLocked(h, body)
	}
	s, over := c.session, c.byeSent && !c.controlBusy
	c.deaf = err != nil
	c.mu.Unlock()
	if err != nil {
		l.Fail(err)
	} else if over {
		s.End(nil)
	}
}

func (c *Client) controlLocked(body []byte) error {
	if c.ackDue {
		return nonsense("a second control message came before the first was answered")
	}
	for c.ackDue = true; len(body) > 0; {
		n, rest, err := codec.ParseNotice(body)
		if err != nil {
			return err
		}
		c.leaving, body = c.leaving || n.Kind == codec.NoticeClosing, rest
	}
	return nil
}

func (c *Client) replyLocked(h *codec.RDMAHeader, body []byte) error {
	var p *pending
	if i := codec.XIDSlot(h.XID); i < len(c.slots) {
		p = c.slots[i].call
	}
	if p == nil || p.xid != h.XID || p.state != stateSent || h.Proc == codec.ProcAbandon {
		return nonsense("no call waits for a reply with the XID %#x", h.XID)
	}
	c.answerLocked(p, h, body)
	return nil
}

func (c *Client) foreignReplyLocked(h *codec.RDMAHeader, body []byte) {
	credits := int(max(1, min(h.Credits, uint32(c.mostCredits))))
	if c.credits == 0 {
		if !c.greetedAt.IsZero() && h.XID == c.greeting {
			c.credits = credits
		}
		return
	}
	for i := range c.slots {
		if p := c.slots[i].call; p != nil && p.xid == h.XID && p.state == stateSent {
			c.credits = credits
			c.answerLocked(p, h, body)
			return
		}
	}
}

// answerLocked hands p its answer. h is c.scratch.
func (c *Client) answerLocked(p *pending, h *codec.RDMAHeader, body []byte) {
	c.inFlight--
	c.link.Note(link.Delivered)
	if p.losses > 0 {
		c.probation.remove(p)
	}
	c.wakeLocked(p)
	if p.state, p.fetching = stateAnswered, h.Fault == codec.FaultRoom; !p.fetching {
		if !c.foreign {
			p.slot.xid, p.slot.kept = p.xid, true
			c.link.RequestTick()
		}
		c.vacateLocked(p)
	} else if p.abandoned {
		c.enqueueLocked(p)
	}
	if p.abandoned {
		return
	}
	c.hintLocked(p.proc, h)
	for _, chunk := range h.Writes {
		c.count.bytesReceived += uint64(chunk.Size())
	}
	c.count.bytesReceived += uint64(h.Reply.Size())
	p.body = append(p.body[:0], body...)
	p.answer, *h = *h, p.answer
}

func (cp *clientProtocol) Polled(l *link.Link) {
	c := (*Client)(cp)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link == l {
		c.pumpLocked()
	}
}

// Tick releases the replies that no later call has, and gives up on a foreign server's silence.
func (cp *clientProtocol) Tick(l *link.Link, probe bool) {
	c := (*Client)(cp)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.link != l {
		return
	}
	if c.foreign {
		c.watchLocked(l)
		return
	}
	c.noticesDue = c.noticesDue || probe
	for i := range c.slots {
		if s := &c.slots[i]; s.kept && s.notice == 0 {
			s.kept, s.notice, c.noticesDue = false, codec.NoticeRelease, true
		}
	}
	c.pumpLocked()
}

// watchLocked drops a link on which a call is overdue: RFC 8166 resends only on a new one.
func (c *Client) watchLocked(l *link.Link) {
	var oldest time.Time
	if c.credits == 0 {
		oldest = c.greetedAt
	}
	for i := range c.slots {
		if p := c.slots[i].call; p != nil && p.state == stateSent && (oldest.IsZero() || p.sentAt.Before(oldest)) {
			oldest = p.sentAt
		}
	}
	switch {
	case oldest.IsZero() || c.cfg.ResendTimeout < 0:
	case time.Since(oldest) >= c.cfg.ResendTimeout:
		c.dropped = true
		l.Fail(errUnanswered)
	default:
		l.RequestTick()
	}
}
