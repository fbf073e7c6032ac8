package soft

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type memAddr string

func (memAddr) Network() string  { return "mem" }
func (a memAddr) String() string { return string(a) }

type memProvider struct {
	dev    *device
	serial atomic.Uint64 // makes names unique

	mu        sync.Mutex
	listeners map[string]*memListener
}

func (*memProvider) Name() string { return "mem" }

func (p *memProvider) unique(prefix string) string {
	return prefix + ":" + strconv.FormatUint(p.serial.Inc(), 10)
}

// Listen picks a free name if addr is empty or ends in ":0".
func (p *memProvider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	if opt.BesideTCP && p.dev.traits.OwnPort {
		return nil, needsOwnPort(addr)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if prefix, pick := strings.CutSuffix(addr, ":0"); pick || addr == "" {
		for addr = p.unique(prefix); p.listeners[addr] != nil; {
			addr = p.unique(prefix)
		}
	}
	if p.listeners[addr] != nil {
		return nil, fmt.Errorf("soft: listen on %q: %w", addr, syscall.EADDRINUSE)
	}
	l := &memListener{backlog: newBacklog(opt.Backlog), provider: p, name: addr}
	p.listeners[addr] = l
	return l, nil
}

func (p *memProvider) Resolve(ctx context.Context, addr string, _ verbs.PathOptions) (verbs.Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("soft: resolve %q: %w", addr, err)
	}
	return &memEndpoint{
		endpoint: endpoint{dev: p.dev, local: memAddr(p.unique("dialer")), remote: memAddr(addr)},
		provider: p,
		conn:     &memConn{answered: make(chan struct{})},
	}, nil
}

type memListener struct {
	*backlog
	provider *memProvider
	name     string
}

func (l *memListener) Addr() net.Addr { return memAddr(l.name) }

func (l *memListener) Close() error {
	p := l.provider
	p.mu.Lock()
	if p.listeners[l.name] == l {
		delete(p.listeners, l.name)
	}
	p.mu.Unlock()
	return l.close()
}

// A memConn is the state that two endpoints share. Its lock is taken after theirs.
type memConn struct {
	answered chan struct{} // closed once accepted or rejected
	answer   verbs.ConnParams
	accepted bool

	mu       sync.Mutex
	dialer   *memLink
	acceptor *memLink // nil until accepted
	ended    bool
}

type memEndpoint struct {
	endpoint
	provider *memProvider
	conn     *memConn
	link     memLink
}

func (e *memEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	return e.createQP(pd, cfg, &e.link, &e.link.q)
}

func (e *memEndpoint) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	disconnected := make(chan struct{})
	if err := e.startConnect(p, func() { close(disconnected) }); err != nil {
		return verbs.ConnParams{}, err
	}
	err := e.request(ctx, p, disconnected)

	e.mu.Lock()
	defer e.mu.Unlock()
	if err == nil && e.phase != phaseConnecting {
		err = errDisconnected
	}
	e.phase, e.cancel = phaseAnswered, nil
	if err != nil {
		e.conn.end(&e.link)
		return verbs.ConnParams{}, fmt.Errorf("soft: connect to %q: %w", e.remote, err)
	}
	answer := e.conn.answer
	e.qp.establish(negotiate(&answer, p, answer, true))
	return answer, nil
}

// request queues a request at the listener, and returns nil once it is accepted.
func (e *memEndpoint) request(ctx context.Context, p verbs.ConnParams, disconnected <-chan struct{}) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	e.provider.mu.Lock()
	l := e.provider.listeners[e.remote.String()]
	e.provider.mu.Unlock()
	switch {
	case l == nil:
		return syscall.ECONNREFUSED
	case !l.reserve():
		return e.rejection(ctx, nil)
	}
	c := e.conn
	c.mu.Lock()
	c.dialer = &e.link
	c.mu.Unlock()
	requested := e.dev.localView(p, verbs.MaxConnectData)
	l.put(request{params: requested, ep: &memEndpoint{
		endpoint: endpoint{dev: e.dev, local: e.remote, remote: e.LocalAddr(), requested: requested, phase: phaseRequested},
		conn:     c,
	}})
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-disconnected:
		return errDisconnected
	case <-c.answered:
	}
	if !c.accepted {
		return e.rejection(ctx, c.answer.Data)
	}
	return nil
}

func (e *memEndpoint) Accept(p verbs.ConnParams) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.startAcceptLocked(&p); err != nil {
		return err
	}
	c := e.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ended {
		e.link.down.Store(true)
		e.qp.raise(verbs.EventDisconnected)
		return nil
	}
	c.acceptor = &e.link
	c.acceptor.peer.Store(c.dialer)
	c.dialer.peer.Store(c.acceptor)
	c.answer, c.accepted = e.dev.localView(p, verbs.MaxAcceptData), true
	close(c.answered)
	return nil
}

func (e *memEndpoint) Reject(data []byte) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.startRejectLocked(data); err != nil {
		return err
	}
	e.conn.answer.Data = append([]byte(nil), data...)
	close(e.conn.answered)
	return nil
}

func (e *memEndpoint) Disconnect() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.endLocked() {
		close(e.conn.answered)
	}
	e.conn.end(&e.link)
	return nil
}

func (e *memEndpoint) Close() error {
	if err := e.markClosed(); err != nil {
		return err
	}
	return e.Disconnect()
}

// end disconnects on behalf of one side, and tells the other.
func (c *memConn) end(by *memLink) {
	c.mu.Lock()
	connected := !c.ended && c.acceptor != nil
	c.ended = true
	c.mu.Unlock()
	if !connected {
		return
	}
	other := by.peer.Load()
	by.down.Store(true)
	other.down.Store(true)
	other.q.raise(verbs.EventDisconnected)
	by.runSends()
	other.runSends()
}
