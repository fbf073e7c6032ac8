package transport_test

import (
	"bytes"
	"errors"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/cable"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// twoCables gives the rig's dialer two paths.
func (r *rig) twoCables() (first, second *cable.Cable) {
	r.listen()
	first, second = cable.New(r.t, r.ln.Addr().String()), cable.New(r.t, r.ln.Addr().String())
	r.url, r.client.cfg.Alternates = first.URL, []string{second.URL}
	return first, second
}

func pathOf(c *transport.Conn, url string) (stats transport.PathStats) {
	paths := c.Paths()
	if i := slices.IndexFunc(paths, func(p transport.PathStats) bool { return p.Path == url }); i >= 0 {
		stats = paths[i]
	}
	return stats
}

func awaitStandby(t *testing.T, conns ...*transport.Conn) {
	t.Helper()
	for _, c := range conns {
		eventually(t, "there is a standby", func() bool {
			return slices.ContainsFunc(c.Paths(), func(p transport.PathStats) bool { return p.Standby })
		})
	}
}

// Keepalives are off in a rig, so nothing else could end these stalls.
func TestASilentPathIsLeft(t *testing.T) {
	for _, standby := range []bool{false, true} {
		each(t, bothPools([]network{onTCP}), func(t *testing.T, r *rig) {
			first, second := r.twoCables()
			r.client.cfg.Standby = standby
			client, server := r.pair()
			tr := startTraffic(t, client, server)
			for _, cables := range [][2]*cable.Cable{{first, second}, {second, first}} {
				tr.flows(t)
				cables[0].Silence()
				eventually(t, "the other path is in use", func() bool { return pathOf(client, cables[1].URL).Active == 1 })
				tr.flows(t)
				cables[0].Mend() // what arrives late changes nothing
			}
			tr.finish(t)
			assert.NotEmpty(t, r.client.seen(transport.Switched))
		})
	}
}

// The link on which a dialer asks is proven by a probe, and here only one probe gets through.
func TestACrowdLeavesOnOneVerdict(t *testing.T) {
	r := newRig(t, onTCP)
	first, second := r.twoCables()
	var clients, servers []*transport.Conn
	second.Silence() // or it would win a dial that is slow on the first
	for range 8 {
		client, server := r.pair()
		clients, servers = append(clients, client), append(servers, server)
	}
	second.Mend()
	var mayProbe atomic.Bool
	r.client.SetHook(func(c verbstest.Call) error {
		if len(c.Sends) > 0 && codec.IsProbe(c.Sends[0].Buf) && !mayProbe.Swap(false) {
			return verbstest.ErrInjected
		}
		return nil
	})
	first.Silence()
	for _, client := range clients {
		write(t, client, []byte("once"))
	}
	for _, client := range clients {
		eventually(t, "the silence is noticed", func() bool { return pathOf(client, first.URL).Silent })
	}
	mayProbe.Store(true)
	for i, client := range clients {
		expect(t, servers[i], []byte("once"))
		assert.EqualValues(t, len("once"), pathOf(client, second.URL).BytesSent)
	}
}

func TestTheListenerRaisesTheAlarm(t *testing.T) {
	r := newRig(t, onTCP)
	first, second := r.twoCables()
	r.client.cfg.Standby = true
	client, server := r.pair()
	eventually(t, "each cable has its link", func() bool {
		return pathOf(client, first.URL).Active == 1 && pathOf(client, second.URL).Standby
	})
	first.Silence()
	write(t, server, []byte("news"))
	expect(t, client, []byte("news"))
	eventually(t, "the cause is reported", func() bool {
		return slices.ContainsFunc(r.client.seen(transport.LinkLost), func(c transport.Change) bool {
			return strings.Contains(c.Cause.Error(), "went silent")
		})
	})
	assert.EqualValues(t, len("news"), pathOf(client, second.URL).BytesReceived)
}

func TestTrafficReturnsToThePreferredPath(t *testing.T) {
	r := newRig(t, dual)
	r.client.cfg.Standby = true
	client, server := r.pair()
	movesTo(t, "rdma", client, server)
	eventually(t, "TCP stands behind RDMA", func() bool { return pathOf(client, "tcp://"+r.url).Standby })
	r.client.RemoveDevice()
	works(t, client, server)
	movesTo(t, "tcp", client, server)
	r.client.RestoreDevice()
	movesTo(t, "rdma", client, server)
	works(t, client, server)
	eventually(t, "TCP stands behind it again", func() bool { return pathOf(client, "tcp://"+r.url).Standby })
}

func TestTheStandbyTakesOverAndIsReplaced(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.client.cfg.Standby = true
		client, server := r.pair()
		tr := startTraffic(t, client, server)
		for n := range sized(12, 6) {
			awaitStandby(t, client, server)
			r.reconnect(n, client, server) // half of these take the standby down too
			tr.flows(t)
		}
		tr.finish(t)
	})
}

