package rpc

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func TestACallThatIsGivenUpHalfSentStopsThere(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.frameServer(Config{})
	ctx, cancel := context.WithCancel(r.ctx())
	data := pattern(manyPieces)
	done := start(ctx, c, &Call{Proc: procEcho, Data: data})
	id := w.await(codec.KindCall).ID
	w.put(frame(codec.CallFrame{Kind: codec.KindGrant, Flags: codec.FlagCallee, ID: id, Count: manyPieces}))
	_, got := w.next()

	cancel()
	require.ErrorIs(t, await(t, done), context.Canceled)
	clear(data)
	piecesUntil := func(kind codec.CallKind) {
		for f, piece := w.next(); f.Kind != kind; f, piece = w.next() {
			got = append(got, piece...)
		}
	}
	piecesUntil(codec.KindCancel)
	later := start(r.ctx(), c, &Call{Proc: procEcho})
	piecesUntil(codec.KindCall)
	require.NoError(t, w.Close())
	require.ErrorIs(t, await(t, later), ErrOutcomeUnknown)
	requireSame(t, pattern(manyPieces)[:len(got)], got, "the caller's memory was read after its return")
	require.Less(t, len(got), manyPieces)
}

func TestAReplyStopsLandingWhenItsCallIsGivenUp(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.frameServer(Config{})
	for _, bulk := range []bool{false, true} {
		ctx, cancel := context.WithCancel(r.ctx())
		memory := make([]byte, manyPieces)
		call, reply := Call{Proc: procEcho, Results: memory}, codec.CallFrame{Kind: codec.KindReply, Size: manyPieces}
		if bulk {
			call.Results, call.Into, reply.Size, reply.Data = nil, memory, 0, manyPieces
		}
		done := start(ctx, c, &call)
		reply.ID, reply.Flags = w.await(codec.KindCall).ID, codec.FlagCallee
		frames := append(frame(reply), pieces(reply, pattern(manyPieces))...)
		w.put(frames[:manyPieces/2])
		w.put(frames[manyPieces/2:][:1]) // the client has taken the first half when it reads this

		cancel()
		require.ErrorIs(t, await(t, done), context.Canceled)
		requireSame(t, pattern(manyPieces)[:1000], memory[:1000], "it lands as it arrives")
		clear(memory)
		w.put(frames[manyPieces/2+1:])
		eventually(t, "the credit is back", func() bool { return c.Stats().InFlight == 0 })
		requireSame(t, make([]byte, manyPieces), memory, "the caller's memory was written after its return")
	}
}

func TestCutPayloadReachesNoHandler(t *testing.T) {
	r := newRig(t, streamDevice)
	r.listen(Config{})
	w, id := r.frameClient(), uint32(0)
	// cut sends the start of a call, and then gives it up.
	cut := func(call, cancel codec.CallFlags, timeout time.Duration) {
		id++
		w.put(callFrame(procEcho, codec.CallFrame{ID: id, Flags: call, Size: 5000, Timeout: uint64(timeout)}))
		if call == 0 {
			w.await(codec.KindGrant)
		}
		w.put(pieces(codec.CallFrame{ID: id}, pattern(4999)), frame(codec.CallFrame{Kind: codec.KindCancel, ID: id, Flags: cancel}))
		status := w.await(codec.KindReply).Status.Code
		require.Zero(t, r.server.Stats().Calls, "a handler got a payload that was cut")
		require.Equal(t, codec.StatusCancelled, status)
	}
	cut(codec.FlagEager, 0, 0)
	cut(codec.FlagEager, codec.FlagExpired, time.Hour) // by the server's clock there is time left
	cut(0, 0, 0)

	w.put(callFrame(procEcho, codec.CallFrame{ID: 10, Size: 5000}))
	w.await(codec.KindGrant)
	w.put(pieces(codec.CallFrame{ID: 10}, pattern(4999)), callFrame(procEcho, codec.CallFrame{ID: 11, Flags: codec.FlagEager, Size: 2}, 1))
	require.NoError(t, w.Close())
	require.NoError(t, r.server.Shutdown(r.ctx()))
	require.Zero(t, r.server.Stats().Calls, "a handler got a payload that was cut")
}

func TestAGrantMayCrossTheEndOfItsStream(t *testing.T) {
	r := newRig(t, streamDevice)
	streams := make(chan *Stream, 1)
	r.mux.HandleStream(procStream, func(_ context.Context, _ *Request, s *Stream) error {
		streams <- s
		_ = s.Send(pattern(5000))
		return nil
	})
	s, connect := r.listenOnPipes(Config{})
	w := framePeer{connect()}
	w.greet()
	w.put(callFrame(procStream, codec.CallFrame{ID: 1, Flags: codec.FlagStream | codec.FlagEager}))
	require.EqualValues(t, codec.KindMessage, w.read(1)[0]) // the rest of it holds the reply up

	require.NoError(t, await(t, streams).Close())
	eventually(t, "the handler has returned", func() bool { return s.Stats().Running == 0 })
	w.put(frame(codec.CallFrame{Kind: codec.KindGrant, ID: 1, Count: 5000}))
	w.put(frame(codec.CallFrame{Kind: codec.KindAllow})) // the server has taken the grant when it reads this
	w.read(codec.KindMessage.HeaderSize() - 1)
	require.Equal(t, codec.Success, w.await(codec.KindReply).Status.Code)
}

func TestAStreamsErrorDoesNotPassForTheMessageThatWaitedForRoom(t *testing.T) {
	const text = "the disk is full"
	r := newRig(t, streamDevice)
	c, w := r.frameServer(Config{MaxMemory: 1}) // so one message at a time has room
	announce := func() (codec.CallFrame, <-chan error) {
		done := async(func() error {
			s := must(c.Open(r.ctx(), &Call{Proc: procStream}))
			defer s.Close()
			_, err := s.Recv(nil)
			return err
		})
		f := codec.CallFrame{Kind: codec.KindMessage, Flags: codec.FlagCallee, ID: w.await(codec.KindCall).ID, Size: uint32(len(text))}
		w.put(frame(f))
		return f, done
	}
	waiting := func() int {
		_, n := c.service.quota.Usage()
		return n
	}
	first, received := announce()
	w.await(codec.KindGrant)
	second, failed := announce()
	eventually(t, "the second message waits for room", func() bool { return waiting() == 1 })

	second.Kind, second.Status.Code = codec.KindReply, codec.StatusService
	w.put(frame(second), pieces(first, pattern(len(text))))
	require.NoError(t, await(t, received))
	eventually(t, "the second gives its room back", func() bool {
		used, _ := c.service.quota.Usage()
		return used == 0
	})
	w.put(pieces(second, []byte(text)))
	require.ErrorContains(t, await(t, failed), text)
}
