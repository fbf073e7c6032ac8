package transport_test

import (
	"errors"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// dual is a plain address, served by TCP and by a software device that stands in for RDMA.
var dual = network{name: "dual", addr: "127.0.0.1:0", provider: func() verbs.Provider {
	return verbstest.Inject(soft.NewMem(soft.Personality{})).Rename("rdma")
}}

func movesTo(t testing.TB, provider string, conns ...*transport.Conn) {
	t.Helper()
	for _, c := range conns {
		var s transport.Stats
		moved := holdsWithin(waitLimit, func() bool { s = c.Stats(); return s.Connected && s.Provider == provider })
		require.True(t, moved, "the Conn is not on %s: %+v", provider, s)
	}
}

func TestFailoverAmongAlternates(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	proxies := []*plainServer{r.forward(), r.forward(), r.forward()}
	r.url, r.client.cfg.Alternates = refusingURL(t), []string{proxies[0].url(), proxies[1].url(), proxies[2].url()}
	client, server := r.pair()
	tr := startTraffic(t, client, server)
	for i, proxy := range proxies {
		eventually(t, "the next address is in use", func() bool { return client.RemoteAddr().String() == proxy.Addr().String() })
		tr.flows(t)
		if i < len(proxies)-1 {
			proxy.refuse()
		}
	}
	tr.finish(t)
}

func TestFailoverToTCPAndBack(t *testing.T) {
	for name, fault := range map[string]struct {
		begin, end func(*rig)
		reason     string
	}{
		"path cut": {func(r *rig) { r.cut() }, (*rig).mend, "did not connect"},
		"dialer's device removed": {
			func(r *rig) { r.client.RemoveDevice() }, func(r *rig) { r.client.RestoreDevice() }, "no RDMA device",
		},
		"listener's device removed": {
			func(r *rig) {
				r.server.RemoveDevice()
				eventually(r.t, "the listener says why", func() bool { return r.ln.Stats().Fallback != "" })
			},
			func(r *rig) { r.server.RestoreDevice() }, "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dual)
			client, server := r.pair()
			movesTo(t, "rdma", client, server)
			assert.Empty(t, client.Stats().Fallback)
			var earlier int // moves; TCP comes first if RDMA is slow to connect
			eventually(t, "RDMA is reported", func() bool {
				links := r.client.seen(transport.Connected, transport.Moved)
				earlier = len(links) - 1
				return earlier >= 0 && links[earlier].Provider == "rdma"
			})
			write(t, server, []byte("unread"))
			require.NoError(t, server.Flush(limited(t)))

			fault.begin(r)
			movesTo(t, "tcp", client, server)
			assert.NotEmpty(t, client.Stats().Fallback)
			assert.Contains(t, client.Stats().Fallback, fault.reason)
			expect(t, client, []byte("unread"))
			works(t, client, server)

			fault.end(r)
			movesTo(t, "rdma", client, server)
			works(t, client, server)
			assert.Empty(t, client.Stats().Fallback+r.ln.Stats().Fallback)
			eventually(t, "both moves are reported", func() bool { return len(r.client.seen(transport.Moved)) >= earlier+2 })
			moves := r.client.seen(transport.Moved)[earlier:]
			assert.Equal(t, "tcp", moves[0].Provider)
			assert.NotEmpty(t, moves[0].Fallback)
			assert.Equal(t, "rdma", moves[1].Provider)
		})
	}
}

func TestTCPIsKeptUntilRDMAConnects(t *testing.T) {
	r := newRig(t, dual)
	r.configure(func(c *transport.Config) { c.Window = 16 << 10 })
	var asked atomic.Int32
	r.server.SetHook(func(c verbstest.Call) error {
		if c.Name == "Endpoint.Accept" {
			asked.Inc()
			return errors.New("not yet")
		}
		return nil
	})
	client, server := r.pair()
	tr := startTraffic(t, client, server)
	eventually(t, "RDMA is tried again", func() bool { return asked.Load() >= 2 })
	tr.flows(t)
	assert.Equal(t, "tcp", client.Stats().Provider)
	assert.Zero(t, client.Stats().Reconnects)

	r.server.SetHook(nil)
	movesTo(t, "rdma", client, server)
	tr.flows(t)
	r.client.RemoveDevice()
	movesTo(t, "tcp", client, server)
	tr.finish(t)
	assert.Equal(t, transport.Moved, r.client.seen()[1].Kind, "moving up loses no link")
}

