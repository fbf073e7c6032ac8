package soft_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

func TestLateLost(t *testing.T) {
	withAndWithout(t, soft.Personality{LatePosts: soft.LateLost}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{})
		require.Equal(t, on, a.ep.Device().Attr().NoLateFlush)
		require.NotImplements(t, (*verbs.Drainer)(nil), a.qp)
		a.recv(firstRecv, a.mem)
		require.NoError(t, a.qp.SetError())
		a.expect(firstRecv, verbs.StatusFlushed)
		a.recv(firstRecv+1, a.mem)
		a.send(1, nil)
		require.NoError(t, a.qp.SetError())
		require.NoError(t, a.qp.Close())
		require.Equal(t, on, len(a.polled()) == 0)
	})
}

// readThenWrite has a read "data" from b as request 1, with a Write behind it as request 2.
func readThenWrite(a, b *end) {
	copy(b.mem, "data")
	a.post(
		verbs.SendWR{
			ID: 1, Op: verbs.OpRead, Buf: a.mem[:4], LKey: a.mr.LKey(),
			RemoteAddr: b.mr.Addr(), RKey: b.mr.RKey(), Flags: verbs.SendSignaled,
		},
		verbs.SendWR{ID: 2, Op: verbs.OpWrite, Flags: verbs.SendSignaled},
	)
}

func TestOvertakenReads(t *testing.T) {
	withAndWithout(t, soft.Personality{OvertakenReads: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, b := pair(t, p, endConfig{})
		want := []uint64{1, 2}
		if on {
			want = []uint64{2, 1}
		}
		for range 8 { // twice round the send queue
			clear(a.mem)
			readThenWrite(a, b)
			require.Equal(t, want, ids([]verbs.WC{a.next(), a.next()}))
			require.Equal(t, "data", string(a.mem[:4]))
		}
	})
}

func TestOvertakenReadWaitsForASlowPoller(t *testing.T) {
	for data, want := range map[string]verbs.Status{"data": verbs.StatusOK, "\x00\x00\x00\x00": verbs.StatusFlushed} {
		synctest.Test(t, func(t *testing.T) {
			a, b := pair(t, soft.NewMem(soft.Personality{OvertakenReads: true}), endConfig{})
			readThenWrite(a, b)
			time.Sleep(time.Second)
			synctest.Wait()
			require.Equal(t, make([]byte, 4), a.mem[:4]) // before the poll, which lets the Read go on
			require.Equal(t, []uint64{2}, ids(a.polled()))
			if want == verbs.StatusFlushed {
				require.NoError(t, a.qp.SetError())
			}
			a.expect(1, want)
			require.Equal(t, data, string(a.mem[:4]))
		})
	}
}

func TestRepeatedFlush(t *testing.T) {
	for on, want := range map[bool][]uint64{true: {1, 2, 2, 3}, false: {1, 2, 3}} {
		a, _ := pair(t, soft.NewMem(soft.Personality{RepeatedFlush: on}), endConfig{rnr: 7})
		a.send(1, nil) // waits for a receive, and holds up the Reads
		a.post(verbs.SendWR{ID: 2, Op: verbs.OpRead, Buf: a.mem}, verbs.SendWR{ID: 3, Op: verbs.OpRead, Buf: a.mem})
		require.NoError(t, a.qp.SetError())
		require.Equal(t, want, ids(a.polled()))
	}
}

func TestFlushBeforeReject(t *testing.T) {
	withAndWithout(t, soft.Personality{FlushBeforeReject: true}, func(t *testing.T, p verbs.Provider, on bool) {
		l := listen(t, p, verbs.ListenOptions{})
		a := resolve(t, p, l.Addr(), endConfig{})
		a.recv(firstRecv, a.mem)
		require.NoError(t, a.cq.Arm())
		done := a.connect(verbs.ConnParams{})
		ep, _, err := l.Next()
		require.NoError(t, err)
		defer ep.Close()
		require.NoError(t, ep.Reject([]byte("no")))
		var rejected *verbs.RejectError
		require.ErrorAs(t, <-done, &rejected)
		require.Equal(t, "no", string(rejected.Data))
		require.Equal(t, on, a.events[verbs.EventQPError].Load())
		require.Equal(t, on, soft.Notified(a.cq))
		require.Equal(t, on, len(a.polled()) == 1)
	})
}

func TestGivingUpAtTheFlushLosesTheRejection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := soft.NewMem(soft.Personality{FlushBeforeReject: true})
		l := listen(t, p, verbs.ListenOptions{})
		a := resolve(t, p, l.Addr(), endConfig{})
		a.recv(firstRecv, a.mem)
		require.NoError(t, a.cq.Arm())
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			defer cancel()
			ep, _, _ := l.Next()
			_ = ep.Close()
			_ = a.cq.Wait()
		}()
		_, err := a.ep.Connect(ctx, verbs.ConnParams{})
		require.ErrorIs(t, err, context.Canceled)
	})
}

func TestOwnPort(t *testing.T) {
	withAndWithout(t, soft.Personality{OwnPort: true}, func(t *testing.T, p verbs.Provider, on bool) {
		listen(t, p, verbs.ListenOptions{})
		l, err := p.Listen(loopback, verbs.ListenOptions{BesideTCP: true})
		if on || p.Name() == "tcp" {
			require.ErrorIs(t, err, verbs.ErrNeedsOwnPort)
			return
		}
		require.NoError(t, err)
		require.NoError(t, l.Close())
	})
}

func TestNoRNR(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		p := mk(soft.Personality{NoRNR: true})
		a, _ := pair(t, p, endConfig{rnr: 7})
		a.send(1, nil)
		a.await(verbs.EventQPError)
	})
}

func TestPinnedQueues(t *testing.T) {
	withAndWithout(t, soft.Personality{PinnedQueues: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{})
		require.Equal(t, on, a.ep.Device().Attr().PinnedQueues)
	})
}
