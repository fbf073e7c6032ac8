package rpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
)

const (
	// cancelGrace is how long a cancelled call on a Buffer waits for the server to be done with it.
	// Fencing a chunk that is in use costs the link.
	cancelGrace = 100 * time.Millisecond
	// maxSetbacks limits the repeats that a call gets for causes other than a lost link.
	maxSetbacks = 3
	// maxRooms limits how often a call may be told to offer more. Once for each run is the rule.
	maxRooms = 8
)

// A Call is one call for [Client.Do]. It may be used again once Do has returned.
type Call struct {
	Proc
	// Args is the arguments in XDR, so its length is a multiple of 4.
	Args []byte
	// Data, if not nil, is a last argument of the type opaque<>, without length word or padding.
	// If it is large, the server fetches it as a Read chunk.
	Data []byte
	// Into, if not nil, is offered as a Write chunk for the bulk result: what an xprt handler passes
	// to [Reply.WriteData]. Results then has only the length word of that opaque. After an error
	// the content of Into is undefined. It must not overlap Args or Data, which may be sent again.
	Into []byte
	// Idempotent says that the call may run more than once. It is then sent again where another
	// would fail with [ErrOutcomeUnknown] or [ErrReplyLost].
	Idempotent bool
	// Auth, if not nil, replaces [Config].Auth.
	Auth *AuthSys
	// MaxResults is the most that Results can be. A server that is not xprt must be told that if it
	// is near [Config].Inline or over. With an xprt server it is a hint that may save a round trip.
	MaxResults int

	// Results is set to the results in XDR. Its capacity is used if it is enough.
	Results []byte
	// ResultData is set to the bulk result if Into is not nil: the start of Into, or a new slice
	// if an xprt server had more than fits there.
	ResultData []byte
}

// A callState says where a call is on the current link.
type callState uint8

const (
	stateHeld     callState = iota // not on the link: it is the caller's move
	stateQueued                    // waits for a credit or for its trial
	stateSent                      // waits for the server
	stateAnswered                  // has an answer; a final one has freed its slot
)

// A pending is a call in progress. Its caller's goroutine takes it from state to state, since that
// may block; handlers only send it and store its answer. Once it is abandoned they do the rest.
type pending struct {
	signal link.Signal

	// Set by the caller while the call is held.
	proc           Proc
	idempotent     bool
	deadline       time.Time
	head           []byte // the RPC header
	args, data     []byte // the caller's; data is nil unless it travels inline
	length         int    // the length word that follows args; negative for none
	header         codec.RDMAHeader
	room           [2]int  // the Reply and Write chunks that the server asked for
	rooms          int     // times that it did
	dataIn, intoIn *Buffer // that hold Call.Data and Call.Into, or nil
	setbacks       int

	// Guarded by Client.mu.
	state     callState
	slot      *callSlot
	xid       uint32
	sent      bool // on any link of this session, so it may have run
	fetching  bool // the next sending offers more room on the same link, and is not a resend
	listed    bool // in Client.waiting
	asleep    bool
	woken     bool // and counted in Client.woken
	stalled   bool // and counted as a credit stall
	abandoned bool
	err       error // a verdict that the caller has yet to see
	answer    codec.RDMAHeader
	body      []byte // what followed the answer's header
	suspicion
}

var pendings = sync.Pool{New: func() any { return new(pending) }}

// Call calls proc with args and returns the results, both in XDR. It is [Client.Do] without the options.
func (c *Client) Call(ctx context.Context, proc Proc, args []byte) ([]byte, error) {
	call := Call{Proc: proc, Args: args}
	if err := c.Do(ctx, &call); err != nil {
		return nil, err
	}
	return call.Results, nil
}

