package link

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

const (
	firstPollers  = 4    // CQs that a group starts with, processors permitting
	firstRoom     = 1023 // entries for links in each of them; a ring has one more, rounded up to a power of two
	sharedPollers = 16   // the most CQs on one SRQ
	sharedLot     = 96   // buffers added to an SRQ at a time
)

var errGroupFull = errors.New("no room on the shared receive queue")

// A cqGroup is a few CQs, with the SRQ that their links share, if they share one. An overrun is fatal
// to a CQ, so a link joins one only if a flush of every queue on it would fit, the whole SRQ too.
type cqGroup struct {
	pollers []*poller // appended to under both alloc and mu

	srq      verbs.SRQ
	charge   ringCharge
	pool     *recvpool.Shared
	capacity int         // of the SRQ
	slabs    []*mem.Slab // guarded by alloc
}

// place reserves entries on the least busy CQ. The first CQs are all made at once, so that a
// reconnect makes none. It runs under alloc.
func (g *cqGroup) place(d *Domain, entries int) (*poller, error) {
	for len(g.pollers) < min(int(d.procs), firstPollers) {
		if err := g.addPoller(d, max(firstRoom, entries)); err != nil {
			return nil, err
		}
	}
	for {
		if p := g.reserve(d, entries); p != nil {
			return p, nil
		}
		if err := g.addPoller(d, 4*(g.pollers[len(g.pollers)-1].size-g.capacity)); err != nil {
			return nil, err
		}
	}
}

func (g *cqGroup) reserve(d *Domain, entries int) (best *poller) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range g.pollers {
		if p.room >= entries && (best == nil || p.size-p.room < best.size-best.room) {
			best = p
		}
	}
	if best != nil {
		best.room -= entries
	}
	return best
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

// maxPollers is bounded because each poller may be holding one of the SRQ's buffers.
func (g *cqGroup) maxPollers() int { return max(firstPollers, min(sharedPollers, g.capacity/16)) }

func (g *cqGroup) addPoller(d *Domain, room int) error {
	p, err := newPoller(d, g, min(g.capacity+room, d.Attr.MaxCQE))
	if err != nil {
		return err
	}
	d.mu.Lock()
	g.pollers = append(g.pollers, p)
	d.mu.Unlock()
	return nil
}

// sharedCapacity returns the largest SRQ that leaves a CQ room for links.
func (d *Domain) sharedCapacity() int {
	return min(d.Attr.MaxSRQWR, d.Attr.MaxCQE/2)
}

// canShare reports whether the device's SRQs would hold a few links besides the pool's slack,
// and the messages of a protocol that cannot cut them.
func (d *Domain) canShare() bool {
	return d.sharedCapacity() >= 16 && (d.shape.SharedSendDepth == 0 || d.shape.RecvSize <= sharedSize)
}

// joinShared reserves a link's share of an SRQ, adding buffers or, when all are full, another SRQ.
// It runs under alloc.
func (d *Domain) joinShared(role Role) (*cqGroup, *recvpool.Member, error) {
	for i := 1; ; i++ {
		if i == len(d.groups) {
			if err := d.addGroup(); err != nil {
				return nil, nil, err
			}
		}
		m, err := d.groups[i].join(d, role)
		if !errors.Is(err, errGroupFull) {
			return d.groups[i], m, err
		}
	}
}

func (d *Domain) addGroup() error {
	capacity := 8191
	if d.lean {
		capacity = 1023
	}
	capacity = min(max(capacity, 4*d.groups[len(d.groups)-1].capacity), d.sharedCapacity())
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
	d.mu.Lock()
	d.groups = append(d.groups, g)
	d.mu.Unlock()
	return nil
}

// join grows the pool for a new peer before it runs low, so that a resuming one finds room.
func (g *cqGroup) join(d *Domain, role Role) (*recvpool.Member, error) {
	if g.full(d) {
		return nil, errGroupFull
	}
	for role == Accepted && g.pool.Low() {
		if g.grow(d) != nil {
			break // what there is may be enough
		}
	}
	kept := min(MinCredits*d.stock(true).keptFrom(role), g.capacity/2) // the rest find room in other groups
	for {
		if _, spare, _ := g.pool.Census(); spare >= kept+MinCredits {
			if m := g.pool.Join(MinCredits); m != nil {
				return m, nil
			}
		}
		if err := g.grow(d); err != nil {
			return nil, err
		}
	}
}

func (g *cqGroup) grow(d *Domain) error {
	have, _, _ := g.pool.Census()
	n := min(sharedLot, g.capacity-have)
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

func (g *cqGroup) close() {
	for _, p := range g.pollers {
		_ = p.close()
	}
	if g.srq == nil || CloseHard(g.srq) == nil {
		closeSlabs(g.slabs)
		g.charge.release()
	}
}
