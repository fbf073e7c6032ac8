package link

import (
	"context"
	"errors"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// recycleWait is how long a resumed link waits for a draining link's buffers before it gets new ones.
const recycleWait = 250 * time.Millisecond

// linkBuffers are one registration, with the send ring and the receive pool that live in it. They pass
// from link to link.
type linkBuffers struct {
	slab  *mem.Slab
	shape Shape
	ring  *sendctx.Ring
	pool  *recvpool.Pool // nil for links on an SRQ
	// charge covers the rings of whichever QP uses the buffers, so that a reconnect needs no budget.
	charge ringCharge
}

func (b *linkBuffers) close() {
	_ = CloseHard(b.slab)
	b.charge.release()
}

// A freeList holds the idle linkBuffers of one kind: with receive buffers, or for links on an SRQ.
type freeList struct {
	free     []*linkBuffers
	total    int          // idle or in use
	reserved atomic.Int32 // by sessions that have lost a link of this kind; see [Link.Reserve]
}

func (d *Domain) freeList(shared bool) *freeList {
	if shared {
		return &d.freeLists[1]
	}
	return &d.freeLists[0]
}

// freeCountLocked returns how many links' buffers are idle, of both kinds.
func (d *Domain) freeCountLocked() int {
	return len(d.freeList(false).free) + len(d.freeList(true).free)
}

// equip gives l buffers and room on a CQ. After an error, recycle takes back what l got.
func (d *Domain) equip(ctx context.Context, l *Link, role Role) (err error) {
	sharing := d.resources.cfg.Sharing
	if role.dials() || role == AcceptedForeign || !d.canShare() {
		sharing = ShareNever
	}
	if role == Resumed {
		d.awaitBuffers(ctx)
	}
	d.alloc.Lock()
	defer d.alloc.Unlock()
	shared := sharing == ShareAlways || sharing == ShareAuto && !d.ownReceivesDue(role)
	l.buffers, err = d.takeBuffers(shared, role)
	if !shared && sharing == ShareAuto && errors.Is(err, mem.ErrLimit) {
		shared = true
		l.buffers, err = d.takeBuffers(shared, role)
	}
	if err != nil {
		return err
	}
	g := d.groups[0]
	if shared {
		if g, l.member, err = d.joinShared(role); err != nil {
			return err
		}
	}
	l.entries = l.buffers.shape.entries(shared)
	if l.poller, err = g.assignCQ(d, l.entries, role); err != nil {
		return err
	}
	if (role == Accepted || role == AcceptedForeign) && !l.Private() {
		d.addSpare(shared, sharing)
	}
	return nil
}

// ownReceivesDue reports whether a link gets receive buffers of its own under ShareAuto.
func (d *Domain) ownReceivesDue(role Role) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	most := 16
	if d.lowMemory {
		most = 4
	}
	return len(d.freeList(false).free) > d.reservedFrom(role) || d.freeList(false).total < most
}

