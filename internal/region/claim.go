package region

import (
	"errors"
	"os"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// A Claim is part of a block that a transfer or a key needs registered. It uses a registration of the whole block, which
// claims share and which outlives them, or else one of its span alone.
//
// [Arena.Pin] and [Arena.TryPin] decide whether there is room. A claim is then reserved, registered, and in the end released.
type Claim struct {
	Block *Block
	Span  []byte
	// Remote, if not zero, asks for a registration of Span alone that the peer can use.
	Remote verbs.Access
	// Apart asks for a registration of Span alone, to bind a window to.
	Apart bool

	account      *Account // nil unless it is from Pin
	alone        bool     // Span is registered for this claim only
	billed       int64    // 0 if its registration is billed instead
	slab         *mem.Slab
	registration *registration // the owner of slab; nil if the claim is alone
}

// Plain returns a claim on memory that is in no block, for a device that pins nothing.
func Plain(span []byte) Claim {
	return Claim{Block: &Block{mem: span, origin: adopted}, Span: span, Apart: true}
}

// Slab returns the registration that covers a registered claim.
func (c *Claim) Slab() *mem.Slab { return c.slab }

// Alone reports whether the registration is the claim's own, and so is closed with it.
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

// roomLocked returns how much of the budget for claims is not in use.
func (a *Arena) roomLocked() int64 {
	return a.forBulk() - memory.clients.busy - memory.servers.busy - memory.forKeys
}

// billLocked counts n more bytes as in use by the transfers of account, or by keys if that is nil.
func billLocked(account *Account, n int64) {
	if account == nil {
		memory.forKeys += n
		return
	}
	account.side().busy += n
	account.busy += n
}

// reserveLocked counts c ahead of its registration, so that no other claim is given the same room.
func (a *Arena) reserveLocked(c *Claim) {
	if a.joinLocked(c) {
		return
	}
	c.billed = a.cost(c.memory())
	billLocked(c.account, c.billed)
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
	billLocked(c.account, -c.billed)
	c.billed, c.registration, c.slab = 0, r, r.Slab
	u := r.usersLike(c)
	if u.count == 0 && r.keys.count == 0 { // else another claim has been billed for it
		u.payer, u.billed = c.account, a.cost(c.Block.mem)
		billLocked(u.payer, u.billed)
	}
	u.count++
	return true
}

// Release ends a claim, or one that was never reserved. It reports whether any registration of its own is gone.
func (a *Arena) Release(c *Claim) (revoked bool) {
	used := c.slab != nil
	revoked = !used || !c.alone || c.Block.deregister(c.slab)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	billLocked(c.account, -c.billed)
	if c.alone {
		memory.pinned -= c.billed
	} else if used {
		u := c.registration.usersLike(c)
		if u.count--; u.count == 0 {
			billLocked(u.payer, -u.billed)
			*u = users{}
		}
	}
	c.billed, c.slab, c.registration = 0, nil, nil
	if used { // a failed attempt must not wake those who would fail in turn
		announceLocked()
	}
	return revoked
}

var errNoRoom = errors.New("the locked-memory limit has no room for another key")

// TryPin registers a claim if there is room now. Its caller can do without, so it does not wait. long says that the peer
// may hold the claim for any time. Such claims get half of the budget at most, since nobody can wait for their end.
func (a *Arena) TryPin(c *Claim, long bool) error {
	most := a.forBulk()
	if long {
		most = a.budget() / 2
		c.Apart = c.Apart || a.cost(c.Block.mem) > most // even if it is registered now
	}
	if !a.reserveWithin(c, most) {
		return errNoRoom
	}
	err := a.register(c)
	if err == nil {
		return nil
	}
	a.Release(c)
	if c.alone || c.Block.origin == pooled {
		return err
	}
	c.Apart = true // the range alone may still fit, or be small enough for the device
	return a.TryPin(c, long)
}

// reserveWithin reserves c if the memory for keys then stays within most, and reports whether it did.
func (a *Arena) reserveWithin(c *Claim, most int64) bool {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	room := min(most-memory.forKeys, a.roomLocked())
	more := a.cost(c.Block.mem)
	if r := c.Block.registrationIn(a); r != nil && r.keys.count > 0 {
		more = 0
	}
	if c.alone = c.needsOwn() || more > max(room, 0); c.alone {
		more = a.cost(c.Span)
	}
	if more > max(room, 0) {
		return false
	}
	a.reserveLocked(c)
	return true
}
