package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	// downAfter is how long a slow drain may hold up the reconnect.
	downAfter = time.Second
	// sentinelGrace is the wait for a sentinel when the ledgers are empty. Some devices accept a
	// late post and never flush it.
	sentinelGrace = 100 * time.Millisecond
	// ledgerGrace is the wait for outstanding work requests on a device that may never flush them.
	ledgerGrace = 2 * time.Millisecond
	// lastWQEGrace is the wait for Last WQE Reached on a device that has never raised it. One that
	// has, but does not promise to, gets sentinelGrace.
	lastWQEGrace = 2 * time.Millisecond
	// A verbs object that is busy is closed closeTries times, closeRetry apart.
	closeTries = 3
	closeRetry = time.Millisecond
	// quarantineRetry is the pause between attempts to destroy a QP that would not go.
	quarantineRetry = time.Second
)

// teardown is the one way that a link ends, on a goroutine of its own. Nothing that the device
// might still touch is recycled before the QP is destroyed, however the drain went. docs/drain.md
// explains the order of the steps.
func (l *Link) teardown() {
	GrowStack()
	<-l.ready
	if l.qp == nil {
		l.dom.draining.Dec()
		return
	}
	began := time.Now()
	slow := time.AfterFunc(downAfter, l.handler.Down)
	// Down and Drained are each reported once: early if the link is stuck, and otherwise at the end.
	var reported sync.Once
	goDown := sync.OnceFunc(func() {
		l.dom.draining.Dec()
		if slow.Stop() {
			l.handler.Down()
		}
	})
	report := func(err error) {
		goDown()
		reported.Do(func() {
			l.handler.Drained(time.Since(began), err)
			close(l.done)
		})
	}

	ctx, cancel := context.WithTimeout(context.Background(), l.dom.resources.cfg.DrainTimeout)
	defer cancel()
	if l.seal(ctx) != nil {
		report(fmt.Errorf("%w: a post did not return; %w", ErrDrainTimeout, ErrQuarantined))
		_ = l.seal(context.Background()) // fails only when its context ends
	}
	l.poller.pollAll()
	heldFrom := time.Now()
	l.handler.Stopped()
	began = began.Add(time.Since(heldFrom)) // DrainTimeout is for the device, not for the handler
	ctx, cancel = context.WithDeadline(context.Background(), began.Add(l.dom.resources.cfg.DrainTimeout))
	defer cancel()
	err := l.flush(ctx)

	// Some devices purge a destroyed QP's completions, and others keep them.
	l.poller.pollAll()
	for {
		stuck := CloseHard(l.qp)
		if stuck == nil {
			break
		}
		report(errors.Join(err, fmt.Errorf("%w: %w", ErrQuarantined, stuck)))
		time.Sleep(quarantineRetry)
	}
	l.poller.pollAll()
	l.poller.unlist(l)

	l.buffers.ring.Reclaim()
	l.reclaimLoans()
	l.repay()
	l.dom.recycle(l)
	goDown() // the next link need not wait for the endpoint to close
	err = errors.Join(err, CloseHard(l.ep))
	l.dom.Release()
	report(err)
}

// seal closes both gates and posts the receive sentinel, while the QP may still be working: some
// devices flush only what was posted before the error.
func (l *Link) seal(ctx context.Context) error {
	if err := l.buffers.ring.Stop(ctx); err != nil {
		return err
	}
	l.KeepArmed(false)
	switch {
	case l.member != nil:
		return nil // an SRQ's receives are not flushed, so a sentinel would never complete
	case l.dom.Attr.NoLateFlush: // nor would one on a QP that has failed already
		return l.buffers.pool.Stop(ctx)
	}
	return l.buffers.pool.Drain(ctx)
}

// flush makes the device give back every work request, and waits until it has.
func (l *Link) flush(ctx context.Context) error {
	// Either call may fail on a QP that has failed by itself; the ledgers tell if it mattered.
	stopped := l.qp.SetError() == nil
	_ = l.ep.Disconnect()
	if !l.dom.Attr.NoLateFlush {
		_ = l.buffers.ring.Drain(ctx) // its gate is closed, so it does not wait
	}
	l.runHook()

	var emptied time.Time
	for pause := 200 * time.Microsecond; ; {
		l.poller.pollAll()
		work, grace := l.pending()
		switch {
		case l.dom.dead.Load(): // nothing more will complete
			return nil
		case !work && grace == 0:
			return nil
		case !work && emptied.IsZero():
			emptied = time.Now()
		case !work && time.Since(emptied) >= grace:
			return nil
		}
		l.AddWaiter()
		select {
		case <-l.progress:
		case <-time.After(pause): // some devices flush without a notification
			pause = min(2*pause, 50*time.Millisecond)
			stopped = stopped || l.qp.SetError() == nil
			l.runHook()
		case <-ctx.Done():
			l.RemoveWaiter()
			if !work {
				return nil
			}
			return fmt.Errorf("%w of %v on %s", ErrDrainTimeout, l.dom.resources.cfg.DrainTimeout, l.dom.Attr.Name)
		}
		l.RemoveWaiter()
	}
}

func (l *Link) runHook() {
	if hook, ok := l.qp.(verbs.Drainer); ok {
		_ = hook.Drain() // tried again until the deadline
	}
}

// pending says whether the device still has work requests that the drain must wait for. If not, grace is how long to
// wait for a sentinel or an event that may never come. The two queues flush in any order, so both count.
func (l *Link) pending() (work bool, grace time.Duration) {
	sends, sendSentinel := l.buffers.ring.Pending()
	receives, recvSentinel := 0, false
	if l.member == nil {
		receives, recvSentinel = l.buffers.pool.Pending()
	} else if !l.lastWQE.Load() {
		work, grace = l.dom.Attr.LastWQE, lastWQEGrace
		if l.dom.raisedLastWQE.Load() {
			grace = sentinelGrace
		}
	}
	switch {
	case sends == 0 && receives == 0:
	case l.dom.Attr.NoLateFlush: // a post that raced the failure comes back only with the QP's end
		grace = max(grace, ledgerGrace)
	default:
		work = true
	}
	if sendSentinel || recvSentinel {
		grace = sentinelGrace
	}
	return work, grace
}

// CloseHard closes a verbs object, giving a device that is briefly busy more chances.
func CloseHard(c io.Closer) (err error) {
	for try := 1; ; try++ {
		if err = c.Close(); err == nil || try == closeTries {
			return err
		}
		time.Sleep(closeRetry)
	}
}
