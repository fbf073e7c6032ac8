package transport_test

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

var (
	rdmaIP   = os.Getenv("XPRT_TEST_RDMA")
	rdmaIP6  = os.Getenv("XPRT_TEST_RDMA6")
	onIWARP  = os.Getenv("XPRT_TEST_DRIVER") == "siw"
	emulated = os.Getenv("XPRT_TEST_GUEST") != ""
)

// sized picks the amount of work: the guest's processor is emulated.
func sized[T any](host, guest T) T {
	if emulated {
		return guest
	}
	return host
}

// A network is a device to run a test on.
type network struct {
	name     string
	provider func() verbs.Provider
	addr     string
	sharing  transport.Sharing
	noSRQ    bool
}

func memNetwork(p soft.Personality) network {
	return network{"mem-" + p.Name, func() verbs.Provider { return soft.NewMem(p) }, "mem://test", transport.ShareNever, p.NoSRQ}
}

func tcpNetwork(p soft.Personality) network {
	return network{"tcp-" + p.Name, func() verbs.Provider { return soft.NewTCP(p) }, "tcp://127.0.0.1:0", transport.ShareNever, p.NoSRQ}
}

func rdmaNetwork(name, ip string) network {
	return network{name, ibv.Provider, "rdma://" + net.JoinHostPort(ip, "0"), transport.ShareNever, false}
}

func (n network) shared() network {
	n.name, n.sharing = n.name+"-srq", transport.ShareAlways
	return n
}

var (
	onMem = memNetwork(soft.Personalities()[0])
	onTCP = tcpNetwork(soft.Personalities()[0])
)

// withDevice adds the real device to software networks. In the guest it replaces them.
func withDevice(software ...network) []network {
	if rdmaIP == "" {
		return software
	}
	return append(sized(software, nil), rdmaNetwork("rdma", rdmaIP))
}

// providers has one network for each provider.
func providers() []network { return withDevice(onMem, onTCP) }

// bothPools has each of nets with receives of its own and on an SRQ.
func bothPools(nets []network) (both []network) {
	for _, n := range nets {
		if both = append(both, n); !n.noSRQ {
			both = append(both, n.shared())
		}
	}
	return both
}

// everywhere has every provider and personality, with and without an SRQ.
func everywhere() []network {
	var nets []network
	for _, p := range soft.Personalities() {
		nets = append(nets, memNetwork(p), tcpNetwork(p))
	}
	nets = bothPools(withDevice(nets...))
	if rdmaIP6 != "" {
		nets = append(nets, rdmaNetwork("rdma-ipv6", rdmaIP6))
	}
	return nets
}

func each(t *testing.T, nets []network, test func(*testing.T, *rig)) {
	for _, n := range nets {
		t.Run(n.name, func(t *testing.T) { test(t, newRig(t, n)) })
	}
}

// A host is the dialing or the listening side of a rig. Tests change cfg before they use it.
type host struct {
	*verbstest.Faults
	audit *verbstest.Auditor
	cfg   transport.Config

	mu      sync.Mutex
	changes []transport.Change
}

func (h *host) note(c transport.Change) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.changes = append(h.changes, c)
}

// seen returns the changes so far that are of one of the kinds, or all of them.
func (h *host) seen(kinds ...transport.ChangeKind) []transport.Change {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(h.changes), func(c transport.Change) bool {
		return len(kinds) > 0 && !slices.Contains(kinds, c.Kind)
	})
}

// A rig is two audited hosts on a network. A send that meets an empty receive queue is never
// retried, and keepalives are off, so that they hide no stall. At its end the test fails if a send
// did meet one, a drain failed or anything is left over.
type rig struct {
	network
	t              testing.TB
	device         verbs.Provider // beneath the hosts' wrappers
	client, server *host
	ln             *transport.Listener // the latest
	url            string              // what dial dials

	drainsMayFail, mayOverrun bool
}

func newRig(t testing.TB, n network) *rig {
	if emulated && (strings.HasPrefix(n.name, "mem-") || strings.HasPrefix(n.name, "tcp-")) {
		t.Skip("it does not use the device")
	}
	checkLeaks(t)
	r := &rig{network: n, t: t, device: n.provider()}
	r.client, r.server = r.newHost(), r.newHost()
	return r
}

