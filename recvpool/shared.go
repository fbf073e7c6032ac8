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
	allocate Allocator // for what members borrow

	mu sync.Mutex
	table
	own       int // how many of the buffers came from Add
	free      []uint32
	queue     []posting // from head on, the postings that no QP is known to have taken, oldest first
	head      int
	overtaken []uint32
	wrs       []verbs.RecvWR
	serial    uint64 // of the latest posting
	newest    uint64 // highest serial completed
	members   map[*Member]struct{}
	promised  int
	borrowed  int // the borrowed part of promised
	// Each member that leaves may have lost one buffer, which shows only when it is overtaken.
	departures, cleared uint64
}

type posting struct {
	number uint32
	serial uint64
}

// A Member is one QP's part of a [Shared] pool.
type Member struct {
	pool    *Shared
	current uint32 // the buffer being delivered; none once it is kept

	borrowed int // written under pool.mu, by the caller of Fit

	// Guarded by pool.mu.
	promised   int
	past       uint64 // the QP holds no buffer with a serial up to this
	departures uint64 // the pool's count when the member joined
	received   bool
}

// NewShared makes an empty pool of buffers of size bytes for srq, which has room for capacity of
// them. At most pollers goroutines call Complete at a time.
func NewShared(srq verbs.SRQ, capacity, size, pollers int, allocate Allocator) *Shared {
	batch := max(1, min(16, capacity/16))
	return &Shared{
		srq: srq, size: size, capacity: capacity, batch: batch, slack: batch + pollers,
		allocate: allocate, members: make(map[*Member]struct{}),
	}
}

// Add cuts mem, registered under lkey for local writes, into buffers and posts them. The caller
// frees mem after closing the SRQ, whatever Add returns.
func (s *Shared) Add(mem []byte, lkey uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for ; len(mem) >= s.size && s.count() < s.capacity; mem = mem[s.size:] {
		s.addLocked(buffer{mem: mem[:s.size:s.size], lkey: lkey})
		s.own++
	}
	return s.refillLocked()
}

// Room returns how many more buffers the SRQ can hold, beside the pool's own and those that it has borrowed.
func (s *Shared) Room() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.capacity - s.count()
}

func (s *Shared) addLocked(b buffer) { s.free = append(s.free, s.add(b)) }

// borrowableLocked returns how many receives members could borrow. The pool's own buffers are not for that, or there
// would be none for a link that resumes.
func (s *Shared) borrowableLocked() int { return min(s.spareLocked(), s.count()-s.own-s.borrowed) }

