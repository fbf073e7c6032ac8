//go:build linux && cgo

package ibv

import (
	"context"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

const (
	childMark = "XPRT_TEST_CHILD"
	addSpare  = "rdma link add spare type $XPRT_TEST_DRIVER netdev spare0"
	spareIP   = "203.0.113.1"
	pairA     = "198.51.100.1"
	pairB     = "198.51.100.2"
)

// spareInterface adds an interface that has no RDMA device yet.
func spareInterface(t *testing.T) {
	shell(t, "ip link add spare0 up mtu 4200 type dummy; ip address add "+spareIP+"/24 dev spare0")
	t.Cleanup(func() { shell(t, "ip link delete spare0") })
}

// alone runs the test in a process of its own, and reports whether this is that process. A software
// device cannot be deleted while a process that has used it, and was not told, lives.
func alone(t *testing.T, setUp, tearDown string, prefix ...string) bool {
	needGuest(t)
	if os.Getenv(childMark) != "" {
		return true
	}
	shell(t, setUp)
	defer shell(t, tearDown)
	args := append(prefix, os.Args[0], "-test.v", "-test.timeout=3m", "-test.run=^"+t.Name()+"$") //nolint:gocritic // prefix is not used again
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Env, cmd.Dir = append(os.Environ(), childMark+"=1"), "/"
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name())
	return false
}

func TestSoftwareDeviceAttributes(t *testing.T) {
	needGuest(t)
	ip := deviceIP(t)
	client, server := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	require.Same(t, client.ep.Device(), server.ep.Device())
	attr, rxe := client.ep.Device().Attr(), guestDriver() == "rxe"
	assert.Equal(t, guestDriver()+"0", attr.Name)
	assert.True(t, attr.Pinned)
	assert.False(t, attr.PinnedQueues)
	assert.False(t, attr.LastWQE)
	assert.Equal(t, rxe, attr.Windows)
	assert.Equal(t, !rxe, attr.NoLateFlush)
	_, drains := client.qp.(verbs.Drainer)
	assert.Equal(t, rxe, drains)
	inline := map[string]int{"rxe": 512, "siw": 80}[guestDriver()]
	assert.Equal(t, inline, client.qp.MaxInline(), "a wish for more is cut to what the device grants")
	largest, err := client.pd.CreateSRQ(attr.MaxSRQWR)
	require.NoError(t, err)
	require.NoError(t, largest.Close())
}

func TestCloseFreesOnlyBoundWindows(t *testing.T) {
	needGuest(t)
	ip := deviceIP(t)
	s, _ := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	if !s.ep.Device().Attr().Windows {
		t.Skip("the device lacks memory windows")
	}
	var windows [3]verbs.Window
	key := func(i int) uint32 { return windows[i].RKey() ^ 1 }
	for i := range windows {
		w, err := s.pd.(verbs.WindowAllocator).AllocWindow()
		require.NoError(t, err)
		defer func() { require.NoError(t, w.Close()) }()
		windows[i] = w
		bind := &verbs.Bind{Window: w, Region: s.mr, Access: verbs.AccessRemoteRead}
		s.post(t, verbs.SendWR{Op: verbs.OpBind, Bind: bind, Buf: s.mr.Bytes(), RKey: key(i)})
	}
	const invalidated, flushed, bound = 0, 1, 2
	s.post(t, verbs.SendWR{Op: verbs.OpInvalidate, RKey: key(invalidated), Flags: verbs.SendSignaled})
	require.Equal(t, verbs.StatusOK, s.next(t).Status)
	require.NoError(t, s.qp.SetError())
	s.post(t, verbs.SendWR{Op: verbs.OpInvalidate, RKey: key(flushed), Flags: verbs.SendSignaled})
	require.Equal(t, verbs.StatusFlushed, s.next(t).Status)

	require.NoError(t, s.qp.Close())
	assert.True(t, windows[invalidated].(*window).c != nil, "an invalidated window may serve the next queue pair")
	assert.True(t, windows[bound].(*window).c == nil)
}

func TestDomainKeepsTheChannel(t *testing.T) {
	current := func() *channel {
		channels.mu.Lock()
		defer channels.mu.Unlock()
		return channels.current
	}
	ep, err := Provider().Resolve(t.Context(), net.JoinHostPort(deviceIP(t), "1"), verbs.PathOptions{})
	require.NoError(t, err)
	first := current()
	domain, err := ep.Device().AllocPD()
	require.NoError(t, err)
	require.NoError(t, ep.Close())
	assert.True(t, current() == first, "a reconnect finds the channel open")
	require.NoError(t, domain.Close())
	assert.True(t, current() == nil, "the channel ends with its last user")
}

