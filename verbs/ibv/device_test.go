//go:build linux && cgo

package ibv

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestConformance(t *testing.T) {
	verbstest.Conformance(t, Provider(), net.JoinHostPort(deviceIP(t), "0"))
}

func TestConformanceIPv6(t *testing.T) {
	ip := os.Getenv("XPRT_TEST_RDMA6")
	if ip == "" {
		t.Skip("needs an RDMA device: run scripts/softroce, or set XPRT_TEST_RDMA6 to a device's IPv6 address")
	}
	verbstest.Conformance(t, Provider(), net.JoinHostPort(ip, "0"))
}

func TestLoopbackIsRefused(t *testing.T) {
	ip := deviceIP(t)
	ln := mustListen(t, "", verbs.ListenOptions{})
	for _, lo := range []string{"127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"} {
		_, err := Provider().Listen(net.JoinHostPort(lo, "0"), verbs.ListenOptions{})
		assert.ErrorIs(t, err, verbs.ErrNoDevice, lo)
		_, err = Provider().Resolve(t.Context(), at(lo, ln), verbs.PathOptions{})
		assert.ErrorIs(t, err, verbs.ErrNoDevice, lo)
		assert.ErrorContains(t, err, "loopback", lo)
		_, err = Provider().Resolve(t.Context(), at(ip, ln), verbs.PathOptions{Source: netip.MustParseAddr(lo)})
		assert.ErrorIs(t, err, verbs.ErrNoDevice, lo)
	}
	_, err := Provider().Resolve(t.Context(), ln.Addr().String(), verbs.PathOptions{})
	assert.ErrorIs(t, err, verbs.ErrNoDevice, "the wildcard stands for the loopback address")
}

func TestBacklogRejectsTheExcess(t *testing.T) {
	ip := deviceIP(t)
	ln := mustListen(t, ip, verbs.ListenOptions{Backlog: 1})
	_, first := dial(t, at(ip, ln), verbs.PathOptions{})
	l := ln.(*listener)
	until(t, "the first request", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return len(l.waiting) == 1
	})
	_, second := dial(t, at(ip, ln), verbs.PathOptions{})
	require.ErrorAs(t, within(t, second), new(*verbs.RejectError))
	accept(t, ln)
	require.NoError(t, within(t, first))
}

// The kernel ignores a disconnect that comes before the peer has confirmed.
func TestDisconnectStraightAfterAccept(t *testing.T) {
	ip := deviceIP(t)
	ln := mustListen(t, ip, verbs.ListenOptions{})
	for range 10 {
		client, done := dial(t, at(ip, ln), verbs.PathOptions{})
		server := accept(t, ln)
		require.NoError(t, server.ep.Disconnect())
		require.NoError(t, within(t, done))
		client.await(t, verbs.EventDisconnected)
		client.close()
		server.close()
	}
}

func TestOneCgoCallForABatch(t *testing.T) {
	ip := deviceIP(t)
	client, server := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	const batch = 100
	recvs, sends, wcs := make([]verbs.RecvWR, batch), make([]verbs.SendWR, batch), make([]verbs.WC, 2*batch)
	for i := range batch {
		recvs[i] = verbs.RecvWR{Buf: server.mr.Bytes(), LKey: server.mr.LKey()}
	}
	sends[batch-1].Flags = verbs.SendSignaled
	// The count is the whole process's. The readers of events add to it now and then, as just after a
	// connect, and nothing takes from it. So the least of several batches is the batch's own.
	counts := make(map[string][]int64)
	count := func(what string, f func() (int, error)) {
		before := runtime.NumCgoCall()
		n, err := f()
		counts[what] = append(counts[what], runtime.NumCgoCall()-before)
		require.NoError(t, err, what)
		require.Equal(t, batch, n, what)
	}
	for range 5 {
		count("PostRecv", func() (int, error) { return server.qp.PostRecv(recvs) })
		count("PostSend", func() (int, error) { return client.qp.PostSend(sends) })
		client.next(t)
		// A Send may be acknowledged before its receive completes, but not before the one ahead does.
		_, err := server.qp.PostRecv(recvs[:1])
		require.NoError(t, err)
		client.post(t, sends[batch-1])
		client.next(t)
		count("Poll", func() (int, error) { return server.cq.Poll(wcs[:batch]) })
		server.next(t)
	}
	for what, calls := range counts {
		require.EqualValues(t, 1, slices.Min(calls), what)
	}
}

