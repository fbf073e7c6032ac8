package transport

import (
	"runtime/debug"
)

// Queued returns how many runs of a Conn's data lie in the link's buffers, and the size of the memory in which
// it keeps the rest. That is not zero for a second after any byte has passed through there.
func (c *Conn) Queued() (lent, owned int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.in.queue.lent.Len() + c.out.queue.lent.Len(), c.in.queue.owned.size() + c.out.queue.owned.size()
}

// WriteAround borrows a buffer for a large p, runs event, and then copies and queues p. It reports whether p was taken.
func (c *Conn) WriteAround(p []byte, event func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	ch := c.channel
	loan := ch.link.LendSend()
	if loan == nil {
		panic("the link has no send buffer to lend")
	}
	c.unlocked(event)
	return ch.frameLocked(loan, nil, p)
}

// StallRead leaves a reader in the middle of its copy out of a lent buffer, by a fault on unwritable. It returns
// what the reader copies from, and a function that ends the copy with nothing read, or nil if no copy stalled.
func (c *Conn) StallRead(unwritable []byte) (source []byte, end func()) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	c.mu.Lock()
	if c.in.queue.lent.Len() == 0 {
		c.mu.Unlock()
		return nil, nil
	}
	run := c.in.queue.lent.Peek()
	defer func() {
		if recover() != nil {
			source, end = run.data, run.loan.Release
		}
	}()
	c.popUnlocked(unwritable, run.loan, run.data)
	c.mu.Unlock()
	return nil, nil
}

// SetWindowBudget replaces the budget of a listener that has no Conn yet.
func (ln *Listener) SetWindowBudget(bytes int) { ln.windows.Limit = bytes }

// WindowsGrownBy returns how much of the budget is in use.
func (ln *Listener) WindowsGrownBy() int { return ln.windows.Used() }
