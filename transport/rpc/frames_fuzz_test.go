package rpc

import (
	"context"
	"io"
	"maps"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// fuzzMemory is the MaxMemory of these targets. One call of each level fits its reserve.
const fuzzMemory = 16 << 20

// fuzzRig returns a rig that serves procTest with test.
func fuzzRig(t *testing.T, test Handler) *rig {
	r := newRig(t, streamDevice)
	r.mux = Mux{} // the rig's handlers trust their arguments
	r.mux.Handle(procEcho, echo)
	r.mux.Handle(procTest, test)
	r.mux.Handle(procBulk, func(ctx context.Context, req *Request, reply *Reply) error {
		req.Release()
		_ = req.Peer.Do(ctx, &Call{Proc: procEcho, Args: req.Data})
		return reply.WriteData(req.Data)
	})
	r.mux.Place(procBulk, func(context.Context, *Request, int) (Placement, error) { return Placement{}, nil })
	r.mux.HandleStream(procChat, chat)
	r.mux.HandleStream(procStream, func(ctx context.Context, req *Request, _ *Stream) error { return awaitEnd(ctx, req, nil) })
	return r
}

// feedInSteps writes input until w is dropped, and checks that the process allocates only in proportion to it.
func feedInSteps(t *testing.T, w tcpPeer, input []byte, step uint16, afterEach func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for p := range slices.Chunk(input, 1+int(step)) {
		if _, err := w.Write(p); err != nil {
			break
		}
		afterEach()
	}
	runtime.ReadMemStats(&after)
	const perByte = 32 << 10 // a frame of a few bytes may ask for MaxPayload, or for a buffer to write from
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(fuzzMemory+perByte*len(input)))
}

func addInputs(f *testing.F, inputs map[string][][]byte) {
	for _, why := range slices.Sorted(maps.Keys(inputs)) {
		for i, input := range inputs[why] {
			if len(input) < 1000 {
				f.Add(input, uint16(i*i*7))
			}
		}
	}
}

// fuzzServer gives a server the input of a client that begin has opened. Whatever that is, the server keeps to its
// memory, goes on serving others and leaks nothing.
func fuzzServer(f *testing.F, test Handler, begin func(tcpPeer)) {
	f.Fuzz(func(t *testing.T, input []byte, step uint16) {
		r, cfg := fuzzRig(t, test), badFramesConfig
		cfg.MaxMemory = fuzzMemory
		s, connect := r.listenOnPipes(cfg)
		w := connect()
		begin(w)
		go func() { _, _ = io.Copy(io.Discard, w) }()
		feedInSteps(t, w, input, step, func() { require.LessOrEqual(t, s.Stats().MemoryBytes, cfg.MaxMemory) })

		other := must(NewClient(connect().Conn, nil))
		defer other.Close()
		requirePlainEcho(r, other, 80000)
		require.Zero(t, s.Stats().Panics)
	})
}

func FuzzFramesToAServer(f *testing.F) {
	type h = codec.CallFrame
	addInputs(f, badClientFrames())
	f.Add(slices.Concat(
		callFrame(procEcho, h{ID: 1, Flags: codec.FlagEager, Size: 3}, 1), pieces(h{ID: 1}, []byte{2, 3}),
		callFrame(procBulk, h{ID: 2, Flags: codec.FlagEager | codec.FlagHasData | codec.FlagTakesData, Data: 2}, 1, 2),
		callFrame(procChat, h{ID: 3, Flags: codec.FlagEager | codec.FlagStream}),
		frame(h{Kind: codec.KindMessage, ID: 3, Flags: codec.FlagEager, Size: 1}, 1),
		frame(h{Kind: codec.KindMessage, ID: 3, Size: 2}), pieces(h{ID: 3}, []byte{1, 2}),
		frame(h{Kind: codec.KindCloseSend, ID: 3}),
		callFrame(procBulk, h{ID: 4, Level: 1, Flags: codec.FlagHasData, Size: 4, Data: 90000, Timeout: 1e6}),
		frame(h{Kind: codec.KindCancel, ID: 4}), frame(h{Kind: codec.KindRecall, Count: 9}),
		frame(h{Kind: codec.KindReply, ID: 1, Flags: codec.FlagCallee}),
	), uint16(4))
	fuzzServer(f, awaitEnd, tcpPeer.greet)
}

func FuzzRecordsToAServer(f *testing.F) {
	record := func(msg []byte) []byte { return append(codec.AppendMark(nil, len(msg)), msg...) }
	call := append(callBytes(1, procEcho), pattern(800)...)
	f.Add(slices.Concat(record(call), record(callBytes(2, procBulk))), uint16(2))
	f.Add(slices.Concat(words(3), call[:3], words(0), record(call[3:])), uint16(100))
	f.Add(slices.Concat(words(1<<31|90000), call), uint16(9))
	f.Add(record(rawGreeting.Append(callBytes(1, procGreeting))), uint16(0))
	// A plain client is not read while it has its fill of calls, so none may stay unanswered.
	fuzzServer(f, echo, func(tcpPeer) {})
}

// FuzzFramesToAClient has a server answer two calls and a stream with anything. They all end, and their memory is
// written only where it was offered.
func FuzzFramesToAClient(f *testing.F) {
	type h = codec.CallFrame
	const callee = codec.FlagCallee
	addInputs(f, badServerFrames())
	f.Add(slices.Concat(
		frame(h{Kind: codec.KindGrant, ID: 1, Flags: callee, Count: 5000}), frame(h{Kind: codec.KindReply, ID: 1, Flags: callee, Size: 1}, 1),
		frame(h{Kind: codec.KindReply, ID: 2, Flags: callee, Size: 1, Data: 2}, 1), pieces(h{ID: 2, Flags: callee}, []byte{2, 3}),
		frame(h{Kind: codec.KindMessage, ID: 3, Flags: callee | codec.FlagEager, Size: 1}, 1),
		callFrame(procEcho, h{ID: 1, Flags: codec.FlagEager, Size: 1}, 1), frame(h{Kind: codec.KindGoAway}),
		frame(h{Kind: codec.KindReply, ID: 3, Flags: callee, Size: 1, Status: codec.Status{Code: codec.StatusService}}, 1),
	), uint16(4))
	f.Fuzz(func(t *testing.T, input []byte, step uint16) {
		r := fuzzRig(t, awaitEnd)
		c, w := r.frameServer(Config{Callbacks: &r.mux, MaxPayload: 100000, MaxMemory: fuzzMemory})
		memory := make([]byte, 300)
		var all []<-chan error
		for _, call := range []Call{{Proc: procEcho, Args: pattern(5000)}, {Proc: procEcho, Into: memory[100:200]}} {
			all = append(all, start(r.ctx(), c, &call))
			w.await(codec.KindCall)
		}
		s := r.open(c, procChat)
		all = append(all, async(func() error { return chat(t.Context(), nil, s) }))
		go func() { _, _ = io.Copy(io.Discard, w) }()
		feedInSteps(t, w.tcpPeer, input, step, func() {})

		require.NoError(t, w.Close())
		for _, done := range all {
			_ = await(t, done) // the input decides how
		}
		require.Zero(t, c.Stats().InFlight)
		require.Equal(t, make([]byte, 200), slices.Concat(memory[:100], memory[200:]))
	})
}
