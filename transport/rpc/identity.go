package rpc

import (
	"context"
	"crypto/tls"
	"net"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
)

// A Peer is a client as its server knows it, from its first link until it has gone for good. A client
// that outstays the resume window comes back as another Peer, and so does each connection of one that is
// not xprt. It is safe for concurrent use, and may be kept.
//
// In a callback's [Request] it is the server, for as long as that knows this client.
type Peer struct {
	id        uint64
	secret    codec.Secret // with which a client adds connections
	ctx       context.Context
	cancel    context.CancelCauseFunc
	addr      func() net.Addr
	local     func() net.Addr
	tls       *tls.ConnectionState
	exports   *exportTable // nil if the peer can reach none
	conn      *connection
	service   *service
	verdict   *verdict       // nil unless the server has an Admit
	idle      chan struct{}  // closed once a client has gone, and its calls hold nothing
	made      *atomic.Uint64 // counts the calls to the peer; nil if it serves none
	screens   bool           // it is a server that has an Admit
	limit     int            // it is a server, and takes payloads of this size
	count     peerCount
	isClient  bool
	dismissed atomic.Bool            // by Close
	machine   atomic.Pointer[string] // in its last AUTH_SYS credential, or nil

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
	if members := p.conn.conns.snapshot().members; len(members) > 0 {
		return members[0].RemoteAddr()
	}
	return p.addr()
}

// LocalAddr returns this side's address on that link.
func (p *Peer) LocalAddr() net.Addr {
	if members := p.conn.conns.snapshot().members; len(members) > 0 {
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
