package region

import (
	"math/bits"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
)

const (
	// headroom is added to each size of block, so that a round payload and its headers fit together.
	headroom = 4 << 10
	// idleTrims is how many trims a free block survives.
	idleTrims = 3
)

// MapBlock is a variable so that tests can make it fail.
var MapBlock = mem.Map

// A Block is a mapping for bulk data. It is registered in a domain when a transfer first needs
// that, and stays so until the memory is wanted elsewhere. So a free block or an idle Buffer
// holds no pinned memory back.
type Block struct {
	mem         []byte
	origin      origin
	home        *Arena       // takes it back when it is free; nil for a Buffer
	quarantined atomic.Bool  // a device would not let go of it, so it is never reused or unmapped
	owner       uint64       // the peer whose bytes it holds
	dirty       int          // how much of its start earlier uses may have written
	used        int          // how much of its start the current use may write
	local       bool         // it is from GetLocal
	huge        atomic.Bool  // a device has refused to register it whole
	idle        atomic.Int32 // 0 while it is in use; else 1, and 1 more for each trim since

	registrations atomic.Pointer[[]*registration] // replaced under memory.mu
}

// An origin says whose a block's memory is.
type origin uint8

const (
	pooled        origin = iota // it is from Get or GetLocal
	mappedForUser               // it is a Buffer's, and is unmapped with that
	adopted                     // it is the user's, and outlives the block
)

// blockSize returns the size of a block for n bytes. There are four steps between powers of two.
func blockSize(n int64) int64 {
	n = max(n-headroom, 16<<10)
	step := int64(1) << (bits.Len64(uint64(n-1)) - 3)
	return (n+step-1)&^(step-1) + headroom
}

// Release gives back a block from Get or GetLocal, and ignores any other. No transfer uses it. It does not block.
func (b *Block) Release() {
	if b == nil || b.origin != pooled {
		return
	}
	b.dirty = max(b.dirty, b.used)
	if !b.quarantined.Load() && b.home.freeListOf(b.owner).put(b) {
		return
	}
	go func() {
		memory.slow.Lock()
		defer memory.slow.Unlock()
		b.destroy()
	}()
}

// Wrote says that this use of a block from Get has written only its first n bytes, which spares the next owner
// clearing the rest.
func (b *Block) Wrote(n int) { b.used = n }

// Bytes returns the whole block.
func (b *Block) Bytes() []byte { return b.mem }

// Holds reports whether p, which is not empty, lies within the block.
func (b *Block) Holds(p []byte) bool {
	return b != nil && Address(p) >= Address(b.mem) && Address(p)+uintptr(len(p)) <= Address(b.mem)+uintptr(len(b.mem))
}

// destroy deregisters and unmaps a block that nobody else has. It runs under memory.slow.
func (b *Block) destroy() {
	memory.mu.Lock()
	registrations := b.registered()
	for _, r := range registrations {
		r.unlistLocked()
	}
	memory.mu.Unlock()
	for _, r := range registrations {
		b.deregister(r.Slab)
	}
	if b.origin != adopted && !b.quarantined.Load() {
		mapped.Sub(int64(len(b.mem)))
		_ = mem.Unmap(b.mem) // a failure leaks it, and no more
	}
}

// deregister closes a registration of the block, and reports whether the device let go.
func (b *Block) deregister(s *mem.Slab) bool {
	if link.CloseHard(s) == nil {
		return true
	}
	b.Quarantine()
	return false
}

func (b *Block) registered() []*registration {
	if all := b.registrations.Load(); all != nil {
		return *all
	}
	return nil
}

func (b *Block) registrationIn(a *Arena) *registration {
	for _, r := range b.registered() {
		if r.arena == a {
			return r
		}
	}
	return nil
}

// Quarantine keeps a block that a device may still reach from being reused or unmapped.
func (b *Block) Quarantine() { b.quarantined.Store(true) }

// Quarantined reports whether a device may still reach the block. b may be nil.
func (b *Block) Quarantined() bool { return b != nil && b.quarantined.Load() }

// Pardon undoes Quarantine, for a test that has only pretended that a device held on.
func (b *Block) Pardon() { b.quarantined.Store(false) }
