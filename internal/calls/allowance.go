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

func (s *Session) leastAllowance() int {
	if s.account.Crowded() {
		return crowdedAllowance
	}
	return usualAllowance
}

// openAllowance returns the first allowance, for the greeting.
func (s *Session) openAllowance() int {
	for _, n := range []int{s.leastAllowance(), crowdedAllowance} {
		if s.account.TryTake(n) {
			s.received = allowance{size: n, unspent: n}
			return n
		}
	}
	return 0
}

func (s *Session) closeAllowanceLocked() {
	s.account.Give(s.received.size)
	s.received = allowance{}
}

// spendLocked draws on this side's allowance, and reports whether n bytes were small enough and fitted.
func (s *Session) spendLocked(n int) bool {
	if n > min(s.spare, quota.Small) {
		return false
	}
	s.spare -= n
	return true
}

// chargeLocked counts n bytes that the peer has sent without a grant.
func (s *Session) chargeLocked(n int) error {
	if n > min(s.received.unspent, quota.Small) {
		return wire.Violation("it sends %d bytes without a grant, and was allowed %d", n, s.received.unspent)
	}
	s.received.unspent -= n
	return nil
}

// refundLocked frees the n bytes that a payload was charged.
func (s *Session) refundLocked(n int) {
	a := &s.received
	if a.freed += n; a.freed > 0 && a.freed >= a.size/4 {
		s.allowLocked()
	}
}

func (s *Session) allowLocked() {
	a := &s.received
	s.sendControlLocked(codec.CallFrame{Kind: codec.KindAllow, Count: uint32(a.freed)})
	a.unspent, a.freed = a.unspent+a.freed, 0
}

// growLocked is called when a payload is announced. If the payload is small, the allowance was too tight for it.
func (s *Session) growLocked(size int) {
	a := &s.received
	if more := 2 * size; size <= quota.Small && a.size+more <= codec.MaxCount && s.account.TryTake(more) {
		a.size, a.freed = a.size+more, a.freed+more
		s.allowLocked()
	}
}

// recallLocked asks for half of a grown allowance back. A peer that needs it soon has it again.
func (s *Session) recallLocked() {
	a := &s.received
	if n := min(a.size/2, a.size-s.leastAllowance()); n > 0 && !a.recalled {
		a.recalled = true
		s.allowLocked()
		s.sendControlLocked(codec.CallFrame{Kind: codec.KindRecall, Count: uint32(n)})
	}
}

func (s *Session) takeAllowanceLocked(f *codec.CallFrame) error {
	a, n := &s.received, int(f.Count)
	switch {
	case f.Kind == codec.KindAllow && n <= codec.MaxCount-s.spare:
		s.spare += n
	case f.Kind == codec.KindRecall:
		n = min(n, s.spare)
		s.spare -= n
		s.sendControlLocked(codec.CallFrame{Kind: codec.KindReturn, Count: uint32(n)})
	case f.Kind == codec.KindReturn && n <= a.unspent:
		a.size, a.unspent, a.recalled = a.size-n, a.unspent-n, false
		s.account.Give(n)
	default:
		return wire.Violation("it changes an allowance by %d bytes, which is out of range", n)
	}
	return nil
}
