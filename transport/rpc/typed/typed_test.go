package typed_test

import (
	"bytes"
	"context"
	"errors"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

type record struct {
	Name   string
	Blob   []byte
	Sizes  []uint64
	Labels map[string]bool
	Next   *record
}

func proc[A, R any](n uint32) typed.Proc[A, R] {
	return typed.Proc[A, R]{Program: 0x20000002, Version: 1, Procedure: n}
}

func same[T any](_ context.Context, v T) (T, error) { return v, nil }

func connect(t *testing.T, mux *rpc.Mux) *rpc.Client {
	server, err := rpc.Listen("mem://"+t.Name(), mux, nil)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	client, err := rpc.Dial(t.Context(), server.URL(), &rpc.Config{Auth: &rpc.AuthSys{UID: 7}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

func TestValuesComeBack(t *testing.T) {
	var mux rpc.Mux
	proc[record, record](1).Handle(&mux, same)
	proc[*record, *record](2).Handle(&mux, same)
	proc[struct{}, uint32](3).Handle(&mux, func(ctx context.Context, _ struct{}) (uint32, error) {
		return typed.Request(ctx).Auth.UID, nil
	})
	c, ctx := connect(t, &mux), t.Context()

	var sent, got []record
	for i, size := range []int{1, 200001, 200001, 5} {
		r := record{Name: "é", Blob: bytes.Repeat([]byte{byte(i)}, size), Sizes: []uint64{1 << 60}, Labels: map[string]bool{"a": true}}
		next := r
		r.Next = &next
		back, err := proc[record, record](1).Call(ctx, c, r)
		require.NoError(t, err)
		sent, got = append(sent, r), append(got, back)
	}
	require.Equal(t, sent, got, "later calls leave earlier results alone")

	back, err := proc[*record, *record](2).Call(ctx, c, &sent[0])
	require.NoError(t, err)
	require.Equal(t, &sent[0], back)

	uid, err := proc[struct{}, uint32](3).Call(ctx, c, struct{}{})
	require.NoError(t, err)
	require.EqualValues(t, 7, uid)
	require.Nil(t, typed.Request(ctx))
}

func TestErrors(t *testing.T) {
	var mux rpc.Mux
	proc[[]uint64, []uint64](1).Handle(&mux, same)
	proc[int, int](2).Handle(&mux, same)
	proc[struct{}, struct{}](3).Handle(&mux, func(context.Context, struct{}) (struct{}, error) {
		return struct{}{}, errors.New("out of stock")
	})
	c, ctx := connect(t, &mux), t.Context()

	_, err := proc[uint32, []uint64](1).Call(ctx, c, 1<<31-1)
	require.ErrorIs(t, err, rpc.ErrGarbageArgs, "a length with nothing behind it")
	_, err = proc[int64, int](2).Call(ctx, c, 1)
	require.ErrorIs(t, err, rpc.ErrGarbageArgs)
	require.ErrorContains(t, err, "left over")
	_, err = proc[int, int64](2).Call(ctx, c, 1)
	require.ErrorContains(t, err, "not a int64")
	_, err = proc[chan int, int](2).Call(ctx, c, nil)
	require.ErrorContains(t, err, "encode the arguments")
	_, err = proc[struct{}, struct{}](3).Call(ctx, c, struct{}{})
	require.ErrorIs(t, err, rpc.ErrSystem)
	require.ErrorContains(t, err, "out of stock")

	ring := new(record)
	ring.Next = ring
	_, err = proc[*record, int](2).Call(ctx, c, ring)
	require.ErrorContains(t, err, "refers to itself")

	if math.MaxInt > math.MaxInt32 {
		_, err = proc[map[string][]int, int](2).Call(ctx, c, map[string][]int{"": {math.MaxInt}})
		require.ErrorContains(t, err, "use int64", "an int is never cut short")
	}
}

func TestWhatAHandlerKeepsStaysItsOwn(t *testing.T) {
	type remains struct {
		ctx  context.Context
		args []byte
	}
	var mux rpc.Mux
	const calls = 20
	kept := make(chan remains, calls)
	keep := proc[[]byte, struct{}](1)
	keep.Handle(&mux, func(ctx context.Context, args []byte) (struct{}, error) {
		kept <- remains{ctx, args}
		return struct{}{}, nil
	})
	c := connect(t, &mux)
	args := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, 8+i%2*20000) }
	for i := range calls {
		_, err := keep.Call(t.Context(), c, args(i))
		require.NoError(t, err)
	}
	xids := make(map[uint32]bool)
	for i := range calls {
		k := <-kept
		require.True(t, bytes.Equal(args(i), k.args))
		req := typed.Request(k.ctx)
		require.Empty(t, req.Args)
		xids[req.XID] = true
	}
	require.Len(t, xids, calls)
}

// forwarder is an rpc.Caller of the user's own.
type forwarder struct{ rpc.Caller }

func TestAnyCallerServes(t *testing.T) {
	double := typed.Proc[int32, int32]{Program: 0x20000001, Version: 1, Procedure: 1}
	repeat := typed.StreamProc[int32, struct{}, int32]{Program: 0x20000001, Version: 1, Procedure: 2}
	var mux rpc.Mux
	double.Handle(&mux, func(_ context.Context, n int32) (int32, error) { return 2 * n, nil })
	repeat.Handle(&mux, func(_ context.Context, n int32, s *typed.Stream[int32, struct{}]) error { return s.Send(n) })
	server, err := rpc.Listen("mem://"+t.Name(), &mux, nil)
	require.NoError(t, err)
	defer server.Close()
	pool, err := rpc.NewPool([]string{server.URL()}, nil)
	require.NoError(t, err)
	defer pool.Close()

	for _, c := range []rpc.Caller{pool, forwarder{pool}} {
		n, err := double.Call(t.Context(), c, 21)
		require.NoError(t, err)
		require.EqualValues(t, 42, n)
		s, err := repeat.Open(t.Context(), c, 7)
		require.NoError(t, err)
		n, err = s.Recv()
		require.NoError(t, err)
		require.EqualValues(t, 7, n)
		require.NoError(t, s.Close())
	}
}
