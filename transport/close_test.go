package transport_test

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

// inEveryState runs test on a Conn with a working link, with none, and with a silent peer.
func inEveryState(t *testing.T, test func(t *testing.T, r *rig, a, b *transport.Conn)) {
	for _, state := range []string{"up", "down", "silent"} {
		t.Run(state, func(t *testing.T) {
			bothWays(t, withDevice(onMem), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
				r.configure(func(c *transport.Config) { c.Window = 8 << 10 })
				a, b := pair()
				defer r.mend()
				switch state {
				case "down":
					r.cut(a, b)
				case "silent":
					r.silence()
				}
				test(t, r, a, b)
			})
		})
	}
}

func timedOut(t *testing.T, err error) {
	t.Helper()
	failsWith(t, err, os.ErrDeadlineExceeded)
	var netErr net.Error
	require.ErrorAs(t, err, &netErr)
	require.True(t, netErr.Timeout())
}

func TestDeadlines(t *testing.T) {
	inEveryState(t, func(t *testing.T, r *rig, a, b *transport.Conn) {
		require.NotEmpty(t, a.LocalAddr().String())
		require.NotEmpty(t, a.RemoteAddr().String())
		require.NoError(t, a.SetReadDeadline(time.Now().Add(time.Millisecond)))
		timedOut(t, readError(a))

		data, taken := noiseBytes(1, 64<<10), 0
		writing := start(func() (err error) { taken, err = a.Write(data); return err })
		eventually(t, "Write has begun", func() bool { return a.Stats().BytesSent > 0 })
		queued := start(func() error { return writeError(a, []byte("never sent")) })
		require.NoError(t, a.SetWriteDeadline(time.Now().Add(time.Millisecond)))
		timedOut(t, writing.wait(t))
		timedOut(t, queued.wait(t))
		assert.Equal(t, 8<<10, taken)

		r.mend()
		require.NoError(t, a.SetDeadline(time.Time{}))
		expect(t, b, data[:taken])
		works(t, a, b)
	})
}

func TestDeadlineCanBeMoved(t *testing.T) {
	client, server := newRig(t, onMem).pair()
	require.NoError(t, client.SetDeadline(time.Now().Add(time.Millisecond)))
	require.NoError(t, client.SetDeadline(time.Now().AddDate(1000, 0, 0)))
	reading := start(func() error { return readError(client) })
	stillBlocked(t, reading)
	require.NoError(t, client.SetDeadline(time.Unix(1, 0)))
	timedOut(t, reading.wait(t))

	write(t, server, []byte("kept"))
	require.NoError(t, server.Flush(limited(t)))
	timedOut(t, readError(client))
	timedOut(t, writeError(client, []byte("x")))
	require.NoError(t, client.SetDeadline(time.Time{}))
	expect(t, client, []byte("kept"))
	works(t, client, server)
}

// closeUnderAWrite awaits a Close that does not wait for acknowledgements, and so may or may not have them.
func closeUnderAWrite(t *testing.T, closing task) {
	t.Helper()
	if err := closing.wait(t); err != nil {
		require.ErrorContains(t, err, "a Write was in progress")
	}
}

func TestCloseUnblocksEveryoneAndDelivers(t *testing.T) {
	inEveryState(t, func(t *testing.T, r *rig, a, b *transport.Conn) {
		data, taken := noiseBytes(1, 64<<10), 0
		blocked := []task{start(func() (err error) { taken, err = a.Write(data); return err })}
		eventually(t, "Write has begun", func() bool { return a.Stats().BytesSent > 0 })
		blocked = append(blocked,
			start(func() error { return writeError(a, data) }),
			start(func() error { return readError(a) }),
			start(func() error { _, err := a.WriteTo(io.Discard); return err }),
			start(func() error { _, err := a.ReceiveMessage(limited(t), nil); return err }))
		stillBlocked(t, blocked...)
		closing := start(a.Close)
		for _, k := range blocked {
			failsWith(t, k.wait(t), net.ErrClosed)
		}
		closeUnderAWrite(t, closing)
		r.mend()
		for _, err := range []error{a.Close(), a.CloseWrite(), a.Flush(limited(t)), a.SetDeadline(time.Time{}), readError(a), writeError(a, data)} {
			failsWith(t, err, net.ErrClosed)
		}
		a.Reconnect()
		require.NotEmpty(t, a.RemoteAddr().String())

		expect(t, b, data[:taken])
		expectEOF(t, b)
		failsWith(t, writeError(b, data), syscall.EPIPE)
	})
}

func TestCloseWriteAndFlush(t *testing.T) {
	inEveryState(t, func(t *testing.T, r *rig, a, b *transport.Conn) {
		require.NoError(t, a.Flush(limited(t)), "nothing was written")
		write(t, a, []byte("request"))
		require.NoError(t, a.CloseWrite())
		require.NoError(t, a.CloseWrite())
		failsWith(t, writeError(a, []byte("more")), syscall.EPIPE)
		flushing := start(func() error { return a.Flush(limited(t)) })
		r.mend()
		require.NoError(t, flushing.wait(t))

		r.cut(a, b) // so only what b had when Flush returned can be read
		expect(t, b, []byte("request"))
		expectEOF(t, b)
		expectEOF(t, b)
		write(t, b, []byte("reply"))
		require.NoError(t, b.CloseWrite())
		r.mend()
		expect(t, a, []byte("reply"))
		expectEOF(t, a)
		require.NoError(t, b.Flush(limited(t)))
	})
}

