package transport_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// inVirtualTime runs test on a Conn whose ticks come only while the test sleeps.
func inVirtualTime(t *testing.T, sharing transport.Sharing, test func(t *testing.T, client, server *transport.Conn)) {
	if emulated {
		t.Skip("it does not use the device")
	}
	synctest.Test(t, func(t *testing.T) {
		cfg := &transport.Config{
			Provider: verbstest.Audited(t, soft.NewMem(soft.Personality{})), Polling: transport.PollEvents, Sharing: sharing,
		}
		ln, err := transport.Listen("mem://virtual", cfg)
		require.NoError(t, err)
		client, err := transport.Dial(t.Context(), ln.URL(), cfg)
		require.NoError(t, err)
		server, err := ln.Accept()
		require.NoError(t, err)
		defer func() {
			assert.NoError(t, errors.Join(client.Close(), server.Close(), ln.Close()))
			time.Sleep(waitLimit)
		}()
		test(t, client, server.(*transport.Conn))
	})
}

func TestLargeDataIsCopiedOnceEachWay(t *testing.T) {
	data := noiseBytes(1, 256<<10)
	for name, move := range map[string]func(t *testing.T, from, to *transport.Conn){
		"bytes": func(t *testing.T, from, to *transport.Conn) {
			write(t, from, data)
			synctest.Wait()
			expect(t, to, data)
		},
		"a little over one frame": func(t *testing.T, from, to *transport.Conn) {
			write(t, from, data[:70000])
			synctest.Wait()
			expect(t, to, data[:70000])
		},
		"a waiting Read": func(t *testing.T, from, to *transport.Conn) {
			reading := start(func() error { _, err := io.ReadFull(to, make([]byte, len(data))); return err })
			synctest.Wait()
			write(t, from, data)
			require.NoError(t, reading.wait(t))
		},
		"messages": func(t *testing.T, from, to *transport.Conn) {
			require.NoError(t, from.SendMessage(t.Context(), data))
			got, err := to.ReceiveMessage(t.Context(), make([]byte, len(data)))
			require.NoError(t, err)
			require.True(t, bytes.Equal(data, got))
		},
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, transport.ShareNever, func(t *testing.T, client, server *transport.Conn) {
				for range 20 {
					move(t, client, server)
					synctest.Wait()
				}
				for _, c := range []*transport.Conn{client, server} {
					_, owned := c.Queued()
					assert.Zero(t, owned, "data passed through the Conn's own memory")
				}
			})
		})
	}
}

func TestAStoppedReaderGivesTheBuffersBack(t *testing.T) {
	for _, sharing := range []transport.Sharing{transport.ShareNever, transport.ShareAlways} {
		inVirtualTime(t, sharing, func(t *testing.T, client, server *transport.Conn) {
			data := noiseBytes(1, 1<<20)
			// A link on an SRQ has no receive to lend until the pool has grown, which a first transfer may outrun.
			write(t, client, data)
			expect(t, server, data)
			synctest.Wait()

			write(t, client, data)
			require.NoError(t, client.Flush(t.Context()), "what is lent holds up neither data nor control")
			lent, _ := server.Queued()
			require.Positive(t, lent)
			time.Sleep(3 * time.Second)
			lent, _ = server.Queued()
			assert.Zero(t, lent)
			expect(t, server, data)
		})
	}
}

func TestLentDataSurvivesTheDevice(t *testing.T) {
	each(t, bothPools(withDevice(onMem)), func(t *testing.T, r *rig) {
		client, server := r.pair()
		unread, unacknowledged := noiseBytes(1, 200<<10), noiseBytes(2, 200<<10)
		write(t, client, unread)
		require.NoError(t, client.Flush(limited(t)))
		r.client.BlackHoleLinks()
		write(t, client, unacknowledged)
		for _, h := range []*host{r.client, r.server} {
			h.RemoveDevice()
		}
		for _, h := range []*host{r.client, r.server} {
			eventually(t, "all that was made on the device is freed", func() bool { return h.audit.Stats().Open == verbstest.Counts{} })
			h.RestoreDevice()
		}
		r.mend()
		expect(t, server, append(unread, unacknowledged...))
	})
}

