package resume

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

const (
	// portTries is how many ports are picked in search of one that is free on both providers.
	portTries = 32
	// A provider that cannot listen is tried again at doubling intervals between these, so an
	// address that moves to another device is served there within a second.
	rebindFirst = 25 * time.Millisecond
	rebindLast  = 500 * time.Millisecond
)

// A Server listens on one address, on each provider that serves it, and keeps the sessions that it
// has admitted.
type Server struct {
	cfg       *Config
	svc       Service
	resources *link.Resources
	start     func(*Session) Protocol
	scheme    string
	addr      net.Addr
	instance  uint16
	reporter  reporter

	ctx    context.Context // ends at Close
	cancel context.CancelFunc
	busy   sync.WaitGroup // a goroutine for each provider, and one for each link being accepted

	unaccepted atomic.Int32 // see Session.AwaitAccept
	absent     atomic.Int32 // sessions without a link
	held       atomic.Int64 // see Session.SetHeld

	mu         sync.Mutex
	closed     bool
	fallback   string
	sessions   map[[16]byte]*Session
	handshakes map[*handshake]struct{}
	remembered tombstones
	refused    uint64
}

// ServerStats are a server's counters.
type ServerStats struct {
	Fallback   string // why a plain address is served on TCP alone
	Sessions   int
	Absent     int
	Handshakes int
	Refused    uint64
}

// Listen starts a server. It makes each new session's protocol with start, which runs in a handler
// and so must not block.
func Listen(addr string, cfg *Config, svc Service, start func(*Session) Protocol) (*Server, error) {
	addrs, err := parseAddresses(cfg.Provider, addr)
	if err != nil {
		return nil, err
	}
	a := addrs[0]
	srv := &Server{
		cfg: cfg, svc: svc, start: start, scheme: a.scheme, instance: uint16(rand.Uint32()),
		sessions: make(map[[16]byte]*Session), handshakes: make(map[*handshake]struct{}),
	}
	bound, err := srv.bind(a)
	if err != nil {
		return nil, err
	}
	srv.resources = link.NewResources(cfg.Links(svc))
	srv.ctx, srv.cancel = context.WithCancel(context.Background())
	for _, b := range bound {
		srv.busy.Go(func() { srv.serve(b) })
	}
	return srv, nil
}

// A binding is a provider's part of a server. Its listener is nil while it cannot listen.
type binding struct {
	path     path
	listener verbs.Listener
	optional bool // RDMA behind a plain address
}

func (srv *Server) listen(b binding) (verbs.Listener, error) {
	// The provider's backlog is a second line: admit refuses first, and can say why.
	return b.path.provider.Listen(b.path.addr, verbs.ListenOptions{
		Path: srv.cfg.pathOptions(), Backlog: max(srv.cfg.MaxHandshakes, 128), Timeout: srv.cfg.HandshakeTimeout,
		BesideTCP: b.optional,
	})
}

// bind listens on the address's last provider, which must work, and then on RDMA at the same port
// if the address is plain.
func (srv *Server) bind(a address) ([]binding, error) {
	main := path{provider: a.providers[len(a.providers)-1], addr: a.host, fallback: len(a.providers) > 1}
	var host string
	var port uint16
	if a.scheme != schemeMem {
		var err error
		if host, port, err = a.local(context.Background()); err != nil {
			return nil, err
		}
		main.addr = net.JoinHostPort(host, strconv.Itoa(int(port)))
	}
	for try := 1; ; try++ {
		ln, err := srv.listen(binding{path: main})
		if err != nil {
			return nil, err
		}
		srv.addr = ln.Addr()
		first := binding{path: main, listener: ln}
		if tcp, ok := srv.addr.(*net.TCPAddr); ok && a.scheme != schemeMem {
			first.path.addr = net.JoinHostPort(host, strconv.Itoa(tcp.Port))
		}
		if !main.fallback {
			return []binding{first}, nil
		}
		second := binding{path: path{provider: a.providers[0], addr: first.path.addr}, optional: true}
		second.listener, err = srv.listen(second)
		if errors.Is(err, syscall.EADDRINUSE) {
			if err = errors.Join(err, ln.Close()); port == 0 && try < portTries {
				continue
			}
			return nil, err
		}
		if err != nil {
			srv.noteBinding(second, err)
		}
		if errors.Is(err, verbs.ErrUnsupported) {
			return []binding{first}, nil
		}
		return []binding{first, second}, nil
	}
}

// serve takes a provider's requests until Close, and listens again when its device returns.
func (srv *Server) serve(b binding) {
	for pause := rebindFirst; ; {
		if b.listener == nil {
			select {
			case <-time.After(pause):
			case <-srv.ctx.Done():
				return
			}
			pause = min(2*pause, rebindLast)
			if ln, err := srv.listen(b); err == nil {
				b.listener, pause = ln, rebindFirst
				srv.noteBinding(b, nil)
			}
			continue
		}
		if err := srv.take(b); srv.ctx.Err() == nil {
			srv.noteBinding(b, err)
		}
		b.listener = nil
	}
}

// take admits requests until the listener fails or the server is closed, and closes the listener.
func (srv *Server) take(b binding) error {
	shut := sync.OnceFunc(func() { _ = link.CloseHard(b.listener) })
	defer shut()
	defer context.AfterFunc(srv.ctx, shut)()
	for {
		ep, params, err := b.listener.Next()
		if err != nil {
			return err
		}
		srv.request(b.path, ep, params)
	}
}

func (srv *Server) noteBinding(b binding, err error) {
	level, msg, why := slog.LevelInfo, "xprt: listening again", ""
	if err != nil {
		level, msg, why = slog.LevelWarn, "xprt: not listening", err.Error()
	}
	if b.optional {
		srv.mu.Lock()
		srv.fallback = why
		srv.mu.Unlock()
	}
	srv.log(level, msg, slog.String("url", b.path.String()), slog.String("cause", why))
}

// Addr returns the address that the server listens on.
func (srv *Server) Addr() net.Addr { return srv.addr }

// URL returns what to dial.
func (srv *Server) URL() string {
	if srv.scheme == "" {
		return srv.addr.String()
	}
	return srv.scheme + "://" + srv.addr.String()
}

// Stats returns a snapshot of the counters.
func (srv *Server) Stats() ServerStats {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	return ServerStats{
		Fallback: srv.fallback, Sessions: len(srv.sessions), Absent: int(srv.absent.Load()),
		Handshakes: len(srv.handshakes), Refused: srv.refused,
	}
}

// Close frees the address and ends the handshakes and the sessions that have no link. The others
// work on until their link fails. A second Close returns net.ErrClosed.
func (srv *Server) Close() error {
	srv.mu.Lock()
	closed := srv.closed
	srv.closed = true
	srv.mu.Unlock()
	if closed {
		return net.ErrClosed
	}
	srv.cancel()
	srv.busy.Wait()

	// Sessions go first. A commit that is being confirmed holds its session's lock, and its dialer
	// already counts on the link, which is no handshake any more once that lock is free.
	srv.mu.Lock()
	sessions := slices.Collect(maps.Values(srv.sessions))
	srv.remembered = tombstones{}
	srv.mu.Unlock()
	for _, s := range sessions {
		s.step(event{kind: evListenerClosed})
	}

	srv.mu.Lock()
	var links []*link.Link
	for h := range srv.handshakes {
		h.candidate.link.Fail(net.ErrClosed)
		links = append(links, h.candidate.link)
	}
	srv.mu.Unlock()
	wait, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, l := range links {
		select {
		case <-l.Done():
		case <-wait.Done():
		}
	}
	srv.resources.Release()
	return nil
}
