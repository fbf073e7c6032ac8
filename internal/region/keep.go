package region

import "errors"

var errKeptEnough = errors.New("keys hold their share of the locked-memory limit")

// Keep registers a claim for one who has another way, and so fails at once if there is no room. What is kept for long
// gets half of the budget at most, since nobody can wait for it.
func (a *Arena) Keep(c *Claim, long bool) error {
	most := a.forBulk()
	if long {
		most = a.budget() / 2
		c.Apart = c.Apart || a.cost(c.Block.mem) > most // even if it is registered now
	}
	if !a.reserveWithin(c, most) {
		return errKeptEnough
	}
	err := a.register(c)
	if err == nil {
		return nil
	}
	a.Release(c)
	if c.alone || c.Block.origin == pooled {
		return err
	}
	c.Apart = true // the range alone may still fit, or be taken
	return a.Keep(c, long)
}

// reserveWithin reserves c if what is kept then stays within most, and reports whether it did.
func (a *Arena) reserveWithin(c *Claim, most int64) bool {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	room := min(most, a.forBulk()-Clients.busy-Servers.busy) - memory.kept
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
