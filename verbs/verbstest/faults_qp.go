package verbstest

import (
	"bytes"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type faultQP struct {
	verbs.QP
	injector
	ep      *faultEndpoint
	cq      *faultCQ
	num     uint32
	serial  uint64
	depth   int // of the send queue
	onEvent func(verbs.Event)

	failed     atomic.Bool // moved to the error state through this wrapper
	broken     atomic.Bool // the device has said that it is in the error state
	blackHoled atomic.Bool // in a black hole; changes under mu and events.Mutex

	// mu keeps faults, which come from any goroutine, away from a QP that is being closed. It is
	// taken before events.Mutex and the CQ's lock.
	mu     sync.Mutex
	closed bool
	held   []verbs.SendWR // sends that were accepted but not yet passed on, as in a black hole
	wrs    []verbs.SendWR // for unwrapping binds
	binds  []verbs.Bind

	traffic

	events struct {
		sync.Mutex
		held []verbs.Event
	}
}

func (e *faultEndpoint) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	pd, ok := domain.(interface{ faulty() *faultPD })
	cq, _ := cfg.CQ.(*faultCQ)
	srq, _ := cfg.SRQ.(*faultSRQ)
	if !ok || cq == nil || srq == nil && cfg.SRQ != nil {
		return nil, errForeign
	}
	if err := e.call(Call{Name: "Endpoint.CreateQP"}); err != nil {
		return nil, err
	}
	if pd.faulty().gen != e.gen || cq.gen != e.gen {
		return nil, errRemoved
	}
	if err := cq.failure.Load(); err != nil {
		return nil, err
	}
	qp := &faultQP{injector: e.injector, ep: e, cq: cq, depth: cfg.SendDepth, onEvent: cfg.OnEvent}
	if cfg.CQ, cfg.OnEvent = cq.inner, qp.event; srq != nil {
		cfg.SRQ = srq.inner
	}
	inner, err := e.Endpoint.CreateQP(pd.faulty().inner, cfg)
	if err != nil {
		return nil, err
	}
	qp.QP, qp.num = inner, inner.Num()
	cq.join(qp)
	e.f.mu.Lock()
	e.f.made++
	qp.serial = e.f.made
	e.f.qps[qp] = struct{}{}
	e.f.mu.Unlock()
	if e.gen.gone.Load() { // the removal may have missed it
		qp.kill(verbs.EventDeviceGone)
	}
	if _, ok := inner.(verbs.Drainer); ok {
		return faultDrainer{qp}, nil
	}
	return qp, nil
}

func (qp *faultQP) event(ev verbs.Event) {
	if ev == verbs.EventQPError {
		qp.broken.Store(true)
	}
	qp.events.Lock()
	blackHoled := qp.blackHoled.Load()
	if blackHoled && !slices.Contains(qp.events.held, ev) {
		qp.events.held = append(qp.events.held, ev)
	}
	qp.events.Unlock()
	if blackHoled {
		return
	}
	if ev == verbs.EventLastWQE {
		qp.cq.skipDelays()
	}
	if qp.onEvent != nil {
		qp.onEvent(ev)
	}
}

