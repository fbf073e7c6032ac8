package verbstest

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// faulty runs a test in virtual time, on an audited injector.
func faulty(t *testing.T, p soft.Personality, test func(r *rig, f *Faults)) {
	synctest.Test(t, func(t *testing.T) {
		f := Inject(soft.NewMem(p))
		test(testRig(t, Audited(t, f)), f)
	})
}

func TestFailCallSplitsBatches(t *testing.T) {
	for n := 1; n <= 3; n++ {
		faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
			c, s := r.pair(endConfig{}, endConfig{srqDepth: 8})
			for name, post := range map[string]func() (int, error){
				"QP.PostRecv":  func() (int, error) { return c.qp.PostRecv(c.allRecvs()[:3]) },
				"SRQ.PostRecv": func() (int, error) { return s.srq.PostRecv(s.allRecvs()[:3]) },
				"QP.PostSend":  func() (int, error) { return c.qp.PostSend([]verbs.SendWR{c.sendWR(0), c.sendWR(1), c.sendWR(2)}) },
			} {
				f.FailCall(n)
				require.Empty(r, f.Failed())
				posted, err := post()
				require.ErrorIs(r, err, ErrInjected)
				require.Equal(r, n-1, posted)
				require.Equal(r, name, f.Failed())
			}
			for i := range n - 1 {
				s.received(i, i)
				c.expect(uint64(i), verbs.StatusOK)
			}
			calls := f.Calls()
			r.quiet()
			require.Equal(r, calls, f.Calls(), "empty polls count")
		})
	}
}

func TestFailCallReachesEveryCall(t *testing.T) {
	faulty(t, soft.Personality{LatePosts: soft.LateStranded}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		dev, idle := c.ep.Device(), r.resolve()
		mr, _ := r.registerMiddle(c.pd, 0)
		for name, call := range map[string]func() error{
			"Provider.Listen":             func() error { _, err := r.p.Listen("other", verbs.ListenOptions{}); return err },
			"Provider.Resolve":            func() error { _, err := r.p.Resolve(r.ctx, "test", verbs.PathOptions{}); return err },
			"Device.AllocPD":              func() error { _, err := dev.AllocPD(); return err },
			"Device.CreateCQ":             func() error { _, err := dev.CreateCQ(1); return err },
			"PD.Register":                 func() error { _, err := c.pd.Register(mr.Bytes(), 0); return err },
			"PD.CreateSRQ":                func() error { _, err := c.pd.CreateSRQ(1); return err },
			"WindowAllocator.AllocWindow": func() error { _, err := c.pd.(verbs.WindowAllocator).AllocWindow(); return err },
			"Endpoint.CreateQP":           func() error { _, err := idle.CreateQP(c.pd, verbs.QPConfig{CQ: c.cq.CQ}); return err },
			"Endpoint.Connect":            func() error { _, err := idle.Connect(r.ctx, verbs.ConnParams{}); return err },
			"Endpoint.Accept":             func() error { return idle.Accept(verbs.ConnParams{}) },
			"Endpoint.Reject":             func() error { return idle.Reject(nil) },
			"Endpoint.Disconnect":         c.ep.Disconnect,
			"CQ.Arm":                      c.cq.Arm,
			"QP.SetError":                 c.qp.SetError,
			"Drainer.Drain":               c.qp.(verbs.Drainer).Drain,
			"QP.Close":                    c.qp.Close,
			"MR.Close":                    mr.Close,
		} {
			f.FailCall(1)
			require.ErrorIs(r, call(), ErrInjected, name)
			require.Equal(r, name, f.Failed())
		}
		c.sendTo(s, 0) // none of them took effect

		f.FailCall(1)
		_, _, err := r.ln.Next()
		require.ErrorIs(r, err, verbs.ErrDeviceGone)
	})
}

func TestFailedPollOverrunsTheCQ(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		c.cq.paused = true
		ended := r.start("Wait", func() error { return waitForError(c.cq, false) })
		synctest.Wait()
		c.post(c.rdmaWR(verbs.OpWrite, c.buf(0), s.slab, 0))
		f.FailCall(1)
		for range 2 {
			_, err := c.cq.Poll(make([]verbs.WC, 1))
			require.ErrorIs(r, err, verbs.ErrOverrun)
		}
		require.ErrorIs(r, ended(), verbs.ErrOverrun)
		require.True(r, c.saw(verbs.EventQPError))
	})
}

