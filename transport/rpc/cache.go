package rpc

import (
	"cmp"
	"slices"
	"sync"

	"go.uber.org/atomic"
)

// unsent ranks a reply that has not been sent yet above all that have.
const unsent = 1 << 63

// A replyCache is the budget of the replies that a server's slots keep. A reply that finds no room is
// still sent on the link that waits for it, and is dropped after that.
type replyCache struct {
	limit     int64
	used      atomic.Int64 // with the tables' spare room
	evictions atomic.Uint64
	evicting  sync.Mutex // comes before the tables' locks
	tables    sync.Map   // a set of *slotTable
}

func (c *replyCache) take(n int64) bool {
	for {
		used := c.used.Load()
		if used+n > c.limit {
			return false
		}
		if c.used.CompareAndSwap(used, used+n) {
			return true
		}
	}
}

// admit charges r to the cache if there is room or it can make some. The caller holds no lock, and
// nobody else has r yet.
func (c *replyCache) admit(r *result) {
	n := r.size()
	if !c.take(n) && (n > c.limit || !c.evictFor(n)) {
		c.evictions.Inc()
		return
	}
	r.charged = n
}

// evictFor drops the oldest replies and takes n bytes. It frees a quarter of the cache besides, so
// that the search is rare.
func (c *replyCache) evictFor(n int64) bool {
	c.evicting.Lock()
	defer c.evicting.Unlock()
	if c.take(n) {
		return true
	}
	type victim struct {
		table *slotTable
		slot  *slot
		rank  uint64
	}
	var victims []victim
	var gain int64
	for key := range c.tables.Range {
		t := key.(*slotTable)
		t.mu.Lock()
		t.returnSpareLocked()
		for _, sl := range t.all {
			if sl.evictable() {
				victims = append(victims, victim{t, sl, sl.kept.rank})
				gain += sl.kept.charged
			}
		}
		t.mu.Unlock()
	}
	if c.take(n) { // spare room was in the way
		return true
	}
	if c.used.Load()-gain+n > c.limit {
		return false
	}
	slices.SortFunc(victims, func(a, b victim) int { return cmp.Compare(a.rank, b.rank) })
	for _, v := range victims {
		if used := c.used.Load(); used+n <= c.limit-c.limit/4 || used+n <= c.limit && v.rank >= unsent {
			break
		}
		v.table.mu.Lock()
		if v.slot.evictable() && v.slot.kept.rank == v.rank {
			v.table.forgetLocked(v.slot)
			v.table.returnSpareLocked()
			c.evictions.Inc()
		}
		v.table.mu.Unlock()
	}
	return c.take(n)
}
