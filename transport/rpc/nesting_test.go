package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Each of three servers heads a chain through the other two, so every client carries calls of every depth.
func TestChainOfReplicas(t *testing.T) {
	const credits = 4
	for _, d := range connWires() {
		for _, memory := range []int64{0, 256 << 10} {
			t.Run(fmt.Sprint(d.name, "/", memory), func(t *testing.T) {
				rigs := []*rig{newRig(t, d), newRig(t, d), newRig(t, d)}
				clients := make([]*Client, len(rigs))
				size, calls := 1000, scaled(40, 2*credits)
				var heads sync.WaitGroup // none goes on until they hold all the credits
				if memory == 0 {
					heads.Add(len(rigs) * credits)
				} else {
					size = 100000
				}
				connected := make(chan struct{})
				for i, r := range rigs {
					r.mux.Handle(procTest, func(ctx context.Context, req *Request, reply *Reply) error {
						<-connected
						left := word(req.Args, 0)
						if left == 0 {
							return echo(ctx, req, reply)
						}
						if left == 2 && memory == 0 && r.total.Inc() <= credits {
							heads.Done()
							heads.Wait()
						}
						results, err := clients[(i+1)%len(rigs)].Call(ctx, procTest, append(words(left-1), req.Args[4:]...))
						_, _ = reply.Write(results)
						return err
					})
					r.listen(Config{Credits: credits, MaxMemory: memory})
					clients[i] = r.dial(Config{})
				}
				close(connected)

				ctx := rigs[0].ctx()
				var all []<-chan error
				for i := range uint32(len(rigs) * calls) {
					all = append(all, async(func() error {
						results, err := clients[i%3].Call(ctx, procTest, append(words(2), seeded(i, size)...))
						assert.True(t, err != nil || string(results[4:]) == string(seeded(i, size)))
						return err
					}))
				}
				for _, done := range all {
					require.NoError(t, await(t, done))
				}
				for _, r := range rigs {
					require.EqualValues(t, 3*calls, r.server.Stats().Calls)
				}
			})
		}
	}
}

func TestCallbacksThatCallBackEnd(t *testing.T) {
	for name, cfg := range map[string]Config{"one credit": {Credits: 1}, "no memory": {MaxMemory: 1}} {
		t.Run(name, func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				l.mux.Handle(procTest, func(ctx context.Context, req *Request, reply *Reply) (err error) {
					if left := word(req.Args, 0); left > 0 {
						_, err = req.Peer.Call(ctx, procTest, append(words(left-1), req.Args[4:]...))
					}
					return errors.Join(err, echo(ctx, req, reply))
				})
				cfg.Callbacks = &l.mux
				l.listen(cfg)
				var all []<-chan error
				for range 2 {
					c := l.dial(cfg)
					for _, size := range []int{0, 5000, 100000} {
						all = append(all, start(t.Context(), c, &Call{Proc: procTest, Args: append(words(7), pattern(size)...)}))
					}
				}
				time.Sleep(labPeerTimeout / 2)
				for _, done := range all {
					require.Len(t, done, 1, "a nested call waits for the calls around it")
					require.NoError(t, <-done)
				}
			})
		})
	}
}

func TestNestedDeadlineKeepsItsKind(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		l.mux.Handle(procTest, func(ctx context.Context, req *Request, _ *Reply) error {
			if len(req.Args) == 0 {
				<-ctx.Done()
				return ctx.Err()
			}
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			return req.Peer.Do(ctx, &Call{Proc: procTest})
		})
		l.listen(Config{})
		c := l.dial(Config{Callbacks: &l.mux})
		for limit, inner := range map[time.Duration]bool{time.Second / 2: false, 2 * time.Second: true} {
			ctx, cancel := context.WithTimeout(t.Context(), limit)
			defer cancel()
			_, err := c.Call(ctx, procTest, words(1))
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.NotErrorIs(t, err, context.Canceled)
			require.Equal(t, inner, errors.Is(err, ErrSystem), "it tells whose deadline has passed")
		}
	})
}
