package rpc

import (
	"context"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/transport"
)

// A tcpPeer is a peer on a stream that does just what its test says.
type tcpPeer struct {
	t testing.TB
	net.Conn
}

func (r *rig) tcpClient() tcpPeer {
	w := tcpPeer{r.t, r.dialTCP()}
	require.NoError(r.t, w.SetDeadline(time.Now().Add(waitLimit)))
	return w
}

// tcpServer returns a client of a server that has refused the greeting.
func (r *rig) tcpServer(cfg Config) (*Client, tcpPeer) {
	return r.tcpServerSaying(cfg, words(1, 0, 0, 0, 1))
}

func (r *rig) tcpServerSaying(cfg Config, afterXID []byte) (c *Client, w tcpPeer) {
	near, far := net.Pipe()
	w = tcpPeer{r.t, far}
	require.NoError(r.t, w.SetDeadline(time.Now().Add(waitLimit)))
	made := async(func() (err error) {
		c, err = NewClient(near, r.config(cfg))
		return err
	})
	greeting := w.recv()
	require.Zero(r.t, word(greeting, 5), "it is a NULL call")
	w.send(append(words(word(greeting, 0)), afterXID...))
	require.NoError(r.t, await(r.t, made))
	r.t.Cleanup(func() { _ = c.Close() })
	return c, w
}

// send sends a record with these fragments.
func (w tcpPeer) send(fragments ...[]byte) {
	w.t.Helper()
	for i, f := range fragments {
		mark := uint32(len(f))
		if i == len(fragments)-1 {
			mark |= 1 << 31
		}
		_, err := w.Write(append(words(mark), f...))
		require.NoError(w.t, err)
	}
}

func (w tcpPeer) recv() []byte {
	w.t.Helper()
	return w.read(w.recvMark())
}

// recvMark returns the size of the next record.
func (w tcpPeer) recvMark() int { return int(word(w.read(4), 0) - 1<<31) }

func (w tcpPeer) read(n int) []byte {
	w.t.Helper()
	p := make([]byte, n)
	_, err := io.ReadFull(w, p)
	require.NoError(w.t, err)
	return p
}

// requireDropped reads to the end of the stream, which may come as a reset.
func (w tcpPeer) requireDropped() {
	w.t.Helper()
	_, err := io.Copy(io.Discard, w)
	require.NotErrorIs(w.t, err, os.ErrDeadlineExceeded)
}

func TestStreamCarriesEverySize(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		c := r.start()
		for i, size := range []int{0, 1, 1000, 1021, 65500, 65600, quota.Small - 4, quota.Small - 3, scaled(3<<20, 300<<10)} {
			require.NoError(t, count(r.ctx(), c, uint32(2*i), size), size)
			require.NoError(t, count(r.ctx(), c, uint32(2*i+1), size), size)
		}
		call := Call{Proc: procFill, Args: words(9000), Into: make([]byte, 10)}
		require.NoError(t, c.Do(r.ctx(), &call))
		requireSame(t, pattern(9000), call.ResultData)
		require.False(t, c.Stats().Foreign)

		small := r.dial(Config{MaxPayload: 1000})
		for _, size := range []uint32{2000, 200000} {
			require.ErrorIs(t, small.Do(r.ctx(), &Call{Proc: procFill, Args: words(size)}), ErrTooLarge)
		}
		require.NoError(t, count(r.ctx(), small, 99, 100))
	})
}

func TestStreamPassesOnDeadlinesAndCancellations(t *testing.T) {
	each(t, streamWires(), func(t *testing.T, r *rig) {
		g := r.gate(echo)
		c := r.start()
		for _, size := range []int{0, 100000} {
			ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
			done := start(ctx, c, &Call{Proc: procTest, Data: pattern(size)})
			handler := await(t, g.entered)
			deadline, _ := handler.Deadline()
			require.InDelta(t, time.Hour, time.Until(deadline), float64(waitLimit))
			cancel()
			require.ErrorIs(t, await(t, done), context.Canceled)
			await(t, handler.Done())
		}
		g.open()

		// These end at any stage of announcing, granting and sending.
		for i := range scaled(200, 20) {
			ctx, cancel := context.WithTimeout(r.ctx(), time.Duration(i)*3*time.Microsecond)
			if err := count(ctx, c, uint32(i), 40000); err != nil {
				require.ErrorIs(t, err, context.DeadlineExceeded)
			}
			cancel()
		}
		eventually(t, "the credits are back", func() bool { return c.Stats().InFlight == 0 })
		require.NoError(t, count(r.ctx(), c, 1000, 40000))
	})
}

func TestNewClientEndsWithItsConnection(t *testing.T) {
	r := newRig(t, streamDevice)
	g := r.gate(echo)
	c := r.start()
	done := start(r.ctx(), c, &Call{Proc: procTest})
	handler := await(t, g.entered)
	require.NoError(t, r.server.Close())
	await(t, handler.Done())
	require.ErrorIs(t, await(t, done), ErrOutcomeUnknown)
	err := count(r.ctx(), c, 1, 0)
	require.ErrorIs(t, err, transport.ErrConnLost)
	require.ErrorIs(t, err, ErrNotSent)
}

