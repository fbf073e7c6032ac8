package transport_test

import (
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

func TestInvalidConfigNamesTheField(t *testing.T) {
	checkLeaks(t)
	for field, configs := range map[string][]transport.Config{
		"TOS":              {{TOS: -1}, {TOS: 256}},
		"AckTimeout":       {{AckTimeout: -1}, {AckTimeout: 14}, {AckTimeout: 2 * time.Hour}},
		"Retries":          {{Retries: -2}, {Retries: 8}},
		"RNRRetries":       {{RNRRetries: -2}, {RNRRetries: 8}},
		"SendDepth":        {{SendDepth: 3}, {SendDepth: 4097}},
		"RecvDepth":        {{RecvDepth: 3}, {RecvDepth: 4097}},
		"BufferSize":       {{BufferSize: 1023}, {BufferSize: 4<<20 + 1}},
		"Window":           {{Window: 4095}, {Window: 1<<30 + 1}},
		"MaxMessage":       {{MaxMessage: -1}, {MaxMessage: 1<<30 + 1}},
		"Polling":          {{Polling: 3}},
		"Sharing":          {{Sharing: 3}},
		"KeepAlive":        {{KeepAlive: 5}, {KeepAlive: 1<<63 - 1}},
		"PeerTimeout":      {{PeerTimeout: -1}, {KeepAlive: time.Second, PeerTimeout: time.Second}},
		"ResumeWindow":     {{ResumeWindow: -1}, {ResumeWindow: 30}},
		"HandshakeTimeout": {{HandshakeTimeout: -1}},
		"DrainTimeout":     {{DrainTimeout: -1}},
		"MaxConns":         {{MaxConns: -1}},
		"MaxHandshakes":    {{MaxHandshakes: -1}},
		"MaxAbsentBytes":   {{MaxAbsentBytes: -1}},
	} {
		for _, cfg := range configs {
			_, listenErr := transport.Listen("mem://invalid", &cfg)
			_, dialErr := transport.Dial(limited(t), "mem://invalid", &cfg)
			_, _, capacityErr := transport.Capacity(&cfg)
			for _, err := range []error{listenErr, dialErr, capacityErr} {
				assert.ErrorContains(t, err, "invalid Config."+field+" ")
			}
		}
	}
	_, err := transport.Listen("mem://invalid", &transport.Config{Provider: soft.TCP()})
	assert.ErrorContains(t, err, "invalid Config.Provider")
}

func TestConfigIsCheckedAgainstTheDevice(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side, func(t *testing.T) {
			r := newRig(t, memNetwork(soft.Personality{Name: "small", MaxQPWR: 32}))
			r.side(side).cfg.RecvDepth = 32
			r.listen()
			assert.Regexp(t, `Config.RecvDepth 32: device .* at most 31`, r.startDial().wait(t))
		})
	}
}

func TestPeersWithDifferentSettings(t *testing.T) {
	const forever = 1<<63 - 1
	settings := map[string]func(*transport.Config){
		"default": func(*transport.Config) {},
		"least": func(c *transport.Config) {
			c.SendDepth, c.RecvDepth, c.BufferSize, c.Window, c.MaxMessage = 4, 4, 1<<10, 4<<10, 1
			c.Polling, c.Retries = transport.PollEvents, 1
		},
		"odd": func(c *transport.Config) {
			c.SendDepth, c.RecvDepth, c.BufferSize, c.Window = 5, 7, 1025, 100_003
			c.TOS, c.AckTimeout, c.KeepAlive = 106, time.Second, time.Minute
		},
		"deep": func(c *transport.Config) {
			c.SendDepth, c.RecvDepth, c.BufferSize = 4096, sized(4096, 256), 1<<10
			c.PeerTimeout, c.ResumeWindow, c.HandshakeTimeout, c.DrainTimeout = forever, forever, forever, forever
		},
		"wide": func(c *transport.Config) { c.RecvDepth, c.BufferSize, c.MaxMessage = 4, sized(4<<20, 256<<10), 1<<30 },
	}
	for dialer, setDialer := range settings {
		for listener, setListener := range settings {
			if emulated && dialer != "least" && listener != "least" {
				continue
			}
			t.Run(dialer+" to "+listener, func(t *testing.T) {
				each(t, sized(bothPools(withDevice(onMem)), withDevice()), func(t *testing.T, r *rig) {
					setDialer(&r.client.cfg)
					setListener(&r.server.cfg)
					client, server := r.pair()
					data := noiseBytes(1, sized(200<<10, 20<<10))
					up, down := start(func() error { return writeError(client, data) }), start(func() error { return writeError(server, data) })
					expect(t, server, data[:100])
					client.Reconnect()
					expect(t, server, data[100:])
					expect(t, client, data)
					require.NoError(t, up.wait(t))
					require.NoError(t, down.wait(t))
				})
			})
		}
	}
}