// awaitBuffers waits briefly while no buffers are free and a drain is about to return some.
func (d *Domain) awaitBuffers(ctx context.Context) {
	limit := time.After(recycleWait)
	for {
		d.mu.Lock()
		if d.freeCountLocked() > 0 || d.draining.Load() == 0 || d.freeList(true).total > 2 {
			d.mu.Unlock()
			return // with many links on SRQs, another small registration costs less than the wait
		}
		recycled := d.recycled
		d.mu.Unlock()
		select {
		case <-recycled:
		case <-limit:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (d *Domain) takeBuffers(shared bool, role Role) (*linkBuffers, error) {
	d.mu.Lock()
	list := d.freeList(shared)
	if n := len(list.free); n > d.reservedFrom(role) {
		bufs := list.free[n-1]
		list.free = list.free[:n-1]
		d.mu.Unlock()
		return bufs, nil
	}
	d.mu.Unlock()
	return d.newBuffers(shared)
}

// addSpare tries to keep one link's buffers idle, since a peer's next link may arrive while its last drains.
func (d *Domain) addSpare(shared bool, sharing Sharing) {
	d.mu.Lock()
	have := d.freeCountLocked() > 0
	d.mu.Unlock()
	if have {
		return
	}
	if bufs, err := d.newBuffers(shared || sharing == ShareAuto && !d.ownReceivesDue(Accepted)); err == nil {
		d.mu.Lock()
		d.putFreeLocked(bufs)
		d.mu.Unlock()
	}
}

// newBuffers runs under alloc.
func (d *Domain) newBuffers(shared bool) (*linkBuffers, error) {
	s := d.shape
	if shared {
		s = s.onSRQ()
	}
	if err := d.primeSends(); err != nil {
		return nil, err
	}
	charge, err := d.chargeRing(s.qpRings(shared))
	if err != nil {
		return nil, err
	}
	slab, err := d.New(s.bytes(shared), verbs.AccessLocalWrite)
	if err != nil {
		charge.release()
		return nil, err
	}
	smallSends := s.SendDepth * s.SmallSendSize
	bufs := &linkBuffers{slab: slab, shape: s, charge: charge}
	bufs.ring = sendctx.New(slab.Bytes()[:smallSends], slab.LKey(), s.SendDepth, d.largeSends.buffers)
	if !shared {
		bufs.pool = recvpool.New(slab.Bytes()[smallSends:], slab.LKey(), s.RecvDepth, s.RecvSize, s.RecvBatch)
		bufs.pool.Allocator = d.ownReceives.take
	}
	d.mu.Lock()
	d.freeList(shared).total++
	d.mu.Unlock()
	return bufs, nil
}

// primeSends registers the first large send buffers, followed by the zeros for SendZeros. It runs under alloc.
func (d *Domain) primeSends() error {
	size := firstLargeSends * d.shape.LargeSendSize
	err := d.largeSends.prime(size, MaxZeros)
	if slabs := d.largeSends.slabs; len(slabs) > 0 && d.zeros.Buf == nil {
		d.zeros = verbs.SendWR{Op: verbs.OpSend, Buf: slabs[0].Bytes()[size:], LKey: slabs[0].LKey()}
	}
	return err
}

func (d *Domain) putFreeLocked(bufs *linkBuffers) {
	list := d.freeList(bufs.pool == nil)
	list.free = append(list.free, bufs)
	close(d.recycled)
	d.recycled = make(chan struct{})
}

// recycle takes back l's resources. Its QP has been destroyed and unlisted, or was never made.
func (d *Domain) recycle(l *Link) {
	if l.extra != nil {
		_ = CloseHard(l.extra)
	}
	if l.member != nil {
		if err := l.member.Leave(); err != nil {
			d.retire(err)
		}
	}
	d.mu.Lock()
	if l.poller != nil {
		l.poller.room += l.entries
	}
	if l.buffers != nil {
		d.putFreeLocked(l.buffers)
	}
	d.mu.Unlock()
}

// spareBuffers returns how many links' buffers stay idle until the next trim, so that short connections register
// nothing. Under a limit on pinned memory none do, since others may need the room.
func (d *Domain) spareBuffers() int {
	if d.Budget != nil && d.Budget.Limit() != mem.Unlimited {
		return 0
	}
	return 4
}

// trimBuffers frees idle buffers until there is one set for each hold on the Resources, and spares more.
func (d *Domain) trimBuffers(spares int) {
	var surplus []*linkBuffers
	most := int(d.resources.holds.Load()) + spares
	d.mu.Lock()
	for _, shared := range []bool{true, false} {
		list := d.freeList(shared)
		for n := len(list.free); n > int(list.reserved.Load()) && d.freeList(false).total+d.freeList(true).total > most; n-- {
			surplus = append(surplus, list.free[n-1])
			list.free[n-1], list.free = nil, list.free[:n-1]
			list.total--
		}
	}
	d.mu.Unlock()
	for _, bufs := range surplus {
		bufs.close()
	}
}

// Reserve keeps the link's resources from new peers after its failure, until Unreserve. So at a limit it is a new peer
// that is turned away, and not a session that resumes.
func (l *Link) Reserve() { l.setReserved(1) }

// Unreserve follows the session's next link, or its end. l may be nil.
func (l *Link) Unreserve() { l.setReserved(0) }

func (l *Link) setReserved(n int32) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause != nil {
		l.dom.freeList(l.Shared()).reserved.Add(n - l.reserved)
	}
	l.reserved = n
}

// reservedFrom returns how many buffers of each kind a link in this role must leave. A resuming link gets its buffers
// before it names its session, and may take either kind, so any absent session may come to need either.
func (d *Domain) reservedFrom(role Role) int {
	if !role.isNew() {
		return 0
	}
	return int(d.freeList(false).reserved.Load() + d.freeList(true).reserved.Load())
}

// Reservations returns how many lost links have their resources reserved, on all devices.
func (r *Resources) Reservations() (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range r.domains {
		n += d.reservedFrom(Accepted)
	}
	return n
}
