package resume

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A leg is a link as this package sees it. It handles the first message, and from then on passes
// everything to the session's protocol.
type leg struct {
	link     *link.Link
	target   target
	peer     Peer
	fallback string
	since    time.Time // of the attach

	first   atomic.Pointer[func(msg []byte)] // takes the commit or its confirmation
	proto   atomic.Pointer[Protocol]
	session atomic.Pointer[Session] // has a reference for the leg until its drain ends
	down    atomic.Bool
	answer  link.Signal // the dialer's wait for the confirmation
	pending *handshake  // the listener's
}

func (g *leg) Receive(l *link.Link, msg []byte) {
	if p := g.proto.Load(); p != nil {
		(*p).Receive(l, msg)
	} else if first := g.first.Swap(nil); first != nil {
		(*first)(msg)
	} else {
		l.Fail(fmt.Errorf("%w: the peer spoke out of turn", codec.ErrMalformed))
	}
}

func (g *leg) Polled(l *link.Link) {
	if p := g.proto.Load(); p != nil {
		(*p).Polled(l)
	}
}

func (g *leg) Tick(l *link.Link, probe bool) {
	if p := g.proto.Load(); p != nil {
		(*p).Tick(l, probe)
	}
}

func (g *leg) Down(*link.Link) {
	g.down.Store(true)
	g.answer.Notify()
	if s := g.session.Load(); s != nil {
		s.lose(g)
	}
}

func (g *leg) Drained(_ *link.Link, took time.Duration, err error) {
	if g.pending != nil {
		g.pending.finish()
	}
	s := g.session.Load()
	if s == nil {
		return
	}
	s.mu.Lock()
	s.stats.DrainTime += took
	if errors.Is(err, link.ErrDrainTimeout) {
		s.stats.DrainTimeouts++
	}
	if err != nil {
		s.announceLocked(DrainFailed, err)
	}
	s.mu.Unlock()
	s.unref()
}

// join ties the leg to s, which is referenced. The leg's drain has not ended.
func (g *leg) join(s *Session) {
	s.refs.Inc()
	g.session.Store(s)
}

// send sends a handshake message, which always fits a send context's own buffer. If it cannot, the
// link has failed.
func (g *leg) send(msg []byte) {
	ring := g.link.Begin()
	if ring == nil {
		return
	}
	ring.Send(copy(ring.Stage(0), msg), nil)
	g.link.End()
}

// params returns what this side states when it connects or accepts, completing hello.
func (g *leg) params(cfg *Config, svc Service, hello codec.Hello) verbs.ConnParams {
	p := verbs.ConnParams{Retries: uint8(max(cfg.Retries, 0)), RNRRetries: uint8(max(cfg.RNRRetries, 0))}
	shape := g.link.Shape()
	if svc.Preamble != nil {
		preamble := svc.Preamble(shape)
		p.Data = preamble[:]
	}
	if !g.peer.Foreign {
		hello.Version, hello.Service = codec.Version, svc.ID
		hello.RecvSize, hello.Credits = uint32(shape.RecvSize), uint16(g.link.Credits())
		p.Data = hello.Append(p.Data)
	}
	return p
}

// readPeer decodes the other side's private data. With an error it returns the verdict on it.
func readPeer(p verbs.ConnParams, svc Service) (Peer, codec.Verdict, error) {
	hello, err := codec.ParseHello(p.Data)
	if errors.Is(err, codec.ErrNoMagic) && len(p.Data) > preambleSize {
		hello, err = codec.ParseHello(p.Data[preambleSize:])
	}
	switch {
	case errors.Is(err, codec.ErrNoMagic) && svc.Preamble != nil:
		return Peer{Foreign: true, Params: p}, codec.Accepted, nil
	case err != nil:
		return Peer{}, codec.WrongService, err
	case hello.Version != codec.Version:
		return Peer{}, codec.WrongVersion, fmt.Errorf("version %d was offered, and only %d is spoken", hello.Version, codec.Version)
	case hello.Service != svc.ID:
		return Peer{}, codec.WrongService, errors.New("one side is a Conn and the other is RPC; use the same package on both")
	case hello.Credits < link.MinCredits || hello.Credits > MaxDepth || hello.RecvSize < MinBufferSize:
		return Peer{}, codec.WrongService, fmt.Errorf("a hello with %d credits of %d bytes is out of range", hello.Credits, hello.RecvSize)
	}
	return Peer{Hello: hello, Params: p}, codec.Accepted, nil
}
