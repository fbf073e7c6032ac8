package rpc

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/cable"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func softwareOnly(t testing.TB) {
	if onRDMA() {
		t.Skip("it does not use the device")
	}
}

// A cabled is a client with two paths, which serves callbacks.
type cabled struct {
	*Client
	peer   *Peer
	cables [2]*cable.Cable
}

// startCabled turns keepalives off, so that only the watch for silence can end a stall.
func (r *rig) startCabled(cfg Config) cabled {
	softwareOnly(r.t)
	r.links.KeepAlive = -1
	peers := r.notePeers()
	r.listen(cfg)
	cables := [2]*cable.Cable{cable.New(r.t, r.server.Addr().String()), cable.New(r.t, r.server.Addr().String())}
	// Close may return before its Conns have ended. Cut off then, they would wait out their resume window.
	r.t.Cleanup(func() {
		cables[0].Mend()
		cables[1].Mend()
		eventually(r.t, "the links have ended", func() bool { return r.auditor.Stats().Open.QPs == 0 })
	})
	r.addr, r.links.Alternates, cfg.Callbacks = cables[0].URL, []string{cables[1].URL}, &r.mux
	c := r.dial(cfg)
	return cabled{Client: c, peer: await(r.t, peers), cables: cables}
}

func (c cabled) path(i int) (stats transport.PathStats) {
	paths := c.Paths()
	if i := slices.IndexFunc(paths, func(p transport.PathStats) bool { return p.Path == c.cables[i].URL }); i >= 0 {
		stats = paths[i]
	}
	return stats
}

func cableDevices() []device { return []device{tcpDevice, {overSRQ, tcpDevice.make, tcpDevice.addr}} }

func awaitStandby(t *testing.T, c *Client) {
	t.Helper()
	eventually(t, "there is a standby", func() bool {
		return slices.ContainsFunc(c.Paths(), func(p transport.PathStats) bool { return p.Standby })
	})
}

func TestASilentPathIsLeft(t *testing.T) {
	for _, standby := range []bool{false, true} {
		each(t, cableDevices(), func(t *testing.T, r *rig) {
			r.links.Standby = standby
			c := r.startCabled(Config{})
			c.cables[0].Silence()
			require.NoError(t, count(r.ctx(), c, 2, 20000))
			c.cables[0].Mend() // what arrives late changes nothing
			require.NoError(t, count(r.ctx(), c, 3, 0))
			require.NoError(t, c.Close())
			require.EqualValues(t, 2, r.total.Load())
			require.Greater(t, c.path(1).BytesReceived, uint64(20000))
		})
	}
}

func TestACallbackRaisesTheAlarm(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.links.Standby = true
	c := r.startCabled(Config{})
	eventually(t, "each cable has its link", func() bool { return c.path(0).Active == 1 && c.path(1).Standby })
	c.cables[0].Silence()
	require.NoError(t, count(r.ctx(), c.peer, 1, 100))
	require.Equal(t, 1, r.ran(1))
}

// Without RNR retries, a message that finds no receive fails its link.
func TestTheStandbyTakesOverWithinItsReceives(t *testing.T) {
	each(t, []device{devices()[0], srqDevice()}, func(t *testing.T, r *rig) {
		r.links.Standby, r.links.RNRRetries = true, scaled(-1, 0)
		c, peer := r.startWithCallbacks(Config{Credits: 4})
		for round := range uint32(scaled(20, 2)) {
			awaitStandby(t, c)
			c.Reconnect()
			var calls []<-chan error
			for i, to := range []doer{c, c, c, c, peer, peer} {
				calls = append(calls, async(func() error { return count(r.ctx(), to, 6*round+uint32(i), 100) }))
			}
			for _, done := range calls {
				require.NoError(t, await(t, done))
			}
			require.Equal(t, 6*(round+1), r.total.Load())
		}
		for _, p := range c.Paths() {
			require.NotContains(t, p.LastError, verbs.StatusRNRExceeded.String())
		}
	})
}

// A Conn puts the old link's drain off. Here that is what takes back the memory that was open on the link.
func TestATakeoverDoesNotHoldUpTheDrain(t *testing.T) {
	softwareOnly(t)
	synctest.Test(t, func(t *testing.T) {
		device := verbstest.Inject(memDevice.make())
		cfg := &Config{Transport: &transport.Config{Provider: device, Standby: true, Polling: transport.PollEvents}}
		server, err := Listen(memDevice.addr, new(Mux), cfg)
		require.NoError(t, err)
		c, err := Dial(t.Context(), server.URL(), cfg)
		require.NoError(t, err)
		time.Sleep(time.Second)
		awaitStandby(t, c)

		var stopped atomic.Int32
		device.SetHook(func(call verbstest.Call) error {
			if call.Name == "QP.SetError" {
				stopped.Inc()
			}
			return nil
		})
		c.Reconnect()
		synctest.Wait()
		assert.EqualValues(t, 2, stopped.Load(), "an end of the old link still works")
		require.NoError(t, errors.Join(c.Close(), server.Close()))
		time.Sleep(time.Second) // for the monitor's last check
	})
}

