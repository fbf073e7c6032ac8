package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// largeSize is a payload that waits for room, and is pulled where it can be.
const largeSize = quota.Small + 4000

// largeMemory runs test with that much ordinary memory, and with a Buffer.
func largeMemory(t *testing.T, test func(t *testing.T, r *rig, buf []byte)) {
	t.Run("ordinary", func(t *testing.T) {
		each(t, devices(), func(t *testing.T, r *rig) { test(t, r, make([]byte, largeSize)) })
	})
	t.Run("Buffer", func(t *testing.T) {
		each(t, devices(), func(t *testing.T, r *rig) { test(t, r, r.buffer(largeSize)) })
	})
}

func as[E error](t *testing.T, err error) (e E) {
	t.Helper()
	require.ErrorAs(t, err, &e)
	return e
}

type logBuffer struct {
	sync.Mutex
	strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.Builder.Write(p)
}

func TestStatuses(t *testing.T) {
	r, log := newRig(t, memDevice), new(logBuffer)
	r.links.Logger = slog.New(slog.NewTextHandler(log, nil))
	r.mux.Handle(Proc{testProgram, 4, 1}, echo)
	var kept *Reply
	ends := []func(*Reply) error{
		func(*Reply) error { return fmt.Errorf("%w: no such color", ErrGarbageArgs) },
		func(*Reply) error { return AuthTooWeak },
		func(*Reply) error { return errors.New("disk\nfull" + strings.Repeat("!", 9000)) },
		func(*Reply) error { panic("secret") },
		func(*Reply) error { runtime.Goexit(); return nil },
		func(*Reply) error { return (*Error)(nil) },
		func(reply *Reply) error { _, _ = reply.Alloc(-1); kept = reply; return nil },
	}
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		_ = reply.WriteData(pattern(9000))
		_, _ = reply.Write(pattern(9000))
		return ends[word(req.Args, 0)](reply)
	})
	c, ctx := r.start(), r.ctx()
	try := func(proc Proc, n uint32) error {
		call := Call{Proc: proc, Args: words(n), Into: make([]byte, 9000)}
		err := c.Do(ctx, &call)
		require.Empty(t, call.Results)
		require.Empty(t, call.ResultData)
		return err
	}

	require.NoError(t, try(Proc{testProgram, 1, 0}, 0))
	require.ErrorIs(t, try(Proc{7, 1, 0}, 0), ErrProgramUnavailable)
	require.ErrorIs(t, try(Proc{testProgram, 1, 77}, 0), ErrProcedureUnavailable)
	require.Equal(t, &VersionError{LayerProgram, 1, 4}, as[*VersionError](t, try(Proc{testProgram, 2, 1}, 0)))
	require.ErrorIs(t, try(procTest, 0), ErrGarbageArgs)
	require.EqualError(t, try(procTest, 0), `rpc: call 536871065.1.9: the arguments could not be decoded: "no such color"`)
	require.ErrorIs(t, try(procTest, 1), AuthTooWeak)
	for n, text := range map[uint32]string{2: `"disk\nfull!`, 3: "panicked", 4: "panicked", 5: "panicked", 6: "Reply.Alloc"} {
		err := try(procTest, n)
		require.ErrorIs(t, err, ErrSystem)
		require.ErrorContains(t, err, text)
		require.NotContains(t, err.Error(), "secret")
	}
	_, err := kept.Write(words(1))
	require.ErrorIs(t, err, errReplied)

	require.NoError(t, count(ctx, c, 1, 0))
	require.EqualValues(t, 3, r.server.Stats().Panics)
	require.EqualValues(t, 11, c.Stats().Failures)
	require.Zero(t, c.Stats().Reconnects)
	log.Lock()
	defer log.Unlock()
	require.Contains(t, log.String(), "panic=secret")
}

func TestCredentialsAndMiddleware(t *testing.T) {
	r := newRig(t, tcpDevice)
	seen := make(chan string, 8)
	for _, name := range []string{"outer", "inner"} {
		r.mux.Use(func(next Handler) Handler {
			return func(ctx context.Context, req *Request, reply *Reply) error {
				seen <- fmt.Sprint(name, " ", req.Procedure, " ", req.Auth, " ", req.Remote.(*net.TCPAddr).IP)
				if req.Auth == nil {
					return AuthTooWeak
				}
				return next(ctx, req, reply)
			}
		})
	}
	plain, ctx := r.start(), r.ctx()
	c := r.dial(Config{Auth: &AuthSys{Machine: "alpha", UID: 1, GID: 2, Groups: []uint32{3, 4}}})
	require.NoError(t, c.Do(ctx, &Call{Proc: procEcho}))
	require.ErrorIs(t, c.Do(ctx, &Call{Proc: procTest, Auth: &AuthSys{Machine: "b", UID: 9}}), ErrProcedureUnavailable)
	require.ErrorIs(t, plain.Do(ctx, &Call{Proc: procEcho}), AuthTooWeak)
	for _, want := range []string{"outer 1 &{alpha 1 2 [3 4]}", "inner 1 &{alpha 1 2 [3 4]}", "outer 9 &{b 9 0 []}", "inner 9 &{b 9 0 []}", "outer 1 <nil>"} {
		require.Equal(t, want+" 127.0.0.1", <-seen)
	}
	require.Empty(t, seen)
}

