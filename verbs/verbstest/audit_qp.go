package verbstest

import (
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A workQueue records the outstanding requests of a send or receive queue, oldest first.
type workQueue struct {
	posting sync.Mutex // held across a post, so that the recorded order is the device's

	reqs             []request // those from head on are outstanding
	head             int
	sentinelPosted   bool // a post has contained a sentinel
	sentinelAccepted bool // the device has accepted one
}

func (wq *workQueue) outstanding() []request { return wq.reqs[wq.head:] }

func (wq *workQueue) push(r request) {
	if len(wq.reqs) == cap(wq.reqs) && wq.head >= len(wq.reqs)/2 {
		wq.reqs, wq.head = slices.Delete(wq.reqs, 0, wq.head), 0
	}
	wq.reqs = append(wq.reqs, r)
}

// checkSentinelLocked records a violation for a post after a sentinel. A sentinel that was refused may
// be posted again.
func (wq *workQueue) checkSentinelLocked(qp *auditQP, queue string, id uint64, sentinel bool) {
	if wq.sentinelAccepted || wq.sentinelPosted && !sentinel {
		qp.a.violateLocked("%#x was posted after the sentinel on the %s queue of QP %d", id, queue, qp.num)
	}
	wq.sentinelPosted = wq.sentinelPosted || sentinel
}

// finishPost records the result of a post: it forgets the last requests, which the device refused.
func (wq *workQueue) finishPost(a *Auditor, refused int, sentinelAccepted bool) {
	if refused == 0 && !sentinelAccepted {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	wq.sentinelAccepted = wq.sentinelAccepted || sentinelAccepted
	for ; refused > 0 && len(wq.reqs) > wq.head; refused-- {
		a.retireLocked(&wq.reqs[len(wq.reqs)-1])
		a.stats.Posted--
		wq.reqs = wq.reqs[:len(wq.reqs)-1]
	}
}

// index finds the request that wc completes, and says whether only unsignalled ones precede it.
func (wq *workQueue) index(wc *verbs.WC) (i int, inOrder bool) {
	inOrder = true
	reqs := wq.outstanding()
	for i := range reqs {
		if reqs[i].id == wc.ID && (reqs[i].signaled || wc.Status != verbs.StatusOK) {
			return i, inOrder
		}
		inOrder = inOrder && !reqs[i].signaled
	}
	return -1, false
}

// overtakeReads reports whether wc is a failure that has overtaken outstanding Reads, and if so makes
// its request the oldest. When siw cannot transmit a request it completes that at once, and flushes
// the earlier Reads afterwards.
func (wq *workQueue) overtakeReads(wc *verbs.WC) bool {
	if wc.Status == verbs.StatusOK {
		return false
	}
	i, inOrder := wq.index(wc)
	if i < 0 || inOrder && wc.Status == verbs.StatusFlushed { // a flush that is in order retires everything before it
		return false
	}
	reqs := wq.outstanding()
	passesRead := slices.ContainsFunc(reqs[:i], func(r request) bool { return r.read })
	passesOther := slices.ContainsFunc(reqs[:i], func(r request) bool { return r.signaled && !r.read })
	if !passesRead || passesOther {
		return false
	}
	failed := reqs[i]
	copy(reqs[1:], reqs[:i])
	reqs[0] = failed
	return true
}

type auditQP struct {
	verbs.QP
	object
	pd  *auditPD
	cq  *auditCQ
	srq *auditSRQ
	num uint32

	noLateFlush bool // of its device
	repeat      repeatedFlush

	failed     atomic.Bool // in the error state, or the user tried to put it there
	send, recv workQueue
	closedAt   uint64 // the CQ's count of closed QPs with this one; 0 while it is open

	wrs   []verbs.SendWR // for unwrapping binds; guarded by send.posting
	binds []verbs.Bind
}

func (e *auditEndpoint) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	pd, ok := domain.(interface{ audited() *auditPD })
	cq, _ := cfg.CQ.(*auditCQ)
	srq, _ := cfg.SRQ.(*auditSRQ)
	if !ok || cq == nil || srq == nil && cfg.SRQ != nil {
		return nil, errForeign
	}
	qp := &auditQP{pd: pd.audited(), cq: cq, srq: srq, noLateFlush: e.Endpoint.Device().Attr().NoLateFlush}
	parents := []*object{&e.object, &qp.pd.object, &cq.object}
	if cfg.CQ = cq.CQ; srq != nil {
		cfg.SRQ, parents = srq.inner, append(parents, &srq.object)
	}
	for _, p := range parents {
		if err := p.enter("CreateQP"); err != nil {
			return nil, err
		}
		defer p.leave()
	}
	onEvent := cfg.OnEvent
	cfg.OnEvent = func(ev verbs.Event) {
		if ev == verbs.EventQPError || ev == verbs.EventLastWQE || ev == verbs.EventDeviceGone {
			qp.failed.Store(true)
		}
		if onEvent != nil {
			onEvent(ev)
		}
	}
	inner, err := e.Endpoint.CreateQP(qp.pd.inner, cfg)
	if err != nil {
		return nil, err
	}
	qp.QP, qp.num = inner, inner.Num()
	e.a.adopt(&qp.object, "QP", Counts{QPs: 1}, parents...)
	e.a.mu.Lock()
	defer e.a.mu.Unlock()
	cq.qps[qp.num] = qp
	if _, ok := inner.(verbs.Drainer); ok {
		return auditDrainer{qp}, nil
	}
	return qp, nil
}

// PostSend records the requests before the device sees them, since they may complete at once.
func (qp *auditQP) PostSend(wrs []verbs.SendWR) (int, error) {
	if err := qp.enter("PostSend"); err != nil {
		return 0, err
	}
	defer qp.leave()
	a, wq := qp.a, &qp.send
	wq.posting.Lock()
	defer wq.posting.Unlock()
	inner, err := qp.unwrapBinds(wrs)
	if err != nil {
		return 0, err
	}
	sentinel := len(wrs)
	a.mu.Lock()
	for i := range wrs {
		wr := &wrs[i]
		wq.checkSentinelLocked(qp, "send", wr.ID, wr.Flags&verbs.SendSentinel != 0)
		if wr.Flags&verbs.SendSentinel != 0 {
			sentinel = min(sentinel, i)
		}
		r := a.recordPostLocked(qp.pd, span{id: wr.ID, use: useOf(wr)}, wr.Buf, wr.LKey)
		r.signaled, r.read = wr.Flags&verbs.SendSignaled != 0, wr.Op == verbs.OpRead
		wq.push(r)
	}
	a.mu.Unlock()
	n, err := qp.QP.PostSend(inner)
	wq.finishPost(a, len(wrs)-n, sentinel < n)
	return n, err
}

func isBind(wr verbs.SendWR) bool { return wr.Op == verbs.OpBind && wr.Bind != nil }

func (qp *auditQP) unwrapBinds(wrs []verbs.SendWR) ([]verbs.SendWR, error) {
	if !slices.ContainsFunc(wrs, isBind) {
		return wrs, nil
	}
	qp.wrs, qp.binds = append(qp.wrs[:0], wrs...), slices.Grow(qp.binds[:0], len(wrs))[:len(wrs)]
	for i, wr := range wrs {
		if !isBind(wr) {
			continue
		}
		w, _ := wr.Bind.Window.(*auditWindow)
		mr, _ := unwrapSlab(wr.Bind.Region).(*auditMR)
		if w == nil || mr == nil {
			return nil, errForeign
		}
		for _, o := range [...]*object{&w.object, &mr.object} {
			if err := o.enter("a bind"); err != nil {
				return nil, err
			}
			o.leave()
		}
		qp.binds[i] = verbs.Bind{Window: w.Window, Region: mr.MR, Access: wr.Bind.Access}
		qp.wrs[i].Bind = &qp.binds[i]
	}
	return qp.wrs, nil
}

func (qp *auditQP) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if err := qp.enter("PostRecv"); err != nil {
		return 0, err
	}
	defer qp.leave()
	a, wq := qp.a, &qp.recv
	wq.posting.Lock()
	defer wq.posting.Unlock()
	sentinel := len(wrs)
	a.mu.Lock()
	for i, wr := range wrs {
		wq.checkSentinelLocked(qp, "receive", wr.ID, wr.Sentinel)
		if wr.Sentinel {
			sentinel = min(sentinel, i)
		}
		r := a.recordPostLocked(qp.pd, span{id: wr.ID, use: useRecv}, wr.Buf, wr.LKey)
		r.signaled = true
		wq.push(r)
	}
	a.mu.Unlock()
	n, err := qp.QP.PostRecv(wrs)
	wq.finishPost(a, len(wrs)-n, sentinel < n)
	return n, err
}

