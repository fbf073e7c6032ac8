package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

func TestIdleClientPinsLittleOnTheServer(t *testing.T) {
	const clients = 32 // the SRQ grows by whole lots for that many
	limitPinning(t, 1<<30)
	r := newRig(t, tcpWith(soft.Personality{Name: "pinned", Pinned: true, PinnedQueues: true}))
	r.listen(Config{})
	r.links.Provider = tcpDevice.make() // so the clients pin nothing
	connect := func(n int) {
		for range n {
			require.NoError(t, count(r.ctx(), r.dial(Config{}), 1, 0))
		}
	}
	connect(20) // the first have receives of their own
	before := mem.Process.Used()
	connect(clients)
	each := (mem.Process.Used() - before) / clients
	t.Logf("%d bytes for each client", each)
	require.Positive(t, each)
	require.LessOrEqual(t, each, int64(64<<10))
}

func TestSlowCallsHoldNoSharedReceives(t *testing.T) {
	r := newRig(t, srqDevice())
	r.links.KeepAlive, r.links.PeerTimeout = 20*time.Millisecond, waitLimit // for quick ticks
	g := r.gate(echo)
	r.listen(Config{Credits: 64})
	c := r.dial(Config{Credits: 64})
	var calls []<-chan error
	for range 63 {
		calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest}))
	}
	for range calls {
		await(t, g.entered)
	}
	l := rawconn.Of(r.server.snapshot()[0].assoc.conns.snapshot().members[0].Conn).Link()
	require.True(t, l.Shared())
	eventually(t, "what was borrowed is back", func() bool { return l.Receives() == l.InitialCredits() })
	require.NoError(t, count(r.ctx(), c, 1, largeSize))
	g.open()
	for _, done := range calls {
		require.NoError(t, await(t, done))
	}
	require.Zero(t, c.Stats().Reconnects)
}

func TestOtherClientsKeepReceivesOfTheirOwn(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.Sharing = transport.ShareAlways
	r.listen(Config{Credits: 24})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procEcho))
	h, _ := w.recv()
	require.EqualValues(t, 24, h.Credits)
	require.Zero(t, r.auditor.Stats().Made.SRQs)
	r.dial(Config{})
	require.Positive(t, r.auditor.Stats().Made.SRQs, "an xprt client does share")
}
