package oncrdma

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// closeWait is how long the end of a session waits for its link's drain.
const closeWait = time.Second

// A session is what a [Client] and a [Server] have in common.
type session struct {
	links   *resume.Session
	opts    *Options
	cfg     wire.Config
	pinned  region.Account
	ctx     context.Context // ends with the session; its cause is a [*wire.Ended]
	stop    context.CancelCauseFunc
	started chan struct{}

	// mu comes after the lock of links, so no method of links that locks may be called under it. Completion handlers
	// take mu, so nothing waits under it.
	mu sync.Mutex
}

func (s *session) init(links *resume.Session, opts *Options, cfg wire.Config) {
	s.links, s.opts, s.cfg, s.started = links, opts, cfg, make(chan struct{})
	s.ctx, s.stop = context.WithCancelCause(context.Background())
}

// End implements [wire.Session].
func (s *session) End(cause error) { s.links.End(cause) }

// endLocked is called when the last link has ended.
func (s *session) endLocked(cause error) {
	s.stop(&wire.Ended{Cause: cause})
	s.tellLeavingLocked()
}

// tellLeavingLocked calls Leaving once the session has both started and ended, which may happen in either order.
func (s *session) tellLeavingLocked() {
	select {
	case <-s.started:
		if ended := s.ended(); ended != nil && s.cfg.Leaving != nil {
			s.cfg.Leaving(ended.Cause)
		}
	default:
	}
}

// ended returns how the session has ended, or nil.
func (s *session) ended() *wire.Ended {
	ended, _ := errors.AsType[*wire.Ended](context.Cause(s.ctx))
	return ended
}

// start allows the calls of Leaving and Closed. idle waits for the last call, and frees what is left.
func (s *session) start(idle func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.started)
	s.tellLeavingLocked()
	context.AfterFunc(s.ctx, func() {
		select {
		case <-s.links.Done():
		case <-time.After(closeWait):
		}
		s.cfg.Closed(s.ended().Cause, idle)
		idle()
	})
}

// A protocol is a session as package resume sees it. A peer that is not xprt has no state to exchange.
type protocol struct {
	attach func(*link.Link, resume.Peer) resume.Channel
	end    func(cause error)
}

func (protocol) AppendState(b []byte) []byte { return b }

func (p protocol) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	return p.attach(l, peer), nil
}

func (p protocol) End(cause error) { p.end(cause) }
