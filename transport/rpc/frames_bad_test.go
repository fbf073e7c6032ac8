package rpc

import (
	"context"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/transport"
)

// badFramesConfig is the server that badClientFrames are too much for.
var badFramesConfig = Config{Credits: 2, MaxStreams: 1, MaxPayload: 100000}

// badClientFrames returns input that breaks one rule each, by what the server says of it. Calls to procTest and
// procStream must stay unanswered.
func badClientFrames() map[string][][]byte {
	type f = codec.CallFrame
	const eager = codec.FlagEager
	call := func(id uint32) []byte { return callFrame(procTest, f{ID: id, Flags: eager}) }
	stream := func(id uint32) []byte { return callFrame(procStream, f{ID: id, Flags: eager | codec.FlagStream}) }
	signal := func(kind codec.CallKind, count uint32) []byte { return frame(f{Kind: kind, ID: 1, Count: count}) }
	message := func(size uint32, flags codec.CallFlags, carried ...byte) []byte {
		return frame(f{Kind: codec.KindMessage, ID: 1, Size: size, Flags: flags}, carried...)
	}
	full := func(id uint32) []byte {
		return callFrame(procTest, f{ID: id, Level: uint8(id), Flags: eager, Size: 65536})
	}
	join := slices.Concat[[]byte]
	return map[string][][]byte{
		"unknown kind": {{0}, {99}},
		"carries":      {frame(f{Kind: codec.KindCancel}, 1), frame(f{Kind: codec.KindPiece}, pattern(codec.MaxPiece+1)...)},
		"out of range": {
			callFrame(procTest, f{Prefix: codec.MaxPrefix + 1}), callFrame(procTest, f{Size: 1 << 31, Data: 1 << 31}),
			signal(codec.KindAllow, codec.MaxCount), signal(codec.KindReturn, 1<<20),
		},
		"out of turn": {
			join(call(1), call(1)), signal(codec.KindGoAway, 0), join(call(1), message(0, eager)),
			join(stream(1), signal(codec.KindCloseSend, 0), message(0, eager)),
			join(stream(1), message(9, eager), message(9, eager)),
			join(stream(1), message(9, eager), signal(codec.KindCloseSend, 0)),
			join(stream(1), signal(codec.KindConsumed, 1)),
			join(callFrame(procStream, f{ID: 1, Flags: eager | codec.FlagStream, Size: 9}), message(0, eager)),
		},
		"cannot be":         {callFrame(procTest, f{Level: quota.Levels}), callFrame(procTest, f{Data: 1})},
		"over the limit":    {callFrame(procTest, f{Size: 100001})},
		"calls in progress": {join(call(1), call(2), call(3)), join(stream(1), stream(2))},
		"without a grant":   {callFrame(procTest, f{Flags: eager, Size: quota.Small + 1}), join(full(1), full(2), full(3))},
		"has room for": {
			callFrame(procTest, f{Flags: eager, Size: 1}, 1, 2), callFrame(procTest, f{Size: 9}, 1),
			join(call(1), pieces(f{ID: 1}, []byte{1})), join(stream(1), message(1, eager, 1, 2)),
		},
		"overruns":      {join(stream(1), message(100001, 0)), join(stream(1), slices.Repeat(message(0, 0), 2000))},
		"has no stream": {join(call(1), signal(codec.KindCloseSend, 0))},
		"no call waits": {frame(f{Kind: codec.KindReply, ID: 1, Flags: codec.FlagCallee})},
		"go-away":       {signal(codec.KindLastCall, 0)},
	}
}

func awaitEnd(ctx context.Context, _ *Request, _ *Reply) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestBadFrameEndsThatClientAlone(t *testing.T) {
	r := newRig(t, streamDevice)
	peers := r.notePeers()
	r.mux.Handle(procTest, awaitEnd)
	r.mux.HandleStream(procStream, func(ctx context.Context, _ *Request, _ *Stream) error { return awaitEnd(ctx, nil, nil) })
	r.mux.HandleStream(procChat, chat)
	r.listen(badFramesConfig)
	bystander := r.open(r.dial(Config{}), procChat)
	await(t, peers)
	idle := r.server.Stats().MemoryBytes
	for why, inputs := range badClientFrames() {
		for i, input := range inputs {
			w, peer := r.frameClient(), await(t, peers)
			_, _ = w.Write(input) // the server may hang up first
			w.requireDropped()
			await(t, peer.Context().Done())
			require.ErrorIs(t, context.Cause(peer.Context()), codec.ErrMalformed, "%s %d", why, i)
			require.ErrorContains(t, context.Cause(peer.Context()), why, i)
			requireEcho(t, bystander, pattern(i))
		}
	}
	eventually(t, "their memory is free", func() bool { return r.server.Stats().MemoryBytes == idle })
}