// An RDMA path whose connection manager works while its data does not, as with a wrong MTU or
// priority, must not keep a Conn from TCP.
func TestRDMAThatConnectsButCarriesNothing(t *testing.T) {
	r := newRig(t, dual)
	r.client.SetHook(func(c verbstest.Call) error {
		if c.Name == "QP.PostSend" {
			return errors.New("no data passes")
		}
		return nil
	})
	client, server := r.pair()
	movesTo(t, "tcp", client, server)
	// If TCP has overtaken the first try, the reason is found by the next.
	eventually(t, "the reason is known", func() bool { return strings.Contains(client.Stats().Fallback, "no data passes") })
	works(t, client, server)
}

func TestRDMAURLNeverFallsBack(t *testing.T) {
	r := newRig(t, dual)
	r.url = "rdma://" + r.listen().Addr().String()
	client, server := r.pair()
	r.client.RemoveDevice()
	_, err := r.tryDial()
	failsWith(t, err, verbs.ErrNoDevice)
	eventually(t, "it has tried for a while", func() bool { return client.Stats().DialAttempts > 5 })
	assert.False(t, client.Stats().Connected)
	r.client.RestoreDevice()
	works(t, client, server)
	assert.Equal(t, "rdma", client.Stats().Provider)
}

func TestDeviceRemovalIsSurvived(t *testing.T) {
	each(t, bothPools(withDevice(onMem)), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Window = 64 << 10 })
		client, server := r.pair()
		tr := startTraffic(t, client, server)
		for _, h := range []*host{r.client, r.server} {
			tr.flows(t)
			h.RemoveDevice()
			eventually(t, "all that was made on the device is freed", func() bool { return h.audit.Stats().Open == verbstest.Counts{} })
			h.RestoreDevice()
		}
		tr.flows(t)
		tr.finish(t)
	})
}

// Each of these checks holds on any machine, since a timer never fires early.
func TestRedialsAreBackedOff(t *testing.T) {
	const attempts, atLeast = 9, 100 * time.Millisecond
	t.Run("dials that fail", func(t *testing.T) {
		r := newRig(t, onMem)
		client, server := r.pair()
		began := time.Now()
		r.client.RemoveDevice()
		eventually(t, "it has tried often", func() bool { return client.Stats().DialAttempts > attempts })
		assert.Greater(t, time.Since(began), atLeast)
		r.client.RestoreDevice()
		works(t, client, server)
	})
	t.Run("links that fail at once", func(t *testing.T) {
		r := newRig(t, onMem)
		ln := r.listenByHand()
		p, c := r.listeningPeer(ln)
		began := time.Now()
		var generations []uint64
		for range attempts {
			p.close()
			p = r.answer(ln, goodHello.Append(nil))
			assert.True(t, p.hello.Resume)
			generations = append(generations, p.confirm(codec.Accepted, goodState.Append(nil)).Generation)
		}
		assert.Greater(t, time.Since(began), atLeast)
		assert.True(t, slices.IsSorted(generations))
		assert.Len(t, slices.Compact(generations), attempts)
		p.sayBye(c)
	})
}

// TCP often has an address of its own, on another network.
func TestTCPAlternateIsAFallback(t *testing.T) {
	r := newRig(t, dual)
	r.url = "rdma://" + r.listen().Addr().String()
	r.client.cfg.Alternates = []string{r.forward().url()}
	client, server := r.pair()
	movesTo(t, "rdma", client, server)
	r.client.RemoveDevice()
	movesTo(t, "tcp", client, server)
	assert.NotEmpty(t, client.Stats().Fallback)
	works(t, client, server)
	r.client.RestoreDevice()
	movesTo(t, "rdma", client, server)
	works(t, client, server)
}

