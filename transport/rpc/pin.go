package rpc

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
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

var (
	errStopped = errors.New("stopped waiting for memory")
	errShare   = errors.New("other transfers have the side's share")
)

// A shortageError means that a transfer got no pinned memory.
type shortageError struct {
	error
	need, limit int64
}

func (e *shortageError) Unwrap() error { return e.error }

func overWholeLimit(need, limit int64) error {
	return fmt.Errorf("%w: a transfer needs %d bytes, and the process may pin %d; raise `ulimit -l` to %d (KiB) or more",
		mem.ErrLimit, need, limit, 2*need/1024)
}

// A floor is the least memory that has been pinned for other things than transfers while a server
// had a link. No transfer of that server can expect to get it.
type floor struct{ least int64 } // guarded by memory.mu; 0 until it is measured

// measure follows the setting up of l.
func (f *floor) measure(l *link.Link) {
	budget := l.Domain().Budget
	if budget == nil {
		return
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	held := budget.Used() - memory.pinned
	if held > 0 && (f.least == 0 || held < f.least) {
		f.least = held
	}
}

// rulesOut reports whether err is a shortage that will not pass.
func (f *floor) rulesOut(err error) bool {
	short, ok := errors.AsType[*shortageError](err)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return ok && short.need > short.limit-f.least
}

// A side is the clients or the servers of a process, as users of pinned memory.
//
// Transfers leave a quarter of the budget to links, which cannot wait for it. Clients take at most
// half, since what they offer comes back only when a server, maybe in this process, has had memory
// too. A side with nothing in progress may go past both, so that one large call still fits.
type side struct {
	// Guarded by memory.mu.
	busy  int64 // pinned for transfers in progress
	line  queue[*place]
	since time.Time // when the first in line became that
}

// A place stands for a transfer that waits.
type place struct{ listed bool }

var clientSide, serverSide = new(side), new(side)

// yieldsLocked reports whether w, which is nil for a newcomer, must let another go first.
func (s *side) yieldsLocked(w *place) bool {
	return s.line.len() > 0 && s.line.peek() != w && time.Since(s.since)%rightOfWayPeriod < rightOfWay
}

func (s *side) leave(w *place) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if !w.listed {
		return
	}
	if s.line.peek() == w {
		s.since = time.Now()
		announceLocked()
	}
	w.listed = false
	unqueue(&s.line, w)
}

func announceLocked() {
	if memory.unpinned != nil {
		close(memory.unpinned)
		memory.unpinned = nil
	}
}