func (qp *auditQP) SetError() error {
	if err := qp.enter("SetError"); err != nil {
		return err
	}
	defer qp.leave()
	qp.failed.Store(true)
	return qp.QP.SetError()
}

func (qp *auditQP) Close() error { return qp.end(qp.destroy) }

func (qp *auditQP) destroy() error {
	a, cq := qp.a, qp.cq
	// The number is free for a new QP before the device's Close returns.
	a.mu.Lock()
	delete(cq.qps, qp.num)
	cq.lingering = append(cq.lingering, qp)
	a.mu.Unlock()

	err := qp.QP.Close()

	a.mu.Lock()
	defer a.mu.Unlock()
	left := len(qp.send.outstanding()) + len(qp.recv.outstanding())
	if err != nil || left == 0 && qp.srq == nil && qp.repeat.state != repeatAllowed {
		cq.lingering = slices.DeleteFunc(cq.lingering, func(old *auditQP) bool { return old == qp })
	}
	if err != nil {
		cq.qps[qp.num] = qp
		return err
	}
	failed := qp.failed.Load() || cq.failed.Load()
	if left > 0 && !failed {
		a.violateLocked("QP %d was closed with %d work requests outstanding, and never moved to the error state", qp.num, left)
	}
	if failed && qp.noLateFlush {
		a.stats.Abandoned += int64(left)
	} else {
		a.stats.Reclaimed += int64(left)
	}
	for _, wq := range [...]*workQueue{&qp.send, &qp.recv} {
		for i := wq.head; i < len(wq.reqs); i++ {
			r := &wq.reqs[i]
			a.retireLocked(r)
			*r = request{span: span{id: r.id}, signaled: r.signaled, read: r.read} // enough to recognise a completion that is still in the CQ
		}
	}
	if qp.srq != nil {
		qp.srq.lastClose = qp.srq.seq
	}
	qp.closedAt = cq.closes.Inc()
	return nil
}

