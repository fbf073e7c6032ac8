package rpc

import (
	"bytes"
	"context"
	"errors"
	"net"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// cutOff keeps the client without a link until the faults are restored.
func cutOff(r *rig, c *Client) {
	eventually(r.t, "the link is confirmed", func() bool { return c.Stats().Connected }) // calls may be ahead of that
	attempts := c.Stats().DialAttempts
	r.faults.BlackHoleConnects()
	c.Reconnect()
	eventually(r.t, "the link is gone", func() bool { return c.Stats().DialAttempts > attempts && r.server.Stats().Absent > 0 })
}

func TestARunningCallOutlivesItsLinks(t *testing.T) {
	largeMemory(t, func(t *testing.T, r *rig, buf []byte) {
		g := r.gate(func(_ context.Context, req *Request, reply *Reply) error {
			data, _, _ := Opaque(req.Args)
			return reply.WriteData(data)
		})
		c := r.start()
		call := &Call{Proc: procTest, Data: pattern(len(buf)), Into: buf}
		done := start(r.ctx(), c, call)
		handler := await(t, g.entered)
		for i := range uint64(3) {
			r.server.Reconnect()
			eventually(t, "the call has the next link", func() bool { return r.server.Stats().Resends > i && c.Stats().Resends > i })
		}
		require.NoError(t, handler.Err())
		g.open()
		require.NoError(t, await(t, done))
		requireSame(t, call.Data, call.ResultData)
		require.Empty(t, g.entered)
		require.EqualValues(t, 3, r.server.Stats().Resends)
	})
}

func TestCallSurvivesTheLossOfTheDevice(t *testing.T) {
	r := newRig(t, memDevice)
	buf := r.buffer(largeSize)
	g := r.gate(func(_ context.Context, req *Request, reply *Reply) error {
		data, _, _ := Opaque(req.Args)
		return reply.WriteData(data)
	})
	c := r.start()
	call := &Call{Proc: procTest, Data: pattern(len(buf)), Into: buf}
	done := start(r.ctx(), c, call)
	await(t, g.entered)
	r.faults.RemoveDevice()
	eventually(t, "the old domains are freed", func() bool { return r.auditor.Stats().Open.PDs == 0 })
	g.open()
	r.faults.RestoreDevice()
	require.NoError(t, await(t, done))
	requireSame(t, call.Data, call.ResultData)
	require.Empty(t, g.entered)
}

func TestServerRestart(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		r.listen(Config{Credits: 2})
		c, ctx := r.dial(Config{}), r.ctx()
		plain := start(ctx, c, &Call{Proc: procTest})
		repeatable := start(ctx, c, &Call{Proc: procTest, Data: pattern(largeSize), Idempotent: true})
		handler := await(t, g.entered)
		await(t, g.entered)
		unsent := async(func() error { return count(ctx, c, 1, 0) })
		eventually(t, "the third call waits", func() bool { return c.Stats().CreditStalls == 1 })

		require.NoError(t, r.server.Close())
		require.ErrorIs(t, handler.Err(), context.Canceled)
		g.open()
		r.listen(Config{})
		err := await(t, plain)
		require.ErrorIs(t, err, ErrOutcomeUnknown)
		require.ErrorIs(t, err, transport.ErrConnLost)
		require.NoError(t, await(t, repeatable))
		require.NoError(t, await(t, unsent))
		require.Len(t, g.entered, 1, "only the idempotent call ran again")
		require.EqualValues(t, 1, c.Stats().Reconnects)
	})
}

func TestSilentLinkIsReplaced(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, 300*time.Millisecond
		c := r.start()
		r.faults.BlackHoleLinks()
		require.NoError(t, count(r.ctx(), c, 1, largeSize))
		require.Positive(t, c.Stats().Reconnects)
	})
}

