package rpc

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/calls"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/onctcp"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

// maxResends is how often an Idempotent call is sent again. There is a limit because the call itself may be what ends
// each association.
const maxResends = 8

// The pause between attempts to start a new association doubles between these.
const (
	minRedial = 2 * time.Millisecond
	maxRedial = time.Second
)

// A Client calls procedures on one server. It outlives links, and restarts of the server too. It is
// safe for concurrent use.
type Client struct {
	addr    string
	cfg     *settings
	service *service
	connect func(context.Context) (_ net.Conn, foreign *Peer, _ error) // returns a Conn or a Peer; nil if the client cannot dial again
	plain   bool                                                       // it does not ask whether the server is xprt
	ctx     context.Context                                            // ends at Close
	cancel  context.CancelFunc
	tasks   sync.WaitGroup // counts the dialing, and each connection until it is closed

	current    atomic.Pointer[Peer] // the server that takes new calls, or nil; replaced under mu
	changed    chan struct{}        // tells a Pool that current has been cleared, or has gained a Conn
	middleware chain
	count      clientCount

	// mu comes after the wires' locks.
	mu           sync.Mutex
	servers      []*Peer // whose connections are not closed yet, oldest first
	associations uint64
	history      linkHistory
	foreign      bool
	lastEnd      error
	dialErr      error     // of the latest attempt to dial again
	lostAt       time.Time // when the last connection went
	redial       *redial   // nil unless it is dialing
}

type clientCount struct {
	wire.Counters
	calls, failures, accesses atomic.Uint64
}

// A redial is the wait of the calls that have no connection.
type redial struct {
	waiters int
	retry   chan struct{} // cuts a pause short
	done    chan struct{}
	err     error
}

// NewClient returns a client that speaks ONC RPC with record marking on conn, as any RPC server on TCP
// expects. It makes one NULL call to find out whether the server is xprt, and waits for the reply for
// up to the transport's HandshakeTimeout. With [Config].TLS it runs TLS on conn first.
//
// The client owns conn, and closes it after an error too. It cannot dial again: once conn has failed,
// so do all calls. A [transport.Conn] outlives link failures by itself.
func NewClient(conn net.Conn, cfg *Config) (*Client, error) {
	if conn == nil {
		return nil, errors.New("rpc: new client: the connection is nil")
	}
	s, err := cfg.resolve()
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("rpc: new client: %w", err)
	}
	c := newClient(fmt.Sprint(conn.RemoteAddr()), s, newService(s, s.Callbacks))
	ctx, cancel := withHandshakeTimeout(context.Background(), s)
	defer cancel()
	if err := c.awaitAdmission(ctx, c.adopt(ctx, conn)); err != nil {
		return nil, fmt.Errorf("rpc: new client: %w", err)
	}
	return c, nil
}

