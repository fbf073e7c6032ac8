package region

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

var (
	// ErrStopped means that the link that needed the memory has gone.
	ErrStopped = errors.New("stopped waiting for memory")
	// ErrGaveUp means that the caller of Pin would wait no longer.
	ErrGaveUp = errors.New("the call was waiting")

	errShare = errors.New("other transfers have the share")
	errHuge  = errors.New("the device does not register the Buffer whole")
)

// A Claim is part of a block that a transfer needs registered.
type Claim struct {
	Block *Block
	Span  []byte
	// Remote, if not zero, asks for a registration of Span alone that the peer can use.
	Remote verbs.Access
	// Apart asks for a registration of Span alone, to bind a window to.
	Apart bool

	// Set by Pin.
	account      *Account
	unbilled     bool
	alone        bool // Span is registered for this claim only
	slab         *mem.Slab
	registration *registration // whose slab that is, unless the claim is alone
}

// Slab returns the registration that covers a pinned claim.
func (c *Claim) Slab() *mem.Slab { return c.slab }

// RemoteAddr returns the address by which a peer names the start of a pinned claim's Span.
func (c *Claim) RemoteAddr() uint64 {
	return c.slab.Addr() + uint64(Address(c.Span)-Address(c.slab.Bytes()))
}

// needsOwn reports whether the claim cannot use a registration of its whole block.
func (c Claim) needsOwn() bool { return c.Remote != 0 || c.Apart || c.Block.huge.Load() }

// memory returns what the claim registers.
func (c *Claim) memory() []byte {
	if c.alone {
		return c.Span
	}
	return c.Block.mem
}

// cost returns the bytes that registering p pins.
func (a *Arena) cost(p []byte) int64 {
	if a.dom.Budget == nil {
		return 0
	}
	return mem.Pages(int(Address(p)%uintptr(os.Getpagesize())) + len(p))
}

func (a *Arena) budget() int64 {
	limit := a.limit.Load()
	if limit == 0 {
		limit = mem.Unlimited
		if a.dom.Budget != nil {
			limit = a.dom.Budget.Limit()
		}
		a.limit.Store(limit)
	}
	return limit
}

// Pin registers all the claims or none, so that nobody holds some memory and waits for more. It
// waits for room in the budget, unless stop is closed first, for ErrGaveUp, or gone, for ErrStopped.
func (a *Arena) Pin(account *Account, claims []Claim, stop, gone <-chan struct{}) error {
	err := a.pin(account, claims, stop, gone)
	for errors.Is(err, errHuge) { // the next attempt registers ranges
		err = a.pin(account, claims, stop, gone)
	}
	return err
}

func (a *Arena) pin(account *Account, claims []Claim, stop, gone <-chan struct{}) error {
	limit := a.budget()
	if limit == mem.Unlimited && a.pinUnbilled(claims) {
		return nil
	}
	memory.mu.Lock()
	alone := slices.ContainsFunc(claims, Claim.needsOwn) || a.oversizeLocked(claims, limit)
	for i := range claims {
		claims[i].account, claims[i].alone = account, alone
	}
	missing, verdict := a.admitLocked(claims, limit)
	ready := verdict == admitted && !missing && (limit == mem.Unlimited || !a.share.yieldsLocked(nil))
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
		return overWholeLimit(need, limit)
	}
	return a.await(claims, limit, stop, gone)
}

// oversizeLocked reports whether the claims are on Buffers that are too large to pin whole, beside what keys hold.
// Each then registers its own part.
func (a *Arena) oversizeLocked(claims []Claim, limit int64) bool {
	whole, onBuffer := memory.kept, false
	for i, c := range claims {
		onBuffer = onBuffer || c.Block.origin != pooled
		if r := c.Block.registrationIn(a); (r == nil || r.keys == 0) && !repeats(claims, i) {
			whole += a.cost(c.Block.mem)
		}
	}
	return onBuffer && whole > limit/4*3
}

// pinUnbilled is Pin without a lock, where there is no budget to share. It reports whether all the
// claims' blocks were registered.
func (a *Arena) pinUnbilled(claims []Claim) bool {
	for i := range claims {
		c := &claims[i]
		r := c.Block.registrationIn(a)
		if r == nil || c.needsOwn() || r.unbilled.Inc() < 0 {
			unpinUnbilled(claims[:i])
			return false
		}
		c.registration, c.slab, c.unbilled = r, r.Slab, true
	}
	return true
}

func unpinUnbilled(claims []Claim) {
	for i := range claims {
		c := &claims[i]
		c.registration.unbilled.Dec()
		c.registration, c.slab, c.unbilled = nil, nil, false
	}
}

// need returns what the claims pin when none of them is registered.
func (a *Arena) need(claims []Claim) (n int64) {
	for i := range claims {
		if !repeats(claims, i) {
			n += a.cost(claims[i].memory())
		}
	}
	return n
}

// repeats reports whether claim i shares the registration of an earlier one.
func repeats(claims []Claim, i int) bool {
	return !claims[i].alone && slices.ContainsFunc(claims[:i], func(c Claim) bool { return c.Block == claims[i].Block })
}

// useLocked counts the claims whose block is registered in the arena as in progress.
func (a *Arena) useLocked(claims []Claim) {
	for i := range claims {
		c := &claims[i]
		if r := c.Block.registrationIn(a); r != nil && c.slab == nil && !c.alone {
			c.registration, c.slab = r, r.Slab
			if r.users == 0 {
				r.payer, r.billed = c.account, 0
				if r.keys == 0 { // else it is counted as kept
					r.billed = a.cost(c.Block.mem)
				}
				a.billLocked(r.payer, r.billed)
			}
			r.users++
		}
	}
}

