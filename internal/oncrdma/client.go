package oncrdma

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

var errUnanswered = errors.New("a call went unanswered for Config.ResendTimeout")

// A Client makes calls on one link after another. It implements [wire.Association].
//
// It sends no call twice. The loss of a link ends the calls on it with a [*wire.Ended], and later ones wait for the next link.
type Client struct {
	association
	wire.StandardClient

	// Guarded by mu.
	channel *clientChannel      // nil between links
	waiting fifo.List[*attempt] // calls that wait for a link and a credit
	lastXID uint32
}

// A clientChannel is a client on one link. The association's lock guards it.
type clientChannel struct {
	channel
	client  *Client
	granted int                 // calls that may be in flight
	calls   map[uint32]*attempt // those that hold a credit, by XID
	greeted bool
}

// An attempt is one try at making a call. The association's lock guards it until it is over.
type attempt struct {
	proc    wire.Proc
	xid     uint32
	turn    fifo.Node[*attempt]
	channel *clientChannel // nil until it has a credit
	sentAt  time.Time      // zero until its message is queued
	posted  bool
	signal  link.Signal

	over   bool // it has its answer, or its link has gone
	answer codec.RDMAHeader
	body   []byte // what follows the answer's header; from [wire.GetBuffer]
	lost   error  // why there is no answer
}

// NewClient returns a client on the links of s, and their protocol. Start must follow.
func NewClient(s *resume.Session, opts *Options, cfg wire.Config) (*Client, resume.Protocol) {
	c := &Client{lastXID: rand.Uint32()}
	c.init(s, opts, cfg)
	return c, protocol{attach: c.attach, end: c.end}
}

// Start allows the association to report its end.
func (c *Client) Start() { c.start(func() {}) }

// InFlight implements [wire.Association].
func (c *Client) InFlight() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.channel == nil {
		return 0
	}
	return len(c.channel.calls)
}

func (c *Client) attach(l *link.Link, peer resume.Peer) resume.Channel {
	ch := &clientChannel{client: c, granted: 1, calls: make(map[uint32]*attempt)}
	ch.init(&c.association, l, peer)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.channel = ch
	c.grantLocked()
	return ch
}

func (c *Client) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endLocked(cause)
	for c.waiting.Len() > 0 {
		c.waiting.Pop().signal.Notify()
	}
}

// RoundTrip implements [wire.Association].
func (c *Client) RoundTrip(ctx context.Context, call *wire.Call) error {
	if err := call.CheckStandard(c.cfg.MaxPayload); err != nil {
		return err
	}
	data, into := region.UseBuffer(call.Data), region.UseBuffer(call.Into)
	defer data.Done()
	defer into.Done()
	for !data.Quarantined() && !into.Quarantined() {
		x := &attempt{proc: call.Proc, xid: call.XID}
		if err := c.awaitCredit(ctx, x, call.NoWait); err != nil {
			return err
		}
		call.XID = x.xid
		err := x.run(ctx, call, data, into)
		if (call.Sent || x.channel.link.Err() == nil) && !data.Quarantined() && !into.Quarantined() {
			return err
		}
	}
	return region.ErrExposed
}

// awaitCredit gives x a link, a credit and an XID.
func (c *Client) awaitCredit(ctx context.Context, x *attempt, noWait bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := cmp.Or(ctx.Err(), context.Cause(c.ctx)); err != nil {
		return err
	}
	c.waiting.Push(&x.turn, x)
	defer x.turn.Remove()
	c.grantLocked()
	for stalled := false; x.channel == nil; stalled = true {
		ch := c.usableLocked()
		switch {
		case ctx.Err() != nil || c.ctx.Err() != nil:
			return cmp.Or(ctx.Err(), context.Cause(c.ctx))
		case ch == nil && noWait:
			return wire.ErrAbsent
		case ch != nil && !stalled:
			c.cfg.Counters.CreditStalls.Inc()
		}
		x.signal.Reset()
		var l *link.Link
		if ch != nil {
			l = ch.link
			ch.sender.PumpLocked() // posts the NULL call of greetLocked
		}
		c.mu.Unlock()
		l.WhileArmed(func() { x.signal.Wait(nil, ctx) })
		c.mu.Lock()
	}
	return nil
}

