package rpc

import (
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// These tests are about which completion may speak for a transfer.

// overtaking runs a test on the real device, or else on ones that complete later requests ahead of a
// Read. Those break the rules of package verbs, so what the auditor says of them is ignored.
func overtaking(t *testing.T, test func(*testing.T, *rig)) {
	if onRDMA() {
		each(t, allForeign(devices()), test)
		return
	}
	p := soft.Personality{Name: "overtaking", OvertakenReads: true, NoWindows: true}
	for _, d := range allForeign([]device{memWith(p), tcpWith(p)}) {
		t.Run(d.name, func(t *testing.T) { test(t, newRigWith(t, d, verbstest.Audit)) })
	}
}

func TestOvertakenReadsKeepTheirBytes(t *testing.T) {
	overtaking(t, func(t *testing.T, r *rig) {
		c, ctx := r.start(), r.ctx()
		var callers sync.WaitGroup
		for caller := range uint32(8) {
			callers.Go(func() {
				for i := range uint32(scaled(40, 10)) {
					assert.NoError(t, countForeign(ctx, c, caller*1000+i, 64<<10, false))
				}
			})
		}
		callers.Wait()
		require.Zero(t, c.Stats().Reconnects)
	})
}

// Each call has more Reads than the send queue holds, and other calls' replies come between them.
func TestCallsWithSeveralReadsKeepTheirBytes(t *testing.T) {
	const calls, pieces, piece = 4, 6, 5000
	const size = pieces * piece
	overtaking(t, func(t *testing.T, r *rig) {
		r.links.SendDepth = 4
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			data, _, _ := Opaque(req.Args)
			assert.True(t, slices.Equal(seeded(req.XID, size), data), "call %d ran on other bytes", req.XID)
			return reply.WriteData(data)
		})
		r.listen(Config{})
		w := r.rawClient(linuxData())
		place := func(xid uint32) int { return int(xid%calls) * 2 * size }
		for first := uint32(0); first < 10*calls; first += calls {
			for xid := first; xid < first+calls; xid++ {
				h := codec.RDMAHeader{XID: xid, Writes: make([]codec.Chunk, 1)}
				copy(w.mem[place(xid):], seeded(xid, size))
				for at := place(xid); at < place(xid)+size; at += piece {
					h.Reads = append(h.Reads, codec.ReadSegment{Position: 44, Segment: w.segment(at, piece)})
					h.Writes[0] = append(h.Writes[0], w.segment(at+size, piece))
				}
				w.send(h, callBytes(xid, procTest), words(size))
			}
			for range calls {
				h, _ := w.recv()
				requireSame(t, seeded(h.XID, size), w.mem[place(h.XID)+size:][:size])
			}
		}
	})
}

func TestEveryReadAndWriteIsSignalled(t *testing.T) {
	r := newRig(t, memDevice)
	r.faults.SetHook(func(call verbstest.Call) error {
		for _, wr := range call.Sends {
			if wr.Op == verbs.OpRead || wr.Op == verbs.OpWrite {
				assert.NotZero(t, wr.Flags&verbs.SendSignaled, "opcode %d", wr.Op)
			}
		}
		return nil
	})
	r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{
		XID:    1,
		Reads:  []codec.ReadSegment{{Position: 48, Segment: w.segment(0, 5000)}, {Position: 48, Segment: w.segment(5000, 5000)}},
		Writes: []codec.Chunk{{w.segment(10000, 5000), w.segment(15000, 5000)}},
	}, callBytes(1, procBulk), words(7, 10000))
	h, _ := w.recv()
	require.EqualValues(t, 10000, h.Writes[0].Size())
}
