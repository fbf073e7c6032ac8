package rpc

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// pulled is a size at which a payload is fetched by RDMA Read.
const pulled = 100000

// sizes has the ends, and every size around the points where a payload stops fitting one Send, and starts to be pulled.
func sizes() []int {
	all := []int{0, 1, 2, 3, 4, 1023, 4096, 4097, 65537, 1 << 20, 1<<20 + 1}
	for n := 3940; n < 4060; n += scaled(1, 13) {
		all = append(all, n)
	}
	for n := quota.Small - 12; n < quota.Small+6; n += scaled(1, 5) {
		all = append(all, n)
	}
	return all
}

func TestTransferModes(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		in, out := r.buffer(1<<20+2), r.buffer(1<<20+2)
		r.listen(Config{TrustedPeers: true})
		c, ctx := r.dial(Config{TrustedPeers: true}), r.ctx()
		for _, n := range sizes() {
			data, tag := pattern(n), words(uint32(n))

			// Arguments and results.
			results, err := c.Call(ctx, procEcho, opaque(data))
			require.NoError(t, err, n)
			requireSame(t, opaque(data), results, n)

			// Data, which comes back among the results.
			call := Call{Proc: procBulk, Args: tag, Data: data}
			require.NoError(t, c.Do(ctx, &call), n)
			requireSame(t, slices.Concat(tag, opaque(data), tag), call.Results, n)
			require.Nil(t, call.ResultData)

			// Data and Into: in ordinary memory, and then in Buffers at an odd address.
			for _, call := range []Call{
				{Proc: procBulk, Args: tag, Data: data, Into: make([]byte, n)},
				{Proc: procBulk, Args: tag, Data: append(in[1:1], data...), Into: out[1:]},
			} {
				require.NoError(t, c.Do(context.Background(), &call), n)
				require.Equal(t, slices.Concat(tag, tag, tag), call.Results, "the length word stays")
				requireSame(t, data, call.ResultData, n)
				require.Equal(t, region.Address(call.Into), region.Address(call.ResultData))
			}
		}
		require.Zero(t, c.Stats().Reconnects)
	})
}

func TestEverySectionAtOnce(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			first, rest, _ := Opaque(req.Args)
			second, _, _ := Opaque(rest)
			_ = reply.WriteData(second)
			return reply.WriteData(first)
		})
		call := Call{Proc: procTest, Args: opaque(pattern(pulled + 1)), Data: pattern(70002), Into: make([]byte, 70002)}
		require.NoError(t, r.start().Do(r.ctx(), &call))
		requireSame(t, pattern(70002), call.ResultData)
		requireSame(t, append(words(70002), opaque(pattern(pulled+1))...), call.Results)
	})
}

func TestRepliesNeedNoSizeHint(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		c, ctx := r.start(), r.ctx()
		small := bytes.Repeat([]byte{7}, 100)
		call := Call{Proc: procCount, Args: words(1), Data: pattern(200000), Into: small}
		require.NoError(t, c.Do(ctx, &call))
		requireSame(t, pattern(200000), call.ResultData)
		require.Equal(t, bytes.Repeat([]byte{7}, 100), small)
		require.Equal(t, 1, r.ran(1))

		results, err := c.Call(ctx, procFill, words(300000))
		require.NoError(t, err)
		requireSame(t, opaque(pattern(300000)), results)
		require.Zero(t, c.Stats().Resends)
		require.Zero(t, r.server.Stats().Resends)
	})
}

func TestPayloadLimit(t *testing.T) {
	const limit = 100000
	for _, side := range []string{"client", "server"} {
		t.Run(side, func(t *testing.T) {
			r, cfg := newRig(t, memDevice), map[string]Config{side: {MaxPayload: limit}}
			r.listen(cfg["server"])
			c, ctx := r.dial(cfg["client"]), r.ctx()

			sent := c.Stats().BytesSent
			_, err := c.Call(ctx, procEcho, make([]byte, limit+4))
			require.ErrorIs(t, err, ErrTooLarge)
			require.ErrorContains(t, err, "MaxPayload")
			require.Equal(t, sent, c.Stats().BytesSent, "refused before it is sent")
			_, err = c.Call(ctx, procFill, words(limit+8))
			require.ErrorIs(t, err, ErrTooLarge)
			require.ErrorIs(t, c.Do(ctx, &Call{Proc: procFill, Args: words(limit + 8), Into: make([]byte, 2*limit)}), ErrTooLarge)

			results, err := c.Call(ctx, procEcho, pattern(limit))
			require.NoError(t, err)
			requireSame(t, pattern(limit), results)
			require.NoError(t, c.Do(ctx, &Call{Proc: procEcho, Data: pattern(limit)}))
			require.Zero(t, c.Stats().Reconnects)
			eventually(t, "the credits are free", func() bool { return c.Stats().InFlight == 0 })
		})
	}
}

