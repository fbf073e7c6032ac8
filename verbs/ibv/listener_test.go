//go:build linux && cgo

package ibv

import (
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
)

func TestListenBesideTCP(t *testing.T) {
	needGuest(t)
	for _, ip := range []string{"", "0.0.0.0", deviceIP(t), os.Getenv("XPRT_TEST_RDMA6")} {
		tcp, err := net.Listen("tcp", net.JoinHostPort(ip, "0"))
		require.NoError(t, err)
		_, port, _ := net.SplitHostPort(tcp.Addr().String())
		addr := net.JoinHostPort(ip, port)
		ln, err := Provider().Listen(addr, verbs.ListenOptions{BesideTCP: true})
		if guestDriver() == "siw" {
			require.ErrorIs(t, err, verbs.ErrNeedsOwnPort, addr)
			assert.NotErrorIs(t, err, syscall.EADDRINUSE, addr)
			assert.ErrorContains(t, err, "siw0 is an iWARP device; for RDMA listen on an rdma:// address")
			_, err = Provider().Listen(addr, verbs.ListenOptions{})
			assert.ErrorIs(t, err, syscall.EADDRINUSE, addr)
		} else {
			require.NoError(t, err, addr)
			require.NoError(t, ln.Close())
		}
		require.NoError(t, tcp.Close())
	}
}

func TestWildcardClashIsAddressInUse(t *testing.T) {
	ip := deviceIP(t)
	for _, c := range [][2]string{{"", ""}, {"", ip}, {ip, ""}} {
		_, err := Provider().Listen(at(c[1], mustListen(t, c[0], verbs.ListenOptions{})), verbs.ListenOptions{})
		assert.ErrorIs(t, err, syscall.EADDRINUSE, "%q, then %q", c[0], c[1])
	}
}

func TestHalfABoundWildcardIsFreed(t *testing.T) {
	needGuest(t)
	holder := mustListen(t, os.Getenv("XPRT_TEST_RDMA6"), verbs.ListenOptions{})
	_, err := Provider().Listen(at("", holder), verbs.ListenOptions{})
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	v4, err := Provider().Listen(at("0.0.0.0", holder), verbs.ListenOptions{})
	require.NoError(t, err)
	require.NoError(t, v4.Close())
}

func TestListenerLearnsThatItsAddressMoved(t *testing.T) {
	if !alone(t, `for n in 0 1; do
			ip link add move$n up mtu 4200 type dummy
			rdma link add moved$n type $XPRT_TEST_DRIVER netdev move$n
		done`, `for n in 0 1; do rdma link delete moved$n; ip link delete move$n; done`) {
		return
	}
	for ip, rest := range map[string]string{spareIP: "/24", "2001:db8:1::1": "/64 nodad"} {
		address := " " + ip + rest + " dev "
		// The kernel gives a device its new address a little after the interface.
		listen := func() (ln verbs.Listener) {
			until(t, "a device to have "+ip, func() bool {
				ln, _ = Provider().Listen(net.JoinHostPort(ip, "7000"), verbs.ListenOptions{})
				return ln != nil
			})
			return ln
		}
		shell(t, "ip address add"+address+"move0")
		ln := listen()
		shell(t, "ip address add 203.0.113.200/32 dev move1; ip address delete 203.0.113.200/32 dev move1")
		client, _ := connect(t, ln, ip, verbs.PathOptions{})
		require.Equal(t, "moved0", client.ep.Device().Attr().Name, "another address's removal changes nothing")

		for _, from := range []string{"move0", "move1"} { // to another device, then away and back
			ended := make(chan error, 1)
			go func() {
				_, _, err := ln.Next()
				ended <- err
			}()
			shell(t, "ip address delete"+address+from+"; ip address add"+address+"move1")
			moved := time.Now()
			require.ErrorIs(t, within(t, ended), verbs.ErrDeviceGone)
			require.NoError(t, ln.Close())
			ln = listen()
			t.Logf("%s: listening again %v after the move", ip, time.Since(moved))
			_, server := connect(t, ln, ip, verbs.PathOptions{})
			require.Equal(t, "moved1", server.ep.Device().Attr().Name)
		}
		require.NoError(t, ln.Close())
	}
}

func TestClosingAWatchIsNoRemoval(t *testing.T) {
	w, err := watchAddress(netip.MustParseAddr(spareIP), func() { t.Error("the address was said to have left") })
	require.NoError(t, err)
	w.close()
	w.close()
}
