package rpc

import (
	"bytes"
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// These tests put a server that is not xprt behind the client.

func TestClientKeepsToTheGrant(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		c, w, _ := r.rawServer(Config{Credits: 5})
		var calls []<-chan error
		for range 12 {
			calls = append(calls, start(r.ctx(), c, &Call{Proc: procEcho}))
		}
		eventually(t, "the callers wait", func() bool { return c.Stats().Calls == 12 })
		var open []uint32
		expect := func(n int) {
			for range n {
				h, _ := w.recv()
				open = append(open, h.XID)
			}
			w.requireSilence()
		}
		answer := func(credits uint32) { // the latest first
			xid := open[len(open)-1]
			open = open[:len(open)-1]
			w.send(codec.RDMAHeader{XID: xid, Credits: credits}, replyBytes(xid))
		}
		w.greet(2)
		expect(2)
		answer(0) // counts as 1
		expect(0)
		answer(1<<32 - 1) // is cut to what the client has receives for
		expect(5)
		for range 5 {
			answer(5)
			expect(1)
		}
		for range 5 {
			answer(5)
		}
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.True(t, c.Stats().Foreign)
		require.Positive(t, c.Stats().CreditStalls)
	})
}

func TestClientResendsWithTheSameXID(t *testing.T) {
	eachInVirtualTime(t, devices(), func(t *testing.T, r *rig) {
		r.links.KeepAlive = 20 * time.Millisecond // for its ticks
		c, w, accept := r.rawServer(Config{ResendTimeout: 3 * time.Second})
		done := start(r.ctx(), c, &Call{Proc: procEcho, Data: pattern(9000), Idempotent: true})
		w.greet(8)
		first, _ := w.recv()
		w.hangUp()
		for _, ignore := range []bool{true, false} {
			w = accept()
			w.greet(8)
			again, _ := w.recv()
			require.Equal(t, first.XID, again.XID)
			require.NotEqual(t, first.Reads[0].Handle, again.Reads[0].Handle)
			if !ignore {
				data, _ := w.read(again.Reads[0].Segment)
				requireSame(t, pattern(9000), data)
				w.send(codec.RDMAHeader{XID: again.XID, Credits: 8}, replyBytes(again.XID))
			}
		}
		require.NoError(t, await(t, done))
		require.EqualValues(t, 2, c.Stats().Resends)
	})
}

func TestClientChecksReplies(t *testing.T) {
	r := newRig(t, memDevice)
	c, w, _ := r.rawServer(Config{})
	greeted := false
	try := func(answer func(h codec.RDMAHeader)) (*Call, error) {
		call := &Call{Proc: procEcho, Into: make([]byte, 100), MaxResults: 8000}
		done := start(r.ctx(), c, call)
		if !greeted {
			w.greet(8)
			greeted = true
		}
		h, _ := w.recv()
		answer(h)
		return call, await(t, done)
	}

	_, err := try(func(h codec.RDMAHeader) { w.sendBytes(words(h.XID, 1, 8, 4, 2)) })
	require.ErrorIs(t, err, ErrChunk)
	_, err = try(func(h codec.RDMAHeader) { w.sendBytes(words(h.XID, 1, 8, 4, 1, 2, 3)) })
	require.Equal(t, &VersionError{LayerTransport, 2, 3}, as[*VersionError](t, err))
	_, err = try(func(h codec.RDMAHeader) { w.send(h, words(h.XID, 1, 1, 0, 3, 4)) })
	require.Equal(t, &VersionError{LayerRPC, 3, 4}, as[*VersionError](t, err))

	for name, spoil := range map[string]func(h *codec.RDMAHeader){
		"more than the Write chunk": func(h *codec.RDMAHeader) { h.Writes[0][0].Length++ },
		"more than the Reply chunk": func(h *codec.RDMAHeader) { h.Proc, h.Reply[0].Length = codec.ProcNoMsg, 1<<32-1 },
		"an empty Reply chunk":      func(h *codec.RDMAHeader) { h.Proc, h.Reply[0].Length = codec.ProcNoMsg, 0 },
		"a second Write chunk":      func(h *codec.RDMAHeader) { h.Writes = append(h.Writes, nil) },
		"a Read list":               func(h *codec.RDMAHeader) { h.Reads = make([]codec.ReadSegment, 1) },
	} {
		_, err = try(func(h codec.RDMAHeader) { spoil(&h); w.send(h, replyBytes(h.XID)) })
		require.ErrorIs(t, err, codec.ErrMalformed, name)
	}

	call, err := try(func(h codec.RDMAHeader) {
		w.sendBytes(words(h.XID, 1))
		w.sendBytes(words(h.XID, 2, 8, 0, 0, 0, 0))
		w.send(codec.RDMAHeader{XID: h.XID + 99}, replyBytes(h.XID+99))
		w.send(codec.RDMAHeader{XID: h.XID}, callBytes(h.XID, procEcho))
		w.sendBytes(words(h.XID, 1, 8, 4, 16))
		w.sendBytes(words(h.XID, 1, 8, 0x78700003, 16, 0, 0))
		// All those are dropped. Linux uses a Reply chunk even for a reply as short as this.
		w.write(h.Reply[0], append(replyBytes(h.XID), words(42)...))
		h.Proc, h.Reply[0].Length, h.Writes[0][0].Length = codec.ProcNoMsg, 28, 0
		w.send(h)
	})
	require.NoError(t, err)
	require.Equal(t, words(42), call.Results)
	require.Empty(t, call.ResultData)
	require.Zero(t, c.Stats().Reconnects)
}

