package transport_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func onSRQ(nets []network) (shared []network) {
	for _, n := range nets {
		shared = append(shared, n.shared())
	}
	return shared
}

func TestFloodersAndSleepersStarveNobody(t *testing.T) {
	each(t, onSRQ(providers()), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Window = 256 << 10 })
		var floods []*traffic
		for range sized(8, 2) {
			client, _ := r.pair() // never read
			write(t, client, make([]byte, 256<<10))
		}
		for range sized(4, 1) {
			client, server := r.pair()
			floods = append(floods, startTraffic(t, client, server))
		}
		client, server := r.pair()
		for range sized(20, 3) {
			works(t, client, server)
		}
		for _, tr := range floods {
			tr.flows(t)
		}
		for _, tr := range floods {
			tr.finish(t)
		}
		assert.Zero(t, r.ln.Stats().Total.Reconnects)
		assert.EqualValues(t, 1, r.server.audit.Stats().Made.SRQs)
	})
}

func TestAPeerThatIgnoresCreditsIsCutOff(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		defer withBystander(t, r)()
		p, err := r.connect(changedHello(func(h *codec.Hello) { h.Credits = 3 }))
		require.NoError(t, err)
		p.commit(firstCommit(1))
		c := r.accept()
		// It grants nothing, so that it is soon granted nothing either.
		eventually(t, "the flood ends", func() bool {
			for range 16 {
				p.send(frame(codec.Frame{}, nil))
			}
			return p.poll()
		})
		p.close() // if the peer's own send failed first, only this tells the other side
		failsWith(t, readError(c), transport.ErrResumeExpired)
	})
}

func TestOneLinksDrainPausesNoOther(t *testing.T) {
	each(t, onSRQ(providers()), func(t *testing.T, r *rig) {
		var ends [][2]*transport.Conn
		for range 6 { // more than there are completion queues
			client, server := r.pair()
			ends = append(ends, [2]*transport.Conn{client, server})
		}
		var stuck atomic.Bool
		release := make(chan struct{})
		finish := sync.OnceFunc(func() { close(release) })
		defer finish()
		r.server.SetHook(func(c verbstest.Call) error {
			if c.Name == "QP.Close" && !stuck.Swap(true) {
				<-release
			}
			return nil
		})
		ends[0][1].Reconnect()
		eventually(t, "the drain is stuck", stuck.Load)
		for _, e := range ends[1:] {
			works(t, e[0], e[1])
		}
		finish()
		works(t, ends[0][0], ends[0][1])
	})
}

func TestRecallIsAnswered(t *testing.T) {
	r := newRig(t, onMem)
	p, c := r.listeningPeer(r.listenByHand())
	p.send(frame(codec.Frame{Flags: codec.FrameRecall}, nil))
	assert.Equal(t, codec.FrameYield, p.frame().Flags)
	// The commit and that frame took one credit each, and the Conn keeps two.
	for range peerDepth - 4 {
		require.Empty(t, p.receive())
	}
	p.send(frame(codec.Frame{Flags: codec.FramePing}, nil))
	assert.Zero(t, p.frame().Flags)
	p.sayBye(c)
}

func TestShareAutoSharesOnceBusy(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.Sharing = transport.ShareAuto
	for n := 1; n <= 20; n++ {
		client, server := r.pair()
		works(t, client, server)
		assert.Equal(t, n > 16, server.Stats().Shared, "Conn %d", n)
		assert.False(t, client.Stats().Shared)
	}
}

func TestAllLinksFailAtOnce(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Window = 32 << 10 })
		var all []struct{ a, b *transport.Conn }
		for range sized(24, 4) {
			client, server := r.pair()
			write(t, client, noiseBytes(9, 32<<10))
			write(t, server, noiseBytes(8, 32<<10))
			all = append(all, struct{ a, b *transport.Conn }{client, server})
		}
		r.server.KillLinks()
		for _, ends := range all {
			eventually(t, "the Conn is back", func() bool { return ends.a.Stats().Reconnects > 0 })
			expect(t, ends.b, noiseBytes(9, 32<<10))
			expect(t, ends.a, noiseBytes(8, 32<<10))
			works(t, ends.a, ends.b)
		}
		assert.EqualValues(t, 1, r.server.audit.Stats().Made.PDs, "an overrun would have cost the domain")
	})
}
