package calls

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// What a peer is allowed at first, and keeps through a shortage. crowdedAllowance applies while very many peers hold memory.
const (
	usualAllowance   = 128 << 10
	crowdedAllowance = 4 << 10
)

// An allowance is the room that this side keeps for what the peer sends without a grant. All of it is charged to the
// quota. Nobody ever waits for it: a payload that does not fit is announced, as a large one is.
//
//	size = unspent + freed + what payloads hold
type allowance struct {
	size     int
	unspent  int // as far as the peer has been told
	freed    int // bytes that are free again, of which the peer has not been told
	recalled bool
}

func (t *Trunk) leastAllowance() int {
	if t.account.Crowded() {
		return crowdedAllowance
	}
	return usualAllowance
}

// openAllowance returns the first allowance, for the greeting.
func (t *Trunk) openAllowance() int {
	for _, n := range []int{t.leastAllowance(), crowdedAllowance} {
		if t.account.TryTake(n) {
			t.received = allowance{size: n, unspent: n}
			return n
		}
	}
	return 0
}

func (t *Trunk) closeAllowanceLocked() {
	t.account.Give(t.received.size)
	t.received = allowance{}
}

// spendLocked draws on this side's allowance, and reports whether n bytes were small enough and fitted.
func (t *Trunk) spendLocked(n int) bool {
	if n > min(t.spare, quota.Small) {
		return false
	}
	t.spare -= n
	return true
}

// chargeLocked counts n bytes that the peer has sent without a grant.
func (t *Trunk) chargeLocked(n int) error {
	if n > min(t.received.unspent, quota.Small) {
		return wire.Violation("it sends %d bytes without a grant, and was allowed %d", n, t.received.unspent)
	}
	t.received.unspent -= n
	return nil
}

// refundLocked frees the n bytes that a payload was charged.
func (t *Trunk) refundLocked(n int) {
	a := &t.received
	if a.freed += n; a.freed > 0 && a.freed >= a.size/4 {
		t.allowLocked()
	}
}

func (t *Trunk) allowLocked() {
	a := &t.received
	t.sendControlLocked(codec.CallFrame{Kind: codec.KindAllow, Count: uint32(a.freed)})
	a.unspent, a.freed = a.unspent+a.freed, 0
}

// growLocked is called when a payload is announced. If the payload is small, the allowance was too tight for it.
func (t *Trunk) growLocked(size int) {
	a := &t.received
	if more := 2 * size; size <= quota.Small && a.size+more <= codec.MaxCount && t.account.TryTake(more) {
		a.size, a.freed = a.size+more, a.freed+more
		t.allowLocked()
	}
}

// recallLocked asks for half of a grown allowance back. A peer that needs it soon has it again.
func (t *Trunk) recallLocked() {
	a := &t.received
	if n := min(a.size/2, a.size-t.leastAllowance()); n > 0 && !a.recalled {
		a.recalled = true
		t.allowLocked()
		t.sendControlLocked(codec.CallFrame{Kind: codec.KindRecall, Count: uint32(n)})
	}
}

func (t *Trunk) takeAllowanceLocked(f *codec.CallFrame) error {
	a, n := &t.received, int(f.Count)
	switch {
	case f.Kind == codec.KindAllow && n <= codec.MaxCount-t.spare:
		t.spare += n
	case f.Kind == codec.KindRecall:
		n = min(n, t.spare)
		t.spare -= n
		t.sendControlLocked(codec.CallFrame{Kind: codec.KindReturn, Count: uint32(n)})
	case f.Kind == codec.KindReturn && n <= a.unspent:
		a.size, a.unspent, a.recalled = a.size-n, a.unspent-n, false
		t.account.Give(n)
	default:
		return wire.Violation("it changes an allowance by %d bytes, which is out of range", n)
	}
	return nil
}
