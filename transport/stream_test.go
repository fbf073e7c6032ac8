package transport_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestStreamsSurviveLinkFailures(t *testing.T) {
	each(t, everywhere(), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Window = 256 << 10 })
		client, server := r.pair()
		require.Equal(t, r.sharing == transport.ShareAlways, server.Stats().Shared)
		tr := startTraffic(t, client, server)
		failures := sized(16, 8)
		for n := range failures {
			if n%5 != 4 { // some links fail before the replay is over
				tr.flows(t)
			}
			r.reconnect(n, client, server)
		}
		tr.finish(t)
		assert.GreaterOrEqual(t, server.Stats().Reconnects, uint64(failures))
		assert.Zero(t, client.Stats().DrainTimeouts+server.Stats().DrainTimeouts)
	})
}

func TestStreamsSurviveRandomFaults(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.drainsMayFail = true // the faults include a queue pair that will not close
		r.configure(func(c *transport.Config) { c.Window = 64 << 10 })
		client, server := r.pair()
		tr, seed := startTraffic(t, client, server), verbstest.Seed(t)
		faults := verbstest.FaultCall | verbstest.FaultKill | verbstest.FaultDelay | verbstest.FaultBlackHole
		stopClient := r.client.Chaos(verbstest.ChaosConfig{Seed: seed, Every: 200, Pause: 2 * time.Millisecond})
		stopServer := r.server.Chaos(verbstest.ChaosConfig{Seed: seed + 1, Every: 200, Pause: 2 * time.Millisecond, Faults: faults})
		defer stopClient()
		defer stopServer()
		eventually(t, "enough links have failed", func() bool { return client.Stats().Reconnects >= sized[uint64](30, 4) })
		stopClient()
		stopServer()
		tr.finish(t)
	})
}

func TestNetConnContract(t *testing.T) {
	for name, pause := range map[string]time.Duration{"steady": 0, "breaking": sized(time.Millisecond, 10*time.Millisecond)} {
		nets := providers()
		if pause > 0 {
			nets = sized(bothPools(nets), nets)
		}
		t.Run(name, func(t *testing.T) {
			each(t, nets, func(t *testing.T, r *rig) {
				r.listen()
				nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
					client, server := r.pair()
					stop := func() {}
					if pause > 0 {
						stop = r.keepBreaking(pause, client, server)
					}
					return client, server, func() { client.Close(); server.Close(); stop() }, nil
				})
				assert.Equal(t, pause > 0, r.ln.Stats().Total.Reconnects > 0)
			})
		})
	}
}

// With keepalives off nothing comes to the rescue of a completion that was missed.
func TestNoWakeUpIsLost(t *testing.T) {
	modes := map[string]transport.Polling{"adaptive": transport.PollAdaptive, "busy": transport.PollBusy, "events": transport.PollEvents}
	for name, polling := range modes {
		t.Run(name, func(t *testing.T) {
			each(t, bothPools(providers()), func(t *testing.T, r *rig) {
				r.configure(func(c *transport.Config) { c.Polling, c.BufferSize = polling, 1<<10 })
				client, server := r.pair()
				echo := start(func() error { _, err := io.Copy(server, server); return err })
				data := noiseBytes(1, 100<<10)
				for i := range sized(60, 20) {
					size := 1 + i
					if i%20 == 19 {
						size = len(data) // a burst of many times the queues' depth
					}
					write(t, client, data[:size])
					if i%50 == 7 {
						time.Sleep(3 * time.Millisecond) // nobody polls, so the queue must be armed again
					}
					expect(t, client, data[:size])
				}
				require.NoError(t, client.CloseWrite())
				require.NoError(t, echo.wait(t))
				assert.Zero(t, client.Stats().Reconnects)
			})
		})
	}
}

// A completion that lands just before the queue is armed raises no notification.
func TestCompletionJustBeforeArming(t *testing.T) {
	each(t, bothPools([]network{onMem}), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.Polling = transport.PollEvents })
		client, server := r.pair()
		arming, proceed := make(chan struct{}), make(chan struct{})
		hold := sync.OnceFunc(func() { close(arming); <-proceed })
		r.server.SetHook(func(c verbstest.Call) error {
			if c.Name == "CQ.Arm" {
				hold()
			}
			return nil
		})
		read := start(func() error { _, err := io.ReadFull(server, make([]byte, 2)); return err })
		write(t, client, []byte("a"))
		<-arming
		write(t, client, []byte("b"))
		close(proceed)
		require.NoError(t, read.wait(t))
	})
}

