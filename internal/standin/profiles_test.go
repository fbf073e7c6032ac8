//go:build linux && cgo

package standin_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A device is a profile, with what the provider must find out about it.
type device struct {
	profile               standin.Profile
	inline                int // granted when 512 is asked for
	srq, windows, lastWQE bool
	strands               bool // it never completes what is posted after the QP has failed by itself
	iwarp                 bool
	skip                  string // subtests that cannot pass
}

func connectX(profile standin.Profile) device {
	return device{profile: profile, inline: 316, srq: true, windows: true, lastWQE: true}
}

func TestMlx5(t *testing.T)       { connectX(standin.Mlx5).test(t) }
func TestMlx5NoECE(t *testing.T)  { connectX(standin.Mlx5NoECE).test(t) }
func TestRdmaCore28(t *testing.T) { connectX(standin.RdmaCore28).test(t) }

func TestBnxtRe(t *testing.T) {
	device{profile: standin.BnxtRe, inline: 96, srq: true}.test(t)
}

func TestIrdmaRoCE(t *testing.T) {
	device{profile: standin.IrdmaRoCE, inline: 101, strands: true}.test(t)
}

func TestIrdmaIWARP(t *testing.T) {
	// The driver does not pass on the depths that a dialer asks for.
	const skip = "//^ReadDepths$"
	device{profile: standin.IrdmaIWARP, inline: 101, strands: true, iwarp: true, skip: skip}.test(t)
}

func TestIdeal(t *testing.T) {
	// It checks no keys.
	device{profile: standin.Ideal, inline: 512, srq: true, windows: true, skip: "//Protection$|//^Window"}.test(t)
}

func (d device) test(t *testing.T) {
	onStandin(t, d.profile, standin.Copy, d.skip, func() {
		leakless(t, "Limits", d.limits)
		leakless(t, "LatePost", d.latePost)
		leakless(t, "Streams", func(t *testing.T) { streams(t, transport.ShareNever, false) })
		leakless(t, "SharedStreams", func(t *testing.T) { streams(t, transport.ShareAlways, d.srq) })
		leakless(t, "Calls", func(t *testing.T) { calls(t, transport.ShareNever) })
		leakless(t, "SharedCalls", func(t *testing.T) { calls(t, transport.ShareAlways) })
		leakless(t, "Wildcard", wildcard)
		leakless(t, "Conformance", func(t *testing.T) { verbstest.Conformance(t, provider, host+":0") })
		assert.Zero(t, standin.Fences(), "an adapter completes in order by itself")
	})
}

func (d device) limits(t *testing.T) {
	ep, err := provider.Resolve(limitedContext(t), host+":7000", verbs.PathOptions{})
	require.NoError(t, err)
	qp, _ := newQP(t, ep)
	assert.Equal(t, d.inline, qp.MaxInline())
	assert.Subset(t, standin.Live(), map[string]int{"PD": 1, "CQ": 1, "QP": 1, "id": 1}, "the census")

	attr := ep.Device().Attr()
	assert.Equal(t, d.windows, attr.Windows, "windows")
	assert.Equal(t, d.lastWQE, attr.LastWQE, "Last WQE Reached")
	require.Equal(t, d.srq, attr.MaxSRQWR > 0, "SRQs")
	if d.srq {
		pd, err := ep.Device().AllocPD()
		require.NoError(t, err)
		defer pd.Close()
		srq, err := pd.CreateSRQ(attr.MaxSRQWR)
		require.NoError(t, err, "the deepest SRQ that the device claims")
		require.NoError(t, srq.Close())
	}

	ln, err := provider.Listen(host+":0", verbs.ListenOptions{BesideTCP: true})
	if err == nil {
		defer ln.Close()
	}
	if d.iwarp {
		assert.ErrorIs(t, err, verbs.ErrNeedsOwnPort)
	} else {
		assert.NoError(t, err)
	}
}

// latePost posts a receive to a queue pair that has failed by itself, before it calls SetError.
func (d device) latePost(t *testing.T) {
	ln, err := provider.Listen(host+":0", verbs.ListenOptions{})
	require.NoError(t, err)
	defer ln.Close()
	ep, err := provider.Resolve(limitedContext(t), ln.Addr().String(), verbs.PathOptions{})
	require.NoError(t, err)
	qp, cq := newQP(t, ep)
	connected := make(chan error, 1)
	go func() {
		_, err := ep.Connect(limitedContext(t), verbs.ConnParams{})
		connected <- err
	}()
	peer, _, err := ln.Next()
	require.NoError(t, err)
	newQP(t, peer)
	require.NoError(t, peer.Accept(verbs.ConnParams{}))
	require.NoError(t, <-connected)

	// On the stand-in a completion is there when its post returns.
	poll := func() []verbs.WC {
		wcs := make([]verbs.WC, 2)
		n, err := cq.Poll(wcs)
		require.NoError(t, err)
		return wcs[:n]
	}
	_, err = qp.PostSend([]verbs.SendWR{{}})
	require.NoError(t, err)
	require.Len(t, poll(), 1, "the failure of a Send that finds no receive")
	_, err = qp.PostRecv([]verbs.RecvWR{{Buf: make([]byte, 1)}})
	require.NoError(t, err)
	require.NoError(t, qp.SetError())
	assert.Equal(t, d.strands, len(poll()) == 0, "the receive is stranded")
	assert.Equal(t, d.strands, ep.Device().Attr().NoLateFlush, "the provider knows whether late posts flush")
}