func newClient(addr string, cfg *settings, callbacks *service) *Client {
	c := &Client{addr: addr, cfg: cfg, service: callbacks}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// Dial connects to a server. Like [net.Dial] it fails if nobody listens; only a Client that is
// established tries again. ctx covers the dial alone. If the server's [Mux.Admit] refuses the client, the error
// matches [transport.ErrRefused]. Addresses are those of package transport, and "onc://host:port" for plain ONC RPC on TCP.
func Dial(ctx context.Context, addr string, config *Config) (*Client, error) {
	cfg, err := config.resolve()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	c := newDialer(addr, cfg, newService(cfg, cfg.Callbacks))
	if err := c.awaitAdmission(ctx, c.dial(ctx)); err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return c, nil
}

// newDialer returns a client that has yet to dial. cfg becomes its own.
func newDialer(addr string, cfg *settings, callbacks *service) *Client {
	if cfg.Links > 1 {
		cfg.links.Sibling.Siblings = resume.NewSiblings(cfg.Links)
	}
	c := newClient(addr, cfg, callbacks)
	c.connect = c.dialTransport
	if hostPort, ok := oncAddress(addr); ok {
		dialer := net.Dialer{Timeout: cfg.links.HandshakeTimeout}
		if source := cfg.links.Source; source.IsValid() {
			dialer.LocalAddr = &net.TCPAddr{IP: source.AsSlice(), Zone: source.Zone()}
		}
		c.plain, c.connect = true, func(ctx context.Context) (net.Conn, *Peer, error) {
			conn, err := dialer.DialContext(ctx, "tcp", hostPort)
			return conn, nil, err
		}
	}
	return c
}

// awaitAdmission takes the result of the first dial, and waits until the server's Admit has let the client in. It closes
// the client after an error.
func (c *Client) awaitAdmission(ctx context.Context, err error) error {
	if server := c.current.Load(); err == nil && server != nil && server.assoc.hasFlag(codec.GreetingScreens) {
		err = c.deliver(ctx, admissionCall())
	}
	if err != nil {
		_ = c.Close()
	}
	return err
}

func (c *Client) dial(ctx context.Context) error {
	conn, foreign, err := c.connect(ctx)
	if dial, ok := errors.AsType[*net.OpError](err); ok {
		err = dial.Err
	}
	if err != nil {
		return withTLSHint(err)
	}
	if foreign != nil {
		return c.enter(foreign, nil)
	}
	return c.adopt(ctx, conn)
}

func withTLSHint(err error) error {
	if !errors.Is(err, transport.ErrForeignPeer) {
		return err
	}
	err = fmt.Errorf("%w; or set Config.TLS on both sides, if one has it", err)
	if resume.NotXprt(err) { // it may be the error page of a proxy whose server is restarting
		return err
	}
	return rejection{err}
}

// adopt starts an association on conn, or closes it.
func (c *Client) adopt(ctx context.Context, conn net.Conn) error {
	var server *Peer
	err := c.handshake(ctx, conn, func(conn net.Conn) (err error) {
		server, err = c.greet(conn)
		return err
	})
	if err != nil {
		abort(conn)
	}
	if server == nil {
		return err
	}
	return c.enter(server, err)
}

// enter lists a new server until retire. The server takes the next calls, unless its handshake has ended with err.
func (c *Client) enter(server *Peer, err error) error {
	c.mu.Lock()
	c.tasks.Add(1)
	c.servers = append(c.servers, server)
	if c.ctx.Err() != nil {
		err = net.ErrClosed
	} else if err == nil {
		c.associations, c.foreign = c.associations+1, server.assoc.foreign()
		c.current.Store(server)
	}
	c.mu.Unlock()
	if err != nil {
		server.assoc.End(err)
	} else {
		c.addLinks(server)
	}
	server.assoc.start()
	return err
}

// greet returns the server with its association.
func (c *Client) greet(conn net.Conn) (*Peer, error) {
	own, server := newAssociation(conn, c.service)
	cfg := c.wireConfigFor(server)
	if !c.plain {
		trunk, err := calls.Greet(conn, cfg, c.service.bulkConfig(server))
		if errors.Is(err, wire.ErrGoingAway) {
			return nil, errClosing
		} else if err != nil {
			return nil, err
		}
		if trunk != nil {
			own.useFrames(trunk)
			return server, nil
		}
	}
	standard := onctcp.NewClient(conn, cfg)
	own.Association, own.start = standard, standard.Start
	return server, nil
}

// wireConfigFor returns the settings of the association with a new server.
func (c *Client) wireConfigFor(server *Peer) wire.Config {
	server.made = &c.count.calls
	cfg := c.service.wireConfig(server, &c.count.Counters)
	cfg.PeerTimeout = 0 // a client has nobody else to make room for
	cfg.Leaving = func(cause error) { c.noteLeaving(server, cause) }
	cfg.Closed = func(cause error, _ func()) { c.retire(server, cause) }
	cfg.Lost = func(lost net.Conn, _ error) { c.replaceLink(server, lost) }
	return cfg
}

// handshake runs TLS on conn if the client has that, and then greet. With TLS 1.3 it is greet that hears what the server
// makes of the client's certificate.
func (c *Client) handshake(ctx context.Context, conn net.Conn, greet func(net.Conn) error) error {
	if c.cfg.TLS == nil {
		return handshake(ctx, conn, c.cfg, func() error { return greet(conn) })
	}
	var shown *tls.Certificate
	cfg := c.tlsConfig()
	recordCertificate(cfg, &shown)
	secure := calls.Secure(conn, cfg, tls.Client)
	err := handshake(ctx, conn, c.cfg, func() error {
		if err := secure.Handshake(); err != nil {
			return err
		}
		return greet(secure)
	})
	if err != nil && ctx.Err() == nil && !errors.Is(err, errClosing) && !errors.Is(err, wire.ErrGoingAway) {
		err = nameOwnCertificate(nameCertificate(err), shown)
		c.service.warn("xprt: handshake failed", resume.Addr(c.addr), err)
	}
	return err
}

// tlsConfig returns a copy for one connection.
func (c *Client) tlsConfig() *tls.Config {
	addr, cfg := c.addr, c.cfg.TLS.Clone()
	if hostPort, ok := oncAddress(addr); ok {
		addr = hostPort
	}
	cfg.ServerName = cmp.Or(cfg.ServerName, resume.Host(addr, c.cfg.links.Provider), addr)
	return cfg
}

// noteLeaving runs under a wire's lock, when a server takes no more calls.
func (c *Client) noteLeaving(server *Peer, cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current.CompareAndSwap(server, nil) {
		c.lastEnd = cause
		link.Wake(c.changed)
	}
}

// retire folds a connection that has been closed into the totals.
func (c *Client) retire(server *Peer, cause error) {
	defer c.tasks.Done()
	server.cancel(cmp.Or(cause, errLeft))
	close(server.assoc.done)
	stats, paths := server.assoc.Stats(), server.assoc.Paths()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.servers = slices.DeleteFunc(c.servers, func(other *Peer) bool { return other == server })
	c.history.add(stats, paths)
	if c.lostAt = time.Now(); errors.Is(cause, resume.ErrExpired) { // the Conn has waited out the window, so calls need not again
		c.lostAt = time.Time{}
	}
	if c.redial != nil {
		link.Wake(c.redial.retry)
	}
}

// server returns the server for a new call, once there is one.
func (c *Client) server(ctx context.Context, noWait bool) (*Peer, error) {
	for {
		if server := c.current.Load(); server != nil && c.ctx.Err() == nil {
			return server, nil
		}
		if err := c.awaitDial(ctx, noWait); err != nil {
			return nil, err
		}
	}
}

func (c *Client) awaitDial(ctx context.Context, noWait bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ctx.Err() != nil:
		return net.ErrClosed
	case c.current.Load() != nil:
		return nil
	case c.connect == nil:
		return fmt.Errorf("%w (%w); a Client from NewClient cannot dial again", resume.ErrLost, cmp.Or(c.lastEnd, errClosing))
	case c.redial == nil:
		c.redial = &redial{retry: make(chan struct{}, 1), done: make(chan struct{})}
		c.tasks.Go(c.dialAgain)
	}
	if noWait { // the dial is for the next call
		return withCause(wire.ErrAbsent, c.dialErr)
	}
	r := c.redial
	r.waiters++
	defer func() { r.waiters-- }()
	c.mu.Unlock()
	select {
	case <-r.done:
		c.mu.Lock()
		return r.err
	case <-ctx.Done():
		c.mu.Lock()
		return withCause(ctx.Err(), c.dialErr)
	}
}

