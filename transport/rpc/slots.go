package rpc

import (
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/internal/wire"
)

// A slot runs one call at a time. An xprt client names its slots, so a slot can tell a resend from
// the next call and answer it without running it. A foreign client's call takes any free one.
type slot struct {
	index   int
	xid     uint32          // of the last call that began to run
	running *wire.Context   // that call's, until its handler returns
	kept    *result         // and then its result, until the next call, a release or an eviction
	placed  <-chan struct{} // closed when the last placement of its data has ended; may be nil

	// These start anew with each link.
	inlet    *inlet            // that brought the last message
	waiter   *rpcwire.Exchange // the message that is owed an answer
	placing  *wire.Context     // of its call, from the Placer until the handler
	parked   *task             // its call, while that waits for memory
	outgoing *result           // a reference to that answer, while it waits to be posted
	fetchBy  time.Time         // if the client was told to offer more room for kept: how long that is spared
}

func (s *slot) inUse() bool { return s.running != nil || s.waiter != nil || s.kept != nil }

// owes reports whether the slot's call has yet to be answered in full.
func (s *slot) owes() bool {
	return s.running != nil || s.waiter != nil || s.kept != nil && s.kept.rank&unsent != 0
}

func (s *slot) fetching() bool { return !s.fetchBy.IsZero() }

// evictable reports whether the slot keeps a reply that no client is fetching now.
func (s *slot) evictable() bool {
	return s.kept != nil && s.kept.charged > 0 && s.waiter == nil && !s.fetching()
}

func (s *slot) await(in *inlet, x *rpcwire.Exchange) { s.inlet, s.waiter, x.Slot = in, x, s.index }

func (s *slot) cancelPlacing() {
	if s.placing != nil {
		s.placing.Cancel()
		s.placing = nil
	}
}

func (s *slot) dropWaiter() {
	if s.outgoing != nil {
		s.outgoing.unrefLocked()
	}
	s.waiter, s.outgoing, s.fetchBy = nil, nil, time.Time{}
}

// A slotTable is one client's slots, and the account of the replies that they keep.
type slotTable struct {
	cache   *replyCache
	session session

	mu     *sync.Mutex // the peer's; it guards the rest, and the slots
	all    []*slot
	held   int64 // the charges of the kept replies
	spare  int64 // the charges of dropped ones, for the next, so that a call touches no shared counter
	absent bool  // so the kept ones count against the listener's limit too
}

func (t *slotTable) growLocked() *slot {
	s := &slot{index: len(t.all), xid: codec.SlotXID(len(t.all))}
	t.all = append(t.all, s)
	return s
}

// namedLocked returns the slot that xid names, if it is that of the slot's last call or its next.
func (t *slotTable) namedLocked(xid uint32, limit int) (*slot, error) {
	i := codec.XIDSlot(xid)
	if i >= limit {
		return nil, rpcwire.ProtocolError("the XID %#x is not in one of the %d slots", xid, limit)
	}
	for len(t.all) <= i {
		t.growLocked()
	}
	s := t.all[i]
	next := xid == codec.NextXID(s.xid) && s.running == nil
	if s.waiter != nil || xid != s.xid && !next {
		return nil, rpcwire.ProtocolError("the XID %#x is out of turn after %#x", xid, s.xid)
	}
	return s, nil
}

func (t *slotTable) anyFreeLocked() *slot {
	for _, s := range t.all {
		if !s.inUse() {
			return s
		}
	}
	return t.growLocked()
}

// admitLocked charges a new result to the cache, if there is room or it can make some. It may release mu meanwhile.
func (t *slotTable) admitLocked(res *result) {
	res.rank = unsent | uint64(link.Now())
	if n := res.size(); n <= t.spare {
		t.spare, res.charged = t.spare-n, n
		return
	}
	t.returnSpareLocked()
	t.mu.Unlock()
	defer t.mu.Lock()
	t.cache.admit(res)
}

func (t *slotTable) returnSpareLocked() {
	t.cache.used.Sub(t.spare)
	t.spare = 0
}

// leave takes the table of a peer that has ended out of the cache.
func (t *slotTable) leave() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.returnSpareLocked()
	t.cache.tables.Delete(t)
}

// keepLocked takes over a reference to res.
func (t *slotTable) keepLocked(s *slot, res *result) {
	s.kept = res
	t.chargeLocked(res.charged)
}

// forgetLocked drops the reply that s keeps, if any.
func (t *slotTable) forgetLocked(s *slot) {
	if res := s.kept; res != nil {
		t.spare += res.charged
		t.chargeLocked(-res.charged)
		s.kept, s.fetchBy, res.charged = nil, time.Time{}, 0
		res.unrefLocked()
	}
}

func (t *slotTable) chargeLocked(n int64) {
	t.held += n
	if t.absent {
		t.session.SetHeld(t.held)
	}
}

func (t *slotTable) attachLocked() {
	t.absent = false
	t.session.SetHeld(0)
}

// unwireLocked drops what only the slot's link was waiting for.
func (t *slotTable) unwireLocked(s *slot) {
	s.dropWaiter()
	s.cancelPlacing()
	s.inlet = nil
	if s.kept != nil && s.kept.charged == 0 {
		t.forgetLocked(s)
	}
}

// detachLocked follows the end of the last link.
func (t *slotTable) detachLocked() {
	t.absent = true
	t.session.SetHeld(t.held)
}

// expireFetchesLocked stops sparing the replies that the client has not come back for, and reports
// whether any is still spared.
func (t *slotTable) expireFetchesLocked() (more bool) {
	for _, s := range t.all {
		switch {
		case !s.fetching():
		case s.waiter != nil || time.Now().Before(s.fetchBy):
			more = true
		case s.kept.charged == 0:
			t.forgetLocked(s)
		default:
			s.fetchBy = time.Time{}
		}
	}
	return more
}
