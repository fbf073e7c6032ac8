package link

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

// Borrow tries to double the link's share of an SRQ. Call it in a handler.
func (l *Link) Borrow() {
	share := int(l.share.Load())
	if l.member == nil || share >= sharedMax {
		return
	}
	want := min(share, sharedMax-share)
	got := l.member.Borrow(want)
	l.share.Add(int32(got))
	if lending := &l.poller.group.lending; got < want && lending.Load() == lendingLittle {
		lending.CompareAndSwap(lendingLittle, lendingWanted)
		l.dom.nudge()
	}
}

// Borrowed returns how far the link's share of an SRQ is above its reserve, less what it has lent.
func (l *Link) Borrowed() int { return max(0, int(l.share.Load()-l.loans.receives.Load())-MinCredits) }

// Repay gives back n borrowed receives, for which the peer holds no credit. Call it in a handler.
func (l *Link) Repay(n int) {
	if n > 0 {
		l.share.Sub(int32(n))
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
