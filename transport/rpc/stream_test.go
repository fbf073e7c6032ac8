package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

var (
	procChat   = Proc{testProgram, 1, 20} // a stream that sends each message back
	procStream = Proc{testProgram, 1, 21} // the test's own stream
)

func chat(_ context.Context, _ *Request, s *Stream) error {
	return eachMessage(s, s.Send)
}

// eachMessage passes the messages of s to take, and returns nil after a clean end.
func eachMessage(s *Stream, take func([]byte) error) (err error) {
	var msg []byte
	for err == nil {
		if msg, err = s.Recv(msg); errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = take(msg)
		}
	}
	return err
}

func (r *rig) open(c *Client, proc Proc) *Stream {
	r.t.Helper()
	s, err := c.Open(r.ctx(), &Call{Proc: proc})
	require.NoError(r.t, err)
	return s
}

// A heldStream is one whose handler leaves all to the test.
type heldStream struct {
	*Stream
	ctx    context.Context
	result chan<- error // what the handler is to return
}

// holdStreams registers procStream. Its handler returns when it is told to, or its context ends.
func (r *rig) holdStreams() <-chan heldStream {
	held := make(chan heldStream, 64)
	r.mux.HandleStream(procStream, func(ctx context.Context, _ *Request, s *Stream) error {
		result := make(chan error, 1)
		held <- heldStream{s, ctx, result}
		select {
		case err := <-result:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	return held
}

func requireMessage(t testing.TB, s *Stream, want []byte) {
	t.Helper()
	got, err := s.Recv(nil)
	require.NoError(t, err)
	requireSame(t, want, got)
}

func recvError(s *Stream) error {
	_, err := s.Recv(nil)
	return err
}

func requireEcho(t testing.TB, s *Stream, msg []byte) {
	t.Helper()
	require.NoError(t, s.Send(msg))
	requireMessage(t, s, msg)
}

func messageSizes() []int {
	return []int{0, 1, 0, 0, 1000, 65536, quota.Small - 160, quota.Small, 70, scaled(3<<20, 300<<10) + 1, 0, 300000, 5}
}

func sendEverySize(s *Stream) error {
	for i, size := range messageSizes() {
		msg := seeded(uint32(i), size)
		if err := s.Send(msg); err != nil {
			return err
		}
		clear(msg) // Send needs it no more
	}
	return s.CloseSend()
}

// requireEverySize keeps all the messages until the end, to see that none is overwritten.
func requireEverySize(t *testing.T, s *Stream) {
	var got [][]byte
	for i := range messageSizes() {
		msg, err := s.Recv(make([]byte, i%2*400000))
		require.NoError(t, err)
		got = append(got, msg)
	}
	for i, size := range messageSizes() {
		requireSame(t, seeded(uint32(i), size), got[i], i)
	}
}

func TestMessagesOfEverySizeEitherWay(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		held := r.holdStreams()
		c := r.start()
		for _, way := range []struct{ up, down bool }{{up: true}, {down: true}, {up: true, down: true}} {
			caller, handler := r.open(c, procStream), await(t, held)
			var sent []<-chan error
			if way.up {
				sent = append(sent, async(func() error { return sendEverySize(caller) }))
			}
			if way.down {
				sent = append(sent, async(func() error { return sendEverySize(handler.Stream) }))
				requireEverySize(t, caller)
			}
			if way.up {
				requireEverySize(t, handler.Stream)
				require.Equal(t, io.EOF, recvError(handler.Stream))
				require.ErrorContains(t, caller.Send(nil), "closed")
			}
			for _, done := range sent {
				require.NoError(t, await(t, done))
			}
			handler.result <- nil
			require.Equal(t, io.EOF, recvError(caller))
			require.Equal(t, io.EOF, recvError(caller), "and again")
		}
	})
}

func TestRecvUsesABufferThatIsLargeEnough(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procChat, chat)
		s, buf := r.open(r.start(), procChat), make([]byte, 1, 200000)
		for _, size := range []int{1, 5000, cap(buf), cap(buf) + 1} {
			require.NoError(t, s.Send(pattern(size)))
			msg, err := s.Recv(buf)
			require.NoError(t, err)
			requireSame(t, pattern(size), msg)
			require.Equal(t, size <= cap(buf), &msg[0] == &buf[0], size)
		}
	})
}

