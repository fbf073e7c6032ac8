package region

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/mem"
)

// This file shares pinned memory among the transfers of RFC 8166. Package quota cannot do that: this limit is the
// kernel's and links draw on it too, areas share registrations, and a call needs all its chunks at once.

const (
	// pinTimeout is how long a transfer waits for memory that no other transfer will return.
	pinTimeout = 2 * time.Second
	// pinRetry is how often it tries meanwhile, since links free memory without announcing it.
	pinRetry = 20 * time.Millisecond

	// The first waiter holds the others back for priorityTime in each priorityPeriod. So a large transfer is not
	// starved, and one that waits for a slow call does not stop all the rest.
	priorityTime   = 100 * time.Millisecond
	priorityPeriod = time.Second
)

var (
	// ErrStopped means that the link that needed the memory has gone.
	ErrStopped = errors.New("stopped waiting for memory")
	// ErrGaveUp means that the caller of Pin would wait no longer.
	ErrGaveUp = errors.New("the call was waiting")
)

// A PinUsage is what one peer's transfers have pinned. A peer that does not answer keeps that, so each may have only
// two thirds of what the others have left, or one transfer.
type PinUsage struct {
	IsServer bool  // this process is the server
	busy     int64 // guarded by memory.mu
}

// A side is the transfers of all the process's clients, or of all its servers. It is guarded by memory.mu.
//
// Clients take at most half of the budget, and an eighth more for a peer's only transfer. What they pin comes back only
// when a server, maybe in this process, has had memory too. A side with nothing pinned may go past its limits, so that
// one large call still fits.
type side struct {
	busy    int64 // pinned bytes
	waiters fifo.Queue[*waiter]
	since   time.Time // when the first waiter became the first
}

// A waiter is a transfer in Pin. Only its own goroutine writes it, under memory.mu.
type waiter struct {
	listed        bool
	overPeerLimit bool // it waits for its own peer, so it has no priority over others
}

func (a *PinUsage) side() *side {
	if a.IsServer {
		return &memory.servers
	}
	return &memory.clients
}

// Pin registers all the areas or none, so that nobody holds some memory and waits for more. It waits while other
// transfers have the memory. Closing stop ends that with ErrGaveUp, and closing gone with ErrStopped. If the memory is
// missing even without other transfers, it leaves the queue and tries for pinTimeout more.
func (a *Arena) Pin(usage *PinUsage, areas []Area, stop, gone <-chan struct{}) error {
	s, w, limit := usage.side(), new(waiter), a.budget()
	defer s.leave(w)
	var giveUp time.Time
	for {
		memory.mu.Lock()
		need := a.planLocked(usage, areas)
		var fits bool
		fits, w.overPeerLimit = a.fitsLocked(usage, areas)
		goes := need <= limit && fits && !s.yieldsLocked(w)
		noneWillRelease := s.busy == 0 && memory.servers.busy == 0
		var released <-chan struct{}
		if goes {
			for i := range areas {
				a.reserveLocked(&areas[i])
			}
		} else {
			released = s.waitLocked(w, giveUp.IsZero())
		}
		memory.mu.Unlock()

		if need > limit {
			return overWholeLimit(need, limit)
		}
		if goes {
			switch err := a.registerAll(areas); {
			case errors.Is(err, errHuge): // the next attempt registers ranges
				continue
			case !errors.Is(err, mem.ErrLimit), limit == mem.Unlimited, !giveUp.IsZero() && time.Now().After(giveUp):
				return err
			case noneWillRelease && giveUp.IsZero():
				giveUp = time.Now().Add(pinTimeout)
				s.leave(w)
			}
		}
		select {
		case <-released:
		case <-time.After(pinRetry):
		case <-stop:
			return stillWaiting(need, limit, w.overPeerLimit)
		case <-gone:
			return ErrStopped
		}
	}
}