func TestLongBatchAndInvalidRequests(t *testing.T) {
	ip := deviceIP(t)
	client, _ := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	for want, bad := range map[error]verbs.SendWR{
		errOpcode: {Op: 99},
		errBind:   {Op: verbs.OpBind},
		errInline: {Buf: make([]byte, client.qp.MaxInline()+1), Flags: verbs.SendInline},
	} {
		wrs := make([]verbs.SendWR, 2*maxChain+10)
		for i := range wrs {
			wrs[i] = verbs.SendWR{ID: uint64(i), Op: verbs.OpWrite, Flags: verbs.SendSignaled}
		}
		const good = 2*maxChain + 5
		wrs[good] = bad
		n, err := client.qp.PostSend(wrs)
		require.ErrorIs(t, err, want)
		require.Equal(t, good, n)
		for i := range good {
			wc := client.next(t)
			require.Equal(t, verbs.StatusOK, wc.Status)
			require.EqualValues(t, i, wc.ID)
		}
	}
	n, err := client.qp.PostRecv([]verbs.RecvWR{{Buf: client.mr.Bytes(), LKey: client.mr.LKey()}, {}})
	require.ErrorIs(t, err, errEmptyRecv)
	require.Equal(t, 1, n)
}

func TestWaitDoesNotAllocate(t *testing.T) {
	ip := deviceIP(t)
	client, _ := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	wrs, wcs := []verbs.SendWR{{Op: verbs.OpWrite, Flags: verbs.SendSignaled}}, make([]verbs.WC, 1)
	var errs [4]error
	completed := 0
	allocs := testing.AllocsPerRun(99, func() {
		var n int
		errs[0] = client.cq.Arm()
		_, errs[1] = client.qp.PostSend(wrs)
		errs[2] = client.cq.Wait()
		n, errs[3] = client.cq.Poll(wcs)
		completed += n
	})
	require.NoError(t, errors.Join(errs[:]...))
	require.Equal(t, 100, completed)
	require.Zero(t, allocs)
}

func TestStormTakesFewThreadsAndLeavesNothing(t *testing.T) {
	const conns = 240
	ip := deviceIP(t)
	warm := mustListen(t, ip, verbs.ListenOptions{})
	client, server := connect(t, warm, ip, verbs.PathOptions{})
	client.close()
	server.close()
	require.NoError(t, warm.Close())
	check, threads := noLeaks(t), entries(t, "/proc/self/task")

	ln := mustListen(t, ip, verbs.ListenOptions{})
	base, peer := connect(t, ln, ip, verbs.PathOptions{})
	// life runs one end until the connecting side has disconnected.
	life := func(ep verbs.Endpoint, handshake func() error) {
		defer ep.Close()
		events := make(chan verbs.Event, 8)
		q, err := ep.CreateQP(base.pd, verbs.QPConfig{CQ: base.cq, SendDepth: 1, RecvDepth: 1, OnEvent: func(ev verbs.Event) { events <- ev }})
		if assert.NoError(t, err) && assert.NoError(t, handshake()) {
			assert.Equal(t, verbs.EventDisconnected, <-events)
			assert.NoError(t, errors.Join(ep.Disconnect(), q.Close()))
		}
	}
	var wg sync.WaitGroup
	for range conns {
		wg.Go(func() {
			if ep, _, err := ln.Next(); assert.NoError(t, err) {
				life(ep, func() error { return ep.Accept(params) })
			}
		})
		wg.Go(func() {
			if ep, err := Provider().Resolve(t.Context(), at(ip, ln), verbs.PathOptions{}); assert.NoError(t, err) {
				life(ep, func() error {
					_, err := ep.Connect(t.Context(), params)
					return errors.Join(err, ep.Disconnect())
				})
			}
		})
	}
	wg.Wait()
	grown := entries(t, "/proc/self/task") - threads
	require.LessOrEqual(t, grown, cap(control)+maxDialsPerHost+2*runtime.GOMAXPROCS(0)+8, "new threads")
	base.close()
	peer.close()
	require.NoError(t, ln.Close())
	check()
}

