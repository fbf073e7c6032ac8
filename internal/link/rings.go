package link

import (
	"math/bits"

	"github.com/goxprt/xprt/internal/mem"
)

// Most adapters pin the rings of their queues, and the kernel counts those against the same limit as
// registered memory. No driver tells their size, so these are mlx5's, which are the largest known.
const (
	sendSlotHead = 192 + 4 // room for a window's bind, and the length of inline data
	sendSlotUnit = 64
	recvSlot     = 16
	sharedSlot   = 32
	cqSlot       = 64
)

func powerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

func cqRing(size int) int { return powerOfTwo(size+1) * cqSlot }

// srqRing includes as many slots again, which the library keeps as a wait queue.
func srqRing(capacity int) int { return powerOfTwo(2*capacity+1) * sharedSlot }

// qpRings returns the size of both rings of a link's queue pair.
func (s Shape) qpRings(shared bool) int {
	units := (sendSlotHead + s.inline() + sendSlotUnit - 1) / sendSlotUnit
	size := powerOfTwo((s.SendDepth + 1) * units * sendSlotUnit)
	if !shared {
		size += powerOfTwo(max(s.recvQueue(), s.MaxRecvDepth+1)) * recvSlot
	}
	return size
}

// A ringCharge is what a queue's ring takes of the pinned budget.
type ringCharge int

// chargeRing takes size bytes from the budget if the device pins its rings.
func (d *Domain) chargeRing(size int) (ringCharge, error) {
	if !d.Attr.PinnedQueues {
		return 0, nil
	}
	if err := mem.Process.Take(size); err != nil {
		return 0, err
	}
	return ringCharge(size), nil
}

func (c ringCharge) release() { mem.Process.Release(int(c)) }
