package verbstest

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type faultCQ struct {
	injector
	inner      verbs.CQ
	failure    atomic.Error // an injected overrun
	blackHoled atomic.Int64 // how many of its QPs are in a black hole
	shaped     atomic.Bool  // some QP has used a shaped path
	skipDelay  atomic.Bool  // the next poll ignores delays

	// A fault must be able to end a Wait, so the waiter, a goroutine, waits on inner in the caller's
	// place. It starts with the first Wait and ends with Close.
	startWaiter sync.Once
	waiter      sync.WaitGroup
	asked       bool // the waiter has yet to send on notified; used only by Wait
	ask         chan struct{}
	notified    chan error
	wake        chan struct{}
	closed      chan struct{}

	mu      sync.Mutex
	qps     map[uint32]*faultQP
	held    []heldWC   // polled from inner and not yet returned by Poll, oldest first
	flushed []verbs.WC // for sends that never reached inner; they follow all of inner's completions
	timer   *time.Timer
}

type heldWC struct {
	verbs.WC
	qp  *faultQP // nil if it was closed
	due time.Time
}

func newFaultCQ(s injector, inner verbs.CQ) *faultCQ {
	return &faultCQ{
		injector: s, inner: inner, qps: map[uint32]*faultQP{}, closed: make(chan struct{}),
		ask: make(chan struct{}, 1), notified: make(chan error, 1), wake: make(chan struct{}, 1),
	}
}

func (cq *faultCQ) join(qp *faultQP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.qps[qp.num] = qp
}

func (cq *faultCQ) leave(qp *faultQP) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.qps[qp.num] == qp {
		delete(cq.qps, qp.num)
	}
	cq.skipDelays()
}

func (cq *faultCQ) skipDelays() { cq.skipDelay.Store(true) }

func (cq *faultCQ) flush(num uint32, wrs []verbs.SendWR) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for _, wr := range wrs {
		cq.flushed = append(cq.flushed, verbs.WC{ID: wr.ID, QP: num, Status: verbs.StatusFlushed})
	}
}

func (cq *faultCQ) wakeUp() {
	select {
	case cq.wake <- struct{}{}:
	default:
	}
}

// dead returns the queue's final error, if it has one.
func (cq *faultCQ) dead() error {
	if cq.gen.gone.Load() {
		return errRemoved
	}
	return cq.failure.Load()
}

// overrun fails the queue and its QPs for good.
func (cq *faultCQ) overrun(cause error) error {
	if cq.dead() == nil && cq.failure.CompareAndSwap(nil, fmt.Errorf("%w: %w", cause, verbs.ErrOverrun)) {
		for _, qp := range cq.f.all() {
			if qp.cq == cq {
				qp.kill(verbs.EventQPError)
			}
		}
		cq.wakeUp()
	}
	return cq.dead()
}

func (cq *faultCQ) Poll(wcs []verbs.WC) (int, error) {
	if err := cq.runHook(Call{Name: "CQ.Poll"}); err != nil {
		return 0, cq.overrun(err)
	}
	if err := cq.dead(); err != nil || len(wcs) == 0 {
		return 0, err
	}
	n, err := cq.poll(wcs)
	if n > 0 && err == nil {
		if _, err := cq.f.count("CQ.Poll", 1); err != nil {
			return 0, cq.overrun(err)
		}
	}
	return n, err
}

func (cq *faultCQ) poll(wcs []verbs.WC) (int, error) {
	skipDelay, delay := cq.skipDelay.Swap(false), cq.f.delay.Load()
	cq.mu.Lock()
	flushed := cq.flushed
	cq.flushed = nil
	holding := len(cq.held) > 0
	cq.mu.Unlock()
	if delay <= 0 && !holding && flushed == nil && cq.blackHoled.Load() == 0 && !cq.shaped.Load() {
		n, err := cq.inner.Poll(wcs)
		if err != nil || !cq.shaped.Load() {
			return n, err
		}
		cq.hold(wcs[:n], time.Now()) // shaping began during the poll, so some of these may have to wait
	}

	now := time.Now()
	for n := len(wcs); n == len(wcs); {
		var err error
		if n, err = cq.inner.Poll(wcs); err != nil {
			return 0, err
		}
		cq.hold(wcs[:n], now.Add(delay))
	}
	cq.hold(flushed, now.Add(delay))
	return cq.release(wcs, now, skipDelay), nil
}

