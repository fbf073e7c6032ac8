package transport

import "github.com/goxprt/xprt/internal/resume"

// Queued returns how many runs of a Conn's data lie in the link's buffers, and the size of the memory in which
// it keeps the rest. That is not zero for a second after any byte has passed through there.
func (c *Conn) Queued() (lent, owned int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.in.queue.lent.Len() + c.out.queue.lent.Len(), c.in.queue.owned.size() + c.out.queue.owned.size()
}

// PassForHeavy makes a dialer's gauge take what it has sent for a heavy load, which a slow machine might never reach.
// It reports whether the link is one that would then be traded.
func (c *Conn) PassForHeavy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.channel == nil || c.channel.gauge.size != resume.Cramped {
		return false
	}
	c.channel.gauge.heavyAt = c.channel.bytesSent
	return true
}
