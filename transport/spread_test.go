package transport_test

import (
	"bytes"
	"context"
	"io"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// A census is a provider that counts the queue pairs made on each CQ and each SRQ.
type census struct {
	verbs.Provider
	mu   sync.Mutex
	cqs  map[verbs.CQ]int
	srqs map[verbs.SRQ]int
}

func newCensus(p verbs.Provider) *census {
	return &census{Provider: p, cqs: map[verbs.CQ]int{}, srqs: map[verbs.SRQ]int{}}
}

func (c *census) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	ep, err := c.Provider.Resolve(ctx, addr, opt)
	return countedEndpoint{ep, c}, err
}

func (c *census) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := c.Provider.Listen(addr, opt)
	return countedListener{ln, c}, err
}

type countedListener struct {
	verbs.Listener
	census *census
}

func (l countedListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	ep, params, err := l.Listener.Next()
	return countedEndpoint{ep, l.census}, params, err
}

type countedEndpoint struct {
	verbs.Endpoint
	census *census
}

func (e countedEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	e.census.mu.Lock()
	e.census.cqs[cfg.CQ]++
	if cfg.SRQ != nil {
		e.census.srqs[cfg.SRQ]++
	}
	e.census.mu.Unlock()
	return e.Endpoint.CreateQP(pd, cfg)
}

// A crowd is many Conns on one listener, in a process with some number of processors.
type crowd struct {
	dialers, listener *census
	ends              [][2]*transport.Conn
}

func newCrowd(t *testing.T, procs, conns int) *crowd {
	if emulated {
		t.Skip("it does not use the device")
	}
	checkLeaks(t)
	before := runtime.GOMAXPROCS(procs)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
	device := soft.NewMem(soft.Personality{})
	c := &crowd{dialers: newCensus(device), listener: newCensus(device)}
	ln, err := transport.Listen("mem://crowd", &transport.Config{Provider: c.listener})
	require.NoError(t, err)
	t.Cleanup(func() {
		c.each(func(client, server *transport.Conn) { client.Close(); server.Close() })
		ln.Close()
	})
	for range conns {
		client, err := transport.Dial(limited(t), ln.URL(), &transport.Config{Provider: c.dialers})
		require.NoError(t, err)
		server, err := ln.Accept()
		require.NoError(t, err)
		c.ends = append(c.ends, [2]*transport.Conn{client, server.(*transport.Conn)})
	}
	return c
}

// each runs f on all Conns at once.
func (c *crowd) each(f func(client, server *transport.Conn)) {
	var all sync.WaitGroup
	for _, e := range c.ends {
		all.Go(func() { f(e[0], e[1]) })
	}
	all.Wait()
}

func assertSpread[Q comparable](t *testing.T, what string, links map[Q]int, all, atLeast int) {
	counts := slices.Sorted(maps.Values(links))
	t.Logf("%d %s have %d to %d links", len(counts), what, counts[0], slices.Max(counts))
	assert.GreaterOrEqual(t, len(counts), atLeast, what)
	assert.Less(t, slices.Max(counts)*len(counts), 2*all, "one of the %s has twice its share", what)
}

func TestBusyConnsSpreadOverTheProcessors(t *testing.T) {
	const conns = 1000
	c := newCrowd(t, 64, conns)
	c.each(func(client, server *transport.Conn) {
		for _, size := range []int{64, 20 << 10, 64} {
			data := noiseBytes(size, size)
			assert.NoError(t, writeError(client, data))
			assert.NoError(t, echoBytes(server, size))
			got := make([]byte, size)
			_, err := io.ReadFull(client, got)
			assert.NoError(t, err)
			assert.True(t, bytes.Equal(data, got))
		}
	})
	assertSpread(t, "dialers' CQs", c.dialers.cqs, conns, 64)
	assertSpread(t, "listener's CQs", c.listener.cqs, conns, 64)
	assertSpread(t, "SRQs", c.listener.srqs, conns, 8)
}

func echoBytes(c *transport.Conn, size int) error {
	buf := make([]byte, size)
	if _, err := io.ReadFull(c, buf); err != nil {
		return err
	}
	return writeError(c, buf)
}

// Registered memory is nearly all that an idle Conn costs. Each further SRQ has a few spare buffers.
func TestManyProcessorsAddLittleToAnIdleConn(t *testing.T) {
	const conns = 600
	registered := map[int]int64{}
	for _, procs := range []int{2, 64} {
		t.Run(strconv.Itoa(procs), func(t *testing.T) {
			registered[procs] = newCrowd(t, procs, conns).ends[0][0].Stats().RegisteredBytes
		})
	}
	assert.LessOrEqual(t, (registered[64]-registered[2])/conns, int64(1<<10), "more bytes for each Conn")
	t.Log("registered bytes, by processors:", registered)
}

// The least busy SRQ would have to grow, while the Conn's own has its place free.
func TestAConnResumesAtTheLimitAmongSeveralSRQs(t *testing.T) {
	if emulated {
		t.Skip("it does not use the device")
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(16))
	each(t, []network{memNetwork(soft.Personality{Name: "pinned", Pinned: true}).shared()}, func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.BufferSize, c.Polling = 8<<10, transport.PollEvents })
		whole := mem.Process
		t.Cleanup(func() { mem.Process = whole })
		mem.Process = mem.NewBudget(200 << 20)
		r.pair() // so that this budget is the dialers'
		listeners := mem.NewBudget(64 << 20)
		mem.Process, r.ln, r.url, r.addr = listeners, nil, "", "mem://second"

		client, server := r.pair()
		for range 70 {
			r.pair()
		}
		require.NoError(t, listeners.Take(int(listeners.Limit()-listeners.Used()-90<<10)))
		for _, err := r.tryDial(); err == nil; _, err = r.tryDial() {
			r.accept()
		}
		client.Reconnect()
		works(t, client, server)
	})
}
