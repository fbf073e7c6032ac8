package rpc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
)

// The environment of a server process.
const (
	addrVariable    = "XPRT_TEST_SERVER_ADDR"
	journalVariable = "XPRT_TEST_SERVER_JOURNAL"
)

// TestServerProcess is a server for TestFleetOfProcesses. It notes each call that it runs in the journal, and shuts down
// at the end of its input.
func TestServerProcess(t *testing.T) {
	softwareOnly(t)
	addr := os.Getenv(addrVariable)
	if addr == "" {
		t.Skip("it runs as a process of another test")
	}
	journal := must(os.OpenFile(os.Getenv(journalVariable), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))
	var mux Mux
	mux.Handle(procTest, func(ctx context.Context, req *Request, reply *Reply) error {
		must(journal.Write(req.Args[:4]))
		time.Sleep(time.Millisecond) // so that calls are under way at any moment
		return echo(ctx, req, reply)
	})
	s := must(Listen(addr, &mux, nil))
	fmt.Println(s.URL())
	_, _ = io.Copy(io.Discard, os.Stdin)
	require.NoError(t, s.Shutdown(t.Context()))
}

type serverProcess struct {
	*exec.Cmd
	url   string
	input io.Closer
}

func startServerProcess(t *testing.T, addr, journal string) *serverProcess {
	s := &serverProcess{Cmd: exec.CommandContext(t.Context(), must(os.Executable()), "-test.run=^TestServerProcess$")}
	s.Env = append(os.Environ(), addrVariable+"="+addr, journalVariable+"="+journal, "GORACE=atexit_sleep_ms=0")
	s.Stderr, s.input = os.Stderr, must(s.StdinPipe())
	output := bufio.NewReader(must(s.StdoutPipe()))
	require.NoError(t, s.Start())
	t.Cleanup(func() { _ = s.Wait() })
	s.url = strings.TrimSpace(must(output.ReadString('\n')))
	return s
}

// A traffic is callers that keep a Pool busy. Calls with an odd id are Idempotent.
type traffic struct {
	ids     atomic.Uint32
	stopped atomic.Bool
	callers sync.WaitGroup

	mu       sync.Mutex
	failures map[uint32]failedCall
}

type failedCall struct {
	server string // the last that it was given to
	err    error
}

func (l *traffic) run(ctx context.Context, p *Pool) {
	for !l.stopped.Load() {
		id, size := l.ids.Inc(), 64
		if id%61 == 0 {
			size = 200 << 10
		}
		var server *Peer
		call := Call{Proc: procTest, Args: append(words(id), seeded(id, size)...), Idempotent: id%2 == 1}
		call.OnSend = func(p *Peer) error {
			server = p
			return nil
		}
		err := p.Do(ctx, &call)
		if err == nil && string(call.Results) != string(call.Args) {
			err = errors.New("the reply is not the call's own")
		}
		if err != nil {
			l.fail(id, server, err)
		}
	}
}

func (l *traffic) fail(id uint32, server *Peer, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f := failedCall{err: err}
	if server != nil {
		f.server = "tcp://" + server.Addr().String()
	}
	l.failures[id] = f
}

func TestFleetOfProcesses(t *testing.T) {
	const callers = 24
	r := newRig(t, tcpDevice)
	journal := filepath.Join(t.TempDir(), "journal")
	var servers []*serverProcess
	var addrs []string
	for i := range 3 { // no dialer has these addresses, so none takes a port while its server is down
		servers = append(servers, startServerProcess(t, fmt.Sprintf("tcp://127.0.24.%d:0", i+1), journal))
		addrs = append(addrs, servers[i].url)
	}
	p := r.pool(addrs, Config{})
	restart := func(i int) {
		servers[i] = startServerProcess(t, addrs[i], journal)
		before := p.Stats().Servers[i]
		eventually(t, "the server takes calls", func() bool {
			now := p.Stats().Servers[i]
			return now.Calls-now.Failures > before.Calls-before.Failures+2*callers
		})
	}
	// under returns the calls that have failed during events, and checks how often all have run.
	under := func(what string, events func()) map[uint32]failedCall {
		load := &traffic{failures: make(map[uint32]failedCall)}
		for range callers {
			ctx := r.ctx()
			load.callers.Go(func() { load.run(ctx, p) })
		}
		defer load.stopped.Store(true)
		r.awaitReady(p, 3)
		events()
		load.stopped.Store(true)
		load.callers.Wait()

		runs, entries := make(map[uint32]int), must(os.ReadFile(journal))
		require.NoError(t, os.Truncate(journal, 0))
		for i := range len(entries) / 4 {
			runs[word(entries, i)]++
		}
		repeated := 0
		for id := uint32(1); id <= load.ids.Load(); id++ {
			if _, failed := load.failures[id]; !failed && runs[id] == 0 || runs[id] > 1 && (id%2 == 0 || what != "kills") {
				require.Failf(t, what, "call %d has run %d times", id, runs[id])
			}
			repeated += max(0, runs[id]-1)
		}
		t.Logf("%s: %d calls, %d failed, %d ran again", what, load.ids.Load(), len(load.failures), repeated)
		return load.failures
	}

	require.Empty(t, under("rolling restarts", func() {
		for turn := range 6 {
			s := servers[turn%3]
			require.NoError(t, s.input.Close())
			require.NoError(t, s.Wait())
			restart(turn % 3)
		}
	}))
	require.Zero(t, p.Stats().Resends)

	failures := under("kills", func() {
		for range 2 {
			require.NoError(t, servers[0].Process.Signal(syscall.SIGSTOP))
			calls := p.Stats().Calls
			eventually(t, "the others go on", func() bool {
				stats := p.Stats()
				return stats.Calls > calls+20*callers && stats.Servers[0].InFlight > 0
			})
			require.NoError(t, servers[0].Process.Kill())
			require.Error(t, servers[0].Wait())
			restart(0)
		}
	})
	require.Positive(t, len(failures)+int(p.Stats().Resends), "the server has died with calls")
	for id, f := range failures {
		require.Zero(t, id%2, "an Idempotent call has failed: %v", f.err)
		require.Equal(t, addrs[0], f.server)
		require.ErrorIs(t, f.err, ErrOutcomeUnknown)
		require.NotErrorIs(t, f.err, ErrNotSent)
	}
}