// register registers what is missing. Either all the claims are alone or none is.
func (a *Arena) register(claims []Claim, limit int64) error {
	if claims[0].alone {
		return a.registerSpans(claims, limit)
	}
	memory.slow.Lock()
	defer memory.slow.Unlock()
	memory.mu.Lock()
	_, verdict := a.admitLocked(claims, limit)
	if verdict == admitted {
		a.useLocked(claims) // so that they are not evicted
	}
	memory.mu.Unlock()
	if verdict != admitted {
		return errShare
	}
	for i := range claims {
		c := &claims[i]
		if c.slab != nil {
			continue
		}
		slab, err := a.registerInRoom(c, limit)
		if err != nil {
			a.unpin(claims, false)
			return err
		}
		memory.mu.Lock()
		(&registration{Slab: slab, block: c.Block, arena: a}).listLocked()
		a.useLocked(claims)
		memory.mu.Unlock()
	}
	return nil
}

// registerSpans gives each claim a registration of its own. That happens for every call on a device
// without windows, and nobody else sees the result, so memory.slow is taken only to make room.
func (a *Arena) registerSpans(claims []Claim, limit int64) error {
	need := a.need(claims)
	memory.mu.Lock()
	_, verdict := a.admitLocked(claims, limit)
	if verdict == admitted {
		a.chargeLocked(claims[0].account, need) // ahead of the registration, so that others are admitted with it counted
	}
	crowded := need > 0 && memory.pinned > limit/4*3
	memory.mu.Unlock()
	if verdict != admitted {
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
		slab, err := a.registerOnce(c)
		if errors.Is(err, mem.ErrLimit) {
			memory.slow.Lock()
			slab, err = a.registerEvicting(c)
			memory.slow.Unlock()
		}
		if err != nil {
			memory.mu.Lock()
			a.chargeLocked(c.account, -a.need(claims[i:]))
			memory.mu.Unlock()
			a.unpin(claims, false)
			return err
		}
		c.slab = slab
	}
	return nil
}

// chargeLocked counts n more bytes as pinned by claims that are alone.
func (a *Arena) chargeLocked(account *Account, n int64) {
	a.billLocked(account, n)
	memory.pinned += n
}

// billLocked counts n more bytes as in use by transfers.
func (a *Arena) billLocked(account *Account, n int64) {
	a.share.busy += n
	account.busy += n
}

// registerInRoom first gives up idle registrations until the claim leaves links their quarter of the limit. It runs
// under memory.slow.
func (a *Arena) registerInRoom(c *Claim, limit int64) (*mem.Slab, error) {
	cost := a.cost(c.memory())
	for cost > 0 && evict(limit/4*3-cost) {
	}
	if !c.alone && c.Block.origin != adopted {
		a.dom.Prepare(c.Block.mem)
	}
	return a.registerEvicting(c)
}

// registerEvicting gives up idle registrations until the claim fits the limit. It runs under memory.slow.
func (a *Arena) registerEvicting(c *Claim) (*mem.Slab, error) {
	for {
		if slab, err := a.registerOnce(c); !errors.Is(err, mem.ErrLimit) || !evict(0) {
			return slab, err
		}
	}
}

// registerOnce also learns whether a Buffer is too large for the device. Some limit the size of a region, and not all
// of those say so. If a range of it is refused too, its size was not the cause.
func (a *Arena) registerOnce(c *Claim) (*mem.Slab, error) {
	slab, err := a.dom.Register(c.memory(), a.access(c))
	if err == nil || errors.Is(err, mem.ErrLimit) || c.Block.origin == pooled {
		return slab, err
	}
	c.Block.huge.Store(!c.alone)
	if c.alone {
		return nil, err
	}
	return nil, fmt.Errorf("%w: %w", errHuge, err)
}

// evict deregisters one idle registration if more than most bytes are pinned, and reports whether there
// was one. It runs under memory.slow.
func evict(most int64) bool {
	var victim *registration
	memory.mu.Lock()
	for a := range memory.arenas {
		if memory.pinned <= most || a.dom.Budget == nil {
			continue
		}
		for r := range a.registrations {
			if !r.inUse() && (victim == nil || r.block.idle.Load() > victim.block.idle.Load()) {
				victim = r
			}
		}
	}
	claimed := victim != nil && victim.unbilled.CompareAndSwap(0, evicted)
	if claimed {
		victim.unlistLocked()
	}
	memory.mu.Unlock()
	if claimed {
		victim.block.deregister(victim.Slab)
	}
	return victim != nil
}

// Unpin ends the transfer that Pin began. It reports whether every registration that the peer could
// use is gone.
func (a *Arena) Unpin(claims []Claim) (revoked bool) {
	if len(claims) > 0 && claims[0].unbilled {
		unpinUnbilled(claims)
		return true
	}
	return a.unpin(claims, true)
}

// unpin wakes those who wait for memory only if announce is set: a failed attempt has freed none.
func (a *Arena) unpin(claims []Claim, announce bool) (revoked bool) {
	revoked = true
	for i := range claims {
		if c := &claims[i]; c.slab != nil && c.registration == nil && !c.Block.deregister(c.slab) {
			revoked = false
		}
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	for i := range claims {
		c := &claims[i]
		if c.registration != nil {
			c.registration.users--
			if c.registration.users == 0 {
				a.billLocked(c.registration.payer, -c.registration.billed)
			}
		} else if c.slab != nil {
			a.chargeLocked(c.account, -a.cost(c.Span))
		}
		c.slab, c.registration = nil, nil
	}
	if announce {
		announceLocked()
	}
	return revoked
}