// The answer to the commit is held back until the call has left.
func TestACallRidesBehindAResume(t *testing.T) {
	softwareOnly(t)
	// After a refusal the call is safe to make in the next session.
	for name, window := range map[string]time.Duration{"accepted": waitLimit, "refused": time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, memDevice)
			peers := r.notePeers()
			r.links.ResumeWindow = window
			r.listen(Config{})
			r.links.ResumeWindow = waitLimit
			c, peer := r.dial(Config{}), await(t, peers)
			committed, called := make(chan struct{}), make(chan struct{})
			noteCommit, noteCall := sync.OnceFunc(func() { close(committed) }), sync.OnceFunc(func() { close(called) })
			defer noteCall()
			r.faults.SetHook(func(call verbstest.Call) error {
				if call.Name == "Provider.Resolve" && name == "refused" {
					<-peer.Context().Done()
				}
				for _, wr := range call.Sends {
					switch {
					case bytes.HasPrefix(wr.Buf, []byte("xprtA")):
						noteCommit()
						<-called
					case bytes.Contains(wr.Buf, seeded(1, 16)):
						noteCall()
					}
				}
				return nil
			})
			r.server.Reconnect()
			await(t, committed)
			require.NoError(t, count(r.ctx(), c, 1, 16))
			require.Equal(t, 1, r.ran(1))
		})
	}
}

func TestACallThatWasAcknowledgedWatchesItsPath(t *testing.T) {
	r := newRig(t, tcpDevice)
	g := r.gate(echo)
	c := r.startCabled(Config{})
	done := start(r.ctx(), c.Client, &Call{Proc: procTest})
	await(t, g.entered)
	require.NoError(t, count(r.ctx(), c, 1, 0)) // its reply acknowledges both
	c.cables[0].Silence()
	g.open()
	require.NoError(t, await(t, done))
}

// onShapedPaths runs test in virtual time, with a client that echoes on two paths of which shape has set the speeds.
func onShapedPaths(t *testing.T, cfg Config, shape func(first, second *verbstest.Path), test func(*testing.T, *Client, *verbstest.Path)) {
	softwareOnly(t)
	emptyPools()
	defer emptyPools()
	synctest.Test(t, func(t *testing.T) {
		device := verbstest.Inject(memDevice.make())
		first, second := device.Path("first", "server"), device.Path("second", "server")
		shape(first, second)
		links := transport.Config{Provider: device, Polling: transport.PollEvents, Standby: cfg.Links == 0}
		var mux Mux
		mux.Handle(procEcho, echo)
		server, err := Listen("mem://server", &mux, &Config{Transport: new(links)})
		require.NoError(t, err)
		links.Alternates, cfg.Transport = []string{"mem://second"}, &links
		c, err := Dial(t.Context(), "mem://first", &cfg)
		require.NoError(t, err)
		defer func() {
			first.Restore()
			assert.NoError(t, errors.Join(c.Close(), server.Close()))
			time.Sleep(time.Minute)
		}()
		time.Sleep(5 * time.Second)
		test(t, c, first)
	})
}

func TestHealthyPathsKeepTheirLinks(t *testing.T) {
	for name, c := range map[string]struct {
		shape       func(first, second *verbstest.Path)
		calls, size int
	}{
		"slow":         {func(a, b *verbstest.Path) { a.Shape(1e6, time.Millisecond); b.Shape(1e9, 0) }, 1, 2 << 20},
		"near and far": {func(a, b *verbstest.Path) { a.Shape(1e9, 0); b.Shape(1e9, 40*time.Millisecond) }, 30, 64},
	} {
		for _, links := range []int{0, 2} {
			onShapedPaths(t, Config{Links: links}, c.shape, func(t *testing.T, client *Client, _ *verbstest.Path) {
				var callers sync.WaitGroup
				for range 3 {
					callers.Go(func() {
						for range c.calls {
							assert.NoError(t, client.Do(t.Context(), &Call{Proc: procEcho, Args: pattern(c.size)}))
							time.Sleep(10 * time.Millisecond)
						}
					})
				}
				callers.Wait()
				assert.Zero(t, client.Stats().Reconnects, "%s, with %d links", name, links)
			})
		}
	}
}

func TestASilentPathIsLeftIn25Milliseconds(t *testing.T) {
	fast := func(a, b *verbstest.Path) { a.Shape(1e9, 10*time.Microsecond); b.Shape(1e9, 20*time.Microsecond) }
	for _, links := range []int{0, 2} {
		for _, size := range []int{64, 512 << 10} {
			onShapedPaths(t, Config{Links: links}, fast, func(t *testing.T, c *Client, first *verbstest.Path) {
				first.BlackHole()
				began := time.Now()
				var callers sync.WaitGroup
				for range 2 {
					callers.Go(func() { assert.NoError(t, c.Do(t.Context(), &Call{Proc: procEcho, Args: pattern(size)})) })
				}
				callers.Wait()
				assert.LessOrEqual(t, time.Since(began), 25*time.Millisecond, "%d bytes, with %d links", size, links)
				assert.EqualValues(t, 1, c.Stats().Reconnects)
			})
		}
	}
}
