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

// A phase says how far a trunk, or a group, is from its end.
type phase uint8

const (
	open       phase = iota
	goAwaySent       // a server has said that it goes away
	finishing        // the client has answered, and makes no more calls
	ended
)

// A Trunk is one end of a connection that carries many calls at once. It is a member of a [Group], and while it is
// idle on a transport.Conn it has no goroutine.
type Trunk struct {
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

// Group returns the trunk's group.
func (t *Trunk) Group() *Group { return t.group }

// Bulk returns what reaches the peer's exports. It may be nil.
func (t *Trunk) Bulk() *bulk.Endpoint { return t.bulk }

// Start begins to carry calls. The trunk may have ended before it.
func (t *Trunk) Start() {
	if welcome := t.welcome; welcome != nil {
		t.welcome = nil
		if err := welcome(); err != nil {
			t.End(err)
		}
	}
	t.carrier.start(t)
}

// sendGoAwayLocked tells the client that the server goes away.
func (t *Trunk) sendGoAwayLocked() {
	t.phase = goAwaySent
	t.sendControlLocked(codec.CallFrame{Kind: codec.KindGoAway})
	for _, call := range t.served {
		call.endForShutdownLocked()
	}
	t.wakeWorkerLocked()
}

// idleLocked reports whether a server that goes away has nothing left to wait for in the trunk.
func (t *Trunk) idleLocked() bool {
	keptAlive := t.carrier.resumable != nil // so a client that has stopped loses its link
	if len(t.served) > 0 || t.idleAt.IsZero() || keptAlive && t.carrier.connected() {
		t.idleAt = time.Now()
		return false
	}
	if keptAlive {
		return time.Since(t.idleAt) >= absentLinger
	}
	return t.cfg.PeerTimeout > 0 && time.Since(t.idleAt) >= t.cfg.PeerTimeout
}

// leaveLocked answers a server that goes away. The server still runs every call that is sent before the answer.
func (t *Trunk) leaveLocked() error {
	if !t.group.dialer || t.phase != open {
		return wire.Violation("it goes away out of turn")
	}
	t.phase = finishing
	t.sendControlLocked(codec.CallFrame{Kind: codec.KindLastCall})
	t.group.leaveLocked()
	return nil
}

// End ends the trunk without waiting, and fails the calls that were sent in it. A nil cause is a goodbye, which ends
// the group.
func (t *Trunk) End(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.endLocked(cause)
}

func (t *Trunk) endLocked(cause error) {
	if t.phase != ended {
		t.group.loseLocked(t, cause)
	}
}

// stopLocked fails the trunk's calls and stops its work. The trunk must have no unsent calls. close must follow.
func (t *Trunk) stopLocked(cause error) {
	t.phase = ended
	gone, refused := &wire.Ended{Cause: cause}, t.carrier.refused()
	for _, call := range t.calls {
		call.unsendIfOnLocked(refused)
		call.finishLocked(gone)
	}
	for _, call := range t.served {
		call.orphanLocked()
	}
	t.writer.control = nil
	t.bulk.Close()
	t.dismissWorkersLocked()
	t.wakeWorkerLocked() // for the calls that have just come
}

// close runs on its own goroutine after stopLocked. lost is why the trunk has ended, if its group goes on.
func (t *Trunk) close(orderly bool, lost error) {
	t.carrier.close(orderly)
	if lost != nil {
		t.cfg.Lost(t.carrier.bare, lost)
	}
	t.group.open.Done()
	t.workers.running.Wait()
	t.mu.Lock()
	t.closeAllowanceLocked()
	t.mu.Unlock()
	t.group.busy.Done()
}
