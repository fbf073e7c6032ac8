package rpc

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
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
	for i, size := range []int{0, 9000, largeSize} {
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
	buf := r.buffer(2 * largeSize)
	cfg := Config{Credits: 2, TrustedPeers: true} // so that every device pulls
	r.listen(cfg)
	c, ctx := r.dial(cfg), r.ctx()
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
		buf := r.buffer(callers * 2 * largeSize)
		c, ctx := r.start(), r.ctx()
		defer r.faults.Chaos(verbstest.ChaosConfig{Seed: seed, Every: 1500, Pause: 3 * time.Millisecond})()
		var all sync.WaitGroup
		for g := range callers {
			all.Go(func() {
				for i := range 4 {
					assert.NoError(t, workload(ctx, r, c, uint32(g*1000+i*3), buf[g*2*largeSize:][:2*largeSize]))
				}
			})
		}
		all.Wait()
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

// exactlyOnce makes calls through link failures. With callbacks, every third is one of those.
func exactlyOnce(t *testing.T, r *rig, calls int, callbacks bool) {
	const callers, bound = 64, 8 << 20
	var c *Client
	var peer *Peer
	if callbacks {
		c, peer = r.startWithCallbacks(Config{})
	} else {
		r.listen(Config{})
		c = r.dial(Config{})
	}
	s := r.server
	breaks := []func(){func() { r.faults.KillLinks() }, c.Reconnect, func() { r.faults.KillLinks() }, s.Reconnect}

	var next atomic.Uint32
	var breaking sync.Mutex
	var peak int64
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			for id := next.Inc(); int(id) <= calls && !t.Failed(); id = next.Inc() {
				if id%100 == 50 { // each of these ends a link of its own
					breaking.Lock()
					peak = max(peak, s.Stats().MemoryBytes)
					for n := uint64(id / 100); c.Stats().Reconnects <= n && !t.Failed(); time.Sleep(50 * time.Microsecond) {
						if c.Stats().Connected {
							breaks[n%4]()
						}
					}
					breaking.Unlock()
				}
				size := 0
				if id%37 == 0 {
					size = 5000 + int(id*31%largeSize*2)
				}
				if callbacks && id%3 == 0 {
					assert.NoError(t, count(context.Background(), peer, id, 16+max(size, int(id%1000))))
					continue
				}
				assert.NoError(t, count(context.Background(), c, id, size))
			}
		})
	}
	all.Wait()

	require.Len(t, r.runs, calls)
	require.EqualValues(t, calls, r.total.Load(), "each call ran once")
	client, server := c.Stats(), s.Stats()
	require.GreaterOrEqual(t, client.Reconnects, uint64(calls/100))
	require.EqualValues(t, calls, server.Calls+server.Callbacks)
	require.Positive(t, peak)
	require.LessOrEqual(t, peak, int64(bound))
	require.Zero(t, client.DrainTimeouts+server.DrainTimeouts)
	t.Logf("%d calls, %d callbacks, %d reconnects, %d calls under way at one, at most %d bytes held",
		server.Calls, server.Callbacks, client.Reconnects, client.Resends, peak)
}

func TestExactlyOnce(t *testing.T) {
	each(t, allDevices(), func(t *testing.T, r *rig) { exactlyOnce(t, r, cmp.Or(*stormCalls, scaled(3000, 2000)), false) })
}

// Each message that is posted is searched for the calls' header and for one call's data.
func TestExactlyOnceWithCallbacks(t *testing.T) {
	each(t, []device{devices()[0], srqDevice(), tlsDevice()}, func(t *testing.T, r *rig) {
		header, data := words(testProgram, 1, procCount.Procedure), seeded(3, 16)
		var sawHeader, sawData atomic.Bool
		r.faults.SetHook(func(call verbstest.Call) error {
			for _, wr := range call.Sends {
				if wr.Op == verbs.OpSend {
					sawHeader.CompareAndSwap(false, bytes.Contains(wr.Buf, header))
					sawData.CompareAndSwap(false, bytes.Contains(wr.Buf, data))
				}
			}
			return nil
		})
		exactlyOnce(t, r, cmp.Or(*stormCalls, scaled(3000, 600)), true)
		require.Equal(t, r.name != overTLS, sawHeader.Load())
		require.Equal(t, r.name != overTLS, sawData.Load())
	})
}

// Several clients call and are called, with every size, with deadlines that end calls at any stage, under
// a MaxMemory that makes them wait, and through link failures.
func TestEverythingAtOnce(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		peers := r.notePeers()
		s := r.listen(Config{MaxMemory: 256 << 10, Credits: 4})
		var next atomic.Uint32
		var all sync.WaitGroup
		for range 3 {
			c := r.dial(Config{Callbacks: &r.mux})
			for _, to := range slices.Repeat([]doer{c, await(t, peers)}, 3) {
				all.Go(func() {
					for range scaled(40, 3) {
						id := next.Inc()
						limit := waitLimit
						if id%3 == 0 {
							limit = time.Duration(id%100) * 20 * time.Microsecond
						}
						if id%41 == 0 {
							c.Reconnect()
						}
						ctx, cancel := context.WithTimeout(context.Background(), limit)
						err := count(ctx, to, id, []int{0, 100, 5000, 20000, 90000}[id%5])
						cancel()
						switch {
						case err == nil:
							assert.Equal(t, 1, r.ran(id))
						case assert.Less(t, limit, waitLimit, err) && errors.Is(err, ErrNotSent):
							assert.Zero(t, r.ran(id))
						default:
							assert.ErrorIs(t, err, context.DeadlineExceeded)
						}
					}
				})
			}
		}
		all.Wait()
		require.NoError(t, s.Shutdown(r.ctx()))
		for id := range next.Load() {
			require.LessOrEqual(t, r.ran(id+1), 1)
		}
	})
}
