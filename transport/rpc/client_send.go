package rpc

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
)

// maxCorked is how many calls may wait for a woken caller to post them.
const maxCorked = 32

// clientFlow is the state of a client that starts anew with each link.
type clientFlow struct {
	sendLimit, recvLimit int // the inline thresholds

	credits     int // calls that may be in flight; 0 until a foreign server has answered the greeting
	mostCredits int // that this side's receives back
	inFlight    int

	greeting  uint32 // the XID of the NULL call that opens a link to a foreign server
	greetedAt time.Time

	controlBusy bool // this side's control message is unanswered
	noticesDue  bool // or at least a keepalive
	ackDue      bool
	byeSent     bool
	deaf        bool // nothing after nonsense is believed
	dropped     bool // by this side, so no call is to blame
}

// pumpLocked posts what is due and may be sent. It releases mu while it posts; what others queue
// meanwhile goes out in its next batch.
//
// A batch of replies wakes many callers, who tend to call again at once. While some of them have yet
// to run, posting is left to the last, so that their calls share one post.
func (c *Client) pumpLocked() {
	if c.link != nil {
		c.channel.sender.PumpLocked()
	}
}

func (cp *clientProtocol) due(l *link.Link) bool {
	c := (*Client)(cp)
	return c.link == l && (c.woken == 0 || c.ready.len() >= maxCorked) && c.dueLocked()
}

func (cp *clientProtocol) fill(batch *sendctx.Ring) (added bool) {
	for batch.Room() > 0 && (*Client)(cp).addLocked(batch) {
		added = true
	}
	return added
}

func (c *Client) dueLocked() bool {
	calls := c.ready.len() > 0 || len(c.probation.waiting) > 0
	return calls && (c.inFlight < c.credits || c.greetingDueLocked()) || c.ops.len() > 0 || c.ackDue || c.controlDueLocked()
}

func (c *Client) greetingDueLocked() bool { return c.credits == 0 && c.greetedAt.IsZero() }

func (c *Client) controlDueLocked() bool {
	return (c.noticesDue || c.byeDueLocked()) && !c.controlBusy && !c.foreign
}

func (c *Client) byeDueLocked() bool {
	return c.leaving && !c.byeSent && (c.closed || len(c.free) == len(c.slots))
}

// addLocked adds one work request to the batch, which has room, and reports whether it did.
func (c *Client) addLocked(ring *sendctx.Ring) bool {
	if c.ops.len() > 0 { // a call's binds must be ahead of it
		next := c.ops.pop()
		ring.Add(next.wr, next.done)
		return true
	}
	msg := ring.Stage(0)[:0]
	switch {
	case c.ackDue:
		c.ackDue = false
		msg = appendBare(msg, 0, c.mostCredits, codec.ProcAck)
	case c.controlDueLocked():
		msg = c.appendControlLocked(msg)
	case c.greetingDueLocked() && c.ready.len() > 0:
		msg = c.appendGreetingLocked(msg, c.ready.peek().proc)
	case c.greetingDueLocked() && len(c.probation.waiting) > 0:
		msg = c.appendGreetingLocked(msg, c.probation.waiting[0].proc)
	case c.inFlight >= c.credits:
		return false
	default:
		p := c.probation.next()
		switch {
		case p != nil:
			c.probation.begin(p)
		case c.ready.len() > 0:
			p = c.ready.pop()
		default:
			return false
		}
		msg = c.appendCallLocked(msg, p)
	}
	c.count.bytesSent += uint64(len(msg))
	ring.Send(len(msg), nil)
	return true
}

// appendBare appends a header that has only its fixed part.
func appendBare(b []byte, xid uint32, credits int, proc codec.RDMAProc) []byte {
	h := codec.RDMAHeader{XID: xid, Version: codec.RDMAVersion, Credits: uint32(credits), Proc: proc}
	return h.Append(b)
}

func (c *Client) appendCallLocked(msg []byte, p *pending) []byte {
	c.inFlight++
	c.link.Note(link.Sent)
	p.state, p.slot.kept, p.slot.notice = stateSent, false, 0
	if p.abandoned {
		return appendBare(msg, p.xid, c.mostCredits, codec.ProcAbandon)
	}
	if p.sent && !p.fetching {
		c.count.resends++
	}
	p.sent, p.fetching = true, false
	h := &p.header
	h.XID, h.Version, h.Credits = p.xid, codec.RDMAVersion, uint32(c.mostCredits)
	if c.foreign {
		p.sentAt = time.Now()
		c.link.RequestTick()
	} else {
		if p.losses > 0 {
			p.sentAt = time.Now()
		}
		if !p.deadline.IsZero() {
			h.Timeout = uint64(max(1, time.Until(p.deadline)))
		}
	}
	for _, s := range h.Reads {
		c.count.bytesSent += uint64(s.Length)
	}
	if msg = h.Append(msg); h.Proc == codec.ProcMsg {
		msg = p.appendInline(msg, p.xid)
	}
	return msg
}

// appendGreetingLocked appends a NULL call, whose answer brings the first grant. A real call in its
// place could be slow, or a resend that the server ignores, and would hold up all the others.
func (c *Client) appendGreetingLocked(msg []byte, proc Proc) []byte {
	c.greeting, c.greetedAt = c.newXIDLocked(), time.Now()
	c.link.RequestTick()
	h := codec.CallHeader{XID: c.greeting, RPCVersion: codec.RPCVersion, Program: proc.Program, Version: proc.Version}
	return h.Append(appendBare(msg, c.greeting, c.mostCredits, codec.ProcMsg))
}

func (c *Client) appendControlLocked(msg []byte) []byte {
	msg = appendBare(msg, 0, c.mostCredits, codec.ProcControl)
	c.controlBusy, c.noticesDue = true, false
	if c.byeDueLocked() {
		c.byeSent = true
		c.session.MarkFinished()
		return codec.Notice{Kind: codec.NoticeBye}.Append(msg)
	}
	for i := range c.slots {
		s := &c.slots[i]
		if s.notice == 0 {
			continue
		}
		if len(msg)+codec.NoticeSize > c.sendLimit {
			c.noticesDue = true
			break
		}
		n := codec.Notice{Kind: s.notice, XID: s.xid}
		if s.notice != codec.NoticeRelease {
			n.XID = s.call.xid
		}
		msg, s.notice = n.Append(msg), 0
	}
	return msg
}
