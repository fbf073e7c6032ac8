package verbstest

import (
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A ledger holds one queue's outstanding requests, oldest first.
type ledger struct {
	posting sync.Mutex // held across a post, so that the ledger's order is the device's

	reqs   []request // those from head on are outstanding
	head   int
	sealed bool // a sentinel was offered
	taken  bool // and the device took it
}

func (l *ledger) outstanding() []request { return l.reqs[l.head:] }

func (l *ledger) push(r request) {
	if len(l.reqs) == cap(l.reqs) && l.head >= len(l.reqs)/2 {
		l.reqs, l.head = slices.Delete(l.reqs, 0, l.head), 0
	}
	l.reqs = append(l.reqs, r)
}

// admitLocked holds the poster to its sentinel. One that was refused may be offered again.
func (l *ledger) admitLocked(qp *auditQP, queue string, id uint64, sentinel bool) {
	if l.taken || l.sealed && !sentinel {
		qp.a.violateLocked("%#x was posted after the sentinel on the %s queue of QP %d", id, queue, qp.num)
	}
	l.sealed = l.sealed || sentinel
}

// settle takes back the last requests of a post, which the device refused.
func (l *ledger) settle(a *Auditor, refused int, sentinelTaken bool) {
	if refused == 0 && !sentinelTaken {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	l.taken = l.taken || sentinelTaken
	for ; refused > 0 && len(l.reqs) > l.head; refused-- {
		a.retireLocked(&l.reqs[len(l.reqs)-1])
		a.stats.Posted--
		l.reqs = l.reqs[:len(l.reqs)-1]
	}
}

// index finds the request that wc completes, and says whether only unsignalled ones precede it.
func (l *ledger) index(wc *verbs.WC) (i int, inOrder bool) {
	inOrder = true
	reqs := l.outstanding()
	for i := range reqs {
		if reqs[i].id == wc.ID && (reqs[i].signaled || wc.Status != verbs.StatusOK) {
			return i, inOrder
		}
		inOrder = inOrder && !reqs[i].signaled
	}
	return -1, false
}

// overtakeReads reports whether wc is a failure that has passed outstanding Reads, and if so makes
// its request the oldest. siw completes a request that it cannot transmit at once, and flushes the
// Reads before it afterwards.
func (l *ledger) overtakeReads(wc *verbs.WC) bool {
	if wc.Status == verbs.StatusOK {
		return false
	}
	i, inOrder := l.index(wc)
	if i < 0 || inOrder && wc.Status == verbs.StatusFlushed { // a flush in order ends all before it
		return false
	}
	reqs := l.outstanding()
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
	repeat      repeat

	failed     atomic.Bool // in the error state, or the user tried to put it there
	send, recv ledger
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

// Requests enter the ledger before the device sees them, since they may complete at once.
func (qp *auditQP) PostSend(wrs []verbs.SendWR) (int, error) {
	if err := qp.enter("PostSend"); err != nil {
		return 0, err
	}
	defer qp.leave()
	a, l := qp.a, &qp.send
	l.posting.Lock()
	defer l.posting.Unlock()
	inner, err := qp.unwrapBinds(wrs)
	if err != nil {
		return 0, err
	}
	sentinel := len(wrs)
	a.mu.Lock()
	for i := range wrs {
		wr := &wrs[i]
		l.admitLocked(qp, "send", wr.ID, wr.Flags&verbs.SendSentinel != 0)
		if wr.Flags&verbs.SendSentinel != 0 {
			sentinel = min(sentinel, i)
		}
		r := a.lendLocked(qp.pd, span{id: wr.ID, use: useOf(wr)}, wr.Buf, wr.LKey)
		r.signaled, r.read = wr.Flags&verbs.SendSignaled != 0, wr.Op == verbs.OpRead
		l.push(r)
	}
	a.mu.Unlock()
	n, err := qp.QP.PostSend(inner)
	l.settle(a, len(wrs)-n, sentinel < n)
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
		mr, _ := bare(wr.Bind.Region).(*auditMR)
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
	a, l := qp.a, &qp.recv
	l.posting.Lock()
	defer l.posting.Unlock()
	sentinel := len(wrs)
	a.mu.Lock()
	for i, wr := range wrs {
		l.admitLocked(qp, "receive", wr.ID, wr.Sentinel)
		if wr.Sentinel {
			sentinel = min(sentinel, i)
		}
		r := a.lendLocked(qp.pd, span{id: wr.ID, use: useRecv}, wr.Buf, wr.LKey)
		r.signaled = true
		l.push(r)
	}
	a.mu.Unlock()
	n, err := qp.QP.PostRecv(wrs)
	l.settle(a, len(wrs)-n, sentinel < n)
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
	cq.ghosts = append(cq.ghosts, qp)
	a.mu.Unlock()

	err := qp.QP.Close()

	a.mu.Lock()
	defer a.mu.Unlock()
	left := len(qp.send.outstanding()) + len(qp.recv.outstanding())
	if err != nil || left == 0 && qp.srq == nil && qp.repeat.state != repeatAllowed {
		cq.ghosts = slices.DeleteFunc(cq.ghosts, func(g *auditQP) bool { return g == qp })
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
	for _, l := range [...]*ledger{&qp.send, &qp.recv} {
		for i := l.head; i < len(l.reqs); i++ {
			r := &l.reqs[i]
			a.retireLocked(r)
			*r = request{span: span{id: r.id}, signaled: r.signaled, read: r.read} // to know a lingering completion by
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

type sharedRecv struct {
	request
	seq uint64 // position in the order of posting, from 1
}

type auditSRQ struct {
	object
	inner   verbs.SRQ
	pd      *auditPD
	posting sync.Mutex

	posted    map[uint64]sharedRecv // by id
	seq       uint64                // of the last receive posted
	lastDone  uint64                // the highest seq that completed
	lastClose uint64                // seq when a QP was last closed
}

func (s *auditSRQ) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if err := s.enter("PostRecv"); err != nil {
		return 0, err
	}
	defer s.leave()
	a := s.a
	s.posting.Lock()
	defer s.posting.Unlock()
	a.mu.Lock()
	for _, wr := range wrs {
		if _, ok := s.posted[wr.ID]; ok && !s.writeOffLocked(wr.ID) {
			a.violateLocked("receive %#x was posted while the device owns its buffer, or one with its id", wr.ID)
			s.retireLocked(wr.ID)
		}
		r := a.lendLocked(s.pd, span{id: wr.ID, use: useRecv, srq: s}, wr.Buf, wr.LKey)
		s.seq++
		s.posted[wr.ID] = sharedRecv{r, s.seq}
	}
	a.mu.Unlock()
	n, err := s.inner.PostRecv(wrs)
	if n < len(wrs) {
		a.mu.Lock()
		defer a.mu.Unlock()
		for _, wr := range wrs[n:] {
			s.retireLocked(wr.ID)
			a.stats.Posted--
		}
	}
	return n, err
}

func (s *auditSRQ) retireLocked(id uint64) {
	if r, ok := s.posted[id]; ok {
		s.a.retireLocked(&r.request)
		delete(s.posted, id)
	}
}

// writeOffLocked retires a receive if a closed QP may have taken it: a later one has completed, so
// it has left the SRQ, and a QP was closed since it was posted.
func (s *auditSRQ) writeOffLocked(id uint64) bool {
	if seq := s.posted[id].seq; seq >= s.lastDone || seq > s.lastClose {
		return false
	}
	s.retireLocked(id)
	s.a.stats.Recovered++
	return true
}

func (s *auditSRQ) Close() error {
	return s.end(func() error {
		if err := s.inner.Close(); err != nil {
			return err
		}
		s.a.mu.Lock()
		defer s.a.mu.Unlock()
		for id := range s.posted {
			s.retireLocked(id)
		}
		return nil
	})
}
