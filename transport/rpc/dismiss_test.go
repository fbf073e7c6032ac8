package rpc

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
)

// A logBook keeps what is logged.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (w *logBook) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *logBook) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

func (r *rig) logWarnings() *logBook { return r.logFrom(slog.LevelWarn) }

func (r *rig) logFrom(level slog.Level) *logBook {
	w := new(logBook)
	r.links.Logger = slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: level}))
	return w
}

func TestPeerCloseSendsOneClientAway(t *testing.T) {
	each(t, []device{devices()[0], tlsDevice()}, func(t *testing.T, r *rig) {
		g, held := r.gate(echo), r.holdStreams()
		r.listen(Config{})
		c := r.dial(Config{Links: 2})
		running := start(r.ctx(), c, &Call{Proc: procTest})
		await(t, g.entered)
		s := r.open(c, procStream)
		await(t, held)
		peer, other := r.server.snapshot()[0], r.dial(Config{})
		stays := other.current.Load()

		require.NoError(t, peer.Close())
		require.ErrorIs(t, peer.Close(), net.ErrClosed)
		require.Error(t, recvError(s), "by which the client has heard")
		require.NoError(t, count(r.ctx(), c, 1, 0))
		require.Equal(t, 3, r.server.Stats().Clients)
		g.open()
		require.NoError(t, await(t, running))
		await(t, peer.Context().Done())
		require.Same(t, stays, other.current.Load())
		require.ErrorIs(t, stays.Close(), errors.ErrUnsupported)
	})
}

func TestHandlerMayCloseItsPeer(t *testing.T) {
	r := newRig(t, memDevice)
	peers := make(chan *Peer, 1)
	r.mux.Handle(procTest, func(_ context.Context, req *Request, _ *Reply) error {
		peers <- req.Peer
		return req.Peer.Close()
	})
	c := r.start()
	for _, caller := range []Caller{c, r.pool([]string{r.addr}, Config{})} {
		for range 3 {
			require.NoError(t, caller.Do(r.ctx(), &Call{Proc: procTest}))
			await(t, await(t, peers).Context().Done())
		}
	}
}

func TestClientThatIgnoresCloseIsDropped(t *testing.T) {
	softwareOnly(t)
	inBubble(t, func(t *testing.T) {
		r := newRig(t, streamDevice)
		r.links.KeepAlive, r.links.PeerTimeout, r.links.ResumeWindow = time.Millisecond, 5*time.Millisecond, time.Millisecond
		g := r.gate(echo)
		s, connect := r.listenOnPipes(Config{Transport: &r.links})
		w := framePeer{connect()}
		w.greet()
		w.put(callFrame(procTest, codec.CallFrame{ID: 1, Flags: codec.FlagEager}))
		await(t, g.entered)
		peer := s.snapshot()[0]
		require.NoError(t, peer.Close())
		w.await(codec.KindGoAway)
		await(t, peer.Context().Done())
		require.ErrorIs(t, context.Cause(peer.Context()), errNoLastCall)
	})
}

func TestSessionEndsWithItsClientsCertificate(t *testing.T) {
	r := newRig(t, tlsDevice())
	g := r.gate(echo)
	procName := Proc{testProgram, 1, 10}
	r.mux.Handle(procName, func(_ context.Context, req *Request, reply *Reply) error {
		_, err := io.WriteString(reply, req.Peer.TLS().PeerCertificates[0].Subject.CommonName)
		return err
	})
	server, client := testAuthority().config("server"), testAuthority().config("new")
	old := testAuthority().issueUntil("old", time.Now().Add(time.Hour))
	server.Time = func() time.Time { return old.Leaf.NotAfter.Add(-200 * time.Millisecond) }
	var renewed atomic.Bool
	client.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		if renewed.Swap(true) {
			return &client.Certificates[0], nil
		}
		return &old, nil
	}
	r.listen(Config{TLS: server})
	c := r.dial(Config{TLS: client})
	running := start(r.ctx(), c, &Call{Proc: procTest})
	await(t, g.entered)
	eventually(t, "calls come with the new certificate", func() bool { return string(must(c.Call(r.ctx(), procName, nil))) == "new" })
	g.open()
	require.NoError(t, await(t, running))
	eventually(t, "the old session has ended", func() bool { return r.server.Stats().Clients == 1 })
}