func TestSlowHandlersHoldBackOnlyTheirCredits(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		r.listen(Config{Credits: 4})
		slow, other, ctx := r.dial(Config{}), r.dial(Config{}), r.ctx()
		var calls []<-chan error
		for i := range 4 {
			require.NoError(t, count(ctx, slow, uint32(i), largeSize), "a later call is answered first")
			calls = append(calls, start(ctx, slow, &Call{Proc: procTest, Data: pattern(largeSize)}))
			await(t, g.entered)
		}
		for range 20 {
			calls = append(calls, start(ctx, slow, &Call{Proc: procTest}))
		}
		eventually(t, "the rest stall", func() bool { return slow.Stats().CreditStalls == 20 })
		require.NoError(t, count(ctx, other, 9, largeSize))
		require.Equal(t, 4, r.server.Stats().Running)

		brief, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		require.ErrorIs(t, count(brief, slow, 10, 0), context.DeadlineExceeded)
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.Zero(t, r.ran(10), "a call that gives up in the line is never sent")
	})
}

func TestCancellationReachesTheHandler(t *testing.T) {
	largeMemory(t, func(t *testing.T, r *rig, buf []byte) {
		g := r.gate(func(_ context.Context, _ *Request, reply *Reply) error { return reply.WriteData(pattern(len(buf))) })
		c := r.start()
		bystander := start(r.ctx(), c, &Call{Proc: procTest})
		unaffected := await(t, g.entered)

		for _, outage := range []bool{false, true} {
			ctx, cancel := context.WithCancel(context.Background())
			done := start(ctx, c, &Call{Proc: procTest, Into: buf})
			handler := await(t, g.entered)
			derived, stop := context.WithCancel(handler)
			if outage {
				cutOff(r, c)
				require.NoError(t, handler.Err())
			}
			cancel()
			require.ErrorIs(t, await(t, done), context.Canceled)
			r.faults.Restore()
			await(t, derived.Done())
			stop()
			require.ErrorIs(t, handler.Err(), context.Canceled)
		}

		require.NoError(t, unaffected.Err())
		require.Equal(t, 3, c.Stats().InFlight, "a cancelled call keeps its credit while its handler runs")
		g.open()
		require.NoError(t, await(t, bystander))
		eventually(t, "the credits are back", func() bool { return c.Stats().InFlight == 0 })
		require.EqualValues(t, 1, c.Stats().Reconnects, "cancelling cost no link")
		require.Equal(t, make([]byte, len(buf)), buf)
		require.NoError(t, count(r.ctx(), c, 1, 0))
	})
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		ended := make(chan error, 1)
		r.mux.Handle(procTest, func(ctx context.Context, _ *Request, _ *Reply) error {
			<-ctx.Done()
			ended <- ctx.Err()
			return ctx.Err()
		})
		left := make(chan time.Duration, 1)
		r.mux.Handle(Proc{testProgram, 1, 10}, func(ctx context.Context, _ *Request, _ *Reply) error {
			deadline, _ := ctx.Deadline()
			left <- time.Until(deadline)
			return nil
		})
		c := r.start()
		ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
		defer cancel()
		require.NoError(t, c.Do(ctx, &Call{Proc: Proc{testProgram, 1, 10}}))
		require.InDelta(t, time.Hour, <-left, float64(waitLimit))

		// Until a deadline is long enough for the handler to start.
		for limit := 10 * time.Millisecond; len(ended) == 0; limit *= 2 {
			ctx, cancel := context.WithTimeout(context.Background(), limit)
			require.ErrorIs(t, c.Do(ctx, &Call{Proc: procTest}), context.DeadlineExceeded)
			cancel()
			eventually(t, "the credit is back", func() bool { return c.Stats().InFlight == 0 })
		}
		require.ErrorIs(t, <-ended, context.DeadlineExceeded)
	})
}

