// Package recvpool keeps receive queues filled: a [Pool] for one queue pair, a [Shared] pool for
// an SRQ. Completion handlers refill both in batches.
//
// The package is a building block of package transport. Most programs need only that.
package recvpool

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

// sentinelSize is the sentinel's own buffer. Until the QP fails the sentinel is a live receive,
// which a peer that exceeds its credits can hit, and some devices refuse one without a buffer.
const sentinelSize = 64

var errLedger = errors.New("the device completed a receive that does not match what was posted")

// A Pool is the only poster on the receive queue of one QP at a time. That queue needs room for
// the pool's depth and one sentinel. A pool's life is Open, any number of Completes, Drain, then
// Reclaim once that QP is destroyed and its completions are gone.
//
// Receives complete in order, so the ledger is two counters and a list: the device owns the buffers
// in order from completed up to posted. Each of the others is free, being delivered, or kept.
type Pool struct {
	Allocator Allocator // from which Fit borrows

	gate  epoch.Gate
	mem   []byte
	lkey  uint32
	own   [][]byte // the parts of mem
	batch uint64

	// Set by Open, before the gate opens.
	qp    verbs.QP
	epoch uint32

	// These belong to the caller of Complete.
	extra   table          // from Extend or Fit; the pool's numbers for them follow those of own
	kept    int            // buffers between Keep and Return
	shedTo  int            // the depth that Fit asked for; kept buffers do not count against it
	order   []uint32       // a ring of buffer numbers, whose length is a power of two
	freed   uint64         // the free buffers follow the posted ones in order, up to here
	current uint32         // the buffer being delivered; none once it is kept
	wrs     []verbs.RecvWR // scratch

	posted    atomic.Uint64
	completed atomic.Uint64
	sentinel  atomic.Bool // posted and not completed
}

// Size returns the bytes that [New] needs for depth buffers of size bytes.
func Size(depth, size int) int { return depth*size + sentinelSize }

// New makes a pool in memory of [Size] bytes, registered under lkey for local writes, which the
// caller frees after the pool's last QP. The pool reposts once batch buffers are free.
func New(mem []byte, lkey uint32, depth, size, batch int) *Pool {
	return &Pool{
		mem: mem[:Size(depth, size)], own: slices.Collect(slices.Chunk(mem[:depth*size], size)), lkey: lkey, batch: uint64(batch),
		order: newOrder(depth), wrs: make([]verbs.RecvWR, depth),
	}
}

func newOrder(depth int) []uint32 { return make([]uint32, 1<<bits.Len(uint(depth-1))) }

// Open starts an epoch on qp and posts every buffer. It must not overlap Complete. Drain the pool
// even if Open fails.
func (p *Pool) Open(qp verbs.QP, epoch uint32) error {
	p.qp, p.epoch = qp, epoch
	p.posted.Store(0)
	p.completed.Store(0)
	p.sentinel.Store(false)
	p.freed = 0
	for buffer := range p.own {
		p.free(uint32(buffer))
	}
	p.gate.Reopen(epoch)
	return p.refill()
}

// Extend posts further buffers of size bytes, which divide mem and serve until Reclaim. The queue must have room
// for them. It must not overlap Complete.
func (p *Pool) Extend(mem []byte, lkey uint32, size int) error {
	for part := range slices.Chunk(mem, size) {
		p.add(buffer{mem: part, lkey: lkey})
	}
	return p.refill()
}

// Fit moves the number of borrowed buffers towards borrowed, and returns how many the pool has. It borrows at once, as
// many as the Allocator has. A posted receive cannot be withdrawn, so a buffer is given back only after a message has
// used it. The queue must have room. It must not overlap Complete.
func (p *Pool) Fit(borrowed int) (int, error) {
	p.shedTo = len(p.own) + borrowed
	if p.depth() >= p.shedTo {
		return p.depth() - len(p.own), nil
	}
	for p.depth() < p.shedTo {
		b := p.Allocator()
		if b == nil {
			break
		}
		p.add(buffer{mem: b.Bytes(), lkey: b.LKey(), borrowed: b})
	}
	return p.depth() - len(p.own), p.refill()
}

// depth returns how many buffers the pool has, posted or not.
func (p *Pool) depth() int { return len(p.own) + p.extra.count() }

func (p *Pool) add(b buffer) {
	number := uint32(len(p.own)) + p.extra.add(b)
	if p.depth() > len(p.order) {
		p.fitOrder()
	}
	p.reuse(number)
}

func (p *Pool) fitOrder() {
	order := newOrder(p.depth())
	for n := p.completed.Load(); n < p.freed; n++ {
		order[n%uint64(len(order))] = *p.at(n)
	}
	p.order = order
}

// Reclaim gives up every buffer that Extend or Fit has added. The QP must be destroyed.
func (p *Pool) Reclaim() {
	for _, b := range p.extra.buffers {
		if b.borrowed != nil {
			b.borrowed.Return()
		}
	}
	if p.extra.buffers != nil {
		p.extra, p.order = table{}, newOrder(len(p.own))
	}
}

