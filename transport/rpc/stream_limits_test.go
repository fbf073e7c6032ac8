package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
)

// unreadLimit is how much of a stream may be unread before Send waits.
const unreadLimit = 256 << 10

// A feed sends numbered messages in the background.
type feed struct {
	size, total int
	sent        atomic.Int64
	done        <-chan error
}

func startFeed(s *Stream, size, total int) *feed {
	f := &feed{size: size, total: total}
	f.done = async(func() error {
		for i := range total {
			if err := s.Send(seeded(uint32(i), size)); err != nil {
				return err
			}
			f.sent.Inc()
		}
		return nil
	})
	return f
}

func (f *feed) requireAll(t *testing.T, s *Stream) {
	for i := range f.total {
		requireMessage(t, s, seeded(uint32(i), f.size))
	}
	require.NoError(t, await(t, f.done))
}

func TestStoppedStreamHoldsUpOnlyItsSender(t *testing.T) {
	for _, memory := range []int64{1 << 30, 4 << 20, 1} {
		t.Run(fmt.Sprint(memory), func(t *testing.T) {
			inLabs(t, func(t *testing.T, l lab) {
				held := l.holdStreams()
				l.mux.HandleStream(procChat, chat)
				server := l.listen(Config{MaxMemory: memory})
				c := l.dial(Config{MaxMemory: memory})
				settle()
				idle := server.Stats().MemoryBytes

				feeds := make(map[*Stream]*feed) // by their readers
				for size, total := range map[int]int{0: 2000, 1000: 300, 60000: 8, 500000: 2} {
					s, h := l.open(c, procStream), await(t, held)
					feeds[h.Stream], feeds[s] = startFeed(s, size, total), startFeed(h.Stream, size, total)
				}
				settle()
				for _, f := range feeds {
					require.Empty(t, f.done, "messages of %d bytes never wait", f.size)
					require.Less(t, int(f.sent.Load()-1)*f.size, unreadLimit)
				}
				// Twice, since the allowance grows with the messages.
				require.LessOrEqual(t, server.Stats().MemoryBytes, min(memory, idle+4*2*(unreadLimit+500000)))

				other := l.open(c, procChat)
				for i, size := range []int{0, 1000, 300000} {
					requireEcho(t, other, pattern(size))
					require.NoError(t, count(l.ctx(), c, uint32(i), size))
				}
				for s, f := range feeds {
					f.requireAll(t, s)
				}
			})
		})
	}
}

func TestUnreadMessagesAreFreedWithTheirStream(t *testing.T) {
	inLabs(t, func(t *testing.T, l lab) {
		const memory = 64 << 20
		held := l.holdStreams()
		l.listen(Config{MaxMemory: memory})
		c := l.dial(Config{MaxMemory: memory})
		for i := range 12 { // together they are several times what a peer may leave unread
			s, h := l.open(c, procStream), await(t, held)
			up, down := startFeed(s, 50000, 5), startFeed(h.Stream, 50000, 5)
			require.NoError(t, errors.Join(await(t, up.done), await(t, down.done)), i)
			if i%2 == 0 {
				h.result <- nil
				settle()
			}
			require.NoError(t, s.Close())
			settle()
		}
	})
}

func TestStreamsTakeNoCredits(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procChat, chat)
		g := r.gate(echo)
		r.listen(Config{Credits: 1})
		c := r.dial(Config{})
		for range 3 {
			requireEcho(t, r.open(c, procChat), pattern(1))
		}
		require.Zero(t, c.Stats().InFlight)
		running := start(r.ctx(), c, &Call{Proc: procTest})
		await(t, g.entered)
		requireEcho(t, r.open(c, procChat), pattern(1))
		g.open()
		require.NoError(t, await(t, running))
		require.Zero(t, c.Stats().CreditStalls)
	})
}

func TestTenThousandStreamsByDefault(t *testing.T) {
	softwareOnly(t)
	if testing.Short() {
		t.Skip("the race detector is slow with so many goroutines")
	}
	r := newRig(t, connDevice())
	r.mux.HandleStream(procChat, chat)
	c, ctx := r.start(), r.ctx()
	var all []*Stream
	for i := range uint32(10000) {
		s, err := c.Open(ctx, &Call{Proc: procChat, Args: pattern(100)})
		require.NoError(t, err)
		require.NoError(t, s.Send(words(i)))
		all = append(all, s)
	}
	_, err := c.Open(ctx, &Call{Proc: procChat})
	require.ErrorIs(t, err, ErrTooManyStreams)
	require.ErrorIs(t, err, ErrNotSent)
	require.ErrorContains(t, err, "Config.MaxStreams")
	for i, s := range all {
		requireMessage(t, s, words(uint32(i)))
	}
	require.NoError(t, count(ctx, c, 1, 0))
	requireEcho(t, r.open(r.dial(Config{}), procChat), []byte("the limit is each client's own"))
}

func TestStreamThatEndsMakesRoomAtOnce(t *testing.T) {
	each(t, connWires(), func(t *testing.T, r *rig) {
		r.mux.HandleStream(procChat, chat)
		r.listen(Config{MaxStreams: 2})
		c, outer := r.dial(Config{}), r.ctx()
		r.open(c, procChat)
		for i := range scaled(150, 15) {
			ctx, cancel := context.WithCancel(outer)
			s, err := c.Open(ctx, &Call{Proc: procChat})
			require.NoError(t, err, i)
			requireEcho(t, s, pattern(i))
			_, err = c.Open(ctx, &Call{Proc: procChat})
			require.ErrorIs(t, err, ErrTooManyStreams)
			switch i % 3 {
			case 0:
				require.NoError(t, s.Close())
			case 1:
				require.NoError(t, s.CloseSend())
				require.Equal(t, io.EOF, recvError(s))
			}
			cancel()
		}
	})
}
