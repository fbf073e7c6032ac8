package link

import (
	"errors"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// A link starts with the receives and send contexts of its shape. To fill a path it borrows more, within its fair
// share of a [mem.Quota], and gives them back when its protocol no longer wants them.

// InitialCredits returns how many receives back the link when it is connected.
func (l *Link) InitialCredits() int {
	if l.member != nil {
		return MinCredits
	}
	return l.buffers.shape.RecvDepth
}

// Receives returns how many the link has in all, posted or not.
func (l *Link) Receives() int { return l.InitialCredits() + int(l.borrowedReceives.Load()) }

// FitReceives moves the link towards want receives, and returns how many are posted: the most credits that the
// peer may hold. It holds granted now. Call it in a handler.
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

// FitLocked makes room for want more sends than are outstanding, as far as it can. With 0 it gives such room back.
// It reports whether the link has any. Call it in a handler.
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

// Deepen adds the shape's extra receives to the link's own, for a peer that needs one for each call. The caller holds
// no lock of the handlers. After an error the link has failed.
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
	l.poller.token.Lock()
	defer l.poller.token.Unlock()
	if err := l.Err(); err != nil { // its pool may be the next link's
		return errors.Join(err, CloseHard(extra))
	}
	l.extra = extra
	return l.buffers.pool.Extend(extra.Bytes(), extra.LKey(), l.buffers.shape.ExtraSize)
}