// memoryKinds runs a test with the caller's memory on the heap, and in a Buffer.
func memoryKinds(t *testing.T, test func(t *testing.T, r *rig, buf []byte, direct bool)) {
	t.Run("bounced", func(t *testing.T) {
		each(t, devices(), func(t *testing.T, r *rig) { test(t, r, make([]byte, 20000), false) })
	})
	t.Run("direct", func(t *testing.T) {
		each(t, devices(), func(t *testing.T, r *rig) { test(t, r, r.buffer(20000), true) })
	})
}

func TestLateWriteChangesNothing(t *testing.T) {
	for _, end := range []string{"answered", "cancelled", "closed"} {
		t.Run(end, func(t *testing.T) {
			memoryKinds(t, func(t *testing.T, r *rig, buf []byte, direct bool) {
				c, w, _ := r.rawServer(Config{})
				ctx, cancel := context.WithCancel(r.ctx())
				defer cancel()
				done := start(ctx, c, &Call{Proc: procEcho, Into: buf})
				w.greet(8)
				h, _ := w.recv()
				chunk := h.Writes[0][0]
				switch w.write(chunk, pattern(len(buf))); end {
				case "answered":
					w.send(h, replyBytes(h.XID))
					require.NoError(t, await(t, done))
					requireSame(t, pattern(len(buf)), buf, "the key did work")
				case "cancelled":
					cancel()
					require.ErrorIs(t, await(t, done), context.Canceled)
				default:
					require.NoError(t, c.Close())
					require.Error(t, await(t, done))
				}

				clear(buf)
				w.write(chunk, pattern(len(buf)))
				if end == "cancelled" && !direct { // it went to the bounce block, and costs nothing
					w.send(h, replyBytes(h.XID))
					eventually(t, "the credit is back", func() bool { return c.Stats().InFlight == 0 })
					require.Zero(t, c.Stats().Reconnects)
				} else {
					w.awaitDown()
				}
				require.True(t, bytes.Equal(make([]byte, len(buf)), buf))
			})
		})
	}
}

func TestLateReadGetsNoLaterBytes(t *testing.T) {
	memoryKinds(t, func(t *testing.T, r *rig, buf []byte, direct bool) {
		c, w, _ := r.rawServer(Config{})
		ctx, cancel := context.WithCancel(r.ctx())
		defer cancel()
		done := start(ctx, c, &Call{Proc: procEcho, Data: append(buf[:0], bytes.Repeat([]byte{1}, len(buf))...)})
		w.greet(8)
		first, _ := w.recv()
		cancel()
		require.ErrorIs(t, await(t, done), context.Canceled)
		if direct && r.auditor.Stats().Made.Windows == 0 {
			w.awaitDown() // the device could give the key to a later registration
			return
		}

		// More calls than a window has keys.
		for range 260 {
			done = start(r.ctx(), c, &Call{Proc: procEcho, Data: buf})
			h, _ := w.recv()
			require.NotEqual(t, first.Reads[0].Handle, h.Reads[0].Handle)
			w.send(codec.RDMAHeader{XID: h.XID, Credits: 8}, replyBytes(h.XID))
			require.NoError(t, await(t, done))
		}
		done = start(r.ctx(), c, &Call{Proc: procEcho, Data: append(buf[:0], bytes.Repeat([]byte{2}, len(buf))...)})
		second, _ := w.recv()
		got, _ := w.read(second.Reads[0].Segment)
		require.Equal(t, len(buf), bytes.Count(got, []byte{2}))

		got, status := w.read(first.Reads[0].Segment)
		require.Zero(t, bytes.Count(got, []byte{2}))
		require.Equal(t, direct, status != verbs.StatusOK, "a Buffer is revoked, and a bounce block stays behind")
		require.NoError(t, c.Close())
		require.Error(t, await(t, done))
	})
}

