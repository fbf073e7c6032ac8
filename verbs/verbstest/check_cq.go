package verbstest

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/verbs"
)

// A short batch means an empty queue, and a batch of one loses nothing.
func checkPollBatches(r *rig) {
	c, s := r.pair(endConfig{}, endConfig{})
	if n, err := c.cq.Poll(nil); n != 0 || err != nil {
		r.Fatalf("Poll(nil) = %d, %v", n, err)
	}
	c.cq.paused = true
	for i := range r.depth {
		c.postRecv(c.recvWR(i))
		s.post(s.sendWR(i))
	}
	next := 0
	r.until("the receives", func() bool {
		wcs := []verbs.WC{{}, {ID: 99}}
		n, err := c.cq.Poll(wcs[:1])
		r.must(err, "poll")
		if n > 1 || wcs[1].ID != 99 || n == 1 && wcs[0].ID != recvBit|uint64(next) {
			r.Fatalf("Poll with room for one returned %d: %+v", n, wcs)
		}
		next += n
		return next == r.depth
	})
}

func checkNotification(r *rig) {
	r.sub("WakesWaiter", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		c.postRecv(c.recvWR(0))
		c.cq.paused = true
		r.must(c.cq.Arm(), "arm")
		woken := r.start("the notification", c.cq.Wait)
		r.pause()
		s.post(s.sendWR(0))
		r.must(woken(), "wait")
		c.cq.paused = false
		c.received(0, 0)
	})
	r.sub("StaysPending", func(r *rig) {
		c, s := r.pair(endConfig{}, endConfig{})
		for i := range 3 {
			r.must(c.cq.Arm(), "arm")
			s.sendTo(c, i) // polls the completion away
			r.must(r.start("the pending notification", c.cq.Wait)(), "wait")
		}
	})
}

// Both ends sleep between messages, so one lost wake-up stops the exchange for good.
func checkArmWaitRace(r *rig) {
	const rounds = 300
	c, s := r.pair(endConfig{}, endConfig{})
	var waits []func() error
	for _, e := range []*end{s, c} {
		e.cq.paused = true
		e.postRecv(e.recvWR(0))
		waits = append(waits, r.start("the exchange", func() error { return e.pingPong(rounds, e == c) }))
	}
	for _, wait := range waits {
		r.must(wait(), "exchange messages")
	}
}

// pingPong answers each message with one, until it has sent and received n. One of the two ends
// starts.
func (e *end) pingPong(n int, starts bool) error {
	var wcs [1]verbs.WC
	posted, sent, received, armed := 0, 0, 0, false
	for sent < n || received < n {
		if posted < n && posted == sent && (received > posted || starts && received == posted) {
			if _, err := e.qp.PostSend([]verbs.SendWR{e.sendWR(posted)}); err != nil {
				return err
			}
			posted++
		}
		got, err := e.cq.Poll(wcs[:])
		switch {
		case err != nil:
		case got == 0 && !armed:
			armed, err = true, e.cq.Arm()
		case got == 0:
			armed, err = false, e.cq.Wait()
		case wcs[0].Status != verbs.StatusOK:
			err = fmt.Errorf("%#x: %v", wcs[0].ID, wcs[0].Status)
		case wcs[0].ID&recvBit == 0:
			sent++
		default:
			received++
			_, err = e.qp.PostRecv([]verbs.RecvWR{e.recvWR(received)})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func checkCloseEndsWait(r *rig) {
	cq, err := r.resolve().Device().CreateCQ(4)
	r.must(err, "create a CQ")
	r.own(rankQueue, cq)
	r.must(cq.Arm(), "arm")
	ended := r.start("Wait to end", func() error { return waitForError(cq, false) })
	r.pause()
	r.release(cq)
	r.is(ended(), verbs.ErrClosed, "Wait")
}

func waitForError(cq verbs.CQ, rearm bool) error {
	for {
		if rearm {
			_ = cq.Arm() // if the queue has failed, Wait says so
		}
		if err := cq.Wait(); err != nil {
			return err
		}
	}
}

func checkOverrun(r *rig) {
	depth := min(64, r.attr.MaxQPWR) // well past any rounding of the CQ's size
	c, _ := r.pair(endConfig{cqSize: 1, recvDepth: depth}, endConfig{})
	c.cq.paused = true
	c.postRecv(c.allRecvs()[:depth]...)
	if err := c.qp.SetError(); !errors.Is(err, verbs.ErrOverrun) {
		r.must(err, "SetError")
	}
	r.is(r.start("the overrun", func() error { return waitForError(c.cq, true) })(), verbs.ErrOverrun, "Wait")
	var err error
	r.until("Poll to report the overrun", func() bool {
		_, err = c.cq.Poll(make([]verbs.WC, 1))
		return err != nil
	})
	r.is(err, verbs.ErrOverrun, "Poll")
}