func TestAStandbyNeedsNoDial(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.client.cfg.Standby = true
		r.client.cfg.KeepAlive, r.client.cfg.PeerTimeout = time.Millisecond, time.Hour // many beats cross it first
		client, server := r.pair()
		awaitStandby(t, client, server)
		time.Sleep(5 * moment)
		r.client.BlackHoleConnects()
		defer r.mend()
		client.Reconnect()
		tr := startTraffic(t, client, server)
		tr.flows(t)
		tr.finish(t)
		assert.NotZero(t, client.Stats().Reconnects)
	})
}

// The clock is virtual, so no timer can be what ends the takeover.
func TestATakeoverWaitsForNothing(t *testing.T) {
	for _, n := range bothPools([]network{onMem}) {
		synctest.Test(t, func(t *testing.T) {
			device := verbstest.Inject(n.provider())
			cfg := &transport.Config{Provider: device, Standby: true, Sharing: n.sharing, Polling: transport.PollEvents}
			ln, err := transport.Listen(n.addr, cfg)
			require.NoError(t, err)
			defer ln.Close()
			client, err := transport.Dial(t.Context(), n.addr, cfg)
			require.NoError(t, err)
			server, err := ln.Accept()
			require.NoError(t, err)
			time.Sleep(time.Second)

			var stopped, sent atomic.Bool
			device.SetHook(func(c verbstest.Call) error {
				if c.Name == "QP.SetError" {
					stopped.Store(true)
				} else if len(c.Sends) > 0 && bytes.HasSuffix(c.Sends[0].Buf, []byte("at once")) {
					sent.Store(true)
				}
				return nil
			})
			takeOver := func() {
				client.Reconnect()
				synctest.Wait()
				write(t, client, []byte("at once"))
			}
			device.BlackHoleLinks()
			takeOver()
			assert.True(t, sent.Load(), "%s: the data waited for the answer to the commit", n.name)
			device.Restore()
			expect(t, server.(*transport.Conn), []byte("at once"))
			time.Sleep(time.Minute) // for a new standby

			stopped.Store(false)
			takeOver()
			expect(t, server.(*transport.Conn), []byte("at once"))
			assert.False(t, stopped.Load(), "%s: the old link's drain went first", n.name)
			began := time.Now()
			require.NoError(t, errors.Join(client.Close(), server.Close()))
			assert.Less(t, time.Since(began), 10*time.Millisecond, "%s: Close sat out the takeover", n.name)
			time.Sleep(time.Second) // for the monitor's last check
		})
	}
}

func TestAPausedPeerMovesNothing(t *testing.T) {
	for _, standby := range []bool{false, true} {
		r := newRig(t, onMem)
		r.listen()
		r.client.cfg.Standby, r.client.cfg.Alternates = standby, []string{r.url}
		r.server.cfg.Polling = transport.PollEvents
		client, server := r.pair()
		if standby {
			awaitStandby(t, client, server)
		}
		var paused sync.RWMutex
		paused.Lock()
		r.server.SetHook(func(verbstest.Call) error {
			paused.RLock()
			defer paused.RUnlock()
			return nil
		})
		write(t, client, []byte("anyone?"))
		eventually(t, "the silence is noticed", func() bool {
			return slices.ContainsFunc(client.Paths(), func(p transport.PathStats) bool { return p.Silent })
		})
		time.Sleep(5 * moment)
		paused.Unlock()
		expect(t, server, []byte("anyone?"))
		require.NoError(t, client.Flush(limited(t)))
		assert.Zero(t, client.Stats().Reconnects)
	}
}

func TestASlowPostIsNoSilence(t *testing.T) {
	bothWays(t, []network{onMem}, func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		r.client.cfg.Standby = true
		a, b := pair()
		awaitStandby(t, a, b)
		for _, h := range []*host{r.client, r.server} {
			h.SetHook(func(c verbstest.Call) error {
				if len(c.Sends) > 0 && bytes.HasSuffix(c.Sends[0].Buf, []byte("slow")) {
					time.Sleep(3 * moment)
				}
				return nil
			})
		}
		writing := start(func() error { return writeError(a, []byte("slow")) })
		write(t, b, []byte("x"))
		expect(t, b, []byte("slow"))
		require.NoError(t, writing.wait(t))
		assert.Zero(t, a.Stats().Reconnects)
	})
}

