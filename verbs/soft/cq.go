package soft

import (
	"fmt"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const cqName = "completion queue"

// A completion is a WC together with the work queue entries that polling it frees.
type completion struct {
	wc   verbs.WC
	qp   *qp
	upto uint32 // polling it frees its work queue's entries up to this position
	recv bool
}

// A cqe is one entry of a completion queue. It fills one cache line, so that a completion moves only
// that line from the producer's core to the poller's.
type cqe struct {
	stamp atomic.Uint64 // its position plus one; stored last, to publish the entry
	completion
	_ [16]byte
}

// A cqRing holds the completions from position start until the start of the next, larger ring.
type cqRing struct {
	entries []cqe
	start   uint64
	next    atomic.Pointer[cqRing]
}

func (r *cqRing) entry(pos uint64) *cqe { return &r.entries[pos&uint64(len(r.entries)-1)] }

// A cq has one lock for producers and one for the poller, so that a spinning poller does not slow the
// producers. The lock order is out.mu, in.mu, members.mu.
type cq struct {
	dev    *device
	size   uint64
	poller *poller // nil in memory, and with portable sockets
	notify chan struct{}
	err    atomic.Pointer[error] // set once the queue has overrun or closed
	armed  atomic.Bool

	_  pad
	in struct {
		mu   sync.Mutex
		ring *cqRing
		tail uint64
		head uint64 // a cached out.head, so that producers seldom read the poller's cache line
	}
	_   pad
	out struct {
		mu   sync.Mutex
		ring *cqRing
		head atomic.Uint64
	}
	_ pad

	batch   atomic.Pointer[batch] // spare scratch space for its TCP links
	members struct {
		mu     sync.Mutex
		qps    map[*qp]struct{}
		closed bool
	}
}

func (d *device) CreateCQ(size int) (verbs.CQ, error) {
	if size < 1 || size > d.attr.MaxCQE {
		return nil, invalid("a completion queue holds 1 to %d entries, not %d", d.attr.MaxCQE, size)
	}
	c := &cq{dev: d, size: uint64(size), notify: make(chan struct{}, 1)}
	c.in.ring = &cqRing{entries: make([]cqe, 8)}
	c.out.ring = c.in.ring
	c.members.qps = map[*qp]struct{}{}
	if d.polled {
		var err error
		if c.poller, err = newPoller(&c.armed); err != nil {
			return nil, fmt.Errorf("soft: create a completion queue: %w", err)
		}
	}
	return c, nil
}

// add queues a completion of q, and notifies if the queue is armed. It takes the fields one by one,
// since copying a struct that was just written stalls the processor.
func (c *cq) add(q *qp, id uint64, status verbs.Status, length, upto uint32, recv bool) {
	t := &c.dev.traits
	var vendor uint32
	if t.Garbage {
		vendor = uint32(id*0x9e3779b97f4a7c15>>32) | 1<<30
		if !recv || status != verbs.StatusOK {
			length = vendor
		}
	}
	c.in.mu.Lock()
	s := c.pushLocked()
	if s == nil {
		c.in.mu.Unlock()
		c.overrun()
		return
	}
	s.wc.ID, s.wc.QP, s.wc.Len, s.wc.Vendor, s.wc.Status = id, q.num, length, vendor, status
	s.qp, s.upto, s.recv = q, upto, recv
	s.stamp.Store(c.in.tail)
	c.in.mu.Unlock()
	silent := t.SilentFlush && status == verbs.StatusFlushed
	if c.armed.Load() && !silent && c.armed.Swap(false) {
		c.wake()
	}
}

// pushLocked returns the next entry, or nil if the queue is full. The caller holds in.mu, fills the
// entry and stamps it with in.tail.
func (c *cq) pushLocked() *cqe {
	in := &c.in
	if room := uint64(len(in.ring.entries)); in.tail-in.head >= min(room, c.size) {
		in.head = c.out.head.Load()
		if in.tail-in.head >= c.size {
			return nil
		}
		if in.tail-max(in.head, in.ring.start) >= room {
			next := &cqRing{entries: make([]cqe, 2*room), start: in.tail}
			in.ring.next.Store(next)
			in.ring = next
		}
	}
	in.tail++
	return in.ring.entry(in.tail - 1)
}

// frontLocked returns the oldest entry, or nil. The caller holds out.mu, and the entry is valid until
// out.head moves.
func (c *cq) frontLocked() *cqe {
	head := c.out.head.Load()
	for {
		if s := c.out.ring.entry(head); s.stamp.Load() == head+1 {
			return s
		}
		next := c.out.ring.next.Load()
		if next == nil || next.start != head {
			return nil
		}
		c.out.ring = next
	}
}

func (c *cq) wake() {
	select {
	case c.notify <- struct{}{}:
	default:
	}
}

// overrun fails the queue and its queue pairs. They need no flush, since nobody could poll it.
func (c *cq) overrun() {
	if c.err.Load() != nil {
		return
	}
	err := fmt.Errorf("soft: more than %d completions were waiting to be polled: %w", c.size, verbs.ErrOverrun)
	c.err.CompareAndSwap(nil, &err)
	c.wake()
	c.members.mu.Lock()
	defer c.members.mu.Unlock()
	for q := range c.members.qps {
		q.fail()
	}
}

func (c *cq) failure() error {
	if err := c.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *cq) Poll(wcs []verbs.WC) (int, error) {
	if err := c.failure(); err != nil {
		return 0, err
	}
	n := c.take(wcs)
	if c.poller != nil && c.poller.poll(n == 0) {
		n += c.take(wcs[n:])
	}
	return n, nil
}

func (c *cq) take(wcs []verbs.WC) int {
	n := 0
	c.out.mu.Lock()
	for ; n < len(wcs); n++ {
		s := c.frontLocked()
		if s == nil {
			break
		}
		wcs[n] = s.wc
		q, upto, recv := s.qp, s.upto, s.recv
		// Make room here before freeing the work queue's entry, or a request posted into that entry
		// could overrun the queue.
		c.out.head.Inc()
		q.retire(upto, recv)
		if wcs[n].Status == verbs.StatusFlushed && c.dev.traits.FlushOrder != FlushTogether {
			c.out.mu.Unlock()
			q.flushIfFailed() // FlushOrder may have held back the other queue's flushes until now
			c.out.mu.Lock()
		}
	}
	c.out.mu.Unlock()
	return n
}

func (c *cq) Arm() error {
	if err := c.failure(); err != nil {
		return err
	}
	c.armed.Store(true)
	if c.poller != nil {
		c.poller.arm()
	}
	return nil
}

func (c *cq) Wait() error {
	if err := c.failure(); err != nil {
		return err
	}
	<-c.notify
	return c.failure()
}

func (c *cq) join(q *qp) error {
	c.members.mu.Lock()
	defer c.members.mu.Unlock()
	if c.members.closed {
		return closed(cqName)
	}
	if err := c.failure(); err != nil {
		return err
	}
	c.members.qps[q] = struct{}{}
	return nil
}

// leave removes a closed queue pair. With PurgeOnClose its completions go too.
func (c *cq) leave(q *qp) {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	q.polled.closed = true
	if q.srq != nil {
		q.srq.retired.Add(q.rq.posted - q.polled.recvs.Load())
	}
	if c.dev.traits.PurgeOnClose {
		c.in.mu.Lock()
		for range c.in.tail - c.out.head.Load() {
			e := c.frontLocked().completion
			if c.out.head.Inc(); e.qp != q {
				s := c.pushLocked()
				s.completion = e
				s.stamp.Store(c.in.tail)
			}
		}
		c.in.mu.Unlock()
	}
	c.members.mu.Lock()
	defer c.members.mu.Unlock()
	delete(c.members.qps, q)
}

func (c *cq) Close() error {
	c.members.mu.Lock()
	was, used := c.members.closed, len(c.members.qps) > 0
	c.members.closed = !used
	c.members.mu.Unlock()
	switch {
	case was:
		return closed(cqName)
	case used:
		return busy(cqName, "queue pairs")
	}
	err := closed(cqName)
	c.err.Store(&err)
	c.wake()
	if c.poller != nil {
		c.poller.close()
	}
	return nil
}