// Do makes a call and waits for its reply, through link failures too. Any number of goroutines may
// call it at once. When it returns, for whatever reason, neither the client nor the server can
// touch the call's memory any more, unless its error says that the device failed to revoke a Buffer.
//
// When ctx ends, Do returns an error that matches ctx.Err(), and the call may or may not have run.
// An xprt server passes the deadline and the cancellation on to the handler.
func (c *Client) Do(ctx context.Context, call *Call) error {
	p := pendings.Get().(*pending)
	err := p.init(ctx, call, c.cfg)
	if err == nil {
		argsIn, resultsIn := useBuffer(call.Args), useBuffer(call.Results[:cap(call.Results)])
		p.dataIn, p.intoIn = useBuffer(call.Data), useBuffer(call.Into)
		if !p.dataIn.stuck() && !p.intoIn.stuck() {
			err = c.do(ctx, p, call)
		}
		if p.dataIn.stuck() || p.intoIn.stuck() {
			err = errors.Join(errExposed, err)
		}
		argsIn.done()
		resultsIn.done()
		p.dataIn.done()
		p.intoIn.done()
	}
	if !p.abandoned {
		p.args, p.data = nil, nil
		pendings.Put(p)
	}
	if err != nil {
		c.failures.Inc()
		call.Results, call.ResultData = call.Results[:0], nil
		return fmt.Errorf("rpc: call %v: %w", call.Proc, err)
	}
	return nil
}

func (p *pending) init(ctx context.Context, call *Call, cfg *settings) error {
	if len(call.Args)%4 != 0 {
		return fmt.Errorf("arguments of %d bytes are not XDR, whose length is a multiple of 4; pass raw bytes as Call.Data", len(call.Args))
	}
	if call.MaxResults < 0 || call.MaxResults > cfg.MaxPayload {
		return fmt.Errorf("invalid Call.MaxResults %d: use 0 to Config.MaxPayload, %d", call.MaxResults, cfg.MaxPayload)
	}
	h := codec.CallHeader{RPCVersion: codec.RPCVersion, Program: call.Program, Version: call.Version, Procedure: call.Procedure}
	auth := call.Auth
	if auth == nil {
		auth = cfg.Auth
	}
	if auth != nil {
		if err := auth.check(); err != nil {
			return err
		}
		cred := codec.SysCredential{Machine: []byte(auth.Machine), UID: auth.UID, GID: auth.GID, Groups: auth.Groups}
		p.body = cred.Append(p.body[:0])
		h.Flavor, h.Credential = codec.AuthSys, p.body
	}
	p.head = h.Append(p.head[:0])
	p.proc, p.idempotent, p.room, p.fetching, p.setbacks = call.Proc, call.Idempotent, [2]int{}, false, 0
	p.rooms = 0
	p.deadline, _ = ctx.Deadline()
	p.state, p.sent, p.stalled, p.err, p.suspicion = stateHeld, false, false, nil, suspicion{}
	return nil
}

// do sends the call as often as it takes.
func (c *Client) do(ctx context.Context, p *pending, call *Call) error {
	c.mu.Lock()
	c.count.calls++
	for {
		o, err := c.submitLocked(ctx, p, call)
		for err == nil && (p.state == stateQueued || p.state == stateSent) {
			if err = c.interruptedLocked(ctx); err == nil {
				c.waitLocked(p, ctx.Done())
			}
		}
		if err != nil {
			c.giveUpLocked(ctx, p, o, err)
			return err
		}
		answered, final := p.state == stateAnswered, p.answer.Fault != codec.FaultRoom
		p.state = stateHeld
		c.unlock()

		if o != nil {
			o.fence(ctx)
		}
		if answered && final {
			err = c.decode(p, o, call)
		} else if answered {
			err = p.makeRoom(c.cfg.MaxPayload)
		}
		if o != nil {
			o.free()
		}
		if answered && final {
			if p.setbacks++; !errors.Is(err, ErrReplyLost) || !p.idempotent || p.setbacks > maxSetbacks {
				return err
			}
			err = nil
		}
		c.mu.Lock()
		if err != nil {
			c.giveUpLocked(ctx, p, nil, err)
			return err
		}
	}
}

func (c *Client) interruptedLocked(ctx context.Context) error {
	if c.closed {
		return net.ErrClosed
	}
	return ctx.Err()
}

