// Package resume carries a protocol across links. It parses addresses, chooses the provider,
// redials, admits peers and keeps the table of ids, for Conns and RPC alike.
//
// Connecting a link changes nothing, so attempts may race. The dialer then commits on one link,
// with the session's id and a rising generation, and only a commit creates a session or displaces
// its link.
//
// Lock order: a poller's token, Session.mu, a protocol's locks, Server.mu.
package resume

import (
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A Protocol is what a session carries. None of its methods may block or run user code.
//
// AppendState, Attach, Detach and End run under the session's lock: they may call no method of the
// session but Progress, Strain, Settle and Keep. Between an Attach and its Detach the protocol is the only sender
// on the link. Receive, Polled and Tick are as in [link.Handler], but may still come for a link
// that has been detached; the protocol must ignore those.
type Protocol interface {
	// AppendState appends what the peer needs to resume: at most 64 bytes. No link is attached.
	AppendState(b []byte) []byte
	// Attach starts to use l. It does not send: Polled follows. An error ends the session. If the
	// listener has finished with the session, l is nil and End follows.
	Attach(l *link.Link, peer Peer) error
	// Detach stops using the attached link, which failed or was displaced.
	Detach()
	// End is the last call of these four. The error is nil after a clean end.
	End(err error)

	Receive(l *link.Link, msg []byte)
	Polled(l *link.Link)
	Tick(l *link.Link, probe bool)

	// Held returns the bytes kept for the peer, for the limit on absent peers.
	Held() int64
}

// Peer is what the other side said when a link was set up.
type Peer struct {
	Foreign bool             // it sent no hello, so there is no commit and no State
	Hello   codec.Hello      // the commit or its confirmation has used one of its credits
	Params  verbs.ConnParams // with the read depths that this side may use
	State   []byte           // from its AppendState; valid during the call
}

// Stats are a session's counters.
type Stats struct {
	Provider      string // of the current or last link
	Fallback      string // why that is TCP behind a plain address
	Connected     bool
	Shared        bool // the link's receives come from an SRQ
	Reconnects    uint64
	DialAttempts  uint64
	DrainTime     time.Duration
	DrainTimeouts uint64
}

var serials atomic.Uint64

// A Session is one end of a conversation that outlives links.
type Session struct {
	cfg    *Config
	set    *link.Set
	proto  Protocol
	serial uint64
	id     [16]byte
	dialer *dialer // exactly one of these two is set
	server *Server

	progressed atomic.Bool // on the current link
	strained   atomic.Bool
	settled    atomic.Bool
	refs       atomic.Int32 // the session until it ends, each of its links, and its dialing
	done       chan struct{}
	reporter   reporter

	mu            sync.Mutex
	leg           *leg
	generation    uint64
	attached      bool // at least once
	ended         bool
	err           error
	absence       *time.Timer // the listener's resume window
	local, remote net.Addr
	stats         Stats
}

// newSession takes over a hold on set.
func newSession(cfg *Config, set *link.Set) *Session {
	s := &Session{cfg: cfg, set: set, serial: serials.Inc(), done: make(chan struct{})}
	s.refs.Store(1)
	return s
}

func (s *Session) unref() {
	if s.refs.Dec() == 0 {
		go func() { // freeing waits for pollers, and the caller may be one
			s.set.Release()
			close(s.done)
		}()
	}
}

// Done is closed when the session has ended, its links are drained and its resources are freed.
func (s *Session) Done() <-chan struct{} { return s.done }

// Serial returns the session's number in this process, for logs. Unlike the id it is no secret.
func (s *Session) Serial() uint64 { return s.serial }

// Addrs returns the addresses of the current or last link.
func (s *Session) Addrs() (local, remote net.Addr) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.local, s.remote
}

// Stats returns a snapshot of the counters.
func (s *Session) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Connected = s.leg != nil && s.leg.link.Err() == nil
	return stats
}

// Progress notes that the current link has done useful work, which resets the back-off.
func (s *Session) Progress() {
	if !s.progressed.Load() {
		s.progressed.Store(true)
	}
}