func TestStreamStartsAsACall(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procStream, func(ctx context.Context, req *Request, s *Stream) error {
			_, timed := ctx.Deadline()
			return errors.Join(s.Send(fmt.Append(nil, req.Metadata["k"], req.Auth.UID, timed)), s.Send(req.Args), chat(ctx, req, s))
		})
		c := r.start()
		for _, size := range []int{0, 100, 300000} {
			call := Call{Proc: procStream, Args: words(1), Data: pattern(size), Metadata: map[string]string{"k": "v"}, Auth: &AuthSys{UID: 7}}
			s, err := c.Open(r.ctx(), &call)
			require.NoError(t, err)
			clear(call.Data)
			require.NoError(t, s.Send([]byte("first")))
			requireMessage(t, s, []byte("v7 true"))
			requireMessage(t, s, append(words(1), opaque(pattern(size))...))
			requireMessage(t, s, []byte("first"))
		}
		_, err := c.Open(r.ctx(), &Call{Proc: procStream, Into: make([]byte, 1)})
		require.ErrorIs(t, err, ErrNotSent)
		require.ErrorContains(t, err, "Into")
	})
}

func TestMessageOverMaxPayloadIsRefusedAlone(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procChat, chat)
		r.listen(Config{MaxPayload: 1000})
		s := r.open(r.dial(Config{}), procChat)
		require.ErrorIs(t, s.Send(pattern(1001)), ErrTooLarge)
		requireEcho(t, s, pattern(1000))
	})
}

func TestHandlersErrorFollowsItsMessages(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		own := &Error{Code: 4, Message: "enough"}
		ends := []struct {
			handler func() error
			want    error
		}{
			{func() error { return nil }, io.EOF},
			{func() error { return own }, own},
			{func() error { return io.EOF }, ErrSystem},
			{func() error { panic("oops") }, ErrSystem},
		}
		r.mux.HandleStream(procStream, func(_ context.Context, req *Request, s *Stream) error {
			assert.NoError(t, errors.Join(s.Send(pattern(1)), s.Send(pattern(100000))))
			return ends[word(req.Args, 0)].handler()
		})
		c := r.start()
		for i, end := range ends {
			s, err := c.Open(r.ctx(), &Call{Proc: procStream, Args: words(uint32(i))})
			require.NoError(t, err)
			for err == nil {
				err = s.Send(pattern(30000))
			}
			require.ErrorIs(t, err, end.want)
			requireMessage(t, s, pattern(1))
			requireMessage(t, s, pattern(100000))
			err = recvError(s)
			require.ErrorIs(t, err, end.want)
			require.Equal(t, i == 0, errors.Is(err, io.EOF), "only a clean end is io.EOF")
			require.NotErrorIs(t, err, ErrNotSent)
		}
	})
}

// flood sends until that fails.
func flood(s *Stream) (err error) {
	for msg := pattern(40000); err == nil; {
		err = s.Send(msg)
	}
	return err
}

func TestEndingAStreamWakesBothSides(t *testing.T) {
	type parts struct {
		client *Client
		stream *Stream
		cancel func()
	}
	for name, end := range map[string]struct {
		do              func(parts)
		caller, handler error
	}{
		"cancel":       {func(p parts) { p.cancel() }, context.Canceled, context.Canceled},
		"deadline":     {func(parts) { time.Sleep(time.Second) }, context.DeadlineExceeded, context.DeadlineExceeded},
		"Close":        {func(p parts) { _ = p.stream.Close() }, net.ErrClosed, context.Canceled},
		"Client.Close": {func(p parts) { _ = p.client.Close() }, net.ErrClosed, context.Canceled},
	} {
		t.Run(name, func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				held := l.holdStreams()
				c := l.start()
				for _, wait := range []func(*Stream) error{recvError, flood} {
					ctx, cancel := context.WithTimeout(t.Context(), time.Second)
					defer cancel()
					s, err := c.Open(ctx, &Call{Proc: procStream})
					require.NoError(t, err)
					h := await(t, held)
					caller, handler := async(func() error { return wait(s) }), async(func() error { return wait(h.Stream) })
					settle()
					require.Empty(t, caller)
					require.Empty(t, handler)
					end.do(parts{c, s, cancel})
					require.ErrorIs(t, await(t, caller), end.caller)
					require.ErrorIs(t, await(t, handler), end.handler)
					require.ErrorIs(t, h.ctx.Err(), end.handler)
					require.ErrorIs(t, s.Send(nil), end.caller)
					require.NoError(t, errors.Join(s.CloseSend(), s.Close(), s.Close()))
					c = l.dial(Config{})
				}
			})
		})
	}
}

