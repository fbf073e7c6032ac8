package resume

import (
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

var errHandshakeTimeout = errors.New("the dialer did not finish its handshake in time")

// A handshake is an accepted link's place among the pending ones, from the request until its
// commit succeeds or its drain ends.
type handshake struct {
	srv *Server
	// Guarded by srv.mu.
	link  *link.Link
	timer *time.Timer
}

func (h *handshake) finish() {
	h.srv.mu.Lock()
	defer h.srv.mu.Unlock()
	delete(h.srv.handshakes, h)
	if h.timer != nil {
		h.timer.Stop()
		h.timer = nil
	}
}

// request judges a connection request. What may take time goes to a goroutine, so that one
// handshake holds up no other.
func (srv *Server) request(t target, ep verbs.Endpoint, params verbs.ConnParams) {
	peer, verdict, err := readPeer(params, srv.svc)
	if err != nil {
		srv.reject(ep, verdict, err)
		return
	}
	h := &handshake{srv: srv}
	if err := srv.enter(h); err != nil {
		srv.reject(ep, codec.Busy, err)
		return
	}
	g := &leg{target: t, peer: peer, pending: h}
	if t.fallback {
		g.fallback = "the dialer chose TCP"
	}
	srv.busy.Go(func() { srv.accept(g, ep) })
}

func (srv *Server) enter(h *handshake) error {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if len(srv.handshakes) >= srv.cfg.MaxHandshakes {
		return fmt.Errorf("%d handshakes are pending; try again, or raise Config.MaxHandshakes", len(srv.handshakes))
	}
	srv.handshakes[h] = struct{}{}
	return nil
}

func (srv *Server) fullLocked() error {
	if n := max(len(srv.sessions), int(srv.kept.Load())); n >= srv.cfg.MaxConns {
		return fmt.Errorf("%d connections are open; try later, or raise Config.MaxConns", n)
	}
	return nil
}

// Keep counts an accepted session into or out of those that wait for the user. They may end while
// they wait, and their number is limited all the same.
func (s *Session) Keep(waiting bool) {
	if waiting {
		s.server.kept.Inc()
	} else {
		s.server.kept.Dec()
	}
}

// roomForNew checks the limits that do not apply to a resuming dialer, whose return adds no
// session and frees what was held for it.
func (srv *Server) roomForNew() error {
	srv.mu.Lock()
	err, absent := srv.fullLocked(), srv.absentLocked()
	srv.mu.Unlock()
	var held int64
	for _, s := range absent {
		held += s.proto.Held()
	}
	if err == nil && held > srv.cfg.MaxAbsentBytes {
		err = fmt.Errorf("%d bytes are held for absent peers; try later, or raise Config.MaxAbsentBytes", held)
	}
	return err
}

func (srv *Server) absentLocked() []*Session { return slices.Collect(maps.Keys(srv.absent)) }

func (srv *Server) reject(ep verbs.Endpoint, verdict codec.Verdict, why error) {
	srv.mu.Lock()
	srv.refused++
	srv.mu.Unlock()
	remote := ep.RemoteAddr()
	// Closing rejects too, though without the reason.
	_ = ep.Reject(codec.Refusal{Version: codec.Version, Verdict: verdict, Reason: why.Error()}.Append(nil))
	_ = link.CloseHard(ep)
	srv.log(slog.LevelWarn, "xprt: refused", slog.Any("remote", remote), slog.String("cause", why.Error()))
}

func (srv *Server) accept(g *leg, ep verbs.Endpoint) {
	role, attr := link.Resumed, ep.Device().Attr()
	err := srv.cfg.fits(attr)
	if err == nil && !g.peer.Hello.Resume {
		role, err = link.Accepted, srv.roomForNew()
	}
	if err == nil {
		g.link, err = srv.set.Open(srv.ctx, ep, role, g)
	}
	if err != nil {
		g.pending.finish()
		srv.reject(ep, codec.Busy, err)
		return
	}
	srv.mu.Lock()
	g.pending.link = g.link
	g.pending.timer = time.AfterFunc(srv.cfg.HandshakeTimeout, func() { g.link.Fail(errHandshakeTimeout) })
	srv.mu.Unlock()

	p := g.params(srv.cfg, srv.svc, codec.Hello{Instance: srv.instance})
	p.InitiatorDepth = uint8(min(int(srv.svc.ReadDepth), int(g.peer.Params.InitiatorDepth), attr.MaxReadDepth))
	g.peer.Params.InitiatorDepth = p.InitiatorDepth
	if g.peer.Foreign {
		var c codec.Commit
		_, _ = rand.Read(c.ID[:]) // never fails
		if verdict, why := srv.commit(g, c); verdict != codec.Accepted {
			g.link.Fail(errors.New(string(why)))
		}
	} else {
		first := func(msg []byte) { srv.firstMessage(g, msg) }
		g.first.Store(&first)
	}
	_ = g.link.Accept(p) // a failure takes the link down, like any later one
	g.link.Attend()
}

// firstMessage runs in the handler. After a refusal the link stays up until the dialer has read
// it and hangs up, or the handshake's time is over.
func (srv *Server) firstMessage(g *leg, msg []byte) {
	c, err := codec.ParseCommit(msg)
	if err != nil {
		g.link.Fail(err)
	}
	if g.link.Err() != nil { // a dead link must not displace a live one
		return
	}
	if verdict, body := srv.commit(g, c); verdict != codec.Accepted {
		g.send(codec.Confirm{Verdict: verdict, Body: body}.Append(nil))
	}
}

// commit attaches g to the session that c names, and confirms that. Otherwise it returns the answer.
func (srv *Server) commit(g *leg, c codec.Commit) (codec.Verdict, []byte) {
	for {
		s, verdict, body := srv.find(c)
		if s == nil {
			return verdict, body
		}
		if s.ended { // in between; its tombstone answers
			s.mu.Unlock()
			continue
		}
		defer s.mu.Unlock()
		if s.proto == nil {
			s.proto = srv.start(s)
		} else if c.Generation <= s.generation {
			return codec.Stale, []byte("a later commit has been seen")
		}
		s.generation = c.Generation
		// Cut the old link off first, so that the state sent cannot go stale.
		s.displaceLocked(g)
		g.join(s)
		g.pending.finish()
		srv.mu.Lock()
		delete(srv.absent, s)
		srv.mu.Unlock()
		if !g.peer.Foreign {
			g.send(codec.Confirm{Verdict: codec.Accepted, Body: s.proto.AppendState(nil)}.Append(nil))
		}
		if s.attachLocked(g, c.State) == nil && g.down.Load() {
			go s.lose(g) // a slow drain has reported Down already
		}
		return codec.Accepted, nil
	}
}

// find returns the session for a commit, locked, making it if it is new; or else the answer.
func (srv *Server) find(c codec.Commit) (*Session, codec.Verdict, []byte) {
	srv.mu.Lock()
	s := srv.sessions[c.ID]
	if s != nil && !srv.closed {
		srv.mu.Unlock()
		s.mu.Lock()
		return s, codec.Accepted, nil
	}
	defer srv.mu.Unlock()
	if t, ok := srv.remembered.find(c.ID); ok {
		return nil, t.verdict, t.state
	}
	err := srv.fullLocked()
	switch {
	case srv.closed:
		err = net.ErrClosed
	case c.Resume:
		return nil, codec.Unknown, nil
	}
	if err != nil {
		srv.refused++
		return nil, codec.Busy, []byte(err.Error())
	}
	srv.set.Hold()
	s = newSession(srv.cfg, srv.set)
	s.id, s.server = c.ID, srv
	s.mu.Lock() // out of order, but nobody else can have it yet
	srv.sessions[s.id] = s
	return s, codec.Accepted, nil
}

// awaitLocked starts the resume window of a session that has lost its link.
func (srv *Server) awaitLocked(s *Session, cause error) {
	srv.mu.Lock()
	closed := srv.closed
	srv.absent[s] = struct{}{}
	srv.mu.Unlock()
	if closed {
		s.endLocked(errListenerClosed)
		return
	}
	generation := s.generation
	s.absence = time.AfterFunc(srv.cfg.ResumeWindow, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.generation == generation {
			s.endLocked(s.expired(cause))
		}
	})
}

// forget runs under the session's lock when it ends, and leaves what a late dialer must be told.
func (srv *Server) forget(s *Session) {
	t := tombstone{verdict: codec.Unknown}
	switch {
	case s.settled.Load():
		t.verdict, t.state = codec.Finished, s.proto.AppendState(nil)
	case errors.Is(s.err, ErrExpired):
		t.verdict = codec.Expired
	}
	srv.mu.Lock()
	defer srv.mu.Unlock()
	delete(srv.sessions, s.id)
	delete(srv.absent, s)
	if !srv.closed && s.generation > 0 {
		srv.remembered.add(s.id, t, srv.cfg.ResumeWindow)
	}
}
