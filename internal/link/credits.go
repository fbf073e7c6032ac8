package link

import (
	"errors"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// A link's share of an SRQ may grow to usualShare. While few links want that much it may grow further, up
// to a Conn's window and a little more.
const (
	heavyShare   = 24
	usualShare   = 48
	largestShare = 136
)

// PostedReceives returns how many messages the peer could send now without finding the queue empty: the
// most credits that it may hold. Call it in a handler or inside a batch.
func (l *Link) PostedReceives() int {
	if l.member != nil {
		return int(l.share.Load() - l.loans.receives.Load())
	}
	return l.buffers.pool.Posted()
}

// InitialCredits returns how many receives back the link when it is connected.
func (l *Link) InitialCredits() int {
	if l.member != nil {
		return MinCredits
	}
	return l.buffers.shape.RecvDepth
}

// fairShare leaves one more heavy link about as much as the others have.
func (l *Link) fairShare() int {
	heavy := int(l.poller.group.heavy.Load())
	return max(usualShare, min(largestShare, l.dom.lendable()/(heavy+1)+2*receiveReserve))
}

func (l *Link) changeShare(by int) {
	now := int(l.share.Add(int32(by)))
	switch was := now - by; {
	case was < heavyShare && now >= heavyShare:
		l.poller.group.heavy.Inc()
	case was >= heavyShare && now < heavyShare:
		l.poller.group.heavy.Dec()
	}
}

// Borrow tries to double the link's share of an SRQ. Call it in a handler.
func (l *Link) Borrow() {
	if l.member == nil {
		return
	}
	share := int(l.share.Load())
	want := min(share, l.fairShare()-share)
	if want <= 0 {
		return
	}
	got := l.member.Borrow(want)
	l.changeShare(got)
	if lending := &l.poller.group.lending; got < want && lending.Load() == lendingLittle {
		lending.CompareAndSwap(lendingLittle, lendingWanted)
		l.dom.nudge()
	}
}

// Borrowed returns how far the link's share of an SRQ is above its reserve, less what it has lent.
func (l *Link) Borrowed() int { return max(0, int(l.share.Load()-l.loans.receives.Load())-MinCredits) }

// Excess returns how much of that it should repay even though it is busy, since others have become so.
func (l *Link) Excess() int {
	share := int(l.share.Load())
	if share <= usualShare {
		return 0
	}
	return max(0, min(share-l.fairShare(), l.Borrowed()))
}

// Repay gives back n borrowed receives, for which the peer holds no credit. Call it in a handler.
func (l *Link) Repay(n int) {
	if n > 0 {
		l.changeShare(-n)
		l.member.Repay(n)
	}
}

// Receives returns how many the link has in all, posted or not.
func (l *Link) Receives() int {
	if l.member != nil {
		return int(l.share.Load())
	}
	return l.buffers.shape.RecvDepth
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