func (qp *faultQP) PostSend(wrs []verbs.SendWR) (int, error) {
	n, fault := qp.checkBatch(Call{Name: "QP.PostSend", QP: qp.num, Sends: wrs}, len(wrs))
	if n == 0 && fault != nil {
		return 0, fault
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	wrs, err := qp.unwrapBindsLocked(wrs[:n])
	switch {
	case err != nil:
		return 0, err
	case qp.shapedLocked():
		n, err = qp.dispatchLocked(wrs)
	case qp.blackHoled.Load():
		n, err = qp.holdLocked(wrs)
	default:
		n, err = qp.QP.PostSend(wrs)
	}
	if err != nil {
		return n, err
	}
	return n, fault
}

func (qp *faultQP) unwrapBindsLocked(wrs []verbs.SendWR) ([]verbs.SendWR, error) {
	if !slices.ContainsFunc(wrs, isBind) {
		return wrs, nil
	}
	qp.wrs, qp.binds = append(qp.wrs[:0], wrs...), slices.Grow(qp.binds[:0], len(wrs))[:len(wrs)]
	for i, wr := range wrs {
		if !isBind(wr) {
			continue
		}
		w, _ := wr.Bind.Window.(*faultWindow)
		mr, _ := unwrapSlab(wr.Bind.Region).(*faultMR)
		if w == nil || mr == nil {
			return nil, errForeign
		}
		qp.binds[i] = verbs.Bind{Window: w.Window, Region: mr.MR, Access: wr.Bind.Access}
		qp.wrs[i].Bind = &qp.binds[i]
	}
	return qp.wrs, nil
}

// holdLocked accepts wrs without passing them on.
func (qp *faultQP) holdLocked(wrs []verbs.SendWR) (int, error) {
	for i, wr := range wrs {
		if len(qp.held) >= qp.depth {
			return i, verbs.ErrQueueFull
		}
		qp.held = append(qp.held, cloneWR(wr))
	}
	return len(wrs), nil
}

// cloneWR returns wr with a copy of everything that the poster may reuse at once.
func cloneWR(wr verbs.SendWR) verbs.SendWR {
	if wr.Flags&verbs.SendInline != 0 {
		wr.Buf = bytes.Clone(wr.Buf)
	}
	if wr.Bind != nil {
		wr.Bind = new(*wr.Bind)
	}
	return wr
}

func (qp *faultQP) PostRecv(wrs []verbs.RecvWR) (int, error) {
	return qp.postRecv(Call{Name: "QP.PostRecv", QP: qp.num, Recvs: wrs}, qp.QP)
}

func (qp *faultQP) SetError() error {
	if err := qp.call(Call{Name: "QP.SetError", QP: qp.num}); err != nil {
		return err
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return qp.failLocked()
}

func (qp *faultQP) failLocked() error {
	qp.failed.Store(true)
	qp.cancelTrafficLocked()
	err := qp.QP.SetError()
	qp.restoreLocked()
	return err
}

func (qp *faultQP) kill(why verbs.Event) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.closed {
		return
	}
	// Errors mean that the link is dead already. An endpoint outlives its QP.
	_ = qp.failLocked()
	_ = qp.ep.Endpoint.Disconnect()
	qp.event(why)
}

func (qp *faultQP) blackHole() {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if !qp.closed && !qp.failed.Load() {
		qp.setBlackHoledLocked(true)
	}
}

// setBlackHoledLocked moves the QP into or out of a black hole. On the way out it returns the events
// that were held back.
func (qp *faultQP) setBlackHoledLocked(blackHoled bool) (held []verbs.Event) {
	qp.events.Lock()
	defer qp.events.Unlock()
	switch was := qp.blackHoled.Swap(blackHoled); {
	case blackHoled && !was:
		qp.cq.blackHoled.Inc()
	case was && !blackHoled:
		qp.cq.blackHoled.Dec()
		qp.cq.wakeUp()
		held, qp.events.held = qp.events.held, nil
	}
	return held
}

func (qp *faultQP) restore() {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	qp.restoreLocked()
}

func (qp *faultQP) restoreLocked() {
	if len(qp.held) > 0 {
		qp.postHeldLocked()
	}
	for _, ev := range qp.setBlackHoledLocked(false) {
		qp.event(ev)
	}
}

// postHeldLocked passes on what was held back. It was accepted, so it must complete even
// if the QP has failed since, and would now refuse or lose it.
func (qp *faultQP) postHeldLocked() {
	n := 0
	if !qp.losesPosts() {
		n, _ = qp.QP.PostSend(qp.held) // n shows a failure too
	}
	if n < len(qp.held) {
		qp.failed.Store(true)
		_ = qp.QP.SetError()
		qp.cancelTrafficLocked()
		qp.cq.flush(qp.num, qp.held[n:])
	}
	qp.held = qp.held[:0]
	if d, ok := qp.QP.(verbs.Drainer); ok && qp.failed.Load() {
		_ = d.Drain() // the owner's drain runs it too, and sees its error
	}
}

// losesPosts reports whether the QP has failed, on a device with NoLateFlush.
func (qp *faultQP) losesPosts() bool {
	return (qp.failed.Load() || qp.broken.Load()) && qp.ep.Endpoint.Device().Attr().NoLateFlush
}

func (qp *faultQP) Close() error {
	if err := qp.checkDestroy(Call{Name: "QP.Close", QP: qp.num}); err != nil {
		return err
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if err := qp.QP.Close(); err != nil {
		return err
	}
	qp.closed = true
	qp.cancelTrafficLocked()
	qp.held = nil
	qp.setBlackHoledLocked(false)
	qp.cq.leave(qp)
	qp.f.mu.Lock()
	defer qp.f.mu.Unlock()
	delete(qp.f.qps, qp)
	return nil
}

type faultDrainer struct{ *faultQP }

func (qp faultDrainer) Drain() error {
	if err := qp.call(Call{Name: "Drainer.Drain", QP: qp.num}); err != nil {
		return err
	}
	return qp.QP.(verbs.Drainer).Drain()
}

// traffic holds a QP's shaped requests.
type traffic struct {
	// Under the QP's lock.
	network  *network    // nil until the first shaped request
	outbound []*shapedWR // not yet posted to the inner QP

	// Under the network's lock.
	requests, responses flow

	// Under the CQ's lock.
	returning []*shapedWR // signalled and posted, with their completions not yet passed to cq.held
	completed int         // how many at the front of returning have completed on the inner QP
	flushing  bool        // one was lost, so none succeeds any more
}

func isLocal(wr verbs.SendWR) bool { return wr.Op == verbs.OpBind || wr.Op == verbs.OpInvalidate }

// shapedLocked reports whether a post must go by way of the network.
func (qp *faultQP) shapedLocked() bool {
	if qp.ep.path.Load().network.shaped.Load() {
		return qp.ep.connected.Load() && !qp.closed && !qp.failed.Load() && (!qp.broken.Load() || len(qp.outbound) > 0)
	}
	return qp.network != nil && (len(qp.outbound) > 0 || qp.cq.awaits(qp)) // shaping is off, but no request may overtake those still on the network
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
		p := &shapedWR{qp: qp, wr: cloneWR(wr)}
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

// arrive is called each time that p has crossed the network, in either direction.
func (qp *faultQP) arrive(p *shapedWR) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if len(qp.outbound) == 0 || qp.outbound[0] != p {
		qp.cq.markBack(p)
		return
	}
	qp.postFirstLocked()
	switch back := qp.ep.direction.reverse(); {
	case qp.failed.Load():
	case p.wr.Op == verbs.OpRead:
		qp.network.send(back, &qp.responses, p, len(p.wr.Buf))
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
		qp.cq.markBack(p)
	}
}

func (qp *faultQP) postFirstLocked() {
	p := shift(&qp.outbound)
	if p.wr.Flags&verbs.SendSignaled != 0 {
		qp.cq.await(p)
	}
	qp.held = append(qp.held, p.wr)
	switch {
	case qp.blackHoled.Load():
	case qp.broken.Load():
		_ = qp.failLocked() // it has failed already
	default:
		qp.postHeldLocked()
	}
}

// cancelTrafficLocked takes the requests of a failed or closed QP off the network. Those that had not
// crossed go to qp.held.
func (qp *faultQP) cancelTrafficLocked() {
	if qp.network == nil {
		return
	}
	qp.network.drop(qp.ep.direction, &qp.requests)
	qp.network.drop(qp.ep.direction.reverse(), &qp.responses)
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
