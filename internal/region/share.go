package region

import (
	"errors"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/mem"
)

const (
	// pinPatience is how long a transfer waits for memory that no other transfer will return.
	pinPatience = 2 * time.Second
	pinRetry    = 20 * time.Millisecond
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

// A waiter stands for a transfer that waits. It is guarded by memory.mu.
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

// yieldsLocked reports whether w, which is nil for a newcomer, must let another go first.
func (s *Share) yieldsLocked(w *waiter) bool {
	for _, first := range s.line.All() {
		if !first.capped {
			return first != w && time.Since(s.since)%rightOfWayPeriod < rightOfWay
		}
	}
	return false
}

func (s *Share) leave(w *waiter) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if !w.listed {
		return
	}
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

// await waits in line while other transfers have the memory. If it is missing even without them,
// await leaves the line and tries for pinPatience more.
func (a *Arena) await(claims []Claim, limit int64, stop, gone <-chan struct{}) error {
	s, w := a.share, &waiter{listed: true}
	memory.mu.Lock()
	s.line.Push(w)
	if s.line.Len() == 1 {
		s.since = time.Now()
	}
	memory.mu.Unlock()
	defer s.leave(w)
	var short error
	var giveUp time.Time
	for {
		memory.mu.Lock()
		_, verdict := a.admitLocked(claims, limit)
		w.capped = verdict == accountFull
		goes := verdict == admitted && !s.yieldsLocked(w)
		alone := s.busy == 0 && Servers.busy == 0
		if memory.unpinned == nil {
			memory.unpinned = make(chan struct{})
		}
		unpinned := memory.unpinned
		memory.mu.Unlock()
		if goes {
			switch err := a.register(claims, limit); {
			case errors.Is(err, errShare):
			case !errors.Is(err, mem.ErrLimit):
				return err
			case alone && short == nil:
				short, giveUp = err, time.Now().Add(pinPatience)
				s.leave(w)
			}
		}
		if short != nil && time.Now().After(giveUp) {
			return short
		}
		select {
		case <-unpinned:
		case <-time.After(pinRetry): // links free memory too
		case <-stop:
			return stillWaiting(a.need(claims), limit, verdict)
		case <-gone:
			return ErrStopped
		}
	}
}

// admitLocked reports whether a claim is not registered, and whether the share may use them all.
func (a *Arena) admitLocked(claims []Claim, limit int64) (missing bool, verdict admission) {
	var more int64
	for i := range claims {
		c := &claims[i]
		r := c.Block.registrationIn(a)
		if r == nil || c.alone {
			missing, r = true, nil
		}
		if (r == nil || !r.inUse()) && !repeats(claims, i) {
			more += a.cost(c.memory())
		}
	}
	room := limit/4*3 - Clients.busy - Servers.busy - memory.kept
	own := claims[0].account.busy
	if a.share == Clients {
		most := limit / 2
		if own == 0 {
			most += limit / 8
		}
		room = min(room, most-Clients.busy)
	}
	switch {
	case more == 0 || a.share.busy == 0:
	case own > 0 && own+more > (own+room)/3*2:
		return missing, accountFull
	case more > room:
		return missing, shareFull
	}
	return missing, admitted
}
