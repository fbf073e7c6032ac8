package rpc

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/calls"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/transport"
)

// This file is Config.Links: the further Conns of a client, and how they join its Peer.

var errOtherCertificate = errors.New("it would join a client that has shown another certificate")

// A connSet is the transport.Conns under a connection. It is empty on any other net.Conn. Readers take no lock.
type connSet struct {
	mu    sync.Mutex
	state atomic.Pointer[connSetState]
}

type connSetState struct {
	members []memberConn // oldest first
	lost    linkHistory
}

// A memberConn is one of those Conns.
type memberConn struct {
	*transport.Conn
	index int // which of a client's Links it is
}

func (s *connSet) snapshot() connSetState {
	if state := s.state.Load(); state != nil {
		return *state
	}
	return connSetState{}
}

// add lists the Conn under conn and returns it, or nil if there is none.
func (s *connSet) add(conn net.Conn, index int) *transport.Conn {
	own, ok := calls.Bare(conn).(*transport.Conn)
	if ok {
		s.mu.Lock()
		defer s.mu.Unlock()
		next := s.snapshot()
		next.members = append(slices.Clip(next.members), memberConn{own, index})
		s.state.Store(&next)
	}
	return own
}

// remove keeps the counters of a Conn that is done with, and returns its index.
func (s *connSet) remove(conn net.Conn) (index int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := s.snapshot()
	i := slices.IndexFunc(next.members, func(m memberConn) bool { return net.Conn(m.Conn) == calls.Bare(conn) })
	if i < 0 {
		return 0
	}
	m := next.members[i]
	stats, paths := linkStats(m.Conn), m.Paths()
	stats.Connected = false
	for i := range paths {
		paths[i].Active, paths[i].Standby, paths[i].Silent = 0, false, false
	}
	next.members, next.lost.paths = slices.Delete(slices.Clone(next.members), i, i+1), slices.Clone(next.lost.paths)
	next.lost.add(stats, paths)
	s.state.Store(&next)
	return m.index
}

// addLinks dials the other Links, once the first has connected.
func (c *Client) addLinks(server *Peer) {
	if server.assoc.group == nil || c.connect == nil {
		return
	}
	for index := 1; index < c.cfg.Links; index++ {
		c.tasks.Go(func() { c.dialLink(server, index) })
	}
}

// replaceLink dials again when one of several connections has ended.
func (c *Client) replaceLink(server *Peer, lost net.Conn) {
	index := server.assoc.conns.remove(lost)
	c.tasks.Go(func() { c.dialLink(server, index) })
}

// dialLink tries to connect one of the Links, for as long as the server takes new calls.
func (c *Client) dialLink(server *Peer, index int) {
	for pause := minRedial; c.current.Load() == server && c.join(server, index) != nil; pause = min(2*pause, maxRedial) {
		sleep(server.ctx, pause)
	}
}

func (c *Client) join(server *Peer, index int) error {
	cfg := *c.cfg.links
	cfg.Sibling.Index, cfg.Sibling.Joins = index, true
	conn, err := rawconn.Dial(server.ctx, c.addr, &cfg, c.cfg.linkService(nil)) // a Conn that joins takes no other server
	if err != nil {
		return err
	}
	var trunk *calls.Trunk
	err = c.handshake(server.ctx, conn, func(secure net.Conn) (err error) {
		trunk, err = server.assoc.join(conn, index, func() (*calls.Trunk, error) { return server.assoc.group.Join(secure) })
		return err
	})
	if trunk == nil {
		abort(conn)
		return err
	}
	trunk.Start() // if the handshake's time was up after all, the trunk ends and is replaced
	link.Wake(c.changed)
	return nil
}

// join lists conn before open gives it a trunk, which may be lost at once.
func (a *association) join(conn net.Conn, index int, open func() (*calls.Trunk, error)) (*calls.Trunk, error) {
	a.conns.add(conn, index)
	trunk, err := open()
	if err != nil {
		a.conns.remove(conn)
		return nil, err
	}
	return trunk, nil
}

// join adds conn to the client that has the secret.
func (s *Server) join(conn net.Conn, greeter *calls.Greeter, secret codec.Secret) error {
	s.mu.Lock()
	client := s.bySecret[secret]
	s.mu.Unlock()
	if client == nil {
		return greeter.Refuse(calls.ErrUnknownPeer)
	}
	if !sameCertificates(conn, client.tls) {
		return greeter.Refuse(errOtherCertificate)
	}
	trunk, err := client.assoc.join(conn, 0, func() (*calls.Trunk, error) { return greeter.Join(client.assoc.group) })
	if err != nil {
		return err
	}
	s.open.Dec() // the client counts once
	trunk.Start()
	return nil
}

// sameCertificates reports whether the peer on conn has shown the same certificates as on its first connection.
// first is nil without TLS.
func sameCertificates(conn net.Conn, first *tls.ConnectionState) bool {
	secure, ok := conn.(*tls.Conn)
	if !ok || first == nil {
		return !ok && first == nil
	}
	return slices.EqualFunc(secure.ConnectionState().PeerCertificates, first.PeerCertificates, (*x509.Certificate).Equal)
}

// loseLink is called when one of a client's several connections has ended.
func (s *Server) loseLink(client *Peer, lost net.Conn, cause error) {
	client.assoc.conns.remove(lost)
	s.warn("xprt: connection failed", lost.RemoteAddr(), cause)
}
