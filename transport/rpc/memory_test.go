package rpc

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

func TestLargeCallsWaitUnfetchedWhileSmallOnesPass(t *testing.T) {
	const size = 100 << 10
	each(t, wires(), func(t *testing.T, r *rig) {
		const limit = int64(1 << 20) // of which a client may hold three calls
		g := r.gate(func(context.Context, *Request, *Reply) error { return nil })
		s := r.listen(Config{MaxMemory: limit})
		c := r.dial(Config{})
		doomed, cancel := context.WithCancel(r.ctx())
		defer cancel()
		var calls []<-chan error
		for range 6 {
			calls = append(calls, start(r.ctx(), c, &Call{Proc: procTest, Data: pattern(size)}))
		}
		eventually(t, "three run", func() bool { return len(g.entered) == 3 && s.Stats().Waiting == 3 })
		cancelled := start(doomed, c, &Call{Proc: procTest, Data: pattern(size)})
		eventually(t, "one more waits", func() bool { return s.Stats().Waiting == 4 })
		require.Less(t, s.Stats().BytesReceived, uint64(4*size))
		require.LessOrEqual(t, s.Stats().MemoryBytes, limit)

		require.NoError(t, count(r.ctx(), c, 1, 9000))
		require.NoError(t, count(r.ctx(), r.dial(Config{}), 2, size), "another client finds room")
		cancel()
		require.ErrorIs(t, await(t, cancelled), context.Canceled)
		eventually(t, "the cancelled call's credit is back", func() bool { return c.Stats().InFlight == 6 })

		c.Reconnect()
		g.open()
		for _, done := range calls {
			require.NoError(t, await(t, done))
		}
		require.Len(t, g.entered, 6)
	})
}

func TestTinyMaxMemoryDeadlocksNothing(t *testing.T) {
	each(t, wires(), func(t *testing.T, r *rig) {
		r.listen(Config{MaxMemory: 1})
		var all sync.WaitGroup
		for client := range uint32(3) {
			c := r.dial(Config{})
			for caller := range uint32(4) {
				all.Go(func() { assert.NoError(t, count(r.ctx(), c, client*10+caller, 30000<<caller)) })
			}
		}
		all.Wait()
		require.EqualValues(t, 12, r.total.Load())
	})
}

func TestAClientGetsNoMemoryBeforeItIsAdmitted(t *testing.T) {
	r := newRig(t, memDevice)
	verdict := make(chan struct{})
	r.mux.Admit(func(*Peer) error {
		<-verdict
		return nil
	})
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	s := must(NewServer(ln, &r.mux, nil))
	defer s.Close()

	// An xprt client would wait for the verdict before its first call.
	conn := must(net.Dial("tcp", ln.Addr().String()))
	defer conn.Close()
	h := codec.CallHeader{XID: 1, RPCVersion: codec.RPCVersion, Program: procEcho.Program, Version: procEcho.Version}
	call := append(h.Append(nil), make([]byte, 32<<10)...)
	must(conn.Write(append(codec.AppendMark(nil, len(call)), call...)))
	eventually(t, "the call has come", func() bool { return s.Stats().BytesReceived > 0 })
	assert.Zero(t, s.Stats().MemoryBytes)
	close(verdict)
	must(io.ReadFull(conn, make([]byte, codec.MarkSize+codec.ReplyHeaderSize)))
}
