package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcstream"
	"github.com/goxprt/xprt/transport"
)

// acceptPause follows a failure of Accept, as for want of descriptors.
const acceptPause = 50 * time.Millisecond

// NewServer starts a server that speaks ONC RPC with record marking on the connections of ln, as any RPC
// client on TCP expects. It serves in the background until it is shut down or closed. With [Config].TLS
// it runs TLS on each connection first.
//
// The server owns ln, and closes it after an error too.
func NewServer(ln net.Listener, mux *Mux, cfg *Config) (*Server, error) {
	if ln == nil {
		return nil, errors.New("rpc: new server: the listener is nil")
	}
	s, err := newServer(mux, cfg)
	if err != nil {
		_ = ln.Close()
		return nil, fmt.Errorf("rpc: new server: %w", err)
	}
	s.listener = s.acceptStreams(ln)
	return s, nil
}

// A streamListener makes sessions of a net.Listener's connections.
type streamListener struct {
	net.Listener
	server *Server
	blocks *region.Arena

	ctx    context.Context // ends at Close
	cancel context.CancelFunc
	tasks  sync.WaitGroup // the accepting and the trimming

	open     atomic.Int64 // connections
	sessions atomic.Int64 // of those, the ones that have spoken
	refused  atomic.Uint64
}

func (s *Server) acceptStreams(ln net.Listener) *streamListener {
	l := &streamListener{Listener: ln, server: s, blocks: region.Unattached()}
	l.blocks.KeepAtMost(s.cfg.spareMemory())
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks.Go(l.accept)
	l.tasks.Go(l.trim)
	return l
}

func (l *streamListener) accept() {
	for {
		conn, err := l.Accept()
		switch {
		case err == nil && l.open.Load() >= int64(l.server.cfg.links.MaxConns):
			l.refuse(conn, errors.New("too many connections are open; raise Config.MaxConns"))
		case err == nil:
			l.open.Inc()
			go l.serve(conn)
		case errors.Is(err, net.ErrClosed) || l.ctx.Err() != nil:
			return
		default:
			l.warn("xprt: accept failed", l.Addr(), err)
			select {
			case <-time.After(acceptPause):
			case <-l.ctx.Done():
			}
		}
	}
}

func (l *streamListener) trim() {
	for {
		select {
		case <-time.After(time.Second):
			l.blocks.Trim()
		case <-l.ctx.Done():
			_ = l.blocks.Close() // never fails
			return
		}
	}
}

func (l *streamListener) refuse(conn net.Conn, why error) {
	if !errors.Is(why, io.EOF) && l.ctx.Err() == nil { // else it left without a word, or the server did
		l.refused.Inc()
		l.warn("xprt: refused", conn.RemoteAddr(), why)
	}
	_ = conn.Close()
}

func (l *streamListener) warn(msg string, addr net.Addr, cause error) {
	if logger := l.server.cfg.links.Logger; logger != nil {
		logger.LogAttrs(l.ctx, slog.LevelWarn, msg, slog.Any("remote", addr), slog.String("cause", cause.Error()))
	}
}

// serve is a connection's life.
func (l *streamListener) serve(conn net.Conn) {
	defer l.open.Dec()
	s := l.server
	if s.cfg.TLS != nil {
		conn = rpcstream.Secure(conn, s.cfg.TLS, tls.Server)
	}
	p, session, err := l.welcome(conn)
	if err != nil {
		l.refuse(conn, err)
		return
	}
	l.sessions.Inc()
	defer l.sessions.Dec()

	var cause error
	session.run(func(err error) {
		cause = err
		p.endLocked(err)
	})
	if cause != nil && !errors.Is(cause, io.EOF) && l.ctx.Err() == nil {
		l.warn("xprt: connection failed", p.identity.Addr(), cause)
	}
}

// welcome does the handshakes. Only that of TLS has a time limit, since other clients than xprt's may
// connect long before their first call.
func (l *streamListener) welcome(conn net.Conn) (*peer, *streamSession, error) {
	s := l.server
	if secure, ok := conn.(*tls.Conn); ok {
		if err := handshake(l.ctx, conn, s.cfg, secure.Handshake); err != nil {
			return nil, nil, err
		}
	}
	defer context.AfterFunc(l.ctx, func() { _ = conn.Close() })()
	session, cfg := newStreamSession(conn, s.cfg)
	cfg.Blocks = l.blocks
	if links := s.cfg.links; links.KeepAlive >= 0 {
		cfg.Patience = links.PeerTimeout
		if session.carrier != nil {
			cfg.Patience = max(cfg.Patience, cfg.Patience+links.ResumeWindow) // the sum may overflow
		}
	}
	var err error
	if session.stream, err = rpcstream.Welcome(conn, cfg); err != nil {
		return nil, nil, err
	}

	s.arriving.Inc() // before the state is read: a client that is not told "closing" must be waited for
	defer s.arriving.Dec()
	state := s.state()
	if err := session.stream.Confirm(state); err != nil {
		return nil, nil, err
	}
	if state.Closing {
		return nil, nil, errClosing
	}
	return s.enterStream(session, conn), session, nil
}

func (s *Server) enterStream(session *streamSession, conn net.Conn) *peer {
	p, stream := newPeer(new(sync.Mutex), &s.shared, session, s.retire), session.stream
	p.identity.tls = tlsState(conn)
	stream.Bind(p.mu, &p.count.traffic)
	remote := conn.RemoteAddr()
	p.mu.Lock()
	defer p.mu.Unlock()
	s.enter(p)
	if d := p.openCallbacksLocked(stream.Peer); d != nil {
		out := d.newLane(0)
		d.attachLocked(out, stream.OpenCalls(out, len(d.slots)), false)
	}
	in := p.newInlet(0)
	p.attachLocked(in, stream.OpenService(in, &s.responder.Closing), remote, stream.Foreign, stream.Peer)
	return p
}

func (l *streamListener) URL() string {
	if own, ok := l.Listener.(*transport.Listener); ok {
		return own.URL()
	}
	return l.Addr().String()
}

func (l *streamListener) Stats() resume.ServerStats {
	sessions := int(l.sessions.Load())
	stats := resume.ServerStats{Sessions: sessions, Handshakes: max(0, int(l.open.Load())-sessions), Refused: l.refused.Load()}
	if own, ok := l.Listener.(*transport.Listener); ok {
		conns := own.Stats()
		stats.Fallback, stats.Absent = conns.Fallback, min(conns.Absent, sessions)
		stats.Handshakes += conns.Handshakes
		stats.Refused += conns.Refused
	}
	return stats
}

// Close ends the connections that are not sessions yet. The server ends the others.
func (l *streamListener) Close() error {
	l.cancel()
	err := l.Listener.Close()
	l.tasks.Wait()
	return err
}
