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
	srqGrowth = 12 // buffers added to an SRQ at a time, for the links' first credits
	// smallSRQ is the capacity of an SRQ where memory is short, or links spread over several.
	smallSRQ = 1023
)

var errGroupFull = errors.New("no room on the shared receive queue")

// sharedCapacity returns the largest SRQ that leaves a CQ room for links.
func (d *Domain) sharedCapacity() int {
	return min(d.Attr.MaxSRQWR, d.Attr.MaxCQE/2)
}

// canShare reports whether the device's SRQs would hold a few links besides the pool's slack.
func (d *Domain) canShare() bool { return d.sharedCapacity() >= 16 }

// targetSRQs returns how many SRQs the domain spreads its links over.
func (d *Domain) targetSRQs() int { return (d.targetCQs() + cqsPerSRQ - 1) / cqsPerSRQ }

// sharedSlabBuffers returns how many buffers are registered at a time for the links on SRQs to borrow.
func (d *Domain) sharedSlabBuffers() int {
	if d.lowMemory {
		return 63
	}
	return 256
}

// joinShared reserves a link's first receives on the least busy SRQ, adding buffers if need be. It adds an SRQ
// while that spreads the links, and when all are full. It runs under alloc.
func (d *Domain) joinShared(role Role) (*cqGroup, *recvpool.Member, error) {
	groups := slices.Clone(d.groups[1:])
	loads := make(map[*cqGroup]int)
	for _, g := range groups {
		loads[g] = g.load(d)
	}
	slices.SortStableFunc(groups, func(a, b *cqGroup) int { return cmp.Compare(loads[a], loads[b]) })
	busy := cqsPerSRQ * linksPerCQ * d.shape.onSRQ().entries(true)
	if n := len(groups); n > 0 && n < d.targetSRQs() && role.isNew() && loads[groups[0]] >= busy && d.addGroup() == nil {
		groups = slices.Insert(groups, 0, d.groups[n+1])
	}
	if role == Resumed { // at least the SRQ of its last link has room without growing
		for _, g := range groups {
			if g.full(d) {
				continue
			}
			if m := g.joinWithoutGrowing(d, role); m != nil {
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

// nextCapacity returns the capacity of one more SRQ. Those beyond targetSRQs get larger, so that there are never many.
func (d *Domain) nextCapacity() int {
	capacity := 8191
	switch {
	case freeQueues(d.Attr):
		capacity = 4*maxBorrowed - 1
	case d.lowMemory || d.targetSRQs() > 1:
		capacity = smallSRQ
	}
	if n := len(d.groups); n > d.targetSRQs() {
		capacity = 4 * d.groups[n-d.targetSRQs()].capacity
	}
	return min(capacity, d.sharedCapacity())
}

func (d *Domain) addGroup() error {
	size := d.shape.onSRQ().RecvSize
	if d.lowMemory || d.targetSRQs() == 1 { // several SRQs pin as much in slack, so their pool grows only on demand
		_ = d.sharedReceives.prime(d.sharedSlabBuffers()*size, 0) // links can do without
	}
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
	g.pool = recvpool.NewShared(srq, capacity, size, g.maxPollers(), d.sharedReceives.take)
	g.receives.Limit = min(capacity/4, maxBorrowed)
	if d.lowMemory {
		g.receives.Limit = min(g.receives.Limit, d.sharedSlabBuffers())
	}
	d.mu.Lock()
	d.groups = append(d.groups, g)
	d.mu.Unlock()
	return nil
}

// full reports whether the group has no room on its CQs for another link, and may add no CQ.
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

func (g *cqGroup) join(d *Domain, role Role) (*recvpool.Member, error) {
	if g.full(d) {
		return nil, errGroupFull
	}
	for {
		if m := g.joinWithoutGrowing(d, role); m != nil {
			return m, nil
		}
		if err := g.grow(d); err != nil {
			return nil, err
		}
	}
}

// joinWithoutGrowing returns nil if the SRQ's pool would have to grow. A resuming link may borrow buffers instead.
func (g *cqGroup) joinWithoutGrowing(d *Domain, role Role) *recvpool.Member {
	// The margin of two is for a link that resumes while its last one drains, and for receives that lost links have
	// kept.
	kept := min(MinCredits*(d.reservedFrom(role)+2), g.capacity/2)
	if _, spare, _ := g.pool.Counts(); spare < kept+MinCredits && role != Resumed {
		return nil
	}
	return g.pool.Join(MinCredits)
}

func (g *cqGroup) grow(d *Domain) error {
	have, _, _ := g.pool.Counts()
	n := min(srqGrowth, g.capacity-g.receives.Limit-have, g.pool.Room())
	if n <= 0 {
		return errGroupFull
	}
	slab, err := d.New(n*d.shape.onSRQ().RecvSize, verbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	g.slabs = append(g.slabs, slab)
	if err = g.pool.Add(slab.Bytes(), slab.LKey()); err != nil {
		d.retire(err)
	}
	return err
}
