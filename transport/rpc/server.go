package rpc

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/resume"
)

// shutdownPoll is the longest pause between Shutdown's looks at the clients.
const shutdownPoll = 50 * time.Millisecond

// A Server serves the procedures of a [Mux] on one address.
type Server struct {
	conns *connServer // nil if it is on links, which the rest is about

	shared
	listener *resume.Server

	// mu comes after the locks of peers and sessions.
	mu     sync.Mutex
	closed bool
	peers  map[*peer]struct{} // until their session is done and their handlers have returned
	past   ServerStats        // the sums of those that have left
}

// Listen starts a server, which serves in the background until it is shut down or closed. Addresses
// are those of package transport.
func Listen(addr string, mux *Mux, cfg *Config) (*Server, error) {
	resolved, err := cfg.resolveForServer(mux)
	if err != nil {
		return nil, resume.OpError("listen", addr, err)
	}
	if _, plain := oncAddress(addr); plain || resolved.TLS != nil {
		return listenConns(addr, mux, resolved)
	}
	s := &Server{peers: make(map[*peer]struct{})}
	s.init(resolved, mux)
	s.hooks = mux.hooks
	if s.listener, err = resume.Listen(addr, s.cfg.links, s.cfg.service(true), s.welcome); err != nil {
		return nil, resume.OpError("listen", addr, err)
	}
	return s, nil
}

// enter lists a new peer, until retire.
func (s *Server) enter(p *peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.peers[p] = struct{}{}
	if s.closed {
		go p.session.End(net.ErrClosed)
	}
}

// retire folds a peer whose session has ended into the totals.
func (s *Server) retire(p *peer) {
	p.awaitEnd()
	var sum ServerStats
	p.addTo(&sum)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.peers, p)
	s.past.add(sum)
}

func (s *Server) snapshot() []*peer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.peers))
}

// Addr returns the address as package net would: a plain host and port, or the name on mem://.
func (s *Server) Addr() net.Addr {
	if s.conns != nil {
		return s.conns.listener.Addr()
	}
	return s.listener.Addr()
}

// URL returns what to pass to [Dial]. For a server from [NewServer] it is the listener's address.
func (s *Server) URL() string {
	if s.conns != nil {
		return s.conns.url()
	}
	return s.listener.URL()
}

// Reconnect drops the link of every client now, as a failure would. Clients come back by themselves.
// It does nothing to the connections of [NewServer], unless they are [transport.Conn]s.
func (s *Server) Reconnect() {
	if s.conns != nil {
		for _, client := range s.conns.snapshot() {
			client.conn.Reconnect()
		}
	}
	for _, p := range s.snapshot() {
		p.session.Reconnect()
	}
}

// Shutdown closes the server once the calls in progress have been answered. It refuses new clients,
// and tells xprt clients to keep further calls for the next server at the address. A client that is
// owed a reply may still resume, so one that has vanished is waited for until the resume window
// passes; any other gets a second. If ctx ends first, Shutdown closes the server all the same and returns ctx.Err().
func (s *Server) Shutdown(ctx context.Context) error {
	for pause := time.Millisecond; ; pause = min(2*pause, shutdownPoll) {
		if s.dismiss() {
			return s.Close()
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			_ = s.Close()
			return ctx.Err()
		}
	}
}

// dismiss tells all clients that the server is closing, and reports whether none is left.
func (s *Server) dismiss() bool {
	if s.conns != nil {
		return s.conns.dismiss()
	}
	s.responder.Closing.Store(true)
	peers := s.snapshot()
	for _, p := range peers {
		if p.dismiss() {
			p.session.End(nil)
		}
	}
	return len(peers) == 0
}

// Close frees the address, drops all clients, closes their exports and cancels the handlers' contexts. It
// does not wait for the handlers. To their callers the outcome of calls in progress is unknown.
func (s *Server) Close() error {
	if s.conns != nil {
		return s.conns.close()
	}
	s.mu.Lock()
	closed := s.closed
	s.closed = true
	s.mu.Unlock()
	if closed {
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	s.responder.Closing.Store(true)
	err := s.listener.Close()
	peers := s.snapshot()
	for _, p := range peers {
		p.session.End(net.ErrClosed)
	}
	limit, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	for _, p := range peers {
		select {
		case <-p.session.Done():
			p.identity.exports.closeAll()
		case <-limit.Done():
		}
	}
	return err
}
