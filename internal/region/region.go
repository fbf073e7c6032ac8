// Package region keeps the memory of bulk transfers: blocks that are mapped once and reused, users'
// Buffers, memory windows, and their registrations within the budget of pinned memory.
//
// A transfer holds the [Arena] of its link's domain, gets its blocks, and pins its areas on them for as long as the
// device works on them. Between xprt peers a transfer can fall back to frames, so it uses [Arena.TryPin], which never
// waits. RFC 8166 has no other way to move its data, so it waits in [Arena.Pin].
package region

import (
	"sync"
	"unsafe"

	"go.uber.org/atomic"
)

// memory is the state of all registrations in the process. It is global because they compete for one budget, and
// because a block outlives domains.
var memory struct {
	// slow is taken before mu. It is held while registering, deregistering and unmapping, so completion handlers
	// never take it.
	slow sync.Mutex

	mu               sync.Mutex
	arenas           map[*Arena]struct{}
	pinned           int64         // registered on devices that pin, in use or not
	forKeys          int64         // the part of pinned that TryPin has given out
	clients, servers side          // the part that Pin has, and who waits for more
	unpinned         chan struct{} // closed when a transfer ends; nil if nobody waits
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
	ClientBusy, ServerBusy int64 // pinned by Pin
	ForKeys                int64 // pinned by TryPin
	Waiting                int   // transfers that wait in Pin
}

// Snapshot returns the usage now.
func Snapshot() Usage {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return Usage{
		Arenas: len(memory.arenas), Pinned: memory.pinned, ClientBusy: memory.clients.busy, ServerBusy: memory.servers.busy,
		ForKeys: memory.forKeys, Waiting: memory.clients.waiters.Len() + memory.servers.waiters.Len(),
	}
}
