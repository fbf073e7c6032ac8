package link

import (
	"math"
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
	// These are the most that is sent inline, if the device agrees. That makes every slot of a send
	// queue larger, so it is less for links that must be small.
	maxInline  = 512
	leanInline = 220
	// laneBudget is how much of the pinned-memory budget allows for one more lane.
	laneBudget = 4 << 20
	// leanLimit is the pinned-memory budget below which links use Config.Lean.
	leanLimit = 256 << 20

	sharedSize = 8 << 10 // an SRQ's buffers
	sharedCell = 128     // CellSize on an SRQ, where idle links must be cheap

	// maxBorrowed is the depth to which a link's queues may grow. Where they take memory, only the receive queue grows,
	// to adapterRecvDepth, which fits the page that it takes anyway.
	maxBorrowed      = 4096
	adapterRecvDepth = 63
	// ownBudget is the bytes that a domain's links may borrow for receive queues of their own.
	ownBudget = 128 << 20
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
	CellSize      int // the send buffer that each send context owns
	LargeSendSize int // the send buffers that links borrow; 0 for none

	// A protocol that borrows sets these to the most that it can use. A link's shape has what it may grow to.
	MaxRecvDepth, MaxSendDepth int

	// [Link.Deepen] adds receives of ExtraSize until the link has DeepDepth.
	DeepDepth, ExtraSize int

	maxInline int
}

// onSRQ returns the shape of a link whose receives are shared.
func (s Shape) onSRQ() Shape {
	s.RecvSize, s.CellSize, s.maxInline = min(s.RecvSize, sharedSize), min(s.CellSize, sharedCell), leanInline
	s.MaxRecvDepth = maxBorrowed
	return s
}

// freeQueues reports whether a deep queue costs no more than a shallow one, as on the software device.
func freeQueues(attr verbs.DeviceAttr) bool { return !attr.Pinned && !attr.PinnedQueues }

// quotas returns how many receives a domain's links may borrow for their own queues, and how many send contexts.
// Each of its CQs has room for them all.
func (s Shape) quotas(attr verbs.DeviceAttr) (receives, sends int) {
	if s.MaxRecvDepth > s.RecvDepth {
		budget := ownBudget
		if attr.Pinned {
			budget = leanLimit / 8
		}
		receives = min(budget/s.RecvSize, maxBorrowed)
	}
	if s.MaxSendDepth > s.SendDepth {
		sends = attr.MaxCQE / 8
	}
	return receives, sends
}

// Config is what the links of one [Resources] have in common.
type Config struct {
	Shape Shape
	Lean  Shape // replaces Shape where memory is pinned and the budget is small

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

func lean(attr verbs.DeviceAttr) bool {
	return attr.Pinned && mem.Process.Limit() < leanLimit
}

// maxLanes returns how many CQs a domain may make only to spread its links.
func (c *Config) maxLanes(attr verbs.DeviceAttr) int {
	if c.Private {
		return 1
	}
	if !attr.Pinned {
		return math.MaxInt32
	}
	return int(max(firstPollers, min(mem.Process.Limit()/laneBudget, math.MaxInt32)))
}

// shape fits the configured shape to a device.
func (c *Config) shape(attr verbs.DeviceAttr) Shape {
	s := c.Shape
	s.maxInline = maxInline
	if lean(attr) {
		s = c.Lean
		s.maxInline = leanInline
	}
	most := MaxDepth(attr)
	if s.RecvDepth > most {
		s.RecvDepth, s.RecvBatch = most, min(s.RecvBatch, max(1, most/4))
	}
	s.SendDepth, s.DeepDepth = min(s.SendDepth, most), min(s.DeepDepth, most)
	recvs, sends := min(most, maxBorrowed), min(most, maxBorrowed)
	switch {
	case c.Private || lean(attr) || attr.MaxCQE < 16*maxBorrowed:
		recvs, sends = 0, 0
	case !freeQueues(attr):
		recvs, sends = min(most, adapterRecvDepth), 0
	}
	s.MaxRecvDepth = max(s.RecvDepth, min(s.MaxRecvDepth, recvs))
	s.MaxSendDepth = max(s.SendDepth, min(s.MaxSendDepth, sends))
	return s
}

// MaxDepth returns the deepest queue that a link can have on a device. Each queue keeps a slot for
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

func (s Shape) inline() int { return min(s.CellSize, s.maxInline) }

// bytes returns the size of the link's own registration.
func (s Shape) bytes(shared bool) int {
	if shared {
		return s.SendDepth * s.CellSize
	}
	return s.SendDepth*s.CellSize + recvpool.Size(s.RecvDepth, s.RecvSize)
}

// Pinned returns the memory that dialed links pin on a device that pins its rings too: the most that
// the first few dozen share, and what each adds.
func (c *Config) Pinned() (common, each int64) {
	attr := verbs.DeviceAttr{Pinned: true, MaxQPWR: 1 << 15, MaxCQE: 1 << 16}
	s := c.shape(attr)
	borrowed, _ := s.quotas(attr)
	lots, later := largeSendLots(s, lean(attr))
	bulk := mem.Pages(largeSendLot*s.LargeSendSize) + int64(lots)*mem.Pages(later)
	cqs := int64(min(runtime.GOMAXPROCS(0), c.maxLanes(attr))) * mem.Pages(cqRing(max(firstRoom, s.entries(false))+borrowed))
	return bulk + mem.Pages(MaxZeros) + cqs, mem.Pages(s.bytes(false)) + mem.Pages(s.qpRings(false))
}