func TestWildcardTakesBothFamilies(t *testing.T) {
	needGuest(t)
	ln := mustListen(t, "", verbs.ListenOptions{})
	for _, ip := range []string{deviceIP(t), os.Getenv("XPRT_TEST_RDMA6")} {
		client, server := connect(t, ln, ip, verbs.PathOptions{})
		assert.Equal(t, at(ip, ln), server.ep.LocalAddr().String())
		assert.Equal(t, client.ep.LocalAddr(), server.ep.RemoteAddr())
	}
}

func TestAddressWithoutDevice(t *testing.T) {
	needGuest(t)
	spareInterface(t)
	defer noLeaks(t)()
	// An interface without a device, a neighbour on it, and an address with no route.
	for _, ip := range []string{spareIP, "203.0.113.2", "198.51.100.99"} {
		_, err := Provider().Listen(net.JoinHostPort(ip, "0"), verbs.ListenOptions{})
		assert.ErrorIs(t, err, verbs.ErrNoDevice)
		assert.ErrorContains(t, err, "has the address "+ip)
		_, err = Provider().Resolve(t.Context(), net.JoinHostPort(ip, "1"), verbs.PathOptions{})
		assert.ErrorIs(t, err, verbs.ErrNoDevice)
		assert.ErrorContains(t, err, "reaches "+ip)
	}
}

func TestRemovalAndReturn(t *testing.T) {
	if !alone(t, "ip link add spare0 up mtu 4200 type dummy; ip address add "+spareIP+"/24 dev spare0",
		"rdma link delete spare; ip link delete spare0") {
		return
	}
	wildcard := mustListen(t, "", verbs.ListenOptions{})
	_, err := Provider().Resolve(t.Context(), at(spareIP, wildcard), verbs.PathOptions{})
	require.ErrorIs(t, err, verbs.ErrNoDevice)

	shell(t, addSpare)
	var previous verbs.Device
	for range 3 {
		bound := mustListen(t, spareIP, verbs.ListenOptions{})
		client, server := connect(t, wildcard, spareIP, verbs.PathOptions{})
		dev := client.ep.Device()
		require.Equal(t, "spare", dev.Attr().Name)
		require.False(t, dev == previous, "a device that returns is a new one")
		previous = dev
		unanswered, connecting := dial(t, at(spareIP, wildcard), verbs.PathOptions{})
		request, _, err := wildcard.Next()
		require.NoError(t, err)
		waiting := make(chan error, 1)
		go func() { waiting <- client.cq.Wait() }()

		remove := exec.CommandContext(t.Context(), "rdma", "link", "delete", "spare")
		require.NoError(t, remove.Start())
		client.await(t, verbs.EventDeviceGone)
		server.await(t, verbs.EventDeviceGone)
		require.ErrorIs(t, within(t, waiting), verbs.ErrDeviceGone)
		require.ErrorIs(t, within(t, connecting), verbs.ErrDeviceGone)
		_, err = server.cq.Poll(make([]verbs.WC, 1))
		require.ErrorIs(t, err, verbs.ErrDeviceGone)
		_, _, err = bound.Next()
		require.ErrorIs(t, err, verbs.ErrDeviceGone)
		_, err = dev.AllocPD()
		require.ErrorIs(t, err, verbs.ErrDeviceGone)

		require.NoError(t, request.Close())
		require.NoError(t, bound.Close())
		for _, s := range []*side{client, server, unanswered} {
			s.close()
		}
		removed := make(chan error, 1)
		go func() { removed <- remove.Wait() }()
		require.NoError(t, within(t, removed), "the removal ends once the objects are closed")
		_, err = Provider().Resolve(t.Context(), at(spareIP, wildcard), verbs.PathOptions{})
		require.ErrorIs(t, err, verbs.ErrNoDevice)
		shell(t, addSpare)
	}
	connect(t, wildcard, spareIP, verbs.PathOptions{})
}

func TestFirstDevice(t *testing.T) {
	needGuest(t)
	const add = "rdma link add ${XPRT_TEST_DRIVER}0 type $XPRT_TEST_DRIVER netdev rdma0"
	ip := deviceIP(t)
	if os.Getenv(childMark) == "" {
		mustListen(t, ip, verbs.ListenOptions{}) // so that this process is told to let go of the device
	}
	if !alone(t, "rdma link delete ${XPRT_TEST_DRIVER}0", "test -e "+sysDevices+"/${XPRT_TEST_DRIVER}0 || "+add) {
		return
	}
	_, err := Provider().Listen(":0", verbs.ListenOptions{})
	require.ErrorIs(t, err, errNoDevices)
	_, err = Provider().Resolve(t.Context(), net.JoinHostPort(ip, "1"), verbs.PathOptions{})
	require.ErrorIs(t, err, errNoDevices)

	shell(t, add)
	connect(t, mustListen(t, "", verbs.ListenOptions{}), ip, verbs.PathOptions{})
}