// Complete handles a completion of the current epoch; one goroutine calls it at a time. It passes
// a received message to deliver, which must not keep it without Keep, and then refills the queue unless
// a drain has begun. The caller deals with a failed status.
func (p *Pool) Complete(wc *verbs.WC, deliver func(msg []byte)) error {
	kind, _, index := epoch.Split(wc.ID)
	next := p.completed.Load()
	if kind == epoch.RecvSentinel {
		p.sentinel.Store(false)
		if next != p.posted.Load() {
			return fmt.Errorf("%w: the sentinel was not the last", errLedger)
		}
		return nil
	}
	if index != next&epoch.IndexMask || next == p.posted.Load() {
		return errLedger
	}
	p.completed.Store(next + 1)
	if wc.Status != verbs.StatusOK {
		return nil
	}
	p.current = *p.at(next)
	mem, _ := p.buffer(p.current)
	if int64(wc.Len) > int64(len(mem)) {
		return errLedger
	}
	deliver(mem[:wc.Len])
	switch {
	case p.current == none:
	case p.extra.buffers == nil:
		p.reuse(p.current)
	default:
		p.free(p.current)
	}
	if !p.refillDue() {
		return nil
	}
	return p.refill()
}

// Keep is for deliver. It leaves the message where it is until Return, and returns its buffer's number.
func (p *Pool) Keep() (buffer uint32) {
	buffer, p.current = p.current, none
	p.kept++
	return buffer
}

// Return takes back kept buffers, as it must before Reclaim. It must not overlap Complete.
func (p *Pool) Return(buffers []uint32) error {
	for _, buffer := range buffers {
		p.kept--
		p.free(buffer)
	}
	if !p.refillDue() {
		return nil
	}
	return p.refill()
}

func (p *Pool) at(n uint64) *uint32 { return &p.order[n&uint64(len(p.order)-1)] }

func (p *Pool) buffer(number uint32) (mem []byte, lkey uint32) {
	if int(number) < len(p.own) {
		return p.own[number], p.lkey
	}
	b := &p.extra.buffers[int(number)-len(p.own)]
	return b.mem, b.lkey
}

func (p *Pool) free(number uint32) {
	if i := int(number) - len(p.own); i >= 0 && p.extra.buffers[i].borrowed != nil && p.depth()-p.kept > p.shedTo {
		p.extra.giveBack(uint32(i))
		if p.extra.count() == 0 {
			p.extra = table{}
			p.fitOrder()
		}
		return
	}
	p.reuse(number)
}

func (p *Pool) reuse(number uint32) {
	*p.at(p.freed) = number
	p.freed++
}

// refillDue reports whether the queue lacks a batch, and any buffer is free.
func (p *Pool) refillDue() bool {
	posted := p.posted.Load()
	return p.completed.Load()+uint64(p.depth())-posted >= p.batch && p.freed > posted
}

// refill posts every free buffer. The test for a drain and the post are one read section.
func (p *Pool) refill() error {
	if !p.gate.Enter(p.epoch) {
		return nil
	}
	defer p.gate.Exit()
	first := p.posted.Load()
	wrs := slices.Grow(p.wrs[:0], int(p.freed-first))[:p.freed-first] // only a pool with extra buffers outgrows the scratch
	for i := range wrs {
		wr, n := &wrs[i], first+uint64(i)
		wr.ID = epoch.ID(epoch.Recv, p.epoch, n)
		wr.Buf, wr.LKey = p.buffer(*p.at(n))
	}
	// Counted after the post, since Posted backs credits. No Complete can run meanwhile.
	n, err := p.qp.PostRecv(wrs)
	p.posted.Store(first + uint64(n))
	if err != nil {
		return fmt.Errorf("post receives: %w", err)
	}
	return nil
}

// Posted returns how many buffers the device holds, the sentinel apart. Under a concurrent
// Complete it may return too few, never too many.
func (p *Pool) Posted() int {
	posted := p.posted.Load()
	return max(0, int(int64(posted-p.completed.Load())))
}

// Stop ends refills and waits for one in progress. Do not call it from deliver. It fails only if ctx
// ends first; then it may be called again.
func (p *Pool) Stop(ctx context.Context) error { return p.gate.Close(ctx) }

// Drain does Stop and then posts the sentinel, which is therefore the last work request on the
// queue. Call it before moving the QP to the error state.
func (p *Pool) Drain(ctx context.Context) error {
	if err := p.Stop(ctx); err != nil {
		return err
	}
	p.sentinel.Store(true)
	wr := verbs.RecvWR{
		ID: epoch.ID(epoch.RecvSentinel, p.epoch, 0), Sentinel: true,
		Buf: p.mem[len(p.mem)-sentinelSize:], LKey: p.lkey,
	}
	if n, _ := p.qp.PostRecv([]verbs.RecvWR{wr}); n == 0 {
		p.sentinel.Store(false) // some devices refuse posts to a failed QP; the ledger decides
	}
	return nil
}

// Pending says what a drain still waits for: how many receives, and whether the sentinel.
func (p *Pool) Pending() (receives int, sentinel bool) { return p.Posted(), p.sentinel.Load() }
