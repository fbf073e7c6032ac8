package link

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

const pollBatch = 32

// idleAfter is how many turns at polling, with no waiter coming or going, show that a CQ's waiters are idle.
const idleAfter = 64

// A poller dispatches the completions of one CQ to the links that share it. Whoever holds mu polls and runs the
// handlers: a user's goroutine, a drain, or the background goroutine.
//
// At all times the CQ is armed, or a waiter is spinning, or the lease timer is running. So no completion depends on a
// user's call. A lease leaves the CQ unarmed for a goroutine that will soon poll again, which saves it notifications.
// It is used only while nobody else waits, or those who do are idle.
type poller struct {
	dom    *Domain
	group  *cqGroup
	wakes  *wakeCounter
	cq     verbs.CQ
	charge ringCharge
	size   int           // of the CQ, without the entries for what links borrow
	room   int           // entries not promised to a link; guarded by dom.mu
	exit   chan struct{} // closed when the background goroutine ends

	mu      sync.Mutex
	closed  bool
	links   map[uint32]*Link // by QP number
	last    *Link            // saves most look-ups
	touched [pollBatch]*Link // the links with completions in the current batch
	touches int
	wcs     [pollBatch]verbs.WC
	// wcs[handled:polled] is a backlog, which the next poll handles before it goes to the CQ.
	handled, polled int

	armed      atomic.Bool
	spinning   atomic.Bool
	waiting    atomic.Int32 // parked waiters, and links with work that waits for a completion
	keptArmed  atomic.Int32 // of those, the links
	quietTurns atomic.Int32 // users' turns at polling since a waiter last came or went
	leased     atomic.Bool
	used       atomic.Bool // a user has polled since the lease timer was set
	lease      *time.Timer

	skip      atomic.Int32    // waits to pass before the next spin
	spinAfter atomic.Duration // by Now; 0 unless a spin has lost its core lately

	// Only the spinner uses these.
	penalty    int32 // what skip is set to after a spin that found nothing
	coreIsFree bool  // at the last yield no other thread was ready
}

func newPoller(d *Domain, g *cqGroup, size, borrowed int) (*poller, error) {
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
		dom: d, group: g, cq: cq, charge: charge, size: size, room: size - g.capacity,
		wakes: wakeCounterAt(wakeCounters.next.Inc()), exit: make(chan struct{}), links: make(map[uint32]*Link),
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
	p.mu.Lock()
	mine := !p.closed && !p.dom.dead.Load() && !p.armed.Swap(true)
	if mine {
		if err := p.cq.Arm(); err != nil {
			p.dom.fail(fmt.Errorf("arm a completion queue: %w", err))
		}
	}
	p.mu.Unlock()
	if mine {
		p.pollAll()
	}
}

// noteWaiters follows a change among those who wait.
func (p *poller) noteWaiters() {
	if p.quietTurns.Load() != 0 {
		p.quietTurns.Store(0)
	}
}

// waitersAreActive counts a turn, and reports whether a waiter has come or gone lately. If not, arming for the idle
// waiters after each turn would cost the one busy user a notification each time. So they wait for a lease instead.
func (p *poller) waitersAreActive() bool {
	return p.quietTurns.Load() < idleAfter && p.quietTurns.Inc() < idleAfter
}

// leave follows a user's turn at polling, and arms the CQ or leases it.
func (p *poller) leave() {
	switch {
	case p.waiting.Load() > 0 && (p.keptArmed.Load() > 0 || p.waitersAreActive()):
		p.arm()
	case !p.used.Load() || !p.leased.Load():
		p.extendLease()
	}
}

// lease returns how long a CQ may go unarmed and unpolled after a user's poll; at worst it is twice that. Longer is
// faster, since the timer wakes a thread. But a peer that watches for silence expects prompt answers.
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
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.lease.Stop()
	if CloseHard(p.cq) == nil {
		p.charge.release()
		<-p.exit
	}
}

