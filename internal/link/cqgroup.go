package link

import (
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

const (
	firstPollers  = 4    // CQs that a group starts with, processors permitting
	firstRoom     = 1023 // entries for links in each; a device adds one, and rounds up to a power of two
	sharedPollers = 16   // the most CQs on one SRQ

	// A link with receives of its own is worth a CQ. Links on an SRQ are cheap, so a CQ gets linksPerCQ of them before
	// the next is made, and an SRQ gets cqsPerSRQ CQs.
	linksPerCQ = 8
	cqsPerSRQ  = 8
)

// A cqGroup is a few CQs, and the SRQ of their links if they have one. An overrun is fatal to a CQ. So a link joins one
// only if it would hold a flush of every queue on it, of the whole SRQ, and of all that links may borrow.
type cqGroup struct {
	pollers []*poller // appended to under both alloc and mu

	srq      verbs.SRQ
	charge   ringCharge
	pool     *recvpool.Shared
	capacity int         // of the SRQ
	slabs    []*mem.Slab // guarded by alloc
	receives mem.Quota   // limits the receives that its links borrow
}

// assignCQ reserves entries on the least busy CQ. The first CQs are all made at once, and more only for new sessions,
// so that a reconnect makes none. It runs under alloc.
func (g *cqGroup) assignCQ(d *Domain, entries int, role Role) (*poller, error) {
	target, linksEach := d.targetCQs(), 1
	if g.srq != nil {
		target, linksEach = min(target, cqsPerSRQ, g.maxPollers()), linksPerCQ
	}
	for len(g.pollers) < min(target, firstPollers) {
		if err := g.addPoller(d, d.firstRoom(entries)); err != nil {
			return nil, err
		}
	}
	if n := len(g.pollers); n < target && role.isNew() && g.load(d) >= n*linksEach*entries {
		_ = g.addPoller(d, d.firstRoom(entries)) // the link can do without
	}
	for {
		if p := g.reserve(d, entries); p != nil {
			return p, nil
		}
		// Every CQ is full. The next is sized by the load so far, so that their number grows slowly.
		if err := g.addPoller(d, max(firstRoom, entries, 4*g.load(d)/max(target, 2))); err != nil {
			return nil, err
		}
	}
}

// load returns the entries that the group's links have reserved.
func (g *cqGroup) load(d *Domain) (entries int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range g.pollers {
		entries += p.size - g.capacity - p.room
	}
	return entries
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

// maxPollers is bounded because each poller may be holding one of the SRQ's buffers.
func (g *cqGroup) maxPollers() int { return max(firstPollers, min(sharedPollers, g.capacity/16)) }

func (g *cqGroup) addPoller(d *Domain, room int) error {
	borrowed := d.sends.Limit
	if g.srq == nil {
		borrowed += g.receives.Limit
	}
	p, err := newPoller(d, g, min(g.capacity+room, d.Attr.MaxCQE-borrowed), borrowed)
	if err != nil {
		return err
	}
	d.mu.Lock()
	g.pollers = append(g.pollers, p)
	d.mu.Unlock()
	return nil
}

// close reports whether it has closed the SRQ. If not, the device may still write to the SRQ's buffers.
func (g *cqGroup) close() bool {
	for _, p := range g.pollers {
		p.close()
	}
	if g.srq != nil && CloseHard(g.srq) != nil {
		return false
	}
	closeSlabs(g.slabs)
	g.charge.release()
	return true
}
