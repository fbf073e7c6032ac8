package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs/verbstest"
)

// randomWork makes calls and streams of random sizes and depths. What each does follows from its seed.
type randomWork struct {
	noise   []byte // payloads are parts of this
	observe func()
}

// largestRandomPayload is just over what may be sent without a grant.
const largestRandomPayload = 72 << 10

func (w *randomWork) payload(random *rand.Rand) []byte {
	size := []int{0, random.IntN(2000), random.IntN(largestRandomPayload), largestRandomPayload - random.IntN(2000)}[random.IntN(4)]
	return w.noise[random.IntN(len(w.noise)-size):][:size]
}

func pause(random *rand.Rand) time.Duration {
	return time.Duration(random.IntN(10000)) * time.Microsecond
}

// plan returns a call's payloads, and the source of its other choices.
func (w *randomWork) plan(seed uint32) (data, results []byte, random *rand.Rand) {
	random = rand.New(rand.NewPCG(uint64(seed), 0))
	return w.payload(random), w.payload(random), random
}

func (w *randomWork) call(ctx context.Context, to doer, seed, depth uint32) error {
	data, results, _ := w.plan(seed)
	call := Call{Proc: procTest, Args: words(seed, depth), Data: data}
	err := to.Do(ctx, &call)
	if err == nil && !bytes.Equal(results, call.Results) {
		return errors.New("the results have changed")
	}
	return err
}

func (w *randomWork) handle(ctx context.Context, req *Request, reply *Reply) error {
	want, results, random := w.plan(word(req.Args, 0))
	if random.IntN(2) == 0 {
		req.Release()
	}
	defer w.observe()
	time.Sleep(pause(random))
	if depth := word(req.Args, 1); depth > 0 {
		if err := w.call(ctx, req.Peer, random.Uint32(), depth-1); err != nil {
			return err
		}
	}
	if data, _, _ := Opaque(req.Args[8:]); !bytes.Equal(want, data) {
		return errors.New("the arguments have changed")
	}
	_, err := reply.Write(results)
	return err
}

func (w *randomWork) stream(ctx context.Context, c *Client, random *rand.Rand) error {
	s, err := c.Open(ctx, &Call{Proc: procChat})
	if err != nil {
		return err
	}
	defer s.Close()
	messages := [][]byte{w.payload(random), w.payload(random), w.payload(random)}
	sent := async(func() error {
		for _, msg := range messages {
			if err := s.Send(msg); err != nil {
				return err
			}
		}
		return s.CloseSend()
	})
	for _, want := range messages {
		time.Sleep(pause(random))
		if got, err := s.Recv(nil); err != nil {
			return err
		} else if !bytes.Equal(want, got) {
			return errors.New("a message has changed")
		}
	}
	if err := recvError(s); !errors.Is(err, io.EOF) {
		return fmt.Errorf("no clean end: %w", err)
	}
	return <-sent
}

// once does one piece of work, and may give it up.
func (w *randomWork) once(ctx context.Context, c *Client, random *rand.Rand) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var expected error
	switch random.IntN(6) {
	case 0:
		expected = context.Canceled
		defer time.AfterFunc(2*pause(random), cancel).Stop()
	case 1:
		expected = context.DeadlineExceeded
		ctx, cancel = context.WithTimeout(ctx, 2*pause(random))
		defer cancel()
	}
	if random.IntN(4) == 0 {
		err = w.stream(ctx, c, random)
	} else {
		err = w.call(ctx, c, random.Uint32(), random.Uint32N(4))
	}
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func TestRandomWorkEndsWithinMaxMemory(t *testing.T) {
	// The reserve, an eighth, holds two payloads on each of three levels: two of calls and one of messages.
	const enough = 8 * 3 * 2 * (largestRandomPayload + 4<<10)
	seed := verbstest.Seed(t)
	for _, memory := range []int64{enough, 100 << 10} {
		t.Run(fmt.Sprint(memory), func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				var waited atomic.Bool
				w := &randomWork{noise: pattern(4 * largestRandomPayload)}
				l.mux.Handle(procTest, w.handle)
				l.mux.HandleStream(procChat, chat)
				cfg := Config{MaxMemory: memory, Credits: 24, Callbacks: &l.mux}
				server := l.listen(cfg)
				w.observe = func() {
					stats := server.Stats()
					waited.CompareAndSwap(false, stats.Waiting > 0)
					assert.LessOrEqual(t, stats.MemoryBytes, int64(enough))
				}
				var all sync.WaitGroup
				var clients []*Client
				for i := range uint64(4) {
					c := l.dial(cfg)
					clients = append(clients, c)
					for j := range uint64(32) {
						ctx, random := l.ctx(), rand.New(rand.NewPCG(seed, i<<32|j))
						all.Go(func() {
							for range 2 {
								assert.NoError(t, w.once(ctx, c, random))
							}
						})
					}
				}
				all.Wait()
				require.True(t, waited.Load(), "memory was never short")
				settle()
				for _, c := range clients {
					require.Zero(t, c.Stats().InFlight)
				}
				stats := server.Stats()
				require.Zero(t, stats.Running+stats.Waiting)
				require.LessOrEqual(t, stats.MemoryBytes, 4*memory/64, "only allowances are left")
			})
		})
	}
}

func TestANewClientsSmallCallsPassACallThatIsOverMaxMemory(t *testing.T) {
	const limit = 4 << 20
	each(t, wires(), func(t *testing.T, r *rig) {
		g := r.gate(func(context.Context, *Request, *Reply) error { return nil })
		r.listen(Config{MaxMemory: limit})
		huge := start(r.ctx(), r.dial(Config{}), &Call{Proc: procTest, Data: make([]byte, limit+1)})
		await(t, g.entered)
		require.NoError(t, count(r.ctx(), r.dial(Config{}), 1, 9000))
		g.open()
		require.NoError(t, await(t, huge))
	})
}
