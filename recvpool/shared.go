package recvpool

import (
	"fmt"
	"math"
	"sync"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

// A Shared pool is the only poster on an SRQ. It backs every credit of its members, so that an
// honest peer never finds the queue empty:
//
//	buffers >= promised to members + slack + possibly lost
//
// The slack covers buffers that are being delivered or wait for a batched repost.
//
// A QP that dies in mid-message may keep its receive for good: Soft-RoCE 6.12 never completes it,
// and other devices purge the completion. The pool finds such a buffer by order. QPs take receives in
// the order posted, so when one completes, every older one has been taken: it is overtaken. Each
// QP also completes in order, so an overtaken buffer is not with a member that has completed a
// younger one. Once that is true of every member, it was with a destroyed QP, and is free.
type Shared struct {
	srq      verbs.SRQ
	size     int
	capacity int
	batch    int
	slack    int
	stock    Stock // of the buffers for what members borrow

	mu        sync.Mutex
	buffers   []buffer
	vacant    []uint32 // the slots of those that have gone back to the stock
	own       int      // those of Add
	free      []uint32
	queue     []posting // from head on, what no QP is known to have taken, oldest first
	head      int
	overtaken []uint32
	wrs       []verbs.RecvWR
	serial    uint64 // of the latest posting
	newest    uint64 // highest serial completed
	members   map[*Member]struct{}
	promised  int
	lent      int // the borrowed part of promised
	// Each member that leaves may have lost one buffer, which shows only when it is overtaken.
	departures, cleared uint64
}

type buffer struct {
	mem      []byte
	lkey     uint32
	serial   uint64   // 0 unless the device owns it
	borrowed Borrowed // nil unless it is a stock's
}

type posting struct {
	slot   uint32
	serial uint64
}

// A Member is one QP's share of a [Shared] pool.
type Member struct {
	pool    *Shared
	current uint32 // the buffer being delivered; none once it is kept

	borrowed int // written under pool.mu, by the caller of Fit

	// Guarded by pool.mu.
	share      int
	past       uint64 // the QP holds no buffer with a serial up to this
	departures uint64 // the pool's count when the member joined
	received   bool
}

// NewShared makes an empty pool of buffers of size bytes for srq, which has room for capacity of
// them. At most pollers goroutines call Complete at a time.
func NewShared(srq verbs.SRQ, capacity, size, pollers int, stock Stock) *Shared {
	batch := max(1, min(16, capacity/16))
	return &Shared{
		srq: srq, size: size, capacity: capacity, batch: batch, slack: batch + pollers,
		stock: stock, members: make(map[*Member]struct{}),
	}
}

// Add cuts mem, registered under lkey for local writes, into buffers and posts them. The caller
// frees mem after closing the SRQ, whatever Add returns.
func (s *Shared) Add(mem []byte, lkey uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; len(mem) >= s.size && s.countLocked() < s.capacity; mem = mem[s.size:] {
		s.addLocked(buffer{mem: mem[:s.size:s.size], lkey: lkey})
		s.own++
	}
	return s.refillLocked()
}

// Room returns how many more buffers the SRQ can hold, beside the pool's own and those that it has borrowed.
func (s *Shared) Room() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.capacity - s.countLocked()
}

func (s *Shared) countLocked() int { return len(s.buffers) - len(s.vacant) }

func (s *Shared) addLocked(b buffer) {
	slot := uint32(len(s.buffers))
	if n := len(s.vacant); n > 0 {
		slot, s.vacant = s.vacant[n-1], s.vacant[:n-1]
		s.buffers[slot] = b
	} else {
		s.buffers = append(s.buffers, b)
	}
	s.free = append(s.free, slot)
}

// lendableLocked returns how many receives members could borrow. The pool's own buffers are not for that, or
// there would be none for a link that resumes.
func (s *Shared) lendableLocked() int { return min(s.spareLocked(), s.countLocked()-s.own-s.lent) }

// coverLocked takes buffers from the stock until there are n available, and returns how many of those there are.
func (s *Shared) coverLocked(n int, available func() int) int {
	for available() < n && s.countLocked() < s.capacity {
		b := s.stock()
		if b == nil {
			break
		}
		s.addLocked(buffer{mem: b.Bytes(), lkey: b.LKey(), borrowed: b})
	}
	if s.refillLocked() != nil { // the next completion meets the error again, and reports it
		return 0
	}
	return max(0, min(n, available()))
}

// Census returns how many buffers Add has given the pool, how many of them are left for new members (less
// than zero if it is short), and how many are overtaken and not yet back.
func (s *Shared) Census() (buffers, spare, overtaken int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.own, s.spareLocked() + s.lent - (s.countLocked() - s.own), len(s.overtaken)
}

func (s *Shared) spareLocked() int {
	return s.countLocked() - s.promised - s.slack - len(s.overtaken) - int(s.departures-s.cleared)
}

// Join promises share receives to a QP that is not connected yet. It returns nil if the pool is
// too small.
func (s *Shared) Join(share int) *Member {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.coverLocked(share, s.spareLocked) < share {
		return nil
	}
	m := &Member{pool: s, share: share, past: s.newest, departures: s.departures}
	s.members[m] = struct{}{}
	s.promised += share
	return m
}

