package rpc

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"strings"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/calls"
	"github.com/goxprt/xprt/internal/direct"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

var (
	errLeft    = fmt.Errorf("the peer has left: %w", net.ErrClosed)
	errClosing = fmt.Errorf("%w: the server is shutting down", resume.ErrRefused)
)

// streamProvider stands in the stats for a net.Conn that is not xprt's.
const streamProvider = "stream"

// streamSerials numbers such connections, far above the sessions of package resume.
var streamSerials = atomic.NewUint64(1 << 48)

// A connection is a wire's session, within which a call runs at most once.
type connection struct {
	wire.Session
	start func()        // starts the Session
	group *calls.Group  // the Session, if the other side is xprt; else nil
	done  chan struct{} // closed once the session has ended and its Conns are closed
	conns connSet
	links *resume.Session // under RFC 8166, in place of conns; else nil
}

// newConnection returns a connection on conn that has yet to get its session, and the other side as a Peer.
func newConnection(conn net.Conn, svc *service) (*connection, *Peer) {
	c, p := &connection{done: make(chan struct{})}, &Peer{service: svc, addr: conn.RemoteAddr, local: conn.LocalAddr}
	if own := c.conns.add(conn, 0); own != nil {
		p.init(own.Stats().ID)
	} else {
		p.init(streamSerials.Inc())
	}
	if secure, ok := conn.(*tls.Conn); ok {
		p.tls = new(secure.ConnectionState())
	}
	p.conn = c
	return c, p
}

// useFrames gives the connection its session with an xprt peer.
func (c *connection) useFrames(first *calls.Session) {
	c.Session, c.group, c.start = first.Group(), first.Group(), first.Start
}

// foreign reports whether the other side is not xprt.
func (c *connection) foreign() bool { return c.group == nil }

// hasFlag reports whether the other side is xprt, and has greeted with flag.
func (c *connection) hasFlag(flag codec.GreetingFlags) bool {
	return c.group != nil && c.group.Peer().Flags&flag != 0
}

// linked reports whether there is a link to send on.
func (c *connection) linked() bool {
	if c.links != nil {
		return c.links.Stats().Connected
	}
	members := c.conns.snapshot().members
	return len(members) == 0 || slices.ContainsFunc(members, func(m linkConn) bool { return direct.Of(m.Conn).Link() != nil })
}

func (c *connection) Reconnect() {
	if c.links != nil {
		c.links.Reconnect()
	}
	for _, m := range c.conns.snapshot().members {
		m.Reconnect()
	}
}

func (c *connection) Paths() []transport.PathStats {
	set := c.conns.snapshot()
	paths := slices.Clone(set.lost.paths)
	if c.links != nil {
		for _, p := range c.links.Paths() {
			paths = append(paths, transport.PathStats(p))
		}
	}
	for _, m := range set.members {
		paths = addPaths(paths, m.Paths())
	}
	return paths
}

func (c *connection) Stats() resume.Stats {
	if c.links != nil {
		return c.links.Stats()
	}
	set := c.conns.snapshot()
	stats := set.lost.past
	for _, m := range slices.Backward(set.members) { // the oldest names the provider
		addSession(&stats, sessionStats(m.Conn))
	}
	if stats.Provider == "" {
		stats.Provider, stats.Connected = streamProvider, true
	}
	select {
	case <-c.done:
		stats.Connected = false
	default:
	}
	return stats
}

func sessionStats(conn *transport.Conn) resume.Stats {
	s := conn.Stats()
	return resume.Stats{
		Provider: s.Provider, Fallback: s.Fallback, Connected: s.Connected, Reconnects: s.Reconnects,
		DialAttempts: s.DialAttempts, DrainTime: s.DrainTime, DrainTimeouts: s.DrainTimeouts,
	}
}

// oncScheme starts the address of plain ONC RPC on TCP.
const oncScheme = "onc://"

// oncAddress returns the host and port of such an address, and whether addr is one.
func oncAddress(addr string) (hostPort string, ok bool) {
	addr = strings.TrimSpace(addr)
	if len(addr) < len(oncScheme) || !strings.EqualFold(addr[:len(oncScheme)], oncScheme) {
		return "", false
	}
	return strings.TrimSuffix(addr[len(oncScheme):], "/"), true
}

// handshake runs talk, which uses conn, and interrupts it if ctx ends or its time is up.
func handshake(ctx context.Context, conn net.Conn, cfg *settings, talk func() error) error {
	ctx, cancel := withHandshakeTimeout(ctx, cfg)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { abort(conn) })
	err := talk()
	if !stop() {
		return context.Cause(ctx)
	}
	return err
}

func withHandshakeTimeout(ctx context.Context, cfg *settings) (context.Context, context.CancelFunc) {
	late := fmt.Errorf("no answer came within Config.HandshakeTimeout: %w", context.DeadlineExceeded)
	return context.WithTimeoutCause(ctx, cfg.links.HandshakeTimeout, late)
}

// abort closes conn without trying to deliver what was written.
func abort(conn net.Conn) {
	bare := calls.Bare(conn)
	if own, ok := bare.(*transport.Conn); ok {
		_ = own.Abort()
	} else {
		_ = bare.Close()
	}
}
