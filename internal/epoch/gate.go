// Package epoch provides the gate that orders posting against draining, and the work request ids
// that carry its epochs.
//
// A flag tested before a post leaves room for a drain between the test and the post. So a post
// happens inside a read section, and a drain first waits out a grace period, as with RCU.
package epoch

import (
	"context"

	"go.uber.org/atomic"
)

// The gate's word: the epoch in the high half, then the open bit, then the count of readers.
const (
	open    = 1 << 31
	readers = open - 1
)

// A Gate admits readers of one epoch. The zero Gate is closed. One goroutine at a time may call
// Close and Reopen.
type Gate struct {
	word atomic.Uint64
	left chan struct{} // the last reader to leave a closed gate wakes Close
}

// Enter starts a read section, unless the gate is closed or in another epoch. It neither blocks
// nor allocates. A refused caller leaves no trace, so it cannot delay Close.
func (g *Gate) Enter(epoch uint32) bool {
	for {
		w := g.word.Load()
		if w&^readers != uint64(epoch)<<32|open {
			return false
		}
		if g.word.CompareAndSwap(w, w+1) {
			return true
		}
	}
}

// Exit ends a read section.
func (g *Gate) Exit() {
	if uint32(g.word.Dec()) == 0 {
		g.wake()
	}
}

// Entered reports whether a read section is in progress.
func (g *Gate) Entered() bool { return g.word.Load()&readers != 0 }

func (g *Gate) wake() {
	select {
	case g.left <- struct{}{}:
	default:
	}
}

// Close refuses new readers and waits for those inside. If ctx ends first, the gate stays closed
// and Close may be called again.
func (g *Gate) Close(ctx context.Context) error {
	for w := g.word.Load(); !g.word.CompareAndSwap(w, w&^open); {
		w = g.word.Load()
	}
	for g.word.Load()&readers != 0 {
		select {
		case <-g.left:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Reopen starts the given epoch, which must differ from the recent ones. The last Close, if any,
// must have returned nil.
func (g *Gate) Reopen(epoch uint32) {
	if uint32(g.word.Load()) != 0 {
		panic("epoch: Reopen of a gate that is open or has readers")
	}
	if g.left == nil {
		g.left = make(chan struct{}, 1)
	}
	g.word.Store(uint64(epoch)<<32 | open)
}