func (r *rig) newHost() *host {
	h := &host{Faults: verbstest.Inject(r.device)}
	r.t.Cleanup(func() {
		if !r.drainsMayFail {
			assert.Empty(r.t, h.seen(transport.DrainFailed))
		}
		for _, c := range h.seen(transport.LinkLost) {
			if !r.mayOverrun {
				assert.NotContains(r.t, c.Cause.Error(), verbs.StatusRNRExceeded.String())
				assert.NotContains(r.t, c.Cause.Error(), "malformed")
			}
		}
	})
	h.audit = verbstest.Audited(r.t, h.Faults)
	h.cfg = transport.Config{Provider: h.audit, RNRRetries: -1, KeepAlive: -1, Sharing: r.sharing, OnChange: h.note}
	return h
}

func (r *rig) side(name string) *host {
	if name == "dialer" {
		return r.client
	}
	return r.server
}

// configure changes the settings of both hosts.
func (r *rig) configure(change func(*transport.Config)) {
	change(&r.client.cfg)
	change(&r.server.cfg)
}

func (r *rig) listen() *transport.Listener {
	r.t.Helper()
	ln, err := transport.Listen(r.addr, &r.server.cfg)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { ln.Close() })
	r.ln, r.url = ln, cmp.Or(r.url, ln.URL())
	return ln
}

func (r *rig) tryDial() (*transport.Conn, error) {
	c, err := transport.Dial(limited(r.t), r.url, &r.client.cfg)
	if err == nil {
		r.adopt(c)
	}
	return c, err
}

// adopt closes c at the test's end, and turns a call that hangs into one that fails.
func (r *rig) adopt(c *transport.Conn) {
	r.t.Cleanup(func() { c.Close() })
	assert.NoError(r.t, c.SetDeadline(time.Now().Add(waitLimit)))
}

func (r *rig) accept() *transport.Conn {
	r.t.Helper()
	ln := r.ln
	defer time.AfterFunc(waitLimit, func() { ln.Close() }).Stop()
	c, err := ln.Accept()
	require.NoError(r.t, err)
	r.adopt(c.(*transport.Conn))
	return c.(*transport.Conn)
}

// pair returns the two ends of a new Conn.
func (r *rig) pair() (client, server *transport.Conn) {
	r.t.Helper()
	if r.ln == nil {
		r.listen()
	}
	client, err := r.tryDial()
	require.NoError(r.t, err)
	return client, r.accept()
}

// bothWays runs test once with the dialer as a, and once with the accepted Conn.
func bothWays(t *testing.T, nets []network, test func(t *testing.T, r *rig, pair func() (a, b *transport.Conn))) {
	t.Run("dialer", func(t *testing.T) {
		each(t, nets, func(t *testing.T, r *rig) { test(t, r, r.pair) })
	})
	t.Run("listener", func(t *testing.T) {
		each(t, nets, func(t *testing.T, r *rig) {
			test(t, r, func() (a, b *transport.Conn) {
				b, a = r.pair()
				return a, b
			})
		})
	})
}

// cut leaves the Conns without a link until mend.
func (r *rig) cut(conns ...*transport.Conn) {
	r.t.Helper()
	r.client.BlackHoleConnects()
	r.client.KillLinks()
	for _, c := range conns {
		eventually(r.t, "the link is down", func() bool { return !c.Stats().Connected })
	}
}

// silence makes the path swallow everything, with no sign of failure, until mend.
func (r *rig) silence() {
	r.client.BlackHoleConnects()
	r.client.BlackHoleLinks()
	r.server.BlackHoleLinks()
}

func (r *rig) mend() {
	r.client.Restore()
	r.server.Restore()
}

// breakLink breaks the link in the n-th of the four ways: by either Conn or either device.
func (r *rig) breakLink(n int, client, server *transport.Conn) {
	switch n % 4 {
	case 0:
		client.Reconnect()
	case 1:
		server.Reconnect()
	case 2:
		r.client.KillLinks()
	default:
		r.server.KillLinks()
	}
}

// keepBreaking breaks each new link after the pause, until stop.
func (r *rig) keepBreaking(pause time.Duration, client, server *transport.Conn) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for n, up := 0, false; ctx.Err() == nil; time.Sleep(pause) {
			if was := up; client.Stats().Connected && was {
				r.breakLink(n, client, server)
				n, up = n+1, false
			} else {
				up = client.Stats().Connected
			}
		}
	})
	stop = func() { cancel(); wg.Wait() }
	r.t.Cleanup(stop)
	return stop
}

// reconnect breaks the link and waits for the next.
func (r *rig) reconnect(n int, client, server *transport.Conn) {
	r.t.Helper()
	before := client.Stats().Reconnects
	r.breakLink(n, client, server)
	eventually(r.t, fmt.Sprint("reconnect ", before+1), func() bool {
		s := client.Stats()
		return s.Reconnects > before && s.Connected && server.Stats().Connected
	})
}
