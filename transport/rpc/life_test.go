package rpc

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
)

// cutOff keeps the client without a link until the faults are restored.
func cutOff(r *rig, c *Client) {
	eventually(r.t, "the link is confirmed", func() bool { return c.Stats().Connected }) // calls may be ahead of that
	attempts := c.Stats().DialAttempts
	r.faults.BlackHoleConnects()
	c.Reconnect()
	eventually(r.t, "the link is gone", func() bool { return c.Stats().DialAttempts > attempts && r.server.Stats().Absent > 0 })
}

func TestResendOfARunningCallWaitsForIt(t *testing.T) {
	memoryKinds(t, func(t *testing.T, r *rig, buf []byte, _ bool) {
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
			eventually(t, "the resend", func() bool { return r.server.Stats().Resends > i })
		}
		require.NoError(t, handler.Err())
		g.open()
		require.NoError(t, await(t, done))
		requireSame(t, call.Data, call.ResultData)
		require.Empty(t, g.entered)
	})
}

func TestCallSurvivesTheLossOfTheDevice(t *testing.T) {
	r := newRig(t, memDevice)
	buf := r.buffer(50000)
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
		repeatable := start(ctx, c, &Call{Proc: procTest, Data: pattern(9000), Idempotent: true})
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
	r := newRig(t, memDevice)
	r.links.KeepAlive, r.links.PeerTimeout = 10*time.Millisecond, 300*time.Millisecond
	c := r.start()
	r.faults.BlackHoleLinks()
	require.NoError(t, count(r.ctx(), c, 1, 9000))
	require.Positive(t, c.Stats().Reconnects)
}

func TestBufferIsFencedOnASilentLink(t *testing.T) {
	r := newRig(t, memDevice)
	r.links.KeepAlive = -1
	buf, g := r.buffer(9000), r.gate(echo)
	c := r.start()
	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	done := start(ctx, c, &Call{Proc: procTest, Into: buf})
	await(t, g.entered)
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
		call := &Call{Proc: procTest, Args: pattern(9000)}
		running := start(ctx, c, call)
		handler := await(t, g.entered)

		stopped := async(func() error { return s.Shutdown(ctx) })
		eventually(t, "the idle client leaves", func() bool { return s.Stats().Clients == 1 })
		_, err := Dial(ctx, r.addr, r.config(Config{}))
		require.ErrorIs(t, err, transport.ErrRefused)
		c.Reconnect()
		eventually(t, "the call is resent", func() bool { return s.Stats().Resends == 1 && c.Stats().Connected })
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
	exited := r.native(1)
	exited.send(codec.RDMAHeader{XID: 1}, callBytes(1, procEcho))
	exited.recv()
	exited.hangUp()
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
		running := start(r.ctx(), c, &Call{Proc: procTest, Data: pattern(9000)})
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
