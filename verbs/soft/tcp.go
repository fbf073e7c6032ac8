package soft

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// This file is the connection manager over TCP. The handshake runs on a net.Conn, which then becomes
// the link's socket.

type tcpProvider struct{ dev *device }

// newTCP makes a provider that uses polled sockets if polled is set, and portable ones otherwise.
func newTCP(p Personality, polled bool) *tcpProvider {
	return &tcpProvider{dev: newDevice("tcp", p, polled)}
}

func (*tcpProvider) Name() string { return "tcp" }

func (p *tcpProvider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	to, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, invalid("address %q is not a literal ip:port (%v)", addr, err)
	}
	if err := ctx.Err(); err != nil {
		return nil, fmt.Errorf("soft: resolve %s: %w", addr, err)
	}
	local := net.TCPAddrFromAddrPort(netip.AddrPortFrom(opt.Source, 0))
	return &tcpEndpoint{
		endpoint: endpoint{dev: p.dev, local: local, remote: net.TCPAddrFromAddrPort(to)},
		link:     tcpLink{dialer: true},
		path:     opt,
	}, nil
}

// socketOptions returns the control function that applies path, if it needs one.
func socketOptions(path verbs.PathOptions) func(string, string, syscall.RawConn) error {
	if path.TOS == 0 && !path.Source.IsValid() {
		return nil
	}
	return func(network, _ string, c syscall.RawConn) error {
		var err error
		cerr := c.Control(func(fd uintptr) {
			if path.Source.IsValid() {
				deferPortChoice(fd)
			}
			if path.TOS != 0 {
				err = setTOS(fd, network == "tcp6", int(path.TOS))
			}
		})
		return errors.Join(cerr, err)
	}
}

type tcpEndpoint struct {
	endpoint
	path verbs.PathOptions
	conn *net.TCPConn // set while a request is unanswered
	link tcpLink
	live bool // the link has been given a socket
}

func (e *tcpEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	return e.createQP(pd, cfg, &e.link, &e.link.q)
}

func (e *tcpEndpoint) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err := e.startConnect(p, cancel); err != nil {
		return verbs.ConnParams{}, err
	}
	conn, answer, err := e.dial(ctx, p)

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.phase != phaseConnecting {
		if err == nil {
			abort(conn)
		}
		err = errDisconnected
	}
	e.phase, e.cancel = phaseAnswered, nil
	if err == nil {
		e.local = conn.LocalAddr()
		answer = e.dev.localView(answer, verbs.MaxAcceptData)
		e.qp.establish(negotiate(&answer, p, answer, true))
		err = e.startLocked(conn)
	}
	if err != nil {
		return verbs.ConnParams{}, fmt.Errorf("soft: connect to %s: %w", e.remote, err)
	}
	return answer, nil
}

func (e *tcpEndpoint) startLocked(conn *net.TCPConn) error {
	e.live = true
	return e.link.start(conn)
}

