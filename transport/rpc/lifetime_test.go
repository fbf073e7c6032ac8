package rpc

import (
	"bytes"
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// These tests use a Reply, a Request or a Buffer after its end, as a mistaken program would.

// procMeddle runs while something from an earlier call to procTest is misused.
var procMeddle = Proc{testProgram, 1, 10}

// rounds is enough calls for anything pooled to pass from one client to another.
const rounds = 50

func TestKeptReplyRefusesEverything(t *testing.T) {
	for name, end := range map[string]func() error{
		"returned": func() error { return nil },
		"failed":   func() error { return ErrGarbageArgs },
		"panicked": func() error { panic("oops") },
	} {
		t.Run(name, func(t *testing.T) {
			r, kept := newRig(t, memDevice), make(chan []*Reply, 1)
			r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error {
				copied := *reply
				kept <- []*Reply{reply, &copied, new(Reply)}
				return end()
			})
			r.mux.Handle(procMeddle, func(context.Context, *Request, *Reply) error {
				for _, reply := range <-kept {
					_, err := reply.Write(words(1))
					assert.ErrorIs(t, err, errReplied)
					assert.ErrorIs(t, reply.WriteData(words(1)), errReplied)
					buf, err := reply.Alloc(4)
					assert.ErrorIs(t, err, errReplied)
					assert.Nil(t, buf)
				}
				return nil
			})
			first, second, ctx := r.start(), r.dial(Config{}), r.ctx()
			for range rounds {
				_, _ = first.Call(ctx, procTest, nil)
				results, err := second.Call(ctx, procMeddle, nil)
				require.NoError(t, err)
				require.Empty(t, results)
			}
		})
	}
}

func TestWriteThatRacesWithTheReturnIsWholeOrRefused(t *testing.T) {
	r, piece := newRig(t, memDevice), pattern(1000)
	accepted := make(chan int, 1)
	r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error {
		writing := make(chan struct{})
		go func() {
			n := 0
			for ; n < 200; n++ {
				if n == 1 {
					close(writing)
				}
				if _, err := reply.Write(piece); err != nil {
					assert.ErrorIs(t, err, errReplied)
					break
				}
			}
			accepted <- n
		}()
		<-writing
		return nil
	})
	c, ctx := r.start(), r.ctx()
	for range rounds {
		results, err := c.Call(ctx, procTest, nil)
		require.NoError(t, err)
		requireSame(t, bytes.Repeat(piece, await(t, accepted)), results)
	}
}

func TestKeptRequestStaysItsOwn(t *testing.T) {
	type remains struct {
		ctx    context.Context
		req    *Request
		before Request
	}
	alice := &AuthSys{Machine: "alice", UID: 1, GID: 2, Groups: []uint32{3, 4}}
	bob := &AuthSys{Machine: "bob", UID: 5, GID: 6, Groups: []uint32{7, 8}}
	for name, size := range map[string]int{"small": 100, "large": 200000} {
		t.Run(name, func(t *testing.T) {
			r, kept := newRig(t, tcpDevice), make(chan remains, 1)
			r.mux.Handle(procTest, func(ctx context.Context, req *Request, _ *Reply) error {
				kept <- remains{ctx, req, *req}
				if req.XID%2 == 0 {
					req.Release()
				}
				return nil
			})
			r.mux.Handle(procMeddle, func(context.Context, *Request, *Reply) error {
				k := <-kept
				assert.ErrorIs(t, k.ctx.Err(), context.Canceled)
				if k.req.XID%2 == 0 {
					assert.Zero(t, cap(k.req.Args), "it has released them")
				} else {
					k.req.Release() // too late
					assert.True(t, bytes.Equal(seeded(1, size), k.req.Args))
				}
				assert.Equal(t, procTest, k.req.Proc)
				assert.Equal(t, k.before.Remote, k.req.Remote)
				assert.Equal(t, alice, k.req.Auth)
				assert.Equal(t, alice, k.before.Auth)
				return nil
			})
			r.listen(Config{})
			first, second, ctx := r.dial(Config{Auth: alice}), r.dial(Config{Auth: bob}), r.ctx()
			for i := 0; i < rounds && !t.Failed(); i++ {
				require.NoError(t, first.Do(ctx, &Call{Proc: procTest, Args: seeded(1, size)}))
				require.NoError(t, second.Do(ctx, &Call{Proc: procMeddle, Args: seeded(2, size)}))
			}
		})
	}
}

func TestKeptArgsMeetNoOtherClient(t *testing.T) {
	r, kept := newRig(t, memDevice), make(chan []byte, 1)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
		kept <- req.Args
		return nil
	})
	r.mux.Handle(procMeddle, func(ctx context.Context, req *Request, reply *Reply) error {
		args := <-kept
		if !bytes.Equal(seeded(1, 100), args) {
			return errors.New("the kept slice has other bytes")
		}
		clear(args)
		return echo(ctx, req, reply)
	})
	first, second, ctx := r.start(), r.dial(Config{}), r.ctx()
	for range rounds {
		require.NoError(t, first.Do(ctx, &Call{Proc: procTest, Args: seeded(1, 100)}))
		results, err := second.Call(ctx, procMeddle, seeded(2, 100))
		require.NoError(t, err)
		require.Equal(t, seeded(2, 100), results)
	}
}

func TestClosedBufferIsEmpty(t *testing.T) {
	r := newRig(t, memDevice)
	b, err := NewBuffer(9000)
	require.NoError(t, err)
	closes := []<-chan error{async(b.Close), async(b.Close)}
	require.NotEqual(t, await(t, closes[0]) == nil, await(t, closes[1]) == nil, "exactly one Close succeeds")

	next := r.buffer(9000) // likely at the same address
	require.True(t, b.Bytes() == nil)
	require.ErrorContains(t, b.Close(), "closed already")
	require.NoError(t, r.start().Do(r.ctx(), &Call{Proc: procFill, Args: words(9000), Into: next}))
	requireSame(t, pattern(9000), next)
}

func TestBufferThatAwaitsResultsStaysOpen(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	b, err := NewBuffer(100)
	require.NoError(t, err)
	done := start(r.ctx(), r.start(), &Call{Proc: procTest, Args: words(7), Results: b.Bytes()[:0]})
	await(t, g.entered)
	require.ErrorContains(t, b.Close(), "a call is using")
	g.open()
	require.NoError(t, await(t, done))
	require.Equal(t, words(7), b.Bytes()[:4])
	require.NoError(t, b.Close())
}
