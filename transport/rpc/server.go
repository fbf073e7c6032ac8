package rpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/calls"
	"github.com/goxprt/xprt/internal/onctcp"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

const (
	// acceptPause is the wait after a failure of Accept, such as for lack of descriptors.
	acceptPause = 50 * time.Millisecond
	// closeWait is how long Close waits for its clients' connections to end.
	closeWait = time.Second
	// shutdownPoll is the longest pause between Shutdown's looks at the clients.
	shutdownPoll = 50 * time.Millisecond
)

// A Server serves the procedures of a [Mux] on one address.
type Server struct {
	*service
	listener net.Listener
	plain    bool // it takes every client for one that is not xprt

	ctx       context.Context // ends at Close
	cancel    context.CancelFunc
	accepting sync.WaitGroup
	open      atomic.Int64 // connections
	refused   atomic.Uint64

	// Nothing is taken under mu.
	mu       sync.Mutex
	closing  bool
	arriving int                    // clients that have not been told "closing", and are not in clients yet
	clients  map[*Peer]struct{}     // until their connection is closed and their handlers have returned
	bySecret map[codec.Secret]*Peer // those of them that are xprt
	past     ServerStats            // the sums of those that have left
}

// Listen starts a server, which serves in the background until it is shut down or closed. Addresses
// are those of package transport, and "onc://host:port" for plain ONC RPC on TCP.
func Listen(addr string, mux *Mux, config *Config) (*Server, error) {
	cfg, err := config.resolveForServer(mux)
	if err != nil {
		return nil, resume.OpError("listen", addr, err)
	}
	s := newServer(mux, cfg)
	var ln net.Listener
	hostPort, plain := oncAddress(addr)
	if s.plain = plain; plain {
		ln, err = net.Listen("tcp", hostPort)
	} else {
		ln, err = rawconn.Listen(addr, cfg.links, cfg.linkService(s.welcomeForeign))
	}
	if err != nil {
		s.cancel()
		return nil, resume.OpError("listen", addr, err)
	}
	return s.serve(ln), nil
}

// NewServer starts a server that speaks ONC RPC with record marking on the connections of ln, as any RPC
// client on TCP expects. It serves in the background until it is shut down or closed. With [Config].TLS
// it runs TLS on each connection first.
//
// The server owns ln, and closes it after an error too.
func NewServer(ln net.Listener, mux *Mux, cfg *Config) (*Server, error) {
	if ln == nil {
		return nil, errors.New("rpc: new server: the listener is nil")
	}
	s, err := cfg.resolveForServer(mux)
	if err != nil {
		_ = ln.Close()
		return nil, fmt.Errorf("rpc: new server: %w", err)
	}
	return newServer(mux, s).serve(ln), nil
}

func newServer(mux *Mux, cfg *settings) *Server {
	s := &Server{service: newService(cfg, mux), clients: make(map[*Peer]struct{})}
	s.hooks, s.bySecret = mux.hooks, make(map[codec.Secret]*Peer)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

func (s *Server) serve(ln net.Listener) *Server {
	s.listener = ln
	s.accepting.Go(s.accept)
	return s
}

func (s *Server) accept() {
	for {
		conn, err := s.listener.Accept()
		switch {
		case err == nil && s.open.Load() >= int64(s.cfg.links.MaxConns):
			s.noteRefusal(conn, errors.New("too many connections are open; raise Config.MaxConns"))
			abort(conn)
		case err == nil:
			s.open.Inc()
			go s.welcome(conn)
		case errors.Is(err, net.ErrClosed) || s.ctx.Err() != nil:
			return
		default:
			s.warn("xprt: accept failed", s.listener.Addr(), err)
			sleep(s.ctx, acceptPause)
		}
	}
}

func (s *Server) noteRefusal(conn net.Conn, why error) {
	switch {
	case errors.Is(why, io.EOF), s.ctx.Err() != nil: // the client sent nothing, or the server is closing
	case errors.Is(why, syscall.ECONNRESET) && !errors.Is(why, resume.ErrLost): // a health check may end with a reset
	case errors.Is(why, wire.ErrGoingAway):
		s.refused.Inc()
	default:
		s.refused.Inc()
		s.warn("xprt: refused", conn.RemoteAddr(), why)
	}
}

// welcome makes a client of a new connection, or closes that.
func (s *Server) welcome(conn net.Conn) {
	interrupt := context.AfterFunc(s.ctx, func() { abort(conn) })
	defer interrupt()
	if err := s.greet(conn); err != nil {
		s.noteRefusal(conn, err)
		_ = conn.Close() // unlike abort, Close delivers the reason
		s.open.Dec()
	}
}

// greet does the handshakes. Only that of TLS has a time limit, since other clients than xprt's may connect long
// before their first call.
func (s *Server) greet(conn net.Conn) error {
	if s.cfg.TLS != nil {
		secure := calls.Secure(conn, s.cfg.TLS, tls.Server)
		if err := handshake(s.ctx, secure, s.cfg, secure.Handshake); err != nil {
			return nameCertificate(err)
		}
		conn = secure
	}
	greeter, err := calls.Await(conn)
	if err != nil {
		return err
	}
	if secret, joins := greeter.Secret(); joins {
		return s.join(conn, greeter, secret)
	}
	flags := s.arrive()
	client, err := s.newClient(conn, greeter, flags)
	s.enter(client)
	return err
}

// arrive counts a new client, so that Shutdown waits for it, and returns the flags of its greeting. enter must follow.
func (s *Server) arrive() (flags codec.GreetingFlags) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.arriving++
	if s.closing {
		flags |= codec.GreetingClosing
	}
	if s.hooks.admit != nil {
		flags |= codec.GreetingScreens
	}
	return flags
}

