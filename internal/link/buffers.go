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

type freeList struct {
	free  []*linkBuffers
	total int
	kept  atomic.Int32 // places of absent sessions
}

func (d *Domain) freeList(shared bool) *freeList {
	if shared {
		return &d.freeLists[1]
	}
	return &d.freeLists[0]
}

// equip gives l buffers and a place on a CQ. After an error, recycle takes back what l got.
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
	b := d.groups[0]
	if shared {
		if b, l.member, err = d.joinShared(role); err != nil {
			return err
		}
	}
	l.entries = l.buffers.shape.entries(shared)
	if l.poller, err = b.place(d, l.entries, role); err != nil {
		return err
	}
	if (role == Accepted || role == AcceptedForeign) && !l.Private() {
		d.addSpare(shared, sharing)
	}
	return nil
}

// ownReceivesDue reports whether a link on a listener that shares when busy gets its own receives.
func (d *Domain) ownReceivesDue(role Role) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	most := 16
	if d.lean {
		most = 4
	}
	return len(d.freeList(false).free) > d.keptFrom(role) || d.freeList(false).total < most
}

// awaitBuffers waits briefly while no buffers are free and a drain is about to return some.
func (d *Domain) awaitBuffers(ctx context.Context) {
	limit := time.After(recycleWait)
	for {
		d.mu.Lock()
		if len(d.freeLists[0].free)+len(d.freeLists[1].free) > 0 || d.draining.Load() == 0 || d.freeLists[1].total > 2 {
			d.mu.Unlock()
			return // where many links share, another small registration costs less than the wait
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
	if n := len(list.free); n > d.keptFrom(role) {
		bufs := list.free[n-1]
		list.free = list.free[:n-1]
		d.mu.Unlock()
		return bufs, nil
	}
	d.mu.Unlock()
	return d.newBuffers(shared)
}

// addSpare registers, if it can, the buffers that a peer's next link will need while its last drains.
func (d *Domain) addSpare(shared bool, sharing Sharing) {
	d.mu.Lock()
	have := len(d.freeLists[0].free)+len(d.freeLists[1].free) > 0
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
	cells := s.SendDepth * s.CellSize
	bufs := &linkBuffers{slab: slab, shape: s, charge: charge}
	bufs.ring = sendctx.New(slab.Bytes()[:cells], slab.LKey(), s.SendDepth, d.largeSends.buffers)
	if !shared {
		bufs.pool = recvpool.New(slab.Bytes()[cells:], slab.LKey(), s.RecvDepth, s.RecvSize, s.RecvBatch)
		bufs.pool.Stock = d.ownReceives.take
	}
	d.mu.Lock()
	d.freeList(shared).total++
	d.mu.Unlock()
	return bufs, nil
}

// primeSends registers the first large send buffers, with the zeros behind them. It runs under alloc.
func (d *Domain) primeSends() error {
	size := largeSendLot * d.shape.LargeSendSize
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

// recycle takes back what l has. Its QP is destroyed and unlisted, or never was.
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

// spareBuffers returns how many links' buffers may outlast their holds until the next trim. With those, short
// connections map and register nothing. Under a limit on pinned memory, others may need the room.
func (d *Domain) spareBuffers() int {
	if d.Budget != nil && d.Budget.Limit() != mem.Unlimited {
		return 0
	}
	return 4
}

// trimBuffers frees the idle buffers that no hold on the Resources accounts for, but for some spares.
func (d *Domain) trimBuffers(spares int) {
	var surplus []*linkBuffers
	most := int(d.resources.holds.Load()) + spares
	d.mu.Lock()
	for _, shared := range []bool{true, false} {
		list := d.freeList(shared)
		for n := len(list.free); n > list.keptPlaces() && d.freeLists[0].total+d.freeLists[1].total > most; n-- {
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
