package soft

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	defaultHandshakeTimeout = 10 * time.Second

	// Closing a socket with unread input resets it, which can destroy a rejection on its way. So up to
	// maxLingering rejected connections stay open until the dialer hangs up, or for lingerTimeout.
	maxLingering  = 64
	lingerTimeout = time.Second

	acceptRetry = 10 * time.Millisecond
)

type tcpListener struct {
	*backlog
	dev       *device
	ln        *net.TCPListener
	timeout   time.Duration
	plain     verbs.PlainTaker // may be nil
	lingering chan struct{}    // a semaphore that counts the lingering connections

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
		backlog:   newBacklog(opt.Backlog),
		dev:       p.dev,
		ln:        ln.(*net.TCPListener),
		timeout:   cmp.Or(max(opt.Timeout, 0), defaultHandshakeTimeout),
		plain:     opt.Plain,
		lingering: make(chan struct{}, maxLingering),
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
			l.rejectUnread(conn)
		}
	}
}

// limitReads makes reads of conn fail after d, or when the listener closes. Calling stop cancels the
// latter.
func (l *tcpListener) limitReads(conn net.Conn, d time.Duration) (stop func() bool) {
	_ = conn.SetReadDeadline(time.Now().Add(d))
	return context.AfterFunc(l.ctx, func() { _ = conn.SetReadDeadline(time.Unix(1, 0)) })
}

// handshake reads one request, for which the caller has reserved room in the backlog.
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
	stop := l.limitReads(conn, l.timeout)
	g, err := readGreeting(conn, start)
	closing := !stop()
	if !closing && err == nil && g.word == wordConnect {
		_ = conn.SetReadDeadline(time.Time{})
		requested := l.dev.localView(g.params, verbs.MaxConnectData)
		l.put(request{params: requested, ep: &tcpEndpoint{conn: conn, endpoint: endpoint{
			dev: l.dev, local: conn.LocalAddr(), remote: conn.RemoteAddr(), requested: requested, phase: phaseRequested,
		}}})
		return
	}
	l.unreserve()
	if closing || errors.Is(err, verbs.ErrVersion) {
		l.rejectUnread(conn) // the rejection states this side's version
		return
	}
	_ = conn.Close()
}

// rejectUnread rejects a connection whose request may not have been read.
func (l *tcpListener) rejectUnread(conn *net.TCPConn) {
	writeReject(conn, nil)
	select {
	case l.lingering <- struct{}{}:
	default:
		_ = conn.Close()
		return
	}
	l.workers.Go(func() {
		defer l.limitReads(conn, lingerTimeout)()
		_ = conn.CloseWrite()
		_, _ = io.CopyN(io.Discard, conn, maxGreeting+1)
		_ = conn.Close()
		<-l.lingering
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

// The rest of this file lets plain TCP clients share the listener's port.

const (
	// plainAfter is how long a client may be silent before it counts as a plain TCP client, of a
	// protocol in which the server speaks first.
	plainAfter = time.Second
	// plainRecheck is the last part of plainAfter, which gets a read of its own. If this process was
	// paused, the first deadline can pass although the greeting has arrived.
	plainRecheck = 50 * time.Millisecond
)

// readStart reads until it has wireMagic, or something else, or plainAfter has passed. It also reports
// whether the client hung up without sending a byte.
func (l *tcpListener) readStart(conn net.Conn) (start []byte, left bool) {
	start = make([]byte, 0, len(wireMagic))
	for _, wait := range []time.Duration{plainAfter - plainRecheck, plainRecheck} {
		stop := l.limitReads(conn, wait)
		for err := error(nil); err == nil && len(start) < len(wireMagic) && strings.HasPrefix(wireMagic, string(start)); {
			var n int
			n, err = conn.Read(start[len(start):len(wireMagic)])
			start = start[:len(start)+n]
			left = left || len(start) == 0 && err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
		}
		stop()
	}
	return start, left
}

// asPlain returns conn as a listener of package net would, with start still to be read.
func asPlain(conn *net.TCPConn, start []byte, left bool) net.Conn {
	_ = conn.SetReadDeadline(time.Time{})
	_ = conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true})
	return &plainConn{Conn: conn, tcp: conn, start: start, left: left}
}

// A plainConn first returns the bytes that readStart consumed. It hides the methods of a TCPConn, such
// as WriteTo, that would skip them.
type plainConn struct {
	net.Conn
	tcp  *net.TCPConn
	left bool

	mu    sync.Mutex
	start []byte
}

func (c *plainConn) Read(p []byte) (int, error) {
	c.mu.Lock()
	n := copy(p, c.start)
	c.start = c.start[n:]
	c.mu.Unlock()
	if n > 0 {
		return n, nil
	}
	return c.tcp.Read(p)
}

// Left reports whether the client had hung up without a byte, as a health check does. It may still be reading.
func (c *plainConn) Left() bool { return c.left }

func (c *plainConn) ReadFrom(r io.Reader) (int64, error) { return c.tcp.ReadFrom(r) }
func (c *plainConn) CloseWrite() error                   { return c.tcp.CloseWrite() }