func (s *Server) newClient(conn net.Conn, greeter *calls.Greeter, flags codec.GreetingFlags) (*Peer, error) {
	own, client := newAssociation(conn, s.service)
	cfg := s.wireConfigFor(client)
	if s.plain || !greeter.IsXprt {
		if flags&codec.GreetingClosing != 0 {
			return nil, wire.ErrGoingAway
		}
		standard := onctcp.NewServer(conn, greeter.Record, cfg)
		own.Association, own.start = standard, standard.Start
		return client, nil
	}
	cfg.Lost = func(lost net.Conn, cause error) { s.loseLink(client, lost, cause) }
	_, _ = rand.Read(client.secret[:]) // never fails
	client.exports = newExportTable()
	trunk, err := greeter.Welcome(cfg, s.bulkConfig(client), flags, client.secret)
	if err != nil {
		return nil, err
	}
	own.useFrames(trunk)
	if own.hasFlag(codec.GreetingServes) {
		client.made = &client.count.callbacks
	}
	return client, nil
}

// wireConfigFor returns the settings of the association with a new client.
func (s *Server) wireConfigFor(client *Peer) wire.Config {
	client.isClient = true
	cfg := s.wireConfig(client, &client.count.Counters)
	cfg.Closed = func(cause error, idle func()) { s.retire(client, cause, idle) }
	return cfg
}

// enter lists a new client until retire, and starts to serve it. client is nil if the greeting has failed.
func (s *Server) enter(client *Peer) {
	if client != nil && s.hooks.admit != nil {
		client.admission = &admission{decided: make(chan struct{})}
	}
	s.mu.Lock()
	s.arriving--
	if client != nil {
		s.clients[client] = struct{}{}
		if client.assoc.group != nil {
			s.bySecret[client.secret] = client
		}
	}
	s.mu.Unlock()
	if client == nil {
		return
	}
	if s.ctx.Err() != nil {
		client.assoc.End(net.ErrClosed)
	}
	client.assoc.start()
	client.closeAtExpiry()
	client.runAdmit()
}

// retire is called when a client's connection has been closed. It waits for the handlers, and runs OnLeave.
func (s *Server) retire(client *Peer, cause error, idle func()) {
	if cause != nil && !errors.Is(cause, io.EOF) && s.ctx.Err() == nil {
		s.warn("xprt: connection failed", client.Addr(), cause)
	}
	client.cancel(cmp.Or(cause, errLeft))
	client.exports.closeAll()
	s.open.Dec()
	close(client.assoc.done)
	idle()
	close(client.idle)
	client.leave()

	var sum ServerStats
	client.addTo(&sum)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.clients, client)
	delete(s.bySecret, client.secret)
	s.past.add(sum)
}

func (s *Server) snapshot() []*Peer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.clients))
}

// URL returns what to pass to [Dial]. For a server from [NewServer] it is the listener's address.
func (s *Server) URL() string {
	if own, ok := s.listener.(*transport.Listener); ok {
		return own.URL()
	}
	if s.plain {
		return oncScheme + s.listener.Addr().String()
	}
	return s.listener.Addr().String()
}

// Addr returns the address as package net would: a plain host and port, or the name on mem://.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// Reconnect drops the link of every client now, as a failure would. Clients come back by themselves.
// It does nothing to the connections of [NewServer], unless they are [transport.Conn]s.
func (s *Server) Reconnect() {
	for _, client := range s.snapshot() {
		client.assoc.Reconnect()
	}
}

// Shutdown closes the server once the calls in progress have been answered. It refuses new clients, ends the
// contexts of streams, and tells xprt clients to take further calls to the next server at the address. A client that is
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
	s.mu.Lock()
	s.closing = true
	none := s.arriving == 0 && len(s.clients) == 0
	s.mu.Unlock()
	for _, client := range s.snapshot() {
		client.goAway()
	}
	return none
}

// Close frees the address, drops all clients, closes their exports and cancels the handlers' contexts. It
// does not wait for the handlers. To their callers the outcome of calls in progress is unknown.
func (s *Server) Close() error {
	s.mu.Lock()
	closed := s.ctx.Err() != nil
	s.closing = true
	s.cancel()
	s.mu.Unlock()
	if closed {
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	err := s.listener.Close()
	s.accepting.Wait()
	clients := s.snapshot()
	for _, client := range clients {
		client.assoc.End(net.ErrClosed)
	}
	limit, cancel := context.WithTimeout(context.Background(), closeWait)
	defer cancel()
	for _, client := range clients {
		gone := client.assoc.done
		if client.count.running.Load() == 0 { // so that Buffers which are lent to its replies can be closed next
			gone = client.idle
		}
		select {
		case <-gone:
		case <-limit.Done():
		}
	}
	return err
}