func TestStreamEndsWithItsServer(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		held := r.holdStreams()
		s := r.open(r.start(), procStream)
		h := await(t, held)
		require.NoError(t, r.server.Close())
		await(t, h.ctx.Done())
		err := recvError(s)
		require.ErrorIs(t, err, ErrOutcomeUnknown)
		require.NotErrorIs(t, err, io.EOF, "it would pass for a clean end")
	})
}

func TestShutdownEndsTheContextsOfStreams(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		held, g := r.holdStreams(), r.gate(echo)
		c := r.start()
		s, h := r.open(c, procStream), await(t, held)
		require.NoError(t, h.Send(pattern(9)))
		running := start(r.ctx(), c, &Call{Proc: procTest})
		call := await(t, g.entered)

		stopped := async(func() error { return r.server.Shutdown(r.ctx()) })
		await(t, h.ctx.Done())
		requireMessage(t, s, pattern(9))
		require.ErrorIs(t, recvError(s), transport.ErrConnLost)
		require.NoError(t, call.Err(), "a call goes on")
		g.open()
		require.NoError(t, await(t, running))
		require.NoError(t, await(t, stopped))
	})
}

func TestStreamThatOutlivesItsHandlerReachesNothing(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		held := r.holdStreams()
		c := r.start()
		first, kept := r.open(c, procStream), await(t, held)
		require.NoError(t, first.Send(pattern(1)))
		kept.result <- nil
		require.Equal(t, io.EOF, recvError(first))

		second, h := r.open(c, procStream), await(t, held)
		require.NoError(t, second.Send(pattern(2)))
		require.Error(t, kept.Send(pattern(3)))
		require.Error(t, recvError(kept.Stream))
		require.NoError(t, errors.Join(kept.CloseSend(), kept.Close()))
		requireMessage(t, h.Stream, pattern(2))
		require.NoError(t, h.Send(pattern(4)))
		requireMessage(t, second, pattern(4))
	})
}

func TestWrongKindOfCall(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procChat, chat)
		c := r.start()
		err := c.Do(r.ctx(), &Call{Proc: procChat})
		require.ErrorIs(t, err, ErrProcedureUnavailable)
		require.ErrorContains(t, err, "Client.Open")
		err = recvError(r.open(c, procEcho))
		require.ErrorIs(t, err, ErrProcedureUnavailable)
		require.ErrorContains(t, err, "Client.Do")
		require.ErrorIs(t, recvError(r.open(c, procStream)), ErrProcedureUnavailable)
		require.Panics(t, func() { r.mux.HandleStream(procEcho, chat) })
		require.Panics(t, func() { r.mux.HandleStream(procStream, nil) })
	})
}

func TestPlainONCHasNoStreams(t *testing.T) {
	r := newRig(t, streamDevice)
	c, _ := r.tcpServer(Config{})
	_, err := c.Open(r.ctx(), &Call{Proc: procChat})
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.ErrorIs(t, err, ErrNotSent)
}

func TestServerMiddlewareSeesStreams(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		ended := make(chan error, 1)
		r.mux.HandleStream(procChat, chat)
		r.mux.Use(func(next Handler) Handler {
			return func(ctx context.Context, req *Request, reply *Reply) error {
				if !req.Streaming() {
					return next(ctx, req, reply)
				} else if len(req.Args) > 0 {
					return AuthTooWeak
				}
				ended <- next(ctx, req, reply)
				return &Error{Code: 9}
			}
		})
		c := r.start()
		denied, err := c.Open(r.ctx(), &Call{Proc: procChat, Args: pattern(200000)})
		require.NoError(t, err)
		require.ErrorIs(t, recvError(denied), AuthTooWeak)

		s := r.open(c, procChat)
		requireEcho(t, s, pattern(10))
		require.NoError(t, count(r.ctx(), c, 1, 0))
		require.Empty(t, ended)
		require.NoError(t, s.CloseSend())
		require.ErrorIs(t, recvError(s), &Error{Code: 9})
		require.NoError(t, <-ended)
	})
}

