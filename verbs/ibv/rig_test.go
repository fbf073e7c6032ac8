//go:build linux && cgo

package ibv

import (
	"context"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/internal/leak"
	"github.com/goxprt/xprt/verbs"
)

const waitLimit = time.Minute // only a failing test waits this long

var params = verbs.ConnParams{InitiatorDepth: 1, ResponderDepth: 1, Retries: 7, RNRRetries: 7}

// deviceIP returns the address of the device to test on.
func deviceIP(t *testing.T) string {
	ip := os.Getenv("XPRT_TEST_RDMA")
	if ip == "" {
		t.Skip("needs an RDMA device: run scripts/softroce, or set XPRT_TEST_RDMA to a device's IP address")
	}
	return ip
}

// needGuest guards the tests that rely on the guest's set-up or change its network.
func needGuest(t *testing.T) {
	if os.Getenv("XPRT_TEST_GUEST") == "" {
		t.Skip("needs the guest: run scripts/softroce")
	}
}

// guestDriver returns "rxe" or "siw", or nothing outside the guest.
func guestDriver() string { return os.Getenv("XPRT_TEST_DRIVER") }

func shell(t *testing.T, script string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), waitLimit)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-ec", script)
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s: %s", script, out)
}

func mustListen(t *testing.T, ip string, opt verbs.ListenOptions) verbs.Listener {
	t.Helper()
	ln, err := Provider().Listen(net.JoinHostPort(ip, "0"), opt)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, ln.Close()) })
	return ln
}

// at returns the address of ln's port on ip.
func at(ip string, ln verbs.Listener) string {
	_, port, _ := net.SplitHostPort(ln.Addr().String())
	return net.JoinHostPort(ip, port)
}

// A side is one end of a connection, with resources of its own.
type side struct {
	ep     verbs.Endpoint
	pd     verbs.PD
	cq     verbs.CQ
	mr     verbs.MR
	qp     verbs.QP
	events chan verbs.Event
	close  func()
}

func newSide(t *testing.T, ep verbs.Endpoint) *side {
	t.Helper()
	s := &side{ep: ep, events: make(chan verbs.Event, 64)}
	buf, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	s.pd, err = ep.Device().AllocPD()
	require.NoError(t, err)
	s.cq, err = ep.Device().CreateCQ(1024)
	require.NoError(t, err)
	s.mr, err = s.pd.Register(buf, verbs.AccessLocalWrite|verbs.AccessBind)
	require.NoError(t, err)
	s.qp, err = ep.CreateQP(s.pd, verbs.QPConfig{
		CQ: s.cq, SendDepth: 400, RecvDepth: 400, MaxInline: 1 << 20, OnEvent: func(ev verbs.Event) { s.events <- ev },
	})
	require.NoError(t, err)
	s.close = sync.OnceFunc(func() {
		for _, closer := range []func() error{s.qp.Close, s.ep.Close, s.cq.Close, s.mr.Close, s.pd.Close} {
			require.NoError(t, closer())
		}
		require.NoError(t, unix.Munmap(buf))
	})
	t.Cleanup(s.close)
	return s
}

// dial starts to connect.
func dial(t *testing.T, addr string, opt verbs.PathOptions) (*side, <-chan error) {
	t.Helper()
	ep, err := Provider().Resolve(t.Context(), addr, opt)
	require.NoError(t, err)
	s, done := newSide(t, ep), make(chan error, 1)
	go func() {
		_, err := ep.Connect(t.Context(), params)
		done <- err
	}()
	return s, done
}

func accept(t *testing.T, ln verbs.Listener) *side {
	t.Helper()
	ep, _, err := ln.Next()
	require.NoError(t, err)
	s := newSide(t, ep)
	require.NoError(t, ep.Accept(params))
	return s
}

// connect returns a pair that has passed a message.
func connect(t *testing.T, ln verbs.Listener, ip string, opt verbs.PathOptions) (client, server *side) {
	t.Helper()
	client, done := dial(t, at(ip, ln), opt)
	server = accept(t, ln)
	require.NoError(t, within(t, done))
	_, err := server.qp.PostRecv([]verbs.RecvWR{{Buf: server.mr.Bytes(), LKey: server.mr.LKey()}})
	require.NoError(t, err)
	client.post(t, verbs.SendWR{Buf: []byte("hello"), Flags: verbs.SendInline | verbs.SendSignaled})
	require.Equal(t, verbs.StatusOK, client.next(t).Status)
	require.Equal(t, "hello", string(server.mr.Bytes()[:server.next(t).Len]))
	return client, server
}

// register returns a region that is closed before the side is.
func (s *side) register(t *testing.T, size int, access verbs.Access) verbs.MR {
	t.Helper()
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	region, err := s.pd.Register(buf, access)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, region.Close())
		require.NoError(t, unix.Munmap(buf))
	})
	return region
}

func (s *side) post(t *testing.T, wrs ...verbs.SendWR) {
	t.Helper()
	n, err := s.qp.PostSend(wrs)
	require.NoError(t, err)
	require.Equal(t, len(wrs), n)
}

func (s *side) next(t *testing.T) verbs.WC {
	t.Helper()
	var wc [1]verbs.WC
	until(t, "a completion", func() bool {
		n, err := s.cq.Poll(wc[:])
		require.NoError(t, err)
		return n == 1
	})
	return wc[0]
}

func (s *side) await(t *testing.T, want verbs.Event) {
	t.Helper()
	for got := verbs.Event(0); got != want; {
		got = within(t, s.events)
	}
}

func within[T comparable](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(waitLimit):
		t.Fatal("gave up waiting")
	}
	return v
}

func until(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(waitLimit); !done(); time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "gave up waiting for %s", what)
	}
}

func entries(t *testing.T, dir string) int {
	list, err := os.ReadDir(dir)
	require.NoError(t, err)
	return len(list)
}

// noLeaks returns a check that the process has no new goroutine, and no more descriptors than now.
func noLeaks(t *testing.T) func() {
	before, fds := goleak.IgnoreCurrent(), entries(t, "/proc/self/fd")
	return func() {
		t.Helper()
		err := leak.Goroutines(before)
		for deadline := time.Now().Add(waitLimit); err != nil && time.Now().Before(deadline); {
			err = leak.Goroutines(before)
		}
		require.NoError(t, err)
		require.LessOrEqual(t, entries(t, "/proc/self/fd"), fds, "descriptors")
	}
}
