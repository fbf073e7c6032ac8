package rpc

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/transport"
)

// bare connects a client and a server with nothing between them and the device.
func bare(tb testing.TB, d device) *Client {
	var mux Mux
	mux.Handle(procEcho, echo)
	mux.Handle(procCount, func(_ context.Context, req *Request, reply *Reply) error { // echo without Release
		_, err := reply.Write(req.Args)
		return err
	})
	mux.Handle(procTest, func(context.Context, *Request, *Reply) error { time.Sleep(time.Millisecond); return nil })
	mux.Handle(procBulk, func(_ context.Context, req *Request, reply *Reply) error {
		req.Release()
		data, _, _ := Opaque(req.Args)
		return reply.WriteData(data)
	})
	cfg := &Config{Transport: &transport.Config{Provider: d.make()}}
	if d.name == overSRQ {
		cfg.Transport.Sharing = transport.ShareAlways
	}
	s, err := Listen(d.addr, &mux, cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, s.Close()) })
	c, err := Dial(context.Background(), s.URL(), cfg)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, c.Close()) })
	return c
}

func TestSmallCallAllocations(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) && !onRDMA() {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	all := devices()
	if !onRDMA() {
		all = append(all, srqDevice())
	}
	for _, d := range all {
		t.Run(d.name, func(t *testing.T) {
			c := bare(t, d)
			ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
			defer cancel()
			call := Call{Proc: procEcho, Args: pattern(64), Auth: &AuthSys{Machine: "alpha", Groups: []uint32{1}}}
			var failed error
			note := func(err error) {
				if err != nil {
					failed = err
				}
			}
			// The handler's invocation, and with Call the results.
			require.LessOrEqual(t, testing.AllocsPerRun(500, func() { note(c.Do(ctx, &call)) }), 1.0)
			require.LessOrEqual(t, testing.AllocsPerRun(500, func() { _, err := c.Call(ctx, procEcho, call.Args); note(err) }), 2.0)
			call.Proc = procCount
			require.LessOrEqual(t, testing.AllocsPerRun(500, func() { note(c.Do(ctx, &call)) }), 2.0, "and the arguments, if they may be kept")
			require.NoError(t, failed)
		})
	}
}

func benchmark(b *testing.B, c *Client, callers int, makeCall func() Call) {
	var left atomic.Int64
	var all sync.WaitGroup
	calls := make([]Call, callers)
	for i := range calls {
		calls[i] = makeCall()
	}
	left.Store(int64(b.N))
	b.ReportAllocs()
	b.ResetTimer()
	for _, call := range calls {
		all.Go(func() {
			for left.Dec() >= 0 {
				if err := c.Do(context.Background(), &call); err != nil {
					assert.NoError(b, err)
					return
				}
			}
		})
	}
	all.Wait()
}

func BenchmarkSmall(b *testing.B) {
	for _, d := range devices() {
		for _, callers := range []int{1, 8, 64, 256} {
			b.Run(fmt.Sprint(d.name, "/callers=", callers), func(b *testing.B) {
				benchmark(b, bare(b, d), callers, func() Call { return Call{Proc: procEcho, Args: pattern(64)} })
			})
		}
	}
}

func BenchmarkMebibyteEachWay(b *testing.B) {
	const size = 1 << 20
	for _, d := range devices() {
		b.Run(d.name+"/bounced", func(b *testing.B) {
			b.SetBytes(2 * size)
			benchmark(b, bare(b, d), 1, func() Call { return Call{Proc: procBulk, Data: pattern(size), Into: make([]byte, size)} })
		})
		b.Run(d.name+"/direct", func(b *testing.B) {
			buf, err := NewBuffer(2 * size)
			require.NoError(b, err)
			defer buf.Close()
			b.SetBytes(2 * size)
			benchmark(b, bare(b, d), 1, func() Call {
				return Call{Proc: procBulk, Data: append(buf.Bytes()[:0], pattern(size)...), Into: buf.Bytes()[size:]}
			})
		})
	}
}

// BenchmarkSlowHandlers shows whether handlers overlap: ideally a call takes 1 ms over the callers.
func BenchmarkSlowHandlers(b *testing.B) {
	for _, callers := range []int{1, 2, 16} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			benchmark(b, bare(b, tcpDevice), callers, func() Call { return Call{Proc: procTest} })
		})
	}
}
