package rpc

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// These tests put a client that is not xprt in front of the server.

func TestServerGathersAndScatters(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		r.listen(Config{})
		w, data := r.rawClient(linuxData()), pattern(20001)

		// Twenty segments of odd lengths, in reverse order in memory, with and without the padding.
		for xid, padded := range []bool{false, true} {
			h := codec.RDMAHeader{XID: uint32(xid), Writes: []codec.Chunk{nil, {w.segment(0, 8)}}}
			for i, piece := range slices.Collect(slices.Chunk(data, 1001)) {
				at := (19 - i) * 1024
				h.Reads = append(h.Reads, codec.ReadSegment{Position: 48, Segment: w.segment(at, copy(w.mem[at:], piece))})
				h.Writes[0] = append(h.Writes[0], w.segment(100000+i*1111, 1111))
			}
			if padded {
				h.Reads = append(h.Reads, codec.ReadSegment{Position: 48, Segment: w.segment(90000, 3)})
			}
			clear(w.mem[90000:])
			w.send(h, callBytes(h.XID, procBulk), words(7, 20001))

			reply, body := w.recv()
			require.Equal(t, append(replyBytes(h.XID), words(7, 20001, 7)...), body)
			require.Len(t, reply.Writes[0], 20, "every segment is repeated")
			require.EqualValues(t, 20001, reply.Writes[0].Size())
			require.Equal(t, []uint32{3, 0}, []uint32{reply.Writes[0][18].Length, reply.Writes[0][19].Length})
			require.Equal(t, codec.Chunk{w.segment(0, 0)}, reply.Writes[1], "an unused chunk comes back empty")
			requireSame(t, append(data, 0, 0, 0), w.mem[100000:][:20004])
		}

		// A long call in two segments with two more Read chunks, and a long reply in two.
		base := slices.Concat(callBytes(9, procEcho), words(5001, 2, 0xabcd))
		copy(w.mem, base)
		copy(w.mem[1000:], data)
		w.send(codec.RDMAHeader{XID: 9, Proc: codec.ProcNoMsg, HasReply: true,
			Reads: []codec.ReadSegment{
				{Segment: w.segment(0, 13)}, {Segment: w.segment(13, len(base)-13)},
				{Position: 44, Segment: w.segment(1000, 5001)}, {Position: 44 + 5004 + 4, Segment: w.segment(1000, 2)},
			},
			Reply: codec.Chunk{w.segment(200000, 100), w.segment(200100, 50000)},
		})
		reply, _ := w.recv()
		require.Equal(t, codec.ProcNoMsg, reply.Proc)
		requireSame(t, slices.Concat(replyBytes(9), opaque(data[:5001]), opaque(data[:2]), words(0xabcd)), w.mem[200000:][:reply.Reply.Size()])
	})
}

func TestServerTakesReadChunksInAnyOrder(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		r.listen(Config{})
		w := r.rawClient(linuxData())
		base := append(callBytes(1, procEcho), words(8, 4)...)
		copy(w.mem, base)
		copy(w.mem[100:], "2222....11113333")
		w.send(codec.RDMAHeader{XID: 1, Proc: codec.ProcNoMsg, Reads: []codec.ReadSegment{
			{Position: 56, Segment: w.segment(112, 4)},
			{Position: 44, Segment: w.segment(108, 4)},
			{Segment: w.segment(0, len(base))},
			{Position: 44, Segment: w.segment(100, 4)},
		}})
		_, body := w.recv()
		require.Equal(t, slices.Concat(replyBytes(1), opaque([]byte("11112222")), opaque([]byte("3333"))), body)
	})
}