// dialAgain starts a new association for the calls that wait. While a server is finishing its calls, and for the resume
// window after that, it waits for one to come back. Later the calls get the error of one attempt.
func (c *Client) dialAgain() {
	for pause := minRedial; ; pause = min(2*pause, maxRedial) {
		err := c.dial(c.ctx)
		c.mu.Lock()
		if c.dialErr = nil; err != nil {
			c.dialErr = resume.OpError("dial", c.addr, err)
		}
		r, inWindow := c.redial, len(c.servers) > 0 || time.Since(c.lostAt) < c.cfg.links.ResumeWindow
		again := err != nil && c.ctx.Err() == nil && r.waiters > 0 && inWindow
		if !again {
			if c.ctx.Err() == nil {
				r.err = c.dialErr
			}
			c.redial = nil
			close(r.done)
		}
		c.mu.Unlock()
		if !again {
			return
		}
		select {
		case <-time.After(resume.Jitter(pause)):
		case <-r.retry:
			pause = minRedial
		case <-c.ctx.Done():
		}
	}
}

// call is Do without middleware.
func (c *Client) call(ctx context.Context, call *Call) error {
	o, err := prepare(ctx, call, c.cfg)
	if err == nil {
		c.count.calls.Inc()
		err = c.deliver(ctx, o)
	}
	if err != nil {
		c.count.failures.Inc()
	}
	return o.finish(call, err)
}

// deliver makes the call in one wire.Association after another, for as long as that is safe: while it has not been sent,
// or if it is Idempotent. With an xprt server a link's failure does not show here, since the Conn outlives it.
func (c *Client) deliver(ctx context.Context, o *pendingCall) error {
	for resends := 0; ; {
		server, err := c.server(ctx, o.NoWait)
		if err != nil {
			return o.unsent(err)
		}
		ended, err := o.roundTrip(ctx, server)
		switch {
		case ended == nil && err != nil && !o.Sent:
			return o.unsent(err)
		case ended == nil:
			return err
		case c.ctx.Err() != nil:
			return net.ErrClosed
		case !o.Sent:
		case !o.idempotent || resends == maxResends:
			return err
		default:
			resends, o.NoWait = resends+1, false
			c.count.Resends.Inc()
		}
	}
}

func (c *Client) snapshot() []*Peer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.servers)
}

// Reconnect drops the active links now, as a failure would. Calls go on over new ones. It does nothing to a
// connection from [NewClient], unless that is a [transport.Conn].
func (c *Client) Reconnect() {
	for _, server := range c.snapshot() {
		server.assoc.Reconnect()
	}
}

// Close ends the client. Calls in progress fail with [net.ErrClosed], and an xprt server cancels
// their handlers: at once if there is a link, and else when the resume window has passed.
func (c *Client) Close() error {
	c.mu.Lock()
	closed := c.ctx.Err() != nil
	c.cancel()
	c.mu.Unlock()
	if closed {
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	for _, server := range c.snapshot() {
		server.assoc.End(nil)
	}
	c.tasks.Wait()
	return nil
}

// sleep waits for about d, and reports whether ctx has lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(resume.Jitter(d)):
		return true
	case <-ctx.Done():
		return false
	}
}