func TestAnotherListenerOnRDMACostsNoLink(t *testing.T) {
	r := newRig(t, dual)
	unrelated := r.newHost()
	r.server.RemoveDevice() // so that the RDMA port stays free
	client, server := r.pair()
	other, err := transport.Listen("rdma://"+r.url, &unrelated.cfg)
	require.NoError(t, err)
	defer other.Close()
	eventually(t, "the dialer has tried it and left", func() bool {
		s := unrelated.audit.Stats()
		return s.Made.QPs > 0 && s.Open.QPs == 0
	})
	works(t, client, server)
	assert.Zero(t, client.Stats().Reconnects)
	assert.Zero(t, other.Stats().Conns)
}

func TestAnotherListenerDoesNotEndAnOutage(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	other := r.newHost()
	other.SetHook(func(c verbstest.Call) error { // so that it cannot win the first dial
		if c.Name == "Endpoint.Accept" {
			return verbstest.ErrInjected
		}
		return nil
	})
	unrelated, err := transport.Listen(r.addr, &other.cfg)
	require.NoError(t, err)
	defer unrelated.Close()
	var down atomic.Bool
	through := relay(r.ln.Addr(), faultless, nil)
	path := servePlain(t, func(c net.Conn) {
		if down.Load() {
			c.Close()
			return
		}
		through(c)
	})
	r.url, r.client.cfg.Alternates = path.url(), []string{unrelated.URL()}
	client, server := r.pair()
	other.SetHook(nil)

	down.Store(true)
	before := client.Stats().DialAttempts
	client.Reconnect()
	eventually(t, "the dialer is in its second round", func() bool { return client.Stats().DialAttempts > before+2 })
	down.Store(false)
	works(t, client, server)
	assert.Zero(t, unrelated.Stats().Conns)
}

// iWARP listens on a TCP port, so it cannot have the one that TCP has.
func TestPlainAddressBesideIWARP(t *testing.T) {
	iwarp := dual
	iwarp.provider = func() verbs.Provider {
		return verbstest.Inject(soft.NewMem(soft.Personality{OwnPort: true})).Rename("rdma")
	}
	r := newRig(t, iwarp)
	client, server := r.pair()
	works(t, client, server)
	assert.Equal(t, "tcp", client.Stats().Provider)
	assert.NotEmpty(t, client.Stats().Fallback)
	assert.Contains(t, r.ln.Stats().Fallback, verbs.ErrNeedsOwnPort.Error())

	r.addr, r.url = "rdma://127.0.0.1:0", ""
	r.listen()
	client, server = r.pair()
	works(t, client, server)
	assert.Equal(t, "rdma", client.Stats().Provider)
}

// However long the device was away, the listener is back within a second of its return.
func TestListenerFollowsItsDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		device := verbstest.Inject(soft.NewMem(soft.Personality{}))
		cfg := &transport.Config{Provider: device}
		ln, err := transport.Listen("mem://moving", cfg)
		require.NoError(t, err)
		defer ln.Close()
		for away := time.Millisecond; away < time.Minute; away *= 3 {
			device.RemoveDevice()
			time.Sleep(away)
			device.RestoreDevice()
			time.Sleep(time.Second)
			c, err := transport.Dial(t.Context(), ln.URL(), cfg)
			require.NoError(t, err, "after %v", away)
			accepted, err := ln.Accept()
			require.NoError(t, err)
			require.NoError(t, errors.Join(c.Close(), accepted.Close()))
		}
	})
}

// iWARP's connection manager may pick a source port that TCP still holds.
func TestDialTriesAnotherSourcePort(t *testing.T) {
	for _, taken := range []error{syscall.EADDRNOTAVAIL, syscall.EADDRINUSE} {
		r := newRig(t, onMem)
		var connects atomic.Int32
		r.client.SetHook(func(c verbstest.Call) error {
			if c.Name == "Endpoint.Connect" && connects.Inc() <= 2 {
				return taken
			}
			return nil
		})
		client, server := r.pair()
		works(t, client, server)
	}
}
