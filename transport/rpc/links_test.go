package rpc

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs/verbstest"
)

// linkStorm makes calls and callbacks of all sizes, some of them cut short, until harm has been done so many times.
func linkStorm(t *testing.T, r *rig, c *Client, peer *Peer, times int, harm func(progress func())) {
	var next atomic.Uint32
	var stop atomic.Bool
	var callers sync.WaitGroup
	for _, to := range []doer{c, c, c, c, c, c, peer, peer} {
		callers.Go(func() {
			for !stop.Load() {
				id, limit := next.Inc(), patience
				if id%7 == 0 {
					limit = time.Duration(id%100) * 20 * time.Microsecond
				}
				ctx, cancel := context.WithTimeout(context.Background(), limit)
				err := count(ctx, to, id, []int{0, 100, 5000, 20000, 40000}[id%5])
				cancel()
				if limit == patience || !errors.Is(err, context.DeadlineExceeded) {
					assert.NoError(t, err)
					assert.Equal(t, 1, r.ran(id))
				}
			}
		})
	}
	func() {
		defer callers.Wait()
		defer stop.Store(true)
		for range times {
			harm(func() {
				goal := next.Load() + 16
				eventually(t, "calls go on", func() bool { return next.Load() >= goal })
			})
		}
	}()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	for id := range next.Load() {
		require.LessOrEqual(t, r.ran(id+1), 1)
	}
}

// The server hears nothing of a silent link's end, and gets what was on it after the resends.
func TestLinksFallSilent(t *testing.T) {
	random := rand.New(rand.NewPCG(verbstest.Seed(t), 0))
	each(t, cableDevices(), func(t *testing.T, r *rig) {
		c := r.startCabled(Config{Links: 2, Credits: 8})
		linkStorm(t, r, c.Client, c.peer, 2, func(progress func()) {
			eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
			progress()
			i := random.IntN(2)
			c.cables[i].Silence()
			defer c.cables[i].Mend()
			eventually(t, "the link is left", func() bool { return c.path(i).Active == 0 })
			progress()
		})
	})
}

func TestACallMovesToAnotherLinkWhileItRuns(t *testing.T) {
	r := newRig(t, tcpDevice)
	g := r.gate(echo)
	c := r.startCabled(Config{Links: 2})
	eventually(t, "each cable has a link", func() bool { return c.path(0).Active == 1 && c.path(1).Active == 1 })
	ctx, cancel := context.WithCancel(r.ctx())
	var calls []<-chan error
	var handlers []context.Context
	for range 4 {
		calls = append(calls, start(ctx, c.Client, &Call{Proc: procTest}))
		handlers = append(handlers, await(t, g.entered))
	}
	c.cables[0].Silence()
	eventually(t, "the link is left", func() bool {
		require.NoError(t, c.Do(ctx, &Call{Proc: procEcho})) // in case a false alarm has left nothing owed on it
		return c.path(0).Active == 0
	})
	cancel()
	for i, done := range calls {
		require.ErrorIs(t, await(t, done), context.Canceled)
		await(t, handlers[i].Done())
	}
	g.open()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	require.Empty(t, g.entered, "none ran again")
}

func TestLinksNeedAnXprtServerOnLinks(t *testing.T) {
	softwareOnly(t)
	each(t, streamWires(), func(t *testing.T, r *rig) {
		r.listen(Config{})
		require.NoError(t, count(r.ctx(), r.dial(Config{Links: 2}), 1, 0))
	})
	_, err := Dial(t.Context(), "mem://none", &Config{Links: 17})
	require.ErrorContains(t, err, "invalid Config.Links 17: use 1 to 16")
}
