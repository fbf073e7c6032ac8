// Package resume carries a protocol across links. It parses addresses, chooses the path, redials,
// admits peers and keeps the table of ids, for Conns and RPC alike.
//
// Connecting a link changes nothing, so attempts may race. The dialer then commits on one link,
// with the session's id and a rising generation, and only a commit creates a session or displaces
// its link.
//
// A machine decides, and a [Session] does what it says and tells it the results. docs/architecture.md
// has the states and the lock order.
package resume

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

var serials atomic.Uint64

// A Session is one end of a conversation that outlives links.
type Session struct {
	cfg       *Config
	svc       *Service
	resources *link.Resources
	proto     Protocol
	serial    uint64
	id        [16]byte
	dialer    *dialer // exactly one of these two is set
	server    *Server

	finished atomic.Bool
	held     atomic.Int64
	addrs    atomic.Pointer[addrPair] // of the current or last link; nil before the first
	done     chan struct{}
	reporter reporter

	mu         sync.Mutex
	machine    machine
	candidates []*candidate // the links that the machine knows
	timers     [timerKinds]*time.Timer
	reserved   *link.Link  // the latest link, whose resources are reserved for the next
	pathTotals []PathStats // the totals of the links that are gone

	// Drains wait for takeover to end; see beginTakeoverLocked. It is nil if none has begun.
	takeover    context.Context
	endTakeover context.CancelFunc

	awaitsAccept bool // guarded by the server's lock
}

type addrPair struct{ local, remote net.Addr }

// newSession takes over a hold on resources.
func newSession(cfg *Config, svc *Service, resources *link.Resources) *Session {
	return &Session{
		cfg: cfg, svc: svc, resources: resources, serial: serials.Inc(), done: make(chan struct{}),
		machine: machine{resumeWindow: cfg.ResumeWindow}, endTakeover: func() {},
	}
}

// Done is closed when the session has ended, its links are drained and its resources are freed.
func (s *Session) Done() <-chan struct{} { return s.done }

// Serial returns the session's number in this process, for logs. Unlike the id it is no secret.
func (s *Session) Serial() uint64 { return s.serial }

// Addrs returns the addresses of the current or last link. It takes no lock.
func (s *Session) Addrs() (local, remote net.Addr) {
	if a := s.addrs.Load(); a != nil {
		return a.local, a.remote
	}
	return nil, nil
}

// MarkFinished notes that this side needs nothing more. A listener then ends the session when its
// link goes, and remembers its last state; a dialer redials only while the listener may be waiting.
// It takes no lock.
func (s *Session) MarkFinished() { s.finished.Store(true) }

// Reconnect drops the current link, if there is one.
func (s *Session) Reconnect() { s.step(event{kind: evReconnect}) }

// ListenerMoved tells a dialer's session the port at which its closed listener resumes. The caller holds
// no lock of the protocol.
func (s *Session) ListenerMoved(port uint16) { s.step(event{kind: evListenerMoved, port: port}) }

// End ends the session and drops its link, without waiting. A nil err means a clean end. The
// caller holds no lock of the protocol.
func (s *Session) End(err error) { s.step(event{kind: evEnd, err: err}) }

func (s *Session) step(ev event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stepLocked(ev)
}

// A stepSpace is the memory of one step. It is pooled, since steps nest and an idle session should keep none.
type stepSpace struct {
	event   event
	actions []action
}

var stepSpaces = sync.Pool{New: func() any { return new(stepSpace) }}

func (s *Session) stepLocked(ev event) {
	space := stepSpaces.Get().(*stepSpace)
	space.event = ev
	space.event.now, space.event.finished = time.Now(), s.finished.Load()
	before := s.machine.state
	actions := s.machine.step(&space.event, space.actions)
	switch after := s.machine.state; {
	case after == before:
	case s.server != nil:
		s.server.absent.Add(int32(count(after == absent) - count(before == absent)))
	case before == connecting:
		close(s.dialer.decided)
	}
	for i := range actions {
		s.doLocked(&actions[i])
	}
	clear(actions)
	*space = stepSpace{actions: actions[:0]}
	stepSpaces.Put(space)
	if s.dialer != nil && s.machine.state != absent {
		s.dialer.endWait()
	}
}

// doLocked does not block: what takes time goes to a goroutine, which reports back with an event.
func (s *Session) doLocked(a *action) {
	c := s.candidateLocked(a.attempt)
	switch a.kind {
	case doLookUp:
		s.lookUpLocked(a)
	case doDial:
		s.dialLocked(a)
	case doProbe:
		c.sendProbe()
	case doCommit:
		c.peer.Early = a.early
		s.beginTakeoverLocked(c)
		s.commitLocked(c, codec.Commit{Generation: a.generation, Resume: a.resume, Early: a.early, State: s.stateLocked()})
	case doJoin:
		s.commitLocked(c, codec.Commit{Generation: a.generation, Resume: true, Standby: true})
	case doStandBy:
		c.peer.stoodBy, c.beats = true, beats{standing: true}
		if s.dialer != nil {
			s.dialer.dest.measure(c, link.Now()-c.spokeAt.Load(), time.Now())
		}
		c.settleLocked()
	case doWatch:
		c.link.WatchSilence(a.after)
	case doForcePing:
		c.link.ForcePing()
	case doPing:
		go s.afterCatchingUp(s.activeLocked(), c, s.beatLocked)
	case doFailPath:
		s.failPathLocked(c, a)
	case doConfirm:
		c.answerCommit(codec.Accepted, s.stateLocked())
	case doRefuseStale:
		c.answerCommit(codec.Stale, []byte("a later commit has been seen"))
	case doAttach:
		s.attachLocked(c, a.early)
	case doFinish:
		s.stepLocked(event{kind: evEnd, err: s.proto.(Resumer).Finish(c.peer)})
	case doTellPort:
		s.proto.(Resumer).Move(a.port)
	case doDetach:
		if c.opened != nil { // else Attach has failed
			c.opened.Close()
		}
	case doDrop:
		c.dropLocked(a.err)
	case doSetTimer:
		s.setTimerLocked(a)
	case doStopTimer:
		s.stopTimerLocked(a.timer)
	case doAnnounce:
		if c != nil { // the link may have failed before it was displaced
			a.err = c.link.Err()
		}
		s.announceLocked(a.change, a.err)
	case doEnd:
		s.endLocked(a.err)
	case doRelease:
		go func() { // freeing waits for pollers, and the caller may be one
			if s.dialer != nil {
				s.dialer.dest.release()
			}
			s.resources.Release()
			close(s.done)
		}()
	}
}

