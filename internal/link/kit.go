package link

import (
	"context"
	"errors"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// recycleWait is how long a resumed link waits for a draining link's kit before it gets a new one.
const recycleWait = 250 * time.Millisecond

// A kit is one registration with the ring and pool that live in it. It passes from link to link.
type kit struct {
	slab  *mem.Slab
	shape Shape
	ring  *sendctx.Ring
	pool  *recvpool.Pool // nil in a kit for links on an SRQ
	// charge covers the rings of whichever QP uses the kit, so that a reconnect needs no budget.
	charge ringCharge
}

func (k *kit) close() {
	_ = CloseHard(k.slab)
	k.charge.release()
}

type kitStock struct {
	free  []*kit
	total int
}

func (d *Domain) stock(shared bool) *kitStock {
	if shared {
		return &d.kits[1]
	}
	return &d.kits[0]
}

// equip gives l a kit and a place on a CQ. After an error, recycle takes back what l got.
func (d *Domain) equip(ctx context.Context, l *Link, role Role) (err error) {
	if role == Resumed {
		d.awaitKit(ctx)
	}
	d.alloc.Lock()
	defer d.alloc.Unlock()
	sharing := d.set.cfg.Sharing
	if role == Dialed || !d.canShare() {
		sharing = ShareNever
	}
	shared := sharing == ShareAlways || sharing == ShareAuto && !d.ownKitDue()
	l.kit, err = d.takeKit(shared)
	if !shared && sharing == ShareAuto && errors.Is(err, mem.ErrLimit) {
		shared = true
		l.kit, err = d.takeKit(shared)
	}
	if err != nil {
		return err
	}
	b := d.banks[0]
	if shared {
		if b, l.member, err = d.joinShared(role); err != nil {
			return err
		}
		l.share.Store(MinCredits)
	}
	if l.poller, err = b.place(d, l.kit.shape.entries(shared)); err != nil {
		return err
	}
	if role == Accepted {
		d.addSpare(shared, sharing)
	}
	return nil
}

// ownKitDue reports whether a link on a listener that shares when busy gets its own receives.
func (d *Domain) ownKitDue() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	most := 16
	if d.lean {
		most = 4
	}
	return len(d.stock(false).free) > 0 || d.stock(false).total < most
}

// awaitKit waits briefly while no kit is free and a drain is about to return one.
func (d *Domain) awaitKit(ctx context.Context) {
	var limit <-chan time.Time
	for {
		d.mu.Lock()
		if len(d.kits[0].free)+len(d.kits[1].free) > 0 || d.draining.Load() == 0 || d.kits[1].total > 2 {
			d.mu.Unlock()
			return // where many links share, another small kit costs less than the wait
		}
		if d.recycled == nil {
			d.recycled = make(chan struct{})
		}
		recycled := d.recycled
		d.mu.Unlock()
		if limit == nil {
			limit = time.After(recycleWait)
		}
		select {
		case <-recycled:
		case <-limit:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (d *Domain) takeKit(shared bool) (*kit, error) {
	d.mu.Lock()
	stock := d.stock(shared)
	if n := len(stock.free); n > 0 {
		k := stock.free[n-1]
		stock.free = stock.free[:n-1]
		d.mu.Unlock()
		return k, nil
	}
	d.mu.Unlock()
	return d.newKit(shared)
}

// addSpare registers, if it can, the kit that a peer's next link will need while its last drains.
func (d *Domain) addSpare(shared bool, sharing Sharing) {
	d.mu.Lock()
	have := len(d.kits[0].free)+len(d.kits[1].free) > 0
	d.mu.Unlock()
	if have {
		return
	}
	if k, err := d.newKit(shared || sharing == ShareAuto && !d.ownKitDue()); err == nil {
		d.mu.Lock()
		d.shelveLocked(k)
		d.mu.Unlock()
	}
}

// newKit runs under alloc.
func (d *Domain) newKit(shared bool) (*kit, error) {
	s := d.shape
	if shared {
		s.RecvSize, s.CellSize = min(s.RecvSize, sharedSize), min(s.CellSize, sharedCell)
	}
	if err := d.bulk.prime(); err != nil {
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
	k := &kit{slab: slab, shape: s, charge: charge}
	k.ring = sendctx.New(slab.Bytes()[:cells], slab.LKey(), s.SendDepth, d.bulk.buffers)
	if !shared {
		k.pool = recvpool.New(slab.Bytes()[cells:], slab.LKey(), s.RecvDepth, s.RecvSize, s.RecvBatch)
	}
	d.mu.Lock()
	d.stock(shared).total++
	d.mu.Unlock()
	return k, nil
}

func (d *Domain) shelveLocked(k *kit) {
	stock := d.stock(k.pool == nil)
	stock.free = append(stock.free, k)
	if d.recycled != nil {
		close(d.recycled)
		d.recycled = nil
	}
}

// recycle takes back what l has. Its QP is destroyed and unlisted, or never was.
func (d *Domain) recycle(l *Link) {
	if l.member != nil {
		if err := l.member.Leave(); err != nil {
			d.retire(err)
		}
	}
	d.mu.Lock()
	if l.poller != nil {
		l.poller.room += l.kit.shape.entries(l.member != nil)
	}
	if l.kit != nil {
		d.shelveLocked(l.kit)
	}
	d.mu.Unlock()
}

// trimKits frees the idle kits that no hold on the set accounts for.
func (d *Domain) trimKits() {
	var surplus []*kit
	d.mu.Lock()
	for _, shared := range []bool{true, false} {
		stock := d.stock(shared)
		for n := len(stock.free); n > 0 && d.kits[0].total+d.kits[1].total > int(d.set.holds.Load()); n-- {
			surplus = append(surplus, stock.free[n-1])
			stock.free[n-1], stock.free = nil, stock.free[:n-1]
			stock.total--
		}
	}
	d.mu.Unlock()
	for _, k := range surplus {
		k.close()
	}
}