// usableLocked returns the channel for new calls, or nil.
func (c *Client) usableLocked() *clientChannel {
	if c.channel == nil || c.channel.link.Err() != nil {
		return nil
	}
	return c.channel
}

// grantLocked gives the free credits to the calls that wait.
func (c *Client) grantLocked() {
	ch := c.usableLocked()
	for ch != nil && c.waiting.Len() > 0 && len(ch.calls) < ch.granted {
		if !ch.greeted {
			ch.greetLocked(c.waiting.Peek().proc)
			continue
		}
		x := c.waiting.Pop()
		ch.enterLocked(x)
		x.signal.Notify()
	}
}

// enterLocked gives x a credit. A call that is sent again keeps its XID, for the server's cache of replies.
func (ch *clientChannel) enterLocked(x *attempt) {
	for x.xid == 0 || ch.calls[x.xid] != nil {
		ch.client.lastXID++
		x.xid = ch.client.lastXID
	}
	x.channel, ch.calls[x.xid] = ch, x
}

// greetLocked spends the link's first credit on a NULL call, whose answer brings the grant. A real first call
// could be slow, or a resend that the server ignores, and would hold up all the others.
func (ch *clientChannel) greetLocked(first wire.Proc) {
	x := new(attempt)
	ch.greeted = true
	ch.enterLocked(x)
	null := codec.CallHeader{XID: x.xid, RPCVersion: codec.RPCVersion, Program: first.Program, Version: first.Version}
	x.startTimeoutLocked()
	ch.sendLocked(null.Append(ch.header(&codec.RDMAHeader{XID: x.xid, Version: codec.RDMAVersion}, codec.MaxCallHeader)), nil)
}

// Receive implements [resume.Channel]. What cannot be used is dropped, as RFC 8166 says.
func (ch *clientChannel) Receive(msg []byte) {
	ch.countReceived(len(msg))
	var h codec.RDMAHeader
	body, err := h.Parse(msg)
	if backchannel := h.Proc == codec.ProcMsg && codec.IsCall(body); err != nil || backchannel || h.Fault > codec.FaultChunk {
		return
	}
	ch.client.mu.Lock()
	defer ch.client.mu.Unlock()
	x := ch.calls[h.XID]
	if x == nil || x.sentAt.IsZero() {
		return
	}
	if x.posted {
		ch.link.Note(link.Delivered)
	}
	x.answer, x.body = h, wire.Clone(body)
	ch.granted = int(max(1, min(h.Credits, uint32(ch.backed))))
	x.endLocked()
}

// Tick implements [resume.Channel]. It drops a link on which a call is overdue: RFC 8166 resends only on a new one.
func (ch *clientChannel) Tick(bool) {
	ch.client.mu.Lock()
	defer ch.client.mu.Unlock()
	limit := ch.client.opts.ResendTimeout
	for _, x := range ch.calls {
		switch {
		case x.sentAt.IsZero() || limit < 0:
		case time.Since(x.sentAt) >= limit:
			ch.link.Fail(errUnanswered)
		default:
			ch.link.RequestTick()
		}
	}
	ch.sender.PumpLocked()
}

// Close implements [resume.Channel].
func (ch *clientChannel) Close() {
	c := ch.client
	c.mu.Lock()
	defer c.mu.Unlock()
	ch.closeLocked()
	if c.channel == ch {
		c.channel = nil
	}
	for _, x := range ch.calls {
		x.lost = cmp.Or(ch.link.Err(), resume.ErrDropped)
		x.endLocked()
	}
	for x := range c.waiting.All { // those with NoWait must now fail
		x.signal.Notify()
	}
}
