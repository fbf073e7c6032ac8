package rpc

import "github.com/goxprt/xprt/codec"

// reserveLocked gets the memory for a call that has yet to be fetched, and reports whether it has it
// now. If not, the call is parked in its slot, where it takes no goroutine.
func (p *peer) reserveLocked(t *task) bool {
	if t.exchange.Footprint <= smallCall {
		return true
	}
	t.memory = &reservation{account: &p.memory, size: t.exchange.Footprint}
	if p.server.memory.reserveNow(t.memory) {
		return true
	}
	parked := new(task)
	t.memory.granted = func() { p.unpark(parked) }
	*parked = *t
	if p.server.memory.reserve(t.memory) {
		return true
	}
	t.slot.parked = parked
	if p.extended {
		t.wire.NotifyLocked(codec.Notice{Kind: codec.NoticeRunning, XID: t.exchange.XID})
	}
	return false
}

// unpark hands a call that has its memory to the workers, unless it has been dropped meanwhile.
func (p *peer) unpark(t *task) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.slot.parked == t {
		t.slot.parked = nil
		p.pool.tasks.Push(*t)
		p.pool.rouseLocked()
	}
}

// dropParkedLocked forgets the call that waits for memory in s, if there is one. It has not begun.
func (p *peer) dropParkedLocked(s *slot) {
	if t := s.parked; t != nil {
		s.parked = nil
		p.server.memory.release(t.memory)
		p.dropPlacementLocked(t)
	}
}
