package link

import (
	"errors"
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// A link starts with the receives and send contexts of its shape. To fill a path it borrows more, within its fair
// share of a [mem.Quota], and gives them back when its protocol no longer wants them. Here the link borrows from
// its domain. What it lends to its protocol, the [LoanHolder], is in loans.go.

// InitialCredits returns how many receives back the link when it is connected.
func (l *Link) InitialCredits() int {
	if l.member != nil {
		return MinCredits
	}
	return l.buffers.shape.RecvDepth
}

// Receives returns how many the link has in all, posted or not.
func (l *Link) Receives() int { return l.InitialCredits() + int(l.borrowedReceives.Load()) }

// FitReceives moves the link towards want receives, and returns how many are posted, which is the most credits that the
// peer may hold. granted is how many it holds now. Call it in a handler.
func (l *Link) FitReceives(want, granted int) (posted int) {
	if held := int(l.borrowedReceives.Load()); (want > l.InitialCredits() || held > 0) && !l.failed.Load() {
		want = min(want, l.buffers.shape.MaxRecvDepth) - l.InitialCredits()
		l.borrowedReceives.Store(int32(l.borrow(held, want, granted)))
	}
	if l.member != nil {
		return l.Receives() - l.loans.queue.Len()
	}
	return l.buffers.pool.Posted()
}

// borrow moves what the link has borrowed from held towards want, and returns the result.
func (l *Link) borrow(held, want, granted int) int {
	quota, from, inUse := &l.poller.group.receives, l.dom.ownReceives, 0
	if l.member != nil {
		from, inUse = l.dom.sharedReceives, min(held, max(granted-MinCredits, 0)+l.loans.queue.Len())
	}
	share := quota.Resize(held, inUse, want)
	held, err := l.receivePool().Fit(share)
	if err != nil {
		l.Fail(err)
	}
	if held < share && from.starved.Load() {
		from.await(l)
	}
	return quota.Resize(share, held, held)
}

// FitLocked borrows send contexts, as far as it can, so that want more sends fit. With 0 it gives them back. It reports
// whether the link has any borrowed. Call it in a handler.
func (s *Sender) FitLocked(want int) (borrowed bool) {
	l, shape := s.link, &s.link.buffers.shape
	if l.failed.Load() {
		return false
	}
	depth, used := l.buffers.ring.Depth()
	switch held := l.borrowedSends; {
	case want > 0 && used+want > depth && depth < shape.MaxSendDepth:
		l.borrowedSends = l.dom.sends.Resize(held, held, min(2*(used+want), shape.MaxSendDepth)-shape.SendDepth)
	case want == 0 && used <= shape.SendDepth && !s.posting:
		l.borrowedSends = l.dom.sends.Resize(held, 0, 0)
	}
	if next := shape.SendDepth + l.borrowedSends; next != depth {
		l.buffers.ring.Resize(next)
	}
	return l.borrowedSends > 0
}

// repay gives back all that a link has borrowed. Its QP is destroyed.
func (l *Link) repay() {
	if l.member == nil {
		l.buffers.pool.Reclaim()
	}
	l.poller.group.receives.Resize(int(l.borrowedReceives.Swap(0)), 0, 0)
	l.dom.sends.Resize(l.borrowedSends, 0, 0)
}

// Deepen adds the shape's extra receives to the link's own, for a foreign peer, which needs one for each call. The
// caller holds no lock that a handler takes. After an error the link has failed.
func (l *Link) Deepen() error {
	s := l.buffers.shape
	if s.DeepDepth <= s.RecvDepth || !l.dom.TryHold() {
		return l.Err()
	}
	defer l.dom.Release()
	extra, err := l.dom.New((s.DeepDepth-s.RecvDepth)*s.ExtraSize, verbs.AccessLocalWrite)
	if err == nil {
		err = l.extend(extra)
	}
	if err != nil {
		l.Fail(err)
	}
	return err
}

func (l *Link) extend(extra *mem.Slab) error {
	l.poller.mu.Lock()
	defer l.poller.mu.Unlock()
	if err := l.Err(); err != nil { // the receive pool may have passed to the next link
		return errors.Join(err, CloseHard(extra))
	}
	l.extra = extra
	return l.buffers.pool.Extend(extra.Bytes(), extra.LKey(), l.buffers.shape.ExtraSize)
}

// firstLargeSends is how many large send buffers are registered at first: enough for one link on a short path.
const firstLargeSends = 16

// largeSendSlabs returns how many slabs of large send buffers a domain may add to its first, and their size. That is
// whole huge pages, unless memory is short.
func largeSendSlabs(s Shape, lowMemory bool) (slabs, size int) {
	size = firstLargeSends * s.LargeSendSize
	if lowMemory {
		return 1, size
	}
	return 32, wholeHugePages(size)
}

func wholeHugePages(size int) int { return (size + mem.HugePage - 1) / mem.HugePage * mem.HugePage }

// A bufferPool is registered buffers of one size, which a domain's links borrow. It grows by a slab at a time while it
// runs short, and frees the slabs that are idle. A link that gets no buffer still makes progress through its own.
type bufferPool struct {
	dom      *Domain
	buffers  *sendctx.Buffers // nil if the protocol uses none
	access   verbs.Access
	slabSize int // bytes
	maxSlabs int
	starved  atomic.Bool // the pool has run short
	awaited  atomic.Bool // a link waits for it to grow

	// Guarded by dom.alloc.
	slabs []*mem.Slab
	kept  int  // the slabs that stay when they are idle: the first, if it was primed
	grown bool // since the last trim
}

func (d *Domain) newBufferPool(size, slabSize, maxSlabs int, access verbs.Access) *bufferPool {
	p := &bufferPool{dom: d, access: access, slabSize: slabSize, maxSlabs: maxSlabs}
	if size > 0 {
		p.buffers = sendctx.NewBuffers(size, func() {
			if !p.starved.Load() && !p.starved.Swap(true) {
				Wake(d.wake)
			}
		})
	}
	return p
}

// prime registers the first slab, with extra bytes behind it. It runs under dom.alloc.
func (p *bufferPool) prime(size, extra int) error {
	if p.buffers == nil || len(p.slabs) > 0 {
		return nil
	}
	p.kept = 1
	return p.grow(size, extra)
}

func (p *bufferPool) grow(size, extra int) error {
	slab, err := p.dom.New(size+extra, p.access)
	if err != nil {
		return err
	}
	p.slabs = append(p.slabs, slab)
	p.buffers.Add(slab.Bytes()[:size], slab.LKey())
	return nil
}

// take lends a receive buffer to a [recvpool.Pool] or a [recvpool.Shared], or returns nil.
func (p *bufferPool) take() recvpool.Borrowed {
	if b := p.buffers.Take(); b != nil {
		return b
	}
	return nil
}

// await has l's Polled run once the pool has grown. The pool keeps no list of links, which would outlast them in a long
// shortage.
func (p *bufferPool) await(l *Link) {
	l.starved.Store(true)
	if !p.awaited.Swap(true) {
		Wake(p.dom.wake)
	}
}

// replenish adds a slab if the pool has run short, and lets the links that wait try again. If it cannot, starved stays
// set until the next trim, so that links do not keep asking.
func (p *bufferPool) replenish() {
	if p.starved.Load() && !p.addSlab() || !p.awaited.Swap(false) {
		return
	}
	p.dom.eachLink(func(l *Link) {
		if l.starved.Swap(false) && !l.failed.Load() {
			l.handler.Polled()
		}
	})
}

func (p *bufferPool) addSlab() bool {
	if !p.dom.alloc.TryLock() {
		return false
	}
	defer p.dom.alloc.Unlock()
	p.grown = true
	if len(p.slabs) >= p.maxSlabs || p.grow(p.slabSize, 0) != nil {
		return false
	}
	p.starved.Store(false)
	return true
}

// trim frees the idle slabs, once a second has passed without a shortage.
func (p *bufferPool) trim() {
	if !p.dom.alloc.TryLock() {
		return
	}
	defer p.dom.alloc.Unlock()
	for i := len(p.slabs) - 1; i >= p.kept && !p.grown; i-- {
		if p.buffers.Remove(p.slabs[i].LKey()) {
			_ = CloseHard(p.slabs[i])
			p.slabs = slices.Delete(p.slabs, i, i+1)
		}
	}
	p.grown = false
	p.starved.Store(false)
}