func TestSmallWritesAreNotHeldBack(t *testing.T) {
	bothWays(t, providers(), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		a, b := pair()
		data := noiseBytes(1, sized(3000, 300))
		for i := range data {
			write(t, a, data[i:i+1])
		}
		expect(t, b, data) // a makes no further call
	})
}

func TestConcurrentWritesDoNotMix(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		const writers, records, size = 4, 10, 10_000
		r.configure(func(c *transport.Config) { c.Window = 4 << 10 })
		client, server := r.pair()
		var tasks []task
		for w := range writers {
			for range records {
				tasks = append(tasks, start(func() error { return writeError(client, bytes.Repeat([]byte{byte(w)}, size)) }))
			}
		}
		var count [writers]int
		for i, record := 0, make([]byte, size); i < writers*records; i++ {
			_, err := io.ReadFull(server, record)
			require.NoError(t, err)
			require.Equal(t, size, bytes.Count(record, record[:1]))
			if count[record[0]]++; i%10 == 0 {
				server.Reconnect()
			}
		}
		assert.Equal(t, [writers]int{records, records, records, records}, count)
		for _, k := range tasks {
			require.NoError(t, k.wait(t))
		}
	})
}

func TestEmptyReadsAndWrites(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	write(t, client, nil)
	n, err := server.Read(nil)
	require.NoError(t, err)
	assert.Zero(t, n)
	works(t, client, server)
}

func TestBackPressure(t *testing.T) {
	bothWays(t, bothPools(providers()), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		const window = 100 << 10
		r.configure(func(c *transport.Config) { c.Window = window })
		a, b := pair()
		data := noiseBytes(1, 5*window)
		writing := start(func() error { return writeError(a, data) })
		eventually(t, "the window is full", func() bool { return a.Stats().BytesSent >= window })
		require.NoError(t, a.Flush(limited(t)), "the peer has the bytes, read or not")

		write(t, b, []byte("the other way"))
		expect(t, a, []byte("the other way"))
		c, d := pair()
		works(t, c, d)
		assert.Zero(t, a.Stats().Reconnects)

		r.reconnect(0, a, b) // a new link brings new credits, but no more room
		stillBlocked(t, writing)
		assert.EqualValues(t, window, a.Stats().BytesSent)
		expect(t, b, data)
		require.NoError(t, writing.wait(t))
	})
}

func TestReadFromAndWriteTo(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		client, server := r.pair()
		r.keepBreaking(sized(time.Millisecond, 20*time.Millisecond), client, server)
		data := noiseBytes(1, sized(4<<20, 1<<20))
		sending := start(func() error {
			n, err := client.ReadFrom(iotest.DataErrReader(bytes.NewReader(data)))
			assert.EqualValues(t, len(data), n)
			return errors.Join(err, client.CloseWrite())
		})
		var got bytes.Buffer
		n, err := server.WriteTo(&got)
		require.NoError(t, err)
		require.NoError(t, sending.wait(t))
		assert.EqualValues(t, len(data), n)
		assert.True(t, bytes.Equal(data, got.Bytes()))
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestCopyErrorsLoseNothing(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	broken := errors.New("broken")
	n, err := client.ReadFrom(io.MultiReader(bytes.NewReader([]byte("0123456789")), iotest.ErrReader(broken)))
	require.ErrorIs(t, err, broken)
	assert.EqualValues(t, 10, n)
	require.NoError(t, client.Flush(limited(t)))

	n, err = server.WriteTo(writerFunc(func([]byte) (int, error) {
		write(t, client, []byte("abc")) // arrives while the queue is lent out
		return 3, errors.Join(broken, client.Flush(limited(t)))
	}))
	require.ErrorIs(t, err, broken)
	assert.EqualValues(t, 3, n)

	n, err = server.WriteTo(writerFunc(func([]byte) (int, error) { return 2, nil }))
	require.ErrorIs(t, err, io.ErrShortWrite)
	assert.EqualValues(t, 2, n)

	var rest bytes.Buffer
	_, err = server.WriteTo(writerFunc(func(p []byte) (int, error) {
		assert.NoError(t, server.SetReadDeadline(time.Now()))
		return rest.Write(p)
	}))
	failsWith(t, err, os.ErrDeadlineExceeded)
	assert.Equal(t, "56789abc", rest.String())
}

func TestPanickingWriterLeavesTheConnUsable(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	write(t, client, []byte("x"))
	require.PanicsWithValue(t, "broken", func() {
		_, _ = server.WriteTo(writerFunc(func([]byte) (int, error) { panic("broken") }))
	})
	write(t, client, []byte("y"))
	require.NoError(t, start(func() error { return client.Flush(limited(t)) }).wait(t))
	expect(t, server, []byte("xy"))
}