func TestChunkKeyServesOneServer(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		address := r.addr
		c, first, _ := r.rawServer(Config{})
		r.addr = strings.Replace(address, "://rpc", "://other", 1)
		other, second, _ := r.rawServer(Config{})
		start(r.ctx(), other, &Call{Proc: procEcho})
		second.recv() // a server may post nothing before its client has spoken
		done := start(r.ctx(), c, &Call{Proc: procEcho, Data: pattern(9000)})
		first.greet(8)
		h, _ := first.recv()

		got, _ := second.read(h.Reads[0].Segment)
		require.False(t, bytes.Equal(pattern(9000), got), "another server has read the chunk")
		got, _ = first.read(h.Reads[0].Segment)
		requireSame(t, pattern(9000), got)
		first.send(codec.RDMAHeader{XID: h.XID, Credits: 8}, replyBytes(h.XID))
		require.NoError(t, await(t, done))
	})
}

func TestChunkKeyKeepsToItsRange(t *testing.T) {
	all := devices()
	if !onRDMA() {
		all = append(all, memWith(soft.Personality{Name: "loose", LooseWindows: true}))
	}
	each(t, all, func(t *testing.T, r *rig) {
		buf := r.buffer(16384)
		copy(buf, pattern(len(buf)))
		c, w, _ := r.rawServer(Config{})
		done := start(r.ctx(), c, &Call{Proc: procEcho, Data: buf[:8192]})
		w.greet(8)
		h, _ := w.recv()
		behind := h.Reads[0].Segment
		behind.Offset += 8192
		got, _ := w.read(behind)
		require.False(t, bytes.Equal(buf[8192:], got), "the server has read past the chunk")
		require.ErrorIs(t, await(t, done), ErrOutcomeUnknown)
	})
}

// A server can claim to have written what it has not. The block was last used for the other server.
func TestBounceBlockShowsNothingOfAnotherServers(t *testing.T) {
	r := newRig(t, memDevice)
	first, honest, _ := r.rawServer(Config{})
	r.addr = "mem://other"
	second, liar, _ := r.rawServer(Config{})
	call := Call{Proc: procEcho, Into: make([]byte, 100000)}

	done := start(r.ctx(), first, &call)
	honest.greet(8)
	h, _ := honest.recv()
	block := h.Writes[0][0].Offset
	honest.write(h.Writes[0][0], pattern(5000))
	h.Writes[0][0].Length = 5000
	honest.send(h, replyBytes(h.XID))
	require.NoError(t, await(t, done))

	done = start(r.ctx(), second, &call)
	liar.greet(8)
	h, _ = liar.recv()
	require.Equal(t, block, h.Writes[0][0].Offset)
	liar.send(h, replyBytes(h.XID))
	require.NoError(t, await(t, done))
	requireSame(t, make([]byte, 100000), call.ResultData)
}

func TestAChunkOnABufferOutlastsItsLostLink(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		buf := r.buffer(9000)
		c, w, _ := r.rawServer(Config{})
		done := start(r.ctx(), c, &Call{Proc: procEcho, Into: buf})
		w.greet(8)
		w.recv()
		err := r.requireToOutlastTheLink(func() {
			c.Reconnect()
			if r.name == memDevice.name { // it takes a second, so once will do
				eventually(t, "the session has given the link up", func() bool { return c.Stats().InFlight == 0 })
			}
		}, func() error { return <-done })
		require.ErrorIs(t, err, ErrOutcomeUnknown)
	})
}
