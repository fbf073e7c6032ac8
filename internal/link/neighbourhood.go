package link

import (
	"math/rand/v2"

	"go.uber.org/atomic"
)

// A neighbourhood is a part of the process's waiters, with a few processors' share of them. It counts those
// that have been notified and do not run yet. While there are any, a spinner would likely be keeping a
// processor from them. One count for all would be exact, and written by every processor.
type neighbourhood struct {
	woken atomic.Int32
	_     [64]byte // a cache line of its own
}

const procsPerNeighbourhood = 4

var neighbourhoods struct {
	all   [64]neighbourhood
	inUse atomic.Uint32 // beyond the first
	next  atomic.Uint32
}

func sizeNeighbourhoods(procs int32) {
	neighbourhoods.inUse.Store(uint32(min(int(procs-1)/procsPerNeighbourhood, len(neighbourhoods.all)-1)))
}

func neighbourhoodAt(n uint32) *neighbourhood {
	return &neighbourhoods.all[n%(neighbourhoods.inUse.Load()+1)]
}

// nextNeighbourhood is for a poller and its waiters.
func nextNeighbourhood() *neighbourhood { return neighbourhoodAt(neighbourhoods.next.Inc()) }

// anyNeighbourhood is for a waiter that has no poller.
func anyNeighbourhood() *neighbourhood { return neighbourhoodAt(rand.Uint32()) } //nolint:gosec // only to spread them
