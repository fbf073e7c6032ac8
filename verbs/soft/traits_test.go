package soft_test

import (
	"reflect"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// withAndWithout runs test on a device with the trait and on the default one.
func withAndWithout(t *testing.T, trait soft.Personality, test func(t *testing.T, p verbs.Provider, on bool)) {
	onAll(t, func(t *testing.T, mk newProvider) {
		t.Run("on", func(t *testing.T) { test(t, mk(trait), true) })
		t.Run("off", func(t *testing.T) { test(t, mk(soft.Personality{}), false) })
	})
}

func TestPersonalitiesCoverEveryTrait(t *testing.T) {
	names, late, order := map[string]bool{}, map[soft.LatePosts]bool{}, map[soft.FlushOrder]bool{}
	for _, p := range soft.Personalities() {
		names[p.Name], late[p.LatePosts], order[p.FlushOrder] = true, true, true
	}
	require.Len(t, names, len(soft.Personalities()))
	require.Len(t, late, 4)
	require.Len(t, order, 3)
	inNoPreset := []string{"NeverFlush", "OvertakenReads"}
	for field := range reflect.TypeFor[soft.Personality]().Fields() {
		used := false
		for _, p := range soft.Personalities() {
			used = used || !reflect.ValueOf(p).FieldByIndex(field.Index).IsZero()
		}
		require.Equal(t, !slices.Contains(inNoPreset, field.Name), used, field.Name)
	}
}

func TestLateStranded(t *testing.T) {
	withAndWithout(t, soft.Personality{LatePosts: soft.LateStranded}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{})
		drainer, ok := a.qp.(verbs.Drainer)
		require.Equal(t, on, ok)
		if on {
			require.ErrorIs(t, drainer.Drain(), syscall.EINVAL, "before the error state")
		}
		a.recv(firstRecv, a.mem)
		require.NoError(t, a.qp.SetError())
		a.expect(firstRecv, verbs.StatusFlushed)
		for range 2 {
			a.recv(firstRecv+1, a.mem)
			a.send(1, nil)
			if on {
				require.NoError(t, a.qp.SetError())
				require.Empty(t, a.polled())
				require.NoError(t, drainer.Drain())
			}
			require.ElementsMatch(t, []uint64{firstRecv + 1, 1}, ids(a.polled()))
		}
	})
}

func TestLateRefused(t *testing.T) {
	onAll(t, func(t *testing.T, mk newProvider) {
		a, _ := pair(t, mk(soft.Personality{LatePosts: soft.LateRefused}), endConfig{})
		require.NoError(t, a.qp.SetError())
		require.ErrorIs(t, a.tryRecv(firstRecv, a.mem), syscall.EINVAL)
		require.ErrorIs(t, a.trySend(1, nil), syscall.EINVAL)
		require.Empty(t, a.polled())
	})
}

func TestFlushOrder(t *testing.T) {
	sends, recvs := []uint64{1, 2}, []uint64{firstRecv, firstRecv + 1}
	for order, want := range map[soft.FlushOrder][]uint64{
		soft.FlushSendsFirst: append(sends[:2:2], recvs...),
		soft.FlushRecvsFirst: append(recvs[:2:2], sends...),
	} {
		// With room for two, the CQ overruns unless the second queue is really held back.
		a, _ := pair(t, soft.NewMem(soft.Personality{FlushOrder: order}), endConfig{rnr: 7, cq: 2})
		for i := range 2 {
			a.recv(recvs[i], a.mem)
			a.send(sends[i], nil)
		}
		require.NoError(t, a.qp.SetError())
		require.Equal(t, want, ids(a.polled()))

		a.recv(firstRecv, a.mem)
		require.Len(t, a.polled(), 1, "the send queue is empty")
		a.send(1, nil)
		require.Len(t, a.polled(), 1, "the receive queue is empty")
	}
}

func TestSilentFlush(t *testing.T) {
	withAndWithout(t, soft.Personality{SilentFlush: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{})
		a.recv(firstRecv, a.mem)
		require.NoError(t, a.cq.Arm())
		require.NoError(t, a.qp.SetError())
		require.Equal(t, !on, soft.Notified(a.cq))
		a.expect(firstRecv, verbs.StatusFlushed)
	})
}

func TestNeverFlushAndLastWQE(t *testing.T) {
	withAndWithout(t, soft.Personality{NeverFlush: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{srq: 4})
		require.NoError(t, a.qp.SetError())
		a.send(1, nil)
		require.Equal(t, on, len(a.polled()) == 0)
		require.Equal(t, !on, a.events[verbs.EventLastWQE].Load())
	})
	withAndWithout(t, soft.Personality{NoLastWQE: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{srq: 4})
		require.NoError(t, a.qp.SetError())
		require.Equal(t, !on, a.events[verbs.EventLastWQE].Load())
		require.Equal(t, !on, a.ep.Device().Attr().LastWQE)
	})
}

func TestGarbage(t *testing.T) {
	withAndWithout(t, soft.Personality{Garbage: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, b := pair(t, p, endConfig{})
		b.recv(firstRecv, b.mem)
		b.recv(firstRecv+1, b.mem)
		a.send(1, a.mem[:3])
		require.Equal(t, on, a.expect(1, verbs.StatusOK).Len != 0)
		wc := b.expect(firstRecv, verbs.StatusOK)
		require.EqualValues(t, 3, wc.Len)
		require.Equal(t, on, wc.Vendor != 0)
		require.NoError(t, b.qp.SetError())
		wc = b.expect(firstRecv+1, verbs.StatusFlushed)
		require.Equal(t, on, wc.Len != 0)
		require.Equal(t, b.qp.Num(), wc.QP)
	})
}

