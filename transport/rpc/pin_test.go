package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestStuckServerLeavesPinnedMemoryForOthers(t *testing.T) {
	const size = 256 << 10
	limitPinning(t, 8<<20)
	each(t, allForeign([]device{
		memWith(soft.Personality{Name: "pinned", Pinned: true}),
		memWith(soft.Personality{Name: "windowless", Pinned: true, NoWindows: true}),
	}), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		stuck, healthy := r.start(), r.dial(Config{})
		ctx, cancel := context.WithCancel(r.ctx())
		defer cancel()
		var all []<-chan error
		for i := range 15 { // together they are over the clients' half of the budget
			all = append(all, start(ctx, stuck, &Call{Proc: procTest, Data: pattern(size), Into: make([]byte, size)}))
			eventually(t, "the call runs or waits", func() bool {
				usage := region.Snapshot()
				return usage.ServerBusy == 0 && len(g.entered)+usage.Waiting == i+1
			})
		}
		require.NoError(t, countForeign(r.ctx(), healthy, 2, size, false))

		cancel()
		var err error
		for _, done := range all {
			one := await(t, done)
			require.ErrorIs(t, one, context.Canceled)
			err = errors.Join(err, one)
		}
		require.ErrorIs(t, err, transport.ErrMemoryLimit)
		require.ErrorContains(t, err, "unanswered calls to this server")
	})
}

// devicesPinning returns devices on which the process may pin limit bytes.
func devicesPinning(t *testing.T, limit int64) []device {
	if mem.Process.Limit() != limit {
		limitPinning(t, limit)
	}
	if onRDMA() {
		return devices()
	}
	return []device{
		memWith(soft.Personality{Name: "pinned", Pinned: true}),
		memWith(soft.Personality{Name: "windowless", Pinned: true, NoWindows: true}),
	}
}

func TestForeignCallsOnASmallBudget(t *testing.T) {
	const limit = 8 << 20
	all := devicesPinning(t, limit)
	each(t, allForeign(all), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, ctx := r.start(), r.ctx()

		// Both sides share the budget, and want many times more than it has.
		var callers sync.WaitGroup
		for caller := range uint32(scaled(16, 6)) {
			callers.Go(func() {
				for i := range uint32(scaled(4, 2)) {
					assert.NoError(t, countForeign(ctx, c, caller*10+i, 1<<20-int(caller%3)*300000, true))
					if caller == 0 && i < maxResends {
						c.Reconnect()
					}
				}
			})
		}
		callers.Wait()
		// A caller can have its reply before the server has seen the Write complete.
		eventually(t, "the last replies are unpinned", func() bool {
			return region.Snapshot().ServerBusy == 0
		})

		done := start(ctx, c, &Call{Proc: procTest, Data: pattern(1 << 20), MaxResults: 1<<20 + 4})
		await(t, g.entered)
		assert.Zero(t, region.Snapshot().ServerBusy, "a slow handler pins nothing")

		// A call that must wait for that one to end holds up no other.
		large, cancel := context.WithCancel(ctx)
		waiting := start(large, c, &Call{Proc: procEcho, Data: make([]byte, limit/2)})
		eventually(t, "the large call waits", func() bool {
			return region.Snapshot().Waiting == 1
		})
		require.NoError(t, countForeign(ctx, c, 998, 100000, false))
		cancel()
		require.ErrorIs(t, await(t, waiting), context.Canceled)
		g.open()
		require.NoError(t, await(t, done))

		err := c.Do(context.Background(), &Call{Proc: procEcho, Data: make([]byte, limit+1)})
		require.ErrorIs(t, err, transport.ErrMemoryLimit)
		require.ErrorContains(t, err, "ulimit -l")

		// It leaves no room for a second copy, which the server's pieces do not need.
		require.NoError(t, c.Do(ctx, &Call{Proc: Proc{testProgram, 1, 0}, Data: make([]byte, 5<<20)}))
		require.NoError(t, countForeign(ctx, c, 999, 1<<20, false))
	})
	require.Zero(t, mem.Process.Used())
}

func TestCallsWithoutWindowsRegisterSideBySide(t *testing.T) {
	r := newRig(t, foreign(memWith(soft.Personality{Name: "windowless", Pinned: true, NoWindows: true})))
	c, ctx := r.start(), r.ctx()
	var held atomic.Bool
	registering, release := make(chan struct{}), make(chan struct{})
	finish := sync.OnceFunc(func() { close(release) })
	defer finish()
	r.faults.SetHook(func(call verbstest.Call) error {
		if call.Name == "PD.Register" && !held.Swap(true) {
			close(registering)
			<-release
		}
		return nil
	})
	slow := async(func() error { return countForeign(ctx, c, 1, 9000, false) })
	await(t, registering)
	require.NoError(t, await(t, async(func() error { return countForeign(ctx, c, 2, 9000, false) })))
	finish()
	require.NoError(t, await(t, slow))
}

// Under a small limit, a link for RPC leaves the budget to transfers.
func TestLinksPinLittleOnASmallBudget(t *testing.T) {
	limitPinning(t, 64<<20)
	for sharing, most := range map[transport.Sharing]int64{transport.ShareNever: (156 + 180) << 10, transport.ShareAlways: (156 + 50) << 10} {
		t.Run(fmt.Sprint(sharing), func(t *testing.T) {
			const clients = 64
			r := newRig(t, memWith(soft.Personality{Name: "pinned", Pinned: true}))
			r.links.Sharing = sharing
			require.NoError(t, count(r.ctx(), r.start(), 0, 0))
			before := mem.Process.Used()
			for id := range uint32(clients) {
				require.NoError(t, count(r.ctx(), r.dial(Config{}), 1+id, 0))
			}
			require.LessOrEqual(t, (mem.Process.Used()-before)/clients, most, "both ends of a link")
		})
	}
}
