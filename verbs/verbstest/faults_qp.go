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
	site
	ep      *faultEndpoint
	cq      *faultCQ
	num     uint32
	serial  uint64
	depth   int // of the send queue
	onEvent func(verbs.Event)

	failed atomic.Bool // moved to the error state through this wrapper
	broken atomic.Bool // the device has said that it is in the error state
	dark   atomic.Bool // in a black hole; changes under mu and events.Mutex

	// mu keeps faults, which come from any goroutine, away from a QP that is being closed. It is
	// taken before events.Mutex and the CQ's lock.
	mu     sync.Mutex
	closed bool
	held   []verbs.SendWR // accepted and not yet passed on, as in the dark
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
	if pd.faulty().life != e.life || cq.life != e.life {
		return nil, errRemoved
	}
	if err := cq.failure.Load(); err != nil {
		return nil, err
	}
	qp := &faultQP{site: e.site, ep: e, cq: cq, depth: cfg.SendDepth, onEvent: cfg.OnEvent}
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
	if e.life.gone.Load() { // the removal may have missed it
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
	dark := qp.dark.Load()
	if dark && !slices.Contains(qp.events.held, ev) {
		qp.events.held = append(qp.events.held, ev)
	}
	qp.events.Unlock()
	if dark {
		return
	}
	if ev == verbs.EventLastWQE {
		qp.cq.hurry()
	}
	if qp.onEvent != nil {
		qp.onEvent(ev)
	}
}

func (qp *faultQP) PostSend(wrs []verbs.SendWR) (int, error) {
	n, fault := qp.batch(Call{Name: "QP.PostSend", QP: qp.num, Sends: wrs}, len(wrs))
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
	case qp.dark.Load():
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
		mr, _ := bare(wr.Bind.Region).(*faultMR)
		if w == nil || mr == nil {
			return nil, errForeign
		}
		qp.binds[i] = verbs.Bind{Window: w.Window, Region: mr.MR, Access: wr.Bind.Access}
		qp.wrs[i].Bind = &qp.binds[i]
	}
	return qp.wrs, nil
}

// holdLocked keeps wrs back.
func (qp *faultQP) holdLocked(wrs []verbs.SendWR) (int, error) {
	for i, wr := range wrs {
		if len(qp.held) >= qp.depth {
			return i, verbs.ErrQueueFull
		}
		qp.held = append(qp.held, keep(wr))
	}
	return len(wrs), nil
}

// keep returns wr with a copy of all that the poster may reuse at once.
func keep(wr verbs.SendWR) verbs.SendWR {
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
	qp.recallLocked()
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

func (qp *faultQP) darken() {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if !qp.closed && !qp.failed.Load() {
		qp.setDarkLocked(true)
	}
}

// setDarkLocked returns the events that were held back.
func (qp *faultQP) setDarkLocked(dark bool) (held []verbs.Event) {
	qp.events.Lock()
	defer qp.events.Unlock()
	switch was := qp.dark.Swap(dark); {
	case dark && !was:
		qp.cq.dark.Inc()
	case was && !dark:
		qp.cq.dark.Dec()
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
	for _, ev := range qp.setDarkLocked(false) {
		qp.event(ev)
	}
}

// postHeldLocked passes on what was held back. It was accepted, so it must complete even
// if the QP has failed since, and would now refuse or lose it.
func (qp *faultQP) postHeldLocked() {
	n := 0
	if !qp.losesPosts() {
		n, _ = qp.QP.PostSend(qp.held) // n says as much as the error
	}
	if n < len(qp.held) {
		qp.failed.Store(true)
		_ = qp.QP.SetError()
		qp.recallLocked()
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
	if err := qp.destroying(Call{Name: "QP.Close", QP: qp.num}); err != nil {
		return err
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if err := qp.QP.Close(); err != nil {
		return err
	}
	qp.closed = true
	qp.recallLocked()
	qp.held = nil
	qp.setDarkLocked(false)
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
