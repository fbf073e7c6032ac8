package transport

// Queued returns how many runs of a Conn's data lie in the link's buffers, and the size of the memory in which
// it keeps the rest. That is not zero for a second after any byte has passed through there.
func (c *Conn) Queued() (lent, owned int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.in.queue.lent.Len() + c.out.queue.lent.Len(), c.in.queue.owned.size() + c.out.queue.owned.size()
}
