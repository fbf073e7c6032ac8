package rpc

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

const (
	// headroom is added to each size of block, so that a round payload and its headers fit together.
	headroom = 4 << 10
	// idleTrims is how many trims a free block survives.
	idleTrims = 3
)

// memory has the locks of all blocks, regions and arenas. They are one family because they compete
// for one budget, and because a block outlives domains.
var memory struct {
	// slow comes first. It serialises the registering and deregistering of regions, and unmapping,
	// so handlers never take it.
	slow sync.Mutex

	mu       sync.Mutex
	arenas   map[*arena]struct{}
	pinned   int64         // registered on devices that pin, in use or not
	unpinned chan struct{} // closed when a transfer ends; nil if nobody waits
}

// errNoMapping means that the system would not map a block. Unlike other failures to set up a transfer,
// it has nothing to do with the device or with the limit on locked memory.
var errNoMapping = errors.New("out of memory")

// mapBlock is a variable so that tests can make it fail.
var mapBlock = mem.Map

// mapped counts the bytes of all blocks, registered or not.
var mapped atomic.Int64

// A block is a mapping for bulk data. It is registered in a domain when a transfer first needs
// that, and stays so until the memory is wanted elsewhere. So data that merely waits, such as a
// slow handler's arguments or a kept reply, holds no pinned memory back.
type block struct {
	mem  []byte
	home *arena // takes it back when it is free; nil for a Buffer

	// Guarded by memory.mu.
	regions []*region
	owner   uint64 // the session whose bytes it holds
	free    bool
	idle    int  // trims since it was freed
	stuck   bool // a device would not let go of it, so it is never reused or unmapped
}

// A region is a block's registration in one arena.
type region struct {
	*mem.Slab
	block *block
	arena *arena
	users int // transfers in progress; guarded by memory.mu
}

// An arena is RPC's [link.Extension]: the free blocks, the regions and the windows of one domain.
type arena struct {
	dom    *link.Domain
	side   *side
	access verbs.Access
	limit  atomic.Int64 // the budget's, which is slow to ask for

	// Guarded by memory.mu.
	closed  bool
	free    map[int][]*block // by size, the warmest last
	regions map[*region]struct{}
	windows []*window
	lent    bool // a window, since the last trim
}

// A window is a memory window with the key of its latest bind.
type window struct {
	verbs.Window
	key uint32
}

// holdArena returns the arena of l's domain, which it holds, or nil if the domain is gone.
func holdArena(l *link.Link, s *side) *arena {
	d := l.Domain()
	if !d.TryHold() {
		return nil
	}
	return d.Extend(func(d *link.Domain) link.Extension {
		a := &arena{
			dom: d, side: s, access: verbs.AccessLocalWrite,
			free: make(map[int][]*block), regions: make(map[*region]struct{}),
		}
		if s == serverSide {
			a.access |= verbs.AccessReadTarget
		} else if d.Attr.Windows {
			a.access |= verbs.AccessBind
		}
		memory.mu.Lock()
		defer memory.mu.Unlock()
		if memory.arenas == nil {
			memory.arenas = make(map[*arena]struct{})
		}
		memory.arenas[a] = struct{}{}
		return a
	}).(*arena)
}

// blockSize rounds n up, with four steps between powers of two.
func blockSize(n int) int {
	n = max(n-headroom, 16<<10)
	step := 1 << (bits.Len(uint(n-1)) - 3)
	return (n+step-1)&^(step-1) + headroom
}

// get returns a block of at least n bytes, in which no other session's bytes are left. A nil arena
// gives one that is used once.
func (a *arena) get(n int, owner uint64) (*block, error) {
	size := blockSize(n)
	if b, foreign := a.reuse(size, owner); b != nil {
		if foreign {
			clear(b.mem)
		}
		return b, nil
	}
	buf, err := mapBlock(size)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errNoMapping, err)
	}
	mapped.Add(int64(size))
	return &block{mem: buf, home: a, owner: owner}, nil
}

func (a *arena) reuse(size int, owner uint64) (b *block, foreign bool) {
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
	foreign = b.owner != owner
	b.free, b.owner = false, owner
	return b, foreign
}

