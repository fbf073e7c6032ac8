package link

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

const pollBatch = 32

// dormantAfter is how many turns at polling show that those who wait on a CQ are idle.
const dormantAfter = 64

// A poller dispatches the completions of one CQ to the links that share it. Whoever holds the
// token polls and runs the handlers: a user's goroutine, a drain, or the background goroutine.
//
// At all times the CQ is armed, or a waiter is spinning, or the lease timer is running. So no
// completion depends on a user's call. The lease spares a goroutine that will soon poll again the
// cost of notifications, and is used only while nobody else waits, or those who do are idle.
type poller struct {
	dom    *Domain
	group  *cqGroup
	around *neighbourhood
	cq     verbs.CQ
	charge ringCharge
	size   int           // without the entries for what links borrow
	room   int           // entries not promised to a link; guarded by dom.mu
	exit   chan struct{} // closed when the background goroutine ends

	token   sync.Mutex
	closed  bool
	links   map[uint32]*Link // by QP number
	last    *Link            // saves most look-ups
	touched [pollBatch]*Link // by the current batch
	touches int
	wcs     [pollBatch]verbs.WC
	// Those from handled up to polled are a backlog. To everyone else, they are still in the CQ.
	handled, polled int

	armed       atomic.Bool
	spinning    atomic.Bool
	waiting     atomic.Int32 // parked waiters, and links with work that waits for a completion
	wanting     atomic.Int32 // of those, the links
	lonelyTurns atomic.Int32 // users' turns since they last changed
	leased      atomic.Bool
	used        atomic.Bool // since the lease timer was set
	lease       *time.Timer

	skip    atomic.Int32 // waits to pass before the next spin
	penalty int32        // what skip is set to after a spin in vain; only the spinning goroutine uses it
}

func newPoller(d *Domain, b *cqGroup, size, borrowed int) (*poller, error) {
	charge, err := d.chargeRing(cqRing(size + borrowed))
	if err != nil {
		return nil, err
	}
	cq, err := d.device.CreateCQ(size + borrowed)
	if err != nil {
		charge.release()
		return nil, fmt.Errorf("create a completion queue on %s: %w", d.Attr.Name, err)
	}
	p := &poller{
		dom: d, group: b, cq: cq, charge: charge, size: size, room: size - b.capacity,
		around: nextNeighbourhood(), exit: make(chan struct{}), links: make(map[uint32]*Link),
	}
	p.lease = time.AfterFunc(time.Hour, p.renew)
	p.lease.Stop()
	go p.run()
	return p, nil
}

func (p *poller) run() {
	defer close(p.exit)
	for {
		p.settle()
		if err := p.cq.Wait(); err != nil {
			if !errors.Is(err, verbs.ErrClosed) {
				p.dom.fail(err)
			}
			return
		}
		p.armed.Store(false)
	}
}

// settle empties the CQ and arms it, unless a spinner or the lease covers it.
func (p *poller) settle() {
	if p.spinning.Load() {
		return
	}
	p.pollAll()
	if !p.leased.Load() || p.waiting.Load() > 0 {
		p.arm()
	}
}

// arm arms the CQ, unless it is armed or has a spinner. Whoever arms must then empty the CQ,
// spinner or not: a completion that landed just before raises no notification.
func (p *poller) arm() {
	if p.spinning.Load() || p.armed.Load() {
		return
	}
	p.token.Lock()
	mine := !p.closed && !p.dom.dead.Load() && !p.armed.Swap(true)
	if mine {
		if err := p.cq.Arm(); err != nil {
			p.dom.fail(fmt.Errorf("arm a completion queue: %w", err))
		}
	}
	p.token.Unlock()
	if mine {
		p.pollAll()
	}
}

// noteWaiters follows a change among those who wait.
func (p *poller) noteWaiters() {
	if p.lonelyTurns.Load() != 0 {
		p.lonelyTurns.Store(0)
	}
}

// waitersAreLively counts a turn, and reports whether a waiter has come or gone lately. If none has, they are
// an idle crowd, and arming for them after each turn would cost the one busy user a notification each time. They
// then wait out one lease at most.
func (p *poller) waitersAreLively() bool {
	return p.lonelyTurns.Load() < dormantAfter && p.lonelyTurns.Inc() < dormantAfter
}

// leave follows a user's turn at polling.
func (p *poller) leave() {
	switch {
	case p.waiting.Load() > 0 && (p.wanting.Load() > 0 || p.waitersAreLively()):
		p.arm()
	case !p.used.Load() || !p.leased.Load():
		p.extendLease()
	}
}

// lease returns how long a CQ may go unarmed and unpolled after a user's poll; at worst twice that. Its
// timer wakes a thread, which disturbs a busy poller. But a peer that watches for silence expects prompt
// answers, and with several paths both sides watch.
func (d *Domain) lease() time.Duration {
	lease := time.Millisecond
	if d.resources.cfg.Polling == PollBusy {
		lease *= 10
	}
	if d.resources.monitor.period.Load() != 0 {
		return lease
	}
	return max(lease, d.stretch*time.Millisecond)
}

// extendLease starts or extends the lease, for a goroutine that is likely to poll again soon.
func (p *poller) extendLease() {
	if !p.used.Load() {
		p.used.Store(true)
	}
	if !p.leased.Load() && !p.leased.Swap(true) {
		p.lease.Reset(p.dom.lease())
	}
}

// renew runs when the lease is up, and takes the CQ back unless the lease was used meanwhile.
func (p *poller) renew() {
	if p.used.Swap(false) && p.waiting.Load() == 0 {
		p.lease.Reset(p.dom.lease())
		return
	}
	p.leased.Store(false)
	p.settle()
}

// close destroys the CQ. Waiters of old links may still come to poll, and find it closed.
func (p *poller) close() {
	p.token.Lock()
	p.closed = true
	p.token.Unlock()
	p.lease.Stop()
	if CloseHard(p.cq) == nil {
		p.charge.release()
		<-p.exit
	}
}
