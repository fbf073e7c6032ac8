package link

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// These tests force each hazard of docs/drain.md. Time is virtual, so durations are exact and
// nothing sleeps. scripts/mutants shows that each fails without its safeguard.

// lag is how long a slow device takes: more than any grace, less than the drain's limit.
const lag = 3 * time.Second

func (p *peer) anything(wc verbs.WC) bool { return wc.QP == p.num }
func (p *peer) sends(wc verbs.WC) bool    { return wc.QP == p.num && isSend(wc) }
func (p *peer) receives(wc verbs.WC) bool { return wc.QP == p.num && !isSend(wc) }

// The handler has decided to repost, and has not posted yet, when the drain starts.
func TestHazardA_DrainBetweenCheckAndRepost(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, far := b.connect()
		handler := b.park(near.refill)
		far.send(make([]string, batch)...)
		b.await(handler.reached, "the repost")

		// The drain stops at its sentinel. Its next step wants the poller's lock, and Wait would hang on that.
		drain := b.park(func(c verbstest.Call) bool { return near.call("QP.PostRecv")(c) && c.Recvs[0].Sentinel })
		near.Fail(errTest)
		synctest.Wait()
		assert.False(b, isClosed(drain.reached), "the drain did not wait for the handler")
		handler.release()
		synctest.Wait()
		drain.release()
		near.drained()
		near.requireSentinels()
	})
}

// Receives that succeeded are handled after the sentinel is posted, while the QP still works.
func TestHazardA_SuccessAfterSentinel(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, far := b.connect()
		b.valve.shut(near.receives)
		far.send("one", "two", "three")
		drain := b.park(near.call("QP.SetError"))
		near.Fail(errTest)
		synctest.Wait()
		b.valve.open()
		near.poller.pollAll()
		drain.release()
		near.drained()
		require.Equal(b, []string{"one", "two", "three"}, near.received())
	})
}

// The same race on the send queue: a batch is being built when the drain starts.
func TestHazardA_DrainDuringSendBatch(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, _ := b.connect()
		destroy := b.park(near.call("QP.Close"))
		ring := near.beginBatch()
		near.Fail(errTest)
		synctest.Wait()
		ring.Send(len(ring.Stage(1)), nil)
		near.postBatch()
		destroy.release()
		near.drained()
		near.requireSentinels()
		require.Nil(b, near.beginBatch())
	})
}

// Both queues are full. One flushes at once, sentinel and all, and the other long after.
func TestHazardB_QueuesFlushApart(t *testing.T) {
	for name, slow := range map[string]func(*peer, verbs.WC) bool{"SendsLast": (*peer).sends, "ReceivesLast": (*peer).receives} {
		t.Run(name, func(t *testing.T) {
			bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
				near, _ := b.stalled()
				b.valve.shut(func(wc verbs.WC) bool { return slow(near, wc) })
				defer time.AfterFunc(lag, b.valve.open).Stop()
				require.GreaterOrEqual(b, near.drained(), lag)
				near.requireSentinels()
			})
		})
	}
}

// An unsignalled send that succeeded never completes. Only the send sentinel accounts for it.
func TestHazardB_UnsignalledTail(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, _ := b.connect()
		require.Empty(b, b.valve.shownOf(near.num), "the greeting was signalled")
		require.Zero(b, near.drained())
	})
}

// The QP fails by itself just before a repost, so that the repost and both sentinels come late.
func TestHazardC_PostsInErrorState(t *testing.T) {
	for name, late := range map[string]soft.LatePosts{"Flushed": soft.LateFlushed, "Stranded": soft.LateStranded, "Refused": soft.LateRefused} {
		t.Run(name, func(t *testing.T) {
			bubble(t, soft.Personality{LatePosts: late}, testConfig(ShareNever), func(b *fixture) {
				near, far := b.connect()
				b.before(near.refill, func() { assert.NoError(b, near.qp.SetError()) })
				far.send(make([]string, batch)...)
				b.await(near.Done(), "the drain")
				require.NoError(b, near.result)
				require.Zero(b, near.took, "the drain waited for what could not come")
				if late != soft.LateRefused {
					near.requireSentinels()
				}
			})
		})
	}
}

// The device takes the sentinels and never flushes them, and has no hook.
func TestHazardC_SentinelsNeverFlush(t *testing.T) {
	bubble(t, soft.Personality{LatePosts: soft.LateStranded}, testConfig(ShareNever), func(b *fixture) {
		near, _ := b.connect()
		near.qp = struct{ verbs.QP }{near.qp}
		require.NoError(b, near.qp.SetError())
		took, err := near.finish()
		require.NoError(b, err)
		require.Less(b, took, 2*sentinelGrace)
	})
}