func TestHookBlocksAndFails(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		verdict := make(chan error)
		f.SetHook(func(call Call) error {
			if call.Name == "QP.PostSend" && call.QP == c.num && call.Sends[0].ID == 5 {
				return <-verdict
			}
			return nil
		})
		s.postRecv(s.recvWR(5))
		posted := r.start("the post", func() error { _, err := c.qp.PostSend([]verbs.SendWR{c.sendWR(5)}); return err })
		r.quiet()
		no := errors.New("no")
		verdict <- no
		require.ErrorIs(r, posted(), no)
		r.quiet()
		f.SetHook(nil)
		c.do(c.sendWR(5))
	})
}

func TestKillLinks(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{})
		idle := r.newEnd(r.resolve(), endConfig{})
		c.postRecv(c.recvWR(0))
		require.Equal(r, 2, f.KillLinks())
		c.expect(recvBit, verbs.StatusFlushed)
		require.True(r, c.saw(verbs.EventQPError) && s.saw(verbs.EventQPError))
		require.Zero(r, idle.count.Load())
		require.Zero(r, f.KillLinks())
	})
}

func TestBlackHoleLinks(t *testing.T) {
	for _, p := range soft.Personalities() {
		t.Run(p.Name, func(t *testing.T) {
			faulty(t, p, func(r *rig, f *Faults) {
				r.attr, r.depth = r.resolve().Device().Attr(), 4
				r.attr.MaxCQE = min(r.attr.MaxCQE, 64)
				c, s := r.pair(endConfig{}, endConfig{})
				f.BlackHoleLinks()
				s.postRecv(s.recvWR(0), s.recvWR(1))
				c.post(c.sendWR(0))
				r.quiet()
				r.untouched(s.recvWR(0).Buf)
				r.pair(endConfig{beside: c}, endConfig{beside: s}) // new links work, on the same CQs

				s.cq.paused = true
				r.must(s.cq.Arm(), "arm")
				woken := r.start("Wait", s.cq.Wait)
				f.Restore()
				r.must(woken(), "wait")
				s.cq.paused = false
				s.received(0, 0)
				c.expect(0, verbs.StatusOK)

				f.BlackHoleLinks()
				c.post(c.sendWR(1))
				c.fail()
				c.expect(1, verbs.StatusFlushed)
				r.must(c.ep.Disconnect(), "disconnect")
				r.quiet()
				require.Zero(r, s.count.Load())
				f.Restore()
				require.True(r, s.saw(verbs.EventDisconnected))
			})
		})
	}
}

func TestSendsHeldInABlackHoleFlushWhereLatePostsAreLost(t *testing.T) {
	for name, fail := range map[string]func(c, s *end){
		"by its owner": func(_, s *end) { s.fail() },
		"by itself": func(c, s *end) {
			outside := c.rdmaWR(verbs.OpWrite, c.buf(0), s.slab, -1)
			outside.Flags = 0
			_, err := c.qp.(*faultQP).QP.PostSend([]verbs.SendWR{outside})
			c.r.must(err, "post beneath the black hole")
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := Inject(soft.NewMem(soft.Personality{LatePosts: soft.LateLost}))
				c, s := testRig(t, f).pair(endConfig{}, endConfig{})
				f.BlackHoleLinks()
				s.post(s.sendWR(1))
				fail(c, s)
				f.Restore()
				s.expect(1, verbs.StatusFlushed)
			})
		})
	}
}

func TestBlackHoleConnects(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		f.BlackHoleConnects()
		ctx, cancel := context.WithTimeout(r.ctx, time.Second)
		defer cancel()
		_, err := r.newEnd(r.resolve(), endConfig{}).dial(ctx, r.params(endConfig{}))()
		require.ErrorIs(r, err, context.DeadlineExceeded)

		began := time.Now()
		time.AfterFunc(time.Second, f.Restore)
		r.pair(endConfig{}, endConfig{})
		require.GreaterOrEqual(r, time.Since(began), time.Second)
	})
}

