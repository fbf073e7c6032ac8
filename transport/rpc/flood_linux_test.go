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

	"github.com/goxprt/xprt/internal/region"
)

var (
	fullFlood   = flag.Bool("full-flood", false, "run TestFlood with 100 clients that each send 64 calls of 8 MiB")
	floodServer = flag.Bool("flood-server", false, "be the server of TestFlood")
)

// TestFlood sends far more to slow handlers than MaxMemory holds. The server has a process of its own,
// so that its memory can be measured.
func TestFlood(t *testing.T) {
	clients, calls, size, limit := 6, 6, 256<<10, int64(2<<20)
	if *fullFlood {
		clients, calls, size, limit = 100, 64, 8<<20, 256<<20
	}
	if *floodServer {
		serveFlood(t, limit)
		return
	}
	self, err := os.Executable()
	require.NoError(t, err)
	server := exec.CommandContext(t.Context(), self, "-test.run=^TestFlood$", "-flood-server", fmt.Sprint("-full-flood=", *fullFlood))
	server.Stderr = os.Stderr
	stop, out := must(server.StdinPipe()), bufio.NewReader(must(server.StdoutPipe()))
	require.NoError(t, server.Start())
	r := newRig(t, tcpDevice)
	_, err = fmt.Fscanln(out, &r.addr)
	require.NoError(t, err)

	data := r.buffer(size)
	var all sync.WaitGroup
	var connected []*Client
	for range clients {
		c := r.dial(Config{})
		connected = append(connected, c)
		for range calls {
			all.Go(func() { assert.NoError(t, c.Do(t.Context(), &Call{Proc: procTest, Data: data})) })
		}
	}
	all.Wait()
	for _, c := range connected {
		require.NoError(t, c.Close())
	}

	require.NoError(t, stop.Close())
	var ran, mapped, idle, peak int64
	_, err = fmt.Fscanln(out, &ran, &mapped, &idle, &peak)
	require.NoError(t, err)
	rest, _ := io.ReadAll(out)
	require.NoError(t, server.Wait(), "%s", rest)
	t.Logf("MaxMemory %d MiB: at most %d MiB mapped; resident %d MiB idle and %d MiB at most", limit>>20, mapped>>20, idle>>20, peak>>20)
	require.EqualValues(t, clients*calls, ran)
	require.LessOrEqual(t, mapped, limit+limit/4)
	if *fullFlood { // a small limit is lost in the runtime's own growth
		require.LessOrEqual(t, peak, idle+limit+limit/4)
	}
}

// serveFlood prints its address, serves until its input ends, and prints its figures.
func serveFlood(t *testing.T, limit int64) {
	var mapped atomic.Int64
	var mux Mux
	mux.Handle(procTest, func(context.Context, *Request, *Reply) error {
		for now, most := region.Mapped(), mapped.Load(); now > most && !mapped.CompareAndSwap(most, now); {
			most = mapped.Load()
		}
		time.Sleep(time.Duration(limit>>20) * time.Millisecond) // long enough for the limit to fill
		return nil
	})
	s, err := Listen(tcpDevice.addr, &mux, &Config{MaxMemory: limit})
	require.NoError(t, err)
	idle := resident(t, "VmRSS:")
	fmt.Println(s.URL())
	_, _ = io.Copy(io.Discard, os.Stdin)
	fmt.Println(s.Stats().Calls, mapped.Load(), idle, resident(t, "VmHWM:"))
	require.NoError(t, s.Close())
}

// resident returns a figure of this process's memory, in bytes.
func resident(t *testing.T, field string) (n int64) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), field)
	_, err := fmt.Sscan(rest, &n)
	require.NoError(t, err)
	return n << 10
}