func TestSendCompletesAfterAnEarlierRead(t *testing.T) {
	ip := deviceIP(t)
	client, server := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	const size = 1 << 20
	source := server.register(t, size, verbs.AccessRemoteRead)
	target := client.register(t, size, verbs.AccessLocalWrite|verbs.AccessReadTarget)
	source.Bytes()[size-1] = 1
	_, err := server.qp.PostRecv([]verbs.RecvWR{{Buf: server.mr.Bytes(), LKey: server.mr.LKey()}})
	require.NoError(t, err)
	client.post(t,
		verbs.SendWR{ID: 1, Op: verbs.OpRead, Flags: verbs.SendSignaled, Buf: target.Bytes(), LKey: target.LKey(), RemoteAddr: source.Addr(), RKey: source.RKey()},
		verbs.SendWR{ID: 2, Flags: verbs.SendSignaled})
	for id := range uint64(2) {
		wc := client.next(t)
		require.Equal(t, verbs.StatusOK, wc.Status)
		require.Equal(t, id+1, wc.ID)
		require.EqualValues(t, 1, target.Bytes()[size-1])
	}
}

// The rings of these queues pass the offset that siw's library mistakes for a failure.
func TestManySmallQueues(t *testing.T) {
	ep, err := Provider().Resolve(t.Context(), net.JoinHostPort(deviceIP(t), "1"), verbs.PathOptions{})
	require.NoError(t, err)
	defer ep.Close()
	for i := range 200 {
		queue, err := ep.Device().CreateCQ(1)
		require.NoError(t, err, "queue %d", i)
		t.Cleanup(func() { require.NoError(t, queue.Close()) })
	}
}

func TestMessageOverThePortsLimit(t *testing.T) {
	ip := deviceIP(t)
	client, _ := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	dev := client.ep.Device().(*device)
	most := dev.maxMessage
	require.GreaterOrEqual(t, most, 1<<30, "the least limit in any driver's source")
	defer func() { dev.maxMessage = most }()
	dev.maxMessage = 100
	_, err := client.qp.PostSend([]verbs.SendWR{{Buf: client.mr.Bytes()[:101], LKey: client.mr.LKey()}})
	require.ErrorIs(t, err, errTooLong)
}

func TestFailedSRQTurnsItsUsersAway(t *testing.T) {
	ip := deviceIP(t)
	ln := mustListen(t, ip, verbs.ListenOptions{})
	bystander, _ := connect(t, ln, ip, verbs.PathOptions{})
	dev := bystander.ep.Device().(*device)
	if dev.attr.MaxSRQWR == 0 {
		t.Skip("the device lacks shared receive queues")
	}
	shared, err := bystander.pd.CreateSRQ(4)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, shared.Close()) })
	var events []verbs.Event
	join := func() error {
		ep, err := Provider().Resolve(t.Context(), at(ip, ln), verbs.PathOptions{})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, ep.Close()) })
		q, err := ep.CreateQP(bystander.pd, verbs.QPConfig{
			CQ: bystander.cq, SRQ: shared, SendDepth: 1, OnEvent: func(ev verbs.Event) { events = append(events, ev) },
		})
		if err == nil {
			t.Cleanup(func() { require.NoError(t, q.Close()) })
		}
		return err
	}
	require.NoError(t, join())

	dev.failSRQ(shared.(*srq).recv.srq) // no software device raises the event
	require.Equal(t, []verbs.Event{verbs.EventQPError, verbs.EventDeviceGone}, events)
	require.Empty(t, bystander.events)
	_, err = shared.PostRecv([]verbs.RecvWR{{Buf: bystander.mr.Bytes(), LKey: bystander.mr.LKey()}})
	require.ErrorIs(t, err, errSRQFailed)
	events = nil
	require.ErrorIs(t, join(), errSRQFailed)
	require.Equal(t, []verbs.Event{verbs.EventDeviceGone}, events)
}