func TestLargestPayload(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		data, _, _ := Opaque(req.Args)
		return reply.WriteData(data)
	})
	size := scaled(64<<20, 2<<20)
	r.listen(Config{MaxPayload: scaled(0, size)})
	c := r.dial(Config{})
	data := bytes.Repeat(pattern(4099), size/4099+1)
	call := Call{Proc: procTest, Data: data[:size], Into: r.buffer(size)}
	require.NoError(t, c.Do(r.ctx(), &call))
	requireSame(t, call.Data, call.ResultData)
	call.Data = data[:size+1]
	require.ErrorIs(t, c.Do(r.ctx(), &call), ErrTooLarge)
}

func TestUnequalSettings(t *testing.T) {
	small, large := Config{Inline: 1024, Credits: 1}, Config{Inline: 64 << 10, Credits: 300}
	for _, pair := range [][2]Config{{small, large}, {large, small}, {large, large}} {
		each(t, devices()[:1], func(t *testing.T, r *rig) {
			r.links.SendDepth = 4
			r.listen(pair[0])
			c, ctx := r.dial(pair[1]), r.ctx()
			var callers sync.WaitGroup
			for g := range 8 {
				callers.Go(func() {
					for i, size := range []int{0, 900, 950, 1000, 5000, 65400, 65500, 70000} {
						assert.NoError(t, count(ctx, c, uint32(100*i+g), size))
					}
				})
			}
			callers.Wait()
			require.Zero(t, c.Stats().Reconnects)
		})
	}
}

func TestBuffersAreNotCopied(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		var mu sync.Mutex
		spans := make(map[verbs.Opcode][]uintptr)
		r.faults.SetHook(func(call verbstest.Call) error {
			mu.Lock()
			defer mu.Unlock()
			for _, wr := range call.Sends {
				spans[wr.Op] = append(spans[wr.Op], region.Address(wr.Buf))
			}
			return nil
		})
		cache := r.buffer(pulled)
		r.serveFrom(cache)
		call := Call{Proc: procTest, Data: append(r.buffer(pulled)[:0], pattern(pulled)...), Into: r.buffer(pulled)}
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		require.NoError(t, c.Do(r.ctx(), &call))
		requireSame(t, pattern(pulled), call.ResultData)
		require.Less(t, c.Stats().BulkBytes, int64(4*pulled), "the Buffers, but no bounce block")
		windows := hasWindows(c)
		mu.Lock()
		defer mu.Unlock()
		if windows {
			require.Equal(t, []uintptr{region.Address(call.Data), region.Address(cache)}, spans[verbs.OpBind])
		}
		require.Equal(t, []uintptr{region.Address(cache), region.Address(call.Into)}, spans[verbs.OpRead])
	})
}

func TestSteadyStateRegistersNothing(t *testing.T) {
	pinned := devices()[0]
	if !onRDMA() {
		pinned = memWith(soft.Personality{Name: "pinned", Pinned: true})
	}
	r := newRig(t, pinned)
	c, ctx := r.start(), r.ctx()
	if !hasWindows(c) {
		t.Skip("the device lacks memory windows, so nothing is pulled")
	}
	call := Call{Proc: procBulk, Args: words(0), Data: pattern(pulled), Into: make([]byte, pulled)}
	const calls = 300 // more than a window has keys
	for i := range calls {
		require.NoError(t, c.Do(ctx, &call))
		if i%50 == 0 {
			c.Reconnect()
		}
	}
	made := r.auditor.Stats().Made
	require.Less(t, made.MRs, int64(calls/10))
	require.Less(t, made.Windows, int64(calls/10))
	require.Positive(t, made.Windows)
}