// release gives back a block from get, or nil. No transfer uses it. It does not block.
func (b *block) release() {
	if b == nil {
		return
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	if a := b.home; a != nil && !a.closed && !b.stuck {
		b.free, b.idle = true, 0
		a.free[len(b.mem)] = append(a.free[len(b.mem)], b)
		return
	}
	go func() {
		memory.slow.Lock()
		defer memory.slow.Unlock()
		b.destroy()
	}()
}

// holds reports whether p, which is not empty, lies within the block.
func (b *block) holds(p []byte) bool {
	return b != nil && address(p) >= address(b.mem) && address(p)+uintptr(len(p)) <= address(b.mem)+uintptr(len(b.mem))
}

// destroy deregisters and unmaps a block that nobody else has. It runs under memory.slow.
func (b *block) destroy() {
	memory.mu.Lock()
	regions := slices.Clone(b.regions)
	for _, r := range regions {
		r.unlistLocked()
	}
	memory.mu.Unlock()
	for _, r := range regions {
		b.deregister(r.Slab)
	}
	memory.mu.Lock()
	stuck := b.stuck
	memory.mu.Unlock()
	if !stuck {
		mapped.Sub(int64(len(b.mem)))
		_ = mem.Unmap(b.mem) // fails only for what was never mapped
	}
}

// deregister closes a registration of the block, and reports whether the device let go.
func (b *block) deregister(s *mem.Slab) bool {
	if link.CloseHard(s) == nil {
		return true
	}
	b.quarantine()
	return false
}

func (b *block) quarantine() {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	b.stuck = true
}

func (b *block) regionLocked(a *arena) *region {
	for _, r := range b.regions {
		if r.arena == a {
			return r
		}
	}
	return nil
}

func (r *region) listLocked() {
	r.arena.regions[r] = struct{}{}
	r.block.regions = append(r.block.regions, r)
	memory.pinned += r.arena.cost(r.block.mem)
}

// unlistLocked makes the region the caller's to deregister. The caller also holds memory.slow.
func (r *region) unlistLocked() {
	delete(r.arena.regions, r)
	r.block.regions = slices.DeleteFunc(r.block.regions, func(o *region) bool { return o == r })
	memory.pinned -= r.arena.cost(r.block.mem)
}

// takeWindow returns an unbound window with a new key.
func (a *arena) takeWindow() (*window, error) {
	var w *window
	memory.mu.Lock()
	if n := len(a.windows); n > 0 {
		w, a.windows = a.windows[n-1], a.windows[:n-1]
	}
	a.lent = true
	memory.mu.Unlock()
	if w == nil {
		made, err := a.dom.PD.(verbs.WindowAllocator).AllocWindow()
		if err != nil {
			return nil, err
		}
		w = &window{Window: made, key: made.RKey()}
	}
	w.key = w.key&^0xff | (w.key+1)&0xff
	return w, nil
}

// putWindow takes back a window that is known to be unbound.
func (a *arena) putWindow(w *window) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	a.windows = append(a.windows, w)
}

// Trim implements [link.Extension].
func (a *arena) Trim() {
	a.limit.Store(0)
	// A registration in progress must not hold up the domain's keepalives.
	if memory.slow.TryLock() {
		defer memory.slow.Unlock()
		a.sweep(false)
	}
}

// Close implements [link.Extension]. Blocks in use lose their regions and live on.
func (a *arena) Close() error {
	memory.slow.Lock()
	defer memory.slow.Unlock()
	a.sweep(true)
	return nil
}

// sweep frees what is idle, or everything. It runs under memory.slow.
func (a *arena) sweep(closing bool) {
	var blocks []*block
	var regions []*region
	var windows []*window
	memory.mu.Lock()
	for size, free := range a.free {
		a.free[size] = slices.DeleteFunc(free, func(b *block) bool {
			if b.idle++; closing || b.idle > idleTrims {
				blocks = append(blocks, b)
				return true
			}
			return false
		})
	}
	if closing || !a.lent {
		windows, a.windows = a.windows, nil
	}
	if a.lent = false; closing {
		a.closed = true
		delete(memory.arenas, a)
		for r := range a.regions {
			r.unlistLocked()
			regions = append(regions, r)
		}
	}
	memory.mu.Unlock()
	for _, w := range windows {
		_ = link.CloseHard(w) // unbound, so a failure leaks it and no more
	}
	for _, r := range regions {
		r.block.deregister(r.Slab)
	}
	for _, b := range blocks {
		b.destroy()
	}
}