func TestDelayCompletions(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, s := r.pair(endConfig{}, endConfig{srqDepth: 4})
		f.DelayCompletions(time.Second)
		s.postRecv(s.recvWR(0), s.recvWR(1))
		began := time.Now()
		c.post(c.sendWR(0))
		r.poll()
		require.Empty(r, s.cq.got)
		r.must(s.cq.Arm(), "arm")
		r.must(s.cq.Wait(), "wait")
		require.Equal(r, time.Second, time.Since(began))
		s.received(0, 0)

		c.post(c.sendWR(1))
		s.fail()
		require.True(r, s.saw(verbs.EventLastWQE))
		r.poll()
		require.Len(r, s.cq.got, 1, "the event promises the completion")
	})
}

func TestRemoveDevice(t *testing.T) {
	faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
		c, _ := r.pair(endConfig{}, endConfig{})
		old, ln := c.ep.Device(), r.ln
		c.postRecv(c.recvWR(0))
		connected := r.newEnd(r.resolve(), endConfig{}).dial(r.ctx, r.params(endConfig{}))
		r.next()
		r.queues = nil
		waited := r.start("Wait", func() error { return waitForError(c.cq, false) })
		listened := r.start("Next", func() error { _, _, err := ln.Next(); return err })
		synctest.Wait()

		f.RemoveDevice()
		require.True(r, c.saw(verbs.EventDeviceGone))
		_, connectErr := connected()
		_, pollErr := c.cq.Poll(make([]verbs.WC, 1))
		_, postErr := c.qp.PostRecv(c.allRecvs()[1:2])
		for _, err := range []error{waited(), listened(), connectErr, pollErr, postErr} {
			require.ErrorIs(r, err, verbs.ErrDeviceGone)
		}
		_, err := f.Resolve(r.ctx, "test", verbs.PathOptions{})
		require.ErrorIs(r, err, verbs.ErrNoDevice)

		f.RestoreDevice()
		_, err = old.AllocPD()
		require.ErrorIs(r, err, verbs.ErrDeviceGone)
		r.close()
		c, _ = r.pair(endConfig{}, endConfig{})
		require.False(r, c.ep.Device() == old)
	})
}

func TestRename(t *testing.T) {
	f := Inject(soft.TCP())
	require.Equal(t, "tcp", f.Name())
	require.Equal(t, "rdma", Audit(f.Rename("rdma")).Name())
}

func TestChaosFollowsItsSeed(t *testing.T) {
	failures := func(seed uint64) (at []int) {
		faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
			e := r.newEnd(r.resolve(), endConfig{})
			defer f.Chaos(ChaosConfig{Seed: seed, Faults: FaultCall, Every: 10})()
			for i := range 300 {
				if e.cq.Arm() != nil {
					at = append(at, i)
				}
			}
		})
		return at
	}
	require.InDelta(t, 30, len(failures(1)), 15)
	require.Equal(t, failures(1), failures(1))
	require.NotEqual(t, failures(1), failures(2))
}

func TestChaosKinds(t *testing.T) {
	inEffect := map[Fault]func(*Faults) bool{
		FaultKill:  func(f *Faults) bool { return len(f.working()) < 2 },
		FaultDelay: func(f *Faults) bool { return f.delay.Load() > 0 },
		FaultBlackHole: func(f *Faults) bool {
			return slices.ContainsFunc(f.all(), func(qp *faultQP) bool { return qp.blackHoled.Load() })
		},
		FaultRemove: func(f *Faults) bool { return f.current().gone.Load() },
	}
	for kind, isInEffect := range inEffect {
		faulty(t, soft.Personality{}, func(r *rig, f *Faults) {
			c, _ := r.pair(endConfig{}, endConfig{})
			stop := f.Chaos(ChaosConfig{Faults: kind, Every: 1, Pause: time.Hour})
			require.False(r, isInEffect(f))
			_ = c.cq.Arm()
			synctest.Wait()
			require.True(r, isInEffect(f), "fault %d", kind)
			stop()
			require.Equal(r, kind == FaultKill, isInEffect(f), "fault %d, after stop", kind)
		})
	}
}

func TestSeed(t *testing.T) {
	t.Setenv("XPRT_SEED", "")
	rec := &recorder{TB: t}
	seed := Seed(rec)
	rec.cleanups[0]()
	require.Empty(t, rec.log)
	rec.failed = true
	rec.cleanups[0]()
	require.Contains(t, rec.log, "XPRT_SEED="+strconv.FormatUint(seed, 10))
	t.Setenv("XPRT_SEED", "42")
	require.EqualValues(t, 42, Seed(t))
}