// A shortWriter fails after it has taken part of what it is given.
type shortWriter struct {
	bytes.Buffer
	room int
}

func (w *shortWriter) Write(p []byte) (int, error) {
	n, _ := w.Buffer.Write(p[:min(len(p), w.room-w.Len())])
	if w.Len() == w.room {
		return n, io.ErrShortWrite
	}
	return n, nil
}

// Lent and owned bytes alternate in both queues, while ticks and failures call the loans in.
func TestMixedSizesThroughFailures(t *testing.T) {
	anySize := func(rng *rand.Rand) int { return 1 + rng.IntN(1<<rng.IntN(19)) }
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) {
			c.KeepAlive, c.PeerTimeout = sized(2*time.Millisecond, time.Second), time.Hour
		})
		client, server := r.pair()
		want := noiseBytes(3, sized(24<<20, 2<<20))
		defer r.keepBreaking(sized(5*time.Millisecond, 200*time.Millisecond), client, server)()
		writing := start(func() error {
			for rest, rng := want, rand.New(rand.NewPCG(1, 2)); len(rest) > 0; {
				n, err := client.Write(rest[:min(len(rest), anySize(rng))])
				if err != nil {
					return err
				}
				rest = rest[n:]
			}
			return nil
		})
		for rest, rng := want, rand.New(rand.NewPCG(3, 4)); len(rest) > 0; {
			got := make([]byte, min(len(rest), anySize(rng)))
			if rng.IntN(4) == 0 {
				w := &shortWriter{room: len(got)}
				_, err := server.WriteTo(w)
				require.ErrorIs(t, err, io.ErrShortWrite)
				got = w.Bytes()
			} else {
				n, err := server.Read(got)
				require.NoError(t, err)
				got = got[:n]
			}
			require.True(t, bytes.HasPrefix(rest, got), "wrong bytes at %d", len(want)-len(rest))
			rest = rest[len(got):]
		}
		require.NoError(t, writing.wait(t))
	})
}

// A close that comes during a copy leaves the peer with exactly what Write has reported.
func TestCloseDuringLargeCopies(t *testing.T) {
	each(t, withDevice(onMem), func(t *testing.T, r *rig) {
		for range sized(30, 3) {
			client, server := r.pair()
			var written int64
			writing := start(func() error {
				for data := make([]byte, 300<<10); ; {
					n, err := client.Write(data)
					written += int64(n)
					if err != nil {
						return nil //nolint:nilerr // the close has come
					}
				}
			})
			first, err := io.CopyN(io.Discard, server, 1<<20)
			require.NoError(t, err)
			require.NoError(t, client.CloseWrite())
			rest, err := io.Copy(io.Discard, server)
			require.NoError(t, err)
			require.NoError(t, writing.wait(t))
			require.Equal(t, written, first+rest)
		}
	})
}

func TestACopyInThatOutlastsItsLinkOrStreamIsNotQueued(t *testing.T) {
	for name, end := range map[string]func(*transport.Conn){
		"link":   func(c *transport.Conn) { c.Reconnect() },
		"stream": func(c *transport.Conn) { _ = c.CloseWrite() },
	} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, transport.ShareNever, func(t *testing.T, client, server *transport.Conn) {
				write(t, client, []byte("before"))
				taken := client.WriteAround(noiseBytes(1, 32<<10), func() {
					end(client)
					time.Sleep(100 * time.Millisecond)
				})
				require.False(t, taken, "the copy was queued after the end")
				require.NoError(t, client.CloseWrite())
				expect(t, server, []byte("before"))
				expectEOF(t, server)
			})
		})
	}
}