func TestPathOptions(t *testing.T) {
	if !alone(t, "rxe-pair", "rxe-pair down") {
		return
	}
	ln := mustListen(t, "", verbs.ListenOptions{Path: verbs.PathOptions{Device: "rxb"}})
	from := netip.MustParseAddr(pairA)
	for _, opt := range []verbs.PathOptions{{Source: from}, {Device: "rxa"}, {Device: "rxa"}, {Source: from, Device: "rxa"}} {
		client, server := connect(t, ln, pairB, opt)
		assert.Equal(t, "rxa", client.ep.Device().Attr().Name)
		assert.Equal(t, "rxb", server.ep.Device().Attr().Name)
		assert.Equal(t, from, server.ep.RemoteAddr().(*net.TCPAddr).AddrPort().Addr())
	}
	_, err := Provider().Resolve(t.Context(), at(pairB, ln), verbs.PathOptions{Source: from, Device: guestDriver() + "0"})
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	_, err = Provider().Listen(pairA+":0", verbs.ListenOptions{Path: verbs.PathOptions{Device: "rxb"}})
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	_, done := dial(t, at(deviceIP(t), ln), verbs.PathOptions{})
	require.ErrorAs(t, within(t, done), new(*verbs.RejectError), "a request on another device")

	client, _ := connect(t, ln, pairB, verbs.PathOptions{Source: from, TOS: 0x68, AckTimeout: 100 * time.Millisecond})
	// Only packets with that type of service are lost.
	shell(t, `tc qdisc add dev va root handle 1: prio; tc qdisc add dev va parent 1:3 netem loss 100%
		tc filter add dev va parent 1: protocol ip u32 match ip tos 0x68 0xfc flowid 1:3`)
	connect(t, ln, pairB, verbs.PathOptions{Source: from})
	client.post(t, verbs.SendWR{Op: verbs.OpWrite, Flags: verbs.SendSignaled})
	require.Equal(t, verbs.StatusRetryExceeded, client.next(t).Status)
}

func TestUnprivileged(t *testing.T) {
	if !alone(t, "true", "true", "unprivileged") {
		return
	}
	ip := deviceIP(t)
	client, _ := connect(t, mustListen(t, ip, verbs.ListenOptions{}), ip, verbs.PathOptions{})
	_, err := client.pd.Register(make([]byte, 9<<20), verbs.AccessLocalWrite)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorContains(t, err, "register 9437184 bytes")
	require.ErrorContains(t, err, "`ulimit -l`, which allows 8388608 bytes")
	_, err = Provider().Listen(net.JoinHostPort(ip, "80"), verbs.ListenOptions{})
	require.ErrorIs(t, err, syscall.EACCES)
}

func TestDeviceFilesNotReadable(t *testing.T) {
	if !alone(t, "chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*", "unprivileged") {
		return
	}
	_, listenErr := Provider().Listen(":0", verbs.ListenOptions{})
	_, resolveErr := Provider().Resolve(t.Context(), net.JoinHostPort(deviceIP(t), "1"), verbs.PathOptions{})
	for _, err := range []error{listenErr, resolveErr} {
		require.ErrorIs(t, err, verbs.ErrNoDevice)
		require.ErrorContains(t, err, "chmod a+rw /dev/infiniband/uverbs")
	}
}

// siw makes its TCP connection inside rdma_connect.
func TestConnectToASilentHostEndsWithItsContext(t *testing.T) {
	needGuest(t)
	// The guest's interface is a dummy, which drops what is sent to a neighbour. Closing waits for TCP
	// to give up, and that now takes 3 s.
	shell(t, "sysctl -w net.ipv4.tcp_syn_retries=1")
	defer shell(t, "sysctl -w net.ipv4.tcp_syn_retries=6")
	ep, err := Provider().Resolve(t.Context(), "192.0.2.77:7000", verbs.PathOptions{})
	require.NoError(t, err)
	s := newSide(t, ep)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = ep.Connect(ctx, params)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.NotErrorIs(t, err, syscall.ETIMEDOUT)
	s.close()
}
