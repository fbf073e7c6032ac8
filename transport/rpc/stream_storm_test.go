package rpc

import (
	"bytes"
	"cmp"
	"context"
	"flag"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
)

var stormRounds = flag.Int("storm-rounds", 0, "calls, callbacks and messages each in TestEverythingArrivesOnce, with a link failure for each 100")

// stormSize is mostly small, and now and then needs a grant and several pieces.
func stormSize(id uint32) int {
	if id%211 == 0 {
		return 60000 + int(id%90000)
	}
	return int(id % 300)
}

func stormMessage(id uint32) []byte { return append(words(id), seeded(id, stormSize(id))...) }

func TestEverythingArrivesOnce(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		const workers = 8
		rounds := uint32(cmp.Or(*stormRounds, scaled(2400, 400))) / workers * workers
		// receive checks that s has each message of a worker once and in order, and no other.
		receive := func(s *Stream, worker uint32) error {
			next := worker
			err := eachMessage(s, func(msg []byte) error {
				if !bytes.Equal(stormMessage(next), msg) {
					return fmt.Errorf("message %d has come in place of %d, or has changed", word(msg, 0), next)
				}
				next += workers
				return nil
			})
			if err == nil && next != worker+rounds {
				return fmt.Errorf("the stream has ended before message %d", next)
			}
			return err
		}
		handlers := make(chan *Stream)
		r.mux.HandleStream(procStream, func(_ context.Context, req *Request, s *Stream) error {
			handlers <- s
			return receive(s, word(req.Args, 0))
		})
		c, peer := r.startWithCallbacks(Config{})

		var done atomic.Uint32
		var breaking sync.Mutex
		breaks := []func(){func() { r.faults.KillLinks() }, c.Reconnect, r.server.Reconnect}
		breakLink := func(n uint64) {
			breaking.Lock()
			defer breaking.Unlock()
			for ; c.Stats().Reconnects <= n && !t.Failed(); time.Sleep(50 * time.Microsecond) {
				if c.Stats().Connected {
					breaks[n%3]()
				}
			}
		}
		ctx := t.Context()
		var all sync.WaitGroup
		for worker := range uint32(workers) {
			up, err := c.Open(ctx, &Call{Proc: procStream, Args: words(worker)})
			require.NoError(t, err)
			down := await(t, handlers)
			all.Go(func() { assert.NoError(t, receive(up, worker)) })
			all.Go(func() {
				defer func() { assert.NoError(t, up.CloseSend()) }()
				for id := worker; id < rounds && !t.Failed(); id += workers {
					assert.NoError(t, up.Send(stormMessage(id)))
					assert.NoError(t, count(ctx, c, id, stormSize(id+1)))
					assert.NoError(t, down.Send(stormMessage(id)))
					assert.NoError(t, count(ctx, peer, rounds+id, stormSize(id+2)))
					if n := done.Inc(); n%100 == 50 {
						breakLink(uint64(n / 100))
					}
				}
			})
		}
		all.Wait()

		require.Equal(t, 2*int(rounds), len(r.runs))
		require.Equal(t, 2*rounds, r.total.Load(), "each call ran once")
		client, server := c.Stats(), r.server.Stats()
		require.GreaterOrEqual(t, client.Reconnects, uint64(rounds/100))
		require.Zero(t, client.DrainTimeouts+server.DrainTimeouts)
		t.Logf("%d calls, %d callbacks, %d messages each way, %d reconnects", server.Calls-workers, server.Callbacks, rounds, client.Reconnects)
	})
}
