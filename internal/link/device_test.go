package link

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
)

// realFixture is a fixture on the RDMA device, in real time.
func realFixture(t *testing.T, cfg Config) *fixture {
	ip := os.Getenv("XPRT_TEST_RDMA")
	if ip == "" {
		t.Skip("needs an RDMA device: set XPRT_TEST_RDMA to its address, or use scripts/softroce")
	}
	return newFixture(t, ibv.Provider(), net.JoinHostPort(ip, "0"), cfg)
}

// states bring a new link to each state that a drain can start from.
var states = map[string]func(b *fixture) []*peer{
	"INIT": func(b *fixture) []*peer {
		p := b.dial()
		_ = p.connected(errTest)
		return []*peer{p}
	},
	"RTS": func(b *fixture) []*peer {
		near, far := b.connect()
		far.tell(near, "traffic")
		return []*peer{near, far}
	},
	"ERR": func(b *fixture) []*peer {
		near, far := b.connect()
		hold := b.park(near.call("QP.Close"))
		defer hold.release()
		require.NoError(b, near.qp.SetError())
		return []*peer{near, far}
	},
}

// drainFromEveryState runs rounds in which each link ends, and counts those where a QP was
// destroyed with work requests outstanding.
func drainFromEveryState(t *testing.T, makeFixture func(*testing.T, Config) *fixture, rounds int, check func(b *fixture, unclean int)) {
	for state, reach := range states {
		for name, sharing := range sharings {
			t.Run(state+"/"+name, func(t *testing.T) {
				b := makeFixture(t, testConfig(sharing))
				unclean := 0
				for range rounds {
					before := b.audit.Stats().Reclaimed
					for _, p := range reach(b) {
						_, err := p.finish()
						require.NoError(t, err)
					}
					if b.audit.Stats().Reclaimed > before {
						unclean++
					}
				}
				near, far := b.connect()
				for range 3 * depth {
					far.tell(near, "on recycled buffers")
				}
				check(b, unclean)
			})
		}
	}
}

func TestDrainFromEveryState(t *testing.T) {
	for _, p := range soft.Personalities() {
		check := func(b *fixture, unclean int) {
			if p.LatePosts != soft.LateRefused && p.LatePosts != soft.LateLost { // where an unsignalled tail has no sentinel behind it
				require.Zero(b, unclean)
			}
		}
		t.Run("mem/"+p.Name, func(t *testing.T) {
			drainFromEveryState(t, func(t *testing.T, cfg Config) *fixture { return newFixture(t, soft.NewMem(p), "bed", cfg) }, 2, check)
		})
		t.Run("tcp/"+p.Name, func(t *testing.T) {
			drainFromEveryState(t, func(t *testing.T, cfg Config) *fixture { return newFixture(t, soft.NewTCP(p), "127.0.0.1:0", cfg) }, 2, check)
		})
	}
	t.Run("rdma", func(t *testing.T) {
		const rounds = 20
		drainFromEveryState(t, realFixture, rounds, func(b *fixture, unclean int) {
			if b.peers[0].dom.Attr.NoLateFlush {
				return // it gets no sentinels; that every drain ended without an error is checked
			}
			// The kernel flushes in its own time, so a stalled machine can outlast the sentinels'
			// grace. A drain that is wrong for the device leaves them behind every time.
			b.Logf("%d of %d drains ended without their sentinels", unclean, rounds)
			require.Less(b, unclean, rounds/2)
		})
	})
}

// requireWholePool kills links on an SRQ in mid-message, and checks that every buffer then carries
// a message again. victim returns the listener's end of a link that it has cut.
func (b *fixture) requireWholePool(victim func() *peer) {
	const kills = 25
	near, far := b.connect()
	pool := near.poller.group.pool
	for range kills {
		p := victim()
		require.Same(b, pool, p.poller.group.pool)
		_, err := p.finish()
		require.NoError(b, err)
		require.Equal(b, []string{"hello"}, p.received())
		far.tell(near, "survivor")
	}
	require.NoError(b, pool.Recover())
	buffers, _, _ := pool.Counts()
	clear(near.filled)
	for range 2 * buffers {
		far.tell(near, "survivor")
	}
	require.Zero(b, buffers-len(near.filled), "the SRQ lost buffers")
	kept, flushed := int(b.audit.Stats().Recovered), b.valve.failedShared()
	b.Logf("in %d kills the device kept %d buffers and flushed %d", kills, kept, flushed)
	require.Positive(b, kept+flushed, "no link died in mid-message")
}