func TestExpiryIsThatOfTheLongestLivedChain(t *testing.T) {
	until := func(s int64) *x509.Certificate { return &x509.Certificate{NotAfter: time.Unix(s, 0)} }
	state := tls.ConnectionState{PeerCertificates: []*x509.Certificate{until(9)}}
	require.EqualValues(t, 9, expiry(&state).Unix())
	state.VerifiedChains = [][]*x509.Certificate{{until(9), until(5), until(20)}, {until(9), until(3)}}
	require.EqualValues(t, 5, expiry(&state).Unix())
}

func TestExpiredCertificateThatTheUserAcceptsStays(t *testing.T) {
	r := newRig(t, tlsDevice())
	server, client := testAuthority().config("server"), testAuthority().config("")
	server.ClientAuth, client.Certificates[0] = tls.RequireAnyClientCert, testAuthority().issueUntil("old", time.Now().Add(-time.Hour))
	r.listen(Config{TLS: server})
	c := r.dial(Config{TLS: client})
	for id := range uint32(50) {
		require.NoError(t, count(r.ctx(), c, id, 0))
	}
	require.Zero(t, c.Stats().Reconnects)
}

func TestEveryDialNamesARejectedCertificate(t *testing.T) {
	expired := func(cfg *tls.Config) {
		cfg.Certificates[0] = testAuthority().issueUntil("stale", time.Now().Add(-time.Hour))
	}
	for name, c := range map[string]struct {
		spoil func(server, client *tls.Config)
		want  string
	}{
		"server":  {func(server, _ *tls.Config) { expired(server) }, "CN=stale"},
		"client":  {func(_, client *tls.Config) { expired(client) }, "CN=stale"},
		"TLS 1.2": {func(_, client *tls.Config) { expired(client); client.MaxVersion = tls.VersionTLS12 }, "CN=stale"},
		"none":    {func(_, client *tls.Config) { client.Certificates = nil }, "has no certificate"},
	} {
		t.Run(name, func(t *testing.T) {
			dials := scaled(10, 2)
			r := newRig(t, tlsDevice())
			server, client := testAuthority().config("server"), testAuthority().config("client")
			c.spoil(server, client)
			r.listen(Config{TLS: server})
			log := r.logWarnings()
			for range dials {
				_, err := r.tryDial(Config{TLS: client})
				require.ErrorContains(t, err, c.want)
			}
			require.Equal(t, dials, strings.Count(log.String(), c.want))
		})
	}
}

// A lateWriter holds each write after the first two back until the server has hung up, and fails it.
type lateWriter struct {
	net.Conn
	writes int
	after  func()
}

func (c *lateWriter) Write(p []byte) (int, error) {
	if c.writes++; c.writes <= 2 {
		return c.Conn.Write(p)
	}
	c.after()
	return 0, io.ErrClosedPipe
}

func TestAlertIsReadAfterTheServerHasHungUp(t *testing.T) {
	r := newRig(t, streamDevice)
	log := r.logWarnings()
	r.listen(Config{TLS: testAuthority().config("server")})
	client := testAuthority().config("")
	client.Certificates[0] = testAuthority().issueUntil("stale", time.Now().Add(-time.Hour))
	_, err := NewClient(&lateWriter{Conn: r.dialTCP(), after: func() {
		eventually(t, "the server names the certificate", func() bool { return strings.Contains(log.String(), "CN=stale") })
	}}, r.config(Config{TLS: client}))
	require.ErrorContains(t, err, "expired certificate")
}

func TestCallThatWaitsInVainNamesTheCertificate(t *testing.T) {
	r := newRig(t, tlsDevice())
	c := r.start()
	require.NoError(t, r.server.Shutdown(r.ctx()))
	r.listen(Config{TLS: newAuthority().config("stranger")})
	ctx, giveUp := context.WithCancel(r.ctx())
	done := start(ctx, c, &Call{Proc: procEcho})
	eventually(t, "the client has tried again", func() bool { return r.server.Stats().Refused >= 2 })
	giveUp()
	err := await(t, done)
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorIs(t, err, ErrNotSent)
	require.ErrorAs(t, err, new(x509.UnknownAuthorityError))
	require.ErrorContains(t, err, "CN=stranger")
}
