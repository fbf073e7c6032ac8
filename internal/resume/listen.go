package resume

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

// A Server listens on one address, on each provider that serves it, and keeps the sessions that it
// has admitted.
type Server struct {
	cfg       *Config
	svc       Service
	resources *link.Resources
	start     func(*Session) Protocol
	at        address // with its host resolved
	public    *port
	instance  uint16
	reporter  reporter
	emptied   chan struct{} // closed when the last session of a closed server ends

	absent  atomic.Int32 // sessions without a link
	held    atomic.Int64 // see Session.SetHeld
	refused atomic.Uint64

	mu         sync.Mutex
	closed     bool
	fallback   string
	sessions   map[[16]byte]*Session
	unclaimed  int // connections that wait for the user and are not in sessions: ended ones, and plain ones
	handshakes map[*handshake]struct{}
	// tombstones are the answers for sessions that have ended. They also keep a late first commit from restarting one.
	tombstones Recent[[16]byte, *codec.Confirm]
}

// ServerStats are a server's counters.
type ServerStats struct {
	Fallback   string // why a plain address is served on TCP alone
	Sessions   int
	Absent     int
	Handshakes int
	Refused    uint64
	Held       int64
}

// Listen starts a server. It makes each new session's protocol with start, which runs in a handler
// and so must not block.
func Listen(addr string, cfg *Config, svc Service, start func(*Session) Protocol) (*Server, error) {
	addrs, err := parseAddresses(cfg.Provider, addr)
	if err != nil {
		return nil, err
	}
	at, number, err := addrs[0].local(context.Background())
	if err != nil {
		return nil, err
	}
	if at.route != (route{}) {
		return nil, &net.AddrError{Addr: addr, Err: "options are for dialing; a listener has its address, and Config.Device"}
	}
	if svc.Plain != nil && !at.offersTCP() {
		return nil, fmt.Errorf(`invalid Config.Plain: %s:// has no TCP port to share; listen on "host:port"`, at.scheme)
	}
	srv := &Server{
		cfg: cfg, svc: svc, start: start, at: at, instance: uint16(rand.Uint32()), emptied: make(chan struct{}),
		sessions: make(map[[16]byte]*Session), handshakes: make(map[*handshake]struct{}),
	}
	srv.tombstones.span = cfg.ResumeWindow
	srv.public, err = srv.bind(number, svc.Plain)
	if err != nil {
		return nil, err
	}
	srv.resources = link.NewResources(cfg.Links(svc))
	srv.public.open()
	return srv, nil
}

// Addr returns the address that the server listens on.
func (srv *Server) Addr() net.Addr { return srv.public.addr }

// URL returns what to dial.
func (srv *Server) URL() string {
	if srv.at.scheme == "" {
		return srv.public.addr.String()
	}
	return srv.at.scheme + "://" + srv.public.addr.String()
}

// Stats returns a snapshot of the counters.
func (srv *Server) Stats() ServerStats {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	return ServerStats{
		Fallback: srv.fallback, Sessions: srv.countLocked(), Absent: int(srv.absent.Load()),
		Handshakes: len(srv.handshakes), Refused: srv.refused.Load(), Held: srv.held.Load(),
	}
}

// Close frees the address, and ends the handshakes and the sessions that have no link. The others work
// on, and those whose dialer can be told of it resume at a private port, which closes with the last
// session. A second Close returns net.ErrClosed.
func (srv *Server) Close() error {
	srv.mu.Lock()
	closed := srv.closed
	srv.closed = true
	sessions := slices.Collect(maps.Values(srv.sessions))
	srv.mu.Unlock()
	if closed {
		return net.ErrClosed
	}
	var private *port
	if slices.ContainsFunc(sessions, (*Session).canMove) {
		private = srv.openPrivatePort()
	}
	// Sessions go before handshakes. A commit that is being confirmed holds its session's lock, and its dialer already
	// counts on the link. Once that lock is free the link is no handshake, so closing the port leaves it alone.
	for _, s := range sessions {
		s.onListenerClosed(private)
	}
	srv.public.close()
	if private == nil {
		srv.release()
		return nil
	}
	go func() {
		<-srv.emptied
		private.close()
		srv.release()
	}()
	return nil
}

func (srv *Server) release() {
	srv.mu.Lock()
	srv.tombstones = Recent[[16]byte, *codec.Confirm]{}
	srv.mu.Unlock()
	srv.resources.Release()
}

// openPrivatePort takes any other port on the server's host. It returns nil if it cannot.
func (srv *Server) openPrivatePort() *port {
	p, err := srv.bind(0, nil)
	if err != nil {
		srv.log(slog.LevelWarn, "xprt: closed, and its connections cannot resume", slog.String("cause", err.Error()))
		return nil
	}
	p.open()
	return p
}

// canMove reports whether the session's dialer can be told of another port.
func (s *Session) canMove() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.canMoveLocked()
}

func (s *Session) canMoveLocked() bool {
	c := s.activeLocked()
	return c != nil && c.peer.direct && c.link.Err() == nil
}

func (s *Session) onListenerClosed(private *port) {
	s.mu.Lock()
	defer s.mu.Unlock()
	ev := event{kind: evListenerClosed}
	if private != nil && s.canMoveLocked() {
		ev.port = private.number
	}
	s.stepLocked(ev)
}
