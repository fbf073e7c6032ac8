// Package calls is RPC between xprt peers: calls, callbacks and streams as frames on one byte stream, alike in
// both directions. It recovers from nothing, since a transport.Conn does that for it.
//
// The receiver always reads, so nothing is sent that has no room. A small payload draws on the allowance and goes at
// once. Any other is announced, and follows in pieces when the receiver grants it.
//
// docs/rpc-wire.md has the format.
package calls

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// absentLinger is how long a server that is shutting down waits for an absent client that it owes nothing: replies
// may have been on their way, and so may calls.
const absentLinger = time.Second

// A phase says how far a session is from its end.
type phase uint8

const (
	open     phase = iota
	warned         // a server has said that it goes away
	draining       // the client has answered, and makes no more calls
	ended
)

// A Session is one end of a connection. It implements [wire.Session]. While it is idle on a transport.Conn it has
// no goroutine.
type Session struct {
	cfg     wire.Config
	carrier *carrier
	account *quota.Account
	bulk    *bulk.Endpoint // nil unless it is on a Conn without TLS
	dialer  bool
	peer    codec.Greeting
	limit   int // of a payload: the lower of the two sides'

	// mu comes after the locks of a Conn's session, and before the Conn's and the quota's. Completion handlers
	// take it, so nothing waits or writes under it. A user's memory is touched only under it.
	mu     sync.Mutex
	phase  phase
	cause  error     // of the end
	idleAt time.Time // since when GoAway has found nothing to wait for

	calls   map[uint32]*outgoing // those that have been sent, until their reply has come
	unsent  fifo.List[*outgoing] // those that have a credit, and have not
	lastID  uint32
	credits [classes]credits
	streams int // of this side's, those that their users have not left

	served   map[uint32]*incoming // until their reply has left
	serving  [classes]int
	received allowance // what the peer may send without a grant
	spare    int       // what this side may

	reader  reader
	writer  writer
	frame   codec.CallFrame // the one that is being written; a local one would escape to the heap
	workers workers
}

// Credits are counted in classes: one for each level, and one for streams.
const (
	streamClass = quota.Levels
	classes     = quota.Levels + 1
)

// credits are one class of this side's calls.
type credits struct {
	used int
	line fifo.List[*outgoing] // the calls that wait for one
}

// Peer returns what the other side has stated.
func (s *Session) Peer() codec.Greeting { return s.peer }

// Limit returns the largest payload that both sides take.
func (s *Session) Limit() int { return s.limit }

// Bulk returns what reaches the peer's exports. It may be nil.
func (s *Session) Bulk() *bulk.Endpoint { return s.bulk }

// Start begins to carry calls. Only End may come before it.
func (s *Session) Start() { s.carrier.start(s) }

// InFlight implements [wire.Session].
func (s *Session) InFlight() (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for class := range streamClass {
		n += s.credits[class].used
	}
	return n
}

// GoAway implements [wire.Session]. The client hangs up when it has all its replies, so this side waits only for
// that, unless the client is absent or has stopped.
func (s *Session) GoAway() (idle bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.phase == open {
		s.phase = warned
		s.signalLocked(codec.CallFrame{Kind: codec.KindGoAway})
		for _, call := range s.served {
			call.dismissLocked()
		}
		s.rouseLocked()
	}
	s.dropIfStalledLocked(s.account.Stalled())
	keptAlive := s.carrier.resumable != nil // so a client that has stopped loses its link
	if len(s.served) > 0 || s.idleAt.IsZero() || keptAlive && s.carrier.connected() {
		s.idleAt = time.Now()
		return false
	}
	if keptAlive {
		return time.Since(s.idleAt) >= absentLinger
	}
	return s.cfg.PeerTimeout > 0 && time.Since(s.idleAt) >= s.cfg.PeerTimeout
}

// leaveLocked answers a server that goes away. Every call that is ahead of the answer runs.
func (s *Session) leaveLocked() error {
	if !s.dialer || s.phase != open {
		return wire.Violation("it goes away out of turn")
	}
	s.phase = draining
	s.tellLeaving(wire.ErrGoingAway)
	s.failUnsentLocked(func(*outgoing) error { return &wire.Ended{Cause: wire.ErrGoingAway} })
	s.signalLocked(codec.CallFrame{Kind: codec.KindLastCall})
	s.endIfDrainedLocked()
	return nil
}

func (s *Session) endIfDrainedLocked() {
	if s.dialer && s.phase == draining && len(s.calls) == 0 {
		s.endLocked(nil)
	}
}

func (s *Session) tellLeaving(cause error) {
	if leaving := s.cfg.Leaving; leaving != nil {
		s.cfg.Leaving = nil
		leaving(cause)
	}
}

// End implements [wire.Session].
func (s *Session) End(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(cause)
}

func (s *Session) endLocked(cause error) {
	if s.phase == ended {
		return
	}
	if s.dialer && s.phase == draining {
		s.cause = cmp.Or(cause, wire.ErrGoingAway)
	} else {
		s.cause = cause
	}
	s.phase = ended
	s.tellLeaving(s.cause)

	gone := &wire.Ended{Cause: s.cause}
	s.failUnsentLocked(func(*outgoing) error { return gone })
	for _, call := range s.calls {
		call.finishLocked(gone)
	}
	for _, call := range s.served {
		call.orphanLocked()
	}
	s.writer.control = nil
	s.bulk.Close()
	s.dismissWorkerLocked()
	s.rouseLocked() // for the calls that have just come
	go s.close(cause == nil || errors.Is(cause, io.EOF))
}

func (s *Session) close(orderly bool) {
	s.carrier.close(orderly)
	s.cfg.Closed(s.cause, s.workers.running.Wait)
	s.workers.running.Wait()
	s.account.Close()
}

// Shortage implements [quota.Holder].
func (s *Session) Shortage(stalled time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.calls == nil { // the greeting is not over
		return
	}
	s.dropIfStalledLocked(stalled)
	s.recallLocked()
	s.rouseLocked()
}

func (s *Session) dropIfStalledLocked(stalled time.Duration) {
	patience := s.cfg.PeerTimeout
	wasAway := s.carrier.resumable != nil && s.carrier.resumable.UpFor() < patience
	if patience > 0 && stalled >= patience && (!wasAway || stalled-patience >= s.cfg.ResumeWindow) {
		s.endLocked(wire.ErrStalled)
	}
}
