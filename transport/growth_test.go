package transport_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

// A countingContext counts how often a call looks at it, which is each time that it is woken.
type countingContext struct {
	context.Context
	looks int // under the Conn's lock
}

func (c *countingContext) Err() error {
	c.looks++
	return c.Context.Err()
}

func TestWaitingWritersAreWokenInTurn(t *testing.T) {
	writers := sized(1000, 100)
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.Window = 4 << 10 })
	client, server := r.pair()
	ctx := &countingContext{Context: limited(t)}
	quitter, quit := context.WithCancel(limited(t))
	var sent, gaveUp sync.WaitGroup
	for range writers {
		sent.Go(func() { assert.NoError(t, client.SendMessage(ctx, make([]byte, 5<<10))) })
		gaveUp.Go(func() { _ = client.SendMessage(quitter, nil) })
	}
	for got := 0; got < writers; {
		if got == writers/2 {
			quit() // those that leave the line must not take a turn with them
		}
		msg, err := server.ReceiveMessage(limited(t), nil)
		require.NoError(t, err)
		got += min(1, len(msg))
	}
	quit()
	sent.Wait()
	gaveUp.Wait()
	assert.Less(t, ctx.looks, 40*writers)
}

func TestAMessageReceivedInManyCallsIsCopiedOnlyOnceMore(t *testing.T) {
	const size = 4 << 20
	r := newRig(t, onMem)
	r.configure(func(c *transport.Config) { c.Window = 16 << 10 })
	client, server := r.pair()
	data := noiseBytes(1, size)
	sending := start(func() error { return client.SendMessage(limited(t), data) })

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	var msg []byte
	calls := 0
	for err := io.ErrNoProgress; err != nil; calls++ {
		msg, err = server.ReceiveMessage(&countdownContext{Context: context.Background(), looks: 6}, nil)
		if err != nil {
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
	}
	runtime.ReadMemStats(&after)
	require.NoError(t, sending.wait(t))
	assert.True(t, bytes.Equal(data, msg))
	assert.Greater(t, calls, 50)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(12*size), "in %d calls", calls)
}

// A countdownContext ends after it has been looked at so many times.
type countdownContext struct {
	context.Context
	looks int
}

func (c *countdownContext) Err() error {
	c.looks--
	if c.looks < 0 {
		return context.DeadlineExceeded
	}
	return nil
}

func BenchmarkWriters(b *testing.B) {
	for _, writers := range []int{100, 10_000} {
		b.Run(fmt.Sprint(writers), func(b *testing.B) {
			client, server := builtIn(b, "tcp://127.0.0.1:0").pair()
			go func() { _, _ = io.Copy(io.Discard, server) }()
			data := make([]byte, 32<<10)
			var all sync.WaitGroup
			for i := range writers {
				all.Go(func() {
					for n := i; n < b.N; n += writers {
						write(b, client, data)
					}
				})
			}
			all.Wait()
		})
	}
}
