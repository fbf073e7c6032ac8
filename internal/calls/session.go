// Package calls is RPC between xprt peers: calls, callbacks and streams as frames on one byte stream, alike in
// both directions. It recovers from nothing, since a transport.Conn does that for it.
//
// The receiver always reads, so nothing is sent that has no room. A small call draws on the allowance and goes at
// once. Any other is announced, and the receiver fetches it when it has room: by RDMA Read if it is on offer through
// package bulk, and otherwise by granting it, so that it follows in pieces. A reply goes at once unless it is on offer.
//
// docs/rpc-wire.md has the rules, and package codec the format.
package calls

import (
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

// A phase says how far a session, or a group, is from its end.
type phase uint8

const (
	open     phase = iota
	warned         // a server has said that it goes away
	draining       // the client has answered, and makes no more calls
	ended
)

// A Session is one end of a connection, and a member of a [Group]. It is the Group that implements [wire.Session].
// While a Session is idle on a transport.Conn it has no goroutine.
type Session struct {
	group   *Group
	cfg     *wire.Config   // the group's
	account *quota.Account // the group's
	limit   int            // the group's
	carrier *carrier
	bulk    *bulk.Endpoint // nil unless it is on a Conn without TLS
	welcome func() error   // on a server, answers the greeting

	// mu is the group's. It comes after the lock of the Conn's resume.Session, and before the Conn's and the quota's.
	// Completion handlers take it, so nothing waits or writes under it. Frames are copied to and from a user's memory
	// only under it, so none is once that user has given up. Pulls run without it.
	mu       *sync.Mutex
	phase    phase
	unproven bool      // it has joined a server's group, and the client may yet give it up
	idleAt   time.Time // since when GoAway has found nothing to wait for

	calls      map[uint32]*outgoing // this side's calls, from when they are sent until their reply has come
	unsent     fifo.List[*outgoing] // the calls that have a credit, and have not been sent
	unanswered int                  // how many in calls have no stream
	lastID     uint32
	meter      meter

	served   map[uint32]*incoming // the peer's calls, until their reply has left
	serving  [classes]int
	received allowance // what the peer may send without a grant
	spare    int       // what this side may send without a grant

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
	used  int
	queue fifo.List[*outgoing] // the calls that wait for a credit
}

// Group returns the session's group.
func (s *Session) Group() *Group { return s.group }

// Bulk returns what reaches the peer's exports. It may be nil.
func (s *Session) Bulk() *bulk.Endpoint { return s.bulk }

// Start begins to carry calls. The session may have ended before it.
func (s *Session) Start() {
	if welcome := s.welcome; welcome != nil {
		s.welcome = nil
		if err := welcome(); err != nil {
			s.End(err)
		}
	}
	s.carrier.start(s)
}

// warnLocked tells the client that the server goes away.
func (s *Session) warnLocked() {
	s.phase = warned
	s.sendControlLocked(codec.CallFrame{Kind: codec.KindGoAway})
	for _, call := range s.served {
		call.endForShutdownLocked()
	}
	s.wakeWorkerLocked()
}

// idleLocked reports whether a server that goes away has nothing left to wait for in the session.
func (s *Session) idleLocked() bool {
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

// leaveLocked answers a server that goes away. The server still runs every call that is sent before the answer.
func (s *Session) leaveLocked() error {
	if !s.group.dialer || s.phase != open {
		return wire.Violation("it goes away out of turn")
	}
	s.phase = draining
	s.sendControlLocked(codec.CallFrame{Kind: codec.KindLastCall})
	s.group.leaveLocked()
	return nil
}

// End ends the session without waiting, and fails the calls that were sent in it. A nil cause is a goodbye, which ends
// the group.
func (s *Session) End(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endLocked(cause)
}

func (s *Session) endLocked(cause error) {
	if s.phase != ended {
		s.group.loseLocked(s, cause)
	}
}

// stopLocked fails the session's calls and stops its work. The session must have no unsent calls. close must follow.
func (s *Session) stopLocked(cause error) {
	s.phase = ended
	gone, refused := &wire.Ended{Cause: cause}, s.carrier.refused()
	for _, call := range s.calls {
		call.unsendIfOnLocked(refused)
		call.finishLocked(gone)
	}
	for _, call := range s.served {
		call.orphanLocked()
	}
	s.writer.control = nil
	s.bulk.Close()
	s.dismissWorkersLocked()
	s.wakeWorkerLocked() // for the calls that have just come
}

// close runs on its own goroutine after stopLocked. lost is why the session has ended, if its group goes on.
func (s *Session) close(orderly bool, lost error) {
	s.carrier.close(orderly)
	if lost != nil {
		s.cfg.Lost(s.carrier.bare, lost)
	}
	s.group.open.Done()
	s.workers.running.Wait()
	s.mu.Lock()
	s.closeAllowanceLocked()
	s.mu.Unlock()
	s.group.busy.Done()
}
