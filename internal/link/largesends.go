package link

import (
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// largeSendLot is how many large send buffers are registered at a time: enough for one link at full speed.
const largeSendLot = 16

// largeSendLots returns how many lots a domain may add to its first, and their size: whole huge pages,
// unless memory is short.
func largeSendLots(s Shape, lean bool) (lots, size int) {
	size = largeSendLot * s.LargeSendSize
	if lean {
		return 1, size
	}
	return 32, (size + mem.HugePage - 1) / mem.HugePage * mem.HugePage
}

// largeSendStock sizes a domain's large send buffers: one lot from the first link on, and more while
// links go without. A link that gets none still moves, through its small buffers.
type largeSendStock struct {
	dom     *Domain
	buffers *sendctx.Buffers // nil if the protocol uses none
	slabs   []*mem.Slab      // guarded by dom.alloc
	zeros   verbs.SendWR     // a Send of MaxZeros bytes that nobody writes; set with the first lot
	starved atomic.Bool
	grown   bool // since the last trim; guarded by dom.alloc
}

func (b *largeSendStock) init(d *Domain) {
	b.dom = d
	if d.shape.LargeSendSize > 0 {
		b.buffers = sendctx.NewBuffers(d.shape.LargeSendSize, func() {
			if !b.starved.Load() && !b.starved.Swap(true) {
				d.nudge()
			}
		})
	}
}

// prime runs under dom.alloc.
func (b *largeSendStock) prime() error {
	if b.buffers == nil || len(b.slabs) > 0 {
		return nil
	}
	if err := b.grow(largeSendLot*b.dom.shape.LargeSendSize, MaxZeros); err != nil {
		return err
	}
	first := b.slabs[0]
	b.zeros = verbs.SendWR{Op: verbs.OpSend, Buf: first.Bytes()[len(first.Bytes())-MaxZeros:], LKey: first.LKey()}
	return nil
}

// grow registers a lot, with extra bytes behind it.
func (b *largeSendStock) grow(size, extra int) error {
	slab, err := b.dom.New(size+extra, 0)
	if err != nil {
		return err
	}
	b.slabs = append(b.slabs, slab)
	b.buffers.Add(slab.Bytes()[:size], slab.LKey())
	return nil
}

// relieve adds a lot if a link went without. If it cannot, starved stays set until the next trim,
// so that links do not keep asking.
func (b *largeSendStock) relieve() {
	if !b.starved.Load() || !b.dom.alloc.TryLock() {
		return
	}
	defer b.dom.alloc.Unlock()
	b.grown = true
	lots, size := largeSendLots(b.dom.shape, b.dom.lean)
	if len(b.slabs) <= lots && b.grow(size, 0) == nil {
		b.starved.Store(false)
	}
}

// trim frees the idle lots beyond the first, once a second has passed without a shortage.
func (b *largeSendStock) trim() {
	if !b.dom.alloc.TryLock() {
		return
	}
	defer b.dom.alloc.Unlock()
	for n := len(b.slabs); !b.grown && n > 1 && b.buffers.Remove(); n-- {
		closeSlabs(b.slabs[n-1:])
		b.slabs = b.slabs[:n-1]
	}
	b.grown = false
	b.starved.Store(false)
}
