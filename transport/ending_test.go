package transport_test

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/soft"
)

// endsWith checks that every call on c reports the ending, and no other.
func endsWith(t *testing.T, c *transport.Conn, ending error) {
	t.Helper()
	for _, err := range []error{readError(c), readError(c), writeError(c, []byte("x")), c.CloseWrite()} {
		failsWith(t, err, ending)
		assert.False(t, err.(*net.OpError).Timeout(), "a caller would try again") //nolint:errorlint // failsWith checked the type
		assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		assert.False(t, os.IsTimeout(err) || err.(*net.OpError).Temporary()) //nolint:errorlint // likewise
		assert.Equal(t, errors.Is(ending, transport.ErrConnLost), errors.Is(err, syscall.ECONNRESET))
		assert.Equal(t, errors.Is(ending, transport.ErrResumeExpired), errors.Is(err, syscall.ETIMEDOUT))
		for _, other := range []error{transport.ErrConnLost, transport.ErrResumeExpired, transport.ErrVersion} {
			if other != ending { //nolint:errorlint // identity is meant
				assert.NotErrorIs(t, err, other)
			}
		}
	}
	assert.False(t, c.Stats().Connected)
}

func TestRestartedServer(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		client, server := r.pair()
		write(t, server, []byte("last words"))
		require.NoError(t, server.Flush(limited(t)))
		r.cut(client, server)
		write(t, client, []byte("unheard"))
		require.NoError(t, r.ln.Close())
		endsWith(t, server, transport.ErrConnLost)
		r.addr = r.url
		r.listen()
		r.mend()
		failsWith(t, client.Flush(limited(t)), transport.ErrConnLost)
		expect(t, client, []byte("last words"))
		endsWith(t, client, transport.ErrConnLost)
		assert.Zero(t, r.ln.Stats().Conns, "no silent new Conn")
	})
}

func TestResumeWindow(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		r.configure(func(c *transport.Config) { c.ResumeWindow = moment })
		client, server := r.pair()
		reading := start(func() error { return readError(client) })
		r.cut(client, server)
		failsWith(t, reading.wait(t), transport.ErrResumeExpired)
		endsWith(t, client, transport.ErrResumeExpired)
		endsWith(t, server, transport.ErrResumeExpired)
		assert.Zero(t, r.ln.Stats().Conns)
	})
}

func TestListenersResumeWindowIsReportedToTheDialer(t *testing.T) {
	r := newRig(t, onMem)
	r.server.cfg.ResumeWindow = time.Millisecond
	client, server := r.pair()
	r.cut(client, server)
	endsWith(t, server, transport.ErrResumeExpired)
	r.mend()
	endsWith(t, client, transport.ErrResumeExpired)
}

func TestResumeMeetsAnotherVersion(t *testing.T) {
	each(t, providers(), func(t *testing.T, r *rig) {
		ln := r.listenByHand()
		p, c := r.listeningPeer(ln)
		p.close()
		ep, _, err := ln.Next()
		require.NoError(t, err)
		defer ep.Close()
		require.NoError(t, ep.Reject(codec.Refusal{Version: codec.Version + 1, Verdict: codec.WrongVersion, Reason: "upgraded"}.Append(nil)))
		endsWith(t, c, transport.ErrVersion)
	})
}

func TestFinishedWithoutAnEndIsNoEOF(t *testing.T) {
	r := newRig(t, onMem)
	ln := r.listenByHand()
	p, c := r.listeningPeer(ln)
	p.close()
	r.answer(ln, goodHello.Append(nil)).confirm(codec.Finished, goodState.Append(nil))
	endsWith(t, c, transport.ErrConnLost)
}

func TestLostLastAcknowledgementIsNoError(t *testing.T) {
	r := newRig(t, onMem)
	r.listen()
	p, c := r.dialingPeer(1)
	require.NoError(t, c.CloseWrite())
	require.NotZero(t, p.frame().Flags&codec.FrameFIN)
	p.send(frame(codec.Frame{Flags: codec.FrameFIN, Ack: 1}, []byte("all")))
	expect(t, c, []byte("all"))
	p.close()
	eventually(t, "the Conn ends", func() bool { return r.ln.Stats().Conns == 0 })
	expectEOF(t, c)

	again := firstCommit(1)
	again.Generation, again.Resume = 2, true
	confirm := r.connected().commit(again)
	require.Equal(t, codec.Finished, confirm.Verdict)
	state, err := codec.ParseStreamState(confirm.Body)
	require.NoError(t, err)
	assert.EqualValues(t, len("all")+1, state.Ack)
}

func TestKeepAlivesFindADeadPath(t *testing.T) {
	for _, side := range []string{"dialer", "listener"} {
		t.Run(side, func(t *testing.T) {
			each(t, withDevice(onMem), func(t *testing.T, r *rig) {
				watcher := r.side(side)
				watcher.cfg.KeepAlive = sized(10*time.Millisecond, 100*time.Millisecond)
				client, server := r.pair()
				r.silence()
				eventually(t, "the silence is noticed", func() bool { return len(watcher.seen(transport.LinkLost)) > 0 })
				assert.ErrorContains(t, watcher.seen(transport.LinkLost)[0].Cause, "keepalives")
				r.mend()
				works(t, client, server)
			})
		})
	}
}

func TestAPeerThatDoesNotReadIsNotDead(t *testing.T) {
	withSmallFrames(t, func(t *testing.T, r *rig) {
		r.server.cfg.Sharing = transport.ShareAlways
		const timeout = 600 * time.Millisecond
		r.configure(func(c *transport.Config) { c.KeepAlive, c.PeerTimeout, c.Window = 20*time.Millisecond, timeout, 8<<10 })
		client, server := r.pair()
		idle, _ := r.pair()
		data := noiseBytes(1, 64<<10)
		up, down := start(func() error { return writeError(client, data) }), start(func() error { return writeError(server, data) })
		time.Sleep(2 * timeout)
		expect(t, server, data)
		expect(t, client, data)
		require.NoError(t, up.wait(t))
		require.NoError(t, down.wait(t))
		assert.Zero(t, client.Stats().Reconnects+idle.Stats().Reconnects)
	})
}

func TestDrainTimeoutIsCountedAndSurvived(t *testing.T) {
	r := newRig(t, memNetwork(soft.Personality{Name: "dead", NeverFlush: true}))
	r.drainsMayFail = true
	r.configure(func(c *transport.Config) { c.DrainTimeout = 5 * time.Millisecond })
	client, server := r.pair()
	r.reconnect(0, client, server) // on an idle link, receives are sure to be outstanding
	tr := startTraffic(t, client, server)
	tr.flows(t)
	r.reconnect(0, client, server)
	tr.flows(t)
	tr.finish(t)
	eventually(t, "the failure is reported", func() bool { return len(r.client.seen(transport.DrainFailed)) > 0 })
	assert.NotZero(t, client.Stats().DrainTimeouts)
}
