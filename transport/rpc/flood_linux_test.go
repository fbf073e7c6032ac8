package rpc

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

var (
	fullFlood   = flag.Bool("full-flood", false, "run TestFlood with calls of 8 MiB and the default MaxMemory, and check resident memory")
	floodServer = flag.Bool("flood-server", false, "be the server of TestFlood")
)

// A floodScale is the size of a flood.
type floodScale struct {
	clients, callers int // callers for each client
	size             int
	memory           int64
	window           int           // of the Conns; it must not swallow a reply
	hold             time.Duration // how long a handler takes: enough for the memory to fill
}

func scaleOfFlood() floodScale {
	if *fullFlood {
		return floodScale{clients: 100, callers: 4, size: 8 << 20, memory: 1 << 30, hold: 2 * time.Second}
	}
	return floodScale{clients: 100, callers: 2, size: 128 << 10, memory: 16 << 20, window: 16 << 10, hold: 20 * time.Millisecond}
}

// TestFlood has clients send and fetch far more than MaxMemory holds, some of them slow, stopped or absent. The server
// has a process of its own, so that its memory can be measured.
func TestFlood(t *testing.T) {
	softwareOnly(t)
	for name, growth := range map[string]float64{"released": 1.25, "collected": 2.5} {
		t.Run(name, func(t *testing.T) {
			scale := scaleOfFlood()
			if *floodServer {
				serveFlood(t, scale, name == "released")
				return
			}
			server := exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^TestFlood$/"+name, "-flood-server", fmt.Sprint("-full-flood=", *fullFlood))
			server.Stderr = os.Stderr
			orders, out := must(server.StdinPipe()), bufio.NewReader(must(server.StdoutPipe()))
			require.NoError(t, server.Start())
			d := tcpDevice
			d.name = overConn
			r := newRig(t, d)
			r.links.Window = scale.window
			_, err := fmt.Fscanln(out, &r.addr)
			require.NoError(t, err)

			runFlood(t, r, scale)

			require.NoError(t, orders.Close())
			var ran, charged, idle, peak int64
			_, err = fmt.Fscanln(out, &ran, &charged, &idle, &peak)
			require.NoError(t, err)
			rest, _ := io.ReadAll(out)
			require.NoError(t, server.Wait(), "%s", rest)
			t.Logf("%d calls; MaxMemory %d MiB, at most %d charged; resident %d MiB idle and %d at most, which adds %.2f times MaxMemory",
				ran, scale.memory>>20, charged>>20, idle>>20, peak>>20, float64(peak-idle)/float64(scale.memory))
			require.LessOrEqual(t, charged, scale.memory)
			require.Greater(t, charged, scale.memory/2, "it was no flood")
			if *fullFlood { // a small limit is lost in the runtime's own growth
				require.LessOrEqual(t, float64(peak-idle), growth*float64(scale.memory))
			}
		})
	}
}

var procFloodReady = Proc{testProgram, 1, 10} // handlers of procTest wait until this has been called

// runFlood lasts until each client that is well has had a turn, and a healthy one has made its calls.
func runFlood(t *testing.T, r *rig, scale floodScale) {
	ctx, stop := context.WithCancel(t.Context())
	var all sync.WaitGroup
	defer all.Wait()
	defer stop()
	healthy, data := r.dial(Config{}), pattern(scale.size)
	flaky := r.links
	outage := verbstest.Inject(tcpDevice.make())
	flaky.Provider = outage
	defer outage.Restore()

	var unserved atomic.Int32
	for i := range scale.clients {
		// Even clients send, and odd ones fetch. Of each twenty, two are slow, two stop and two go away.
		kind, links := i%20/2, &r.links
		if kind == 2 {
			links = &flaky
		}
		conn := withValves(must(transport.Dial(ctx, r.addr, links)))
		c := must(NewClient(conn, nil))
		defer c.Close()
		valve, call := conn.out, Call{Proc: procTest, Args: words(0), Data: data}
		if i%2 == 1 {
			valve, call = conn.in, Call{Proc: procTest, Args: words(uint32(scale.size)), Into: make([]byte, scale.size)}
		}
		well := kind > 2
		switch {
		case well:
			unserved.Inc()
		case kind == 0:
			valve.slow(scale.size / 8)
		default:
			valve.shutAfter(scale.size / 2)
		}
		served := sync.OnceFunc(func() { unserved.Dec() })
		for range scale.callers {
			all.Go(func() {
				var err error
				for err == nil {
					if err = c.Do(ctx, new(call)); err == nil && well {
						served()
					}
				}
				assert.True(t, !well || ctx.Err() != nil, err)
			})
		}
	}
	defer stop() // before the clients are closed
	require.NoError(t, healthy.Do(ctx, &Call{Proc: procFloodReady}))
	outage.BlackHoleConnects()
	outage.KillLinks()

	var slowest [2]time.Duration
	rounds := 0
	for ; (rounds < 5 || unserved.Load() > 0) && !t.Failed(); rounds++ {
		for i, args := range [][]byte{data[:100], data} {
			began := time.Now()
			results, err := healthy.Call(r.ctx(), procEcho, args)
			require.NoError(t, err)
			requireSame(t, args, results)
			slowest[i] = max(slowest[i], time.Since(began))
		}
	}
	t.Logf("the healthy client made %d small calls and as many large ones; the slowest took %v and %v", rounds, slowest[0], slowest[1])
}

// serveFlood prints its address, serves until its input ends, and prints its figures.
func serveFlood(t *testing.T, scale floodScale, release bool) {
	var (
		mux     Mux
		server  atomic.Pointer[Server]
		charged atomic.Int64
	)
	observe := func() ServerStats {
		stats := server.Load().Stats()
		for most := charged.Load(); stats.MemoryBytes > most && !charged.CompareAndSwap(most, stats.MemoryBytes); {
			most = charged.Load()
		}
		return stats
	}
	ready := make(chan struct{})
	mux.Handle(procEcho, echo)
	mux.Handle(procFloodReady, func(context.Context, *Request, *Reply) error {
		eventually(t, "the memory fills", func() bool { return observe().MemoryBytes > scale.memory/2 })
		close(ready)
		return nil
	})
	mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		results, err := reply.Alloc(int(word(req.Args, 0)))
		if err != nil {
			return err
		}
		for i := 0; i < len(results); i += 4096 { // which makes it resident
			results[i] = 1
		}
		observe()
		<-ready
		time.Sleep(scale.hold)
		return reply.WriteData(results)
	})
	if release {
		mux.Use(func(next Handler) Handler {
			return func(ctx context.Context, req *Request, reply *Reply) error {
				defer req.Release()
				return next(ctx, req, reply)
			}
		})
	}
	s := must(NewServer(must(transport.Listen(tcpDevice.addr, nil)), &mux, &Config{MaxMemory: scale.memory}))
	server.Store(s)
	idle := resident(t, "VmRSS:")
	fmt.Println(s.URL())
	_, _ = io.Copy(io.Discard, os.Stdin)
	fmt.Println(s.Stats().Calls, charged.Load(), idle, resident(t, "VmHWM:"))
	require.NoError(t, s.Close())
}

// resident returns a figure of this process's memory, in bytes.
func resident(t *testing.T, field string) (n int64) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), field)
	_, err := fmt.Sscan(rest, &n)
	require.NoError(t, err)
	return n << 10
}