type auditDrainer struct{ *auditQP }

func (qp auditDrainer) Drain() error {
	if err := qp.enter("Drain"); err != nil {
		return err
	}
	defer qp.leave()
	qp.failed.Store(true)
	return qp.QP.(verbs.Drainer).Drain()
}

// completeLocked retires what wc completes, if it can be the next completion of one of qp's queues.
func (qp *auditQP) completeLocked(wc *verbs.WC) bool {
	if recvs := qp.recv.outstanding(); len(recvs) > 0 && recvs[0].id == wc.ID {
		qp.retireLocked(&qp.recv, 1)
	} else if qp.noLateFlush && qp.send.overtakeReads(wc) {
		qp.retireLocked(&qp.send, 1)
	} else if i, inOrder := qp.send.index(wc); inOrder {
		qp.repeat.follow(wc, qp.noLateFlush && qp.send.outstanding()[i].read)
		qp.retireLocked(&qp.send, i+1)
	} else if s := qp.srq; s != nil && s.posted[wc.ID].seq != 0 {
		s.lastDone = max(s.lastDone, s.posted[wc.ID].seq)
		s.retireLocked(wc.ID)
	} else if !qp.repeat.take(wc) {
		return false
	}
	if wc.Status != verbs.StatusOK {
		qp.failed.Store(true)
	}
	return true
}

func (qp *auditQP) retireLocked(wq *workQueue, n int) {
	for ; n > 0; n-- {
		if qp.closedAt == 0 {
			qp.a.retireLocked(&wq.reqs[wq.head])
		}
		wq.head++
	}
}

// A repeatedFlush allows one Read of a QP to be flushed a second time, straight after the first. siw
// does that to a Read that it has scheduled but not yet sent: it flushes it as outstanding, and as in
// progress.
type repeatedFlush struct {
	state repeatState
	id    uint64 // of the Read, while a repeat is allowed
}

type repeatState uint8

const (
	repeatNone repeatState = iota
	repeatAllowed
	repeatSpent
)

// follow notes a completion of the send queue, and whether the device may repeat its flush.
func (r *repeatedFlush) follow(wc *verbs.WC, repeatable bool) {
	switch {
	case r.state == repeatSpent:
	case repeatable && wc.Status == verbs.StatusFlushed:
		*r = repeatedFlush{repeatAllowed, wc.ID}
	default:
		r.state = repeatNone
	}
}

// take reports whether wc is the repeated flush, and if so allows no other.
func (r *repeatedFlush) take(wc *verbs.WC) bool {
	if r.state != repeatAllowed || wc.ID != r.id || wc.Status != verbs.StatusFlushed {
		return false
	}
	r.state = repeatSpent
	return true
}