func TestBufferIsRevokedOnASilentLink(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.KeepAlive = -1
	g := r.gate(echo)
	r.mux.Place(procTest, func(ctx context.Context, _ *Request, _ int) (Placement, error) { // so the data stays on offer
		g.entered <- ctx
		<-ctx.Done()
		return Placement{}, ctx.Err()
	})
	c := r.start()
	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	done := start(ctx, c, &Call{Proc: procTest, Data: r.buffer(largeSize)})
	await(t, g.entered)
	require.Positive(t, r.auditor.Stats().Open.Windows)
	r.faults.BlackHoleLinks()
	cancel()
	require.ErrorIs(t, await(t, done), context.Canceled)
	require.Zero(t, r.auditor.Stats().Open.Windows)
}

func TestShutdown(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c, ctx := r.start(), r.ctx()
		idle, s := r.dial(Config{}), r.server
		call := &Call{Proc: procTest, Args: pattern(largeSize)}
		running := start(ctx, c, call)
		handler := await(t, g.entered)

		stopped := async(func() error { return s.Shutdown(ctx) })
		eventually(t, "the idle client leaves", func() bool { return s.Stats().Clients == 1 })
		_, err := Dial(ctx, r.addr, r.config(Config{}))
		require.ErrorIs(t, err, transport.ErrRefused)
		eventually(t, "the other knows", func() bool { return errors.Is(c.Do(ctx, &Call{Proc: procEcho, NoWait: true}), ErrNotSent) })
		c.Reconnect()
		eventually(t, "the call has the next link", func() bool { return s.Stats().Resends == 1 && c.Stats().Connected })
		later := async(func() error { return count(ctx, c, 1, 0) })
		require.NoError(t, handler.Err())
		require.Empty(t, stopped)

		g.open()
		require.NoError(t, await(t, running))
		requireSame(t, call.Args, call.Results)
		require.NoError(t, await(t, stopped))
		require.Zero(t, r.ran(1), "a later call waits for the next server")

		r.listen(Config{})
		require.NoError(t, await(t, later))
		require.NoError(t, count(ctx, idle, 2, 0))
	})
}

func TestShutdownWaitsOnlyForAbsentClientsThatAreOwedAReply(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.ResumeWindow = time.Hour
	g := r.gate(echo)
	owed, s := r.start(), r.server
	done := start(r.ctx(), owed, &Call{Proc: procTest})
	await(t, g.entered)
	answered := r.dial(Config{})
	require.NoError(t, count(r.ctx(), answered, 1, 0))
	cutOff(r, answered)
	cutOff(r, owed)
	eventually(t, "both are absent", func() bool { return s.Stats().Absent == 2 })
	g.open()

	stopped := async(func() error { return s.Shutdown(context.Background()) })
	eventually(t, "the one that has its reply is dropped", func() bool { return s.Stats().Clients == 1 })
	r.faults.Restore()
	require.NoError(t, await(t, done))
	require.NoError(t, await(t, stopped))
}

func TestShutdownGivesUp(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	start(r.ctx(), r.start(), &Call{Proc: procTest})
	handler := await(t, g.entered)
	ctx, cancel := context.WithTimeout(r.ctx(), 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, r.server.Shutdown(ctx), context.DeadlineExceeded)
	require.ErrorIs(t, handler.Err(), context.Canceled)
	require.ErrorIs(t, r.server.Close(), net.ErrClosed)
}

func TestClientClose(t *testing.T) {
	each(t, devices(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		r.links.ResumeWindow = time.Hour
		r.listen(Config{Credits: 1})
		c := r.dial(Config{})
		running := start(r.ctx(), c, &Call{Proc: procTest, Data: pattern(largeSize)})
		handler := await(t, g.entered)
		waiting := start(r.ctx(), c, &Call{Proc: procTest})
		require.NoError(t, c.Close())
		require.ErrorIs(t, await(t, running), net.ErrClosed)
		require.ErrorIs(t, await(t, waiting), net.ErrClosed)
		require.ErrorIs(t, c.Close(), net.ErrClosed)
		await(t, handler.Done())
		eventually(t, "the server forgets the client", func() bool { return r.server.Stats().Clients == 0 })
		require.EqualValues(t, 1, r.server.Stats().Calls)
	})
}

