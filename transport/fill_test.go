package transport_test

import (
	"io"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A shapedPath is a listener behind an audited path with a rate and a delay, in virtual time.
type shapedPath struct {
	*verbstest.Faults
	t   *testing.T
	cfg transport.Config // of both sides
	ln  *transport.Listener
}

func onShapedPath(t *testing.T, p soft.Personality, cfg transport.Config, test func(*testing.T, *shapedPath)) {
	if emulated {
		t.Skip("it does not use the device")
	}
	synctest.Test(t, func(t *testing.T) {
		s := &shapedPath{Faults: verbstest.Inject(soft.NewMem(p)), t: t, cfg: cfg}
		s.cfg.Provider, s.cfg.Polling, s.cfg.RNRRetries = verbstest.Audited(t, s.Faults), transport.PollEvents, -1
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for the last timers
		var err error
		s.ln, err = transport.Listen("mem://shaped", &s.cfg)
		require.NoError(t, err)
		t.Cleanup(func() { s.ln.Close() })
		test(t, s)
		assert.Zero(t, s.ln.Stats().Total.Reconnects)
	})
}

func (s *shapedPath) pair() (client, server *transport.Conn) {
	client, err := transport.Dial(s.t.Context(), s.ln.URL(), &s.cfg)
	require.NoError(s.t, err)
	accepted, err := s.ln.Accept()
	require.NoError(s.t, err)
	server = accepted.(*transport.Conn)
	s.t.Cleanup(func() { _, _ = client.Abort(), server.Abort() })
	return client, server
}

// flood writes pieces of a size until stop.
func flood(t *testing.T, c *transport.Conn, size int) (stop func()) {
	writing := start(func() (err error) {
		for p := make([]byte, size); err == nil; {
			_, err = c.Write(p)
		}
		return err
	})
	return func() {
		_ = c.SetWriteDeadline(time.Now())
		_ = writing.wait(t) // the deadline
		_ = c.SetWriteDeadline(time.Time{})
	}
}

func discardAll(c *transport.Conn) {
	go func() {
		_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{c}, make([]byte, 256<<10))
	}()
}

// readRates returns the bytes that each Conn's user reads in a second, measured over span.
func readRates(span time.Duration, conns ...*transport.Conn) []float64 {
	rates := make([]float64, len(conns))
	for i, c := range conns {
		rates[i] = -float64(c.Stats().BytesReceived)
	}
	time.Sleep(span)
	for i, c := range conns {
		rates[i] = (rates[i] + float64(c.Stats().BytesReceived)) / span.Seconds()
	}
	return rates
}

func TestAConnFillsItsPath(t *testing.T) {
	for _, c := range []struct {
		name      string
		rate      int64
		roundTrip time.Duration
		write     int
		cfg       transport.Config
		download  bool
		late      bool // the path is shaped after the handshake
	}{
		{name: "slow and short", rate: 1e6, roundTrip: time.Millisecond, write: 1 << 20},
		{name: "slow and long", rate: 1e6, roundTrip: 40 * time.Millisecond, write: 1 << 20},
		{name: "fast and short", rate: 1e9, roundTrip: time.Millisecond, write: 1 << 20},
		{name: "fast and long", rate: 1e9, roundTrip: 40 * time.Millisecond, write: 1 << 20},
		{name: "short frames", rate: 1e7, roundTrip: 40 * time.Millisecond, write: 40_000},
		{name: "small writes", rate: 1e8, roundTrip: 10 * time.Millisecond, write: 1000},
		{name: "download", rate: 1e8, roundTrip: 40 * time.Millisecond, write: 64 << 10, download: true},
		{name: "the path gets longer", rate: 1e8, roundTrip: 40 * time.Millisecond, write: 1 << 20, late: true},
		{name: "shared", rate: 1e8, roundTrip: 40 * time.Millisecond, write: 1 << 20, cfg: transport.Config{Sharing: transport.ShareAlways}},
		{name: "ticks within a round trip", rate: 5e7, roundTrip: 40 * time.Millisecond, write: 1 << 20,
			cfg: transport.Config{KeepAlive: 10 * time.Millisecond, PeerTimeout: time.Minute}},
	} {
		t.Run(c.name, func(t *testing.T) {
			onShapedPath(t, soft.Personality{}, c.cfg, func(t *testing.T, s *shapedPath) {
				if !c.late {
					s.Shape(c.rate, c.roundTrip/2)
				}
				from, to := s.pair()
				s.Shape(c.rate, c.roundTrip/2)
				if c.download {
					from, to = to, from
				}
				discardAll(to)
				defer flood(t, from, c.write)()
				span := max(4*c.roundTrip, time.Duration(4<<20*int64(time.Second)/c.rate))
				time.Sleep(3 * span)
				assert.Greater(t, readRates(span, to)[0], 0.9*float64(c.rate))
				inRoundTrip := float64(c.rate) * c.roundTrip.Seconds()
				assert.LessOrEqual(t, float64(unread(from, to)), max(1<<20, 6*inRoundTrip), "the window is larger than the path needs")
			})
		})
	}
}

func unread(from, to *transport.Conn) uint64 {
	return from.Stats().BytesSent - to.Stats().BytesReceived
}

func TestTheWindowShrinksWithThePath(t *testing.T) {
	onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
		s.Shape(1e7, 100*time.Millisecond)
		from, to := s.pair()
		discardAll(to)
		defer flood(t, from, 1<<20)()
		time.Sleep(3 * time.Second)
		require.Greater(t, unread(from, to), uint64(3<<20))
		s.Shape(1e7, time.Millisecond)
		time.Sleep(18 * time.Second)
		assert.LessOrEqual(t, unread(from, to), uint64(1<<20))
	})
}

