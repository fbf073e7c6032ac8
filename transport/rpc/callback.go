package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
)

// Callbacks are the engine the other way round: a server's peer has a dispatcher, and a client has a peer.

var (
	errCallbackInto = errors.New("a callback has no bulk result; leave Call.Into nil")
	errServerLeft   = fmt.Errorf("%w: the server is shutting down, or has gone", resume.ErrLost)
)

// Call calls a procedure of the client's [Config].Callbacks. It is [Peer.Do] without the options.
func (p *Peer) Call(ctx context.Context, proc Proc, args []byte) ([]byte, error) {
	call := Call{Proc: proc, Args: args}
	if err := p.Do(ctx, &call); err != nil {
		return nil, err
	}
	return call.Results, nil
}

// Do makes a callback, from a handler or from anywhere else, with the guarantees of [Client.Do]. While the
// client is absent it waits. Once that has gone for good, it fails with [transport.ErrConnLost].
//
// Callbacks have credits of their own. They are always copied, and on a link each [Config].Inline of
// their bytes takes a round trip. Into must be nil.
//
// A call that a callback's handler makes needs a credit and, if it is over 16 KiB, room in the server's
// MaxMemory. Outer calls that wait for their callbacks can hold all of either, so limit how many there are.
// Through the callback's [Request].Peer, such a call fails once the server is shutting down.
func (p *Peer) Do(ctx context.Context, call *Call) error {
	switch {
	case p.calls == nil && p.made == nil:
		return call.fail(ErrNoCallbacks, false)
	case call.Into != nil:
		return call.fail(errCallbackInto, false)
	}
	if p.conn == nil {
		return p.calls.call(ctx, call, p.within)
	}
	o, err := prepare(ctx, call, p.service.cfg)
	if err == nil {
		err = p.roundTrip(ctx, o)
	}
	return o.finish(call, err)
}

// roundTrip makes a call in the session with p, and in no later one.
func (p *Peer) roundTrip(ctx context.Context, o *outbound) error {
	p.made.Inc()
	ended, err := o.roundTrip(ctx, p.conn)
	if ended != nil && !o.Sent {
		return fmt.Errorf("%w: the peer has gone, or is shutting down (%w)", resume.ErrLost, cmp.Or(ended.Cause, errLeft))
	}
	return err
}

// openCallbacksLocked returns the dispatcher of a server's callbacks to a client that has said this, or nil.
func (p *peer) openCallbacksLocked(client codec.RPCState) *dispatcher {
	if p.state == peerNew && client.Features.Has(codec.RPCCallbacks) {
		d := new(dispatcher)
		d.init(p.mu, p.server.cfg, func() {
			d.failLineLocked(fmt.Errorf("%w: the client has gone (%w)", resume.ErrLost, d.lastEnd))
		})
		d.beginSessionLocked(p.session, false, client)
		p.callbacks, p.identity.calls = d, d
	}
	return p.callbacks
}

// state returns what a client tells an xprt server.
func (c *Client) state() codec.RPCState {
	state := c.cfg.state()
	state.Features |= codec.RPCAccess
	if c.callbacks != nil {
		state.Features |= codec.RPCCallbacks | c.callbacks.placing()
	}
	return state
}

// serveCallbacksLocked returns the peer that runs the callbacks of the current session, or nil if it has none.
func (c *Client) serveCallbacksLocked() *peer {
	if c.served == nil && c.callbacks != nil && c.calls.server.Features.Has(codec.RPCExtended) {
		c.served = newPeer(&c.mu, c.callbacks, c.calls.session, (*peer).awaitEnd)
		c.served.identity.calls, c.served.identity.within = &c.calls, c.calls.session
	}
	return c.served
}

func (c *Client) endSessionLocked(cause error) {
	c.calls.endSessionLocked(cause)
	if c.served != nil {
		c.served.endLocked(cause)
		c.served = nil
	}
}