// largeMessage is the size from which a message is worth leaving in its buffer for a moment, so
// that its reader can take it without a copy in between.
const largeMessage = 16 << 10

// pollAll handles every completion that was in the CQ when it was called. Others may go on adding
// to the CQ, so it stops after as many as its links can have in it.
func (p *poller) pollAll() {
	most := p.size + p.group.receives.Used() + p.dom.sends.Used()
	for polled, more := 0, true; more && polled < most+pollBatch; {
		var n int
		p.mu.Lock()
		n, more = p.pollLocked(nil)
		p.mu.Unlock()
		polled += n
	}
}

// pollLocked handles a batch, and returns its size and whether the CQ may hold more. Once the signal s is set it may
// stop early and leave a backlog, so the caller must follow with leave.
func (p *poller) pollLocked(s *Signal) (n int, more bool) {
	if p.closed {
		return 0, false
	}
	more = p.handled < p.polled
	if !more {
		polled, err := p.cq.Poll(p.wcs[:])
		if err != nil {
			p.dom.fail(fmt.Errorf("poll a completion queue: %w", err))
		}
		if polled == 0 {
			return 0, false
		}
		p.handled, p.polled, more = 0, polled, polled == pollBatch
	}
	first := p.handled
	for p.handled < p.polled {
		wc := &p.wcs[p.handled]
		p.handled++
		p.dispatchLocked(wc)
		// No notification will come for a backlog, so an armed CQ must not have one.
		if wc.Len >= largeMessage && s != nil && s.isSet() && !p.armed.Load() && p.waiting.Load() == 0 {
			break
		}
	}
	for i := 0; i < p.touches; i++ {
		p.touched[i].polledLocked()
		p.touched[i] = nil
	}
	p.touches = 0
	return p.handled - first, more
}

func (p *poller) dispatchLocked(wc *verbs.WC) {
	l := p.last
	if l == nil || l.num != wc.QP {
		l = p.links[wc.QP]
		p.last = l
	}
	kind, life, _ := epoch.Split(wc.ID)
	switch {
	case kind == epoch.SharedRecv:
		// The buffer goes back to the SRQ even if its link is gone.
		var member *recvpool.Member
		var deliver func([]byte)
		if l != nil {
			member, deliver = l.member, l.deliver
		}
		if err := p.group.pool.Complete(wc, member, deliver); err != nil {
			p.dom.retire(err)
		}
		if l == nil {
			return
		}
	case l == nil || life != l.epoch:
		return // the completion is of an earlier QP with this number
	default:
		l.complete(wc, kind)
	}
	if wc.Status != verbs.StatusOK {
		l.failBy(wc)
	}
	if !l.touched {
		l.touched = true
		p.touched[p.touches] = l
		p.touches++
	}
}

// polledLocked follows a batch that held completions of the link.
func (l *Link) polledLocked() {
	l.touched = false
	if l.loans.queue.Len() > 0 {
		l.repostLocked()
	}
	if l.failed.Load() {
		Wake(l.progress)
	} else {
		l.handler.Polled()
	}
}

// list makes l's completions findable, and only then posts its receives, which may flush at once.
//
// A QP number can be reused as soon as its QP is destroyed, while that QP's SRQ completions, which
// carry no epoch, are still in the CQ. So l waits for the number's last holder to be unlisted.
func (p *poller) list(l *Link) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for old := p.links[l.num]; old != nil; old = p.links[l.num] {
		p.mu.Unlock()
		<-old.unlisted
		p.mu.Lock()
	}
	p.links[l.num] = l
	if l.member != nil {
		return nil
	}
	return l.buffers.pool.Open(l.qp, l.epoch)
}

// unlist ends all dispatch to l: no handler of it is running afterwards.
func (p *poller) unlist(l *Link) {
	p.mu.Lock()
	delete(p.links, l.num)
	p.last = nil
	p.mu.Unlock()
	close(l.unlisted)
}
