package rpc

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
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

		for i, size := range []int{4008, 4009, 4024, 4032, 4036, 8064, scaled(300000, 20000)} { // around the ends of parts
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
	others := []*raw{r.native(1), r.rawClient(linuxData())}
	for range 3 {
		err := count(r.ctx(), await(t, peers), 1, 0)
		require.ErrorIs(t, err, ErrNoCallbacks)
		require.ErrorIs(t, err, ErrNotSent)
	}
	for _, w := range others {
		w.requireSilence()
	}
}

// rawExtended connects a raw xprt client that has the given features.
func (r *rig) rawExtended(id byte, peers <-chan *Peer, features codec.RPCFeatures) (*raw, *Peer) {
	w := r.rawClient(codec.Hello{Version: codec.Version, Service: codec.ServiceRPC, RecvSize: rawSize, Credits: 12}.Append(linuxData()))
	state := codec.RPCState{Slots: 4, MaxPayload: 1 << 20, Features: codec.RPCExtended | features}
	w.sendBytes(codec.Commit{ID: [16]byte{id}, Generation: 1, State: state.Append(nil)}.Append(nil))
	w.recvBytes()
	return w, await(r.t, peers)
}

func TestCallbackIsFramedAsInRFC8167(t *testing.T) {
	r := newRig(t, memDevice)
	peers := r.notePeers()
	r.listen(Config{})
	w, peer := r.rawExtended(1, peers, codec.RPCCallbacks)

	done := async(func() error { return peer.Do(context.Background(), &Call{Proc: procEcho}) })
	require.Equal(t, slices.Concat(words(1, 1, 2, 0, 0, 0, 0), callBytes(1, procEcho)), w.recvBytes())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procEcho))
	_, body := w.recv()
	require.Equal(t, replyBytes(1), body, "the two directions have XIDs of their own")
	require.Empty(t, done)
	w.send(codec.RDMAHeader{XID: 1, Credits: 2}, replyBytes(1))
	require.NoError(t, await(t, done))
}

func TestBadPartsEndTheLink(t *testing.T) {
	r := newRig(t, memDevice)
	peers := r.notePeers()
	r.listen(Config{MaxPayload: 1 << 16})
	part := func(xid, left uint32) []byte { return words(xid, 1, 2, uint32(codec.ProcPart), left, 0) }
	for i, messages := range [][][]byte{
		{part(2, 4)}, {part(1, 1<<20)}, {part(1, 8), part(1, 8)}, {part(1, 0)[:20]}, {words(1, 1, 2, uint32(codec.ProcMore))},
	} {
		w, peer := r.rawExtended(byte(i), peers, codec.RPCCallbacks)
		async(func() error { return peer.Do(context.Background(), &Call{Proc: procEcho}) }) // ends with the server
		w.recv()
		for _, msg := range messages {
			w.sendBytes(msg)
		}
		w.awaitDown()
	}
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