func TestServerRefusesBadCalls(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		r.listen(Config{Credits: 8})
		w, null := r.rawClient(linuxData()), callBytes(5, Proc{testProgram, 1, 0})
		header := func(h codec.RDMAHeader, body ...[]byte) []byte {
			h.XID, h.Version = 5, 1
			return append(h.Append(nil), slices.Concat(body...)...)
		}
		reads := func(position, length uint32, n int) codec.RDMAHeader {
			return codec.RDMAHeader{Reads: slices.Repeat([]codec.ReadSegment{{Position: position, Segment: codec.Segment{Length: length}}}, n)}
		}
		backwards := reads(40, 8, 2)
		backwards.Reads[1].Position = 36
		small := codec.Chunk{w.segment(0, 100)}

		for name, msg := range map[string][]byte{
			"unknown procedure":     words(5, 1, 1, 9, 0, 0, 0),
			"retired procedure":     words(5, 1, 1, 2, 0, 0, 0),
			"an extension":          append(words(5, 1, 1, 0x78700001, 0, 1, 0, 0, 0, 0), null...),
			"cut short":             words(5, 1, 1, 0, 1, 0, 0),
			"4 billion segments":    words(5, 1, 1, 0, 0, 1, 1<<32-1, 0, 0),
			"no call":               header(codec.RDMAHeader{}),
			"no chunk":              header(codec.RDMAHeader{Proc: codec.ProcNoMsg}, null),
			"two XIDs":              header(codec.RDMAHeader{}, callBytes(6, procEcho)),
			"odd position":          header(reads(41, 8, 1), null),
			"position past the end": header(reads(44, 8, 1), null),
			"position zero inline":  header(reads(0, 8, 1), null),
			"chunks that overlap":   header(backwards, null),
			"a chunk in the header": header(reads(36, 8, 1), null),
			"400 GiB":               header(reads(40, 1<<32-1, 100), null),
			"no Reply chunk":        header(codec.RDMAHeader{}, callBytes(5, procFill), words(5000)),
			"small Reply chunk":     header(codec.RDMAHeader{HasReply: true, Reply: small}, callBytes(5, procFill), words(5000)),
			"small Write chunk":     header(codec.RDMAHeader{Writes: []codec.Chunk{small}}, callBytes(5, procFill), words(101)),
		} {
			w.sendBytes(msg)
			require.Equal(t, words(5, 1, 8, 4, 2), w.recvBytes(), name)
		}
		require.Less(t, region.Mapped(), int64(1<<20), "nothing was allocated for what was refused")
		require.True(t, bytes.Equal(make([]byte, 100), w.mem[:100]), "a chunk that is too small is left alone")

		w.sendBytes(words(5, 2, 1, 0, 0, 0, 0))
		require.Equal(t, words(5, 2, 8, 4, 1, 1, 1), w.recvBytes(), "ERR_VERS")

		for name, c := range map[string]struct{ call, reply []byte }{
			"RPC version 3":  {words(5, 0, 3), words(5, 1, 1, 0, 2, 2)},
			"RPCSEC_GSS":     {words(5, 0, 2, testProgram, 1, 0, 6, 0, 0, 0), words(5, 1, 1, 1, 2)},
			"empty AUTH_SYS": {words(5, 0, 2, testProgram, 1, 0, 1, 0, 0, 0), words(5, 1, 1, 1, 1)},
			"a panic":        {callBytes(5, procBulk), words(5, 1, 0, 0, 0, 5)},
		} {
			w.sendBytes(header(codec.RDMAHeader{}, c.call))
			_, body := w.recv()
			require.Equal(t, c.reply, body, name)
		}

		// A runt, an error and RDMA_DONE are not answered, and the link works on.
		w.sendBytes(words(5, 1))
		w.sendBytes(words(5, 1, 1, 4, 1, 1, 1))
		w.sendBytes(words(5, 1, 1, 3, 0, 0, 0))
		w.sendBytes(header(codec.RDMAHeader{Credits: 1<<32 - 1}, null))
		require.Equal(t, append(words(5, 1, 8, 0, 0, 0, 0), replyBytes(5)...), w.recvBytes())
	})
}

func TestServerWithoutPrivateData(t *testing.T) {
	r := newRig(t, memDevice)
	r.listen(Config{})
	w := r.rawClient(nil)
	for size, proc := range map[uint32]codec.RDMAProc{948: codec.ProcMsg, 949: codec.ProcNoMsg} {
		w.send(codec.RDMAHeader{XID: 1, HasReply: true, Reply: codec.Chunk{w.segment(0, 2000)}}, callBytes(1, procFill), words(size))
		h, _ := w.recv()
		require.Equal(t, proc, h.Proc, "the threshold is 1 KiB")
	}
}

func TestServerDropsAClientThatIgnoresCredits(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	r.listen(Config{Credits: 4})
	w := r.rawClient(linuxData())
	for xid := range uint32(8) {
		w.send(codec.RDMAHeader{XID: xid}, callBytes(xid, procTest))
		await(t, g.entered)
	}
	w.send(codec.RDMAHeader{XID: 8}, callBytes(8, procTest))
	w.awaitDown()
	require.Empty(t, g.entered)
	require.NoError(t, count(r.ctx(), r.dial(Config{}), 1, 0))
}

