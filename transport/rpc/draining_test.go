package rpc

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
)

// balance returns an address whose new connections go to the backend of the moment.
func balance(t *testing.T, backend *atomic.String) string {
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	var all sync.WaitGroup
	t.Cleanup(func() {
		_ = ln.Close()
		all.Wait()
	})
	forward := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	all.Go(func() {
		for {
			near, err := ln.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", backend.Load())
			if err != nil {
				_ = near.Close()
				continue
			}
			all.Go(func() { forward(near, far) })
			all.Go(func() { forward(far, near) })
		}
	})
	return ln.Addr().String()
}

func TestNewCallsPassADrainingServer(t *testing.T) {
	softwareOnly(t)
	secure := tcpDevice
	secure.name = overTLS
	each(t, []device{tcpDevice, secure}, testNewCallsPassADrainingServer)
}

func testNewCallsPassADrainingServer(t *testing.T, r *rig) {
	g, held := r.gate(echo), r.holdStreams()
	old := r.listen(Config{})
	r.addr = tcpDevice.addr
	next := r.listen(Config{})
	backend := atomic.NewString(old.Addr().String())
	r.addr = "tcp://" + balance(t, backend)
	c := r.dial(Config{})
	running := start(r.ctx(), c, &Call{Proc: procTest})
	await(t, g.entered)
	s := r.open(c, procStream)
	await(t, held)

	backend.Store(next.Addr().String())
	stopped := async(func() error { return old.Shutdown(r.ctx()) })
	require.Error(t, recvError(s), "by which the client has heard")
	require.NoError(t, count(r.ctx(), c, 1, 100000))
	r.open(c, procStream)
	await(t, held)
	require.EqualValues(t, 2, next.Stats().Calls)
	require.Empty(t, stopped)
	g.open()
	require.NoError(t, await(t, running))
	require.NoError(t, await(t, stopped))
}

func TestTheOutcomeIsUnknownIfAResendCannotLeave(t *testing.T) {
	r := newRig(t, memDevice)
	g := r.gate(echo)
	c := r.start()
	done := start(r.ctx(), c, &Call{Proc: procTest, Args: pattern(2000), Idempotent: true})
	await(t, g.entered)
	require.NoError(t, r.server.Close())
	r.listen(Config{MaxPayload: 1000})
	err := await(t, done)
	require.ErrorIs(t, err, ErrTooLarge)
	require.ErrorIs(t, err, ErrOutcomeUnknown)
	require.NotErrorIs(t, err, ErrNotSent)
}

func TestCloseEndsTheLendingsOfHandlersThatHaveReturned(t *testing.T) {
	inVirtualTime(t, memDevice, func(t *testing.T, r *rig) {
		b := must(NewBuffer(pulled))
		r.mux.Handle(procTest, func(_ context.Context, _ *Request, reply *Reply) error { return reply.Lend(b.Bytes(), nil) })
		c, _ := r.startWithPeer(Config{TrustedPeers: true})
		r.faults.DelayCompletions(20 * time.Millisecond) // so the server still holds the key when it is closed
		require.NoError(t, c.Do(r.ctx(), &Call{Proc: procTest, Into: make([]byte, pulled)}))
		require.NoError(t, r.server.Close())
		require.NoError(t, b.Close())
	})
}