// fitsLocked reports whether a peer with that usage may pin all the areas now, and if not, whether its own limit is the cause.
func (a *Arena) fitsLocked(usage *PinUsage, areas []Area) (fits, overPeerLimit bool) {
	var more int64
	for i := range areas {
		area := &areas[i]
		if r := area.Block.registrationIn(a); area.alone || (r == nil || !r.inUse()) && !repeats(areas, i) {
			more += a.cost(area.memory())
		}
	}
	if more == 0 || usage.side().busy == 0 {
		return true, false
	}
	room, own := a.roomLocked(), usage.busy
	if !usage.IsServer {
		most := a.budget() / 2
		if own == 0 {
			most += a.budget() / 8
		}
		room = min(room, most-memory.clients.busy)
	}
	overPeerLimit = own > 0 && own+more > (own+room)/3*2
	return !overPeerLimit && more <= room, overPeerLimit
}

// planLocked decides whether the areas register their spans or their blocks, and returns what they then pin.
func (a *Arena) planLocked(usage *PinUsage, areas []Area) (need int64) {
	alone := slices.ContainsFunc(areas, Area.needsOwn) || a.oversizeLocked(areas)
	for i := range areas {
		area := &areas[i]
		if area.usage, area.alone = usage, alone; alone || !repeats(areas, i) {
			need += a.cost(area.memory())
		}
	}
	return need
}

// oversizeLocked reports whether the areas are on Buffers that are too large to pin whole, beside what keys hold.
func (a *Arena) oversizeLocked(areas []Area) bool {
	whole, onBuffer := memory.forKeys, false
	for i, area := range areas {
		onBuffer = onBuffer || area.Block.origin != pooled
		if r := area.Block.registrationIn(a); (r == nil || r.keys.count == 0) && !repeats(areas, i) {
			whole += a.cost(area.Block.mem)
		}
	}
	return onBuffer && whole > a.forBulk()
}

// repeats reports whether area i is on the block of an earlier one.
func repeats(areas []Area, i int) bool {
	return slices.ContainsFunc(areas[:i], func(area Area) bool { return area.Block == areas[i].Block })
}

func (a *Arena) registerAll(areas []Area) error {
	for i := range areas {
		if err := a.register(&areas[i]); err != nil {
			a.Unpin(areas)
			return err
		}
	}
	return nil
}

// Unpin releases the areas, and reports whether every registration that the peer could use is gone.
func (a *Arena) Unpin(areas []Area) (revoked bool) {
	revoked = true
	for i := range areas {
		revoked = a.Release(&areas[i]) && revoked
	}
	return revoked
}

func overWholeLimit(need, limit int64) error {
	return fmt.Errorf("%w: a transfer needs %d bytes, and the process may pin %d; raise `ulimit -l` to %d (KiB) or more",
		mem.ErrLimit, need, limit, 2*need/1024)
}

func stillWaiting(need, limit int64, overPeerLimit bool) error {
	holders := "other transfers"
	if overPeerLimit {
		holders = "unanswered calls to this server"
	}
	return fmt.Errorf("%w for %d bytes of pinned memory, which %s hold (%w); raise `ulimit -l` from %d (KiB)",
		ErrGaveUp, need, holders, mem.ErrLimit, limit/1024)
}

// yieldsLocked reports whether w must let another go first.
func (s *side) yieldsLocked(w *waiter) bool {
	for _, first := range s.waiters.All() {
		if !first.overPeerLimit {
			return first != w && time.Since(s.since)%priorityPeriod < priorityTime
		}
	}
	return false
}

// waitLocked returns a channel that is closed when memory is released. If enqueue is set, w joins the waiters.
func (s *side) waitLocked(w *waiter, enqueue bool) <-chan struct{} {
	if enqueue && !w.listed {
		if s.waiters.Len() == 0 {
			s.since = time.Now()
		}
		w.listed = true
		s.waiters.Push(w)
	}
	if memory.unpinned == nil {
		memory.unpinned = make(chan struct{})
	}
	return memory.unpinned
}

func (s *side) leave(w *waiter) {
	if !w.listed {
		return
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if s.waiters.Peek() == w {
		s.since = time.Now()
		announceLocked()
	}
	w.listed = false
	fifo.Remove(&s.waiters, w)
}

// announceLocked wakes all the waiters.
func announceLocked() {
	if memory.unpinned != nil {
		close(memory.unpinned)
		memory.unpinned = nil
	}
}
