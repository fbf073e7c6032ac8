package rpc

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport"
)

// An authority signs certificates for all the addresses that tests dial.
type authority struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
}

var testAuthority = sync.OnceValue(newAuthority)

func newAuthority() *authority {
	a := new(authority)
	own := a.issue("authority")
	a.cert, a.key = own.Leaf, own.PrivateKey.(ed25519.PrivateKey)
	return a
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// issue returns a certificate. The first is the authority's own.
func (a *authority) issue(name string) tls.Certificate {
	return a.issueUntil(name, time.Now().Add(24*time.Hour))
}

func (a *authority) issueUntil(name string, end time.Time) tls.Certificate {
	public, private, _ := ed25519.GenerateKey(nil)
	cert := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name}, NotAfter: end,
		DNSNames: []string{resume.Host(memDevice.addr, nil)}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: a.cert == nil, BasicConstraintsValid: true,
	}
	if ip := net.ParseIP(os.Getenv("XPRT_TEST_RDMA")); ip != nil {
		cert.IPAddresses = append(cert.IPAddresses, ip)
	}
	parent, key := a.cert, a.key
	if parent == nil {
		parent, key = cert, private
	}
	der := must(x509.CreateCertificate(rand.Reader, cert, parent, public, key))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: must(x509.ParseCertificate(der))}
}

// config suits either side of mutual TLS.
func (a *authority) config(name string) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(a.cert)
	return &tls.Config{
		Certificates: []tls.Certificate{a.issue(name)}, RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}

func TestMutualTLS(t *testing.T) {
	each(t, []device{tlsDevice(), streamDevice}, func(t *testing.T, r *rig) {
		r.mux.Handle(procTest, func(_ context.Context, req *Request, reply *Reply) error {
			_, err := reply.Write([]byte(req.Peer.TLS().PeerCertificates[0].Subject.CommonName))
			return err
		})
		_, err := r.tryListen(Config{TLS: new(tls.Config)})
		require.ErrorContains(t, err, "Config.TLS")
		r.listen(Config{TLS: testAuthority().config("server")})
		name, err := r.dial(Config{TLS: testAuthority().config("alice")}).Call(r.ctx(), procTest, nil)
		require.NoError(t, err)
		require.Equal(t, "alice", string(name))

		anonymous, misled := testAuthority().config("bob"), testAuthority().config("carol")
		anonymous.Certificates, misled.ServerName = nil, "elsewhere"
		_, err = r.tryDial(Config{TLS: anonymous})
		require.Error(t, err)
		_, err = r.tryDial(Config{TLS: misled})
		require.ErrorAs(t, err, new(x509.HostnameError))
		_, err = r.tryDial(Config{TLS: newAuthority().config("mallory")})
		require.ErrorAs(t, err, new(x509.UnknownAuthorityError))
		require.EqualValues(t, 1, r.server.Stats().Calls)
	})
}

func TestTLSOnOneSideOnlyIsRefused(t *testing.T) {
	secure, plain := Config{TLS: testAuthority().config("either")}, Config{}
	for _, sides := range [][2]Config{{secure, plain}, {plain, secure}} {
		each(t, []device{devices()[0], streamDevice}, func(t *testing.T, r *rig) {
			r.listen(sides[0])
			_, err := r.tryDial(sides[1])
			require.Error(t, err)
			if r.name != overTCP {
				require.ErrorIs(t, err, transport.ErrForeignPeer)
				require.ErrorContains(t, err, "Config.TLS")
			}
			require.Zero(t, r.server.Stats().Calls)
		})
	}
}

func TestTLSClientOutlivesItsServer(t *testing.T) {
	r := newRig(t, tlsDevice())
	g := r.gate(echo)
	c, ctx := r.start(), r.ctx()
	running := start(ctx, c, &Call{Proc: procTest})
	await(t, g.entered)
	stopped := async(func() error { return r.server.Shutdown(ctx) })
	eventually(t, "the client is told", func() bool { return c.current.Load() == nil })
	later := async(func() error { return count(ctx, c, 1, 0) })
	g.open()
	require.NoError(t, await(t, running))
	require.NoError(t, await(t, stopped))
	require.Zero(t, r.ran(1))
	r.listen(Config{})
	require.NoError(t, await(t, later))
}

func TestShutdownDropsAnAbsentTLSClient(t *testing.T) {
	d := memDevice
	d.name = overTLS
	inVirtualTime(t, d, func(t *testing.T, r *rig) {
		r.links.ResumeWindow = 2 * waitLimit
		c := r.start()
		require.NoError(t, count(r.ctx(), c, 1, 0))
		cutOff(r, c)
		require.NoError(t, r.server.Shutdown(r.ctx()))
	})
}

func TestTLSCallsStayUnsentWithoutALink(t *testing.T) {
	d := memDevice
	d.name = overTLS
	r := newRig(t, d)
	g := r.gate(echo)
	c, s := r.start(), r.server
	owed := start(r.ctx(), c, &Call{Proc: procTest})
	await(t, g.entered)
	cutOff(r, c)

	require.ErrorIs(t, c.Do(r.ctx(), &Call{Proc: procEcho, NoWait: true}), wire.ErrAbsent)
	ctx, cancel := context.WithCancel(r.ctx())
	defer cancel()
	held := start(ctx, c, &Call{Proc: procEcho})
	eventually(t, "the call has its credit", func() bool { return c.Stats().InFlight == 2 })
	cancel()
	require.ErrorIs(t, await(t, held), ErrNotSent)

	g.open()
	eventually(t, "the handler returns", func() bool { return s.Stats().Running == 0 })
	require.False(t, s.snapshot()[0].assoc.GoAway(), "a shutdown waits for the reply that is owed")
	r.faults.Restore()
	require.NoError(t, await(t, owed))
	require.EqualValues(t, 1, s.Stats().Calls)
}
