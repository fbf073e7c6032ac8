package rpc

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func (r *rig) register(mem []byte) []byte {
	b, err := Register(mem)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, b.Close()) })
	return b.Bytes()
}

// failNext makes the next post of an op fail, and with it its link.
func (r *rig) failNext(op verbs.Opcode) {
	var failed atomic.Bool
	r.faults.SetHook(func(call verbstest.Call) error {
		if slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return wr.Op == op }) && !failed.Swap(true) {
			return verbstest.ErrInjected
		}
		return nil
	})
}

// echoPlaced returns the arguments, and the data as the bulk result.
func echoPlaced(_ context.Context, req *Request, reply *Reply) error {
	if err := reply.WriteData(req.Data); err != nil {
		return err
	}
	_, err := reply.Write(req.Args)
	return err
}

func TestDataLandsWhereItIsPlaced(t *testing.T) {
	const most = 300001
	each(t, exportDevices(), func(t *testing.T, r *rig) {
		places := map[string][]byte{"buffer": r.register(make([]byte, most+1))[1:], "heap": make([]byte, most), "own": nil}
		done := make(chan error, 1)
		r.mux.Name(procTest, "put")
		r.mux.Handle(procTest, echoPlaced)
		r.mux.Place(procTest, func(_ context.Context, req *Request, size int) (Placement, error) {
			assert.Equal(t, "put", req.Name)
			assert.Equal(t, pattern(len(req.Args)), req.Args)
			assert.EqualValues(t, size, word([]byte(req.Metadata["size"]), 0))
			return Placement{Into: places[req.Metadata["place"]], Done: func(err error) { done <- err }}, nil
		})
		c := r.start()
		for name, place := range places {
			for _, size := range []int{0, 1, 3001, 4096, most} {
				for _, args := range []int{0, 5, 9000} {
					clear(place)
					call := Call{
						Proc: procTest, Args: pattern(args), Data: seeded(7, size), Into: make([]byte, size),
						Metadata: map[string]string{"place": name, "size": string(words(uint32(size)))},
					}
					require.NoError(t, c.Do(r.ctx(), &call))
					require.Len(t, done, 1, "Done precedes the reply")
					require.NoError(t, <-done)
					requireSame(t, call.Data, call.ResultData)
					requireSame(t, call.Args, call.Results[4:])
					if place != nil {
						requireSame(t, append(call.Data, make([]byte, most-size)...), place, name, size, args)
					}
				}
			}
		}
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest}))
		require.Empty(t, done, "a call without Data is not placed")
		require.NoError(t, count(r.ctx(), c, 1, 9001), "nor is one of another procedure")
	})
}

func TestAPlacerRefusesBeforeTheFetch(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		full, done := &Error{Code: 28, Message: "full"}, make(chan error, 1)
		r.mux.Handle(procTest, func(context.Context, *Request, *Reply) error {
			t.Error("the handler ran")
			return nil
		})
		r.mux.Place(procTest, func(_ context.Context, req *Request, size int) (Placement, error) {
			switch string(req.Args) {
			case "panic":
				panic("no place")
			case "exit":
				runtime.Goexit()
			case "short":
				return Placement{Into: make([]byte, size-1), Done: func(err error) { done <- err }}, nil
			}
			return Placement{}, full
		})
		c := r.start()
		for _, size := range []int{10, 1 << 20} {
			try := func(args string) error {
				return c.Do(r.ctx(), &Call{Proc: procTest, Args: []byte(args), Data: make([]byte, size)})
			}
			require.ErrorIs(t, try(""), full)
			require.ErrorContains(t, try("panic"), "panicked")
			require.ErrorContains(t, try("exit"), "panicked")
			require.ErrorContains(t, try("short"), "the Placer gave")
			require.Error(t, await(t, done))
		}
		stats := r.server.Stats()
		require.EqualValues(t, 4, stats.Panics)
		require.Less(t, stats.BytesReceived, uint64(1<<20))
	})
}

