package region

import (
	"errors"

	"github.com/goxprt/xprt/internal/link"
)

var errKeptEnough = errors.New("keys hold half of the locked-memory limit")

// Keep is Pin for the memory behind a key, which a peer may hold for any time. So nobody can wait for that
// memory: keys get half of the budget at most, and Keep fails at once if there is no room.
func (a *Arena) Keep(c *Claim) error {
	limit := a.budget()
	memory.slow.Lock()
	defer memory.slow.Unlock()
	r, err := a.reserveKept(c, limit/2)
	if err != nil || r != nil {
		return err
	}
	cost := a.cost(c.memory())
	for cost > 0 && evict(limit/4*3-cost) {
	}
	slab, err := a.registerEvicting(c)
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if err != nil {
		memory.kept -= cost
		return err
	}
	c.slab = slab
	if c.alone {
		memory.pinned += cost
	} else {
		c.registration = &registration{Slab: slab, block: c.Block, arena: a, keys: 1}
		c.registration.listLocked()
	}
	return nil
}

// reserveKept counts c as kept if that stays within most. If its block is registered and will do, the
// claim is complete, and that registration is returned.
func (a *Arena) reserveKept(c *Claim, most int64) (*registration, error) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	r, more := c.Block.registrationIn(a), a.cost(c.Block.mem)
	if r != nil && r.keys > 0 {
		more = 0
	}
	c.alone = c.Remote != 0 || memory.kept+more > most
	if c.alone {
		r, more = nil, a.cost(c.Span)
	}
	if memory.kept+more > most {
		return nil, errKeptEnough
	}
	memory.kept += more
	if r != nil {
		r.keys++
		c.registration, c.slab = r, r.Slab
	}
	return r, nil
}

// Unkeep ends what Keep began.
func (a *Arena) Unkeep(c *Claim) {
	if c.alone {
		c.Block.deregister(c.slab)
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if c.alone {
		memory.pinned -= a.cost(c.Span)
	} else {
		c.registration.keys--
	}
	if c.alone || c.registration.keys == 0 {
		memory.kept -= a.cost(c.memory())
	}
	announceLocked()
}

// Discard closes a window on the block whose state is unknown, after the end of its link.
func (b *Block) Discard(w *Window) {
	if link.CloseHard(w) != nil {
		b.Quarantine()
	}
}
