package transport_test

import (
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestDeadServer(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.client.cfg.ResumeWindow = time.Hour
		client, server := r.pair()
		r.cut(client, server)
		require.NoError(t, r.ln.Close()) // with no link, it leaves what a death would
		r.mend()
		endsWith(t, client, transport.ErrConnLost)
		assert.ErrorContains(t, readError(client), "its process is gone")
	})
}

func TestAProxysRestartIsNoDeath(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	r.url = r.forward().url()
	client, server := r.pair()

	var refusing atomic.Bool
	refusing.Store(true)
	r.client.SetHook(func(c verbstest.Call) error {
		if c.Name == "Endpoint.Connect" && refusing.Load() {
			return syscall.ECONNREFUSED
		}
		return nil
	})
	client.Reconnect()
	// The back-off makes that many dials take longer than a direct path's grace.
	eventually(t, "it has been refused for long", func() bool { return client.Stats().DialAttempts > 11 })
	refusing.Store(false)
	works(t, client, server)
}

func TestResumeBehindABalancer(t *testing.T) {
	r := newRig(t, onTCP)
	var backends []func(net.Conn)
	var listeners []*transport.Listener
	for range 4 {
		listeners = append(listeners, r.listen())
		backends = append(backends, relay(r.ln.Addr(), faultless, nil))
	}
	var turn atomic.Int32
	r.url = servePlain(t, func(c net.Conn) { backends[int(turn.Inc()-1)%len(backends)](c) }).url()
	r.ln = listeners[0]
	client, server := r.pair()
	for n := range 4 {
		r.reconnect(n, client, server)
		works(t, client, server)
	}
	for _, other := range listeners[1:] {
		assert.Zero(t, other.Stats().Conns)
	}
}

// A bubble is a listener and its clients in virtual time.
type bubble struct {
	client, server *verbstest.Faults
	ln             *transport.Listener
	conns          []*transport.Conn
}

func newBubble(t *testing.T, conns int) *bubble {
	device := soft.NewMem(soft.Personality{})
	b := &bubble{client: verbstest.Inject(device), server: verbstest.Inject(device)}
	cfg := transport.Config{Provider: b.server, Polling: transport.PollEvents, ResumeWindow: time.Hour, BufferSize: 1 << 10}
	var err error
	b.ln, err = transport.Listen("mem://bubble", &cfg)
	require.NoError(t, err)
	cfg.Provider = b.client
	for range conns {
		c, err := transport.Dial(t.Context(), b.ln.URL(), &cfg)
		require.NoError(t, err)
		b.conns = append(b.conns, c)
	}
	t.Cleanup(func() {
		for _, c := range b.conns {
			c.Close()
		}
		b.ln.Close()
		time.Sleep(time.Minute)
	})
	return b
}

func (b *bubble) sum() (dials uint64, connected int) {
	for _, c := range b.conns {
		s := c.Stats()
		dials += s.DialAttempts
		if s.Connected {
			connected++
		}
	}
	return dials, connected
}

func TestConnsShareOneProberInAnOutage(t *testing.T) {
	const conns = 50
	for name, outage := range map[string]struct{ begin, end func(*bubble) }{
		"no device": {func(b *bubble) { b.client.RemoveDevice() }, func(b *bubble) { b.client.RestoreDevice() }},
		// This one is also longer than any grace, so it shows that a removed device does not refuse.
		"silence": {func(b *bubble) { b.server.RemoveDevice() }, func(b *bubble) { b.server.RestoreDevice() }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t, conns)
				outage.begin(b)
				time.Sleep(time.Minute)
				before, connected := b.sum()
				require.Zero(t, connected)
				time.Sleep(100 * time.Second)
				after, _ := b.sum()
				assert.InDelta(t, 150, after-before, 110, "about one dial a second, for all of them")

				require.NoError(t, b.conns[0].Abort()) // whoever leaves, the rest go on
				time.Sleep(time.Minute)
				outage.end(b)
				time.Sleep(2 * time.Second)
				_, connected = b.sum()
				assert.Equal(t, conns-1, connected)
			})
		})
	}
}

func TestADeathDuringAnOutageEndsEveryConn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBubble(t, 20)
		b.client.RemoveDevice()
		time.Sleep(time.Minute)
		require.NoError(t, b.ln.Close())
		b.client.RestoreDevice()
		began := time.Now()
		for _, c := range b.conns {
			require.ErrorIs(t, readError(c), transport.ErrConnLost)
		}
		assert.Less(t, time.Since(began), 1500*time.Millisecond, "the prober's pause, and one grace")
	})
}
