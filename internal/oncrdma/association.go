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

// closeWait is how long the end of an association waits for its link's drain.
const closeWait = time.Second

// An association is what a [Client] and a [Server] have in common.
type association struct {
	session *resume.Session
	opts    *Options
	cfg     wire.Config
	pinned  region.PinUsage
	ctx     context.Context // ends with the association; its cause is a [*wire.Ended]
	stop    context.CancelCauseFunc
	started chan struct{}

	// mu comes after the session's lock, so no method of the session that locks may be called under it. Completion handlers
	// take mu, so nothing waits under it.
	mu sync.Mutex
}

func (a *association) init(session *resume.Session, opts *Options, cfg wire.Config) {
	a.session, a.opts, a.cfg, a.started = session, opts, cfg, make(chan struct{})
	a.ctx, a.stop = context.WithCancelCause(context.Background())
}

// End implements [wire.Association].
func (a *association) End(cause error) { a.session.End(cause) }

// endLocked is called when the last link has ended.
func (a *association) endLocked(cause error) {
	a.stop(&wire.Ended{Cause: cause})
	a.tellLeavingLocked()
}

// tellLeavingLocked calls Leaving once the association has both started and ended, which may happen in either order.
func (a *association) tellLeavingLocked() {
	select {
	case <-a.started:
		if ended := a.ended(); ended != nil && a.cfg.Leaving != nil {
			a.cfg.Leaving(ended.Cause)
		}
	default:
	}
}

// ended returns how the association has ended, or nil.
func (a *association) ended() *wire.Ended {
	ended, _ := errors.AsType[*wire.Ended](context.Cause(a.ctx))
	return ended
}

// start allows the calls of Leaving and Closed. idle waits for the last call, and frees what is left.
func (a *association) start(idle func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	close(a.started)
	a.tellLeavingLocked()
	context.AfterFunc(a.ctx, func() {
		select {
		case <-a.session.Done():
		case <-time.After(closeWait):
		}
		a.cfg.Closed(a.ended().Cause, idle)
		idle()
	})
}

// A protocol is an association as package resume sees it. A peer that is not xprt has no state to exchange.
type protocol struct {
	attach func(*link.Link, resume.Peer) resume.Channel
	end    func(cause error)
}

func (protocol) AppendState(b []byte) []byte { return b }

func (p protocol) Attach(l *link.Link, peer resume.Peer) (resume.Channel, error) {
	return p.attach(l, peer), nil
}

func (p protocol) End(cause error) { p.end(cause) }
