package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/resume"
)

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
// Callbacks have credits of their own. Into must be nil. A call that a callback's handler makes
// through its [Request].Peer fails once the server is shutting down.
func (p *Peer) Do(ctx context.Context, call *Call) error {
	switch {
	case p.made == nil:
		return call.fail(ErrNoCallbacks, false)
	case call.Into != nil:
		return call.fail(errCallbackInto, false)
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
	ended, err := o.roundTrip(ctx, p)
	if ended != nil && !o.Sent {
		return fmt.Errorf("%w: the peer has gone, or is shutting down (%w)", resume.ErrLost, cmp.Or(ended.Cause, errLeft))
	}
	return err
}