func (cq *faultCQ) hold(wcs []verbs.WC, due time.Time) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	for _, wc := range wcs {
		if qp := cq.qps[wc.QP]; qp == nil || !cq.claimLocked(qp, wc) {
			cq.held = append(cq.held, heldWC{wc, qp, due})
		}
	}
}

// release moves the completions that are due into wcs, and arranges a wake-up for the next one.
func (cq *faultCQ) release(wcs []verbs.WC, now time.Time, skipDelay bool) int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if skipDelay {
		for i := range cq.held {
			cq.held[i].due = now
		}
	}
	n, blocked := 0, false
	var skipped []*faultQP // keeps a QP's completions in order if its black hole ends meanwhile
	cq.held = slices.DeleteFunc(cq.held, func(h heldWC) bool {
		switch {
		case blocked || n == len(wcs) || slices.Contains(skipped, h.qp):
			return false
		case h.qp != nil && h.qp.blackHoled.Load():
			skipped = append(skipped, h.qp)
			return false
		case h.due.After(now):
			blocked = true
			if cq.timer == nil {
				cq.timer = time.AfterFunc(h.due.Sub(now), cq.wakeUp)
			} else {
				cq.timer.Reset(h.due.Sub(now))
			}
			return false
		}
		wcs[n] = h.WC
		n++
		return true
	})
	return n
}

func (cq *faultCQ) Arm() error {
	if err := cq.call(Call{Name: "CQ.Arm"}); err != nil {
		return err
	}
	return cq.inner.Arm()
}

func (cq *faultCQ) Wait() error {
	select {
	case <-cq.closed:
		return verbs.ErrClosed
	default:
	}
	if err := cq.call(Call{Name: "CQ.Wait"}); err != nil {
		return cq.overrun(err)
	}
	if err := cq.dead(); err != nil {
		return err
	}
	cq.startWaiter.Do(func() { cq.waiter.Go(cq.runWaiter) })
	if !cq.asked {
		cq.asked = true
		cq.ask <- struct{}{}
	}
	select {
	case err := <-cq.notified:
		if cq.asked = false; err != nil {
			return err
		}
	case <-cq.wake:
	case <-cq.gen.ctx.Done():
	case <-cq.closed:
		return verbs.ErrClosed
	}
	return cq.dead()
}

func (cq *faultCQ) runWaiter() {
	for {
		select {
		case <-cq.ask:
			cq.notified <- cq.inner.Wait()
		case <-cq.closed:
			return
		}
	}
}

func (cq *faultCQ) Close() error {
	if err := cq.closing("CQ.Close", cq.inner.Close); err != nil {
		return err
	}
	cq.startWaiter.Do(func() {})
	cq.mu.Lock()
	select {
	case <-cq.closed:
	default:
		close(cq.closed)
	}
	if cq.timer != nil {
		cq.timer.Stop()
	}
	cq.mu.Unlock()
	cq.waiter.Wait()
	return nil
}

func (cq *faultCQ) await(p *shapedWR) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	p.qp.returning = append(p.qp.returning, p)
}

func (cq *faultCQ) awaits(qp *faultQP) bool {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return len(qp.returning) > 0
}

// markBack records that p has crossed back.
func (cq *faultCQ) markBack(p *shapedWR) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	p.back = true
	cq.showLocked(p.qp)
}

// claimLocked reports whether wc completes a shaped request, and if so keeps it until that has crossed
// back.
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

// giveUpLocked stops waiting for a failed QP's requests to cross back.
func (cq *faultCQ) giveUpLocked(qp *faultQP) {
	for _, p := range qp.returning {
		p.back = true
	}
	cq.showLocked(qp)
}

// showLocked passes to cq.held the completions of the requests that have crossed back.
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