func TestAStaleCommitEndsAStandby(t *testing.T) {
	r := newRig(t, onMem)
	r.listen()
	active, _ := r.dialingPeer(1)
	standby := r.connected()
	commit := codec.Commit{ID: [16]byte{1}, Generation: 2, Resume: true, Standby: true}
	require.Equal(t, codec.Accepted, standby.commit(commit).Verdict)

	late := r.connected()
	assert.Equal(t, codec.Stale, late.commit(commit).Verdict, "a join that comes late displaces nothing")

	commit.Standby = false
	standby.send(commit.Append(nil))
	standby.awaitHangUp()
	assert.False(t, active.poll())
	active.send(frame(codec.Frame{Flags: codec.FrameReset}, nil))
}

func TestDataRidesBehindAResume(t *testing.T) {
	hello := goodHello.Append(nil)
	r := newRig(t, onMem)
	ln := r.listenByHand()
	var c *transport.Conn
	dialing := start(func() (err error) { c, err = r.tryDial(); return err })
	p := r.answer(ln, hello)
	assert.False(t, p.confirm(codec.Accepted, goodState.Append(nil)).Early, "a first commit may be tried on several servers")
	require.NoError(t, dialing.wait(t))
	write(t, c, []byte("again"))
	p.receive()
	p.close()

	p = r.answer(ln, hello)
	commit, err := codec.ParseCommit(p.receive())
	require.NoError(t, err)
	assert.True(t, commit.Early)
	assert.True(t, strings.HasSuffix(string(p.receive()), "again"), "it did not wait for the answer")
	p.send(codec.Confirm{Verdict: codec.Expired}.Append(nil))
	endsWith(t, c, transport.ErrResumeExpired)
}

func TestTheListenerDropsWhatItHas(t *testing.T) {
	r := newRig(t, onMem)
	r.listen()
	resume := func(generation uint64) []byte {
		commit := firstCommit(1)
		commit.Generation, commit.Resume, commit.Early = generation, true, true
		return commit.Append(nil)
	}
	p := r.connected()
	p.commit(firstCommit(1))
	c := r.accept()
	p.send(frame(codec.Frame{}, []byte("one ")))
	expect(t, c, []byte("one "))

	stale := r.connected()
	stale.send(resume(1))
	stale.send(frame(codec.Frame{Seq: 4}, []byte("never")))
	confirm, err := codec.ParseConfirm(stale.receive())
	require.NoError(t, err)
	assert.Equal(t, codec.Stale, confirm.Verdict)
	assert.False(t, stale.poll(), "the link stays up, for the dialer to read that")

	for generation := range uint64(2) {
		p = r.connected()
		p.send(resume(2 + generation))
		p.send(frame(codec.Frame{}, []byte("on")))
		p.send(frame(codec.Frame{Seq: 2, Flags: codec.FrameFIN}, []byte("e two")))
		p.receive()
		if generation == 0 {
			expect(t, c, []byte("two"))
		}
		expectEOF(t, c)
	}
	p.send(frame(codec.Frame{Flags: codec.FrameReset}, nil))
}

func TestEachPathHasItsOwnSource(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	r.client.cfg.Standby, r.client.cfg.Alternates = true, []string{r.url + "?source=127.0.0.3"}
	r.url += "?source=127.0.0.2"
	client, server := r.pair()
	for n, source := range []string{"127.0.0.2", "127.0.0.3"} {
		eventually(t, "the link is from "+source, func() bool { return server.RemoteAddr().(*net.TCPAddr).IP.String() == source })
		if n == 0 {
			eventually(t, "the standby is on the other", func() bool { return pathOf(client, r.client.cfg.Alternates[0]).Standby })
			client.Reconnect()
		}
	}

	for bad, fix := range map[string]string{"?source=here": "not an IP address", "?sauce=1": `"?source=IP"`, "?source=::1": "family"} {
		_, err := transport.Dial(limited(t), r.ln.URL()+bad, nil)
		assert.ErrorContains(t, err, fix)
	}
	_, err := transport.Listen("tcp://127.0.0.1:0?device=x", nil)
	assert.ErrorContains(t, err, "options are for dialing")
}