// submitLocked waits for a slot and a link, and queues the call. If the link goes meanwhile, the
// call stays held. The caller disposes of the offer, after an error too.
func (c *Client) submitLocked(ctx context.Context, p *pending, call *Call) (*offer, error) {
	size := len(call.Args) + len(call.Data)
	for {
		switch err := c.interruptedLocked(ctx); {
		case err != nil:
			return nil, err
		case p.err != nil:
			return nil, p.err
		case size > c.maxPayload:
			return nil, tooLarge("arguments", int64(size), c.maxPayload)
		}
		if p.slot == nil && !p.listed {
			c.seatLocked(p)
		}
		if p.slot != nil && c.link != nil {
			break
		}
		c.waitLocked(p, ctx.Done())
	}

	l := c.link
	var o *offer
	if plan := c.planLocked(p, call); plan.chunked() {
		owner := c.session.Serial()
		c.unlock()
		var err error
		o, err = c.prepare(ctx, l, owner, p, call, plan)
		c.mu.Lock()
		if err != nil {
			return o, p.setback(l, err)
		}
		if c.link != l {
			return o, nil
		}
		o.bindLocked()
	}
	c.enqueueLocked(p)
	return o, nil
}

// setback judges a failure to prepare the chunks. It returns nil if the call should try again.
func (p *pending) setback(l *link.Link, err error) error {
	shortage := errors.Is(err, mem.ErrLimit) || errors.Is(err, errNoMapping) // a new link would not help
	switch {
	case errors.Is(err, errStopped), !shortage && l.Err() != nil:
		return nil //nolint:nilerr // the caller looks at its context and its link again
	case !shortage && p.setbacks < maxSetbacks:
		p.setbacks++
		l.Fail(err) // the device may be going
		return nil
	case p.sent:
		return fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
	}
	return err
}

// giveUpLocked ends the caller's part in a call that has no final answer, and unlocks.
func (c *Client) giveUpLocked(ctx context.Context, p *pending, o *offer, cause error) {
	c.abandonLocked(p, errors.Is(cause, context.DeadlineExceeded))
	if o == nil {
		c.unlock()
		return
	}
	if o.direct && p.state == stateSent {
		grace, cancel := context.WithTimeout(context.Background(), cancelGrace)
		defer cancel()
		for p.state == stateSent && grace.Err() == nil {
			c.waitLocked(p, grace.Done())
		}
	}
	// An unanswered call's keys may still be used, so they must not come to mean another call's
	// memory. Its windows and bounce blocks stay behind. A registration's key is the device's to
	// reuse, so the link goes with it.
	unanswered := p.state == stateSent
	lethal := unanswered && o.direct && !o.arena.dom.Attr.Windows
	c.dropped = c.dropped || lethal
	c.unlock()
	if lethal {
		o.link.Fail(errFence)
		<-o.link.Done()
	}
	if o.direct || !unanswered {
		o.fence(ctx)
	}
	if !unanswered {
		o.free()
		return
	}
	go func() {
		c.mu.Lock()
		for p.state == stateSent {
			c.waitLocked(p, nil)
		}
		c.unlock()
		o.free()
	}()
}

// makeRoom notes the chunks that the server has asked for.
func (p *pending) makeRoom(limit int) error {
	reply, data := int64(p.answer.Detail[0]), int64(p.answer.Detail[1])
	if size := max(0, reply-codec.ReplyHeaderSize) + data; size > int64(limit)+payloadSlack {
		return tooLarge("results", size, limit)
	}
	// A server that never has enough would keep the call going for ever.
	if p.rooms++; p.rooms > maxRooms {
		return nonsense("it keeps asking for more room")
	}
	p.room = [2]int{max(p.room[0], int(reply)), max(p.room[1], int(data))}
	return nil
}

// appendInline appends the part of the RPC message that is in no Read chunk.
func (p *pending) appendInline(b []byte, xid uint32) []byte {
	b = append(append(binary.BigEndian.AppendUint32(b, xid), p.head[4:]...), p.args...)
	if p.data != nil {
		return codec.AppendOpaque(b, p.data)
	}
	if p.length >= 0 {
		return binary.BigEndian.AppendUint32(b, uint32(p.length))
	}
	return b
}
