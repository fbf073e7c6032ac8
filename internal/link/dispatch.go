package link

import (
	"fmt"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

// largeMessage is the size from which a message is worth leaving in its buffer for a moment, so
// that its reader can take it without a copy in between.
const largeMessage = 16 << 10

// pollAll handles every completion that was in the CQ when it was called. Others may go on adding
// to the CQ, so it stops after as many as its links can have in it.
func (p *poller) pollAll() {
	most := p.size + p.group.receives.Used() + p.dom.sends.Used()
	for polled, more := 0, true; more && polled < most+pollBatch; {
		var n int
		p.token.Lock()
		n, more = p.pollLocked(nil)
		p.token.Unlock()
		polled += n
	}
}

// pollLocked handles a batch, and returns its size and whether the CQ may hold more. Once the
// signal s is set it may leave a backlog; then the caller must leave, as after any turn.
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
		return // of an earlier QP with this number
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
		nudge(l.progress)
	} else {
		l.handler.Polled()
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
	return l.buffers.pool.Open(l.qp, l.epoch)
}

// unlist ends all dispatch to l: no handler of it is running afterwards.
func (p *poller) unlist(l *Link) {
	p.token.Lock()
	delete(p.links, l.num)
	p.last = nil
	p.token.Unlock()
	close(l.unlisted)
}
