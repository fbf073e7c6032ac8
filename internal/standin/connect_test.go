//go:build linux && cgo

package standin_test

import (
	"context"
	"net"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
)

func TestDeviceWithoutAGUIDIsRefused(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		resolve := func(p verbs.Provider, ip string) error {
			ep, err := p.Resolve(limitedContext(t), net.JoinHostPort(ip, "7000"), verbs.PathOptions{})
			if err != nil {
				return err
			}
			return ep.Close()
		}
		refused := func(t *testing.T, err error) {
			assert.ErrorIs(t, err, verbs.ErrNoDevice)
			assert.ErrorContains(t, err, "node GUID is 0")
		}
		own := ownAddress(t)
		if own != "" {
			require.NoError(t, resolve(ibv.Provider(), own))
		}
		standin.UnsetGUID()

		leakless(t, "Dial", func(t *testing.T) { refused(t, resolve(provider, host)) })
		leakless(t, "RouteThatWorkedBefore", func(t *testing.T) {
			if own == "" {
				t.Skip("the routing table has only loopback addresses")
			}
			refused(t, resolve(ibv.Provider(), own))
		})
		leakless(t, "Listen", func(t *testing.T) {
			for _, addr := range []string{host + ":0", ":0"} {
				_, err := provider.Listen(addr, verbs.ListenOptions{})
				refused(t, err)
			}
		})
	})
}

// A process at its `ulimit -n` must still be able to reconnect.
func TestRouteThatWorkedNeedsNoDescriptor(t *testing.T) {
	own := ownAddress(t)
	if own == "" {
		t.Skip("the routing table has only loopback addresses")
	}
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		addr := net.JoinHostPort(own, "7000")
		first, err := ibv.Provider().Resolve(limitedContext(t), addr, verbs.PathOptions{})
		require.NoError(t, err)
		defer first.Close()

		var limit syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: limit.Max}))
		defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		next, err := ibv.Provider().Resolve(limitedContext(t), addr, verbs.PathOptions{})
		require.NoError(t, err)
		require.NoError(t, next.Close())
	})
}

// ownAddress returns an IPv4 address of this host that is not a loopback one, if it has any. Nothing is sent to it.
func ownAddress(t *testing.T) string {
	addrs, err := net.InterfaceAddrs()
	require.NoError(t, err)
	for _, a := range addrs {
		if ip := a.(*net.IPNet).IP; ip.To4() != nil && ip.IsGlobalUnicast() {
			return ip.String()
		}
	}
	return ""
}

func TestClosedPortBesideANeighbour(t *testing.T) { closedPort(t, standin.Mlx5) }
func TestClosedPortOnIWARP(t *testing.T)          { closedPort(t, standin.IrdmaIWARP) }

// closedPort dials a port that only a listener at another address of the device has.
func closedPort(t *testing.T, profile standin.Profile) {
	onStandin(t, profile, standin.Copy, "", func() {
		neighbour, err := provider.Listen("198.51.100.2:0", verbs.ListenOptions{})
		require.NoError(t, err)
		defer neighbour.Close()
		port := strconv.Itoa(neighbour.Addr().(*net.TCPAddr).Port)
		_, err = transport.Dial(limitedContext(t), "rdma://"+net.JoinHostPort(host, port), config())
		assert.ErrorIs(t, err, syscall.ECONNREFUSED)
		assert.NotErrorIs(t, err, transport.ErrRefused)

		go func() {
			if ep, _, err := neighbour.Next(); err == nil {
				_ = ep.Close()
			}
		}()
		_, err = transport.Dial(limitedContext(t), "rdma://"+neighbour.Addr().String(), config())
		assert.ErrorIs(t, err, transport.ErrRefused, "a live listener that gives no reason")
		assert.NotErrorIs(t, err, syscall.ECONNREFUSED)
	})
}

func TestLostRequestIsRepeated(t *testing.T) {
	onStandin(t, standin.Mlx5, standin.Copy, "", func() {
		cfg := config()
		cfg.HandshakeTimeout = time.Minute // so that no new round can stand in for a repeat
		leakless(t, "DialAndRedial", func(t *testing.T) {
			ln := listen(t, host, cfg)
			standin.LoseRequests(1)
			client, server := connect(t, ln, ln.URL(), cfg)
			standin.LoseRequests(2)
			client.Reconnect()
			require.Eventually(t, func() bool { return client.Stats().Reconnects == 1 }, waitLimit, time.Millisecond)
			require.NoError(t, echo(client, server, []byte("hello"), func() {}))
		})
		leakless(t, "NobodyListens", func(t *testing.T) {
			standin.LoseRequests(1)
			_, err := transport.Dial(limitedContext(t), "rdma://"+host+":7000", cfg)
			assert.ErrorIs(t, err, syscall.ECONNREFUSED)
			assert.NotErrorIs(t, err, context.DeadlineExceeded)
		})
	})
}
