package rpc

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestLargeRepliesOutliveLinks(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		const calls, failures = 12, 3
		size := scaled(1<<20, 200<<10)
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			return reply.WriteData(seeded(word(req.Args, 0), size))
		})
		r.links.Window = 128 << 10
		r.listen(Config{MaxMemory: int64(8 * size)})
		c := r.dial(Config{})
		// A post fails at each quarter of the bytes, so replies are under way at each failure.
		var posted atomic.Int64
		r.faults.SetHook(func(call verbstest.Call) error {
			var n int64
			for _, wr := range call.Sends {
				n += int64(len(wr.Buf))
			}
			if sum, step := posted.Add(n), int64(calls*size/(failures+1)); sum/step > (sum-n)/step && sum/step <= failures {
				return verbstest.ErrInjected
			}
			return nil
		})
		var all [calls]Call
		var done [calls]<-chan error
		for i := range all {
			all[i] = Call{Proc: procTest, Args: words(uint32(i)), Into: make([]byte, size)}
			done[i] = start(r.ctx(), c, &all[i])
		}
		for i := range all {
			require.NoError(t, await(t, done[i]))
			requireSame(t, seeded(uint32(i), size), all[i].ResultData)
		}
		require.GreaterOrEqual(t, c.Stats().Reconnects, uint64(failures))
		require.EqualValues(t, calls, r.server.Stats().Calls)
	})
}

func TestCallThatMovesOutlastsPeerTimeout(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const size = 1 << 20
		l.listen(Config{MaxMemory: size})
		c, conn := l.dialValved()
		conn.in.slow(size / 3)
		conn.out.slow(size / 3)
		done := async(func() error { return count(t.Context(), c, 1, size) })
		settle()
		other := l.dial(Config{})
		waiting := async(func() error { return count(t.Context(), other, 2, size) })
		time.Sleep(5 * labPeerTimeout)
		require.Empty(t, done)
		require.Equal(t, 1, l.server.Stats().Waiting, "so a peer that seemed stalled would be dropped")
		require.NoError(t, await(t, done))
		require.NoError(t, await(t, waiting))
		require.Equal(t, 1, l.ran(1))
		require.Zero(t, l.server.Stats().Reconnects)
	})
}

func TestCallOverTheLockedMemoryLimit(t *testing.T) {
	const limit = 8 << 20
	limitPinning(t, limit)
	all := connWires()
	for i := range all {
		if !onRDMA() {
			all[i].make = memWith(soft.Personality{Name: "pinned", Pinned: true}).make
		}
	}
	each(t, all, func(t *testing.T, r *rig) {
		c := r.start()
		require.NoError(t, count(r.ctx(), c, 2, limit+1))
		require.Positive(t, c.Stats().RegisteredBytes)
	})
}

func TestSmallCallPassesALargeOne(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const size = 4 << 20
		l.listen(Config{})
		c, conn := l.dialValved()
		conn.in.slow(size)
		conn.out.slow(size)
		moved := func() int {
			stats := l.server.Stats()
			return int(stats.BytesSent + stats.BytesReceived)
		}
		for _, large := range []Call{{Proc: procFill, Args: words(size)}, {Proc: procEcho, Args: pattern(size)}} {
			ctx, cancel := context.WithCancel(l.ctx())
			before, done := moved(), start(ctx, c, &large)
			settle()
			require.Greater(t, moved()-before, labWindow, "the large call is under way")
			require.NoError(t, count(l.ctx(), c, 1, 100))
			require.Less(t, moved()-before, size/4)

			cancel()
			require.ErrorIs(t, await(t, done), context.Canceled)
			time.Sleep(2 * time.Second)
			require.Less(t, moved()-before, size/4, "a cancellation stops it")
		}
	})
}

// The client hears nothing until the call has run, and says nothing after that.
func TestMediumCallTakesOneRoundTrip(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		l.listen(Config{})
		c, conn := l.dialValved()
		for id := range uint32(6) {
			conn.in.shutAfter(0)
			done := async(func() error { return count(t.Context(), c, id, 64<<10) })
			settle()
			require.Equal(t, 1, l.ran(id))
			conn.out.shutAfter(0)
			conn.in.open()
			require.NoError(t, await(t, done))
			conn.out.open()
			settle()
		}
	})
}

func TestCallPassesLongPolls(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, ctx := r.start(), r.ctx()
		var polls []<-chan error
		for range 300 {
			polls = append(polls, start(ctx, c, &Call{Proc: procTest, Args: pattern(1000)}))
		}
		for range polls {
			await(t, g.entered)
		}
		for id, size := range []int{0, 200000} {
			require.NoError(t, count(ctx, c, uint32(id), size))
		}
		g.open()
		for _, done := range polls {
			require.NoError(t, await(t, done))
		}
		require.Zero(t, c.Stats().CreditStalls)
	})
}

func TestSlowPeersHoldUpNobody(t *testing.T) {
	const memory, size, peers, calls = 16 << 20, 512 << 10, 4, 12 // they ask for more than there is
	for name, call := range map[string]Call{
		"readers":   {Proc: procTest, Args: words(size)},
		"uploaders": {Proc: procTest, Args: words(0), Data: make([]byte, size)},
	} {
		t.Run(name, func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				value := make([]byte, size)
				l.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
					req.Release()
					defer l.total.Inc()
					return reply.WriteData(value[:word(req.Args, 0)])
				})
				server, healthy := l.listen(Config{MaxMemory: memory}), l.dial(Config{})
				var all []<-chan error
				var conns []*valvedConn
				for range peers {
					c, conn := l.dialValved()
					conn.in.slow(size / 4)
					conn.out.slow(size / 4)
					conns = append(conns, conn)
					for range calls {
						all = append(all, start(t.Context(), c, new(call)))
					}
				}
				settle()
				copied := l.total.Load()
				require.LessOrEqual(t, int(copied)*size, memory/2, "results wait for room")
				for id, n := range []int{0, 30000, size} {
					require.NoError(t, count(l.ctx(), healthy, uint32(id), n))
				}
				for _, done := range all {
					require.Empty(t, done, "the healthy client has waited for a slow one")
				}
				for range 20 {
					time.Sleep(labPeerTimeout / 4)
					require.LessOrEqual(t, server.Stats().MemoryBytes, int64(memory))
				}
				for _, conn := range conns {
					conn.in.open()
					conn.out.open()
				}
				for _, done := range all {
					require.NoError(t, await(t, done))
				}
			})
		})
	}
}

func TestGreedyPeerLeavesRoom(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const memory, size = 8 << 20, 256 << 10
		g := l.gate(echo)
		server, greedy := l.listen(Config{MaxMemory: memory}), l.dial(Config{})
		var all []<-chan error
		for range memory / size {
			all = append(all, start(t.Context(), greedy, &Call{Proc: procTest, Args: make([]byte, size)}))
		}
		settle()
		require.Less(t, server.Stats().MemoryBytes, int64(memory/2), "one peer holds over its share")
		held := len(g.entered)
		require.Greater(t, held, 1)

		other := l.dial(Config{})
		for range 4 {
			all = append(all, start(t.Context(), other, &Call{Proc: procTest, Args: make([]byte, size)}))
		}
		settle()
		require.Len(t, g.entered, held+4)
		g.open()
		for i, done := range all {
			require.NoError(t, await(t, done), i)
		}
	})
}