func TestLateSuccess(t *testing.T) {
	withAndWithout(t, soft.Personality{LateSuccess: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, b := pair(t, p, endConfig{})
		b.recv(firstRecv, b.mem)
		require.NoError(t, b.ep.Disconnect())
		a.await(verbs.EventDisconnected)
		a.send(1, a.mem[:3])
		if !on {
			a.expect(1, verbs.StatusRetryExceeded)
			return
		}
		a.expect(1, verbs.StatusOK)
		if p.Name() == "mem" {
			b.expect(firstRecv, verbs.StatusOK)
		}
	})
}

func TestLoseSRQRecv(t *testing.T) {
	for _, on := range []bool{true, false} {
		traits := soft.Personality{LoseSRQRecv: on, NoLastWQE: true}
		t.Run("mem", func(t *testing.T) {
			a, b := pair(t, soft.NewMem(traits), endConfig{srq: 1})
			b.recv(firstRecv, b.mem)
			require.NoError(t, b.qp.SetError())
			a.send(1, nil)
			a.expect(1, verbs.StatusRetryExceeded)
			require.NoError(t, b.qp.Close())
			require.Empty(t, b.polled())
			require.Equal(t, on, b.tryRecv(firstRecv, b.mem) == nil, "only a lost receive leaves room")
		})
		onTCP(t, func(t *testing.T, mk newProvider) {
			peer, b := rawPair(t, mk(traits), endConfig{srq: 1})
			b.recv(firstRecv, b.mem)
			peer.write(frame(kindSend, 10, "half"))
			eventually(t, "half a message", func() bool { return soft.Placed(b.qp) == 4 })
			require.NoError(t, b.qp.SetError())
			require.Equal(t, on, len(b.polled()) == 0)
			require.NoError(t, b.qp.Close())
			b.recv(firstRecv, b.mem)
		})
	}
}

func TestPurgeOnClose(t *testing.T) {
	withAndWithout(t, soft.Personality{PurgeOnClose: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, _ := pair(t, p, endConfig{depth: 32})
		ep := must(p.Resolve(t.Context(), loopback, verbs.PathOptions{}))
		defer ep.Close()
		other := must(ep.CreateQP(a.pd, verbs.QPConfig{CQ: a.cq, SendDepth: 1, RecvDepth: 32}))
		defer other.Close()
		require.NoError(t, a.qp.SetError())
		require.NoError(t, other.SetError())
		var want []uint64
		for i := range uint64(20) {
			a.recv(firstRecv+i, a.mem)
			must(other.PostRecv([]verbs.RecvWR{{ID: i, Buf: a.mem, LKey: a.mr.LKey()}}))
			if !on {
				want = append(want, firstRecv+i)
			}
			want = append(want, i)
		}
		require.NoError(t, a.qp.Close())
		require.Equal(t, want, ids(a.polled()))
	})
}

func TestReuseQPNums(t *testing.T) {
	withAndWithout(t, soft.Personality{ReuseQPNums: true}, func(t *testing.T, p verbs.Provider, on bool) {
		a, b := pair(t, p, endConfig{})
		num := a.qp.Num()
		a.close()
		require.Equal(t, on, resolve(t, p, b.ep.LocalAddr(), endConfig{}).qp.Num() == num)
	})
}

func TestPadPrivateData(t *testing.T) {
	withAndWithout(t, soft.Personality{PadPrivateData: true}, func(t *testing.T, p verbs.Provider, on bool) {
		want := func(size int) []byte {
			if !on {
				size = 2
			}
			return append([]byte("hi"), make([]byte, size-2)...)
		}
		l := listen(t, p, verbs.ListenOptions{})
		done := resolve(t, p, l.Addr(), endConfig{}).connect(verbs.ConnParams{Data: []byte("hi")})
		ep, params, err := l.Next()
		require.NoError(t, err)
		defer ep.Close()
		require.Equal(t, want(verbs.MaxConnectData), params.Data)
		require.NoError(t, ep.Reject([]byte("hi")))
		var rejected *verbs.RejectError
		require.ErrorAs(t, <-done, &rejected)
		require.Equal(t, want(verbs.MaxRejectData), rejected.Data)
	})
}

func TestLimits(t *testing.T) {
	traits := soft.Personality{
		Name: "x", MaxQPWR: 8, MaxCQE: 256, MaxReadDepth: 1, NoSRQ: true, NoInline: true, NoWindows: true, Pinned: true,
	}
	p := soft.NewMem(traits)
	a := resolve(t, p, listen(t, p, verbs.ListenOptions{}).Addr(), endConfig{})
	dev := a.ep.Device()
	require.Equal(t, verbs.DeviceAttr{Name: "soft-mem-x", MaxQPWR: 8, MaxCQE: 256, MaxReadDepth: 1, Pinned: true}, dev.Attr())
	require.Zero(t, a.qp.MaxInline())
	_, err := dev.CreateCQ(257)
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = a.pd.CreateSRQ(1)
	require.ErrorIs(t, err, syscall.EINVAL)
	_, err = a.pd.(verbs.WindowAllocator).AllocWindow()
	require.Error(t, err)
	require.ErrorIs(t, <-a.connect(verbs.ConnParams{InitiatorDepth: 2}), syscall.EINVAL)
	ep := must(p.Resolve(t.Context(), "x", verbs.PathOptions{}))
	defer ep.Close()
	_, err = ep.CreateQP(a.pd, verbs.QPConfig{CQ: a.cq, SendDepth: 9, RecvDepth: 1})
	require.ErrorIs(t, err, syscall.EINVAL)
}
