package region

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// An Arena is RPC's [link.Extension]: the free blocks, the registrations and the windows of one domain.
type Arena struct {
	dom   *link.Domain
	share *Share
	limit atomic.Int64 // the budget's, which is slow to ask for
	spare atomic.Int64 // see KeepAtMost; 0 for no limit

	shelves       [shelfCount]shelf
	registrations map[*registration]struct{} // guarded by memory.mu
}

// hold returns the arena of d, which it holds, or nil if that is gone.
func hold(d *link.Domain, s *Share) *Arena {
	if !d.TryHold() {
		return nil
	}
	return d.Extend(func(d *link.Domain) link.Extension {
		a := &Arena{dom: d, share: s, registrations: make(map[*registration]struct{})}
		memory.mu.Lock()
		defer memory.mu.Unlock()
		if memory.arenas == nil {
			memory.arenas = make(map[*Arena]struct{})
		}
		memory.arenas[a] = struct{}{}
		return a
	}).(*Arena)
}

// Unattached returns an arena of no domain, for blocks that no device reaches. Its owner calls Trim about
// once a second, and Close.
func Unattached() *Arena { return new(Arena) }

// HasWindows reports whether the device has memory windows.
func (a *Arena) HasWindows() bool { return a.dom.Attr.Windows }

// access returns the rights with which to register a claim. On iWARP, which has no windows, the peer learns
// the key of a Read's target and can write with it. So of whole blocks only a server's own are targets there.
func (a *Arena) access(c *Claim) verbs.Access {
	access := verbs.AccessLocalWrite | c.Remote
	switch {
	case a.HasWindows():
		access |= verbs.AccessBind | verbs.AccessReadTarget
	case a.share == Servers && c.Block.origin == pooled:
		access |= verbs.AccessReadTarget
	}
	return access
}

// ReadTarget returns a claim on span, in b, for RDMA Reads to fill.
func (a *Arena) ReadTarget(b *Block, span []byte) Claim {
	c := Claim{Block: b, Span: span}
	if a.access(&c)&verbs.AccessReadTarget == 0 {
		c.Remote = verbs.AccessReadTarget
	}
	return c
}

// Get returns a block of at least n bytes, in which no other session's bytes are left. A nil arena
// gives one that is used once.
func (a *Arena) Get(n int, owner uint64) (*Block, error) {
	size := int(BlockSize(int64(n)))
	if b := a.reuse(size, owner); b != nil {
		if b.owner != owner {
			b.owner = owner
			clear(b.mem)
		}
		return b, nil
	}
	a.shed()
	buf, err := MapBlock(size)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoMapping, err)
	}
	mapped.Add(int64(size))
	return &Block{mem: buf, home: a, owner: owner}, nil
}

// KeepAtMost limits the free blocks that the arena keeps when it has to map one of another size.
func (a *Arena) KeepAtMost(bytes int64) {
	if a.spare.Load() != bytes { // a store would pass its cache line around
		a.spare.Store(bytes)
	}
}

// shed unmaps the free blocks that are over that limit.
func (a *Arena) shed() {
	if a == nil || a.spare.Load() == 0 {
		return
	}
	var surplus []*Block
	room := a.spare.Load()
	for i := range a.shelves {
		surplus = a.shelves[i].remove(surplus, func(b *Block) bool {
			fits := b.Size() <= room
			if fits {
				room -= b.Size()
			}
			return !fits
		})
	}
	for _, b := range surplus {
		memory.slow.Lock()
		b.destroy()
		memory.slow.Unlock()
	}
}

// reuse returns a free block from owner's shelf, or else from any; or nil.
func (a *Arena) reuse(size int, owner uint64) *Block {
	if a == nil {
		return nil
	}
	for i := range uint64(shelfCount) {
		if b := a.shelfOf(owner+i).take(size, owner); b != nil {
			return b
		}
	}
	return nil
}

// Trim implements [link.Extension].
func (a *Arena) Trim() {
	a.limit.Store(0)
	// A registration in progress must not hold up the domain's keepalives.
	if memory.slow.TryLock() {
		defer memory.slow.Unlock()
		a.sweep(false)
	}
}

// Close implements [link.Extension]. Blocks in use lose their registrations and live on.
func (a *Arena) Close() error {
	memory.slow.Lock()
	defer memory.slow.Unlock()
	a.sweep(true)
	return nil
}

// sweep frees what is idle, or everything. It runs under memory.slow.
func (a *Arena) sweep(closing bool) {
	var blocks []*Block
	var registrations []*registration
	var windows []*Window
	for i := range a.shelves {
		s := &a.shelves[i]
		windows = append(windows, s.sweep(closing)...)
		blocks = s.remove(blocks, func(b *Block) bool { return b.idle.Inc() > 1+idleTrims || closing })
	}
	if closing {
		memory.mu.Lock()
		delete(memory.arenas, a)
		for r := range a.registrations {
			r.unlistLocked()
			registrations = append(registrations, r)
		}
		memory.mu.Unlock()
	}
	for _, w := range windows {
		_ = link.CloseHard(w) // unbound, so a failure leaks it and no more
	}
	for _, r := range registrations {
		r.block.deregister(r.Slab)
	}
	for _, b := range blocks {
		b.destroy()
	}
}