func (s *Session) candidateLocked(id attempt) *candidate {
	for _, c := range s.candidates {
		if c.id == id {
			return c
		}
	}
	return nil
}

// activeLocked returns nil if no link is active.
func (s *Session) activeLocked() *candidate {
	if l := s.machine.active(); l != nil {
		return s.candidateLocked(l.id)
	}
	return nil
}

func (s *Session) stateLocked() []byte { return s.proto.AppendState(make([]byte, 0, maxState)) }

func (s *Session) commitLocked(c *candidate, commit codec.Commit) {
	commit.ID, commit.Direct = s.id, c.peer.direct
	c.beats.standing = false
	c.spokeAt.Store(link.Now())
	c.send(commit.Append(make([]byte, 0, handshakeRoom)))
}

// attachLocked opens the link's channel, or confirms one that was opened early.
func (s *Session) attachLocked(c *candidate, early bool) {
	if !early && (s.dialer != nil || !c.peer.stoodBy) {
		c.peer.RoundTrip = link.Now() - c.spokeAt.Load()
	}
	local, remote := c.link.Addrs()
	s.addrs.Store(&addrPair{local, remote}) // first, since Attach may hand the session to its user
	var err error
	if s.dialer != nil {
		err = s.checkPeerKindLocked(c)
	}
	switch {
	case err != nil:
	case c.opened != nil:
		err = c.opened.Confirmed(c.peer.State)
	default:
		c.opened, err = s.proto.Attach(c.link, c.peer)
	}
	if err != nil {
		c.link.Fail(err)
		s.stepLocked(event{kind: evEnd, err: err})
		return
	}
	s.machine.stats.Shared = c.link.Shared()
	if early {
		return
	}
	s.reserved.Unreserve()
	s.reserved = c.link
	s.reserved.Reserve()
	c.channel.Store(&c.opened)
	c.link.RequestTick() // a tick that the channel asked for may have come before it was stored
	c.settleLocked()
	if s.dialer != nil && !c.peer.Foreign {
		s.dialer.dest.measure(c, c.peer.RoundTrip, time.Now())
	}
	s.stepLocked(event{kind: evAttached, attempt: c.id, timing: c.timing})
}

func (s *Session) failPathLocked(c *candidate, a *action) {
	s.dialer.dest.resetTiming(c.path, a.double, time.Now())
	if links := s.dialer.dest.linksOnFailedPath(c); a.shared && len(links) > 1 {
		go func() {
			for _, other := range links {
				other.session.Load().step(event{kind: evPathFailed, attempt: other.id})
			}
		}()
	}
}

func (s *Session) endLocked(err error) {
	s.reserved.Unreserve()
	s.reserved = nil
	s.endTakeover()
	if s.dialer != nil {
		s.dialer.cancel()
	} else {
		s.server.forget(s, err)
	}
	s.proto.End(err)
}

func (s *Session) setTimerLocked(a *action) {
	s.stopTimerLocked(a.timer)
	id := a.attempt
	fire := func() { s.step(event{kind: evTimer, attempt: id}) }
	switch {
	case a.shared:
		d, known := s.dialer, s.machine.dialing
		d.wait = d.dest.awaitOutage(d.wait, outageKey{known.listener.route(known.listener.decisive), known.evidence.refusals}, Jitter(a.after), fire)
		s.timers[a.timer] = d.wait.alarm
	case a.timer == timerPause:
		s.dialer.endWait()
		s.timers[a.timer] = time.AfterFunc(Jitter(a.after), fire)
	default:
		s.timers[a.timer] = time.AfterFunc(a.after, fire)
	}
}

func (s *Session) stopTimerLocked(kind timerKind) {
	if t := s.timers[kind]; t != nil {
		t.Stop()
		s.timers[kind] = nil
	}
}

// Jitter picks a pause from the upper half of d. It keeps the dialers of one outage from coming back in step.
func Jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/2) }

// takeoverTime is how long the drain of a link waits when a standby replaces it. Stopping and destroying a queue pair
// costs more than the takeover, and would delay it, most of all when many sessions move at once.
const takeoverTime = 25 * time.Millisecond

// beginTakeoverLocked comes with a commit on c. If the peers have access to each other's memory, the drain is what
// revokes it, so the drain does not wait.
func (s *Session) beginTakeoverLocked(c *candidate) {
	s.endTakeover()
	if c.peer.stoodBy && s.svc.ReadDepth == 0 {
		s.takeover, s.endTakeover = context.WithTimeout(context.Background(), takeoverTime)
	}
}
