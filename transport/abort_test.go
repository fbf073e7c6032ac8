package transport_test

import (
	"bytes"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
)

func TestAbort(t *testing.T) {
	bothWays(t, bothPools(providers()), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		r.configure(func(c *transport.Config) { c.ResumeWindow = time.Hour })
		a, b := pair()
		write(t, a, []byte("arrived"))
		require.NoError(t, a.Flush(limited(t)))
		reading := start(func() error { return readError(a) })
		require.NoError(t, a.Abort())
		for _, err := range []error{reading.wait(t), a.Abort(), a.Close(), writeError(a, []byte("x"))} {
			failsWith(t, err, net.ErrClosed)
		}
		expect(t, b, []byte("arrived"))
		failsWith(t, readError(b), transport.ErrConnLost)
		endsWith(t, b, transport.ErrConnLost)
	})
}

func TestAStreamCutByAbortIsNoEOF(t *testing.T) {
	inEveryState(t, func(t *testing.T, r *rig, a, b *transport.Conn) {
		data := noiseBytes(1, 64<<10)
		writing := start(func() error { return writeError(a, data) })
		eventually(t, "Write has begun", func() bool { return a.Stats().BytesSent > 0 })
		require.NoError(t, a.Abort())
		failsWith(t, writing.wait(t), net.ErrClosed)
		r.mend()
		require.NoError(t, b.SetReadDeadline(time.Now().Add(sized(100*time.Millisecond, time.Second))))
		got, err := io.ReadAll(b)
		require.Error(t, err)
		assert.True(t, bytes.HasPrefix(data, got))
		require.NoError(t, b.Abort())
	})
}

func TestAbortAfterCloseTakesNothingBack(t *testing.T) {
	r := newRig(t, onMem)
	client, server := r.pair()
	r.cut(client, server)
	write(t, client, []byte("kept"))
	closing := start(client.Close)
	failsWith(t, readError(client), net.ErrClosed)
	failsWith(t, client.Abort(), net.ErrClosed)
	r.mend()
	require.NoError(t, closing.wait(t))
	expect(t, server, []byte("kept"))
	expectEOF(t, server)
}

// The peer here grants no credits, as a paused one would not.
func TestSmallWritesAndTheEndReachAPausedPeer(t *testing.T) {
	for credits, writes := range map[uint16]int{3: 100, 4: 100, 16: 500} {
		r := newRig(t, onMem)
		r.client.cfg.ResumeWindow = time.Hour
		ln := r.listenByHand()
		var c *transport.Conn
		dialing := start(func() (err error) { c, err = r.tryDial(); return err })
		p := r.answer(ln, changedHello(func(h *codec.Hello) { h.Credits = credits }))
		p.confirm(codec.Accepted, codec.StreamState{Window: 1 << 20}.Append(nil))
		require.NoError(t, dialing.wait(t))

		data := noiseBytes(1, writes*64)
		for i := range writes {
			write(t, c, data[i*64:][:64])
			time.Sleep(20 * time.Microsecond) // the test holds without it, but more would coalesce by chance
		}
		require.NoError(t, c.Close())
		var got []byte
		for frames, f := uint16(1), (codec.Frame{}); f.Flags&codec.FrameFIN == 0; frames++ {
			require.Less(t, frames, credits)
			payload, err := f.Parse(p.receive())
			require.NoError(t, err)
			got = append(got, payload...)
		}
		assert.True(t, bytes.Equal(data, got), "with %d credits, %d of %d bytes came", credits, len(got), len(data))
		p.send(frame(codec.Frame{Flags: codec.FrameReset, Grant: 1}, nil))
	}
}

func TestHowLongCloseWaits(t *testing.T) {
	for name, c := range map[string]struct {
		away  func(*bubble)
		write bool
		want  time.Duration
	}{
		"for a peer that answers":          {func(*bubble) {}, true, 0},
		"for a silent one that has it all": {(*bubble).silence, false, 20 * time.Millisecond},
		"for bytes that cannot leave":      {(*bubble).silence, true, time.Second},
		"with no link and nothing to send": {func(b *bubble) { b.client.RemoveDevice() }, false, 20 * time.Millisecond},
		"with no link and bytes to send":   {func(b *bubble) { b.client.RemoveDevice() }, true, time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := newBubble(t, 1)
				c.away(b)
				time.Sleep(100 * time.Millisecond)
				if c.write {
					write(t, b.conns[0], []byte("x"))
				}
				began := time.Now()
				require.NoError(t, b.conns[0].Close())
				assert.InDelta(t, c.want, time.Since(began), float64(5*time.Millisecond))
				b.client.Restore()
				b.client.RestoreDevice()
			})
		})
	}
}

// On TCP, bytes that have left the process may not have left the host.
func TestCloseWaitsWithMuchUnacknowledged(t *testing.T) {
	r := newRig(t, onMem)
	ln := r.listenByHand()
	var c *transport.Conn
	dialing := start(func() (err error) { c, err = r.tryDial(); return err })
	p := r.answer(ln, goodHello.Append(nil))
	p.confirm(codec.Accepted, codec.StreamState{Window: 1 << 20}.Append(nil))
	require.NoError(t, dialing.wait(t))
	write(t, c, make([]byte, 200<<10))
	began := time.Now()
	require.NoError(t, c.Close())
	assert.GreaterOrEqual(t, time.Since(began), time.Second) // a timer never fires early
	p.send(frame(codec.Frame{Flags: codec.FrameReset}, nil))
}

func (b *bubble) silence() { b.client.BlackHoleLinks() }

func TestBothSidesCloseOnTheirLastCredit(t *testing.T) {
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.RecvDepth, c.ResumeWindow = 4, time.Hour })
	client, server := r.pair()
	r.silence()
	var closing []task
	for _, c := range []*transport.Conn{client, server} {
		for range 10 {
			write(t, c, []byte("x"))
		}
		closing = append(closing, start(c.Close))
	}
	for _, k := range closing {
		require.NoError(t, k.wait(t))
	}
	r.mend()
	eventually(t, "both ends are done", func() bool {
		return len(r.client.seen(transport.Closed))+len(r.server.seen(transport.Closed)) == 2
	})
}
