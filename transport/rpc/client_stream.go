package rpc

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcstream"
	"github.com/goxprt/xprt/transport"
)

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
	c := newClient(fmt.Sprint(conn.RemoteAddr()), s)
	c.calls.needServer = func() {
		c.calls.failLineLocked(fmt.Errorf("%w (%w); a Client from NewClient cannot dial again",
			resume.ErrLost, cmp.Or(c.calls.lastEnd, errClosing)))
	}
	ctx, cancel := withHandshakeTimeout(context.Background(), s)
	defer cancel()
	if err := c.start(ctx, func(ctx context.Context) error { return c.openStream(ctx, conn) }); err != nil {
		return nil, fmt.Errorf("rpc: new client: %w", err)
	}
	return c, nil
}

// dialStream starts a session on a new Conn.
func (c *Client) dialStream(ctx context.Context) error {
	conn, err := transport.Dial(ctx, c.addr, c.cfg.Transport)
	if dial, ok := errors.AsType[*net.OpError](err); ok {
		return dial.Err
	} else if err != nil {
		return err
	}
	return c.openStream(ctx, conn)
}

// openStream starts a session on conn, or closes it.
func (c *Client) openStream(ctx context.Context, conn net.Conn) error {
	if c.cfg.TLS != nil {
		secure := c.cfg.TLS
		if secure.ServerName == "" {
			secure = secure.Clone()
			secure.ServerName = cmp.Or(resume.Host(c.addr, c.cfg.links.Provider), c.addr)
		}
		conn = rpcstream.Secure(conn, secure, tls.Client)
	}
	session, cfg := newStreamSession(conn, c.cfg)
	cfg.State = c.state()
	err := handshake(ctx, conn, c.cfg, func() (err error) {
		session.stream, err = rpcstream.Greet(conn, cfg)
		return err
	})
	if err == nil {
		err = c.adoptStream(session, conn)
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

func (c *Client) adoptStream(session *streamSession, conn net.Conn) error {
	d, stream := &c.calls, session.stream
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.joinLocked(session, stream.Foreign, stream.Peer); err != nil {
		return err
	}
	stream.Bind(&c.mu, &c.traffic)
	if p := c.serveCallbacksLocked(); p != nil {
		p.identity.tls = tlsState(conn)
		in := p.newInlet(0)
		p.attachLocked(in, stream.OpenService(in, &p.server.responder.Closing), conn.RemoteAddr(), false, stream.Peer)
	}
	out := d.newLane(0)
	d.attachLocked(out, stream.OpenCalls(out, len(d.slots)), false)
	c.followLocked(session)
	c.tasks.Go(func() { session.run(c.endStreamLocked) })
	return nil
}

func (c *Client) endStreamLocked(cause error) {
	if errors.Is(cause, resume.ErrExpired) { // the Conn has waited out the window, so calls need not again
		c.calls.lostAt = time.Time{}
	}
	c.endSessionLocked(cause)
}

func withHandshakeTimeout(ctx context.Context, cfg *settings) (context.Context, context.CancelFunc) {
	late := fmt.Errorf("no answer came within Config.HandshakeTimeout: %w", context.DeadlineExceeded)
	return context.WithTimeoutCause(ctx, cfg.links.HandshakeTimeout, late)
}

// handshake runs talk, which uses conn, and interrupts it if ctx ends or its time is up.
func handshake(ctx context.Context, conn net.Conn, cfg *settings, talk func() error) error {
	ctx, cancel := withHandshakeTimeout(ctx, cfg)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := talk()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

// tlsState returns the state of conn after its handshake, or nil if it has no TLS.
func tlsState(conn net.Conn) *tls.ConnectionState {
	if secure, ok := conn.(*tls.Conn); ok {
		return new(secure.ConnectionState())
	}
	return nil
}
