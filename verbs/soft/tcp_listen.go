package soft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	defaultHandshakeTimeout = 10 * time.Second

	// Closing a socket with unread input resets it, which can destroy a rejection on its way. So a
	// few rejected connections are kept for a moment, until the dialer hangs up.
	maxParting  = 64
	partingTime = time.Second

	acceptRetry = 10 * time.Millisecond
)

type tcpListener struct {
	*backlog
	dev     *device
	ln      *net.TCPListener
	timeout time.Duration
	plain   verbs.PlainTaker // may be nil
	parting chan struct{}    // one token for each rejected connection that is kept

	ctx     context.Context // ends with Close
	cancel  func()
	workers sync.WaitGroup
}

func (p *tcpProvider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	if opt.BesideTCP {
		return nil, needsOwnPort(addr)
	}
	literal := addr
	if strings.HasPrefix(addr, ":") {
		literal = "[::]" + addr
	}
	at, err := netip.ParseAddrPort(literal)
	if err != nil {
		return nil, invalid("address %q is neither a literal ip:port nor :port (%v)", addr, err)
	}
	network := "tcp"
	if at.Addr().Is4() {
		network = "tcp4" // or 0.0.0.0 would take in IPv6
	}
	cfg := net.ListenConfig{KeepAlive: -1, Control: socketOptions(verbs.PathOptions{TOS: opt.Path.TOS})}
	cfg.SetMultipathTCP(false)
	ln, err := cfg.Listen(context.Background(), network, addr)
	if err != nil {
		return nil, fmt.Errorf("soft: listen on %s: %w", addr, socketError(err))
	}
	l := &tcpListener{
		backlog: newBacklog(opt.Backlog),
		dev:     p.dev,
		ln:      ln.(*net.TCPListener),
		timeout: cmp.Or(max(opt.Timeout, 0), defaultHandshakeTimeout),
		plain:   opt.Plain,
		parting: make(chan struct{}, maxParting),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.acceptLoop)
	return l, nil
}

func (l *tcpListener) Addr() net.Addr { return l.ln.Addr() }

func (l *tcpListener) acceptLoop() {
	for {
		conn, err := l.ln.AcceptTCP()
		switch {
		case err != nil: // closed, or out of descriptors for now
			select {
			case <-l.ctx.Done():
				return
			case <-time.After(acceptRetry):
			}
		case l.reserve():
			l.workers.Go(func() { l.handshake(conn) })
		default:
			l.turnAway(conn)
		}
	}
}

// limit bounds reads of conn by d and by the listener's life, until stop is called.
func (l *tcpListener) limit(conn net.Conn, d time.Duration) (stop func() bool) {
	_ = conn.SetReadDeadline(time.Now().Add(d))
	return context.AfterFunc(l.ctx, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) })
}

// handshake reads one request into the place reserved for it.
func (l *tcpListener) handshake(conn *net.TCPConn) {
	var start []byte
	if l.plain != nil {
		var left bool
		start, left = l.readStart(conn)
		if string(start) != wireMagic && l.ctx.Err() == nil {
			l.unreserve()
			l.plain.TakePlain(asPlain(conn, start, left))
			return
		}
	}
	stop := l.limit(conn, l.timeout)
	g, err := readGreeting(conn, start)
	closing := !stop()
	if !closing && err == nil && g.word == wordConnect {
		_ = conn.SetReadDeadline(time.Time{})
		offer := l.dev.localView(g.params, verbs.MaxConnectData)
		l.put(request{params: offer, ep: &tcpEndpoint{conn: conn, endpoint: endpoint{
			dev: l.dev, local: conn.LocalAddr(), remote: conn.RemoteAddr(), offer: offer, phase: phaseRequested,
		}}})
		return
	}
	l.unreserve()
	if closing || errors.Is(err, verbs.ErrVersion) {
		l.turnAway(conn) // the rejection states this side's version
		return
	}
	_ = conn.Close()
}

// turnAway rejects a connection whose request may not have been read.
func (l *tcpListener) turnAway(conn *net.TCPConn) {
	writeReject(conn, nil)
	select {
	case l.parting <- struct{}{}:
	default:
		_ = conn.Close()
		return
	}
	l.workers.Go(func() {
		defer l.limit(conn, partingTime)()
		_ = conn.CloseWrite()
		_, _ = io.CopyN(io.Discard, conn, maxGreeting+1)
		_ = conn.Close()
		<-l.parting
	})
}

func (l *tcpListener) Close() error {
	if err := l.close(); err != nil {
		return err
	}
	l.cancel()
	err := l.ln.Close()
	l.workers.Wait()
	return err
}
