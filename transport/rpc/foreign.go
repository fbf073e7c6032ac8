package rpc

import (
	"context"
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/oncrdma"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// This file is for the peers on a device's links that are not xprt, and so speak plain RFC 8166.

// linkService returns what the links are for. With TLS nothing but a Conn's byte stream carries data. Without TLS,
// foreign gives a protocol to each peer that turns out not to be xprt. It must not block, nor call the session.
func (s *settings) linkService(foreign func(*resume.Session) resume.Protocol) rawconn.Service {
	if s.TLS != nil {
		return rawconn.Service{}
	}
	return rawconn.Service{Bulk: true, Foreign: s.foreign.Service(foreign)}
}

// newForeignPeer returns the peer at the other end of a session. Its association has yet to get its wire.
func newForeignPeer(session *resume.Session, svc *service) *Peer {
	p := &Peer{service: svc, assoc: &association{session: session, done: make(chan struct{})}}
	p.addr = func() net.Addr {
		_, remote := session.Addrs()
		return remote
	}
	p.local = func() net.Addr {
		local, _ := session.Addrs()
		return local
	}
	p.init(session.Serial())
	return p
}

// dialTransport returns a Conn to an xprt server, or else the server with its association.
func (c *Client) dialTransport(ctx context.Context) (conn net.Conn, foreign *Peer, err error) {
	conn, err = rawconn.Dial(ctx, c.addr, c.cfg.links, c.cfg.linkService(func(session *resume.Session) resume.Protocol {
		foreign = newForeignPeer(session, c.service)
		standard, protocol := oncrdma.NewClient(session, &c.cfg.foreign, c.wireConfigFor(foreign))
		foreign.assoc.Association, foreign.assoc.start = standard, standard.Start
		return protocol
	}))
	return conn, foreign, err
}

// welcomeForeign makes a client of a new link.
func (s *Server) welcomeForeign(session *resume.Session) resume.Protocol {
	client := newForeignPeer(session, s.service)
	standard, protocol := oncrdma.NewServer(session, &s.cfg.foreign, s.wireConfigFor(client))
	client.assoc.Association, client.assoc.start = standard, standard.Start
	s.open.Inc()
	if s.arrive()&codec.GreetingClosing == 0 {
		go s.enter(client)
		return protocol
	}
	s.refused.Inc()
	go func() {
		standard.End(wire.ErrGoingAway)
		s.enter(client)
	}()
	return protocol
}