func TestNewClientAndNewServerCloseWhatTheyAreGiven(t *testing.T) {
	r := newRig(t, streamDevice)
	ln, err := net.Listen("tcp", r.addr)
	require.NoError(t, err)
	_, err = NewServer(ln, nil, nil)
	require.ErrorContains(t, err, "Mux")
	require.ErrorIs(t, ln.Close(), net.ErrClosed)

	for text, cfg := range map[string]*Config{
		"Credits": {Credits: -1}, "HandshakeTimeout": {Transport: &transport.Config{HandshakeTimeout: time.Millisecond}},
	} {
		near, silent := net.Pipe()
		_, err = NewClient(near, cfg)
		require.ErrorContains(t, err, text)
		_, err = silent.Write([]byte{0})
		require.ErrorIs(t, err, io.ErrClosedPipe)
	}
	_, err = NewClient(nil, nil)
	require.ErrorContains(t, err, "nil")
	_, err = NewServer(nil, &r.mux, nil)
	require.ErrorContains(t, err, "nil")
}

func TestStreamServerKeepsToMaxConns(t *testing.T) {
	r := newRig(t, streamDevice)
	r.links.MaxConns = 1
	c := r.start()
	r.tcpClient().requireDropped()
	require.EqualValues(t, 1, r.server.Stats().Refused)
	require.NoError(t, count(r.ctx(), c, 1, 0))
}

func TestForeignStreamClient(t *testing.T) {
	r := newRig(t, streamDevice)
	g := r.gate(echo)
	s := r.listen(Config{Credits: 2, MaxPayload: 1 << 20})
	w := r.tcpClient()
	for xid, size := range []int{0, 16368, 16372, 300000} {
		msg := append(callBytes(uint32(xid), procEcho), pattern(size)...)
		for _, fragments := range [][][]byte{{msg}, {msg[:3], nil, msg[3:], nil}, slices.Collect(slices.Chunk(msg, 9999))} {
			w.send(fragments...)
			requireSame(t, append(replyBytes(uint32(xid)), pattern(size)...), w.recv(), size)
		}
	}
	w.send(words(9, 0, 2))
	require.Equal(t, words(9, 1, 0, 0, 0, 4), w.recv(), "GARBAGE_ARGS")

	msg := append(callBytes(1, procTest), pattern(50000)...)
	for range 3 {
		w.send(msg[:30000], msg[30000:])
	}
	await(t, g.entered)
	await(t, g.entered)
	require.Less(t, s.Stats().MemoryBytes, int64(1<<20), "calls of unknown size give back what they did not need")
	require.Equal(t, 2, s.Stats().Running, "the third waits for a credit")
	g.open()
	for range 3 {
		w.recv()
	}
	require.NoError(t, s.Shutdown(r.ctx()))
	w.requireDropped()
}

func TestRefusedStreamClientsLargeCallIsDropped(t *testing.T) {
	r := newRig(t, streamDevice)
	r.mux.Admit(func(*Peer) error { return io.EOF })
	r.links.HandshakeTimeout = waitLimit
	r.listen(Config{})
	w := r.tcpClient()
	for xid := range uint32(2) {
		w.send(append(callBytes(xid, procEcho), pattern(50000)...))
		require.Equal(t, words(xid, 1, 1, 1, 2), w.recv())
	}
}

func TestStreamServerDropsWhoBreaksTheProtocol(t *testing.T) {
	r := newRig(t, streamDevice)
	r.listen(Config{MaxPayload: 1 << 20})
	for _, bad := range [][]byte{words(1<<32 - 1), []byte("GET / HTTP/1.1\r\n"), slices.Concat(words(1<<31|24), replyBytes(1))} {
		w := r.tcpClient()
		_, err := w.Write(bad)
		require.NoError(t, err)
		w.requireDropped()
	}
	require.Zero(t, r.server.Stats().Calls)
}

func TestForeignStreamServer(t *testing.T) {
	r := newRig(t, streamDevice)
	c, w := r.tcpServer(Config{Credits: 1, MaxPayload: 100000})
	require.True(t, c.Stats().Foreign)

	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	done := start(ctx, c, &Call{Proc: procEcho})
	abandoned := word(w.recv(), 0)
	cancel()
	require.ErrorIs(t, await(t, done), context.Canceled)

	call := &Call{Proc: procEcho, Data: pattern(50001), Into: make([]byte, 9), Metadata: map[string]string{"k": "v"}}
	done = start(r.ctx(), c, call)
	msg := w.recv()
	xid := word(msg, 0)
	requireSame(t, append(callBytes(xid, procEcho), opaque(call.Data)...), msg, "a cancelled call holds no credit")
	w.send(replyBytes(abandoned))
	w.send(callBytes(xid, procEcho))
	w.send(replyBytes(xid)[:2], replyBytes(xid)[2:], pattern(60000))
	require.NoError(t, await(t, done))
	requireSame(t, pattern(60000), call.Results)
	require.Nil(t, call.ResultData)

	for _, first := range []int{4, 200000} {
		done = start(r.ctx(), c, &Call{Proc: procEcho})
		reply := append(replyBytes(word(w.recv(), 0)), pattern(200000)...)
		w.send(reply[:first], reply[first:])
		require.ErrorIs(t, await(t, done), ErrTooLarge)
	}
}

func TestClosingStreamServerRefusesNewClients(t *testing.T) {
	r := newRig(t, streamDevice)
	g := r.gate(echo)
	c, s := r.start(), r.server
	running := start(r.ctx(), c, &Call{Proc: procTest})
	await(t, g.entered)
	stopped := async(func() error { return s.Shutdown(context.Background()) })
	eventually(t, "the server is closing", func() bool { return c.current.Load() == nil })

	_, err := r.tryDial(Config{})
	require.ErrorIs(t, err, transport.ErrRefused)
	w := r.tcpClient()
	w.send(callBytes(1, procEcho))
	w.requireDropped()
	g.open()
	require.NoError(t, await(t, running))
	require.NoError(t, await(t, stopped))
	require.EqualValues(t, 1, s.Stats().Calls)
}
