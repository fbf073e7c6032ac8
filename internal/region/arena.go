package region

import (
	"fmt"
	"slices"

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

	// Guarded by memory.mu.
	closed        bool
	free          map[int][]*Block // by size, the warmest last
	registrations map[*registration]struct{}
	windows       []*Window
	lent          bool // a window, since the last trim
}

// Hold returns the arena of l's domain, which it holds, or nil if the domain is gone.
func Hold(l *link.Link, s *Share) *Arena {
	d := l.Domain()
	if !d.TryHold() {
		return nil
	}
	return d.Extend(func(d *link.Domain) link.Extension {
		a := &Arena{
			dom: d, share: s,
			free: make(map[int][]*Block), registrations: make(map[*registration]struct{}),
		}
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
func Unattached() *Arena { return &Arena{free: make(map[int][]*Block)} }

// Release ends the hold. The last frees the domain, so it is not for a link's handlers.
func (a *Arena) Release() { a.dom.Release() }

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
	if b, dirty := a.reuse(size, owner); b != nil {
		if dirty {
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
func (a *Arena) KeepAtMost(bytes int64) { a.spare.Store(bytes) }

// shed unmaps the free blocks that are over that limit.
func (a *Arena) shed() {
	if a == nil || a.spare.Load() == 0 {
		return
	}
	var surplus []*Block
	room := a.spare.Load()
	memory.mu.Lock()
	for size, free := range a.free {
		keep := int(min(int64(len(free)), room/int64(size)))
		room -= int64(keep * size)
		surplus = append(surplus, free[:len(free)-keep]...)
		a.free[size] = slices.Delete(free, 0, len(free)-keep)
	}
	memory.mu.Unlock()
	for _, b := range surplus {
		memory.slow.Lock()
		b.destroy()
		memory.slow.Unlock()
	}
}

func (a *Arena) reuse(size int, owner uint64) (b *Block, dirty bool) {
	if a == nil {
		return nil, false
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	free := a.free[size]
	if len(free) == 0 {
		return nil, false
	}
	pick := len(free) - 1
	for i := pick; i >= max(0, len(free)-16); i-- {
		if free[i].owner == owner {
			pick = i
			break
		}
	}
	b = free[pick]
	a.free[size] = slices.Delete(free, pick, pick+1)
	dirty = b.owner != owner
	b.free, b.owner = false, owner
	return b, dirty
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
	memory.mu.Lock()
	for size, free := range a.free {
		a.free[size] = slices.DeleteFunc(free, func(b *Block) bool {
			b.idle++
			if closing || b.idle > idleTrims {
				blocks = append(blocks, b)
				return true
			}
			return false
		})
	}
	if closing || !a.lent {
		windows, a.windows = a.windows, nil
	}
	a.lent = false
	if closing {
		a.closed = true
		delete(memory.arenas, a)
		for r := range a.registrations {
			r.unlistLocked()
			registrations = append(registrations, r)
		}
	}
	memory.mu.Unlock()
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