func TestClientMiddlewareSpansAStream(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		held, ended := l.holdStreams(), make(chan error, 1)
		c := l.start()
		c.Use(func(ctx context.Context, call *Call, next Invoker) error {
			assert.True(t, call.Streaming())
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			err := next(ctx, call)
			ended <- err
			if err != nil {
				return fmt.Errorf("seen: %w", err)
			}
			return nil
		})
		for want, end := range map[error]func(*Stream, heldStream){
			nil:                      func(_ *Stream, h heldStream) { h.result <- nil },
			AuthTooWeak:              func(_ *Stream, h heldStream) { h.result <- AuthTooWeak },
			net.ErrClosed:            func(s *Stream, _ heldStream) { _ = s.Close() },
			context.DeadlineExceeded: func(*Stream, heldStream) {},
		} {
			s, h := l.open(c, procStream), await(t, held)
			require.NoError(t, h.Send(pattern(5)))
			requireMessage(t, s, pattern(5))
			settle()
			require.Empty(t, ended)
			end(s, h)
			err := recvError(s)
			require.ErrorIs(t, <-ended, want)
			if want == nil {
				require.Equal(t, io.EOF, err)
				continue
			}
			require.ErrorIs(t, err, want)
			require.ErrorContains(t, err, "seen: ")
		}
	})
}

func TestClientMiddlewareOpensAStreamOnce(t *testing.T) {
	r := newRig(t, connDevice())
	r.mux.HandleStream(procChat, chat)
	c, again := r.start(), make(chan error, 1)
	c.Use(func(ctx context.Context, call *Call, next Invoker) error {
		switch call.Name {
		case "veto":
			return AuthTooWeak
		case "skip":
			return nil
		}
		assert.ErrorIs(t, next(ctx, &Call{Proc: procChat, MaxResults: -1}), ErrNotSent)
		err := next(ctx, call)
		again <- next(ctx, call)
		return err
	})
	for _, name := range []string{"veto", "skip"} {
		_, err := c.Open(r.ctx(), &Call{Proc: procChat, Name: name})
		require.ErrorIs(t, err, ErrNotSent, name)
	}
	s := r.open(c, procChat)
	require.NoError(t, s.CloseSend())
	require.Equal(t, io.EOF, recvError(s))
	require.ErrorIs(t, <-again, ErrNotSent)
	require.EqualValues(t, 1, r.server.Stats().Calls)
}

// The stream is over before Open has looked at it.
func TestClientMiddlewareThatGivesUpAtOnce(t *testing.T) {
	r := newRig(t, connDevice())
	r.holdStreams()
	c := r.start()
	c.Use(func(ctx context.Context, call *Call, next Invoker) error {
		ctx, cancel := context.WithTimeout(ctx, time.Duration(word(call.Args, 0))*time.Microsecond)
		defer cancel()
		return next(ctx, call)
	})
	for i := range uint32(60) {
		s, err := c.Open(r.ctx(), &Call{Proc: procStream, Args: words(i)})
		if err == nil {
			err = recvError(s)
		}
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
}

func TestAStreamThatIsCutShortKeepsTheTypeOfItsCause(t *testing.T) {
	cause := &net.OpError{Op: "read", Net: "tcp", Err: io.EOF}
	s := newStream(t.Context(), "test")
	defer s.end(nil)
	err := s.explain(&wire.Ended{Cause: cause})
	require.ErrorIs(t, err, ErrOutcomeUnknown)
	require.NotErrorIs(t, err, io.EOF, "it would pass for a clean end")
	found, _ := errors.AsType[*net.OpError](err)
	require.Same(t, cause, found)
}
