package region

import (
	"errors"
	"os"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// An Area is part of a block that a transfer or a key needs registered. It uses a registration of the whole block, which
// areas share and which outlives them, or else one of its span alone.
//
// [Arena.Pin] and [Arena.TryPin] decide whether there is room. An area is then reserved, registered, and in the end released.
type Area struct {
	Block *Block
	Span  []byte
	// Remote, if not zero, asks for a registration of Span alone that the peer can use.
	Remote verbs.Access
	// Apart asks for a registration of Span alone, to bind a window to.
	Apart bool

	usage        *PinUsage // nil unless it is from Pin
	alone        bool      // Span is registered for this area only
	billed       int64     // 0 if its registration is billed instead
	slab         *mem.Slab
	registration *registration // the owner of slab; nil if the area is alone
}

// Plain returns an area on memory that is in no block, for a device that pins nothing.
func Plain(span []byte) Area {
	return Area{Block: &Block{mem: span, origin: adopted}, Span: span, Apart: true}
}

// Slab returns the registration that covers a registered area.
func (area *Area) Slab() *mem.Slab { return area.slab }

// Alone reports whether the registration is the area's own, and so is closed with it.
func (area *Area) Alone() bool { return area.alone }

// RemoteAddr returns the address by which a peer names the start of a registered area's Span.
func (area *Area) RemoteAddr() uint64 {
	return area.slab.Addr() + uint64(Address(area.Span)-Address(area.slab.Bytes()))
}

// needsOwn reports whether the area cannot use a registration of its whole block.
func (area Area) needsOwn() bool { return area.Remote != 0 || area.Apart || area.Block.huge.Load() }

// memory returns what the area registers.
func (area *Area) memory() []byte {
	if area.alone {
		return area.Span
	}
	return area.Block.mem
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

// forBulk returns how much of the budget areas may have. The rest is for links, which cannot wait.
func (a *Arena) forBulk() int64 { return a.budget() / 4 * 3 }

// roomLocked returns how much of the budget for areas is not in use.
func (a *Arena) roomLocked() int64 {
	return a.forBulk() - memory.clients.busy - memory.servers.busy - memory.forKeys
}

// billLocked counts n more bytes as in use by the transfers that usage counts, or by keys if that is nil.
func billLocked(usage *PinUsage, n int64) {
	if usage == nil {
		memory.forKeys += n
		return
	}
	usage.side().busy += n
	usage.busy += n
}

// reserveLocked counts area ahead of its registration, so that no other area is given the same room.
func (a *Arena) reserveLocked(area *Area) {
	if a.joinLocked(area) {
		return
	}
	area.billed = a.cost(area.memory())
	billLocked(area.usage, area.billed)
	if area.alone {
		memory.pinned += area.billed
	}
}

// joinLocked gives area the registration of its block, and reports whether there was one that it can use.
func (a *Arena) joinLocked(area *Area) bool {
	r := area.Block.registrationIn(a)
	if r == nil || area.alone {
		return false
	}
	billLocked(area.usage, -area.billed)
	area.billed, area.registration, area.slab = 0, r, r.Slab
	u := r.usersLike(area)
	if u.count == 0 && r.keys.count == 0 { // else another area has been billed for it
		u.payer, u.billed = area.usage, a.cost(area.Block.mem)
		billLocked(u.payer, u.billed)
	}
	u.count++
	return true
}

// Release ends an area, or one that was never reserved. It reports whether any registration of its own is gone.
func (a *Arena) Release(area *Area) (revoked bool) {
	used := area.slab != nil
	revoked = !used || !area.alone || area.Block.deregister(area.slab)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	billLocked(area.usage, -area.billed)
	if area.alone {
		memory.pinned -= area.billed
	} else if used {
		u := area.registration.usersLike(area)
		if u.count--; u.count == 0 {
			billLocked(u.payer, -u.billed)
			*u = users{}
		}
	}
	area.billed, area.slab, area.registration = 0, nil, nil
	if used { // a failed attempt must not wake those who would fail in turn
		announceLocked()
	}
	return revoked
}

var errNoRoom = errors.New("the locked-memory limit has no room for another key")

// TryPin registers an area if there is room now. Its caller can do without, so it does not wait. long says that the peer
// may hold the area for any time. Such areas get half of the budget at most, since nobody can wait for their end.
func (a *Arena) TryPin(area *Area, long bool) error {
	most := a.forBulk()
	if long {
		most = a.budget() / 2
		area.Apart = area.Apart || a.cost(area.Block.mem) > most // even if it is registered now
	}
	if !a.reserveWithin(area, most) {
		return errNoRoom
	}
	err := a.register(area)
	if err == nil {
		return nil
	}
	a.Release(area)
	if area.alone || area.Block.origin == pooled {
		return err
	}
	area.Apart = true // the range alone may still fit, or be small enough for the device
	return a.TryPin(area, long)
}

// reserveWithin reserves area if the memory for keys then stays within most, and reports whether it did.
func (a *Arena) reserveWithin(area *Area, most int64) bool {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	room := min(most-memory.forKeys, a.roomLocked())
	more := a.cost(area.Block.mem)
	if r := area.Block.registrationIn(a); r != nil && r.keys.count > 0 {
		more = 0
	}
	if area.alone = area.needsOwn() || more > max(room, 0); area.alone {
		more = a.cost(area.Span)
	}
	if more > max(room, 0) {
		return false
	}
	a.reserveLocked(area)
	return true
}
