package verbstest

import (
	"time"

	"github.com/goxprt/xprt/verbs"
)

// A parcel is a work request on a shaped path. It crosses, and only then is it posted to the inner QP.
// It crosses back as an acknowledgement or as a Read's data, and only then is its completion shown.
type parcel struct {
	qp *faultQP
	wr verbs.SendWR

	// Under the network's lock.
	unsent  float64
	arrives time.Time

	// Under the CQ's lock.
	back bool
	lost bool // on its way back
	wc   verbs.WC
}

// traffic is a QP's parcels.
type traffic struct {
	// Under the QP's lock.
	network  *network  // nil until the first parcel
	outbound []*parcel // not yet posted to the inner QP

	// Under the network's lock.
	requests, answers flow

	// Under the CQ's lock.
	returning []*parcel // signalled and posted, with their completions still to be shown
	completed int       // those at its front whose completions have been polled
	flushing  bool      // one was lost, so none succeeds any more
}

func isLocal(wr verbs.SendWR) bool { return wr.Op == verbs.OpBind || wr.Op == verbs.OpInvalidate }

// shapedLocked reports whether a post must go by way of the network.
func (qp *faultQP) shapedLocked() bool {
	if qp.ep.path.Load().network.shaped.Load() {
		return qp.ep.connected.Load() && !qp.closed && !qp.failed.Load() && (!qp.broken.Load() || len(qp.outbound) > 0)
	}
	return qp.network != nil && (len(qp.outbound) > 0 || qp.cq.awaits(qp)) // nothing may overtake those
}

func (qp *faultQP) dispatchLocked(wrs []verbs.SendWR) (int, error) {
	if qp.network == nil {
		qp.network = &qp.ep.path.Load().network
		qp.cq.shaped.Store(true)
	}
	for i, wr := range wrs {
		if len(qp.outbound)+len(qp.held) >= qp.depth {
			return i, verbs.ErrQueueFull
		}
		p := &parcel{qp: qp, wr: keep(wr)}
		qp.outbound = append(qp.outbound, p)
		switch {
		case isLocal(wr):
			qp.runLocalLocked()
		case wr.Op == verbs.OpRead:
			qp.network.send(qp.ep.direction, &qp.requests, p, 0)
		default:
			qp.network.send(qp.ep.direction, &qp.requests, p, len(wr.Buf))
		}
	}
	return len(wrs), nil
}

// arrive is called each time that a parcel has crossed.
func (qp *faultQP) arrive(p *parcel) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if len(qp.outbound) == 0 || qp.outbound[0] != p {
		qp.cq.welcome(p)
		return
	}
	qp.postFirstLocked()
	switch back := qp.ep.direction.reverse(); {
	case qp.failed.Load():
	case p.wr.Op == verbs.OpRead:
		qp.network.send(back, &qp.answers, p, len(p.wr.Buf))
	case p.wr.Flags&verbs.SendSignaled != 0:
		qp.network.send(back, nil, p, 0)
	}
	qp.runLocalLocked()
}

// runLocalLocked runs the requests at the front that need no peer.
func (qp *faultQP) runLocalLocked() {
	for len(qp.outbound) > 0 && isLocal(qp.outbound[0].wr) {
		p := qp.outbound[0]
		qp.postFirstLocked()
		qp.cq.welcome(p)
	}
}

func (qp *faultQP) postFirstLocked() {
	p := shift(&qp.outbound)
	if p.wr.Flags&verbs.SendSignaled != 0 {
		qp.cq.await(p)
	}
	qp.held = append(qp.held, p.wr)
	switch {
	case qp.dark.Load():
	case qp.broken.Load():
		_ = qp.failLocked() // it has failed already
	default:
		qp.postHeldLocked()
	}
}

// recallLocked takes the parcels of a QP that has ended off the network, and holds those that have not crossed.
func (qp *faultQP) recallLocked() {
	if qp.network == nil {
		return
	}
	qp.network.drop(qp.ep.direction, &qp.requests)
	qp.network.drop(qp.ep.direction.reverse(), &qp.answers)
	for _, p := range qp.outbound {
		qp.held = append(qp.held, p.wr)
	}
	qp.outbound = nil
	qp.cq.mu.Lock()
	defer qp.cq.mu.Unlock()
	for _, p := range qp.returning {
		p.lost = p.lost || !p.back && !qp.broken.Load() // a device that fails a request has completed the earlier ones
	}
	qp.cq.giveUpLocked(qp)
}

func (cq *faultCQ) await(p *parcel) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	p.qp.returning = append(p.qp.returning, p)
}

func (cq *faultCQ) awaits(qp *faultQP) bool {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return len(qp.returning) > 0
}

// welcome notes that a parcel is back.
func (cq *faultCQ) welcome(p *parcel) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	p.back = true
	cq.showLocked(p.qp)
}

// claimLocked reports whether wc is a parcel's, and keeps it until that is back.
func (cq *faultCQ) claimLocked(qp *faultQP, wc verbs.WC) bool {
	if wc.Status != verbs.StatusOK {
		cq.giveUpLocked(qp)
	}
	if qp.completed == len(qp.returning) || qp.returning[qp.completed].wr.ID != wc.ID {
		return false
	}
	qp.returning[qp.completed].wc = wc
	qp.completed++
	cq.showLocked(qp)
	return true
}

// giveUpLocked stops waiting for a failed QP's parcels.
func (cq *faultCQ) giveUpLocked(qp *faultQP) {
	for _, p := range qp.returning {
		p.back = true
	}
	cq.showLocked(qp)
}

func (cq *faultCQ) showLocked(qp *faultQP) {
	for ; qp.completed > 0 && qp.returning[0].back; qp.completed-- {
		p := shift(&qp.returning)
		if qp.flushing = qp.flushing || p.lost; qp.flushing && p.wc.Status == verbs.StatusOK {
			p.wc.Status = verbs.StatusFlushed
		}
		cq.held = append(cq.held, heldWC{p.wc, qp, time.Now().Add(cq.f.delay.Load())})
		cq.wakeUp()
	}
}