func TestStats(t *testing.T) {
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.BufferSize, c.RecvDepth = 1<<10, 4 })
	client, server := r.pair()
	r.server.BlackHoleLinks()
	write(t, client, make([]byte, 10_000))
	require.NoError(t, server.SendMessage(limited(t), make([]byte, 30)))
	eventually(t, "the credits run out", func() bool { return client.Stats().CreditStalls > 0 })
	client.Reconnect()
	expect(t, server, make([]byte, 10_000))
	expectMessage(t, client, make([]byte, 30))

	// The old link's drain is counted, and a spare is freed, while the new link works.
	eventually(t, "the drain is counted", func() bool { return client.Stats().DrainTime > 0 })
	eventually(t, "the registered bytes are those of the devices", func() bool {
		return client.Stats().RegisteredBytes == r.client.audit.Stats().Open.Bytes+r.server.audit.Stats().Open.Bytes
	})
	c, s := client.Stats(), server.Stats()
	assert.NotEqual(t, c.ID, s.ID)
	assert.Equal(t, transport.Stats{
		Provider: "mem", Connected: true, BytesSent: 10_000, BytesReceived: 30, MessagesReceived: 1, Reconnects: 1, DialAttempts: 2,
		ID: c.ID, ReplayedBytes: c.ReplayedBytes, CreditStalls: c.CreditStalls, DrainTime: c.DrainTime, RegisteredBytes: c.RegisteredBytes,
	}, c)
	assert.GreaterOrEqual(t, s.ReplayedBytes, uint64(30))
	assert.Equal(t, 1, r.ln.Stats().Conns)

	require.NoError(t, server.Close())
	require.NoError(t, r.ln.Close())
	eventually(t, "the Conn has ended", func() bool { return r.ln.Stats().Conns == 0 && !client.Stats().Connected })
	total := r.ln.Stats().Total
	assert.Equal(t, []uint64{30, 10_000, 1, 1}, []uint64{total.BytesSent, total.BytesReceived, total.MessagesSent, total.Reconnects})
}

func TestOnChange(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		client, server := r.pair()
		r.reconnect(0, client, server)
		r.reconnect(1, client, server)
		require.NoError(t, client.Close())
		for h, c := range map[*host]*transport.Conn{r.client: client, r.server: server} {
			eventually(t, "the end is reported", func() bool { return len(h.seen(transport.Closed)) > 0 })
			var kinds []transport.ChangeKind
			for _, change := range h.seen() {
				kinds = append(kinds, change.Kind)
				assert.Equal(t, c.Stats().ID, change.ID)
				assert.Equal(t, r.device.Name(), change.Provider)
				assert.Equal(t, change.Kind == transport.LinkLost, change.Cause != nil)
				assert.NotNil(t, change.Local)
				assert.NotNil(t, change.Remote)
			}
			assert.Equal(t, []transport.ChangeKind{
				transport.Connected, transport.LinkLost, transport.Resumed, transport.LinkLost, transport.Resumed, transport.Closed,
			}, kinds)
		}
	})
}

func TestBlockedOnChangeHoldsUpNothing(t *testing.T) {
	r := newRig(t, onMem)
	release := make(chan struct{})
	defer close(release)
	r.configure(func(c *transport.Config) { c.OnChange = func(transport.Change) { <-release } })
	client, server := r.pair()
	r.reconnect(0, client, server)
	works(t, client, server)
	require.NoError(t, client.Close())
	expectEOF(t, server)
}

func TestLogger(t *testing.T) {
	var mu sync.Mutex
	var text strings.Builder
	logger := slog.New(slog.NewTextHandler(writerFunc(func(p []byte) (int, error) {
		mu.Lock()
		defer mu.Unlock()
		return text.Write(p)
	}), nil))
	r := newRig(t, dual)
	r.configure(func(c *transport.Config) { c.Logger, c.MaxConns = logger, 1 })
	client, server := r.pair()
	movesTo(t, "rdma", client, server)
	r.reconnect(0, client, server)
	r.refused("Config.MaxConns")
	r.server.RemoveDevice()
	for _, line := range []string{
		`level=WARN msg="xprt: link lost"`, `cause="the link was dropped on request"`, `level=INFO msg="xprt: resumed"`,
		`level=WARN msg="xprt: refused"`, `level=WARN msg="xprt: not listening"`, `level=INFO msg="xprt: moved"`, ` fallback=`,
	} {
		eventually(t, "the log has "+line, func() bool {
			mu.Lock()
			defer mu.Unlock()
			return strings.Contains(text.String(), line)
		})
	}
}

func TestBlockedLoggerHoldsUpNothing(t *testing.T) {
	r := newRig(t, onMem)
	release := make(chan struct{})
	defer close(release)
	logger := slog.New(slog.NewTextHandler(writerFunc(func(p []byte) (int, error) { <-release; return len(p), nil }), nil))
	r.configure(func(c *transport.Config) { c.Logger, c.MaxConns = logger, 1 })
	client, server := r.pair()
	r.refused("Config.MaxConns")
	r.refused("Config.MaxConns")
	r.reconnect(0, client, server)
	works(t, client, server)
	require.NoError(t, start(r.ln.Close).wait(t))
}
