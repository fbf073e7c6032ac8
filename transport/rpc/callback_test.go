package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// startWithCallbacks returns a client that serves the rig's procedures too, and the server's Peer for it.
func (r *rig) startWithCallbacks(cfg Config) (*Client, *Peer) {
	peers := r.notePeers()
	r.listen(cfg)
	cfg.Callbacks = &r.mux
	return r.dial(cfg), await(r.t, peers)
}

func (r *rig) notePeers() <-chan *Peer {
	peers := make(chan *Peer, 64)
	r.mux.Admit(func(p *Peer) error {
		peers <- p
		return nil
	})
	return peers
}

func TestCallbacksAreCalls(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		// Each side calls the other from its handler, until the count is used up.
		r.mux.Handle(procTest, func(ctx context.Context, req *Request, _ *Reply) error {
			if n := word(req.Args, 0); n > 0 {
				return req.Peer.Do(ctx, &Call{Proc: procTest, Args: words(n - 1), Metadata: req.Metadata})
			}
			_, timed := ctx.Deadline()
			return &Error{Message: fmt.Sprint(req.Metadata["trace"], " ", timed)}
		})
		peers := r.notePeers()
		r.listen(Config{MaxPayload: 1 << 19})
		c := r.dial(Config{Callbacks: &r.mux})
		peer := await(t, peers)
		err := c.Do(r.ctx(), &Call{Proc: procTest, Args: words(3), Metadata: map[string]string{"trace": "t"}})
		require.Equal(t, "t true", as[*Error](t, err).Message)
		require.EqualValues(t, 2, r.server.Stats().Callbacks)

		results, err := peer.Call(r.ctx(), procEcho, []byte("odd"))
		require.NoError(t, err)
		require.Equal(t, "odd", string(results))
		require.ErrorIs(t, peer.Do(r.ctx(), &Call{Proc: Proc{7, 1, 1}}), ErrProgramUnavailable)
		require.ErrorIs(t, peer.Do(r.ctx(), &Call{Proc: procEcho, Into: []byte{}}), errCallbackInto)

		for i, size := range []int{4008, codec.MaxPiece - 4, codec.MaxPiece - 3, quota.Small, scaled(300000, 70000)} { // around the end of a frame
			require.NoError(t, count(r.ctx(), peer, uint32(10+i), size), size)
		}
		require.ErrorIs(t, peer.Do(r.ctx(), &Call{Proc: procFill, Args: words(1 << 20)}), ErrTooLarge)
		require.NoError(t, count(r.ctx(), c, 2, 100000), "the client's own bulk data still moves")
	})
}

func TestCallbacksHaveTheirOwnCredits(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, peer := r.startWithCallbacks(Config{Credits: 2})
		var calls []<-chan error
		for range 2 {
			calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest}))
			await(t, g.entered)
		}
		require.NoError(t, count(r.ctx(), peer, 1, 100))

		ctx, cancel := context.WithCancel(r.ctx())
		defer cancel()
		cancelled := async(func() error { return peer.Do(ctx, &Call{Proc: procTest}) })
		handler := await(t, g.entered)
		calls = append(calls, async(func() error { return peer.Do(r.ctx(), &Call{Proc: procTest}) }))
		survivor := await(t, g.entered)
		c.Reconnect()
		cancel()
		require.ErrorIs(t, await(t, cancelled), context.Canceled)
		await(t, handler.Done())
		require.NoError(t, survivor.Err())
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.Empty(t, g.entered, "none ran again")
	})
}

func TestCallbacksEndWithTheClient(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, peer := r.startWithCallbacks(Config{})
		done := async(func() error { return peer.Do(r.ctx(), &Call{Proc: procTest}) })
		handler := await(t, g.entered)
		require.NoError(t, c.Close())
		await(t, handler.Done())
		require.ErrorIs(t, await(t, done), ErrOutcomeUnknown)
		err := count(r.ctx(), peer, 1, 0)
		require.ErrorIs(t, err, transport.ErrConnLost)
		require.ErrorIs(t, err, ErrNotSent)
	})
}

func TestCallbacksGoOnWithTheNextServer(t *testing.T) {
	r := newRig(t, memDevice)
	c, _ := r.startWithCallbacks(Config{})
	require.NoError(t, r.server.Shutdown(r.ctx()))
	peers := r.notePeers()
	r.listen(Config{})
	require.NoError(t, count(r.ctx(), c, 1, 0))
	require.NoError(t, count(r.ctx(), await(t, peers), 2, 0))
}

func TestPeersWithoutCallbacksAreNotCalled(t *testing.T) {
	r := newRig(t, memDevice)
	peers := r.notePeers()
	r.start()
	foreign := r.rawClient(linuxData())
	for range 2 {
		err := count(r.ctx(), await(t, peers), 1, 0)
		require.ErrorIs(t, err, ErrNoCallbacks)
		require.ErrorIs(t, err, ErrNotSent)
	}
	foreign.requireSilence()
}

func TestANestedCallDoesNotHoldUpShutdown(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(func(ctx context.Context, req *Request, _ *Reply) error {
		_, err := req.Peer.Call(ctx, procTest, nil)
		return err
	})
	nested := make(chan error, 1)
	var callbacks Mux
	callbacks.Handle(procTest, func(ctx context.Context, req *Request, _ *Reply) error {
		_, err := req.Peer.Call(ctx, procEcho, nil)
		nested <- err
		return nil
	})
	s := r.listen(Config{})
	c := r.dial(Config{Callbacks: &callbacks})
	outer := start(r.ctx(), c, &Call{Proc: procTest})
	eventually(t, "the handler runs", func() bool { return len(g.entered) == 1 })
	stopped := make(chan error, 1)
	go func() { stopped <- s.Shutdown(r.ctx()) }()
	eventually(t, "the client knows", func() bool {
		return errors.Is(c.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}), ErrNotSent)
	})
	g.open()
	require.ErrorIs(t, await(t, nested), ErrNotSent)
	require.NoError(t, await(t, outer))
	require.NoError(t, await(t, stopped))
}

func TestCallbackCancelledBetweenItsPiecesDoesNotRun(t *testing.T) {
	r := newRig(t, connDevice())
	r.links.Window = 64 << 10
	_, peer := r.startWithCallbacks(Config{})
	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	const size = 400000
	early := seeded(1, size)[1000:][:16] // no link gets past these bytes until the caller has left
	r.faults.SetHook(func(call verbstest.Call) error {
		if slices.ContainsFunc(call.Sends, func(wr verbs.SendWR) bool { return bytes.Contains(wr.Buf, early) }) {
			cancel()
			return verbstest.ErrInjected
		}
		return nil
	})
	require.ErrorIs(t, count(ctx, peer, 1, size), context.Canceled)
	r.faults.SetHook(nil)
	eventually(t, "its credit is back", func() bool { return peer.assoc.InFlight() == 0 })
	require.Zero(t, r.ran(1))
	require.NoError(t, count(r.ctx(), peer, 2, 9000))
}