func TestClientThatAsksAndNeverReadsIsDropped(t *testing.T) {
	r := newRig(t, streamDevice)
	peers := r.notePeers()
	_, connect := r.listenOnPipes(badFramesConfig)
	w := connect()
	w.greet()
	peer := await(t, peers)
	_, _ = w.Write(slices.Repeat(frame(codec.CallFrame{Kind: codec.KindRecall}), 20000)) // the server may hang up first
	await(t, peer.Context().Done())
	require.ErrorContains(t, context.Cause(peer.Context()), "does not read")
}

// Those that the allowance does not cover wait for no grant, so a client may send a window of them before it reads.
func TestEmptyMessagesAreNoReasonToDropAClient(t *testing.T) {
	r := newRig(t, streamDevice)
	r.holdStreams()
	_, connect := r.listenOnPipes(badFramesConfig)
	w := framePeer{connect()}
	w.greet()
	w.put(callFrame(procStream, codec.CallFrame{ID: 1, Flags: codec.FlagEager | codec.FlagStream}),
		slices.Repeat(frame(codec.CallFrame{Kind: codec.KindMessage, ID: 1}), 1500),
		callFrame(procEcho, codec.CallFrame{ID: 2, Flags: codec.FlagEager}))
	require.EqualValues(t, 2, w.await(codec.KindReply).ID)
}

// badServerFrames is as badClientFrames, for a client that serves no callbacks and has announced its first call.
func badServerFrames() map[string][][]byte {
	type f = codec.CallFrame
	const callee = codec.FlagCallee
	reply := func(size, data uint32, carried ...byte) []byte {
		return frame(f{Kind: codec.KindReply, ID: 1, Flags: callee, Size: size, Data: data}, carried...)
	}
	grant := func(count uint32) []byte { return frame(f{Kind: codec.KindGrant, ID: 1, Flags: callee, Count: count}) }
	away := frame(f{Kind: codec.KindGoAway})
	join := slices.Concat[[]byte]
	return map[string][][]byte{
		"no call waits":  {frame(f{Kind: codec.KindReply, ID: 2, Flags: callee})},
		"over the limit": {reply(2<<20, 0)},
		"not asked for":  {reply(0, 1)},
		"second reply":   {join(reply(9, 0), reply(0, 0))},
		"has room for":   {reply(1, 0, 1, 2), pieces(f{ID: 1, Flags: callee}, []byte{1})},
		"go-away":        {frame(f{Kind: codec.KindLastCall})},
		"out of turn": {
			grant(0), grant(manyPieces + 1), join(grant(9), grant(9)), join(away, away), callFrame(procEcho, f{}),
			frame(f{Kind: codec.KindMessage, ID: 1, Flags: callee}),
		},
	}
}

func TestBadFrameFromAServerFailsItsCalls(t *testing.T) {
	r := newRig(t, streamDevice)
	data := pattern(manyPieces)
	for why, inputs := range badServerFrames() {
		for i, input := range inputs {
			c, w := r.frameServer(Config{})
			done := start(r.ctx(), c, &Call{Proc: procEcho, Data: data})
			require.EqualValues(t, 1, w.await(codec.KindCall).ID)
			w.put(input)
			err := await(t, done)
			require.ErrorIs(t, err, ErrOutcomeUnknown, "%s %d", why, i)
			require.ErrorIs(t, err, codec.ErrMalformed)
			require.ErrorContains(t, err, why, i)
			w.requireDropped()
		}
	}
}

func TestGreetingOfAnotherVersion(t *testing.T) {
	r := newRig(t, streamDevice)
	for _, version := range []uint32{0x1b, codec.CallsVersion + 1} {
		other := words(64, 1<<20, 0, version) // all that versions have in common

		server, connect := r.listenOnPipes(Config{})
		w := connect()
		w.send(append(callBytes(1, procGreeting), other...))
		require.EqualValues(t, codec.CallsVersion, must(codec.ParseGreeting(w.recv()[24:])).Version, "the client learns why")
		w.requireDropped()
		require.EqualValues(t, 1, server.Stats().Refused)

		near, far := net.Pipe()
		made := async(func() error {
			_, err := NewClient(near, nil)
			return err
		})
		w = tcpPeer{t, far}
		w.send(append(replyBytes(word(w.recv(), 0)), other...))
		require.ErrorIs(t, await(t, made), transport.ErrVersion)
		w.requireDropped()
	}
}
