package link

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

var sharings = map[string]Sharing{"OwnQueue": ShareNever, "SRQ": ShareAlways}

type completer func(error)

func (c completer) Completed(err error) { c(err) }

// The device flushes nothing. Memory comes back only once the QP is destroyed.
func TestDrainTimeLimit(t *testing.T) {
	cfg := testConfig(ShareNever)
	bubble(t, soft.Personality{NeverFlush: true}, cfg, func(b *fixture) {
		near, _ := b.connect()
		b.valve.shut(near.sends)
		var destroyed atomic.Bool
		var results []error
		near.afterClose = func() { destroyed.Store(true) }
		b.before(near.call("QP.Close"), b.valve.purge)
		ring := near.beginBatch()
		ring.Send(len(ring.Stage(1)), completer(func(err error) {
			assert.True(b, destroyed.Load(), "memory was handed back while the device owned it")
			results = append(results, err)
		}))
		near.postBatch()

		began := time.Now()
		near.Fail(errTest)
		b.await(near.down, "Down")
		require.Equal(b, downAfter, time.Since(began), "a slow drain holds up the reconnect")
		took, err := near.finish()
		require.ErrorIs(b, err, ErrDrainTimeout)
		require.NotErrorIs(b, err, ErrQuarantined)
		require.Equal(b, cfg.DrainTimeout, took)
		require.Equal(b, []error{sendctx.ErrFlushed}, results)

		next, far := b.connect()
		far.tell(next, "on recycled buffers")
	})
}

// The device flushes nothing and will not destroy the QP, so it may still write to the buffers.
func TestQuarantine(t *testing.T) {
	bubble(t, soft.Personality{NeverFlush: true}, testConfig(ShareNever), func(b *fixture) {
		b.near.Hold() // for the next link, so that idle buffers are kept
		defer b.near.Release()
		old, _ := b.connect()
		stuck := b.on(old.call("QP.Close"), func(*trap) error { return verbstest.ErrInjected })
		_, err := old.finish()

		for range 2 { // the first takes the spare
			next, _ := b.connect()
			require.NotSame(b, old.buffers, next.buffers, "quarantined buffers were handed out")
		}
		require.ErrorIs(b, err, ErrQuarantined)
		require.ErrorIs(b, err, ErrDrainTimeout)
		stuck.release()
		b.await(old.unlisted, "the end of the quarantine")
	})
}

func TestPostThatNeverReturns(t *testing.T) {
	bubble(t, soft.Personality{}, testConfig(ShareNever), func(b *fixture) {
		near, _ := b.connect()
		post := b.park(near.call("QP.PostSend"))
		go near.trySend("stuck")
		b.await(post.reached, "the post")
		_, err := near.finish()
		require.ErrorIs(b, err, ErrDrainTimeout)
		require.ErrorIs(b, err, ErrQuarantined)
		require.False(b, isClosed(near.unlisted), "the QP was destroyed under a post")
		post.release()
		b.await(near.unlisted, "the end of the quarantine")
	})
}

func TestDrainOnRemovedDevice(t *testing.T) {
	for name, sharing := range sharings {
		t.Run(name, func(t *testing.T) {
			bubble(t, soft.Personality{NeverFlush: true}, testConfig(sharing), func(b *fixture) {
				near, _ := b.stalled()
				b.faults.RemoveDevice()
				took, err := near.finish()
				require.NoError(b, err)
				require.Zero(b, took)
				require.ErrorIs(b, near.Err(), verbs.ErrDeviceGone)
			})
		})
	}
}

// A connection manager fails the QP as soon as the dialer gives up, which can be this early.
func TestQPFailsWhileOpening(t *testing.T) {
	bubble(t, soft.Personality{ReuseQPNums: true}, testConfig(ShareNever), func(b *fixture) {
		other, far := b.connect()
		ep := b.resolve(b.faults, b.addr)
		p := b.open(b.near, failsAtOnce{ep, func() {
			// Any poll that can run now does.
			if other.poller.mu.TryLock() {
				other.poller.pollLocked(nil)
				other.poller.mu.Unlock()
			}
		}})
		_ = p.connected(errTest)
		require.Zero(b, p.drained())
		far.tell(other, "unharmed")
	})
}

