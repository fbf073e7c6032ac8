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

const (
	pollBatch = 32
	// leaseTime is how long a CQ may go unarmed and unpolled between two spins.
	leaseTime = time.Millisecond
)

// A poller dispatches the completions of one CQ to the links that share it. Whoever holds the
// token polls and runs the handlers: a waiter that spins, a drain, or the background goroutine.
//
// At all times the CQ is armed, or a waiter is spinning, or the lease timer is running. So no
// completion depends on a user's call. The lease spares a goroutine that will soon spin again the
// cost of notifications, and is used only while nobody else waits.
type poller struct {
	dom  *Domain
	bank *bank
	cq   verbs.CQ
	size int
	room int           // entries not promised to a link; guarded by dom.mu
	exit chan struct{} // closed when the background goroutine ends

	token   sync.Mutex
	closed  bool
	links   map[uint32]*Link // by QP number
	last    *Link            // saves most look-ups
	touched []*Link
	wcs     [pollBatch]verbs.WC

	armed    atomic.Bool
	spinning atomic.Bool
	waiting  atomic.Int32 // parked waiters, and links with work that waits for a completion
	leased   atomic.Bool
	spun     atomic.Bool // since the lease timer was set
	lease    *time.Timer

	skip    atomic.Int32 // waits to pass before the next spin
	penalty int32        // the spinner's
}

func newPoller(d *Domain, b *bank, size int) (*poller, error) {
	cq, err := d.device.CreateCQ(size)
	if err != nil {
		return nil, fmt.Errorf("create a completion queue on %s: %w", d.Attr.Name, err)
	}
	p := &poller{
		dom: d, bank: b, cq: cq, size: size, room: size - b.capacity,
		exit: make(chan struct{}), links: make(map[uint32]*Link),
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

// settle leaves the CQ empty and armed, unless a spinner takes over first. Whoever arms must then
// empty the CQ, spinner or not: a completion that landed just before raises no notification.
func (p *poller) settle() {
	for polled := 0; !p.spinning.Load(); {
		p.token.Lock()
		n := p.pollLocked()
		polled += n
		// Under endless traffic a user's goroutine must get away: arming wakes the background.
		if n == pollBatch && polled < p.size {
			p.token.Unlock()
			continue
		}
		arm := !p.closed && !p.dom.dead.Load() && !p.armed.Swap(true)
		if arm {
			if err := p.cq.Arm(); err != nil {
				p.dom.fail(fmt.Errorf("arm a completion queue: %w", err))
			}
		}
		p.token.Unlock()
		if arm {
			p.empty()
		}
		return
	}
}

// attend counts someone who waits for a completion without polling, and makes sure that one will
// be seen at once.
func (p *poller) attend(delta int32) {
	if p.waiting.Add(delta); delta > 0 && !p.armed.Load() {
		p.settle()
	}
}

// release ends a spin.
func (p *poller) release() {
	p.spinning.Store(false)
	switch {
	case p.armed.Load():
	case p.waiting.Load() > 0:
		p.settle()
	default:
		if !p.spun.Load() {
			p.spun.Store(true)
		}
		if !p.leased.Load() && !p.leased.Swap(true) {
			p.lease.Reset(leaseTime)
		}
	}
}

// renew runs when the lease is up, and takes the CQ back unless a waiter has spun meanwhile.
func (p *poller) renew() {
	if p.spun.Swap(false) && p.waiting.Load() == 0 {
		p.lease.Reset(leaseTime)
		return
	}
	p.leased.Store(false)
	p.settle()
}

// empty handles every completion that was in the CQ when it was called. Others may go on adding
// to the CQ, so it stops after as many as the CQ holds.
func (p *poller) empty() {
	for polled, n := 0, pollBatch; n == pollBatch && polled < p.size; polled += n {
		p.token.Lock()
		n = p.pollLocked()
		p.token.Unlock()
	}
}

func (p *poller) pollLocked() int {
	if p.closed {
		return 0
	}
	n, err := p.cq.Poll(p.wcs[:])
	for i := range p.wcs[:n] {
		p.dispatchLocked(&p.wcs[i])
	}
	for i, l := range p.touched {
		p.touched[i], l.touched = nil, false
		if l.failed.Load() {
			l.hint()
		} else {
			l.handler.Polled(l)
		}
	}
	p.touched = p.touched[:0]
	if err != nil {
		p.dom.fail(fmt.Errorf("poll a completion queue: %w", err))
	}
	return n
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
		if err := p.bank.pool.Complete(wc, member, deliver); err != nil {
			p.dom.retire(err)
		}
		if l == nil {
			return
		}
	case l == nil || life != l.epoch:
		return // of an earlier QP with this number
	default:
		l.complete(wc, kind)
	}
	l.check(wc)
	if !l.touched {
		l.touched = true
		p.touched = append(p.touched, l)
	}
}

// list makes l's completions findable, and only then posts its receives, which may flush at once.
//
// A QP number can be reused as soon as its QP is destroyed, while that QP's SRQ completions, which
// carry no epoch, are still in the CQ. So l waits for the number's last holder to be unlisted.
func (p *poller) list(l *Link) error {
	p.token.Lock()
	defer p.token.Unlock()
	for old := p.links[l.num]; old != nil; old = p.links[l.num] {
		p.token.Unlock()
		<-old.unlisted
		p.token.Lock()
	}
	p.links[l.num] = l
	if l.member != nil {
		return nil
	}
	return l.kit.pool.Open(l.qp, l.epoch)
}

// unlist ends all dispatch to l: no handler of it is running afterwards.
func (p *poller) unlist(l *Link) {
	p.token.Lock()
	delete(p.links, l.num)
	p.last = nil
	p.token.Unlock()
	close(l.unlisted)
}

// each calls f for every link, under the token.
func (p *poller) each(f func(*Link)) {
	p.token.Lock()
	defer p.token.Unlock()
	for _, l := range p.links {
		f(l)
	}
}

// close destroys the CQ. Waiters of old links may still come to poll, and find it closed.
func (p *poller) close() error {
	p.token.Lock()
	p.closed = true
	p.token.Unlock()
	p.lease.Stop()
	if err := CloseHard(p.cq); err != nil {
		return err
	}
	<-p.exit
	return nil
}
