package region

import (
	"fmt"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// An Arena is RPC's [link.Extension]: the free blocks, the registrations and the windows of one domain.
type Arena struct {
	dom   *link.Domain
	limit atomic.Int64 // caches the budget's limit, which is slow to ask for; 0 if it is not known

	freeLists     [freeListCount]freeList
	registrations map[*registration]struct{} // guarded by memory.mu
}

// hold takes a hold on d and returns its arena, or nil if d is gone.
func hold(d *link.Domain) *Arena {
	if !d.TryHold() {
		return nil
	}
	return d.Extend(func(d *link.Domain) link.Extension {
		a := &Arena{dom: d, registrations: make(map[*registration]struct{})}
		memory.mu.Lock()
		defer memory.mu.Unlock()
		if memory.arenas == nil {
			memory.arenas = make(map[*Arena]struct{})
		}
		memory.arenas[a] = struct{}{}
		return a
	}).(*Arena)
}

// HasWindows reports whether the device has memory windows.
func (a *Arena) HasWindows() bool { return a.dom.Attr.Windows }

// access returns the rights with which to register an area. On iWARP, which has no windows, the peer learns
// the key of a Read's target and can write with it. So there a whole block is a target only if it is from GetLocal.
func (a *Arena) access(area *Area) verbs.Access {
	access := verbs.AccessLocalWrite | area.Remote
	switch {
	case area.Block.local:
		access |= verbs.AccessReadTarget
	case a.HasWindows():
		access |= verbs.AccessBind | verbs.AccessReadTarget
	}
	return access
}

// ReadTarget returns an area on span, in b, for RDMA Reads to fill.
func (a *Arena) ReadTarget(b *Block, span []byte) Area {
	area := Area{Block: b, Span: span}
	if a.access(&area)&verbs.AccessReadTarget == 0 {
		area.Remote = verbs.AccessReadTarget
	}
	return area
}

// Get returns a block of at least n bytes, in which no other peer's bytes are left.
func (a *Arena) Get(n int, owner uint64) (*Block, error) {
	b, err := a.get(kindOf(n, false), owner)
	if err != nil {
		return nil, err
	}
	if b.owner != owner {
		clear(b.mem[:b.dirty])
		b.owner, b.dirty = owner, 0
	}
	b.used = len(b.mem)
	return b, nil
}

// GetLocal is Get for this side's own Reads and Writes. The block has any content, and no window can be bound to it,
// which lets a device reorder its accesses. Without windows the domain must be one peer's.
func (a *Arena) GetLocal(n int, owner uint64) (*Block, error) {
	b, err := a.get(kindOf(n, true), owner)
	if err == nil {
		b.owner = owner
	}
	return b, err
}

// get returns a free block from owner's free list, or else from any other, or else a new one.
func (a *Arena) get(k kind, owner uint64) (*Block, error) {
	for i := range uint64(freeListCount) {
		if b := a.freeListOf(owner+i).take(k, owner); b != nil {
			return b, nil
		}
	}
	buf, err := MapBlock(k.size)
	if err != nil {
		return nil, fmt.Errorf("out of memory: %w", err)
	}
	mapped.Add(int64(k.size))
	return &Block{mem: buf, home: a, owner: owner, local: k.local}, nil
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
	for i := range a.freeLists {
		s := &a.freeLists[i]
		windows = append(windows, s.sweepWindows(closing)...)
		blocks = append(blocks, s.sweepBlocks(closing)...)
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

// An ArenaRef is one link's reference to its domain's arena. It counts the link's transfers, so that they need not
// write to a counter that all links share. Set Link before its first use.
type ArenaRef struct {
	Link *link.Link

	mu     sync.Mutex // comes before the domain's locks
	arena  *Arena     // held from the first transfer until the link and its transfers have ended
	users  int
	closed bool
}

// Hold returns the arena for use until Release, or nil if the domain is gone.
func (h *ArenaRef) Hold() *Arena {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.arena == nil {
		h.arena = hold(h.Link.Domain())
	}
	if h.arena != nil {
		h.users++
	}
	return h.arena
}

// Release ends a use. It does not block.
func (h *ArenaRef) Release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.users--
	h.letGoLocked()
}

// Close is called when the link has ended. It does not block.
func (h *ArenaRef) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	h.letGoLocked()
}

func (h *ArenaRef) letGoLocked() {
	if h.closed && h.users == 0 && h.arena != nil {
		h.arena.dom.ReleaseSoon()
		h.arena = nil
	}
}
