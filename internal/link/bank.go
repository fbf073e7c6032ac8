package link

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

const (
	firstPollers  = 4    // CQs that a bank starts with, processors permitting
	firstRoom     = 1023 // entries for links in each of them; a ring has one more, rounded up to a power of two
	sharedPollers = 16   // the most CQs on one SRQ
	sharedLot     = 96   // buffers added to an SRQ at a time
)

var errBankFull = errors.New("no room on the shared receive queue")

// A bank is a few CQs, with the SRQ that their links share, if they share one. An overrun is fatal
// to a CQ, so a link joins one only if a flush of every queue on it would fit, the whole SRQ too.
type bank struct {
	pollers []*poller // appended to under both alloc and mu

	srq      verbs.SRQ
	charge   ringCharge
	pool     *recvpool.Shared
	capacity int         // of the SRQ
	slabs    []*mem.Slab // guarded by alloc
}

// place reserves entries on the least busy CQ. The first CQs are all made at once, so that a
// reconnect makes none. It runs under alloc.
func (b *bank) place(d *Domain, entries int) (*poller, error) {
	for len(b.pollers) < min(int(d.procs), firstPollers) {
		if err := b.addPoller(d, max(firstRoom, entries)); err != nil {
			return nil, err
		}
	}
	for {
		if p := b.reserve(d, entries); p != nil {
			return p, nil
		}
		if err := b.addPoller(d, 4*(b.pollers[len(b.pollers)-1].size-b.capacity)); err != nil {
			return nil, err
		}
	}
}

func (b *bank) reserve(d *Domain, entries int) (best *poller) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range b.pollers {
		if p.room >= entries && (best == nil || p.size-p.room < best.size-best.room) {
			best = p
		}
	}
	if best != nil {
		best.room -= entries
	}
	return best
}

// full reports whether the bank could not place another link on an SRQ.
func (b *bank) full(d *Domain) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range b.pollers {
		if p.room >= d.shape.entries(true) {
			return false
		}
	}
	return len(b.pollers) >= b.maxPollers()
}

// maxPollers is bounded because each poller may be holding one of the SRQ's buffers.
func (b *bank) maxPollers() int { return max(firstPollers, min(sharedPollers, b.capacity/16)) }

func (b *bank) addPoller(d *Domain, room int) error {
	p, err := newPoller(d, b, min(b.capacity+room, d.Attr.MaxCQE))
	if err != nil {
		return err
	}
	d.mu.Lock()
	b.pollers = append(b.pollers, p)
	d.mu.Unlock()
	return nil
}

// sharedCapacity returns the largest SRQ that leaves a CQ room for links.
func (d *Domain) sharedCapacity() int {
	return min(d.Attr.MaxSRQWR, d.Attr.MaxCQE/2)
}

// canShare reports whether the device's SRQs would hold a few links besides the pool's slack.
func (d *Domain) canShare() bool { return d.sharedCapacity() >= 16 }

// joinShared reserves a link's share of an SRQ, adding buffers or, when all are full, another SRQ.
// It runs under alloc.
func (d *Domain) joinShared(role Role) (*bank, *recvpool.Member, error) {
	for i := 1; ; i++ {
		if i == len(d.banks) {
			if err := d.addBank(); err != nil {
				return nil, nil, err
			}
		}
		m, err := d.banks[i].join(d, role)
		if !errors.Is(err, errBankFull) {
			return d.banks[i], m, err
		}
	}
}

func (d *Domain) addBank() error {
	capacity := 8191
	if d.lean {
		capacity = 1023
	}
	capacity = min(max(capacity, 4*d.banks[len(d.banks)-1].capacity), d.sharedCapacity())
	charge, err := d.chargeRing(srqRing(capacity))
	if err != nil {
		return err
	}
	srq, err := d.PD.CreateSRQ(capacity)
	if err != nil {
		charge.release()
		return fmt.Errorf("create a shared receive queue on %s: %w", d.Attr.Name, err)
	}
	b := &bank{srq: srq, charge: charge, capacity: capacity}
	b.pool = recvpool.NewShared(srq, capacity, min(d.shape.RecvSize, sharedSize), b.maxPollers())
	d.mu.Lock()
	d.banks = append(d.banks, b)
	d.mu.Unlock()
	return nil
}

// join grows the pool for a new peer before it runs low, so that a resuming one finds room.
func (b *bank) join(d *Domain, role Role) (*recvpool.Member, error) {
	if b.full(d) {
		return nil, errBankFull
	}
	for role == Accepted && b.pool.Low() {
		if b.grow(d) != nil {
			break // what there is may be enough
		}
	}
	for {
		if m := b.pool.Join(MinCredits); m != nil {
			return m, nil
		}
		if err := b.grow(d); err != nil {
			return nil, err
		}
	}
}

func (b *bank) grow(d *Domain) error {
	have, _, _ := b.pool.Census()
	n := min(sharedLot, b.capacity-have)
	if n == 0 {
		return errBankFull
	}
	slab, err := d.New(n*min(d.shape.RecvSize, sharedSize), verbs.AccessLocalWrite)
	if err != nil {
		return err
	}
	b.slabs = append(b.slabs, slab)
	if err = b.pool.Add(slab.Bytes(), slab.LKey()); err != nil {
		d.retire(err)
	}
	return err
}

func (b *bank) close() {
	for _, p := range b.pollers {
		_ = p.close()
	}
	if b.srq == nil || CloseHard(b.srq) == nil {
		closeSlabs(b.slabs)
		b.charge.release()
	}
}
