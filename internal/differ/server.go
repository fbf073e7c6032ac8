//go:build unix

package differ

import (
	"bytes"
	"context"
	"net"
	"sync"

	"go.uber.org/atomic"
)

// usualReply is more than net/http buffers, so that a reply takes several writes.
const usualReply = 6400

// replyOf returns the reply by which a client knows the server, and that nothing is missing.
func replyOf(server role, request []byte, size int) []byte {
	unit := append([]byte(server), request...)
	return bytes.Repeat(unit, size/len(unit)+1)[:size]
}

// A serverEnd can hold one call in its life.
type serverEnd struct {
	childConfig
	conns  *connections
	server Server

	holding    atomic.Bool
	held       chan struct{}
	released   chan struct{}
	handled    chan Outcome
	unlistened chan struct{}
}

func newServerEnd(software Software, cfg childConfig, conns *connections) *serverEnd {
	s := &serverEnd{
		childConfig: cfg,
		conns:       conns,
		held:        make(chan struct{}),
		released:    make(chan struct{}),
		handled:     make(chan Outcome, 1),
		unlistened:  make(chan struct{}),
	}
	s.server = software.NewServer(s.handle)
	return s
}

func (s *serverEnd) handle(ctx context.Context, request []byte) ([]byte, error) {
	if s.holding.Swap(false) {
		close(s.held)
		select {
		case <-s.released:
			s.handled <- finished
		case <-ctx.Done():
			s.handled <- Cancelled
			return nil, ctx.Err()
		}
	}
	return replyOf(s.Role, request, s.ReplySize), nil
}

func (s *serverEnd) execute(c command) Outcome {
	switch c {
	case listen:
		ln, err := s.listen(s.conns)
		must(err)
		watched := watchedListener{ln, s.conns, sync.OnceFunc(func() { close(s.unlistened) })}
		go func() { must(s.server.Serve(&watched)) }()
	case holdNext:
		s.holding.Store(true)
	case awaitHeld:
		<-s.held
	case release:
		close(s.released)
	case awaitHandler:
		return <-s.handled
	case awaitUnlistened:
		<-s.unlistened
	default:
		return "no command for a server"
	}
	return done
}

func (s *serverEnd) stop() error { return s.server.Shutdown() }

type watchedListener struct {
	net.Listener
	conns    *connections
	onClosed func()
}

func (l *watchedListener) Accept() (net.Conn, error) { return l.conns.watch(l.Listener.Accept()) }

func (l *watchedListener) Close() error {
	defer l.onClosed()
	return l.Listener.Close()
}