// coverLocked adds buffers from the Allocator until available reaches n, and returns how many of the n there are.
func (s *Shared) coverLocked(n int, available func() int) int {
	for available() < n && s.count() < s.capacity {
		b := s.allocate()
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

// Counts returns how many buffers Add has given the pool, how many of them are left for new members (less
// than zero if it is short), and how many are overtaken and not yet back.
func (s *Shared) Counts() (buffers, spare, overtaken int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.own, s.spareLocked() + s.borrowed - (s.count() - s.own), len(s.overtaken)
}

func (s *Shared) spareLocked() int {
	return s.count() - s.promised - s.slack - len(s.overtaken) - int(s.departures-s.cleared)
}

// Join promises n receives to a QP that is not connected yet. It returns nil if the pool is
// too small.
func (s *Shared) Join(n int) *Member {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.coverLocked(n, s.spareLocked) < n {
		return nil
	}
	m := &Member{pool: s, promised: n, past: s.newest, departures: s.departures}
	s.members[m] = struct{}{}
	s.promised += n
	return m
}

// Fit moves the number of receives that the member has borrowed towards borrowed, and returns the result. The peer must
// hold no credit for any that it gives up. A posted receive cannot be withdrawn, so buffers go back to the Allocator
// only as messages use them. The error is always nil, since Complete reports a failure of the SRQ.
func (m *Member) Fit(borrowed int) (int, error) {
	more := borrowed - m.borrowed
	if more == 0 {
		return borrowed, nil
	}
	s := m.pool
	s.mu.Lock()
	defer s.mu.Unlock()
	if more > 0 {
		more = s.coverLocked(more, s.borrowableLocked)
	}
	m.promised += more
	m.borrowed += more
	s.promised += more
	s.borrowed += more
	return m.borrowed, nil
}

// Leave ends the membership. The QP must be destroyed, and its completions handled or purged.
func (m *Member) Leave() error {
	s := m.pool
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.members, m)
	s.promised -= m.promised
	s.borrowed -= m.borrowed
	if m.received { // an honest peer's first message is one packet, and cannot be cut
		s.departures++
	}
	return s.recoverLocked()
}

// Complete handles a completion on the QP of m, or with a nil m, on a QP that is no member. It
// passes a member's message to deliver, and takes the buffer back unless that calls [Member.Keep].
// The caller deals with a failed status. After an error the pool backs no credits.
func (s *Shared) Complete(wc *verbs.WC, m *Member, deliver func(msg []byte)) error {
	_, _, number := epoch.Split(wc.ID)
	s.mu.Lock()
	if number >= uint64(len(s.buffers)) || s.buffers[number].serial == 0 ||
		wc.Status == verbs.StatusOK && int64(wc.Len) > int64(s.size) {
		s.mu.Unlock()
		return errLedger
	}
	mem := s.buffers[number].mem
	s.retireLocked(uint32(number), m)
	s.mu.Unlock()

	if m != nil && wc.Status == verbs.StatusOK {
		m.current = uint32(number)
		deliver(mem[:wc.Len])
		if m.current == none {
			return nil
		}
	}
	return s.takeBack(uint32(number))
}

// Keep is for deliver. It leaves the message where it is until Return, and returns its buffer's number.
// Meanwhile the buffer is one of those promised to the member, and backs no credit.
func (m *Member) Keep() (buffer uint32) {
	buffer, m.current = m.current, none
	return buffer
}

// Return takes back kept buffers, as it must before Leave. After an error the pool backs no credits.
func (m *Member) Return(buffers []uint32) error { return m.pool.takeBack(buffers...) }

func (s *Shared) takeBack(numbers ...uint32) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, number := range numbers {
		if s.buffers[number].borrowed != nil && s.borrowableLocked() > 0 {
			s.giveBack(number)
		} else {
			s.free = append(s.free, number)
		}
	}
	if len(s.free) < s.batch {
		return nil
	}
	return s.refillLocked()
}

// retireLocked takes a completed buffer out of the ledger, and notes the buffers that it has overtaken.
func (s *Shared) retireLocked(number uint32, m *Member) {
	serial := s.buffers[number].serial
	s.buffers[number].serial = 0
	if m != nil {
		m.past, m.received = serial, true
		// m took this buffer after those departures, so what they lost is now overtaken.
		s.cleared = max(s.cleared, m.departures)
	}
	if serial < s.newest {
		for i, o := range s.overtaken {
			if o == number {
				s.overtaken = append(s.overtaken[:i], s.overtaken[i+1:]...)
				break
			}
		}
		return
	}
	s.newest = serial
	for ; s.queue[s.head].serial < serial; s.head++ {
		s.overtaken = append(s.overtaken, s.queue[s.head].number)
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
	for _, number := range s.free {
		b := &s.buffers[number]
		s.wrs = append(s.wrs, verbs.RecvWR{ID: epoch.ID(epoch.SharedRecv, 0, uint64(number)), Buf: b.mem, LKey: b.lkey})
	}
	// Completions of these wait for mu, so the ledger may follow the post.
	n, err := s.srq.PostRecv(s.wrs)
	for _, number := range s.free[:n] {
		s.serial++
		s.buffers[number].serial = s.serial
		s.queue = append(s.queue, posting{number, s.serial})
	}
	s.free = append(s.free[:0], s.free[n:]...)
	if err != nil {
		return fmt.Errorf("post shared receives: %w", err)
	}
	return nil
}
