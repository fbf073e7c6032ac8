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
	site
	inner   verbs.CQ
	failure atomic.Error // an injected overrun
	dark    atomic.Int64 // QPs in a black hole
	shaped  atomic.Bool  // some QP has used a shaped path
	hurried atomic.Bool  // the next poll ignores delays

	// A fault must be able to end a Wait, so a goroutine waits on inner in the caller's place. It
	// starts with the first Wait and ends with Close.
	pump     sync.Once
	pumping  sync.WaitGroup
	asked    bool // the pump owes an answer; belongs to the waiter
	ask      chan struct{}
	notified chan error
	wake     chan struct{}
	closed   chan struct{}

	mu      sync.Mutex
	qps     map[uint32]*faultQP
	held    []heldWC   // polled from inner and not yet shown, oldest first
	flushed []verbs.WC // made up; they follow all that inner has
	timer   *time.Timer
}

type heldWC struct {
	verbs.WC
	qp  *faultQP // nil if it was closed
	due time.Time
}

func newFaultCQ(s site, inner verbs.CQ) *faultCQ {
	return &faultCQ{
		site: s, inner: inner, qps: map[uint32]*faultQP{}, closed: make(chan struct{}),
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
	cq.hurry()
}

func (cq *faultCQ) hurry() { cq.hurried.Store(true) }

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
	if cq.life.gone.Load() {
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
	if err := cq.hooked(Call{Name: "CQ.Poll"}); err != nil {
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
	hurried, delay := cq.hurried.Swap(false), cq.f.delay.Load()
	cq.mu.Lock()
	flushed := cq.flushed
	cq.flushed = nil
	holding := len(cq.held) > 0
	cq.mu.Unlock()
	if delay <= 0 && !holding && flushed == nil && cq.dark.Load() == 0 && !cq.shaped.Load() {
		n, err := cq.inner.Poll(wcs)
		if err != nil || !cq.shaped.Load() {
			return n, err
		}
		cq.hold(wcs[:n], time.Now()) // the first parcel's may be among them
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
	return cq.release(wcs, now, hurried), nil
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

// release shows what is due, and arranges a wake-up for the next that will be.
func (cq *faultCQ) release(wcs []verbs.WC, now time.Time, hurried bool) int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if hurried {
		for i := range cq.held {
			cq.held[i].due = now
		}
	}
	n, blocked := 0, false
	var skipped []*faultQP // a QP that leaves the dark meanwhile must not overtake itself
	cq.held = slices.DeleteFunc(cq.held, func(h heldWC) bool {
		switch {
		case blocked || n == len(wcs) || slices.Contains(skipped, h.qp):
			return false
		case h.qp != nil && h.qp.dark.Load():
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
	cq.pump.Do(func() { cq.pumping.Go(cq.runPump) })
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
	case <-cq.life.ctx.Done():
	case <-cq.closed:
		return verbs.ErrClosed
	}
	return cq.dead()
}

func (cq *faultCQ) runPump() {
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
	cq.pump.Do(func() {})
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
	cq.pumping.Wait()
	return nil
}