func TestFlushWaitsForThePeer(t *testing.T) {
	bothWays(t, withDevice(onMem), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		a, b := pair()
		r.silence()
		defer r.mend()
		write(t, a, []byte("data"))
		failsWith(t, a.Flush(expiring(t, moment)), context.DeadlineExceeded)
		flushing := start(func() error { return a.Flush(limited(t)) })
		stillBlocked(t, flushing)
		closing := start(a.Close)
		failsWith(t, flushing.wait(t), net.ErrClosed)
		r.mend()
		require.NoError(t, closing.wait(t))
		expect(t, b, []byte("data"))
	})
}

func TestFlushFailsIfThePeerClosedFirst(t *testing.T) {
	bothWays(t, []network{onMem}, func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		a, b := pair()
		r.cut(a, b)
		write(t, a, []byte("nobody will read this"))
		closing := start(b.Close)
		failsWith(t, readError(b), net.ErrClosed)
		r.mend()
		failsWith(t, a.Flush(limited(t)), syscall.EPIPE)
		require.NoError(t, closing.wait(t))
	})
}

func TestCloseFailsThePeersBlockedWrite(t *testing.T) {
	bothWays(t, withDevice(onMem), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		r.configure(func(c *transport.Config) { c.Window = 8 << 10 })
		a, b := pair()
		writing := start(func() error { return writeError(a, make([]byte, 64<<10)) })
		stillBlocked(t, writing)
		require.NoError(t, b.Close())
		failsWith(t, writing.wait(t), syscall.EPIPE)
		expectEOF(t, a)
	})
}

func TestCloseDeliversThroughFailures(t *testing.T) {
	bothWays(t, bothPools(providers()), func(t *testing.T, r *rig, pair func() (a, b *transport.Conn)) {
		data := noiseBytes(1, 200<<10)
		for n := range sized(8, 2) {
			a, b := pair()
			write(t, a, data)
			closing := start(a.Close)
			stop := r.keepBreaking(sized(50*time.Microsecond, 5*time.Millisecond), a, b)
			r.breakLink(n, a, b)
			expect(t, b, data)
			expectEOF(t, b)
			require.NoError(t, b.Close())
			require.NoError(t, closing.wait(t))
			stop()
		}
		eventually(t, "every Conn has ended", func() bool {
			return len(r.client.seen(transport.Closed))+len(r.server.seen(transport.Closed)) == 2*sized(8, 2)
		})
		for _, c := range append(r.client.seen(transport.Closed), r.server.seen(transport.Closed)...) {
			assert.NoError(t, c.Cause)
		}
	})
}

func TestListenerClose(t *testing.T) {
	each(t, bothPools(providers()), func(t *testing.T, r *rig) {
		client, server := r.pair()
		unaccepted, err := r.tryDial()
		require.NoError(t, err)
		old := r.ln
		require.NoError(t, old.Close())
		failsWith(t, old.Close(), net.ErrClosed)
		_, err = old.Accept()
		failsWith(t, err, net.ErrClosed)
		endsWith(t, unaccepted, transport.ErrConnLost)
		assert.ErrorIs(t, readError(unaccepted), syscall.ECONNRESET)

		works(t, client, server)
		r.addr = r.url
		r.listen() // the port is free
		works(t, client, server)

		for n := range 4 {
			r.reconnect(n, client, server)
			works(t, client, server)
		}
		assert.Zero(t, r.ln.Stats().Conns, "the successor has none of it")

		private := r.device.Name() + "://" + client.RemoteAddr().String()
		require.NotEqual(t, r.url, private)
		_, err = transport.Dial(limited(t), private, &r.client.cfg)
		failsWith(t, err, transport.ErrRefused)

		require.NoError(t, r.ln.Close())
		require.NoError(t, client.Close())
		eventually(t, "the private port closes with the last Conn", func() bool { return r.server.audit.Stats().Open.Listeners == 0 })
	})
}

func TestClosedListenerResumesOnEveryProvider(t *testing.T) {
	r := newRig(t, dual)
	client, server := r.pair()
	require.NoError(t, r.ln.Close())
	works(t, client, server)
	r.client.RemoveDevice()
	movesTo(t, "tcp", client, server)
	r.client.RestoreDevice()
	movesTo(t, "rdma", client, server)
	works(t, client, server)
}

func TestClosedListenerOpensNoPortBehindAProxy(t *testing.T) {
	r := newRig(t, onTCP)
	r.listen()
	r.url = r.forward().url()
	client, server := r.pair()
	require.NoError(t, r.ln.Close())
	assert.Zero(t, r.server.audit.Stats().Open.Listeners)
	works(t, client, server)
	server.Reconnect()
	endsWith(t, server, transport.ErrConnLost)
	require.NoError(t, client.Abort())
}

// The listener's end of a dial that has succeeded is told of the close, however close behind that comes.
func TestListenerCloseRightAfterADial(t *testing.T) {
	r := newRig(t, onMem)
	for range sized(200, 10) {
		r.listen()
		c, err := r.tryDial()
		require.NoError(t, err)
		require.NoError(t, r.ln.Close())
		require.ErrorContains(t, readError(c), "closed before Accept")
	}
}

func TestListenerCloseUnblocksAccept(t *testing.T) {
	ln := newRig(t, onMem).listen()
	accept := func() error { _, err := ln.Accept(); return err }
	first, second := start(accept), start(accept)
	stillBlocked(t, first, second)
	require.NoError(t, ln.Close())
	failsWith(t, first.wait(t), net.ErrClosed)
	failsWith(t, second.wait(t), net.ErrClosed)
}

func TestListenerCloseAtOnce(t *testing.T) {
	each(t, append(providers(), dual), func(t *testing.T, r *rig) {
		for range sized(50, 5) {
			require.NoError(t, r.listen().Close())
			require.Zero(t, r.server.audit.Stats().Open.Listeners)
		}
	})
}