// The server's Read is held until the call has been cancelled and its buffer has gone into the next.
func TestHandlerNeverGetsALaterCallsBytes(t *testing.T) {
	largeMemory(t, func(t *testing.T, r *rig, buf []byte) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
			data, _, _ := Opaque(req.Args[4:])
			assert.True(t, slices.Equal(seeded(word(req.Args, 0), len(buf)), data), "call %d has other bytes", word(req.Args, 0))
			r.total.Add(word(req.Args, 0))
			return nil
		})
		r.listen(Config{TrustedPeers: true}) // so that it reads on every device
		c := r.dial(Config{TrustedPeers: true})
		reading, release := make(chan struct{}), make(chan struct{})
		hold := sync.OnceFunc(func() { close(reading); <-release })
		r.faults.SetHook(func(call verbstest.Call) error {
			if len(call.Sends) > 0 && call.Sends[0].Op == verbs.OpRead {
				hold()
			}
			return nil
		})
		ctx, cancel := context.WithCancel(r.ctx())
		defer cancel()
		done := start(ctx, c, &Call{Proc: procTest, Args: words(1), Data: append(buf[:0], seeded(1, len(buf))...)})
		await(t, reading)
		cancel()
		require.ErrorIs(t, await(t, done), context.Canceled)

		done = start(r.ctx(), c, &Call{Proc: procTest, Args: words(2), Data: append(buf[:0], seeded(2, len(buf))...)})
		eventually(t, "the next call has begun", func() bool { return c.Stats().Calls == 2 })
		close(release)
		require.NoError(t, await(t, done))
		eventually(t, "the credits are back", func() bool { return c.Stats().InFlight == 0 })
		require.EqualValues(t, 2, r.total.Load(), "only the second ran")
	})
}

func TestBufferInUseStaysOpen(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	b, err := NewBuffer(9000)
	require.NoError(t, err)
	c := r.start()
	for _, call := range []*Call{{Proc: procTest, Into: b.Bytes()}, {Proc: procTest, Data: b.Bytes()[1:9]}, {Proc: procTest, Args: b.Bytes()}} {
		ctx, cancel := context.WithCancel(r.ctx())
		done := start(ctx, c, call)
		await(t, g.entered)
		require.ErrorContains(t, b.Close(), "a call is using")
		cancel()
		require.ErrorIs(t, await(t, done), context.Canceled)
	}
	require.NoError(t, b.Close())
	require.ErrorContains(t, b.Close(), "closed already")
}

func TestReleasedMemoryCarriesNoBytesBetweenClients(t *testing.T) {
	r := newRig(t, memDevice)
	r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error {
		unfilled, _ := reply.Alloc(50000)
		return reply.WriteData(unfilled)
	})
	first := r.start()
	second := r.dial(Config{})
	for range 200 { // a pool hands memory on only if both handlers run on one processor
		require.NoError(t, first.Do(r.ctx(), &Call{Proc: procFill, Args: words(50000), Into: make([]byte, 50000)}))
		call := Call{Proc: procTest, Into: make([]byte, 50000)}
		require.NoError(t, second.Do(r.ctx(), &call))
		requireSame(t, make([]byte, 50000), call.ResultData)
	}
}

func TestBufferThatCannotBeRevokedIsRefused(t *testing.T) {
	r := newRig(t, memDevice)
	c := r.start()
	b, err := NewBuffer(9000)
	require.NoError(t, err)
	call := Call{Proc: procFill, Args: words(9000), Into: b.Bytes()}
	require.NoError(t, c.Do(r.ctx(), &call))
	b.mem.Quarantine()
	require.ErrorIs(t, c.Do(r.ctx(), &call), ErrBufferExposed)
	require.EqualValues(t, 1, c.Stats().Calls)
	b.mem.Pardon()
	require.NoError(t, b.Close())
}

func TestBadInput(t *testing.T) {
	r := newRig(t, memDevice)
	for field, cfg := range map[string]Config{
		"Credits": {Credits: 2049}, "Inline": {Inline: 1500}, "MaxPayload": {MaxPayload: -1},
		"MaxMemory": {MaxMemory: -1}, "MaxStreams": {MaxStreams: -1},
		"Auth": {Auth: &AuthSys{Groups: make([]uint32, 17)}}, "TOS": {Transport: &transport.Config{TOS: 256}},
	} {
		_, err := Dial(r.ctx(), r.addr, &cfg)
		require.ErrorContains(t, err, "Config."+field)
		_, err = Listen(r.addr, &r.mux, &cfg)
		require.ErrorContains(t, err, "Config."+field)
	}
	_, err := Listen(r.addr, nil, nil)
	require.ErrorContains(t, err, "Mux")
	_, err = Dial(r.ctx(), r.addr, r.config(Config{}))
	require.Error(t, err, "nobody listens")
	require.Panics(t, func() { r.mux.Handle(procEcho, echo) })
	_, err = NewBuffer(0)
	require.Error(t, err)

	c := r.start()
	require.ErrorContains(t, c.Do(r.ctx(), &Call{MaxResults: -1}), "MaxResults")
	require.ErrorContains(t, c.Do(r.ctx(), &Call{Auth: &AuthSys{Machine: strings.Repeat("m", 256)}}), "AUTH_SYS")
	_, err = transport.Dial(r.ctx(), r.addr, &r.links)
	require.ErrorIs(t, err, transport.ErrForeignPeer)
}
