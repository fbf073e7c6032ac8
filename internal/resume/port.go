package resume

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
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

// A port is where a server takes requests: one number, on each provider of its address.
type port struct {
	srv      *Server
	addr     net.Addr
	number   uint16 // 0 for a name
	plain    verbs.PlainTaker
	opened   atomic.Bool
	bindings []binding // as they were at first; each then belongs to its goroutine

	ctx    context.Context // ends at close
	cancel context.CancelFunc
	busy   sync.WaitGroup // a goroutine for each provider, and one for each link being accepted
}

// A binding is a provider's part of a port. Its listener is nil while it cannot listen.
type binding struct {
	path     path
	listener verbs.Listener
	optional bool   // RDMA behind a plain address
	cause    string // why it cannot listen, as last noted
}

func (p *port) listen(b binding) (verbs.Listener, error) {
	cfg := p.srv.cfg
	var plain verbs.PlainTaker
	if p.plain != nil {
		plain = p
	}
	// The provider's backlog is only a safeguard: Server.request refuses first, and can say why.
	return b.path.provider.Listen(b.path.addr, verbs.ListenOptions{
		Path: cfg.pathOptions(), Backlog: max(cfg.MaxHandshakes, 128), Timeout: cfg.HandshakeTimeout,
		BesideTCP: b.optional, Plain: plain,
	})
}

// TakePlain implements [verbs.PlainTaker]. Until the port is open its bind may still fail, so an early client is turned
// away, as it would have been a moment earlier.
func (p *port) TakePlain(c net.Conn) {
	if !p.opened.Load() || !p.srv.admitPlain() {
		_ = c.Close()
		return
	}
	p.plain.TakePlain(c)
}

// bind takes the port with the given number, or any for 0.
func (srv *Server) bind(number uint16, plain verbs.PlainTaker) (*port, error) {
	for try := 1; ; try++ {
		p := &port{srv: srv, number: number, plain: plain}
		if srv.at.scheme == schemeMem && srv.public != nil { // no provider picks a private port for a name
			p.number = 1 + rand.N[uint16](math.MaxUint16)
		}
		named := srv.at.scheme == schemeMem && p.number == 0
		err := p.bind()
		if number != 0 || named || try == portTries || !errors.Is(err, syscall.EADDRINUSE) {
			return p, err
		}
	}
}

// bind listens on the address's last provider, which must work, and then on RDMA at the same port
// if the address is plain.
func (p *port) bind() (err error) {
	a := p.srv.at
	first := binding{path: path{provider: a.providers[len(a.providers)-1], addr: p.literal(), fallback: len(a.providers) > 1}}
	first.listener, err = p.listen(first)
	if err != nil {
		return err
	}
	p.addr = first.listener.Addr()
	if at, err := netip.ParseAddrPort(p.addr.String()); err == nil && a.scheme != schemeMem {
		p.number = at.Port()
		first.path.addr = p.literal()
	}
	p.bindings = []binding{first}
	if !first.path.fallback {
		return nil
	}
	second := binding{path: path{provider: a.providers[0], addr: first.path.addr}, optional: true}
	second.listener, err = p.listen(second)
	if errors.Is(err, syscall.EADDRINUSE) {
		return errors.Join(err, first.listener.Close())
	}
	if err != nil {
		p.srv.noteBinding(&second, err)
	}
	if !errors.Is(err, verbs.ErrUnsupported) {
		p.bindings = append(p.bindings, second)
	}
	return nil
}

// literal returns the address as a provider takes it.
func (p *port) literal() string {
	a := p.srv.at
	switch {
	case a.scheme != schemeMem:
		return net.JoinHostPort(a.host, strconv.Itoa(int(p.number)))
	case p.number == 0:
		return a.host
	}
	return withPort(path{provider: a.providers[0], addr: p.srv.Addr().String()}, p.number)
}

// open starts to take requests.
func (p *port) open() {
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.opened.Store(true)
	for _, b := range p.bindings {
		p.busy.Go(func() { p.serve(b) })
	}
}

// serve takes a provider's requests until close, and listens again when its device returns.
func (p *port) serve(b binding) {
	for pause := rebindFirst; ; {
		if b.listener == nil {
			select {
			case <-time.After(pause):
			case <-p.ctx.Done():
				return
			}
			pause = min(2*pause, rebindLast)
			ln, err := p.listen(b)
			if err == nil {
				b.listener, pause = ln, rebindFirst
			}
			p.srv.noteBinding(&b, err)
			continue
		}
		if err := p.take(b); p.ctx.Err() == nil {
			p.srv.noteBinding(&b, err)
		}
		b.listener = nil
	}
}

// take admits requests until the listener fails or the port is closed, and closes the listener.
func (p *port) take(b binding) error {
	shut := sync.OnceFunc(func() { _ = link.CloseHard(b.listener) })
	defer shut()
	defer context.AfterFunc(p.ctx, shut)()
	for {
		ep, params, err := b.listener.Next()
		if err != nil {
			return err
		}
		p.srv.request(p, b.path, ep, params)
	}
}

// close frees the port and ends its handshakes.
func (p *port) close() {
	p.cancel()
	p.busy.Wait()
	var links []*link.Link
	p.srv.mu.Lock()
	for h := range p.srv.handshakes {
		if h.port == p {
			h.candidate.link.Fail(net.ErrClosed)
			links = append(links, h.candidate.link)
		}
	}
	p.srv.mu.Unlock()
	wait, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, l := range links {
		select {
		case <-l.Done():
		case <-wait.Done():
		}
	}
}

// noteBinding records and logs the outcome of listening, if it differs from the last.
func (srv *Server) noteBinding(b *binding, err error) {
	level, msg, why := slog.LevelInfo, "xprt: listening again", ""
	if err != nil {
		level, msg, why = slog.LevelWarn, "xprt: not listening", err.Error()
	}
	if b.optional && errors.Is(err, verbs.ErrUnsupported) { // the program has no RDMA support, which is not worth a warning
		level, msg = slog.LevelInfo, "xprt: listening on TCP alone"
	}
	if why == b.cause {
		return
	}
	b.cause = why
	if b.optional {
		srv.mu.Lock()
		srv.fallback = why
		srv.mu.Unlock()
	}
	srv.log(level, msg, slog.String("url", b.path.String()), slog.String("cause", why))
}
