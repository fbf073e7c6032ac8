package transport_test

import (
	"bytes"
	"io"
	"net"
	"testing"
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
