package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

func TestServiceErrorArrivesWhole(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			_ = reply.WriteData(pattern(9000))
			return fmt.Errorf("wrapped: %w", &Error{Code: word(req.Args, 0), Message: string(pattern(int(word(req.Args, 0))))})
		})
		r.listen(Config{MaxPayload: 1 << 17})
		c := r.dial(Config{})
		for _, n := range []uint32{0, 1, 513, 4050, 100001} {
			err := c.Do(r.ctx(), &Call{Proc: procTest, Args: words(n), Into: make([]byte, 9000)})
			require.True(t, *as[*Error](t, err) == Error{Code: n, Message: string(pattern(int(n)))}, n)
			require.ErrorIs(t, err, &Error{Code: n})
			require.NotErrorIs(t, err, &Error{Code: n + 1})
			require.NotErrorIs(t, err, ErrNotSent)
		}
		require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procTest, Args: words(1 << 18)}), ErrTooLarge)
	})
}

func TestPayloadsOfAnyLengthWithMetadata(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		seen := make(chan map[string]string, 1)
		r.mux.Handle(procTest, func(ctx context.Context, req *Request, reply *Reply) error {
			seen <- req.Metadata
			return echo(ctx, req, reply)
		})
		const limit = 70001
		r.listen(Config{MaxPayload: limit})
		c := r.dial(Config{})
		crowd := make(map[string]string)
		for i := range codec.MaxMetadata / 2 {
			crowd[string([]byte{byte(i), byte(i >> 8)})] = ""
		}
		for _, metadata := range []map[string]string{nil, {"": "", "trace": "\x00\xff"}, crowd} {
			for _, size := range []int{0, 1, 2, 3, 4023, 9001, limit} {
				call := Call{Proc: procTest, Args: pattern(size), Metadata: metadata}
				want := call.Args
				if size < 4 {
					call.Data = pattern(size * 3001)
					want = slices.Concat(call.Args, opaque(call.Data))
				}
				require.NoError(t, c.Do(r.ctx(), &call), size)
				requireSame(t, want, call.Results, size)
				require.Equal(t, metadata, <-seen)
			}
		}
		crowd["!"] = ""
		err := c.Do(r.ctx(), &Call{Proc: procTest, Metadata: crowd})
		require.ErrorIs(t, err, ErrTooLarge)
		require.ErrorIs(t, err, ErrNotSent)
		require.ErrorContains(t, err, "Metadata")
	})
}

func TestForeignClientSeesNoExtension(t *testing.T) {
	r := newRig(t, memDevice)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		if len(req.Args) == 0 {
			return &Error{Code: 7, Message: "no"}
		}
		_, err := reply.Write([]byte{1})
		return err
	})
	r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procTest))
	_, body := w.recv()
	require.Equal(t, words(1, 1, 0, 0, 0, 5), body)
	w.send(codec.RDMAHeader{XID: 2}, callBytes(2, procTest), words(0))
	_, body = w.recv()
	require.Equal(t, words(2, 1, 0, 0, 0, 5), body[:24], "results that are not XDR fail the call")
}

func TestForeignServerSeesNoExtension(t *testing.T) {
	r := newRig(t, memDevice)
	c, w, _ := r.rawServer(Config{})
	err := c.Do(r.ctx(), &Call{Proc: procEcho, Args: []byte("odd")})
	require.ErrorContains(t, err, "multiple of 4")
	require.ErrorIs(t, err, ErrNotSent)

	done := start(r.ctx(), c, &Call{Proc: procEcho, Metadata: map[string]string{"k": "v"}})
	w.greet(1)
	h, body := w.recv()
	require.Equal(t, callBytes(h.XID, procEcho), body)
	w.send(codec.RDMAHeader{XID: h.XID, Credits: 1}, replyBytes(h.XID))
	require.NoError(t, await(t, done))
}

