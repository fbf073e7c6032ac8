package link

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// largeSendLot is how many large send buffers are registered at first: enough for one link on a short path.
const largeSendLot = 16

// largeSendLots returns how many lots a domain may add to its first, and their size: whole huge pages,
// unless memory is short.
func largeSendLots(s Shape, lean bool) (lots, size int) {
	size = largeSendLot * s.LargeSendSize
	if lean {
		return 1, size
	}
	return 32, wholeHugePages(size)
}

func wholeHugePages(size int) int { return (size + mem.HugePage - 1) / mem.HugePage * mem.HugePage }

// A stock is registered buffers of one size, which a domain's links borrow. It grows by a lot at a time while they
// go without, and frees the lots that are idle. A link that gets none still moves, through its own buffers.
type stock struct {
	dom     *Domain
	buffers *sendctx.Buffers // nil if the protocol uses none
	access  verbs.Access
	lotSize int // bytes
	maxLots int
	starved atomic.Bool
	awaited atomic.Bool // by a link that went without

	// Guarded by dom.alloc.
	slabs []*mem.Slab
	kept  int  // the lots that stay when they are idle: the first, if it was primed
	grown bool // since the last trim
}

func (d *Domain) newStock(size, lotSize, maxLots int, access verbs.Access) *stock {
	s := &stock{dom: d, access: access, lotSize: lotSize, maxLots: maxLots}
	if size > 0 {
		s.buffers = sendctx.NewBuffers(size, func() {
			if !s.starved.Load() && !s.starved.Swap(true) {
				nudge(d.wake)
			}
		})
	}
	return s
}

// prime registers the first lot, with extra bytes behind it. It runs under dom.alloc.
func (s *stock) prime(size, extra int) error {
	if s.buffers == nil || len(s.slabs) > 0 {
		return nil
	}
	s.kept = 1
	return s.grow(size, extra)
}

func (s *stock) grow(size, extra int) error {
	slab, err := s.dom.New(size+extra, s.access)
	if err != nil {
		return err
	}
	s.slabs = append(s.slabs, slab)
	s.buffers.Add(slab.Bytes()[:size], slab.LKey())
	return nil
}

// take is a [recvpool.Stock].
func (s *stock) take() recvpool.Borrowed {
	if b := s.buffers.Take(); b != nil {
		return b
	}
	return nil
}

// await has l's handler polled once the stock has more. The stock keeps no list, which would outlast the links in a long shortage.
func (s *stock) await(l *Link) {
	l.starved.Store(true)
	if !s.awaited.Swap(true) {
		nudge(s.dom.wake)
	}
}

// relieve adds a lot if a link went without, and lets those that wait try again. If it cannot, starved stays
// set until the next trim, so that links do not keep asking.
func (s *stock) relieve() {
	if s.starved.Load() && !s.addLot() || !s.awaited.Swap(false) {
		return
	}
	s.dom.eachLink(func(l *Link) {
		if l.starved.Swap(false) && !l.failed.Load() {
			l.handler.Polled()
		}
	})
}

func (s *stock) addLot() bool {
	if !s.dom.alloc.TryLock() {
		return false
	}
	defer s.dom.alloc.Unlock()
	s.grown = true
	if len(s.slabs) >= s.maxLots || s.grow(s.lotSize, 0) != nil {
		return false
	}
	s.starved.Store(false)
	return true
}

// trim frees the idle lots, once a second has passed without a shortage.
func (s *stock) trim() {
	if !s.dom.alloc.TryLock() {
		return
	}
	defer s.dom.alloc.Unlock()
	for i := len(s.slabs) - 1; i >= s.kept && !s.grown; i-- {
		if s.buffers.Remove(s.slabs[i].LKey()) {
			_ = CloseHard(s.slabs[i])
			s.slabs = slices.Delete(s.slabs, i, i+1)
		}
	}
	s.grown = false
	s.starved.Store(false)
}