// newQP closes the endpoint with the test.
func newQP(t *testing.T, ep verbs.Endpoint) (verbs.QP, verbs.CQ) {
	closeLater := func(c io.Closer, err error) {
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
	}
	closeLater(ep, nil)
	pd, err := ep.Device().AllocPD()
	closeLater(pd, err)
	cq, err := ep.Device().CreateCQ(8)
	closeLater(cq, err)
	qp, err := ep.CreateQP(pd, verbs.QPConfig{CQ: cq, SendDepth: 4, RecvDepth: 4, MaxInline: 512})
	closeLater(qp, err)
	return qp, cq
}

func TestCQsSpreadOverVectors(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		ep, err := provider.Resolve(limitedContext(t), host+":7000", verbs.PathOptions{})
		require.NoError(t, err)
		defer ep.Close()
		for range 8 {
			cq, err := ep.Device().CreateCQ(1)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, cq.Close()) })
		}
		require.Equal(t, []int{2, 2, 2, 2}, standin.CQsByVector())
	})
}

func TestOrderingIsRelaxedUnlessAPeerMayWrite(t *testing.T) {
	onStandin(t, standin.RdmaCore28, standin.Copy, "", func() {
		ep, err := provider.Resolve(limitedContext(t), host+":7000", verbs.PathOptions{})
		require.NoError(t, err)
		defer ep.Close()
		pd, err := ep.Device().AllocPD()
		require.NoError(t, err)
		defer pd.Close()
		const local = verbs.AccessLocalWrite
		for access, relaxed := range map[verbs.Access]int{
			0: 1, local: 1, verbs.AccessRemoteRead: 1, local | verbs.AccessRemoteWrite: 0, local | verbs.AccessBind: 0,
		} {
			before := standin.RelaxedRegions()
			mr, err := pd.Register(make([]byte, 64), access)
			require.NoError(t, err)
			assert.Equal(t, relaxed, standin.RelaxedRegions()-before, "access %b", access)
			require.NoError(t, mr.Close())
		}
	})
}

func TestCgroupLimitSaysNothingOfTheDevice(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		ep, err := provider.Resolve(limitedContext(t), host+":7000", verbs.PathOptions{})
		require.NoError(t, err)
		dev := ep.Device()
		standin.RefuseCharges(1)
		require.False(t, dev.Attr().Windows)
		assert.Eventually(t, func() bool { return dev.Attr().Windows }, waitLimit, time.Millisecond, "the probe is repeated")

		pd, err := dev.AllocPD()
		require.NoError(t, err)
		defer pd.Close()
		cq, err := dev.CreateCQ(8)
		require.NoError(t, err)
		defer cq.Close()
		standin.RefuseCharges(1)
		_, err = ep.CreateQP(pd, verbs.QPConfig{CQ: cq, SendDepth: 4, RecvDepth: 4, MaxInline: 512})
		require.ErrorContains(t, err, "rdma.max")
		qp, _ := newQP(t, ep)
		assert.Equal(t, 316, qp.MaxInline())
	})
}

func TestBudgetCoversWhatMlx5Pins(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		for name, sharing := range map[string]transport.Sharing{"OwnReceives": transport.ShareNever, "SRQ": transport.ShareAlways} {
			leakless(t, name, func(t *testing.T) {
				cfg := config()
				cfg.Sharing = sharing
				ln := listen(t, host, cfg)
				connect(t, ln, ln.URL(), cfg)
				assert.EventuallyWithT(t, func(c *assert.CollectT) { // buffers may be registered in the background
					assert.LessOrEqual(c, standin.Pinned(), mem.Process.Used())
				}, waitLimit, time.Millisecond)
			})
		}
	})
}

// Benchmarks count on the ideal profile to deliver a message's headers and leave the rest alone.
func TestFreeDMA(t *testing.T) {
	onStandin(t, standin.Ideal, standin.Free, "", func() {
		ln := listen(t, host, config())
		client, server := connect(t, ln, ln.URL(), config())
		require.NoError(t, echo(client, server, noise(make([]byte, 64), 1), func() {}))
		require.ErrorIs(t, echo(client, server, noise(make([]byte, 4096), 2), func() {}), errChanged)
	})
}
