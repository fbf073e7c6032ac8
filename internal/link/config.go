package link

import (
	"math"
	"math/bits"
	"runtime"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

// MinCredits is the fewest receives that back a link: one for data, one for the credit that is
// kept to return credits, and one so that returning credits does not itself call for a return.
const MinCredits = 3

const (
	// The most that is sent inline, if the device agrees. Inline room enlarges every entry of a send queue.
	maxInline       = 512
	lowMemoryInline = 220
	// A domain may spread its links over one CQ for each pinnedPerCQ of the pinned-memory budget.
	pinnedPerCQ = 4 << 20
	// lowMemoryLimit is the pinned-memory budget below which links use Config.LowMemory.
	lowMemoryLimit = 256 << 20

	sharedSize      = 8 << 10 // the size of an SRQ's buffers
	sharedSmallSend = 128     // SmallSendSize on an SRQ, where idle links must be cheap

	// maxBorrowed is the depth to which a link's queues may grow. On an adapter, where depth takes pinned memory, only
	// the receive queue grows, to adapterRecvDepth. That fits the page that it takes anyway.
	maxBorrowed      = 4096
	adapterRecvDepth = 63
	// ownReceivesQuota is the bytes that a domain's links may borrow for receive queues of their own.
	ownReceivesQuota = 128 << 20
)

// Sharing says when accepted links take their receives from an SRQ.
type Sharing uint8

// Choices of [Sharing]. A device without SRQs never shares.
const (
	ShareAuto   Sharing = iota // once several links have pools of their own
	ShareAlways                // from the first link
	ShareNever
)

// A Shape is the sizes of a link.
type Shape struct {
	RecvDepth     int
	RecvSize      int
	RecvBatch     int // receives are reposted once this many are free
	SendDepth     int
	SmallSendSize int // the size of the link's own send buffers, of which it has SendDepth
	LargeSendSize int // the size of the send buffers that links borrow; 0 for none

	// The depths that the queues may grow to. A protocol states what it can use, and the device may lower that.
	MaxRecvDepth, MaxSendDepth int

	// [Link.Deepen] adds receives of ExtraSize until the link has DeepDepth.
	DeepDepth, ExtraSize int

	maxInline int
}

// onSRQ returns the shape of a link whose receives are shared.
func (s Shape) onSRQ() Shape {
	s.RecvSize, s.SmallSendSize, s.maxInline = min(s.RecvSize, sharedSize), min(s.SmallSendSize, sharedSmallSend), lowMemoryInline
	s.MaxRecvDepth = maxBorrowed
	return s
}

// freeQueues reports whether a deep queue costs no more than a shallow one, as on the software device.
func freeQueues(attr verbs.DeviceAttr) bool { return !attr.Pinned && !attr.PinnedQueues }

// quotas returns how many receives a domain's links may borrow for their own queues, and how many send contexts.
// Each of its CQs has room for them all.
func (s Shape) quotas(attr verbs.DeviceAttr) (receives, sends int) {
	if s.MaxRecvDepth > s.RecvDepth {
		limit := ownReceivesQuota
		if attr.Pinned {
			limit = lowMemoryLimit / 8
		}
		receives = min(limit/s.RecvSize, maxBorrowed)
	}
	if s.MaxSendDepth > s.SendDepth {
		sends = attr.MaxCQE / 8
	}
	return receives, sends
}

// Config is what the links of one [Resources] have in common.
type Config struct {
	Shape     Shape
	LowMemory Shape // replaces Shape where little memory may be pinned

	// Private resources are for one peer's links, one at a time. So no other peer can use their keys.
	Private bool

	Sharing      Sharing
	Polling      Polling
	DrainTimeout time.Duration
	KeepAlive    time.Duration // silence before a ping; not positive for no keepalives
	PeerTimeout  time.Duration // silence before the link fails
}

func (c *Config) tick() time.Duration {
	if c.KeepAlive <= 0 {
		return time.Second
	}
	return max(time.Millisecond, min(time.Second, c.KeepAlive/2))
}

func lowMemory(attr verbs.DeviceAttr) bool {
	return attr.Pinned && mem.Process.Limit() < lowMemoryLimit
}

// maxCQs returns how many CQs a domain may spread its links over. It makes more only when those are full.
func (c *Config) maxCQs(attr verbs.DeviceAttr) int {
	if c.Private {
		return 1
	}
	if !attr.Pinned {
		return math.MaxInt32
	}
	return int(max(firstPollers, min(mem.Process.Limit()/pinnedPerCQ, math.MaxInt32)))
}

// shape fits the configured shape to a device.
func (c *Config) shape(attr verbs.DeviceAttr) Shape {
	s := c.Shape
	s.maxInline = maxInline
	if lowMemory(attr) {
		s = c.LowMemory
		s.maxInline = lowMemoryInline
	}
	most := MaxDepth(attr)
	if s.RecvDepth > most {
		s.RecvDepth, s.RecvBatch = most, min(s.RecvBatch, max(1, most/4))
	}
	s.SendDepth, s.DeepDepth = min(s.SendDepth, most), min(s.DeepDepth, most)
	recvs, sends := min(most, maxBorrowed), min(most, maxBorrowed)
	switch {
	case c.Private || lowMemory(attr) || attr.MaxCQE < 16*maxBorrowed:
		recvs, sends = 0, 0
	case !freeQueues(attr):
		recvs, sends = min(most, adapterRecvDepth), 0
	}
	s.MaxRecvDepth = max(s.RecvDepth, min(s.MaxRecvDepth, recvs))
	s.MaxSendDepth = max(s.SendDepth, min(s.MaxSendDepth, sends))
	return s
}

// MaxDepth returns the deepest queue that a link can have on a device. Each queue keeps an entry for
// its sentinel, and a flush puts both queues in one CQ.
func MaxDepth(attr verbs.DeviceAttr) int { return min(attr.MaxQPWR, attr.MaxCQE/2) - 1 }

// entries returns how many completions a flush of the link's own queues can add to its CQ.
func (s Shape) entries(shared bool) int {
	if shared {
		return s.SendDepth + 1
	}
	return s.SendDepth + 1 + s.recvQueue()
}

// recvQueue returns the depth of the link's own receive queue, with room for the sentinel.
func (s Shape) recvQueue() int { return max(s.RecvDepth, s.DeepDepth) + 1 }

func (s Shape) inline() int { return min(s.SmallSendSize, s.maxInline) }

// bytes returns the size of the link's own registration.
func (s Shape) bytes(shared bool) int {
	if shared {
		return s.SendDepth * s.SmallSendSize
	}
	return s.SendDepth*s.SmallSendSize + recvpool.Size(s.RecvDepth, s.RecvSize)
}

// Pinned returns the memory that dialed links pin on a device that pins its rings too: the most that the first few
// dozen have in common, and what each adds.
func (c *Config) Pinned() (common, each int64) {
	attr := verbs.DeviceAttr{Pinned: true, MaxQPWR: 1 << 15, MaxCQE: 1 << 16}
	s := c.shape(attr)
	borrowed, _ := s.quotas(attr)
	slabs, later := largeSendSlabs(s, lowMemory(attr))
	bulk := mem.Pages(firstLargeSends*s.LargeSendSize) + int64(slabs)*mem.Pages(later)
	cqs := int64(min(runtime.GOMAXPROCS(0), c.maxCQs(attr))) * mem.Pages(cqRing(max(firstRoom, s.entries(false))+borrowed))
	return bulk + mem.Pages(MaxZeros) + cqs, mem.Pages(s.bytes(false)) + mem.Pages(s.qpRings(false))
}

// Most adapters pin the rings of their queues, and the kernel counts those against the same limit as
// registered memory. No driver tells their size, so these are mlx5's, which are the largest known.
const (
	sendEntryHead = 192 + 4 // room for a window's bind, and the length of inline data
	sendEntryUnit = 64
	recvEntry     = 16
	srqEntry      = 32
	cqEntry       = 64
)

func powerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

func cqRing(size int) int { return powerOfTwo(size+1) * cqEntry }

// srqRing includes as many entries again, which the library keeps as a wait queue.
func srqRing(capacity int) int { return powerOfTwo(2*capacity+1) * srqEntry }

// qpRings returns the size of both rings of a link's queue pair.
func (s Shape) qpRings(shared bool) int {
	units := (sendEntryHead + s.inline() + sendEntryUnit - 1) / sendEntryUnit
	size := powerOfTwo((s.SendDepth + 1) * units * sendEntryUnit)
	if !shared {
		size += powerOfTwo(max(s.recvQueue(), s.MaxRecvDepth+1)) * recvEntry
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