func TestErrNotSent(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		ended, cancel := context.WithCancel(r.ctx())
		cancel()
		nested := make(chan *Client, 1)
		procNested := Proc{testProgram, 1, 10}
		r.mux.Handle(procNested, func(context.Context, *Request, *Reply) error { return count(ended, <-nested, 1, 0) })
		r.listen(Config{Credits: 1})
		c := r.dial(Config{})
		nested <- c
		err := c.Do(r.ctx(), &Call{Proc: procNested})
		require.ErrorIs(t, err, ErrSystem)
		require.NotErrorIs(t, err, ErrNotSent)

		ctx, cancel := context.WithCancel(r.ctx())
		defer cancel()
		sent := start(ctx, c, &Call{Proc: procTest})
		await(t, g.entered)
		stalls := c.Stats().CreditStalls // the nested call found no credit either
		inLine := start(ctx, c, &Call{Proc: procTest})
		eventually(t, "the second call waits", func() bool { return c.Stats().CreditStalls == stalls+1 })
		cancel()
		require.NotErrorIs(t, await(t, sent), ErrNotSent)
		err = await(t, inLine)
		require.ErrorIs(t, err, ErrNotSent)
		require.ErrorIs(t, err, context.Canceled)

		require.NoError(t, c.Close())
		err = c.Do(r.ctx(), &Call{Proc: procEcho, Name: "Echo"})
		require.ErrorIs(t, err, ErrNotSent)
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorContains(t, err, "rpc: call Echo: ")
	})
}

func TestIdempotentCallThatRanIsNotUnsent(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	r.listen(Config{})
	r.links.ResumeWindow = time.Millisecond
	c := r.dial(Config{})
	done := start(r.ctx(), c, &Call{Proc: procTest, Idempotent: true})
	await(t, g.entered)
	require.NoError(t, r.server.Close())
	err := await(t, done)
	require.Error(t, err)
	require.NotErrorIs(t, err, ErrNotSent)
}

func TestNoWait(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	r.listen(Config{Credits: 1})
	c, ctx := r.dial(Config{}), r.ctx()
	sent := start(ctx, c, &Call{Proc: procTest, NoWait: true})
	await(t, g.entered)
	inLine := start(ctx, c, &Call{Proc: procEcho, NoWait: true})
	eventually(t, "it waits for a credit", func() bool { return c.Stats().CreditStalls == 1 })
	cutOff(r, c)
	for _, err := range []error{await(t, inLine), c.Do(ctx, &Call{Proc: procEcho, NoWait: true})} {
		require.ErrorIs(t, err, wire.ErrAbsent)
		require.ErrorIs(t, err, ErrNotSent)
	}
	r.faults.Restore()
	g.open()
	require.NoError(t, await(t, sent), "a call that was sent waits for the link")

	require.NoError(t, r.server.Shutdown(ctx))
	require.ErrorIs(t, c.Do(ctx, &Call{Proc: procEcho, NoWait: true}), wire.ErrAbsent)
	r.listen(Config{})
	eventually(t, "such calls alone find the next server", func() bool { return c.Do(ctx, &Call{Proc: procEcho, NoWait: true}) == nil })
}

func TestClientMiddleware(t *testing.T) {
	r := newRig(t, memDevice)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
		_, err := reply.Write([]byte(req.Metadata["path"]))
		return err
	})
	c, ctx := r.start(), r.ctx()
	for _, name := range []string{"/outer", "/inner"} {
		c.Use(func(ctx context.Context, call *Call, next Invoker) error {
			call.Metadata["path"] += name
			return next(ctx, call)
		})
	}
	call := Call{Proc: procTest, Metadata: map[string]string{"path": "caller"}}
	require.NoError(t, c.Do(ctx, &call))
	require.Equal(t, "caller/outer/inner", string(call.Results))
	require.Equal(t, "caller", call.Metadata["path"])

	ended, cancel := context.WithCancel(ctx)
	cancel()
	vetoed := errors.New("vetoed")
	c.Use(func(ctx context.Context, call *Call, next Invoker) error {
		if call.Name == "veto" {
			return vetoed
		}
		require.NoError(t, next(ctx, call))
		return fmt.Errorf("%w: %w", next(ended, call), AuthTooWeak)
	})
	err := c.Do(ctx, &Call{Proc: procEcho, Name: "veto"})
	require.ErrorIs(t, err, vetoed)
	require.ErrorIs(t, err, ErrNotSent)
	err = c.Do(ctx, &Call{Proc: procEcho})
	require.NotErrorIs(t, err, ErrNotSent, "the first try ran")
	require.ErrorIs(t, err, context.Canceled)
	require.Equal(t, AuthTooWeak, as[AuthError](t, err))
}

