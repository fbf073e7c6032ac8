package epoch

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"pgregory.net/rapid"
)

func TestGateAdmitsOneEpoch(t *testing.T) {
	var g Gate
	require.False(t, g.Enter(0), "the zero gate is open")
	require.NoError(t, g.Close(t.Context()))
	last := uint32(7)
	for _, epoch := range []uint32{1, 1<<32 - 1, 0, 1 << 31} {
		g.Reopen(epoch)
		require.False(t, g.Enter(last), "a reader of the last epoch got in")
		require.True(t, g.Enter(epoch))
		require.True(t, g.Enter(epoch))
		g.Exit()
		g.Exit()
		require.NoError(t, g.Close(t.Context()))
		require.False(t, g.Enter(epoch))
		last = epoch
	}
}

func TestCloseWaitsForEveryReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Gate
		for epoch := range uint32(3) {
			g.Reopen(epoch)
			g.wake() // as the last reader of the epoch before may have left it
			require.True(t, g.Enter(epoch))
			require.True(t, g.Enter(epoch))
			closed := make(chan error, 1)
			go func() { closed <- g.Close(t.Context()) }()
			for range 2 {
				synctest.Wait()
				require.Empty(t, closed, "Close returned with a reader inside")
				require.False(t, g.Enter(epoch))
				g.Exit()
			}
			require.NoError(t, <-closed)
		}
	})
}

func TestCloseGivesUpAndResumes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Gate
		g.Reopen(1)
		require.Panics(t, func() { g.Reopen(2) })
		require.True(t, g.Enter(1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, g.Close(ctx), context.DeadlineExceeded)
		require.False(t, g.Enter(1))
		require.Panics(t, func() { g.Reopen(2) })
		g.Exit()
		require.NoError(t, g.Close(ctx), "with no reader there is nothing to wait for")
		g.Reopen(2)
	})
}

// The closer writes a plain variable that readers read, so the race detector checks the order too.
func TestGateUnderContention(t *testing.T) {
	var (
		g       Gate
		current uint32
		latest  atomic.Uint32
		entries atomic.Int64
		stop    atomic.Bool
		readers sync.WaitGroup
	)
	for range 4 {
		readers.Go(func() {
			for ; !stop.Load(); runtime.Gosched() {
				if epoch := latest.Load(); g.Enter(epoch) {
					entries.Inc()
					runtime.Gosched()
					assert.Equal(t, epoch, current)
					g.Exit()
				}
			}
		})
	}
	for epoch := uint32(1); epoch <= 2000; epoch++ {
		current = epoch
		g.Reopen(epoch)
		latest.Store(epoch)
		for seen := entries.Load(); entries.Load() == seen; {
			runtime.Gosched()
		}
		require.NoError(t, g.Close(t.Context()))
		current = 0
	}
	stop.Store(true)
	readers.Wait()
}

func TestEnterDoesNotAllocate(t *testing.T) {
	var g Gate
	g.Reopen(1)
	require.Zero(t, testing.AllocsPerRun(100, func() {
		if g.Enter(1) && !g.Enter(2) {
			g.Exit()
		}
	}))
}

func TestIDRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kind := Kind(rapid.IntRange(int(Recv), int(SharedRecv)).Draw(t, "kind"))
		epoch, index := rapid.Uint32().Draw(t, "epoch"), rapid.Uint64().Draw(t, "index")
		k, e, s := Split(ID(kind, epoch, index))
		require.Equal(t, [3]uint64{uint64(kind), uint64(epoch), index & IndexMask}, [3]uint64{uint64(k), uint64(e), s})
	})
}

func BenchmarkReadSection(b *testing.B) {
	var g Gate
	var mu sync.RWMutex
	g.Reopen(1)
	for _, peer := range []struct {
		name    string
		section func()
	}{
		{"Gate", func() {
			if g.Enter(1) {
				g.Exit()
			}
		}},
		{"RWMutex", func() {
			mu.RLock()
			defer mu.RUnlock()
		}},
	} {
		b.Run(peer.name, func(b *testing.B) {
			for b.Loop() {
				peer.section()
			}
		})
		b.Run(peer.name+"Contended", func(b *testing.B) {
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					peer.section()
				}
			})
		})
	}
}
