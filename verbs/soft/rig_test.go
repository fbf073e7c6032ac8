package soft_test

import (
	"context"
	"io"
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

const (
	testTimeout = 30 * time.Second
	loopback    = "127.0.0.1:0" // the provider "mem" picks a name for it
	allAccess   = verbs.AccessLocalWrite | verbs.AccessRemoteRead | verbs.AccessRemoteWrite | verbs.AccessBind
	firstRecv   = 1000 // IDs from here up are receives
)

type newProvider func(soft.Personality) verbs.Provider

func onTCP(t *testing.T, test func(*testing.T, newProvider)) {
	t.Run("tcp", func(t *testing.T) { test(t, soft.NewTCP) })
	t.Run("portable", func(t *testing.T) { test(t, soft.NewPortableTCP) })
}

func onAll(t *testing.T, test func(*testing.T, newProvider)) {
	t.Run("mem", func(t *testing.T) { test(t, soft.NewMem) })
	onTCP(t, test)
}

// An endConfig describes an end. The zero value is a small one.
type endConfig struct {
	depth, cq, srq, mem int
	rnr                 uint8
}

func (s endConfig) params() verbs.ConnParams {
	return verbs.ConnParams{InitiatorDepth: 2, ResponderDepth: 2, RNRRetries: s.rnr}
}

// An end is an endpoint with everything that it needs, and one registered buffer.
type end struct {
	t      testing.TB
	ep     verbs.Endpoint
	pd     verbs.PD
	cq     verbs.CQ
	srq    verbs.SRQ
	qp     verbs.QP
	mr     verbs.MR
	mem    []byte
	events [verbs.EventDeviceGone + 1]atomic.Bool
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newEnd(t testing.TB, ep verbs.Endpoint, s endConfig) *end {
	e := &end{t: t, ep: ep, mem: make([]byte, max(s.mem, 4096))}
	e.pd = must(ep.Device().AllocPD())
	if s.cq == 0 {
		s.cq = 256
	}
	e.cq = must(ep.Device().CreateCQ(s.cq))
	e.mr = must(e.pd.Register(e.mem, allAccess))
	if s.srq > 0 {
		e.srq = must(e.pd.CreateSRQ(s.srq))
	}
	depth := max(s.depth, 8)
	e.qp = must(ep.CreateQP(e.pd, verbs.QPConfig{
		CQ: e.cq, SRQ: e.srq, SendDepth: depth, RecvDepth: depth, MaxInline: 64,
		OnEvent: func(ev verbs.Event) { e.events[ev].Store(true) },
	}))
	t.Cleanup(e.close)
	return e
}

// close closes what the test has not.
func (e *end) close() {
	for _, c := range []io.Closer{e.qp, e.ep, e.srq, e.cq, e.mr, e.pd} {
		if c != nil {
			if err := c.Close(); err != nil {
				require.ErrorIs(e.t, err, verbs.ErrClosed)
			}
		}
	}
}

func listen(t testing.TB, p verbs.Provider, opt verbs.ListenOptions) verbs.Listener {
	l := must(p.Listen(loopback, opt))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func resolve(t testing.TB, p verbs.Provider, addr net.Addr, s endConfig) *end {
	return newEnd(t, must(p.Resolve(t.Context(), addr.String(), verbs.PathOptions{})), s)
}

func (e *end) connect(p verbs.ConnParams) <-chan error {
	done := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(e.t.Context(), testTimeout)
		defer cancel()
		_, err := e.ep.Connect(ctx, p)
		done <- err
	}()
	return done
}

func accept(t testing.TB, l verbs.Listener, s endConfig) *end {
	ep, _, err := l.Next()
	require.NoError(t, err)
	e := newEnd(t, ep, s)
	require.NoError(t, ep.Accept(s.params()))
	return e
}

// pair returns a dialer and its acceptor.
func pair(t testing.TB, p verbs.Provider, s endConfig) (a, b *end) {
	l := listen(t, p, verbs.ListenOptions{})
	a = resolve(t, p, l.Addr(), s)
	done := a.connect(s.params())
	b = accept(t, l, s)
	require.NoError(t, <-done)
	return a, b
}

func (e *end) trySend(id uint64, buf []byte) error {
	_, err := e.qp.PostSend([]verbs.SendWR{{ID: id, Buf: buf, LKey: e.mr.LKey(), Flags: verbs.SendSignaled}})
	return err
}

func (e *end) send(id uint64, buf []byte) { require.NoError(e.t, e.trySend(id, buf)) }

func (e *end) post(wrs ...verbs.SendWR) { must(e.qp.PostSend(wrs)) }

func (e *end) tryRecv(id uint64, buf []byte) (err error) {
	wrs := []verbs.RecvWR{{ID: id, Buf: buf, LKey: e.mr.LKey()}}
	if e.srq != nil {
		_, err = e.srq.PostRecv(wrs)
	} else {
		_, err = e.qp.PostRecv(wrs)
	}
	return err
}

func (e *end) recv(id uint64, buf []byte) { require.NoError(e.t, e.tryRecv(id, buf)) }

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for i, start := 0, time.Now(); !cond(); i++ {
		require.Less(t, time.Since(start), testTimeout, "waiting for %s", what)
		if runtime.Gosched(); i > 100 {
			time.Sleep(100 * time.Microsecond)
		}
	}
}

// polled returns the completions that are there now.
func (e *end) polled() []verbs.WC {
	wcs := make([]verbs.WC, 256)
	return wcs[:must(e.cq.Poll(wcs))]
}

func (e *end) next() verbs.WC {
	e.t.Helper()
	var wc [1]verbs.WC
	eventually(e.t, "a completion", func() bool { return must(e.cq.Poll(wc[:])) == 1 })
	return wc[0]
}

func (e *end) expect(id uint64, status verbs.Status) verbs.WC {
	e.t.Helper()
	wc := e.next()
	require.Equal(e.t, status, wc.Status, "request %d", wc.ID)
	require.Equal(e.t, id, wc.ID)
	return wc
}

func (e *end) await(ev verbs.Event) {
	e.t.Helper()
	eventually(e.t, ev.String(), e.events[ev].Load)
}

func ids(wcs []verbs.WC) []uint64 {
	out := []uint64{}
	for _, wc := range wcs {
		out = append(out, wc.ID)
	}
	return out
}
