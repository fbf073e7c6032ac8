package calls

import (
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// A Group is the trunks with one peer, and what they share: the credits, the limit on streams and the account. It
// implements [wire.Association], and ends with its last trunk.
type Group struct {
	cfg     wire.Config
	keys    bulk.Config
	account *quota.Account
	dialer  bool
	peer    codec.Greeting // from the first trunk
	limit   int            // the largest payload: the lower of the two sides' limits

	open sync.WaitGroup // trunks that have not closed their connection
	busy sync.WaitGroup // trunks that may have a worker

	// mu is the lock of all its trunks too, so that a call which has not left can pass from one to another.
	mu       sync.Mutex
	phase    phase    // goAwaySent on a server that goes away, and finishing on its client
	cause    error    // why the group has ended
	trunks   []*Trunk // those that have not ended; at the end, the last one
	credits  [classes]credits
	streams  int // this side's streams that their users have not left
	turn     int // the index of the trunk that took the last stream
	handlers [classes]handlers
}

// handlers are one class of the peer's calls. A peer that keeps to its credits can still have too many here: it frees
// those of a trunk that has ended, of which this side may not know yet. So the excess waits, and is no fault.
type handlers struct {
	running int
	queue   fifo.List[*incoming] // the calls that wait for a running one to end
}

func newGroup(cfg wire.Config, keys bulk.Config) *Group {
	g := &Group{cfg: cfg, keys: keys}
	g.account = cfg.Quota.Open(g)
	g.keys.Account, g.keys.Counters = g.account, cfg.Counters
	return g
}

// Peer returns what the other side has stated.
func (g *Group) Peer() codec.Greeting { return g.peer }

// Limit returns the largest payload that both sides take.
func (g *Group) Limit() int { return g.limit }

// Len returns the number of trunks, which is at least 1.
func (g *Group) Len() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(g.trunks)
}

// InFlight implements [wire.Association].
func (g *Group) InFlight() (n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for class := range streamClass {
		n += g.credits[class].used
	}
	return n
}

// add makes t one of the group, whose peer has allowed it so many bytes. After an error t must not be used.
func (g *Group) add(t *Trunk, allowance uint32) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var err error
	switch {
	case g.phase == ended:
		err = ErrUnknownPeer
	case g.phase != open:
		err = wire.ErrGoingAway
	case len(g.trunks) == codec.MaxLinks:
		err = errTooManyLinks
	}
	if err != nil {
		t.closeAllowanceLocked()
		return err
	}
	t.limit, t.spare = g.limit, int(allowance)
	g.trunks = append(g.trunks, t)
	g.open.Add(1)
	g.busy.Add(1)
	return nil
}

// refusalLocked returns why this side can make no more calls, or nil.
func (g *Group) refusalLocked() error {
	switch g.phase {
	case ended:
		return &wire.Ended{Cause: g.cause}
	case finishing:
		return &wire.Ended{Cause: wire.ErrGoingAway}
	}
	return nil
}

// GoAway implements [wire.Association]. The client hangs up when it has all its replies, so this side waits only for
// that, unless the client is absent or has stopped.
func (g *Group) GoAway() (idle bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.phase == open {
		g.phase = goAwaySent
		for _, t := range g.trunks {
			t.sendGoAwayLocked()
		}
	}
	g.dropIfStalledLocked(g.account.Stalled())
	idle = true
	for _, t := range g.trunks {
		idle = t.idleLocked() && idle
	}
	return idle
}

// AwaitsLastCall reports whether the client has yet to answer GoAway in some trunk, and so may still make calls.
func (g *Group) AwaitsLastCall() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.ContainsFunc(g.trunks, func(t *Trunk) bool { return t.phase == goAwaySent })
}

// leaveLocked is called when the server says, in any trunk, that it goes away.
func (g *Group) leaveLocked() {
	if g.phase == open {
		g.stopCallsLocked(finishing, wire.ErrGoingAway)
	}
	g.endIfFinishedLocked()
}

// endIfFinishedLocked keeps all trunks until the last reply, since its handler may call back in any of them.
func (g *Group) endIfFinishedLocked() {
	if g.phase == finishing && !slices.ContainsFunc(g.trunks, func(t *Trunk) bool { return len(t.calls) > 0 }) {
		g.endLocked(nil)
	}
}

func (g *Group) stopCallsLocked(next phase, cause error) {
	if leaving := g.cfg.Leaving; leaving != nil && g.phase != finishing {
		leaving(cause)
	}
	g.phase, g.cause = next, cause
	refusal := g.refusalLocked()
	g.failUnsentLocked(func(*outgoing) error { return refusal })
}

// End implements [wire.Association].
func (g *Group) End(cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.endLocked(cause)
}

func (g *Group) endLocked(cause error) {
	if g.phase == ended {
		return
	}
	orderly := isGoodbye(cause)
	if cause == nil && g.phase == finishing {
		cause = wire.ErrGoingAway
	}
	g.stopCallsLocked(ended, cause)
	for _, t := range g.trunks {
		t.stopLocked(cause)
		go t.close(orderly, nil)
	}
	g.trunks = g.trunks[len(g.trunks)-1:]
	go g.close()
}

// loseLocked ends one trunk. A goodbye in any is for all, so the peer does not wait for one that has no link.
func (g *Group) loseLocked(t *Trunk, cause error) {
	if len(g.trunks) == 1 || isGoodbye(cause) {
		g.endLocked(cause)
		return
	}
	g.trunks = slices.DeleteFunc(g.trunks, func(other *Trunk) bool { return other == t })
	t.moveUnsentLocked()
	t.stopLocked(cause)
	go t.close(false, cause)
	g.rerouteLocked()
	g.endIfFinishedLocked()
}

func isGoodbye(cause error) bool { return cause == nil || errors.Is(cause, io.EOF) }

func (g *Group) close() {
	g.open.Wait()
	g.cfg.Closed(g.cause, g.busy.Wait)
	g.busy.Wait()
	g.account.Close()
}

// Shortage implements [quota.Holder].
func (g *Group) Shortage(stalled time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.trunks) == 0 { // the greeting is not over
		return
	}
	g.dropIfStalledLocked(stalled)
	for _, t := range g.trunks {
		t.recallLocked()
		t.wakeWorkerLocked()
	}
}

func (g *Group) dropIfStalledLocked(stalled time.Duration) {
	timeout := g.cfg.PeerTimeout
	wasAway := slices.ContainsFunc(g.trunks, func(t *Trunk) bool {
		return t.carrier.resumable != nil && t.carrier.resumable.UpFor() < timeout
	})
	if timeout > 0 && stalled >= timeout && (!wasAway || stalled-timeout >= g.cfg.ResumeWindow) {
		g.endLocked(wire.ErrStalled)
	}
}