func TestEachPlacementEndsOnce(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		place, ends, entered := r.buffer(100000), make(chan error, 4), make(chan struct{})
		var held atomic.Bool
		r.mux.Place(procTest, func(ctx context.Context, req *Request, _ int) (Placement, error) {
			assert.False(t, held.Swap(true), "the last placement has ended")
			if string(req.Args) == "wait" {
				entered <- struct{}{}
				<-ctx.Done()
			}
			return Placement{Into: place, Done: func(err error) {
				held.Store(false)
				ends <- err
			}}, nil
		})
		r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
			switch string(req.Args) {
			case "fail":
				return ErrGarbageArgs
			case "panic":
				panic("no handler")
			}
			return nil
		})
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		call := func(args string) *Call { return &Call{Proc: procTest, Args: []byte(args), Data: pattern(len(place))} }

		r.failNext(verbs.OpRead)
		require.NoError(t, c.Do(r.ctx(), call("")))
		require.NoError(t, await(t, ends))
		require.EqualValues(t, 1, c.Stats().Reconnects)
		requireSame(t, pattern(len(place)), place)

		require.Error(t, c.Do(r.ctx(), call("fail")))
		require.ErrorIs(t, await(t, ends), ErrGarbageArgs)
		require.Error(t, c.Do(r.ctx(), call("panic")))
		require.ErrorIs(t, await(t, ends), errNotHandled)

		ctx, cancel := context.WithCancel(r.ctx())
		cancelled := start(ctx, c, call("wait"))
		await(t, entered)
		cancel()
		require.ErrorIs(t, await(t, cancelled), context.Canceled)
		require.ErrorIs(t, await(t, ends), errNotHandled)

		orphan := start(r.ctx(), c, call("wait"))
		await(t, entered)
		require.NoError(t, c.Close())
		require.Error(t, await(t, orphan))
		require.ErrorIs(t, await(t, ends), errNotHandled)
		require.NoError(t, r.server.Shutdown(r.ctx()))
		require.Empty(t, ends)
	})
}

func TestLentMemoryIsKeptForResends(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		cache, done := r.register(pattern(200000)), make(chan struct{}, 2)
		r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error {
			return reply.Lend(cache[1:], func() {
				clear(cache)
				done <- struct{}{}
			})
		})
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		r.failNext(verbs.OpRead)
		call := Call{Proc: procTest, Into: r.register(make([]byte, 200000))}
		require.NoError(t, c.Do(r.ctx(), &call))
		requireSame(t, pattern(200000)[1:], call.ResultData)
		require.EqualValues(t, 1, c.Stats().Resends)
		require.Zero(t, region.Mapped(), "nothing was copied")
		await(t, done)
	})
}

func TestEachLendingEndsOnce(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		cache := r.register(pattern(100000))
		var lent sync.WaitGroup
		var kept *Reply
		lend := func(reply *Reply, p []byte) error {
			lent.Add(1)
			return reply.Lend(p, lent.Done)
		}
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			kept = reply
			switch string(req.Args) {
			case "heap":
				return lend(reply, pattern(100000)[:9000])
			case "twice":
				return errors.Join(lend(reply, cache[:9000]), lend(reply, cache[:4]))
			case "large":
				return lend(reply, cache)
			case "fail":
				return errors.Join(lend(reply, cache[:9000]), ErrSystem)
			case "forever":
				return reply.Lend(cache[:9000], nil)
			}
			return lend(reply, cache[:9000])
		})
		r.listen(Config{MaxPayload: 50000})
		c := r.dial(Config{})
		for args, want := range map[string]error{"": nil, "heap": nil, "twice": nil, "forever": nil, "large": ErrTooLarge, "fail": ErrSystem} {
			for _, into := range [][]byte{nil, make([]byte, 1), make([]byte, 9000)} {
				call := Call{Proc: procTest, Args: []byte(args), Into: into}
				require.ErrorIs(t, c.Do(r.ctx(), &call), want, args)
				if into == nil {
					call.ResultData, _, _ = Opaque(call.Results)
				}
				require.True(t, want != nil || bytes.Equal(cache[:9000], call.ResultData), args)
			}
		}
		require.NoError(t, r.server.Shutdown(r.ctx()))
		require.ErrorIs(t, lend(kept, cache), errReplied)
		lent.Wait()
	})
}

