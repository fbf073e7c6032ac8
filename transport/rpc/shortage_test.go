package rpc

import (
	"context"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

// failMappings makes the mapping of new blocks fail, but for as many as the counter that it returns
// allows. Call it before newRig, so that it is undone after the rig has ended.
func failMappings(t *testing.T) *atomic.Int32 {
	allowed := new(atomic.Int32)
	region.MapBlock = func(size int) ([]byte, error) {
		if allowed.Dec() < 0 {
			return nil, syscall.ENOMEM
		}
		return mem.Map(size)
	}
	t.Cleanup(func() { region.MapBlock = mem.Map })
	return allowed
}

// limitPinning gives the process a budget of limit bytes. Call it before newRig.
func limitPinning(t *testing.T, limit int64) {
	before := mem.Process
	mem.Process = mem.NewBudget(limit)
	t.Cleanup(func() { mem.Process = before })
}

func TestFailedMappingIsNotTheLimitAndCostsNoLink(t *testing.T) {
	allowed := failMappings(t)
	r := newRig(t, foreign(memDevice))
	c, ctx := r.start(), r.ctx()
	err := countForeign(ctx, c, 1, 9000, false)
	require.ErrorIs(t, err, syscall.ENOMEM)
	require.ErrorIs(t, err, ErrNotSent)
	require.ErrorContains(t, err, "out of memory")
	require.NotErrorIs(t, err, transport.ErrMemoryLimit)

	allowed.Store(100)
	require.NoError(t, countForeign(ctx, c, 1, 9000, false))
	require.Zero(t, c.Stats().Reconnects)
}

// foreignTransfers has a call that the server must read size bytes for, and one that it must write
// as many for.
var foreignTransfers = map[string]func(w *raw, size int){
	"Read": func(w *raw, size int) {
		reads := []codec.ReadSegment{{Position: 48, Segment: w.segment(0, size)}}
		w.send(codec.RDMAHeader{XID: 1, Reads: reads}, callBytes(1, procBulk), words(7, uint32(size)))
	},
	"Write": func(w *raw, size int) {
		w.send(codec.RDMAHeader{XID: 1, Writes: []codec.Chunk{{w.segment(0, size)}}}, callBytes(1, procFill), words(uint32(size)))
	},
}

func TestForeignClientResendsAfterAShortage(t *testing.T) {
	const limit = 1 << 20
	for name, call := range foreignTransfers {
		t.Run(name, func(t *testing.T) {
			limitPinning(t, limit)
			inVirtualTime(t, memWith(soft.Personality{Name: "pinned", Pinned: true}), func(t *testing.T, r *rig) {
				r.listen(Config{})
				w := r.rawClient(linuxData())

				rest := int(limit - mem.Process.Used())
				require.NoError(t, mem.Process.Take(rest))
				call(w, 1000)
				eventually(t, "an answer, or the link's end", func() bool { w.poll(); return len(w.down)+len(w.inbox) > 0 })
				require.Empty(t, w.inbox)

				mem.Process.Release(rest)
				w = r.rawClient(linuxData())
				call(w, 1000)
				h, _ := w.recv()
				require.Equal(t, codec.ProcMsg, h.Proc)
			})
		})
	}
}

func TestForeignClientResendsAfterAFailedMapping(t *testing.T) {
	failMappings(t)
	r := newRig(t, memDevice)
	r.listen(Config{})
	w := r.rawClient(linuxData())
	foreignTransfers["Read"](w, 1000)
	eventually(t, "an answer, or the link's end", func() bool { w.poll(); return len(w.down)+len(w.inbox) > 0 })
	require.Empty(t, w.inbox)
}

func TestServersTransfersNeedRoomForOnePieceOnly(t *testing.T) {
	const limit = 1 << 20
	for name, call := range foreignTransfers {
		t.Run(name, func(t *testing.T) {
			limitPinning(t, limit)
			r := newRig(t, memWith(soft.Personality{Name: "pinned", Pinned: true}))
			r.mux = Mux{}
			r.mux.Handle(procBulk, func(context.Context, *Request, *Reply) error { return nil })
			r.mux.Handle(procFill, func(_ context.Context, _ *Request, reply *Reply) error { return reply.WriteData(pattern(rawMemory)) })
			r.listen(Config{})
			w := r.rawClient(linuxData())
			rest := int(limit-mem.Process.Used()) - rawMemory/4
			require.NoError(t, mem.Process.Take(rest))
			defer mem.Process.Release(rest)
			call(w, rawMemory)
			h, body := w.recv()
			require.Equal(t, codec.ProcMsg, h.Proc)
			require.Equal(t, replyBytes(1), body[:len(replyBytes(1))])
		})
	}
}
