package resume

import (
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

var errHandshakeTimeout = errors.New("the dialer did not finish its handshake in time")

// A handshake is an accepted link that counts against MaxHandshakes, from its request until its commit succeeds or its
// drain ends.
type handshake struct {
	srv       *Server
	port      *port
	candidate *candidate
	phase     handshakePhase // guarded by the poller's lock
	timer     *time.Timer    // guarded by srv.mu
}

// A handshakePhase says what a listener expects from the dialer.
type handshakePhase uint8

const (
	expectProbeOrCommit handshakePhase = iota
	expectCommit
	expectHangUp       // the commit has been answered, and not with "accepted"
	expectBeatOrCommit // the link is the standby
	expectAnything     // like expectHangUp, but data was sent behind the commit
)

// leave takes the handshake off the server's pending ones.
func (h *handshake) leave() {
	h.srv.mu.Lock()
	defer h.srv.mu.Unlock()
	delete(h.srv.handshakes, h)
	if h.timer != nil {
		h.timer.Stop()
		h.timer = nil
	}
}

// request admits or rejects a connection request. Setting the link up goes to a goroutine, so that one handshake holds
// up no other.
func (srv *Server) request(at *port, p path, ep verbs.Endpoint, params verbs.ConnParams) {
	peer, verdict, err := readPeer(params, &srv.svc)
	if err != nil {
		srv.reject(ep, verdict, err)
		return
	}
	c := &candidate{path: p, peer: peer}
	c.pending = &handshake{srv: srv, port: at, candidate: c}
	if err := srv.enter(c.pending); err != nil {
		srv.reject(ep, codec.Busy, err)
		return
	}
	at.busy.Go(func() { srv.accept(c, ep) })
}

func (srv *Server) enter(h *handshake) error {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if len(srv.handshakes) >= srv.cfg.MaxHandshakes {
		return fmt.Errorf("%d handshakes are pending; try again, or raise Config.MaxHandshakes", len(srv.handshakes))
	}
	if !h.candidate.peer.Hello.Resume { // refusing now spares a queue pair; the commit is checked again
		if err := srv.roomLocked(); err != nil {
			return err
		}
	}
	srv.handshakes[h] = struct{}{}
	return nil
}

// roomLocked checks the limits on new sessions. They do not apply to a dialer that resumes, which adds no session and
// frees what was held for it.
func (srv *Server) roomLocked() error {
	if srv.closed {
		return net.ErrClosed
	}
	if n := srv.countLocked(); n >= srv.cfg.MaxConns {
		return fmt.Errorf("%d connections are open; try later, or raise Config.MaxConns", n)
	}
	if held := srv.held.Load(); held > srv.cfg.MaxAbsentBytes {
		return fmt.Errorf("%d bytes are held for absent peers and for Accept; try later, or raise Config.MaxAbsentBytes", held)
	}
	return nil
}

// countLocked returns the connections that MaxConns limits.
func (srv *Server) countLocked() int { return len(srv.sessions) + srv.unclaimed }

// AwaitAccept says whether a listener's session waits for the user. It counts against the limits for
// as long as it does, even if it ends. Only the server's lock is taken.
func (s *Session) AwaitAccept(waiting bool) {
	srv := s.server
	srv.mu.Lock()
	defer srv.mu.Unlock()
	s.awaitsAccept = waiting
	if !waiting && srv.sessions[s.id] != s {
		srv.unclaimed--
	}
}

// admitPlain counts a plain TCP connection that is to wait for the user, if the limits allow it.
func (srv *Server) admitPlain() bool {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if srv.roomLocked() != nil {
		srv.refused.Inc()
		return false
	}
	srv.unclaimed++
	return true
}

// ClaimPlain notes that a plain TCP connection no longer waits for the user.
func (srv *Server) ClaimPlain() {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	srv.unclaimed--
}

// SetHeld states how many bytes the protocol keeps for a peer that has no link, or for a user who has
// not accepted the session, for the listener's limit on those. It takes no lock.
func (s *Session) SetHeld(bytes int64) {
	if s.server != nil {
		s.server.held.Add(bytes - s.held.Swap(bytes))
	}
}

func (srv *Server) reject(ep verbs.Endpoint, verdict codec.Verdict, why error) {
	srv.refused.Inc()
	remote := ep.RemoteAddr()
	// Closing rejects too, though without the reason.
	_ = ep.Reject(codec.Refusal{Version: codec.Version, Verdict: verdict, Reason: why.Error()}.Append(nil))
	_ = link.CloseHard(ep)
	srv.log(slog.LevelWarn, "xprt: refused", slog.Any("remote", remote), slog.String("cause", why.Error()))
}

func (srv *Server) accept(c *candidate, ep verbs.Endpoint) {
	link.GrowStack()
	role := link.Accepted
	if c.peer.Hello.Resume {
		role = link.Resumed
	}
	err := srv.cfg.fits(ep.Device().Attr())
	switch {
	case err != nil:
	case role == link.Accepted && c.path.onTCP() && !hasFreeDescriptors(srv.resources.Reservations()+1):
		// A new peer must leave a descriptor for each absent one, and one with which to refuse the next.
		err = errors.New("it is out of file descriptors; try later, or raise its `ulimit -n`")
	case c.peer.Foreign:
		c.link, err = srv.openForeign(c.pending.port.ctx, ep, c)
	default:
		c.link, err = srv.resources.Open(c.pending.port.ctx, ep, role, c)
	}
	if err != nil {
		c.pending.leave()
		srv.reject(ep, codec.Busy, err)
		return
	}
	srv.mu.Lock()
	c.pending.timer = time.AfterFunc(srv.cfg.HandshakeTimeout, func() { c.link.Fail(errHandshakeTimeout) })
	srv.mu.Unlock()

	hello := codec.Hello{Instance: srv.instance, OnTCP: srv.at.offersTCP()}
	hello.To, hello.From = ipAddrs(c.link)
	params := c.params(srv.cfg, &srv.svc, hello)
	params.InitiatorDepth = min(params.InitiatorDepth, c.peer.Params.InitiatorDepth)
	params.ResponderDepth = min(params.ResponderDepth, c.peer.Params.ResponderDepth)
	c.peer.Params.InitiatorDepth = params.InitiatorDepth
	if c.peer.Foreign { // it will send no commit, so make one up
		var commit codec.Commit
		_, _ = rand.Read(commit.ID[:]) // never fails
		if verdict, why := srv.commit(c, commit); verdict != codec.Accepted {
			c.link.Fail(errors.New(string(why)))
		}
	} else {
		c.link.KeepArmed(true) // no goroutine waits for the commit, so a lease would delay it
	}
	c.spokeAt.Store(link.Now())
	_ = c.link.Accept(params) // a failure takes the link down, like any later one
	c.link.Arm()
}

// receive takes a message that a listener gets during the handshake. After a refusal the link stays
// up until the dialer has read it and hangs up, or the handshake's time is over.
func (h *handshake) receive(msg []byte) {
	c := h.candidate
	commit, err := codec.ParseCommit(msg)
	beat := codec.ParseBeat(msg)
	switch {
	case c.link.Err() != nil: // a dead link must not displace a live one
	case h.phase == expectAnything:
	case h.phase == expectHangUp:
		c.link.Fail(errOutOfTurn)
	case h.phase == expectProbeOrCommit && codec.IsProbe(msg):
		h.phase = expectCommit
		c.sendProbe()
	case h.phase == expectBeatOrCommit && beat.Kind != 0:
		s := c.session.Load()
		s.mu.Lock()
		defer s.mu.Unlock()
		s.takeBeatLocked(c, beat)
	case err != nil:
		c.link.Fail(err)
	case !h.allows(commit):
		c.link.Fail(errOutOfTurn)
	default:
		h.take(commit)
	}
}

// allows reports whether a commit asks only for what the dialer may ask for here.
func (h *handshake) allows(commit codec.Commit) bool {
	c := h.candidate
	switch {
	case (commit.Early || commit.Standby) && !commit.Resume:
		return false
	case h.phase == expectBeatOrCommit:
		return commit.ID == c.session.Load().id && commit.Resume && !commit.Standby
	}
	return true
}

func (h *handshake) take(commit codec.Commit) {
	c := h.candidate
	c.link.KeepArmed(false)
	verdict, body := h.srv.commit(c, commit)
	if verdict != codec.Accepted && h.phase == expectBeatOrCommit { // the session's end drops its standby
		return
	}
	if verdict != codec.Accepted {
		c.answerCommit(verdict, body)
	}
	switch {
	case verdict == codec.Accepted && commit.Standby:
		h.phase = expectBeatOrCommit
	case commit.Early:
		h.phase = expectAnything
	default:
		h.phase = expectHangUp
	}
}

// commit hands c to the session that commit names, which answers. If there is none, it returns the answer.
func (srv *Server) commit(c *candidate, commit codec.Commit) (codec.Verdict, []byte) {
	for {
		s, verdict, body := srv.find(commit)
		if s == nil {
			return verdict, body
		}
		if s.machine.state != ended { // else it ended in between, and its tombstone answers
			s.admitLocked(c, commit)
			s.mu.Unlock()
			return codec.Accepted, nil
		}
		s.mu.Unlock()
	}
}

func (s *Session) admitLocked(c *candidate, commit codec.Commit) {
	switch {
	case s.proto != nil:
	case c.peer.Foreign:
		s.proto = s.svc.Foreign.Start(s)
	default:
		s.proto = s.server.start(s)
	}
	if c.session.Load() == nil {
		c.id = s.machine.newAttempt()
		c.session.Store(s)
		s.candidates = append(s.candidates, c)
	}
	c.peer.State, c.peer.direct, c.peer.Early = commit.State, commit.Direct, commit.Early
	c.beats.standing = false
	ev := event{kind: evCommitted, attempt: c.id, path: c.path, peer: c.peer.traits(), generation: commit.Generation}
	if commit.Standby {
		ev.kind = evJoined
	}
	s.beginTakeoverLocked(c)
	s.stepLocked(ev)
}

// find returns the session for a commit, locked, making it if it is new; or else the answer.
func (srv *Server) find(c codec.Commit) (*Session, codec.Verdict, []byte) {
	srv.mu.Lock()
	s := srv.sessions[c.ID]
	if s != nil {
		srv.mu.Unlock()
		s.mu.Lock()
		return s, codec.Accepted, nil
	}
	defer srv.mu.Unlock()
	if t := srv.tombstones.Get(c.ID, time.Now()); t != nil {
		return nil, t.Verdict, t.Body
	}
	if c.Resume {
		return nil, codec.Unknown, nil
	}
	if err := srv.roomLocked(); err != nil {
		srv.refused.Inc()
		return nil, codec.Busy, []byte(err.Error())
	}
	srv.resources.Hold()
	s = newSession(srv.cfg, &srv.svc, srv.resources)
	s.id, s.server = c.ID, srv
	s.mu.Lock() // out of order, but nobody else can have it yet
	srv.sessions[s.id] = s
	return s, codec.Accepted, nil
}

// forget runs under the session's lock when it ends with err. It leaves a tombstone, which answers a late dialer.
func (srv *Server) forget(s *Session, err error) {
	t := &codec.Confirm{Verdict: codec.Unknown}
	switch {
	case s.finished.Load():
		t.Verdict, t.Body = codec.Finished, s.proto.AppendState(nil)
	case errors.Is(err, ErrExpired):
		t.Verdict = codec.Expired
	}
	srv.mu.Lock()
	defer srv.mu.Unlock()
	delete(srv.sessions, s.id)
	if s.awaitsAccept {
		srv.unclaimed++
	}
	if s.machine.generation > 0 {
		srv.tombstones.Put(s.id, t, time.Now())
	}
	if srv.closed && len(srv.sessions) == 0 {
		close(srv.emptied)
	}
}
