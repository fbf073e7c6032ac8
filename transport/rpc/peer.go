package rpc

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

var (
	errCallbackInto = errors.New("a callback has no bulk result; leave Call.Into nil")
	errServerLeft   = fmt.Errorf("%w: the server is shutting down, or has gone", resume.ErrLost)
	errNoLastCall   = errors.New("it was sent away, and has not answered")
)

// A Peer is a client as its server knows it, from its first link until it has gone for good. A client
// that outstays the resume window comes back as another Peer, and so does each connection of one that is
// not xprt. It is safe for concurrent use, and may be kept.
//
// In a callback's [Request] it is the server, for as long as that knows this client.
type Peer struct {
	id        uint64
	secret    codec.Secret // a client shows it to add connections
	ctx       context.Context
	cancel    context.CancelCauseFunc
	addr      func() net.Addr
	local     func() net.Addr
	tls       *tls.ConnectionState
	exports   *exportTable // nil if the peer can reach none
	assoc     *association
	service   *service
	admission *admission     // nil unless the server has an Admit
	idle      chan struct{}  // closed once a client has gone, and its calls hold nothing
	made      *atomic.Uint64 // counts the calls to the peer; nil if it serves none
	count     peerCount
	isClient  bool
	dismissed atomic.Bool            // Close has been called
	machine   atomic.Pointer[string] // the name in its last AUTH_SYS credential, or nil

	mu    sync.Mutex // nothing is taken under it
	value any
}

type peerCount struct {
	wire.Counters
	calls, callbacks atomic.Uint64
	running          atomic.Int64
}

func (p *Peer) init(id uint64) {
	p.id, p.idle = id, make(chan struct{})
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
}

// ID returns a number that no other Peer in this process has. The transport's logs and Changes show it too, for
// the first of its Links.
func (p *Peer) ID() uint64 { return p.id }

// Context returns a context that ends when the client has gone for good, or the server is closed.
// [context.Cause] says why.
func (p *Peer) Context() context.Context { return p.ctx }

// TLS returns the state of the client's connection, with its certificates, or nil if that has no TLS.
func (p *Peer) TLS() *tls.ConnectionState { return p.tls }

// Addr returns the client's address on its current link, or on its last. With several Links it is that of the oldest.
func (p *Peer) Addr() net.Addr {
	if members := p.assoc.conns.snapshot().members; len(members) > 0 {
		return members[0].RemoteAddr()
	}
	return p.addr()
}

// LocalAddr returns this side's address on that link.
func (p *Peer) LocalAddr() net.Addr {
	if members := p.assoc.conns.snapshot().members; len(members) > 0 {
		return members[0].LocalAddr()
	}
	return p.local()
}

// SetValue stores the service's own state for the client.
func (p *Peer) SetValue(v any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.value = v
}

// Value returns what SetValue last stored, or nil.
func (p *Peer) Value() any {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.value
}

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

// roundTrip makes a call in the association with p, and in no later one.
func (p *Peer) roundTrip(ctx context.Context, o *pendingCall) error {
	p.made.Inc()
	ended, err := o.roundTrip(ctx, p)
	if ended != nil && !o.Sent {
		return fmt.Errorf("%w: the peer has gone, or is shutting down (%w)", resume.ErrLost, cmp.Or(ended.Cause, errLeft))
	}
	return err
}

// Close sends the client away as [Server.Shutdown] would, and does not wait for it to go. So a handler may call it. The
// contexts of the client's streams end, and calls that it has sent run to their end. It may connect anew, as another Peer.
//
// It fails with [net.ErrClosed] if that has been done, or the client has gone. A server cannot be sent away.
func (p *Peer) Close() error {
	switch {
	case !p.isClient:
		return fmt.Errorf("rpc: close: %w: the Peer is a server; close the Client", errors.ErrUnsupported)
	case p.ctx.Err() != nil || p.dismissed.Swap(true):
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	if !p.goAway() {
		go p.awaitDeparture()
	}
	return nil
}

// goAway tells a client to go, and ends its connection if nothing is left to wait for. It may be called again.
func (p *Peer) goAway() (ended bool) {
	if ended = p.assoc.GoAway(); ended {
		p.assoc.End(nil)
	}
	return ended
}

// awaitDeparture returns when a client that was sent away has gone. Unlike in Shutdown no context limits the wait, so
// a client that does not answer, and could go on calling, is dropped.
func (p *Peer) awaitDeparture() {
	links, began := p.service.cfg.links, time.Now()
	for sleep(p.ctx, shutdownPoll) && !p.goAway() {
		if g := p.assoc.group; g != nil && time.Since(began)-links.PeerTimeout > links.ResumeWindow && g.AwaitsLastCall() {
			p.assoc.End(errNoLastCall)
		}
	}
}

// closeAtExpiry has a client sent away when its certificate expires. One that the user's own code has let in after its
// time stays, since it would only come back.
func (p *Peer) closeAtExpiry() {
	end := expiry(p.tls)
	if end.IsZero() {
		return
	}
	now := time.Now
	if cfg := p.service.cfg.TLS; cfg != nil && cfg.Time != nil {
		now = cfg.Time
	}
	if left := end.Sub(now()); left > 0 || len(p.tls.VerifiedChains) > 0 {
		timer := time.AfterFunc(left, func() { _ = p.Close() })
		context.AfterFunc(p.ctx, func() { timer.Stop() })
	}
}
