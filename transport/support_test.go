package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/goxprt/xprt/internal/leak"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/transport"
)

const (
	// waitLimit bounds every wait for something that must happen.
	waitLimit = 40 * time.Second
	// moment is how long a test watches for something that must not.
	moment = 20 * time.Millisecond
)

func TestMain(m *testing.M) {
	// Go's netpoller and the RDMA libraries open descriptors once, which are no test's leak.
	if ln, err := net.Listen("tcp", "127.0.0.1:0"); err == nil {
		ln.Close()
	}
	if rdmaIP != "" {
		if ln, err := transport.Listen(rdmaNetwork("", rdmaIP).addr, nil); err == nil {
			ln.Close()
		}
	}
	os.Exit(m.Run())
}

func limited(t testing.TB) context.Context { return expiring(t, waitLimit) }

func expiring(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

func holdsWithin(limit time.Duration, cond func() bool) bool {
	began := time.Now()
	for pause := 50 * time.Microsecond; !cond(); pause = min(2*pause, 5*time.Millisecond) {
		if time.Since(began) > limit {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	require.True(t, holdsWithin(waitLimit, cond), "waited in vain until %s", what)
}

// A task is a call on a goroutine of its own.
type task chan error

func start(f func() error) task {
	done := make(task, 1)
	go func() { done <- f() }()
	return done
}

func (k task) wait(t testing.TB) error {
	t.Helper()
	select {
	case err := <-k:
		return err
	case <-time.After(2 * waitLimit):
		require.FailNow(t, "a call did not return")
		return nil
	}
}

func stillBlocked(t testing.TB, tasks ...task) {
	t.Helper()
	time.Sleep(moment)
	for i, k := range tasks {
		if len(k) > 0 {
			require.FailNow(t, "a call did not block", "call %d returned %v", i, <-k)
		}
	}
}

// descriptors counts the open descriptors, where the system lists them.
func descriptors() int {
	entries, _ := os.ReadDir("/proc/self/fd")
	return len(entries)
}

// leakChecks is the set of tests that have one.
var leakChecks sync.Map

// checkLeaks fails the test if it ends with more goroutines, descriptors or registered bytes than
// it has now. These belong to the process, so no test here is parallel.
func checkLeaks(t testing.TB) {
	// The first check covers all. A later one would end while earlier rigs still start goroutines.
	if _, checked := leakChecks.LoadOrStore(t, nil); checked {
		return
	}
	t.Cleanup(func() { leakChecks.Delete(t) })
	before, fds, registered := goleak.IgnoreCurrent(), descriptors(), mem.Registered()
	t.Cleanup(func() {
		freed := func() bool { return descriptors() <= fds && mem.Registered() <= registered }
		// Looking for goroutines may wait, so it comes after the quick check, which is then repeated.
		if !holdsWithin(waitLimit/4, func() bool { return freed() && leak.Goroutines(before) == nil && freed() }) {
			t.Errorf("left over: %d descriptors, %d registered bytes; goroutines: %v",
				descriptors()-fds, mem.Registered()-registered, leak.Goroutines(before))
		}
	})
}

// noise returns an endless stream that never repeats, so that a lost or doubled piece shows.
func noise(seed int) io.Reader { return rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}) }

func noiseBytes(seed, n int) []byte {
	b := make([]byte, n)
	_, _ = noise(seed).Read(b)
	return b
}

// verify reads r to its end, and returns how many bytes of the noise it held.
func verify(r io.Reader, seed int) (total uint64, err error) {
	source, got, want := noise(seed), make([]byte, 48<<10), make([]byte, 48<<10)
	for err == nil {
		var n int
		n, err = r.Read(got)
		_, _ = source.Read(want[:n])
		if !bytes.Equal(got[:n], want[:n]) {
			return total, fmt.Errorf("wrong bytes among the %d at offset %d", n, total)
		}
		total += uint64(n)
	}
	if err == io.EOF { // a wrapped EOF is no end of stream
		err = nil
	}
	return total, err
}

// pour writes the noise in pieces of all sizes until ctx ends, and then ends the stream.
func pour(ctx context.Context, c *transport.Conn, seed int) error {
	source, sizes, buf := noise(seed), rand.New(rand.NewPCG(uint64(seed), 0)), make([]byte, 128<<10)
	for more := true; more; more = ctx.Err() == nil {
		piece := buf[:1+sizes.IntN(1<<sizes.IntN(18))]
		_, _ = source.Read(piece)
		if _, err := c.Write(piece); err != nil {
			return err
		}
	}
	return c.CloseWrite()
}

// A traffic is a checked stream in each direction of a Conn.
type traffic struct {
	a, b  *transport.Conn
	stop  context.CancelFunc
	tasks []task
}

func startTraffic(t testing.TB, a, b *transport.Conn) *traffic {
	tr := &traffic{a: a, b: b}
	var ctx context.Context
	ctx, tr.stop = context.WithCancel(limited(t))
	for seed, ends := range [][2]*transport.Conn{{a, b}, {b, a}} {
		tr.tasks = append(tr.tasks, start(func() error { return pour(ctx, ends[0], seed) }), start(func() error {
			n, err := verify(ends[1], seed)
			if sent := ends[0].Stats().BytesSent; err == nil && n != sent {
				err = fmt.Errorf("the stream ended after %d of %d bytes", n, sent)
			}
			return err
		}))
	}
	return tr
}

// flows waits until bytes that are written after the call have arrived, both ways.
func (tr *traffic) flows(t testing.TB) {
	t.Helper()
	fromA, fromB := tr.a.Stats().BytesSent, tr.b.Stats().BytesSent
	eventually(t, "data flows both ways", func() bool {
		for _, k := range tr.tasks {
			if len(k) > 0 {
				require.FailNow(t, "the traffic ended", "%v", <-k)
			}
		}
		return tr.b.Stats().BytesReceived > fromA && tr.a.Stats().BytesReceived > fromB
	})
}

// finish ends both streams, and checks that they arrived whole.
func (tr *traffic) finish(t testing.TB) {
	t.Helper()
	tr.stop()
	var err error
	for _, k := range tr.tasks {
		err = errors.Join(err, k.wait(t))
	}
	require.NoError(t, err)
}

func write(t testing.TB, c io.Writer, data []byte) {
	t.Helper()
	n, err := c.Write(data)
	require.NoError(t, err)
	require.Equal(t, len(data), n)
}

func expect(t testing.TB, c io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "the %d bytes differ", len(want))
}

func readError(c io.Reader) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

func writeError(c io.Writer, data []byte) error {
	_, err := c.Write(data)
	return err
}

func expectEOF(t testing.TB, c io.Reader) {
	t.Helper()
	require.Equal(t, io.EOF, readError(c))
}

// works sends a few bytes each way.
func works(t testing.TB, a, b net.Conn) {
	t.Helper()
	write(t, a, []byte("there"))
	expect(t, b, []byte("there"))
	write(t, b, []byte("back"))
	expect(t, a, []byte("back"))
}

// failsWith checks that err is a *net.OpError with the cause, and cannot pass for an end of stream.
func failsWith(t testing.TB, err, cause error) {
	t.Helper()
	require.ErrorIs(t, err, cause)
	require.IsType(t, &net.OpError{}, err)
	require.NotErrorIs(t, err, io.EOF)
}