// Strain notes that the current link has been given work. If links keep failing with that and no
// progress, as when only small packets get through, the dialer tries another path.
func (s *Session) Strain() {
	if !s.strained.Load() {
		s.strained.Store(true)
	}
}

// Settle notes that this side needs nothing more. A listener then ends the session when its link
// goes, and remembers its last state; a dialer redials only while the listener may be waiting.
func (s *Session) Settle() { s.settled.Store(true) }

// Reconnect drops the current link, if there is one.
func (s *Session) Reconnect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leg != nil {
		s.leg.link.Fail(errDropped)
	}
}

// End ends the session and drops its link, without waiting. A nil err means a clean end. The
// caller holds no lock of the protocol.
func (s *Session) End(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(err)
}

func (s *Session) endLocked(err error) {
	if s.ended {
		return
	}
	if s.settled.Load() {
		err = nil
	}
	s.ended, s.err = true, err
	s.detachLocked(errOver)
	if s.dialer != nil {
		s.dialer.stopLocked()
	} else {
		s.server.forget(s)
	}
	s.proto.End(err)
	if s.attached {
		s.announceLocked(Closed, err)
	}
	s.unref()
}

// detachLocked cuts the current link off from the protocol, and fails it.
func (s *Session) detachLocked(cause error) {
	if s.absence != nil {
		s.absence.Stop()
		s.absence = nil
	}
	if g := s.leg; g != nil {
		s.leg = nil
		s.proto.Detach()
		g.link.Fail(cause)
	}
}

// displaceLocked makes way for a newer link. To a listener that is often the first news of a loss.
func (s *Session) displaceLocked(next *leg) {
	if g := s.leg; g != nil {
		s.detachLocked(errDisplaced)
		if g.target.provider == next.target.provider {
			s.announceLocked(LinkLost, g.link.Err())
		}
	}
	s.detachLocked(errDisplaced)
}

// attachLocked makes g the session's link. No other is attached.
func (s *Session) attachLocked(g *leg, state []byte) error {
	peer := g.peer
	peer.State = state
	previous := s.stats.Provider
	if !s.attached {
		s.local, s.remote = g.link.Addrs() // the protocol may publish the session in Attach
	}
	s.progressed.Store(false)
	s.strained.Store(false)
	if err := s.proto.Attach(g.link, peer); err != nil {
		g.link.Fail(err)
		s.endLocked(err)
		return err
	}
	s.leg, g.since = g, time.Now()
	g.proto.Store(&s.proto)
	if !peer.Foreign {
		g.link.Watch()
	}
	s.local, s.remote = g.link.Addrs()
	s.stats.Provider, s.stats.Fallback, s.stats.Shared = g.target.provider.Name(), g.fallback, g.link.Shared()
	kind := Connected
	if s.attached {
		s.stats.Reconnects++
		if kind = Resumed; previous != s.stats.Provider {
			kind = Moved
		}
	}
	s.attached = true
	s.announceLocked(kind, nil)
	return nil
}

// lose handles the end of a link, on a goroutine that a dialer then borrows to redial.
func (s *Session) lose(g *leg) {
	s.mu.Lock()
	redial := s.leg == g && s.loseLocked(g)
	s.mu.Unlock()
	if redial {
		s.dialer.work()
	}
}

func (s *Session) loseLocked(g *leg) (redial bool) {
	cause := g.link.Err()
	s.detachLocked(cause)
	if s.server != nil && (g.peer.Foreign || s.settled.Load()) {
		s.endLocked(fmt.Errorf("%w: %w", ErrLost, cause))
		return false
	}
	s.announceLocked(LinkLost, cause)
	if s.server != nil {
		s.server.awaitLocked(s, cause)
		return false
	}
	s.dialer.lostLocked(g, cause)
	return s.dialer.claimLocked()
}

// expired returns the error for a resume window that passed. The cause is there to be read, not
// matched: it may be io.EOF or a time-out, and this is neither.
func (s *Session) expired(cause error) error {
	return fmt.Errorf("%w of %v (%s); dial again, or raise Config.ResumeWindow", ErrExpired, s.cfg.ResumeWindow, cause.Error())
}
