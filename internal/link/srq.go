package link

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

const (
	sharedLot = 96 // buffers added to an SRQ at a time
	// smallSRQ is the capacity of an SRQ where memory is short, or links spread over several.
	smallSRQ = 1023
	// firstLendable is what links may borrow of an SRQ that has no buffers for more yet.
	firstLendable = 8
)

var errGroupFull = errors.New("no room on the shared receive queue")

// A lendingState says whether an SRQ has the buffers that its links may borrow. It cannot shed them again, so
// where there may be several SRQs none gets them before they are wanted.
type lendingState = uint32

const (
	lendingFully lendingState = iota
	lendingLittle
	lendingWanted
)

// sharedCapacity returns the largest SRQ that leaves a CQ room for links.
func (d *Domain) sharedCapacity() int {
	return min(d.Attr.MaxSRQWR, d.Attr.MaxCQE/2)
}

// canShare reports whether the device's SRQs would hold a few links besides the pool's slack.
func (d *Domain) canShare() bool { return d.sharedCapacity() >= 16 }

// laneSRQs returns how many SRQs the domain's lanes call for.
func (d *Domain) laneSRQs() int { return (d.lanes() + lanesPerSRQ - 1) / lanesPerSRQ }

// lendable returns how many buffers the links of one SRQ may borrow between them.
func (d *Domain) lendable() int {
	if d.lean {
		return 63
	}
	return 256
}

// joinShared reserves a link's share of the least busy SRQ, adding buffers if need be. It adds an SRQ
// while that spreads the links, and when all are full. It runs under alloc.
func (d *Domain) joinShared(role Role) (*cqGroup, *recvpool.Member, error) {
	groups := slices.Clone(d.groups[1:])
	loads := make(map[*cqGroup]int)
	for _, g := range groups {
		loads[g] = g.load(d)
	}
	slices.SortStableFunc(groups, func(a, b *cqGroup) int { return cmp.Compare(loads[a], loads[b]) })
	busy := lanesPerSRQ * linksPerLane * d.shape.onSRQ().entries(true)
	if n := len(groups); n > 0 && n < d.laneSRQs() && role.isNew() && loads[groups[0]] >= busy && d.addGroup() == nil {
		groups = slices.Insert(groups, 0, d.groups[n+1])
	}
	if role == Resumed { // its place is free on its last SRQ at least
		for _, g := range groups {
			if g.full(d) {
				continue
			}
			if m := g.joinAsItIs(d, role); m != nil {
				return g, m, nil
			}
		}
	}
	var short error
	for i := 0; ; i++ {
		if i == len(groups) {
			if short != nil {
				return nil, nil, short
			}
			if err := d.addGroup(); err != nil {
				return nil, nil, err
			}
			groups = append(groups, d.groups[i+1])
		}
		switch m, err := groups[i].join(d, role); {
		case errors.Is(err, mem.ErrLimit): // another may need no more memory
			short = err
		case !errors.Is(err, errGroupFull):
			return groups[i], m, err
		}
	}
}

// nextCapacity returns that of one more SRQ. Those beyond the lanes' grow, so that there are never many.
func (d *Domain) nextCapacity() int {
	capacity := 8191
	if d.lean || d.laneSRQs() > 1 {
		capacity = smallSRQ
	}
	if n := len(d.groups); n > d.laneSRQs() {
		capacity = 4 * d.groups[n-d.laneSRQs()].capacity
	}
	return min(capacity, d.sharedCapacity())
}

func (d *Domain) addGroup() error {
	capacity := d.nextCapacity()
	charge, err := d.chargeRing(srqRing(capacity))
	if err != nil {
		return err
	}
	srq, err := d.PD.CreateSRQ(capacity)
	if err != nil {
		charge.release()
		return fmt.Errorf("create a shared receive queue on %s: %w", d.Attr.Name, err)
	}
	g := &cqGroup{srq: srq, charge: charge, capacity: capacity}
	g.pool = recvpool.NewShared(srq, capacity, min(d.shape.RecvSize, sharedSize), g.maxPollers())
	if len(d.groups) > 1 || d.laneSRQs() > 1 {
		g.lending.Store(lendingLittle)
		g.pool.SetLendable(min(firstLendable, capacity/4))
	} else {
		g.pool.SetLendable(min(d.lendable(), capacity/4))
	}
	d.mu.Lock()
	d.groups = append(d.groups, g)
	d.mu.Unlock()
	return nil
}

// full reports whether the group could not place another link on an SRQ.
func (g *cqGroup) full(d *Domain) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range g.pollers {
		if p.room >= d.shape.onSRQ().entries(true) {
			return false
		}
	}
	return len(g.pollers) >= g.maxPollers()
}

// join grows the pool for a new peer before it runs low, so that a resuming one finds room.
func (g *cqGroup) join(d *Domain, role Role) (*recvpool.Member, error) {
	if g.full(d) {
		return nil, errGroupFull
	}
	if role == Accepted {
		g.topUp(d)
	}
	for {
		if m := g.joinAsItIs(d, role); m != nil {
			return m, nil
		}
		if err := g.grow(d); err != nil {
			return nil, err
		}
	}
}

// joinAsItIs returns nil if the pool would have to grow.
func (g *cqGroup) joinAsItIs(d *Domain, role Role) *recvpool.Member {
	kept := min(MinCredits*d.keptFrom(role), g.capacity/2) // the rest find room in other groups
	if _, spare, _ := g.pool.Census(); spare < kept+MinCredits {
		return nil
	}
	return g.pool.Join(MinCredits)
}

// topUp adds the buffers that links may borrow, as far as it can: what there is may be enough.
func (g *cqGroup) topUp(d *Domain) {
	for g.pool.Low() {
		if g.grow(d) != nil {
			return
		}
	}
}

// relieveSRQs lets the SRQs lend fully whose links have asked for that.
func (d *Domain) relieveSRQs() {
	if !d.alloc.TryLock() {
		return
	}
	defer d.alloc.Unlock()
	for _, g := range d.groups {
		if g.lending.CompareAndSwap(lendingWanted, lendingFully) {
			g.pool.SetLendable(min(d.lendable(), g.capacity/4))
			g.topUp(d)
		}
	}
}

func (g *cqGroup) grow(d *Domain) error {
	have, _, _ := g.pool.Census()
	lot := sharedLot
	if g.lending.Load() != lendingFully {
		lot /= 8 // what is left over of a lot is idle, in each SRQ
	}
	n := min(lot, g.capacity-have)
	if n == 0 {
		return errGroupFull
	}
	slab, err := d.New(n*min(d.shape.RecvSize, sharedSize), verbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	g.slabs = append(g.slabs, slab)
	if err = g.pool.Add(slab.Bytes(), slab.LKey()); err != nil {
		d.retire(err)
	}
	return err
}