func TestResumeWindowPasses(t *testing.T) {
	r := newRig(t, tcpDevice)
	r.links.ResumeWindow = 50 * time.Millisecond
	g := r.gate(echo)
	c, ctx := r.start(), r.ctx()
	done := start(ctx, c, &Call{Proc: procTest})
	handler := await(t, g.entered)
	r.faults.BlackHoleConnects() // not cutOff, which could miss so short an absence
	c.Reconnect()
	err := await(t, done)
	require.ErrorIs(t, err, ErrOutcomeUnknown)
	require.ErrorIs(t, err, transport.ErrResumeExpired)
	await(t, handler.Done())
	r.faults.Restore()
	require.NoError(t, count(ctx, c, 1, 0), "the client outlives its session")

	require.NoError(t, r.server.Close())
	eventually(t, "the client gives the server up", func() bool { return len(c.snapshot()) == 0 })
	err = count(ctx, c, 2, 0)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.NotErrorIs(t, err, ErrOutcomeUnknown)
	r.listen(Config{})
	require.NoError(t, count(ctx, c, 2, 0))
}

func TestNoReplyIsLostWhileTheClientIsAway(t *testing.T) {
	const calls, size = 10, 100000
	r := newRig(t, memDevice)
	g := r.gate(func(_ context.Context, _ *Request, reply *Reply) error { return reply.WriteData(pattern(size)) })
	s := r.listen(Config{MaxMemory: calls * size})
	c := r.dial(Config{})
	var waiting []<-chan error
	for range calls {
		waiting = append(waiting, async(func() error {
			results, err := c.Call(r.ctx(), procTest, nil)
			assert.True(t, bytes.Equal(opaque(pattern(size)), results))
			return err
		}))
		await(t, g.entered)
	}
	cutOff(r, c)
	g.open()
	eventually(t, "the replies fill the client's share, and the rest wait", func() bool {
		stats := s.Stats()
		return stats.Waiting > 0 && stats.Waiting == stats.Running
	})
	require.LessOrEqual(t, s.Stats().MemoryBytes, int64(calls*size))
	r.faults.Restore()
	for _, done := range waiting {
		require.NoError(t, await(t, done))
	}
	require.Empty(t, g.entered, "none ran again")
}

func TestIdleClientCostsNoGoroutine(t *testing.T) {
	eachInVirtualTime(t, []device{srqDevice(), tlsDevice()}, func(t *testing.T, r *rig) {
		r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, waitLimit
		r.notePeers()
		c := r.start()
		require.NoError(t, count(r.ctx(), c, 1, 0))
		ofAClient := regexp.MustCompile(`xprt/internal/calls\.|rpc\.\(\*(Client|Peer)\)|\.welcome\(`)
		eventually(t, "no goroutine is left", func() bool {
			time.Sleep(100 * time.Millisecond) // it takes seconds, and each look is costly
			return !ofAClient.MatchString(stacks())
		})

		var keepalives atomic.Int32
		r.faults.SetHook(func(call verbstest.Call) error {
			keepalives.Add(int32(len(call.Sends)))
			return nil
		})
		eventually(t, "keepalives go on", func() bool { return keepalives.Load() > 4 })
		require.Zero(t, c.Stats().Reconnects)
	})
}

func TestShutdownWithAForeignClient(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	s := r.listen(Config{})
	w := r.rawClient(linuxData())
	w.send(codec.RDMAHeader{XID: 1}, callBytes(1, procTest))
	await(t, g.entered)
	stopped := async(func() error { return s.Shutdown(context.Background()) })
	eventually(t, "the server is closing", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.closing
	})
	g.open()
	_, body := w.recv()
	require.Equal(t, replyBytes(1), body)
	require.NoError(t, await(t, stopped))
}
