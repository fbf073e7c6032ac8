package region

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goxprt/xprt/internal/mem"
)

// A registration makes a whole block usable in one arena.
type registration struct {
	*mem.Slab
	block *Block
	arena *Arena

	transfers, keys users // the areas from Pin, and those from TryPin; guarded by memory.mu
}

// users are areas that share a registration. It is billed to the usage of the first.
type users struct {
	count  int
	payer  *PinUsage
	billed int64
}

func (r *registration) usersLike(area *Area) *users {
	if area.usage == nil {
		return &r.keys
	}
	return &r.transfers
}

func (r *registration) inUse() bool { return r.transfers.count > 0 || r.keys.count > 0 }

func (r *registration) listLocked() {
	r.arena.registrations[r] = struct{}{}
	r.block.registrations.Store(new(append(slices.Clip(r.block.registered()), r)))
	memory.pinned += r.arena.cost(r.block.mem)
}

// unlistLocked makes the registration the caller's to deregister. The caller also holds memory.slow.
func (r *registration) unlistLocked() {
	delete(r.arena.registrations, r)
	rest := slices.DeleteFunc(slices.Clone(r.block.registered()), func(o *registration) bool { return o == r })
	r.block.registrations.Store(&rest)
	memory.pinned -= r.arena.cost(r.block.mem)
}

var errHuge = errors.New("the device does not register the Buffer whole")

// register completes a reserved area. After an error it is still to be released.
func (a *Arena) register(area *Area) (err error) {
	switch {
	case area.slab != nil:
	case area.alone:
		area.slab, err = a.registerSpan(area)
	default:
		err = a.registerBlock(area)
	}
	return err
}

// registerSpan takes memory.slow only to make room. On some devices it runs for every call.
func (a *Arena) registerSpan(area *Area) (*mem.Slab, error) {
	memory.mu.Lock()
	crowded := area.billed > 0 && memory.pinned > a.forBulk()
	memory.mu.Unlock()
	if !crowded {
		if slab, err := a.registerOnce(area); !errors.Is(err, mem.ErrLimit) {
			return slab, err
		}
	}
	memory.slow.Lock()
	defer memory.slow.Unlock()
	for crowded && evict(a.forBulk()) {
	}
	return a.registerEvicting(area)
}

func (a *Arena) registerBlock(area *Area) error {
	memory.slow.Lock()
	defer memory.slow.Unlock()
	memory.mu.Lock()
	registered := a.joinLocked(area)
	memory.mu.Unlock()
	if registered { // another area has done it meanwhile
		return nil
	}
	for area.billed > 0 && evict(a.forBulk()-area.billed) {
	}
	if area.Block.origin != adopted {
		a.dom.Prepare(area.Block.mem)
	}
	slab, err := a.registerEvicting(area)
	if err != nil {
		return err
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	(&registration{Slab: slab, block: area.Block, arena: a}).listLocked()
	a.joinLocked(area)
	return nil
}

// registerEvicting gives up idle registrations until the area fits the limit. It runs under memory.slow.
func (a *Arena) registerEvicting(area *Area) (*mem.Slab, error) {
	for {
		if slab, err := a.registerOnce(area); !errors.Is(err, mem.ErrLimit) || !evict(0) {
			return slab, err
		}
	}
}

// registerOnce also learns whether a Buffer is too large for the device. Some limit the size of a region, and not all
// of those say so. If a range of it is refused too, its size was not the cause.
func (a *Arena) registerOnce(area *Area) (*mem.Slab, error) {
	slab, err := a.dom.Register(area.memory(), a.access(area))
	if err == nil || errors.Is(err, mem.ErrLimit) || area.Block.origin == pooled {
		return slab, err
	}
	area.Block.huge.Store(!area.alone)
	if area.alone {
		return nil, err
	}
	return nil, fmt.Errorf("%w: %w", errHuge, err)
}

// evict deregisters one idle registration if more than most bytes are pinned, and reports whether there
// was one. It runs under memory.slow.
func evict(most int64) bool {
	var victim *registration
	memory.mu.Lock()
	for a := range memory.arenas {
		if memory.pinned <= most || a.dom.Budget == nil {
			continue
		}
		for r := range a.registrations {
			if !r.inUse() && (victim == nil || r.block.idle.Load() > victim.block.idle.Load()) {
				victim = r
			}
		}
	}
	if victim != nil {
		victim.unlistLocked()
	}
	memory.mu.Unlock()
	if victim != nil {
		victim.block.deregister(victim.Slab)
	}
	return victim != nil
}
