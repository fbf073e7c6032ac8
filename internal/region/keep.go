package region

import (
	"errors"

	"github.com/goxprt/xprt/internal/link"
)

var errKeptEnough = errors.New("keys hold their share of the locked-memory limit")

// Plain returns a claim on memory that is in no block, for a device that pins nothing.
func Plain(span []byte) Claim {
	return Claim{Block: &Block{mem: span, origin: adopted}, Span: span, Apart: true}
}

// Alone reports whether a kept claim has a registration of its own, which Unkeep then closes.
func (c *Claim) Alone() bool { return c.alone }

// Quarantined reports whether a device would not let go of the block. b may be nil.
func (b *Block) Quarantined() bool { return b != nil && b.stuck.Load() }

// Keep is Pin for those who have another way, and so fails at once if there is no room. What is kept for long gets
// half of the budget at most, since nobody can wait for it. All leave a quarter to links.
func (a *Arena) Keep(c *Claim, long bool) error {
	most := a.budget() / 4 * 3
	if long {
		most = a.budget() / 2
		c.Apart = c.Apart || a.cost(c.Block.mem) > most // even if it is registered now
	}
	done, err := a.reserveKept(c, most)
	if err == nil && !done {
		err = a.registerKept(c)
	}
	if err != nil && !c.alone && c.Block.origin != pooled { // the range alone may still fit, or be taken
		c.Apart = true
		return a.Keep(c, long)
	}
	return err
}

// registerKept completes a claim that reserveKept has counted.
func (a *Arena) registerKept(c *Claim) error {
	cost := a.cost(c.memory())
	if c.alone && cost == 0 { // nothing is shared, and nothing need make room
		var err error
		c.slab, err = a.registerOnce(c)
		return err
	}
	memory.slow.Lock()
	defer memory.slow.Unlock()
	memory.mu.Lock()
	registered := !c.alone && a.joinLocked(c, cost)
	memory.mu.Unlock()
	if registered { // by another, meanwhile
		return nil
	}
	slab, err := a.registerInRoom(c, a.budget())
	memory.mu.Lock()
	defer memory.mu.Unlock()
	c.slab = slab
	switch {
	case err != nil:
		memory.kept -= cost
	case c.alone:
		memory.pinned += cost
	default:
		c.registration = &registration{Slab: slab, block: c.Block, arena: a, keys: 1}
		c.registration.listLocked()
	}
	return err
}

// joinLocked gives c the registration of its block, and reports whether there was one. c has been counted with cost.
func (a *Arena) joinLocked(c *Claim, cost int64) bool {
	r := c.Block.registrationIn(a)
	if r == nil {
		return false
	}
	if r.keys++; r.keys > 1 { // the first has paid
		memory.kept -= cost
	}
	c.registration, c.slab = r, r.Slab
	return true
}

// reserveKept counts c as kept if that stays within most, and reports whether a registration of its block completes it.
func (a *Arena) reserveKept(c *Claim, most int64) (done bool, err error) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	most = min(most, a.budget()/4*3-Clients.busy-Servers.busy)
	more := a.cost(c.Block.mem)
	if r := c.Block.registrationIn(a); r != nil && r.keys > 0 {
		more = 0
	}
	if c.alone = c.needsOwn() || more > 0 && memory.kept+more > most; c.alone {
		more = a.cost(c.Span)
	}
	if more > 0 && memory.kept+more > most {
		return false, errKeptEnough
	}
	memory.kept += more
	return !c.alone && a.joinLocked(c, more), nil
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