// outsider connects an unaudited link to a new link on the SRQ.
func (b *fixture) outsider(set *Resources, addr string) (outside, inside *peer) {
	outside = b.open(set, b.resolve(b.device, addr))
	return outside, b.accept(outside, b.near)
}

func (b *fixture) outsiders() *Resources {
	set := NewResources(testConfig(ShareNever))
	b.Cleanup(set.Release)
	return set
}

// sendLarge sends a message of several packets, of which only the first valid bytes are registered.
func (p *peer) sendLarge(valid int) {
	buf, err := mem.Map(sharedSize)
	require.NoError(p.b, err)
	p.dom.Hold()
	mr, err := p.dom.PD.Register(buf[:valid], 0)
	require.NoError(p.b, err)
	p.beginBatch().Add(verbs.SendWR{Buf: buf, LKey: mr.LKey()}, nil)
	p.postBatch()
	p.b.await(p.Done(), "the message to be cut")
	require.NoError(p.b, errors.Join(mr.Close(), mem.Unmap(buf)))
	p.dom.Release()
}

func TestSRQLosesNoBuffer(t *testing.T) {
	cfg := testConfig(ShareAlways)
	lossy := soft.Personality{LoseSRQRecv: true, NoLastWQE: true}
	t.Run("mem", func(t *testing.T) {
		bubble(t, lossy, cfg, func(b *fixture) {
			set := b.outsiders()
			b.requireWholePool(func() *peer {
				outside, inside := b.outsider(set, b.addr)
				b.before(anyCall("Endpoint.Disconnect"), func() { outside.send("cut") })
				return inside
			})
			require.Positive(b, b.audit.Stats().Recovered)
		})
	})
	for name, p := range map[string]soft.Personality{"tcp/lost": lossy, "tcp/flushed": {}} {
		t.Run(name, func(t *testing.T) {
			b := newFixture(t, soft.NewTCP(p), "127.0.0.1:0", cfg)
			set := b.outsiders()
			b.requireWholePool(func() *peer { return b.cutOnTCP(set) })
			require.Equal(t, p.LoseSRQRecv, b.audit.Stats().Recovered > 0)
		})
	}
	t.Run("rdma", func(t *testing.T) {
		b := realFixture(t, cfg)
		set := b.outsiders()
		b.requireWholePool(func() *peer {
			if os.Getenv("XPRT_TEST_DRIVER") == "siw" { // it runs on TCP
				return b.cutOnTCP(set)
			}
			// Soft-RoCE checks the sender's key packet by packet, so the first packets leave.
			outside, inside := b.outsider(set, b.ln.Addr().String())
			outside.sendLarge(sharedSize / 2)
			return inside
		})
	})
}

// cutOnTCP returns the listener's end of a link whose TCP connection has ended in mid-message.
func (b *fixture) cutOnTCP(set *Resources) *peer {
	outside, inside := b.outsider(set, b.cutter(sharedSize/2))
	outside.sendLarge(sharedSize)
	b.await(inside.Done(), "the cut to be noticed")
	return inside
}

// cutter forwards one connection to the fixture's listener, and ends it after limit bytes that way.
func (b *fixture) cutter(limit int64) (addr string) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: b.ln.Addr().(*net.TCPAddr).IP})
	require.NoError(b, err)
	var running sync.WaitGroup
	var closing atomic.Bool
	running.Go(func() {
		from, err := ln.Accept()
		if closing.Load() || !assert.NoError(b, err) {
			return
		}
		defer from.Close()
		to, err := net.Dial("tcp", b.ln.Addr().String())
		if !assert.NoError(b, err) {
			return
		}
		defer to.Close()
		running.Go(func() { _, _ = io.Copy(from, to) })
		_, _ = io.CopyN(to, from, limit)
	})
	b.Cleanup(func() {
		closing.Store(true)
		assert.NoError(b, ln.Close())
		running.Wait()
	})
	return ln.Addr().String()
}