// A claim is part of a block that a transfer needs registered.
type claim struct {
	block *block
	span  []byte
	// remote, if not zero, asks for a registration of span alone that the peer can use.
	remote verbs.Access

	slab   *mem.Slab // set by pin
	region *region   // whose slab that is, unless remote is set
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// memory returns what the claim registers.
func (c *claim) memory() []byte {
	if c.remote != 0 {
		return c.span
	}
	return c.block.mem
}

// cost returns the bytes that registering p pins.
func (a *arena) cost(p []byte) int64 {
	if a.dom.Budget == nil {
		return 0
	}
	return mem.Pages(int(address(p)%uintptr(os.Getpagesize())) + len(p))
}

func (a *arena) budget() int64 {
	limit := a.limit.Load()
	if limit == 0 {
		if limit = mem.Unlimited; a.dom.Budget != nil {
			limit = a.dom.Budget.Limit()
		}
		a.limit.Store(limit)
	}
	return limit
}

// pin registers all the claims or none, so that nobody holds some memory and waits for more. It
// waits for room in the budget, and returns errStopped if one of the channels is closed first.
func (a *arena) pin(claims []claim, stop, gone <-chan struct{}) error {
	limit := a.budget()
	memory.mu.Lock()
	missing, admitted := a.admitLocked(claims, limit)
	ready := admitted && !missing && (limit == mem.Unlimited || !a.side.yieldsLocked(nil))
	if ready {
		a.useLocked(claims)
	}
	memory.mu.Unlock()
	switch need := a.need(claims); {
	case ready:
		return nil
	case limit == mem.Unlimited:
		return a.register(claims, limit)
	case need > limit:
		return &shortageError{overWholeLimit(need, limit), need, limit}
	}
	return a.await(claims, limit, stop, gone)
}

// need returns what the claims pin when none of them is registered.
func (a *arena) need(claims []claim) (n int64) {
next:
	for i := range claims {
		for _, earlier := range claims[:i] {
			if earlier.block == claims[i].block && earlier.remote == 0 {
				continue next
			}
		}
		n += a.cost(claims[i].memory())
	}
	return n
}

// await waits in line while other transfers have the memory. If it is missing even without them,
// await leaves the line and tries for pinPatience more.
func (a *arena) await(claims []claim, limit int64, stop, gone <-chan struct{}) error {
	s, w := a.side, &place{listed: true}
	memory.mu.Lock()
	if s.line.push(w); s.line.len() == 1 {
		s.since = time.Now()
	}
	memory.mu.Unlock()
	defer s.leave(w)
	var short error
	var giveUp time.Time
	for {
		memory.mu.Lock()
		_, admitted := a.admitLocked(claims, limit)
		admitted = admitted && !s.yieldsLocked(w)
		alone := s.busy == 0 && serverSide.busy == 0
		if memory.unpinned == nil {
			memory.unpinned = make(chan struct{})
		}
		unpinned := memory.unpinned
		memory.mu.Unlock()
		if admitted {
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
			return &shortageError{short, a.need(claims), limit}
		}
		select {
		case <-unpinned:
		case <-time.After(pinRetry): // links free memory too
		case <-stop:
			return errStopped
		case <-gone:
			return errStopped
		}
	}
}

// admitLocked reports whether a claim is not registered, and whether the side may use them all.
func (a *arena) admitLocked(claims []claim, limit int64) (missing, admitted bool) {
	var more int64
	for i := range claims {
		c := &claims[i]
		r := c.block.regionLocked(a)
		if r == nil || c.remote != 0 {
			missing, r = true, nil
		}
		if r == nil || r.users == 0 {
			more += a.cost(c.memory())
		}
	}
	fits := clientSide.busy+serverSide.busy+more <= limit/4*3 && (a.side != clientSide || clientSide.busy+more <= limit/2)
	return missing, fits || more == 0 || a.side.busy == 0
}

// useLocked counts the claims that are registered in the arena's regions as in progress.
func (a *arena) useLocked(claims []claim) {
	for i := range claims {
		c := &claims[i]
		if r := c.block.regionLocked(a); r != nil && c.slab == nil && c.remote == 0 {
			if c.region, c.slab = r, r.Slab; r.users == 0 {
				a.side.busy += a.cost(c.block.mem)
			}
			r.users++
		}
	}
}

// register registers what is missing. Either all the claims are remote or none is.
func (a *arena) register(claims []claim, limit int64) error {
	if claims[0].remote != 0 {
		return a.registerSpans(claims, limit)
	}
	memory.slow.Lock()
	defer memory.slow.Unlock()
	memory.mu.Lock()
	_, admitted := a.admitLocked(claims, limit)
	if admitted {
		a.useLocked(claims) // so that they are not evicted
	}
	memory.mu.Unlock()
	if !admitted {
		return errShare
	}
	for i := range claims {
		c := &claims[i]
		if c.slab != nil {
			continue
		}
		cost := a.cost(c.memory())
		for cost > 0 && evict(limit/4*3-cost) {
		}
		slab, err := a.registerEvicting(c)
		if err != nil {
			a.unpin(claims, false)
			return err
		}
		memory.mu.Lock()
		(&region{Slab: slab, block: c.block, arena: a}).listLocked()
		a.useLocked(claims)
		memory.mu.Unlock()
	}
	return nil
}

// registerSpans gives each claim a registration of its own. That happens for every call on a device
// without windows, and nobody else sees the result, so memory.slow is taken only to make room.
func (a *arena) registerSpans(claims []claim, limit int64) error {
	need := a.need(claims)
	memory.mu.Lock()
	_, admitted := a.admitLocked(claims, limit)
	if admitted {
		a.chargeLocked(need) // ahead of the registration, so that others are admitted with it counted
	}
	crowded := need > 0 && memory.pinned > limit/4*3
	memory.mu.Unlock()
	if !admitted {
		return errShare
	}
	if crowded {
		memory.slow.Lock()
		for evict(limit / 4 * 3) {
		}
		memory.slow.Unlock()
	}
	for i := range claims {
		c := &claims[i]
		slab, err := a.dom.Register(c.span, a.access|c.remote)
		if errors.Is(err, mem.ErrLimit) {
			memory.slow.Lock()
			slab, err = a.registerEvicting(c)
			memory.slow.Unlock()
		}
		if err != nil {
			memory.mu.Lock()
			a.chargeLocked(-a.need(claims[i:]))
			memory.mu.Unlock()
			a.unpin(claims, false)
			return err
		}
		c.slab = slab
	}
	return nil
}

// chargeLocked counts n more bytes as pinned by remote claims.
func (a *arena) chargeLocked(n int64) {
	a.side.busy += n
	memory.pinned += n
}

// registerEvicting gives up idle regions until the claim fits the limit. It runs under memory.slow.
func (a *arena) registerEvicting(c *claim) (*mem.Slab, error) {
	for {
		slab, err := a.dom.Register(c.memory(), a.access|c.remote)
		if !errors.Is(err, mem.ErrLimit) || !evict(0) {
			return slab, err
		}
	}
}

// evict deregisters one idle region if more than most bytes are pinned, and reports whether it did.
// It runs under memory.slow.
func evict(most int64) bool {
	var victim *region
	memory.mu.Lock()
	for a := range memory.arenas {
		if memory.pinned <= most || a.dom.Budget == nil {
			continue
		}
		for r := range a.regions {
			if r.users == 0 && (victim == nil || r.block.free && (!victim.block.free || r.block.idle > victim.block.idle)) {
				victim = r
			}
		}
	}
	if victim != nil {
		victim.unlistLocked()
	}
	memory.mu.Unlock()
	if victim != nil {
		victim.block.deregister(victim.Slab)
	}
	return victim != nil
}

// unpin ends the transfer that pin began, and with announce set tells those who wait for memory.
// It reports whether every registration that the peer could use is gone.
func (a *arena) unpin(claims []claim, announce bool) (revoked bool) {
	revoked = true
	for i := range claims {
		if c := &claims[i]; c.slab != nil && c.region == nil && !c.block.deregister(c.slab) {
			revoked = false
		}
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	for i := range claims {
		c := &claims[i]
		cost := a.cost(c.memory())
		if c.region != nil {
			if c.region.users--; c.region.users == 0 {
				a.side.busy -= cost
			}
		} else if c.slab != nil {
			a.chargeLocked(-cost)
		}
		c.slab, c.region = nil, nil
	}
	if announce {
		announceLocked()
	}
	return revoked
}