func TestPeerFromAdmissionToLeaving(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		came, called, left := make(chan *Peer, 2), make(chan *Peer, 1), make(chan *Peer, 2)
		r.mux.Admit(func(p *Peer) error {
			p.SetValue(p.ID())
			came <- p
			return nil
		})
		r.mux.OnLeave(func(p *Peer) { left <- p })
		r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
			called <- req.Peer
			return nil
		})
		c := r.start()
		peer := <-came
		r.dial(Config{})
		other := <-came
		require.NotEqual(t, peer.ID(), other.ID())
		require.NotNil(t, peer.Addr())
		for range 2 {
			require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest}))
			require.Same(t, peer, <-called)
			c.Reconnect()
		}
		require.NoError(t, count(r.ctx(), c, 1, 0))
		require.Equal(t, peer.ID(), peer.Value())
		require.NoError(t, peer.Context().Err())
		require.EqualValues(t, 3, c.Stats().Calls)
		require.EqualValues(t, 3, r.server.Stats().Calls)

		require.NoError(t, c.Close())
		require.Same(t, peer, await(t, left))
		require.Error(t, peer.Context().Err())
		require.NoError(t, other.Context().Err())
		require.NoError(t, r.server.Shutdown(r.ctx()))
		require.Same(t, other, <-left)
		require.Empty(t, came)
	})
}

func TestRefusedClientRunsNothing(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		verdicts := make(chan func() error, 1)
		r.mux.Admit(func(*Peer) error { return (<-verdicts)() })
		r.mux.OnLeave(func(*Peer) { t.Error("a refused client left") })
		r.listen(Config{})
		for text, verdict := range map[string]func() error{
			`"not\nyou"`: func() error { return errors.New("not\nyou") },
			"panicked":   func() error { panic("secret") },
		} {
			verdicts <- verdict
			_, err := r.tryDial(Config{})
			require.ErrorIs(t, err, transport.ErrRefused)
			require.ErrorContains(t, err, text)
		}
		eventually(t, "they are forgotten", func() bool { return r.server.Stats().Clients == 0 })
	})
}

func TestForeignClientsCallsWaitForAdmit(t *testing.T) {
	r := newRig(t, memDevice)
	verdict := make(chan error)
	r.mux.Admit(func(*Peer) error { return <-verdict })
	r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procCount), words(1, 0))
	w.requireSilence()
	verdict <- errors.New("no")
	_, body := w.recv()
	require.Equal(t, words(1, 1, 1, 1, uint32(AuthRejectedCredential)), body)
	require.Zero(t, r.ran(1))
}

func TestNameInTheLog(t *testing.T) {
	r, log := newRig(t, memDevice), new(logBuffer)
	r.links.Logger = slog.New(slog.NewTextHandler(log, nil))
	r.mux.Handle(procTest, func(context.Context, *Request, *Reply) error { panic("oops") })
	r.mux.Name(procTest, "store.Put")
	require.ErrorIs(t, r.start().Do(r.ctx(), &Call{Proc: procTest}), ErrSystem)
	log.Lock()
	defer log.Unlock()
	require.Contains(t, log.String(), "proc=store.Put")
}

func TestPeerAddrFollowsTheLink(t *testing.T) {
	r, remotes := newRig(t, tcpDevice), make(chan net.Addr, 1)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
		remotes <- req.Remote
		return nil
	})
	c, peer := r.startWithCallbacks(Config{})
	first := peer.Addr().String()
	eventually(t, "a link comes from another port", func() bool {
		c.Reconnect()
		require.NoError(t, count(r.ctx(), c, 1, 0))
		return peer.Addr().String() != first
	})
	require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest}))
	require.NotEqual(t, first, (<-remotes).String())
}
