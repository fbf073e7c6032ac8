package region

import (
	"errors"
	"fmt"
	"os"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

var errHuge = errors.New("the device does not register the Buffer whole")

// A Claim is part of a block that a transfer or a key needs registered. It uses a registration of the whole block, which
// claims share and which outlives them, or else one of its span alone.
//
// [Arena.Pin] and [Arena.Keep] decide whether there is room. A claim is then reserved, registered, and in the end released.
type Claim struct {
	Block *Block
	Span  []byte
	// Remote, if not zero, asks for a registration of Span alone that the peer can use.
	Remote verbs.Access
	// Apart asks for a registration of Span alone, to bind a window to.
	Apart bool

	account      *Account // nil if it is kept
	alone        bool     // Span is registered for this claim only
	billed       int64    // unless its registration is
	slab         *mem.Slab
	registration *registration // whose slab that is, unless the claim is alone
}

// Plain returns a claim on memory that is in no block, for a device that pins nothing.
func Plain(span []byte) Claim {
	return Claim{Block: &Block{mem: span, origin: adopted}, Span: span, Apart: true}
}

// Slab returns the registration that covers a registered claim.
func (c *Claim) Slab() *mem.Slab { return c.slab }

// Alone reports whether that is the claim's own, and so is closed with it.
func (c *Claim) Alone() bool { return c.alone }

// RemoteAddr returns the address by which a peer names the start of a registered claim's Span.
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

// forBulk returns how much of the budget claims may have. The rest is for links, which cannot wait.
func (a *Arena) forBulk() int64 { return a.budget() / 4 * 3 }

// billLocked counts n more bytes as in use by the transfers of account, or by keys if that is nil.
func (a *Arena) billLocked(account *Account, n int64) {
	if account == nil {
		memory.kept += n
		return
	}
	a.share.busy += n
	account.busy += n
}

// reserveLocked counts c ahead of its registration, so that others are admitted with it counted.
func (a *Arena) reserveLocked(c *Claim) {
	if a.joinLocked(c) {
		return
	}
	c.billed = a.cost(c.memory())
	a.billLocked(c.account, c.billed)
	if c.alone {
		memory.pinned += c.billed
	}
}

// joinLocked gives c the registration of its block, and reports whether there was one that it can use.
func (a *Arena) joinLocked(c *Claim) bool {
	r := c.Block.registrationIn(a)
	if r == nil || c.alone {
		return false
	}
	a.billLocked(c.account, -c.billed)
	c.billed, c.registration, c.slab = 0, r, r.Slab
	u := r.usersLike(c)
	if u.count == 0 && r.keys.count == 0 { // else it is paid for
		u.payer, u.billed = c.account, a.cost(c.Block.mem)
		a.billLocked(u.payer, u.billed)
	}
	u.count++
	return true
}

// register completes a reserved claim. After an error it is still to be released.
func (a *Arena) register(c *Claim) (err error) {
	switch {
	case c.slab != nil:
	case c.alone:
		c.slab, err = a.registerSpan(c)
	default:
		err = a.registerBlock(c)
	}
	return err
}

// registerSpan takes memory.slow only to make room. On some devices it runs for every call.
func (a *Arena) registerSpan(c *Claim) (*mem.Slab, error) {
	memory.mu.Lock()
	crowded := c.billed > 0 && memory.pinned > a.forBulk()
	memory.mu.Unlock()
	if !crowded {
		if slab, err := a.registerOnce(c); !errors.Is(err, mem.ErrLimit) {
			return slab, err
		}
	}
	memory.slow.Lock()
	defer memory.slow.Unlock()
	for crowded && evict(a.forBulk()) {
	}
	return a.registerEvicting(c)
}

func (a *Arena) registerBlock(c *Claim) error {
	memory.slow.Lock()
	defer memory.slow.Unlock()
	memory.mu.Lock()
	registered := a.joinLocked(c)
	memory.mu.Unlock()
	if registered { // by another, meanwhile
		return nil
	}
	for c.billed > 0 && evict(a.forBulk()-c.billed) {
	}
	if c.Block.origin != adopted {
		a.dom.Prepare(c.Block.mem)
	}
	slab, err := a.registerEvicting(c)
	if err != nil {
		return err
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	(&registration{Slab: slab, block: c.Block, arena: a}).listLocked()
	a.joinLocked(c)
	return nil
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
	if victim != nil {
		victim.unlistLocked()
	}
	memory.mu.Unlock()
	if victim != nil {
		victim.block.deregister(victim.Slab)
	}
	return victim != nil
}

// Release ends a claim, or one that was never reserved. It reports whether any registration of its own is gone.
func (a *Arena) Release(c *Claim) (revoked bool) {
	used := c.slab != nil
	revoked = !used || !c.alone || c.Block.deregister(c.slab)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	a.billLocked(c.account, -c.billed)
	if c.alone {
		memory.pinned -= c.billed
	} else if used {
		u := c.registration.usersLike(c)
		if u.count--; u.count == 0 {
			a.billLocked(u.payer, -u.billed)
			*u = users{}
		}
	}
	c.billed, c.slab, c.registration = 0, nil, nil
	if used { // a failed attempt must not wake those who would fail in turn
		announceLocked()
	}
	return revoked
}
