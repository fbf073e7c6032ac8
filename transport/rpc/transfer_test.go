package rpc

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/region"
)

// sizes has the ends, and every size around the points where a call or a reply stops fitting inline.
func sizes() []int {
	all := []int{0, 1, 2, 3, 4, 1023, 4096, 4097, 65537, 1 << 20}
	for n := 3940; n < 4060; n += scaled(1, 13) {
		all = append(all, n)
	}
	return all
}

func TestTransferModes(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		in, out := r.buffer(1<<20+1), r.buffer(1<<20+1)
		c, ctx := r.start(), r.ctx()
		for _, n := range sizes() {
			data, tag := pattern(n), words(uint32(n))

			// Inline, or a long call and a long reply.
			results, err := c.Call(ctx, procEcho, opaque(data))
			require.NoError(t, err, n)
			requireSame(t, opaque(data), results, n)

			// A Read chunk, with the result in the stream.
			call := Call{Proc: procBulk, Args: tag, Data: data}
			require.NoError(t, c.Do(ctx, &call), n)
			requireSame(t, slices.Concat(tag, opaque(data), tag), call.Results, n)
			require.Nil(t, call.ResultData)

			// A Read and a Write chunk: bounced, and then in Buffers at an odd address.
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

func TestEveryChunkAtOnce(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			first, rest, _ := Opaque(req.Args)
			second, _, _ := Opaque(rest)
			_ = reply.WriteData(second)
			return reply.WriteData(first)
		})
		call := Call{Proc: procTest, Args: opaque(pattern(30001)), Data: pattern(70002), Into: make([]byte, 70002)}
		require.NoError(t, r.start().Do(r.ctx(), &call))
		requireSame(t, pattern(70002), call.ResultData)
		requireSame(t, append(words(70002), opaque(pattern(30001))...), call.Results)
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
		require.Equal(t, 1, r.ran(1), "asking for room does not run the call again")

		var sent []uint64
		for range 2 {
			before := c.Stats().BytesSent
			results, err := c.Call(ctx, procFill, words(300000))
			require.NoError(t, err)
			requireSame(t, opaque(pattern(300000)), results)
			sent = append(sent, c.Stats().BytesSent-before)
		}
		require.Less(t, sent[1], sent[0], "the second call offers enough at once")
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

			_, err := c.Call(ctx, procEcho, make([]byte, limit+4))
			require.ErrorIs(t, err, ErrTooLarge)
			require.ErrorContains(t, err, "MaxPayload")
			require.Zero(t, c.Stats().BytesSent, "refused before it is sent")
			_, err = c.Call(ctx, procFill, words(limit+8))
			require.ErrorIs(t, err, ErrTooLarge)
			require.ErrorIs(t, c.Do(ctx, &Call{Proc: procFill, Args: words(limit + 8), Into: make([]byte, 2*limit)}), ErrTooLarge)

			results, err := c.Call(ctx, procEcho, pattern(limit))
			require.NoError(t, err)
			requireSame(t, pattern(limit), results)
			require.NoError(t, c.Do(ctx, &Call{Proc: procEcho, Data: pattern(limit)}))
			require.Zero(t, c.Stats().Reconnects)
			eventually(t, "the slots are free", func() bool { return c.Stats().InFlight == 0 })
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
