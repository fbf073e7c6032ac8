package rpc

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Calls that release their memory run in between, so that anything which is freed is soon used again.
func TestHandlerMayKeepItsMemory(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		type keepsake struct{ got, want []byte }
		kept := make(chan keepsake, 1000)
		procPlaced := Proc{testProgram, 1, 10}
		handler := func(_ context.Context, req *Request, reply *Reply) error {
			id, size := word(req.Args, 0), int(word(req.Args, 1))
			if id%3 > 0 {
				req.Release()
			}
			own, err := reply.Alloc(size)
			if err != nil {
				return err
			}
			assert.True(t, bytes.Equal(make([]byte, size), own), "Alloc shows another call's bytes")
			copy(own, seeded(^id, size))
			switch id % 3 {
			case 0:
				for _, b := range [][]byte{req.Args, req.Data, own} {
					kept <- keepsake{b, bytes.Clone(b)}
				}
			case 1: // the Release came before it
				kept <- keepsake{own, bytes.Clone(own)}
			default:
				req.Release()
			}
			return reply.WriteData(own)
		}
		r.mux.Handle(procTest, handler)
		r.mux.Handle(procPlaced, handler)
		r.mux.Place(procPlaced, func(context.Context, *Request, int) (Placement, error) { return Placement{}, nil })
		clients := []*Client{r.start(), r.dial(Config{})}
		for _, size := range []int{100, 20000, 200000} {
			for id := range uint32(scaled(24, 6)) {
				call := Call{Proc: []Proc{procTest, procPlaced}[id%2], Args: words(id, uint32(size)), Data: seeded(id, size)}
				require.NoError(t, clients[id/3%2].Do(r.ctx(), &call))
				requireSame(t, opaque(seeded(^id, size)), call.Results)
			}
		}
		require.NoError(t, r.server.Shutdown(r.ctx()))
		require.NotEmpty(t, kept)
		for range len(kept) {
			k := <-kept
			requireSame(t, k.want, k.got, "kept memory has changed")
		}
	})
}

func TestReleasedMemoryServesLaterCalls(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		seen, requests := make(map[*byte]bool), make(chan *Request, 1) // the map keeps the collector from reusing any
		r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
			req.Release()
			r.mu.Lock()
			seen[&req.Args[0]] = true
			r.mu.Unlock()
			requests <- req
			return nil
		})
		const calls = 40
		c, args := r.start(), pattern(30000)
		for range calls {
			require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest, Args: args}))
			req := <-requests
			require.Empty(t, req.Args)
			req.Release() // too late to do anything
		}
		require.Less(t, len(seen), calls)
	})
}

func TestReleasedMemoryLastsUntilItsReplyHasLeft(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const size = 500000
		l.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			req.Release()
			return reply.WriteData(req.Args)
		})
		other := l.start()
		slow, conn := l.dialValved()
		conn.in.shutAfter(size / 5)
		call := Call{Proc: procTest, Args: pattern(size)}
		done := start(l.ctx(), slow, &call)
		settle()
		for i := range uint32(4) {
			require.NoError(t, other.Do(l.ctx(), &Call{Proc: procTest, Args: seeded(i, size)}))
		}
		require.Empty(t, done)
		conn.in.open()
		require.NoError(t, await(t, done))
		requireSame(t, opaque(pattern(size)), call.Results)
	})
}

func TestDeniedCallPlacesNothing(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		store := make([]byte, 300000)
		r.mux.Handle(procTest, func(context.Context, *Request, *Reply) error { return nil })
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) {
			r.total.Inc()
			return Placement{Into: store}, nil
		})
		r.mux.Use(func(next Handler) Handler {
			return func(ctx context.Context, req *Request, reply *Reply) error {
				if req.Auth == nil {
					return AuthTooWeak
				}
				return next(ctx, req, reply)
			}
		})
		c := r.start()
		for _, size := range []int{1, 30000, len(store)} {
			require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procTest, Data: pattern(size)}), AuthTooWeak)
			require.Zero(t, r.total.Load(), "the Placer ran for a call that is denied")
		}
		require.Less(t, r.server.Stats().BytesReceived, uint64(len(store)), "large data is not even fetched")
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest, Data: pattern(len(store)), Auth: new(AuthSys)}))
		require.EqualValues(t, 1, r.total.Load())
		requireSame(t, pattern(len(store)), store)
	})
}

func TestReplyLen(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		lengths, kept := make(chan [4]int, 1), make(chan *Reply, 1)
		r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error {
			var n [4]int
			n[0] = reply.Len()
			_, first := reply.Write(pattern(3000))
			n[1] = reply.Len()
			second := reply.WriteData(pattern(100000))
			n[2] = reply.Len()
			third := reply.Lend(pattern(5), nil)
			n[3] = reply.Len()
			lengths <- n
			kept <- reply
			return errors.Join(first, second, third)
		})
		c := r.start()
		for _, into := range [][]byte{nil, {}} {
			call := Call{Proc: procTest, Into: into}
			require.NoError(t, c.Do(r.ctx(), &call))
			require.Equal(t, [4]int{0, 3000, 103004, 103016}, <-lengths)
			require.Equal(t, 103016, len(call.Results)+len(call.ResultData))
			require.Zero(t, (<-kept).Len())
		}
	})
}

// The calls end at any stage. A later touch of their memory shows here, or to the race detector.
func TestCancelledCallLetsGoOfItsMemory(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		want := pattern(scaled(2<<20, 300<<10))
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			data, _, _ := Opaque(req.Args)
			assert.True(t, bytes.Equal(want, data), "the caller's memory was read after its return")
			return reply.Lend(want, nil)
		})
		c := r.start()
		moved := func() int {
			stats := c.Stats()
			return int(stats.BytesSent + stats.BytesReceived)
		}
		for stage := range 8 {
			ctx, cancel := context.WithCancel(r.ctx())
			data, into, before := bytes.Clone(want), make([]byte, len(want)), moved()
			done := start(ctx, c, &Call{Proc: procTest, Data: data, Into: into})
			eventually(t, "the call moves", func() bool { return moved()-before > stage*len(want)/4 || len(done) > 0 })
			cancel()
			if err := await(t, done); err != nil {
				require.ErrorIs(t, err, context.Canceled)
			}
			clear(data)
			clear(into)
			eventually(t, "the credit is back", func() bool { return c.Stats().InFlight == 0 })
			requireSame(t, data, into, "the caller's memory was written after its return")
		}
	})
}