// dial returns an accepted connection and the peer's parameters.
func (e *tcpEndpoint) dial(ctx context.Context, p verbs.ConnParams) (*net.TCPConn, verbs.ConnParams, error) {
	d := net.Dialer{KeepAlive: -1, Control: socketOptions(e.path)}
	if e.path.Source.IsValid() {
		d.LocalAddr = e.LocalAddr()
	}
	// DialTCP is avoided because it always binds, which reserves the port for all destinations.
	c, err := d.DialContext(ctx, "tcp", e.remote.String())
	if err != nil {
		if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
			<-ctx.Done() // the socket's deadline can pass a moment before the context's
		}
		if ctx.Err() != nil {
			return nil, verbs.ConnParams{}, ctx.Err()
		}
		return nil, verbs.ConnParams{}, socketError(err)
	}

	conn := c.(*net.TCPConn)
	if e.path.PlainAfter > 0 {
		_ = conn.SetReadDeadline(time.Now().Add(e.path.PlainAfter))
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	_, _ = conn.Write(greeting{wordConnect, p}.encode()) // if this fails, the read below gives a better error
	g, err := readGreeting(conn, nil)
	switch interrupted := !stop(); {
	case errors.Is(err, verbs.ErrVersion):
	case errors.Is(err, verbs.ErrForeignPeer):
		err = plainPeerError{err}
	case interrupted && err == nil:
		err = ctx.Err()
	case interrupted:
		err = fmt.Errorf("no answer to the handshake, so it may not be an xprt peer, or may be out of "+
			"file descriptors (raise its `ulimit -n`): %w", ctx.Err())
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = plainPeerError{fmt.Errorf("%w: it said nothing for %v", verbs.ErrForeignPeer, e.path.PlainAfter)}
	case err != nil:
		// The error is not wrapped, because io.EOF would look like a clean end.
		err = plainPeerError{fmt.Errorf("it hung up during the handshake (%s), so it may not be an xprt peer: %w", err.Error(), syscall.ECONNRESET)}
	case g.word == wordAccept:
		_ = conn.SetReadDeadline(time.Time{})
		return conn, g.params, nil
	case g.word == wordReject:
		err = e.rejection(ctx, g.params.Data)
	default:
		err = plainPeerError{fmt.Errorf("%w: it echoed the request", verbs.ErrForeignPeer)}
	}
	abort(conn)
	return nil, verbs.ConnParams{}, err
}

// readGreeting reads the rest of a greeting that begins with start. It cannot read into a frame, since
// each side waits for the other after its greeting.
func readGreeting(conn net.Conn, start []byte) (greeting, error) {
	buf := append(make([]byte, 0, maxGreeting), start...)
	var readErr error
	for {
		g, err := parseGreeting(buf)
		switch {
		case !errors.Is(err, errIncomplete):
			return g, err
		case readErr != nil:
			return g, readErr
		}
		var n int
		n, readErr = conn.Read(buf[len(buf):cap(buf)])
		buf = buf[:len(buf)+n]
	}
}

// abort closes conn with a reset, which leaves no TIME_WAIT behind.
func abort(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// socketError strips the addresses that callers add anyway, and makes the cause portable.
func socketError(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	if errors.Is(err, syscall.EMFILE) {
		return fmt.Errorf("%w; raise `ulimit -n`", err)
	}
	return portableErrno(err)
}

// A greeting fits a new socket's buffer, so the writes below do not wait. If one fails the dialer
// has gone, and the link, if any, soon reads that.

func (e *tcpEndpoint) Accept(p verbs.ConnParams) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.startAcceptLocked(&p); err != nil {
		return err
	}
	conn := e.conn
	e.conn = nil
	_, _ = conn.Write(greeting{wordAccept, p}.encode())
	if err := e.startLocked(conn); err != nil {
		return fmt.Errorf("soft: accept %s: %w", e.remote, err)
	}
	return nil
}

func writeReject(conn net.Conn, data []byte) {
	_, _ = conn.Write(greeting{wordReject, verbs.ConnParams{Data: data}}.encode())
}

func (e *tcpEndpoint) rejectLocked(data []byte) {
	writeReject(e.conn, data)
	_ = e.conn.Close()
	e.conn = nil
}

func (e *tcpEndpoint) Reject(data []byte) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.startRejectLocked(data); err != nil {
		return err
	}
	e.rejectLocked(data)
	return nil
}

func (e *tcpEndpoint) Disconnect() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.endLocked() {
		e.rejectLocked(nil)
	}
	if e.live {
		e.link.disconnect()
	}
	return nil
}

func (e *tcpEndpoint) Close() error {
	if err := e.markClosed(); err != nil {
		return err
	}
	return e.Disconnect()
}

// ErrPlainPeer is matched by the error of a Connect on TCP that reached a server and got no greeting
// from it: it said something else, hung up, or was silent for [verbs.PathOptions].PlainAfter.
var ErrPlainPeer = errors.New("a plain TCP server")

type plainPeerError struct{ error }

func (e plainPeerError) Unwrap() error      { return e.error }
func (plainPeerError) Is(target error) bool { return target == ErrPlainPeer }