// failsAtOnce makes a QP that fails when its first receives are posted.
type failsAtOnce struct {
	verbs.Endpoint
	then func()
}

func (e failsAtOnce) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd, cfg)
	return failingQP{qp, e.then}, err
}

type failingQP struct {
	verbs.QP
	then func()
}

func (q failingQP) PostRecv(wrs []verbs.RecvWR) (int, error) {
	n, err := q.QP.PostRecv(wrs)
	if !wrs[0].Sentinel && q.SetError() == nil {
		q.then()
	}
	return n, err
}

func TestDrainDoesNotPauseOthers(t *testing.T) {
	for name, sharing := range sharings {
		t.Run(name, func(t *testing.T) {
			bubble(t, soft.Personality{}, testConfig(sharing), func(b *fixture) {
				slow, _ := b.stalled()
				near, far := b.connect()
				require.Same(b, slow.poller, near.poller)
				b.valve.shut(slow.anything)
				slow.Fail(errTest)
				synctest.Wait()

				began := time.Now()
				for range 100 {
					far.tell(near, "ping")
					near.tell(far, "pong")
					synctest.Wait()
				}
				b.connect()
				require.Zero(b, time.Since(began))
				require.False(b, isClosed(slow.Done()))
				b.valve.open()
				slow.drained()
			})
		})
	}
}

func TestKeepAlive(t *testing.T) {
	cfg := testConfig(ShareNever)
	cfg.KeepAlive, cfg.PeerTimeout = 2*time.Second, 5*time.Second
	bubble(t, soft.Personality{}, cfg, func(b *fixture) {
		near, far := b.connect()
		near.EnableKeepalive()
		for range 10 {
			time.Sleep(1100 * time.Millisecond)
			far.tell(near, "alive")
		}
		require.Zero(b, near.probes.Load())
		began := time.Now()
		b.await(near.Done(), "the link to give up")
		require.ErrorIs(b, near.Err(), ErrSilent)
		require.InDelta(b, cfg.PeerTimeout+cfg.tick()/2, time.Since(began), float64(cfg.tick()))
		require.EqualValues(b, 1, near.probes.Load())
	})
}

// On iWARP the flush of the receives comes ahead of the rejection.
func TestRejectionKeepsItsReason(t *testing.T) {
	bubble(t, soft.Personality{FlushBeforeReject: true}, testConfig(ShareNever), func(b *fixture) {
		go func() {
			ep, _, err := b.ln.Next()
			if assert.NoError(b, err) {
				assert.NoError(b, errors.Join(ep.Reject([]byte("why")), ep.Close()))
			}
		}()
		_, err := b.dial().Connect(b.Context(), params)
		var reject *verbs.RejectError
		require.ErrorAs(b, err, &reject, "the reason was lost")
		require.Equal(b, "why", string(reject.Data))
	})
}

func TestPinnedRingsAreCharged(t *testing.T) {
	pinned := func(p soft.Personality, sharing Sharing) (used int64) {
		before := mem.Process.Used()
		bubble(t, p, testConfig(sharing), func(b *fixture) {
			b.connect()
			used = mem.Process.Used() - before
		})
		require.Equal(t, before, mem.Process.Used(), "a charge outlived its queue")
		return used
	}
	for _, sharing := range sharings {
		without := pinned(soft.Personality{Pinned: true}, sharing)
		with := pinned(soft.Personality{Pinned: true, PinnedQueues: true}, sharing)
		require.Greater(t, with-without, int64(2*cqRing(firstRoom)))
	}
	conn := Shape{SendDepth: 30, RecvDepth: 16, SmallSendSize: 512, maxInline: lowMemoryInline}
	require.Equal(t, 16<<10, conn.qpRings(true), "mlx5 gives 31 entries of 448 bytes a ring of 16 KiB")
}

func TestTimeHeldUpIsNotTheDrains(t *testing.T) {
	bubble(t, soft.Personality{NeverFlush: true}, testConfig(ShareNever), func(b *fixture) {
		near, _ := b.stalled()
		near.whenStopped = func() { time.Sleep(lag) }
		began := time.Now()
		took, err := near.finish()
		require.ErrorIs(b, err, ErrDrainTimeout)
		require.Equal(b, b.near.cfg.DrainTimeout, took)
		require.Equal(b, lag+took, time.Since(began))
	})
}
