package transport_test

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A direction is one way through a Conn, with the plain queue that it must behave as.
type direction struct {
	from, to *transport.Conn
	source   io.Reader
	queue    bytes.Buffer
	closed   bool
}

// write writes with a short deadline, so that it also returns when the window or the link is at fault.
func (d *direction) write(t *rapid.T, window int) {
	data := make([]byte, rapid.OneOf(rapid.IntRange(0, 200), rapid.IntRange(0, 2*window)).Draw(t, "size"))
	_, _ = d.source.Read(data)
	wait := time.Duration(rapid.IntRange(-1, 3).Draw(t, "deadline")) * 300 * time.Microsecond
	require.NoError(t, d.from.SetWriteDeadline(time.Now().Add(wait)))
	n, err := d.from.Write(data)
	d.queue.Write(data[:n])
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
	case d.closed:
		require.ErrorIs(t, err, syscall.EPIPE)
	default:
		require.NoError(t, err)
		require.Equal(t, len(data), n)
	}
	require.False(t, n > 0 && (wait < 0 || d.closed), "it took %d bytes that it had to refuse", n)
	require.LessOrEqual(t, d.queue.Len(), window)
}

// read may be hasty, and must be if nothing is to come.
func (d *direction) read(t *rapid.T, size int, hasty bool) {
	wait := waitLimit
	if hasty = hasty || d.queue.Len() == 0 && !d.closed; hasty {
		wait = 200 * time.Microsecond
	}
	require.NoError(t, d.to.SetReadDeadline(time.Now().Add(wait)))
	buf := make([]byte, size)
	n, err := d.to.Read(buf)
	switch {
	case hasty && errors.Is(err, os.ErrDeadlineExceeded):
		require.Zero(t, n)
	case d.queue.Len() == 0 && d.closed:
		require.Zero(t, n)
		require.Equal(t, io.EOF, err)
	default:
		require.NoError(t, err)
		require.Positive(t, n)
		require.True(t, bytes.Equal(d.queue.Next(n), buf[:n]), "wrong bytes")
	}
}

// A fuse kills a host's links at a chosen verbs call, which may be in a handshake or a replay.
type fuse struct{ left atomic.Int32 }

func (f *fuse) attach(h *host) {
	h.SetHook(func(c verbstest.Call) error {
		// Empty polls would use the count up, and a call in a drain changes nothing.
		if counts := c.Name == "QP.PostSend" || c.Name == "Endpoint.Connect" || c.Name == "Endpoint.Accept"; counts && f.left.Dec() == 0 {
			if c.Name != "QP.PostSend" {
				return verbstest.ErrInjected
			}
			go h.KillLinks() // the send may arrive or not
		}
		return nil
	})
}

func TestBehavesAsAByteQueue(t *testing.T) {
	given := make(map[string]bool)
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": strconv.Itoa(sized(100, 5)), "rapid.nofailfile": "true"} {
		if !given[name] {
			require.NoError(t, flag.Set(name, value))
		}
	}
	nets := everywhere()
	rapid.Check(t, func(rt *rapid.T) {
		r := newRig(&scoped{t, rt}, nets[rapid.IntRange(0, len(nets)-1).Draw(rt, "network")])
		window := rapid.SampledFrom([]int{4 << 10, 5000, 40 << 10}).Draw(rt, "window")
		var fuses [2]fuse
		for i, h := range []*host{r.client, r.server} {
			h.cfg.Window = window
			h.cfg.BufferSize = rapid.SampledFrom([]int{1 << 10, 3000, 32 << 10}).Draw(rt, "buffer")
			h.cfg.RecvDepth, h.cfg.SendDepth = rapid.IntRange(4, 7).Draw(rt, "receives"), rapid.IntRange(4, 7).Draw(rt, "sends")
			fuses[i].attach(h)
		}
		if side := rapid.IntRange(-1, 1).Draw(rt, "side that fails the first commit"); side >= 0 {
			fuses[side].left.Store(2)
		}
		client, server := r.pair()
		ways := []*direction{{from: client, to: server, source: noise(0)}, {from: server, to: client, source: noise(1)}}
		way := func(t *rapid.T) *direction { return ways[rapid.IntRange(0, 1).Draw(t, "way")] }
		closeWrite := func(t *rapid.T, d *direction) {
			require.NoError(t, d.from.CloseWrite())
			d.closed = true
		}
		rt.Repeat(map[string]func(*rapid.T){
			"write":      func(t *rapid.T) { way(t).write(t, window) },
			"write more": func(t *rapid.T) { way(t).write(t, window) },
			"read": func(t *rapid.T) {
				way(t).read(t, rapid.IntRange(1, window).Draw(t, "size"), rapid.Bool().Draw(t, "hasty"))
			},
			"flush": func(t *rapid.T) { require.NoError(t, way(t).from.Flush(limited(r.t))) },
			"break": func(t *rapid.T) { r.breakLink(rapid.IntRange(0, 3).Draw(t, "how"), client, server) },
			"break later": func(t *rapid.T) {
				fuses[rapid.IntRange(0, 1).Draw(t, "side")].left.Store(rapid.Int32Range(1, 5).Draw(t, "calls"))
			},
			"half-close": func(t *rapid.T) {
				if rapid.IntRange(0, 7).Draw(t, "seldom") == 5 {
					closeWrite(t, way(t))
				}
			},
		})
		for _, d := range ways {
			for closeWrite(rt, d); d.queue.Len() > 0; {
				d.read(rt, window, false)
			}
			d.read(rt, 1, false)
		}
	})
}

// scoped gives one run of a property its own failures and clean-ups.
type scoped struct {
	testing.TB
	run *rapid.T
}

func (s *scoped) Cleanup(f func())                  { s.run.Cleanup(f) }
func (s *scoped) Errorf(format string, args ...any) { s.run.Errorf(format, args...) }
func (s *scoped) Error(args ...any)                 { s.run.Error(args...) }
func (s *scoped) FailNow()                          { s.run.FailNow() }
func (s *scoped) Failed() bool                      { return s.run.Failed() }
