package link

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

const burst = 3*pollBatch + 1

// quietly runs a test with queues that hold a burst, once all goroutines are parked.
func quietly(t *testing.T, test func(b *fixture, near, far *peer)) {
	cfg := testConfig(ShareNever)
	cfg.Shape.RecvDepth, cfg.Shape.SendDepth = 2*burst, 4*burst // no send is signalled
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		near, far := b.connect()
		synctest.Wait()
		test(b, near, far)
	})
}

func (p *peer) requireCount(want int) {
	p.b.Helper()
	synctest.Wait()
	require.Equal(p.b, want, p.count(), "a completion was left in the CQ")
}

func TestCompletionBetweenPollAndArm(t *testing.T) {
	for _, n := range []int{1, burst} {
		quietly(t, func(b *fixture, near, far *peer) {
			b.before(anyCall("CQ.Arm"), func() { far.send(make([]string, n)...) })
			far.send("wakes the poller")
			near.requireCount(1 + n)
		})
	}
}

// A waiter starts to spin at that same moment, and leaves before it has had the poller's lock.
func TestCompletionBetweenPollAndArmWithSpinner(t *testing.T) {
	for _, n := range []int{1, burst} {
		quietly(t, func(b *fixture, near, far *peer) {
			b.before(anyCall("CQ.Arm"), func() {
				far.send(make([]string, n)...)
				near.poller.spinning.Store(true)
			})
			far.send("wakes the poller")
			synctest.Wait()
			near.poller.spinning.Store(false)
			near.poller.leave()
			near.requireCount(1 + n)
		})
	}
}

func TestBurstBehindOneEvent(t *testing.T) {
	quietly(t, func(b *fixture, near, far *peer) {
		poll := b.park(anyCall("CQ.Poll"))
		far.send(make([]string, burst)...)
		synctest.Wait()
		poll.release()
		near.requireCount(burst)
	})
}

// A spinner leaves the CQ unarmed and does not come back.
func TestLeaseEnds(t *testing.T) {
	quietly(t, func(b *fixture, near, far *peer) {
		near.poller.spinning.Store(true)
		far.send("uses up the notification")
		synctest.Wait()
		near.poller.spinning.Store(false)
		near.poller.leave()
		far.send("raises none")
		b.until("the lease to end", func() bool { return near.count() == 2 })
	})
}

func TestIdleWaitersCostABusyUserFewNotifications(t *testing.T) {
	quietly(t, func(b *fixture, near, far *peer) {
		p := near.poller
		leavesItArmed := func() bool {
			p.spinning.Store(true)
			far.send("uses up any notification")
			synctest.Wait()
			p.pollAll()
			p.spinning.Store(false)
			p.leave()
			return p.armed.Load()
		}
		near.AddWaiter()
		defer near.RemoveWaiter()
		for range idleAfter - 1 {
			require.True(t, leavesItArmed())
		}
		require.False(t, leavesItArmed())
		far.send("is for the waiter")
		b.until("the lease to end", func() bool { return near.count() == idleAfter+1 })

		near.WhileArmed(func() { require.True(t, leavesItArmed(), "a new waiter counts") })
	})
}

func TestSpinningFollowsTheNumberOfProcessors(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	near, _ := newFixture(t, soft.NewMem(soft.Personality{}), "bed", testConfig(ShareNever)).connect()
	spins := func() bool {
		near.poller.skip.Store(0)
		return near.poller.worthSpinning()
	}
	require.Eventually(t, spins, waitLimit, time.Millisecond)
	runtime.GOMAXPROCS(1)
	require.Eventually(t, func() bool { return !spins() }, waitLimit, time.Millisecond)
}

// With one message in flight and no keepalives, a single lost wake-up stops the ping-pong.
func TestPingPong(t *testing.T) {
	for name, polling := range map[string]Polling{"Adaptive": PollAdaptive, "Busy": PollBusy, "Events": PollEvents} {
		t.Run(name, func(t *testing.T) {
			cfg := testConfig(ShareNever)
			cfg.Polling = polling
			b := newFixture(t, soft.NewMem(soft.Personality{}), "bed", cfg)
			near, far := b.connect()
			near.dom.oneProcessor.Store(false)
			far.dom.oneProcessor.Store(false)
			for range 500 {
				far.tell(near, "ping")
				near.tell(far, "pong")
			}
		})
	}
}

// Nobody polls while every queue of every link is full and flushes, sentinels included, and a
// flood has used the whole SRQ.
func TestFlushOfEverythingFitsTheCQs(t *testing.T) {
	const links = 40
	for name, sharing := range sharings {
		t.Run(name, func(t *testing.T) {
			b := newFixture(t, soft.NewMem(soft.Personality{MaxCQE: 256}), "bed", testConfig(sharing))
			var peers []*peer
			floods := map[*cqGroup]verbs.QP{}
			pollers := map[*poller]bool{}
			for range links {
				p, far := b.stalled()
				peers, pollers[p.poller] = append(peers, p), true
				if floods[p.poller.group] == nil {
					floods[p.poller.group] = far
				}
			}
			require.Less(t, len(pollers), links/4, "the links do not share CQs")
			// Each drain posts its sentinels, runs the device's hook, and then wants the poller's lock.
			var stopped, sentinels atomic.Int32
			goOn := make(chan struct{})
			for _, p := range peers {
				p.qp = hooked{p.qp, func() { sentinels.Inc() }}
				p.whenStopped = func() { stopped.Inc(); <-goOn }
				p.Fail(errTest)
			}
			b.until("the drains", func() bool { return stopped.Load() == links })
			for p := range pollers {
				p.mu.Lock()
			}
			for _, far := range floods {
				_, err := far.PostSend(make([]verbs.SendWR, 255))
				require.NoError(t, err)
			}
			close(goOn)
			b.until("the sentinels", func() bool { return sentinels.Load() >= links })
			for p := range pollers {
				p.mu.Unlock()
			}
			for _, p := range peers {
				_, err := p.finish()
				require.NoError(t, err)
			}
			require.NoError(t, peers[0].dom.err.Load())
			require.Zero(t, b.audit.Stats().Reclaimed)
		})
	}
}

type hooked struct {
	verbs.QP
	hook func()
}

func (q hooked) Drain() error { q.hook(); return nil }

func TestOverrunRetiresTheDomain(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, far := b.connect()
		synctest.Wait()
		b.on(anyCall("CQ.Poll"), func(tr *trap) error { tr.release(); return verbstest.ErrInjected })
		far.send("overruns")
		b.await(near.Done(), "the drain")
		next, far := b.connect()
		require.NotSame(b, near.dom, next.dom)
		far.tell(next, "on a new CQ")
	})
}