func TestAPlacementKeepsItsBufferOpen(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		b, err := NewBuffer(100000)
		require.NoError(t, err)
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) { return Placement{Into: b.Bytes()}, nil })
		r.mux.Handle(procTest, func(context.Context, *Request, *Reply) error { return b.Close() })
		c := r.start()
		for _, size := range []int{10, 100000} {
			require.ErrorContains(t, c.Do(r.ctx(), &Call{Proc: procTest, Data: make([]byte, size)}), "using the buffer")
		}
		require.NoError(t, b.Close())
	})
}

// A server takes each placement and each lent reply from one pool, and wipes it as soon as it is told that it may.
// Calls are cut short and links fail. Any later access by the device shows as wrong data.
func TestMemoryIsLeftAloneOnceItIsBack(t *testing.T) {
	all := devices()
	if !onRDMA() {
		all = append(all, srqDevice())
	}
	each(t, all, func(t *testing.T, r *rig) {
		const size, pieces, callers = pulled, 48, 6
		pool, wiped := make(chan []byte, pieces), make([]byte, size)
		for piece := range slices.Chunk(r.buffer(pieces*size), size) {
			pool <- piece
		}
		take := func() []byte {
			piece := <-pool
			assert.True(t, bytes.Equal(wiped, piece))
			return piece
		}
		giveBack := func(piece []byte) {
			clear(piece)
			pool <- piece
		}
		r.mux.Place(procTest, func(context.Context, *Request, int) (Placement, error) {
			piece := take()
			return Placement{Into: piece, Done: func(error) { giveBack(piece) }}, nil
		})
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			piece := take()
			copy(piece, req.Data)
			return reply.Lend(piece, func() { giveBack(piece) })
		})
		r.listen(Config{Credits: 8, TrustedPeers: true})
		c := r.dial(Config{Links: 2, TrustedPeers: true})
		r.breakLinksUnder(c, scaled(30, 6), callers, func(_ int, id uint32) {
			limit := waitLimit
			if id%4 == 0 {
				limit = time.Duration(id%100) * 10 * time.Microsecond
			}
			ctx, cancel := context.WithTimeout(context.Background(), limit)
			defer cancel()
			call := Call{Proc: procTest, Data: seeded(id, size), Into: make([]byte, size)}
			if err := c.Do(ctx, &call); limit == waitLimit || !errors.Is(err, context.DeadlineExceeded) {
				assert.NoError(t, err)
				assert.True(t, bytes.Equal(call.Data, call.ResultData))
			}
		})
		require.NoError(t, r.server.Shutdown(r.ctx()))
		eventually(t, "all is back", func() bool { return len(pool) == pieces })
	})
}

func TestUsersMemoryIsRegisteredOnce(t *testing.T) {
	all := devices()[:1]
	if !onRDMA() {
		all = append(all, memWith(soft.Personality{Name: "loose", LooseWindows: true, Pinned: true}))
	}
	each(t, all, func(t *testing.T, r *rig) {
		const size, rounds = 100000, 10
		cache, own := r.register(make([]byte, 4*size)), r.register(pattern(4*size))
		r.mux.Place(procTest, func(_ context.Context, req *Request, _ int) (Placement, error) {
			return Placement{Into: cache[word(req.Args, 0):]}, nil
		})
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error { return reply.Lend(req.Data, nil) })
		c, peer := r.startWithPeer(Config{})
		if !hasWindows(c) {
			t.Skip("the device lacks memory windows")
		}
		var warm int64
		for i := range uint32(rounds) {
			call := Call{Proc: procTest, Args: words(i * 1001), Data: own[i*77:][:size], Into: own[2*size+i:][:size]}
			require.NoError(t, c.Do(r.ctx(), &call))
			e := r.export(peer, cache[i*1001:][:size], ReadWrite)
			require.NoError(t, c.ReadAt(r.ctx(), e.Handle(), own[3*size+i:][:size-i], 0))
			requireSame(t, call.Data[:size-i], own[3*size+i:][:size-i])
			require.NoError(t, c.WriteAt(r.ctx(), e.Handle(), own[:size], 0))
			require.NoError(t, e.Close())
			if i == 0 {
				warm = r.auditor.Stats().Made.MRs
			}
		}
		if deviceOf(c).LooseWindows { // each key needs its range registered alone: the call's, the reply's and the export's
			warm += 3 * (rounds - 1)
		}
		require.Equal(t, warm, r.auditor.Stats().Made.MRs)
	})
}
