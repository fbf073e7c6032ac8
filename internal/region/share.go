package region

import (
	"time"

	"github.com/goxprt/xprt/internal/fifo"
)

const (
	// The first in line keeps the others back for rightOfWay in each rightOfWayPeriod: so a large
	// transfer is not starved, and one that waits for a slow call does not stop all the rest.
	rightOfWay       = 100 * time.Millisecond
	rightOfWayPeriod = time.Second
)

// A Share is the clients or the servers of a process, as users of pinned memory.
//
// Transfers leave a quarter of the budget to links, which cannot wait for it. Clients take at most
// half, and an eighth more for a peer's only transfer, since what they offer comes back only when a
// server, maybe in this process, has had memory too. A share with nothing in progress may go past both,
// so that one large call still fits.
type Share struct {
	// Guarded by memory.mu.
	busy  int64 // pinned for transfers in progress
	line  fifo.Queue[*waiter]
	since time.Time // when the first in line became that
}

// An Account is one peer's part of a share. A peer that does not answer keeps what was pinned for it,
// so each may have only two thirds of what the others have left, or one transfer. The zero Account is empty.
type Account struct{ busy int64 } // guarded by memory.mu

// A waiter stands for a transfer that waits. That writes it under memory.mu.
type waiter struct {
	listed bool
	capped bool // it waits for its own peer, so it has no right of way
}

// An admission says whether a transfer may have the memory that it claims.
type admission uint8

const (
	admitted admission = iota
	shareFull
	accountFull
)

// The two shares of a process.
var (
	Clients = new(Share)
	Servers = new(Share)
)

// yieldsLocked reports whether w must let another go first.
func (s *Share) yieldsLocked(w *waiter) bool {
	for _, first := range s.line.All() {
		if !first.capped {
			return first != w && time.Since(s.since)%rightOfWayPeriod < rightOfWay
		}
	}
	return false
}

// waitLocked returns a channel that is closed when memory is released. With inLine, w takes its place unless it has one.
func (s *Share) waitLocked(w *waiter, inLine bool) <-chan struct{} {
	if inLine && !w.listed {
		if s.line.Len() == 0 {
			s.since = time.Now()
		}
		w.listed = true
		s.line.Push(w)
	}
	if memory.unpinned == nil {
		memory.unpinned = make(chan struct{})
	}
	return memory.unpinned
}

func (s *Share) leave(w *waiter) {
	if !w.listed {
		return
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if s.line.Peek() == w {
		s.since = time.Now()
		announceLocked()
	}
	w.listed = false
	fifo.Remove(&s.line, w)
}

func announceLocked() {
	if memory.unpinned != nil {
		close(memory.unpinned)
		memory.unpinned = nil
	}
}

// admitLocked says whether the share may use all the claims.
func (a *Arena) admitLocked(claims []Claim) admission {
	var more int64
	for i := range claims {
		c := &claims[i]
		if r := c.Block.registrationIn(a); c.alone || (r == nil || !r.inUse()) && !repeats(claims, i) {
			more += a.cost(c.memory())
		}
	}
	room := a.forBulk() - Clients.busy - Servers.busy - memory.kept
	own := claims[0].account.busy
	if a.share == Clients {
		most := a.budget() / 2
		if own == 0 {
			most += a.budget() / 8
		}
		room = min(room, most-Clients.busy)
	}
	switch {
	case more == 0 || a.share.busy == 0:
	case own > 0 && own+more > (own+room)/3*2:
		return accountFull
	case more > room:
		return shareFull
	}
	return admitted
}