func TestASizeThatIsSetIsFixed(t *testing.T) {
	const roundTrip = 40 * time.Millisecond
	for name, cfg := range map[string]transport.Config{"Window": {Window: 1 << 20}, "RecvDepth": {RecvDepth: 16}, "SendDepth": {SendDepth: 16}} {
		t.Run(name, func(t *testing.T) {
			onShapedPath(t, soft.Personality{}, cfg, func(t *testing.T, s *shapedPath) {
				s.Shape(1e9, roundTrip/2)
				from, to := s.pair()
				discardAll(to)
				defer flood(t, from, 1<<20)()
				assert.InDelta(t, 0.8, readRates(20*roundTrip, to)[0]*roundTrip.Seconds()/(1<<20), 0.21, "MiB in a round trip")
			})
		})
	}
}

func TestAWindowDoesNotGrowForAStoppedReader(t *testing.T) {
	onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
		s.Shape(1e9, 20*time.Millisecond)
		from, to := s.pair()
		defer flood(t, from, 1<<20)()
		time.Sleep(5 * time.Second)
		assert.EqualValues(t, 1<<20, unread(from, to))
	})
}

func TestAnIdleConnGivesBackAllThatItGrewBy(t *testing.T) {
	for name, c := range map[string]struct {
		sharing  transport.Sharing
		download bool
		procs    int
	}{
		"upload":       {},
		"download":     {download: true},
		"one SRQ":      {sharing: transport.ShareAlways, procs: 2},
		"several SRQs": {sharing: transport.ShareAlways, procs: 16},
	} {
		t.Run(name, func(t *testing.T) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(c.procs))
			onShapedPath(t, soft.Personality{}, transport.Config{Sharing: c.sharing}, func(t *testing.T, s *shapedPath) {
				s.Shape(2e8, 20*time.Millisecond)
				from, to := s.pair()
				if c.download {
					from, to = to, from
				}
				registered := to.Stats().RegisteredBytes
				writing := start(func() error { return writeError(from, noiseBytes(1, 48<<20)) })
				expect(t, to, noiseBytes(1, 48<<20))
				require.NoError(t, writing.wait(t))
				require.Greater(t, to.Stats().RegisteredBytes, registered+8<<20)
				require.Positive(t, s.ln.WindowsGrownBy())

				time.Sleep(10 * time.Second)
				if to.Stats().Shared { // a few buffers are still posted until messages use them, and each keeps its slab
					for range 200 {
						works(t, from, to)
					}
					time.Sleep(10 * time.Second)
				}
				assert.LessOrEqual(t, to.Stats().RegisteredBytes, registered)
				assert.Zero(t, s.ln.WindowsGrownBy())
				defer flood(t, from, 1<<20)()
				time.Sleep(time.Second)
				assert.EqualValues(t, 1<<20, unread(from, to), "the window")
			})
		})
	}
}

func TestAListenersWindowsKeepToItsBudget(t *testing.T) {
	const budget, conns = 4 << 20, 4
	for _, way := range []string{"upload", "download"} {
		t.Run(way, func(t *testing.T) {
			onShapedPath(t, soft.Personality{}, transport.Config{}, func(t *testing.T, s *shapedPath) {
				s.ln.SetWindowBudget(budget)
				s.Shape(1e9, 20*time.Millisecond)
				var readers, writers []*transport.Conn
				for range conns {
					from, to := s.pair()
					if way == "download" {
						from, to = to, from
					}
					readers, writers = append(readers, to), append(writers, from)
					discardAll(to)
					defer flood(t, from, 1<<20)()
					time.Sleep(200 * time.Millisecond)
				}
				rates := readRates(400*time.Millisecond, readers...)
				assert.Greater(t, slices.Min(rates), max(slices.Max(rates)/2, 1.1*(1<<20)/0.04), "%.0f", rates)
				var total uint64
				for i := range conns {
					total += unread(writers[i], readers[i])
				}
				assert.LessOrEqual(t, total, uint64(budget+conns<<20))
			})
		})
	}
}

// smallSRQ lends 256 receives, which is less than its links want.
var smallSRQ = soft.Personality{MaxSRQWR: 1024}

func TestBusyConnsShareReceivesEqually(t *testing.T) {
	onShapedPath(t, smallSRQ, transport.Config{Sharing: transport.ShareAlways}, func(t *testing.T, s *shapedPath) {
		s.Shape(0, 20*time.Millisecond)
		var readers []*transport.Conn
		for range 10 {
			from, to := s.pair()
			readers = append(readers, to)
			discardAll(to)
			defer flood(t, from, 64<<10)()
			time.Sleep(300 * time.Millisecond)
		}
		rates := readRates(time.Second, readers...)
		assert.Greater(t, slices.Min(rates), slices.Max(rates)*2/3, "%.0f", rates)
	})
}

func TestQuietConnsGiveTheirReceivesBack(t *testing.T) {
	rate := func(neighbours int) (rate float64) {
		onShapedPath(t, smallSRQ, transport.Config{Sharing: transport.ShareAlways}, func(t *testing.T, s *shapedPath) {
			s.Shape(0, 5*time.Millisecond)
			for range neighbours {
				from, to := s.pair()
				discardAll(to)
				go func() { // each is busy once, and then never idle
					for err := writeError(from, make([]byte, 1<<20)); err == nil; err = writeError(from, make([]byte, 100)) {
						time.Sleep(50 * time.Millisecond)
					}
				}()
			}
			time.Sleep(8 * time.Second)
			from, to := s.pair()
			discardAll(to)
			defer flood(t, from, 64<<10)()
			time.Sleep(100 * time.Millisecond)
			rate = readRates(100*time.Millisecond, to)[0]
		})
		return rate
	}
	assert.Greater(t, rate(40), 0.9*rate(0))
}
