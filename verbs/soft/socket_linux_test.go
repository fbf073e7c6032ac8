package soft_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

func TestSourceAndTOS(t *testing.T) {
	path := verbs.PathOptions{Source: netip.MustParseAddr("127.0.0.2"), TOS: 0x28}
	l := listen(t, soft.TCP(), verbs.ListenOptions{Path: verbs.PathOptions{TOS: 0x48}})
	a := newEnd(t, must(soft.TCP().Resolve(t.Context(), l.Addr().String(), path)), endConfig{})
	done := a.connect(verbs.ConnParams{})
	b := accept(t, l, endConfig{})
	require.NoError(t, <-done)
	require.Equal(t, "127.0.0.2", b.ep.RemoteAddr().(*net.TCPAddr).IP.String())
	require.Equal(t, 0x28, must(unix.GetsockoptInt(soft.Descriptor(a.qp), unix.IPPROTO_IP, unix.IP_TOS)))
	require.Equal(t, 0x48, must(unix.GetsockoptInt(soft.Descriptor(b.qp), unix.IPPROTO_IP, unix.IP_TOS)))
}

// timeWaits counts the sockets in TIME_WAIT between two addresses of 127.0.0.1, either way round.
func timeWaits(a, b net.Addr) int {
	ports := []string{fmt.Sprintf(":%04X ", a.(*net.TCPAddr).Port), fmt.Sprintf(":%04X ", b.(*net.TCPAddr).Port)}
	n := 0
	for line := range strings.Lines(string(must(os.ReadFile("/proc/net/tcp")))) {
		if strings.Contains(line, ports[0]) && strings.Contains(line, ports[1]) && strings.Fields(line)[3] == "06" {
			n++
		}
	}
	return n
}

func TestNoTimeWait(t *testing.T) {
	l := must(net.Listen("tcp", loopback))
	defer l.Close()
	c := must(net.Dial("tcp", l.Addr().String()))
	peer := must(l.Accept())
	_ = c.Close()
	must(io.ReadAll(peer))
	_ = peer.Close()
	eventually(t, "a plain close to show in the count", func() bool { return timeWaits(c.LocalAddr(), l.Addr()) == 1 })

	onTCP(t, func(t *testing.T, mk newProvider) {
		for _, dialerFirst := range []bool{true, false} {
			a, b := pair(t, mk(soft.Personality{}), endConfig{})
			b.recv(firstRecv, b.mem)
			a.send(1, a.mem)
			b.expect(firstRecv, verbs.StatusOK)
			if !dialerFirst {
				a, b = b, a
			}
			a.close()
			b.await(verbs.EventDisconnected)
			b.close()
			require.Zero(t, timeWaits(a.ep.LocalAddr(), b.ep.LocalAddr()))
		}
	})
}

// The hang-up is there before the first read, so no later packet draws attention to it.
func TestHangUpBehindAStalledMessage(t *testing.T) {
	const size = 65 << 10 // a little more than a stalled link holds
	l := listen(t, soft.TCP(), verbs.ListenOptions{})
	peer := dialRaw(t, l)
	peer.write([]byte("XPRT/1 connect 02020000\r\n\r\n"))
	ep, _, err := l.Next()
	require.NoError(t, err)
	s := endConfig{rnr: 7}
	e := newEnd(t, ep, s)
	peer.write(frame(kindSend, size, string(make([]byte, size))))
	require.NoError(t, peer.conn.CloseWrite())
	require.NoError(t, ep.Accept(s.params()))
	e.await(verbs.EventDisconnected)
}

// denyDescriptors lets the process open nothing more until the test ends.
func denyDescriptors(t *testing.T) {
	var limit unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1, Max: limit.Max}))
	t.Cleanup(func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)) })
}

func TestLinkNeedsNoSecondDescriptor(t *testing.T) {
	l := listen(t, soft.TCP(), verbs.ListenOptions{})
	a := resolve(t, soft.TCP(), l.Addr(), endConfig{})
	done := a.connect(verbs.ConnParams{})
	ep, _, err := l.Next()
	require.NoError(t, err)
	b := newEnd(t, ep, endConfig{})
	denyDescriptors(t)
	require.NoError(t, ep.Accept(verbs.ConnParams{}))
	require.NoError(t, <-done)
	for _, way := range [][2]*end{{a, b}, {b, a}} {
		from, to := way[0], way[1]
		to.recv(firstRecv, to.mem)
		from.send(1, from.mem)
		to.expect(firstRecv, verbs.StatusOK)
		from.expect(1, verbs.StatusOK)
	}
}

func TestErrorsPointAtTheDescriptorLimit(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	// This server never answers, like one without a free descriptor. The dialer gives up once it has asked.
	addr := plainServer(t, func(c net.Conn) {
		_, _ = c.Read(make([]byte, 1))
		cancel()
		_, _ = io.Copy(io.Discard, c)
	})
	unanswered, starved := resolve(t, soft.TCP(), addr, endConfig{}), resolve(t, soft.TCP(), addr, endConfig{})
	_, err := unanswered.ep.Connect(ctx, verbs.ConnParams{})
	require.ErrorContains(t, err, "raise its `ulimit -n`")

	denyDescriptors(t)
	err = <-starved.connect(verbs.ConnParams{})
	require.ErrorIs(t, err, unix.EMFILE)
	require.ErrorContains(t, err, "raise `ulimit -n`")
}