func TestStalledTransferLosesItsLink(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, 50*time.Millisecond
		g := r.gate(func(_ context.Context, _ *Request, reply *Reply) error { return reply.WriteData(pattern(9000)) })
		s := r.listen(Config{})
		w := r.rawClient(linuxData())
		w.send(codec.RDMAHeader{XID: 1, Writes: []codec.Chunk{{w.segment(0, 9000)}}}, callBytes(1, procTest))
		await(t, g.entered)
		r.faults.BlackHoleLinks()
		g.open()
		eventually(t, "the client is dropped", func() bool { return s.Stats().Clients == 0 })
	})
}

// countProbes counts the empty Writes that are posted, but for a drain's sentinels.
func countProbes(r *rig) *atomic.Int32 {
	probes := new(atomic.Int32)
	r.faults.SetHook(func(call verbstest.Call) error {
		for _, wr := range call.Sends {
			if wr.Op == verbs.OpWrite && len(wr.Buf) == 0 && wr.Flags&verbs.SendSentinel == 0 {
				probes.Inc()
			}
		}
		return nil
	})
	return probes
}

func TestIdleForeignClientKeepsItsLink(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		r.links.KeepAlive, r.links.PeerTimeout = 2*time.Millisecond, waitLimit
		probes := countProbes(r)
		r.listen(Config{})
		w := r.rawClient(linuxData())
		for xid := range uint32(2) {
			w.send(codec.RDMAHeader{XID: xid}, callBytes(xid, procEcho))
			_, body := w.recv()
			require.Equal(t, replyBytes(xid), body)
			before := probes.Load()
			eventually(t, "more probes than the client has receives", func() bool { return probes.Load() > before+rawDepth })
		}
		w.requireSilence()
	})
}

func TestNoProbeGoesAheadOfTheAccept(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.KeepAlive, r.links.PeerTimeout = 2*time.Millisecond, waitLimit
	r.faults.SetHook(func(call verbstest.Call) error {
		if call.Name == "Endpoint.Accept" {
			time.Sleep(20 * r.links.KeepAlive)
		}
		return nil
	})
	r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procEcho))
	_, body := w.recv()
	require.Equal(t, replyBytes(1), body)
}

func TestVanishedForeignClientLosesItsLink(t *testing.T) {
	for name, calls := range map[string]uint32{"before any call": 0, "after a call": 1} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
				r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, 300*time.Millisecond
				r.links.HandshakeTimeout = time.Second
				s := r.listen(Config{})
				w := r.rawClient(linuxData())
				for xid := range calls {
					w.send(codec.RDMAHeader{XID: xid}, callBytes(xid, procEcho))
					w.recv()
				}
				eventually(t, "the client is known", func() bool { return s.Stats().Clients == 1 })
				eventually(t, "the client is dropped", func() bool {
					r.faults.BlackHoleLinks() // the server's end counts only once Accept has returned
					return s.Stats().Clients == 0
				})
			})
		})
	}
}

// The service's own memory is not charged, but the blocks that it is copied through are.
func TestBlocksOfAStalledForeignClientStayWithinMaxMemory(t *testing.T) {
	const size, calls, limit = 1 << 20, 32, 8 << 20
	for _, way := range []string{"lent", "placed"} {
		t.Run(way, func(t *testing.T) {
			r := newRig(t, memDevice)
			entered, stalled := make(chan struct{}, calls), make(chan struct{})
			own := func(ctx context.Context) []byte {
				entered <- struct{}{}
				select {
				case <-stalled:
				case <-ctx.Done():
				}
				return make([]byte, size)
			}
			r.mux.Handle(procTest, func(ctx context.Context, _ *Request, reply *Reply) error { return reply.Lend(own(ctx), nil) })
			h := codec.RDMAHeader{Writes: []codec.Chunk{{{Length: size}}}}
			if way == "placed" {
				r.mux.Place(procTest, func(ctx context.Context, _ *Request, _ int) (Placement, error) { return Placement{Into: own(ctx)}, nil })
				h = codec.RDMAHeader{Reads: []codec.ReadSegment{{Position: 44, Segment: codec.Segment{Length: size}}}}
			}
			s := r.listen(Config{MaxPayload: size, MaxMemory: limit})
			w := r.rawClient(linuxData())
			for h.XID = range uint32(calls) {
				w.send(h, callBytes(h.XID, procTest), words(size))
				await(t, entered)
			}
			r.faults.BlackHoleLinks()
			close(stalled)
			eventually(t, "each call has a block or waits", func() bool { return s.Stats().Waiting+int(region.Mapped()/size) >= calls })
			require.LessOrEqual(t, region.Mapped(), int64(limit), "the blocks are over MaxMemory")
		})
	}
}
