// Package region keeps the memory of bulk transfers: blocks that are mapped once and reused, users'
// Buffers, memory windows, and the shares of the pinned budget that transfers wait for.
//
// A transfer holds the [Arena] of its link's domain, gets its blocks, and pins its claims on them
// for as long as the device works on them.
package region

import (
	"sync"
	"unsafe"

	"go.uber.org/atomic"
)

// memory has the locks of all registrations. They are one family because they compete for one budget, and
// because a block outlives domains.
var memory struct {
	// slow comes first. It serialises registering, deregistering and unmapping,
	// so handlers never take it.
	slow sync.Mutex

	mu       sync.Mutex
	arenas   map[*Arena]struct{}
	pinned   int64         // registered on devices that pin, in use or not
	kept     int64         // of that, for keys
	unpinned chan struct{} // closed when a transfer ends; nil if nobody waits
}

// mapped counts the bytes of all blocks, registered or not.
var mapped atomic.Int64

// Address returns where p starts.
func Address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// Mapped returns the bytes of all blocks and Buffers in the process.
func Mapped() int64 { return mapped.Load() }

// Usage is the state of the process's bulk memory.
type Usage struct {
	Arenas                 int
	Pinned                 int64 // in use or not
	ClientBusy, ServerBusy int64 // pinned for transfers in progress
	Kept                   int64 // pinned for keys
	Waiting                int   // transfers in line for memory
}

// Snapshot returns the usage now.
func Snapshot() Usage {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return Usage{
		Arenas: len(memory.arenas), Pinned: memory.pinned, ClientBusy: Clients.busy, ServerBusy: Servers.busy,
		Kept: memory.kept, Waiting: Clients.line.Len() + Servers.line.Len(),
	}
}
