package rpc

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestSmallBudget(t *testing.T) {
	const limit = 8 << 20
	all := []device{
		memWith(soft.Personality{Name: "pinned", Pinned: true}),
		memWith(soft.Personality{Name: "windowless", Pinned: true, NoWindows: true}),
	}
	if onRDMA() {
		all = devices()
	}
	if mem.Process.Limit() != limit {
		defer func(b *mem.Budget) { mem.Process = b }(mem.Process)
		mem.Process = mem.NewBudget(limit)
	}
	each(t, all, func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, ctx := r.start(), r.ctx()

		// Both sides share the budget, and want many times more than it has.
		var callers sync.WaitGroup
		for caller := range uint32(scaled(16, 6)) {
			callers.Go(func() {
				for i := range uint32(scaled(4, 2)) {
					assert.NoError(t, count(ctx, c, caller*10+i, 1<<20-int(caller%3)*300000))
					if caller == 0 {
						c.Reconnect()
					}
				}
			})
		}
		callers.Wait()
		// A caller can have its reply before the server has seen the Write complete.
		eventually(t, "the last replies are unpinned", func() bool {
			memory.mu.Lock()
			defer memory.mu.Unlock()
			return serverSide.busy == 0
		})

		done := start(ctx, c, &Call{Proc: procTest, Data: pattern(1 << 20)})
		await(t, g.entered)
		memory.mu.Lock()
		assert.Zero(t, serverSide.busy, "a slow handler pins nothing")
		memory.mu.Unlock()

		// A call that must wait for that one to end holds up no other.
		large, cancel := context.WithCancel(ctx)
		waiting := start(large, c, &Call{Proc: procEcho, Data: make([]byte, limit/2)})
		eventually(t, "the large call waits", func() bool {
			memory.mu.Lock()
			defer memory.mu.Unlock()
			return clientSide.line.len() == 1
		})
		require.NoError(t, count(ctx, c, 998, 100000))
		cancel()
		require.ErrorIs(t, await(t, waiting), context.Canceled)
		g.open()
		require.NoError(t, await(t, done))

		err := c.Do(context.Background(), &Call{Proc: procEcho, Data: make([]byte, limit+1)})
		require.ErrorIs(t, err, transport.ErrMemoryLimit)
		require.ErrorContains(t, err, "ulimit -l")

		// It fits the client's side, and leaves no room for the server's.
		err = c.Do(context.Background(), &Call{Proc: procEcho, Data: make([]byte, 5<<20)})
		require.ErrorIs(t, err, transport.ErrMemoryLimit)
		require.ErrorContains(t, err, "did not run")
		require.NoError(t, count(ctx, c, 999, 1<<20))
	})
	require.Zero(t, mem.Process.Used())
}

func TestCallsWithoutWindowsRegisterSideBySide(t *testing.T) {
	r := newRig(t, memWith(soft.Personality{Name: "windowless", Pinned: true, NoWindows: true}))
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
	slow := async(func() error { return count(ctx, c, 1, 9000) })
	await(t, registering)
	require.NoError(t, await(t, async(func() error { return count(ctx, c, 2, 9000) })))
	finish()
	require.NoError(t, await(t, slow))
}

func TestBlockSizes(t *testing.T) {
	require.Equal(t, 1<<20+headroom, blockSize(1<<20+codec.MaxCallHeader))
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.IntRange(0, maxPayload).Draw(t, "n")
		size := blockSize(n)
		require.GreaterOrEqual(t, size, n)
		require.LessOrEqual(t, size, max(n+n/4, 16<<10)+headroom)
		require.Equal(t, size, blockSize(size))
	})
}
