package rpc

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs/soft"
)

func TestIdleWorkersAreKeptBrieflyAndThenEnd(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		const burst = 8
		workers := func() int {
			synctest.Wait()
			return strings.Count(stacks(), "calls.(*Trunk).work(")
		}
		g := r.gate(echo)
		c := r.start()
		var calls []<-chan error
		for range burst {
			calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest}))
			await(t, g.entered)
		}
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.GreaterOrEqual(t, workers(), burst, "just after a burst")

		for range 30 {
			require.NoError(t, c.Do(r.ctx(), &Call{Proc: procEcho}))
			time.Sleep(100 * time.Millisecond)
		}
		require.Equal(t, 1, workers(), "with a lone caller")

		time.Sleep(3 * time.Second)
		require.Zero(t, workers(), "with no calls")
	})
}

func TestAPulledReplyIsFreedWithNoMoreTraffic(t *testing.T) {
	for name, cancelled := range map[string]bool{"fetched": false, "cancelled": true} {
		t.Run(name, func(t *testing.T) {
			inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
				ctx, cancel := context.WithCancel(r.ctx())
				defer cancel()
				data, freed := r.buffer(pulled), make(chan struct{})
				r.mux.Handle(procTest, func(handler context.Context, _ *Request, reply *Reply) error {
					err := reply.Lend(data, func() { close(freed) })
					if cancelled {
						cancel()
						<-handler.Done()
					}
					return err
				})
				c := r.start()
				began := time.Now()
				err := c.Do(ctx, &Call{Proc: procTest, Into: make([]byte, pulled)})
				require.Equal(t, cancelled, err != nil, "%v", err)
				await(t, freed)
				require.Less(t, time.Since(began), 50*time.Millisecond, "it has waited for a keepalive or a time-out")
			})
		})
	}
}

func TestAWholeBufferIsRegisteredOnceWithLooseWindows(t *testing.T) {
	loose := memWith(soft.Personality{Name: "loose", LooseWindows: true, Pinned: true})
	inVirtualTime(t, loose, func(t *testing.T, r *rig) {
		const rounds = 5
		own := r.register(pattern(pulled))
		r.mux.Handle(procTest, func(context.Context, *Request, *Reply) error { return nil })
		c := r.start()
		registrations := func(data []byte) int64 {
			before := r.auditor.Stats().Made.MRs
			for range rounds {
				require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest, Data: data}))
			}
			return r.auditor.Stats().Made.MRs - before
		}
		registrations(own)
		require.Zero(t, registrations(own))
		require.EqualValues(t, rounds, registrations(own[1:]), "a key to less than the Buffer must not open all of it")
	})
}