// The device never flushes a late post, and says so. A repost races the failure.
func TestHazardC_LatePostsAreLost(t *testing.T) {
	bubble(t, soft.Personality{LatePosts: soft.LateLost}, testConfig(ShareNever), func(b *fixture) {
		near, far := b.connect()
		b.before(near.refill, func() { assert.NoError(b, near.qp.SetError()) })
		far.send(make([]string, batch)...)
		b.await(near.Done(), "the drain")
		require.NoError(b, near.result)
		require.Less(b, near.took, 3*ledgerGrace, "the drain waited for what could not come")

		took, err := far.finish()
		require.NoError(b, err)
		require.Zero(b, took, "the drain waited for what could not come")
		next, far := b.connect()
		for range 2 * depth {
			far.tell(next, "on recycled buffers")
		}
	})
}

// The QP has taken a receive from the SRQ. Its completion and Last WQE Reached come late, and just
// after a poll. Destroying the QP purges what is unpolled.
func TestHazardD_LateLastWQE(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareAlways), func(b *fixture) {
		near, far := b.connect()
		b.valve.shut(near.receives)
		far.send("last words")
		b.before(near.call("QP.Close"), b.valve.purge)
		b.on(near.call("QP.PostRecv"), func(*trap) error {
			b.Error("a receive was posted to a QP on an SRQ")
			return nil
		})
		defer time.AfterFunc(lag, b.valve.openAfterNextPoll).Stop()
		took := near.drained()
		require.Equal(b, []string{"last words"}, near.received(), "a completion was purged with its buffer")
		require.GreaterOrEqual(b, took, lag)
	})
}

func TestHazardD_DeviceWithoutLastWQE(t *testing.T) {
	bubble(t, soft.Personality{NoLastWQE: true}, testConfig(ShareAlways), func(b *fixture) {
		near, _ := b.connect()
		require.Less(b, near.drained(), 3*lastWQEGrace)
	})
}

// Some devices raise the event for one kind of failure and not for another.
func TestHazardD_LastWQEOnlySometimes(t *testing.T) {
	bubble(t, soft.Personality{NoLastWQE: true}, testConfig(ShareAlways), func(b *fixture) {
		first, _ := b.connect()
		second, _ := b.connect()
		first.event(verbs.EventLastWQE)
		first.drained()
		took := second.drained()
		require.GreaterOrEqual(b, took, sentinelGrace)
		require.Less(b, took, 2*sentinelGrace)
	})
}

func TestHazardD_LastWQEOverdue(t *testing.T) {
	cfg := testConfig(ShareAlways)
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		near, _ := b.connect()
		b.valve.shut(near.receives)
		took, err := near.finish()
		require.ErrorIs(b, err, ErrDrainTimeout)
		require.Equal(b, cfg.DrainTimeout, took)
	})
}

// lingering returns a link on an SRQ with a completion that reaches the CQ as its QP is destroyed.
// The next QP to be created gets that QP's number.
func lingering(t *testing.T, test func(b *fixture, old *peer)) {
	bubble(t, soft.Personality{ReuseQPNums: true, NoLastWQE: true}, testConfig(ShareAlways), func(b *fixture) {
		old, far := b.connect()
		b.park(far.call("QP.Close"))
		b.valve.shut(old.receives)
		far.send("for the old link")
		b.before(old.call("QP.Close"), b.valve.open)
		test(b, old)
	})
}

func (b *fixture) requireOwnMail(old, next *peer) {
	b.Helper()
	require.Equal(b, old.num, next.num)
	require.Same(b, old.poller, next.poller)
	b.accept(next, b.far).send("for the new link")
	synctest.Wait()
	require.Equal(b, []string{"for the new link"}, next.received(), "a dead QP's completion reached another link")
	require.Equal(b, []string{"for the old link"}, old.received())
}

func TestHazardE_CompletionOutlivesQP(t *testing.T) {
	lingering(t, func(b *fixture, old *peer) {
		old.drained()
		b.requireOwnMail(old, b.dial())
	})
}

// The number is reused between the destroy and the poll that follows it.
func TestHazardE_NumberReusedBeforeUnlisting(t *testing.T) {
	lingering(t, func(b *fixture, old *peer) {
		destroyed, resume := make(chan struct{}), make(chan struct{})
		old.afterClose = func() { close(destroyed); <-resume }
		old.Fail(errTest)
		b.await(destroyed, "the destroy")
		opened := make(chan *peer)
		go func() { opened <- b.dial() }()
		synctest.Wait()
		close(resume)
		old.drained()
		next := <-opened
		b.requireOwnMail(old, next)
	})
}

// Every completion of a link is presented again to its successor, which has its number and buffers.
func TestHazardE_OldEpoch(t *testing.T) {
	bubble(t, soft.Personality{ReuseQPNums: true}, testConfig(ShareNever), func(b *fixture) {
		old, far := b.connect()
		b.park(far.call("QP.Close"))
		far.tell(old, "for the old link")
		old.drained()
		stale := b.valve.shownOf(old.num)

		next := b.dial()
		far = b.accept(next, b.far)
		require.Equal(b, old.num, next.num)
		next.poller.mu.Lock()
		for i := range stale {
			next.poller.dispatchLocked(&stale[i])
		}
		next.poller.mu.Unlock()
		require.Empty(b, next.received(), "a dead QP's completion reached another link")
		require.NoError(b, next.Err())
		far.tell(next, "for the new link")
	})
}
