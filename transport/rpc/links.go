package rpc

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/calls"
	"github.com/goxprt/xprt/internal/direct"
	"github.com/goxprt/xprt/internal/resume"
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
	members []seat // oldest first
	lost    sessionHistory
}

// A seat is one of those Conns.
type seat struct {
	*transport.Conn
	place int // among a client's Links
}

func (s *connSet) snapshot() connSetState {
	if state := s.state.Load(); state != nil {
		return *state
	}
	return connSetState{}
}

// add returns the Conn under conn, or nil if there is none.
func (s *connSet) add(conn net.Conn, place int) *transport.Conn {
	own, ok := calls.Bare(conn).(*transport.Conn)
	if ok {
		s.mu.Lock()
		defer s.mu.Unlock()
		next := s.snapshot()
		next.members = append(slices.Clip(next.members), seat{own, place})
		s.state.Store(&next)
	}
	return own
}

// remove keeps the counters of a Conn that is done with, and returns its place.
func (s *connSet) remove(conn net.Conn) (place int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	next := s.snapshot()
	i := slices.IndexFunc(next.members, func(m seat) bool { return net.Conn(m.Conn) == calls.Bare(conn) })
	if i < 0 {
		return 0
	}
	m := next.members[i]
	stats, paths := sessionStats(m.Conn), m.Paths()
	stats.Connected = false
	for i := range paths {
		paths[i].Active, paths[i].Standby, paths[i].Silent = 0, false, false
	}
	next.members, next.lost.paths = slices.Delete(slices.Clone(next.members), i, i+1), slices.Clone(next.lost.paths)
	next.lost.add(stats, paths)
	s.state.Store(&next)
	return m.place
}

// addLinks follows the first connection with a server.
func (c *Client) addLinks(server *Peer) {
	if server.conn.group == nil || c.connect == nil {
		return
	}
	for place := 1; place < c.cfg.Links; place++ {
		c.tasks.Go(func() { c.fill(server, place) })
	}
}

// replaceLink follows the end of one of several connections.
func (c *Client) replaceLink(server *Peer, lost net.Conn) {
	place := server.conn.conns.remove(lost)
	c.tasks.Go(func() { c.fill(server, place) })
}

// fill tries to get a connection for a place, for as long as the server takes new calls.
func (c *Client) fill(server *Peer, place int) {
	for pause := minRedial; c.current.Load() == server && c.join(server, place) != nil; pause = min(2*pause, maxRedial) {
		select {
		case <-time.After(resume.Jitter(pause)):
		case <-server.ctx.Done():
		}
	}
}

func (c *Client) join(server *Peer, place int) error {
	cfg := *c.cfg.links
	cfg.Seat.Index, cfg.Seat.Joins = place, true
	conn, err := direct.Dial(server.ctx, c.addr, &cfg, c.cfg.linkService(nil)) // a Conn that joins takes no other server
	if err != nil {
		return err
	}
	var session *calls.Session
	err = c.handshake(server.ctx, conn, func(secure net.Conn) (err error) {
		session, err = server.conn.join(conn, place, func() (*calls.Session, error) { return server.conn.group.Join(secure) })
		return err
	})
	if session == nil {
		abort(conn)
		return err
	}
	session.Start() // if the handshake's time was up after all, the session ends and is replaced
	nudge(c.news)
	return nil
}

// join lists conn before open gives it a session, which may be lost at once.
func (c *connection) join(conn net.Conn, place int, open func() (*calls.Session, error)) (*calls.Session, error) {
	c.conns.add(conn, place)
	session, err := open()
	if err != nil {
		c.conns.remove(conn)
		return nil, err
	}
	return session, nil
}

// join adds conn to the client that has the secret.
func (s *Server) join(conn net.Conn, caller *calls.Caller, secret codec.Secret) error {
	s.mu.Lock()
	client := s.bySecret[secret]
	s.mu.Unlock()
	if client == nil {
		return caller.Refuse(calls.ErrUnknownPeer)
	}
	if !sameCertificates(conn, client.tls) {
		return caller.Refuse(errOtherCertificate)
	}
	session, err := client.conn.join(conn, 0, func() (*calls.Session, error) { return caller.Join(client.conn.group) })
	if err != nil {
		return err
	}
	s.open.Dec() // the client counts once
	session.Start()
	return nil
}

// sameCertificates reports whether the peer on conn has shown what first says, which is nil without TLS.
func sameCertificates(conn net.Conn, first *tls.ConnectionState) bool {
	secure, ok := conn.(*tls.Conn)
	if !ok || first == nil {
		return !ok && first == nil
	}
	return slices.EqualFunc(secure.ConnectionState().PeerCertificates, first.PeerCertificates, (*x509.Certificate).Equal)
}

// loseLink follows the end of one of a client's several connections.
func (s *Server) loseLink(client *Peer, lost net.Conn, cause error) {
	client.conn.conns.remove(lost)
	s.warn("xprt: connection failed", lost.RemoteAddr(), cause)
}