// Fit moves what the member has borrowed towards a number, and returns the result. The peer holds no credit for any
// that it gives up. A posted receive cannot be withdrawn, so the stock gets its buffers as messages use them.
// The error is nil: one of the SRQ is reported by Complete.
func (m *Member) Fit(borrowed int) (int, error) {
	more := borrowed - m.borrowed
	if more == 0 {
		return borrowed, nil
	}
	s := m.pool
	s.mu.Lock()
	defer s.mu.Unlock()
	if more > 0 {
		more = s.coverLocked(more, s.lendableLocked)
	}
	m.share += more
	m.borrowed += more
	s.promised += more
	s.lent += more
	return m.borrowed, nil
}

// Leave ends the membership. The QP must be destroyed, and its completions handled or purged.
func (m *Member) Leave() error {
	s := m.pool
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.members, m)
	s.promised -= m.share
	s.lent -= m.borrowed
	if m.received { // an honest peer's first message is one packet, and cannot be cut
		s.departures++
	}
	return s.recoverLocked()
}

// Complete handles a completion on the QP of m, or with a nil m, on a QP that is no member. It
// passes a member's message to deliver, and takes the buffer back unless that calls [Member.Keep].
// The caller deals with a failed status. After an error the pool backs no credits.
func (s *Shared) Complete(wc *verbs.WC, m *Member, deliver func(msg []byte)) error {
	_, _, slot := epoch.Split(wc.ID)
	s.mu.Lock()
	if slot >= uint64(len(s.buffers)) || s.buffers[slot].serial == 0 ||
		wc.Status == verbs.StatusOK && int64(wc.Len) > int64(s.size) {
		s.mu.Unlock()
		return errLedger
	}
	mem := s.buffers[slot].mem
	s.retireLocked(uint32(slot), m)
	s.mu.Unlock()

	if m != nil && wc.Status == verbs.StatusOK {
		m.current = uint32(slot)
		deliver(mem[:wc.Len])
		if m.current == none {
			return nil
		}
	}
	return s.takeBack(uint32(slot))
}

// Keep is for deliver. It leaves the message where it is until Return, and returns its buffer's number.
// Meanwhile the buffer is part of the member's share, and backs no credit.
func (m *Member) Keep() (buffer uint32) {
	buffer, m.current = m.current, none
	return buffer
}

// Return takes back kept buffers, as it must before Leave. After an error the pool backs no credits.
func (m *Member) Return(buffers []uint32) error { return m.pool.takeBack(buffers...) }

func (s *Shared) takeBack(slots ...uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, slot := range slots {
		if b := &s.buffers[slot]; b.borrowed != nil && s.lendableLocked() > 0 {
			b.borrowed.Return()
			*b, s.vacant = buffer{}, append(s.vacant, slot)
		} else {
			s.free = append(s.free, slot)
		}
	}
	if len(s.free) < s.batch {
		return nil
	}
	return s.refillLocked()
}

// retireLocked takes a completed buffer out of the ledger, and notes what its turn proves.
func (s *Shared) retireLocked(slot uint32, m *Member) {
	serial := s.buffers[slot].serial
	s.buffers[slot].serial = 0
	if m != nil {
		m.past, m.received = serial, true
		// m took this buffer after those departures, so what they lost is now overtaken.
		s.cleared = max(s.cleared, m.departures)
	}
	if serial < s.newest {
		for i, o := range s.overtaken {
			if o == slot {
				s.overtaken = append(s.overtaken[:i], s.overtaken[i+1:]...)
				break
			}
		}
		return
	}
	s.newest = serial
	for ; s.queue[s.head].serial < serial; s.head++ {
		s.overtaken = append(s.overtaken, s.queue[s.head].slot)
	}
	s.head++
}

// Recover reposts the buffers that destroyed QPs provably kept. Call it now and then: an idle
// member delays the proof until it next receives.
func (s *Shared) Recover() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.recoverLocked()
}

func (s *Shared) recoverLocked() error {
	if len(s.overtaken) == 0 {
		return nil
	}
	oldest := s.buffers[s.overtaken[0]].serial
	past := uint64(math.MaxUint64)
	for m := range s.members {
		past = min(past, m.past)
		if past < oldest {
			return nil
		}
	}
	n := 0
	for ; n < len(s.overtaken) && s.buffers[s.overtaken[n]].serial <= past; n++ {
		s.buffers[s.overtaken[n]].serial = 0
	}
	s.free = append(s.free, s.overtaken[:n]...)
	s.overtaken = append(s.overtaken[:0], s.overtaken[n:]...)
	return s.refillLocked()
}

func (s *Shared) refillLocked() error {
	if len(s.free) == 0 {
		return nil
	}
	if s.head > len(s.queue)/2 {
		s.queue, s.head = append(s.queue[:0], s.queue[s.head:]...), 0
	}
	s.wrs = s.wrs[:0]
	for _, slot := range s.free {
		b := &s.buffers[slot]
		s.wrs = append(s.wrs, verbs.RecvWR{ID: epoch.ID(epoch.SharedRecv, 0, uint64(slot)), Buf: b.mem, LKey: b.lkey})
	}
	// Completions of these wait for mu, so the ledger may follow the post.
	n, err := s.srq.PostRecv(s.wrs)
	for _, slot := range s.free[:n] {
		s.serial++
		s.buffers[slot].serial = s.serial
		s.queue = append(s.queue, posting{slot, s.serial})
	}
	s.free = append(s.free[:0], s.free[n:]...)
	if err != nil {
		return fmt.Errorf("post shared receives: %w", err)
	}
	return nil
}
