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
	"github.com/goxprt/xprt/internal/rawconn"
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

// An association is a [wire.Association], with what carries it.
type association struct {
	wire.Association
	start   func()        // starts the Association
	group   *calls.Group  // the Association, if the other side is xprt; else nil
	done    chan struct{} // closed once the association has ended and its Conns are closed
	conns   connSet
	session *resume.Session // under RFC 8166, in place of conns; else nil
}

// newAssociation returns an association on conn that has yet to get its wire, and the other side as a Peer.
func newAssociation(conn net.Conn, svc *service) (*association, *Peer) {
	a, p := &association{done: make(chan struct{})}, &Peer{service: svc, addr: conn.RemoteAddr, local: conn.LocalAddr}
	if own := a.conns.add(conn, 0); own != nil {
		p.init(own.Stats().ID)
	} else {
		p.init(streamSerials.Inc())
	}
	if secure, ok := conn.(*tls.Conn); ok {
		p.tls = new(secure.ConnectionState())
	}
	p.assoc = a
	return a, p
}

// useFrames makes it an association with an xprt peer.
func (a *association) useFrames(first *calls.Trunk) {
	a.Association, a.group, a.start = first.Group(), first.Group(), first.Start
}

// foreign reports whether the other side is not xprt.
func (a *association) foreign() bool { return a.group == nil }

// hasFlag reports whether the other side is xprt, and has greeted with flag.
func (a *association) hasFlag(flag codec.GreetingFlags) bool {
	return a.group != nil && a.group.Peer().Flags&flag != 0
}

// linked reports whether there is a link to send on.
func (a *association) linked() bool {
	if a.session != nil {
		return a.session.Stats().Connected
	}
	members := a.conns.snapshot().members
	return len(members) == 0 || slices.ContainsFunc(members, func(m memberConn) bool { return rawconn.Of(m.Conn).Link() != nil })
}

func (a *association) Reconnect() {
	if a.session != nil {
		a.session.Reconnect()
	}
	for _, m := range a.conns.snapshot().members {
		m.Reconnect()
	}
}

func (a *association) Paths() []transport.PathStats {
	set := a.conns.snapshot()
	paths := slices.Clone(set.lost.paths)
	if a.session != nil {
		for _, p := range a.session.Paths() {
			paths = append(paths, transport.PathStats(p))
		}
	}
	for _, m := range set.members {
		paths = addPaths(paths, m.Paths())
	}
	return paths
}

func (a *association) Stats() resume.Stats {
	if a.session != nil {
		return a.session.Stats()
	}
	set := a.conns.snapshot()
	stats := set.lost.past
	for _, m := range slices.Backward(set.members) { // the oldest names the provider
		addLinkStats(&stats, linkStats(m.Conn))
	}
	if stats.Provider == "" {
		stats.Provider, stats.Connected = streamProvider, true
	}
	select {
	case <-a.done:
		stats.Connected = false
	default:
	}
	return stats
}

func linkStats(conn *transport.Conn) resume.Stats {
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
