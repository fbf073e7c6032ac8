package transport_test

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
)

func (r *rig) refused(field string) {
	r.t.Helper()
	_, err := r.tryDial()
	failsWith(r.t, err, transport.ErrRefused)
	assert.ErrorContains(r.t, err, field)
}

func (r *rig) admitsAgain() {
	r.t.Helper()
	eventually(r.t, "a dial succeeds", func() bool { _, err := r.tryDial(); return err == nil })
}

func TestMaxConns(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.server.cfg.MaxConns = 2
		client, server := r.pair()
		other, _ := r.pair()
		r.refused("Config.MaxConns")
		assert.EqualValues(t, 1, r.ln.Stats().Refused)
		r.reconnect(0, client, server) // resuming adds no Conn
		works(t, client, server)
		require.NoError(t, other.Close())
		r.admitsAgain()
	})
}

func TestConnsThatNobodyAcceptsAreLimited(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.MaxConns = 2
	r.listen()
	for range 2 {
		c, err := r.tryDial()
		require.NoError(t, err)
		write(t, c, []byte("left"))
		require.NoError(t, c.Close())
	}
	r.refused("Config.MaxConns")
	expect(t, r.accept(), []byte("left"))
	r.admitsAgain()
}

func TestBytesThatWaitForAcceptAreLimited(t *testing.T) {
	for _, ended := range []bool{false, true} {
		r := newRig(t, onMem)
		r.server.cfg.MaxAbsentBytes = 4096
		r.listen()
		c, err := r.tryDial()
		require.NoError(t, err)
		data := noiseBytes(1, 8192)
		write(t, c, data)
		require.NoError(t, c.Flush(limited(t)))
		if ended {
			require.NoError(t, c.Close())
			eventually(t, "it has ended", func() bool { return len(r.server.seen(transport.Closed)) == 1 })
		}
		stats := r.ln.Stats()
		assert.Equal(t, []int{1, 1, len(data)}, []int{stats.Conns, stats.Waiting, int(stats.HeldBytes)})
		r.refused("Config.MaxAbsentBytes")

		expect(t, r.accept(), data)
		stats = r.ln.Stats()
		assert.Zero(t, stats.Waiting+int(stats.HeldBytes))
		assert.Equal(t, ended, stats.Conns == 0)
		r.admitsAgain()
	}
}

func TestMaxHandshakes(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.server.cfg.MaxHandshakes, r.server.cfg.HandshakeTimeout = 2, time.Hour
		r.listen()
		r.connected()
		client, server := r.pair() // one stalled handshake holds up no other
		eventually(t, "the one that Accept has seen is over", func() bool { return r.ln.Stats().Handshakes == 1 })
		stalled := r.connected()
		assert.Equal(t, 2, r.ln.Stats().Handshakes)
		r.refused("Config.MaxHandshakes")

		client.Reconnect()
		write(t, client, []byte("waits"))
		eventually(t, "the resuming dialer tries again", func() bool { return r.ln.Stats().Refused > 3 })
		stalled.close()
		expect(t, server, []byte("waits"))
	})
}

func TestStalledHandshakeTimesOut(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.server.cfg.HandshakeTimeout = 50 * time.Millisecond
		r.listen()
		if p, err := r.connect(goodHello.Append(nil)); err == nil { // or else the time was over even sooner
			p.awaitHangUp()
		}
		eventually(t, "the handshake is gone", func() bool { return r.ln.Stats().Handshakes == 0 })
	})
}

func TestSilentTCPClientsHoldUpNobody(t *testing.T) {
	r := newRig(t, onTCP)
	r.server.cfg.HandshakeTimeout = time.Hour
	r.listen()
	for range 20 {
		c, err := net.Dial("tcp", r.ln.Addr().String())
		require.NoError(t, err)
		defer c.Close()
	}
	client, server := r.pair()
	works(t, client, server)
}

func TestDialGivesUpOnASilentListener(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		ctx, cancel := context.WithCancel(limited(t))
		defer cancel()
		dialing := start(func() error { _, err := transport.Dial(ctx, r.url, &r.client.cfg); return err })
		r.answer(ln, goodHello.Append(nil)).receive()
		cancel()
		failsWith(t, dialing.wait(t), context.Canceled)

		r.client.cfg.HandshakeTimeout = moment
		err := r.startDial().wait(t)
		failsWith(t, err, context.DeadlineExceeded)
		assert.True(t, err.(*net.OpError).Timeout()) //nolint:errorlint // callers assert so, as with net.Dial
	})
}

func TestDialContextCoversTheDialAlone(t *testing.T) {
	r := newRig(t, onMem)
	r.listen()
	ctx, cancel := context.WithCancel(limited(t))
	client, err := transport.Dial(ctx, r.url, &r.client.cfg)
	cancel()
	require.NoError(t, err)
	r.adopt(client)
	server := r.accept()
	r.reconnect(0, client, server)
	works(t, client, server)
	_, err = transport.Dial(ctx, r.url, &r.client.cfg)
	failsWith(t, err, context.Canceled)
}

func TestMaxAbsentBytes(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.MaxAbsentBytes = 1024
	absent, newcomer := r.client, r.newHost()
	client, server := r.pair()
	r.cut(client, server)
	eventually(t, "the peer is absent", func() bool { return r.ln.Stats().Absent == 1 })
	data := noiseBytes(1, 1025)
	write(t, server, data[:1024])
	r.client = newcomer
	r.pair()
	write(t, server, data[1024:])
	r.refused("Config.MaxAbsentBytes")
	liar, err := r.connect(changedHello(func(h *codec.Hello) { h.Resume = true }))
	require.NoError(t, err)
	assert.Equal(t, codec.Busy, liar.commit(firstCommit(1)).Verdict, "a hello that claims to resume is no way in")
	absent.Restore()
	expect(t, client, data)
	r.admitsAgain()
}

func TestClosingAnAbsentConnFreesItsShare(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.MaxAbsentBytes = 1024
	absent := r.client
	client, server := r.pair()
	write(t, client, make([]byte, 4096))
	require.NoError(t, client.Flush(limited(t)))
	r.cut(client, server)
	eventually(t, "the peer is absent", func() bool { return r.ln.Stats().Absent == 1 })
	r.client = r.newHost()
	r.refused("Config.MaxAbsentBytes")
	closing := start(server.Close)
	eventually(t, "it is closed", func() bool { return server.SetDeadline(time.Time{}) != nil })
	r.pair()
	absent.Restore()
	require.NoError(t, closing.wait(t))
}
