package rpc

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

var stormCalls = flag.Int("storm-calls", 0, "calls in each of the ExactlyOnce tests, with a link failure for each 100")

// workload uses every transfer mode, and a cancellation.
func workload(ctx context.Context, r *rig, c *Client, id uint32, buf []byte) error {
	for i, size := range []int{0, 9000, 9000} {
		if err := count(ctx, c, id+uint32(i), size); err != nil {
			return err
		}
		if n := r.ran(id + uint32(i)); n != 1 {
			return fmt.Errorf("call %d ran %d times", id+uint32(i), n)
		}
	}
	half := len(buf) / 2
	call := Call{Proc: procBulk, Args: words(id), Data: append(buf[:0], seeded(id, half)...), Into: buf[half:]}
	brief, cancel := context.WithTimeout(ctx, time.Duration(id%50)*10*time.Microsecond)
	defer cancel()
	if err := c.Do(brief, &call); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	clear(call.Into)
	if err := c.Do(ctx, &call); err != nil {
		return err
	}
	if !bytes.Equal(seeded(id, half), call.ResultData) {
		return errors.New("the data came back changed")
	}
	return nil
}

// survive runs the workload, a reconnect and the closing, with a fault that arm sets on a new link.
func survive(t *testing.T, r *rig, arm func()) {
	buf := r.buffer(20000)
	r.listen(Config{Credits: 2})
	c, ctx := r.dial(Config{Credits: 2}), r.ctx()
	arm()
	require.NoError(t, workload(ctx, r, c, 10, buf), r.faults.Failed())
	c.Reconnect()
	require.NoError(t, count(ctx, c, 1, 0), r.faults.Failed())
	require.NoError(t, c.Close())
	require.NoError(t, r.server.Close())
}

func TestEachVerbsCallFails(t *testing.T) {
	for _, d := range devices() {
		t.Run(d.name, func(t *testing.T) {
			// The number of calls varies a little with timing, so one run that ends before its
			// fault does not mean that the last call has been reached.
			for n, spared := 1, 0; spared < scaled(30, 1) && !t.Failed(); n += scaled(1, 9) {
				t.Run(fmt.Sprint(n), func(t *testing.T) {
					r := newRig(t, d)
					survive(t, r, func() { r.faults.FailCall(n) })
					if r.faults.Failed() == "" {
						spared++
					}
				})
			}
		})
	}
}

// The scheduler decides which call is the n-th, so the sweep may pass over any. These fail by name.
func TestEachNamedCallFails(t *testing.T) {
	for _, name := range []string{"PD.Register", "QP.PostSend", "QP.Close", "MR.Close", "CQ.Close", "PD.Close"} {
		t.Run(name, func(t *testing.T) {
			each(t, devices(), func(t *testing.T, r *rig) {
				var failed atomic.Bool
				survive(t, r, func() {
					r.faults.SetHook(func(call verbstest.Call) error {
						if call.Name == name && !failed.Swap(true) {
							return verbstest.ErrInjected
						}
						return nil
					})
				})
				eventually(t, "the call is made", failed.Load)
			})
		})
	}
}

func TestChaos(t *testing.T) {
	seed := verbstest.Seed(t)
	each(t, append(allDevices(), srqDevice()), func(t *testing.T, r *rig) {
		const callers = 8
		buf := r.buffer(callers * 20000)
		c, ctx := r.start(), r.ctx()
		defer r.faults.Chaos(verbstest.ChaosConfig{Seed: seed, Every: 1500, Pause: 3 * time.Millisecond})()
		var all sync.WaitGroup
		for g := range callers {
			all.Go(func() {
				for i := range scaled(10, 4) {
					assert.NoError(t, workload(ctx, r, c, uint32(g*1000+i*3), buf[g*20000:][:20000]))
				}
			})
		}
		all.Wait()
	})
}

var poison = []byte("this message breaks the link....")

// poisonLinks makes a post fail if it holds poison and comes from the side named.
func poisonLinks(r *rig, replies bool) {
	r.faults.SetHook(func(call verbstest.Call) error {
		for _, wr := range call.Sends {
			// Calls are longer than the replies that echo them.
			if wr.Op == verbs.OpSend && bytes.HasSuffix(wr.Buf, poison) && len(wr.Buf) < 68+len(poison) == replies {
				return verbstest.ErrInjected
			}
		}
		return nil
	})
}

func TestSlowCallsOutliveAStorm(t *testing.T) {
	each(t, devices()[:1], func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, ctx := r.start(), r.ctx()
		var calls []<-chan error
		for range 16 {
			calls = append(calls, start(ctx, c, &Call{Proc: procTest, Args: words(1)}))
			await(t, g.entered)
		}
		for i := range uint32(scaled(60, 20)) {
			require.NoError(t, count(ctx, c, i, 0), "other calls go on meanwhile")
			time.Sleep(time.Duration(i%7) * time.Millisecond)
			r.faults.KillLinks()
		}
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.Empty(t, g.entered, "none ran again")
	})
}
