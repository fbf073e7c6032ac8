package transport_test

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
)

// FuzzFrames sends a live Conn three messages of any content. It must not crash, hang or leak, nor
// deliver bytes that were not sent in sequence, nor report an end that nobody sent.
func FuzzFrames(f *testing.F) {
	idle := frame(codec.Frame{}, nil)
	for _, bad := range badFrames {
		f.Add(bad.frames[0], bad.frames[len(bad.frames)-1], idle, uint8(0))
	}
	last := codec.FragmentHeader(codec.FragmentLast, 2)
	f.Add(frame(codec.Frame{Ack: 3}, []byte("ab")), idle, frame(codec.Frame{Seq: 2, Flags: codec.FrameFIN}, []byte("c")), uint8(1))
	f.Add(frame(codec.Frame{Flags: codec.FrameMessages}, append(last[:], "ab"...)), idle, idle, uint8(2))
	f.Add(frame(codec.Frame{Flags: codec.FrameClosed | codec.FrameRecall}, nil), idle, idle, uint8(4))

	f.Fuzz(func(t *testing.T, first, second, third []byte, options uint8) {
		n := onMem
		if options&1 != 0 {
			n = n.shared()
		}
		r := newRig(t, n)
		r.mayOverrun = true
		r.configure(func(c *transport.Config) { c.BufferSize, c.ResumeWindow = 1<<10, time.Millisecond })
		var p *peer
		var c *transport.Conn
		if options&4 != 0 {
			ln := r.listenByHand()
			p, c = r.listeningPeer(ln)
			ln.Close()
		} else {
			r.listen()
			p, c = r.dialingPeer(1)
		}
		write(t, c, []byte("0123456789"))
		p.frame()

		var sent []byte
		fin := false
		for _, msg := range [][]byte{first, second, third} {
			p.send(msg)
			var header codec.Frame
			if payload, err := header.Parse(msg); err == nil && header.Seq == uint64(len(sent)) && !fin {
				sent, fin = append(sent, payload...), header.Flags&codec.FrameFIN != 0
			}
		}
		p.close()

		var err error
		if options&2 != 0 {
			for err == nil {
				var msg []byte
				msg, err = c.ReceiveMessage(limited(t), nil)
				require.LessOrEqual(t, len(msg), len(sent))
			}
		} else {
			var got []byte
			if got, err = io.ReadAll(c); err == nil {
				err = io.EOF
				require.Len(t, got, len(sent))
			}
			require.True(t, bytes.HasPrefix(sent, got), "got %q of %q", got, sent)
		}
		if !fin {
			require.NotErrorIs(t, err, io.EOF)
		}
		timeout, ok := err.(interface{ Timeout() bool })
		require.False(t, ok && timeout.Timeout(), "the Conn hung")
	})
}
