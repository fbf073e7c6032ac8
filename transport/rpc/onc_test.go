package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

var oncDevice = device{"tcp-onc", memDevice.make, "onc://127.0.0.1:0"}

// requirePlainEcho sends XDR, and so suits any server.
func requirePlainEcho(r *rig, c *Client, size int) {
	r.t.Helper()
	results, err := c.Call(r.ctx(), procEcho, pattern(size))
	require.NoError(r.t, err)
	requireSame(r.t, pattern(size), results)
}

func TestONCAddressesArePlainBothWays(t *testing.T) {
	for name, cfg := range map[string]Config{"bare": {}, overTLS: {TLS: testAuthority().config("either")}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, oncDevice)
			peers := r.notePeers()
			s := r.listen(cfg)
			require.Equal(t, "onc://"+s.Addr().String(), s.URL())
			c := r.dial(cfg)
			for _, size := range []int{0, 1000, 3 << 20} {
				requirePlainEcho(r, c, size)
			}
			require.True(t, c.Stats().Foreign)
			require.EqualValues(t, 3, s.Stats().Calls, "there is no greeting")
			peer := await(t, peers)
			require.Equal(t, cfg.TLS != nil, peer.TLS() != nil)
			require.ErrorIs(t, peer.Do(r.ctx(), &Call{Proc: procEcho}), ErrNoCallbacks)
			_, err := c.Open(r.ctx(), &Call{Proc: procChat})
			require.ErrorIs(t, err, errors.ErrUnsupported)
		})
	}
}

func TestONCAddressesAsPeopleTypeThem(t *testing.T) {
	r := newRig(t, oncDevice)
	r.addr = " ONC://127.0.0.1:0/\n"
	port := r.listen(Config{}).Addr().(*net.TCPAddr).Port
	for _, form := range []string{"onc://127.0.0.1:%d", "onc://localhost:%d", "onc://:%d", "Onc://127.0.0.1:%d/", " onc://127.0.0.1:%d\n"} {
		r.addr = fmt.Sprintf(form, port)
		requirePlainEcho(r, r.dial(Config{}), 8)
	}
	_, err := r.tryListen(Config{})
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	for _, r.addr = range []string{"onc://", "onc://127.0.0.1"} {
		_, err = r.tryDial(Config{})
		require.ErrorContains(t, err, "missing", r.addr)
		require.ErrorContains(t, err, r.addr)
	}
	_, err = r.tryListen(Config{})
	require.ErrorContains(t, err, "missing port")
}

func TestONCClientDialsAgain(t *testing.T) {
	r := newRig(t, oncDevice)
	ln := must(net.Listen("tcp", "127.0.0.1:0"))
	defer ln.Close()
	accept := func() tcpPeer {
		conn := must(ln.Accept())
		t.Cleanup(func() { _ = conn.Close() })
		return tcpPeer{t, conn}
	}
	r.addr = "onc://" + ln.Addr().String()
	c := r.dial(Config{})
	require.NoError(t, accept().Close(), "as a server does with an idle connection")
	eventually(t, "the client notices", func() bool { return !c.Stats().Connected })

	done := start(r.ctx(), c, &Call{Proc: procEcho})
	w := accept()
	w.send(replyBytes(word(w.recv(), 0)))
	require.NoError(t, await(t, done))

	done = start(r.ctx(), c, &Call{Proc: procEcho})
	w.recv()
	require.NoError(t, w.Close())
	require.ErrorIs(t, await(t, done), ErrOutcomeUnknown, "it is not sent again")

	done = start(r.ctx(), c, &Call{Proc: procEcho, Idempotent: true})
	for range 1 + maxResends {
		w = accept()
		w.recv()
		require.NoError(t, w.Close())
	}
	require.ErrorIs(t, await(t, done), ErrOutcomeUnknown, "it is not sent for ever")
	require.EqualValues(t, maxResends, c.Stats().Resends)
}

func TestHalfClosedClientGetsItsReplies(t *testing.T) {
	r := newRig(t, streamDevice)
	g := r.gate(func(ctx context.Context, _ *Request, _ *Reply) error { return ctx.Err() })
	r.listen(Config{Credits: 2})
	w := r.tcpClient()
	var want, got [][]byte
	for xid := range uint32(3) {
		w.send(callBytes(xid, procTest))
		want = append(want, replyBytes(xid))
	}
	require.NoError(t, w.Conn.(*net.TCPConn).CloseWrite())
	await(t, g.entered)
	g.open()
	for range want {
		got = append(got, w.recv())
	}
	require.ElementsMatch(t, want, got)
	_, err := w.Read(make([]byte, 1))
	require.Equal(t, io.EOF, err)

	for xid := range uint32(20) { // here the end of the input races with the reply
		w := r.tcpClient()
		w.send(callBytes(xid, procEcho))
		require.NoError(t, w.Conn.(*net.TCPConn).CloseWrite())
		require.Equal(t, replyBytes(xid), w.recv())
	}
}

// The server does not read from a client that has used up its credits.
func TestResetEndsAPlainClientsCalls(t *testing.T) {
	const credits = 3
	r := newRig(t, streamDevice)
	r.mux.Handle(procTest, awaitEnd)
	s := r.listen(Config{Credits: credits})
	var clients []tcpPeer
	for _, calls := range []uint32{credits - 1, credits, credits + 1} {
		w := r.tcpClient()
		for xid := range calls {
			w.send(callBytes(xid, procTest))
		}
		clients = append(clients, w)
	}
	eventually(t, "the calls run", func() bool { return s.Stats().Running == 3*credits-1 })
	for _, w := range clients {
		require.NoError(t, errors.Join(w.Conn.(*net.TCPConn).SetLinger(0), w.Close()))
	}
	eventually(t, "they are forgotten", func() bool { return s.Stats().Running+s.Stats().Clients == 0 })
}

func TestHalfSentRecordsHoldUpNobody(t *testing.T) {
	const clients, sent = 20, 20000
	r := newRig(t, streamDevice)
	r.links.PeerTimeout = 2 * waitLimit
	s := r.listen(Config{})
	for i := range clients { // half of them claim a record of 60 MiB, and half leave its size open
		mark := []uint32{1<<31 | 60<<20, sent}[i%2]
		_, err := r.tcpClient().Write(slices.Concat(words(mark), callBytes(1, procEcho), pattern(sent))[:4+sent-i%2])
		require.NoError(t, err)
	}
	eventually(t, "all has been read", func() bool { return s.Stats().BytesReceived >= clients*(sent-1) })
	require.Less(t, s.Stats().MemoryBytes, int64(clients<<20), "they are charged for what they claim")
	require.NoError(t, count(r.ctx(), r.dial(Config{}), 1, 1<<20))
	require.Equal(t, clients+1, s.Stats().Clients)
}
