package xgrpc_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/goxprt/xprt/internal/leak"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

const waitLimit = time.Minute

type text = wrapperspb.StringValue

var say = wrapperspb.String

// The methods of a service.
const (
	unary    = "/test.Service/Unary"
	upload   = "/test.Service/Upload"
	download = "/test.Service/Download"
	chat     = "/test.Service/Chat"
)

var descs = map[string]*grpc.StreamDesc{
	unary:    {},
	upload:   {StreamName: "Upload", ClientStreams: true},
	download: {StreamName: "Download", ServerStreams: true},
	chat:     {StreamName: "Chat", ClientStreams: true, ServerStreams: true},
}

// A service has a method of each kind. Without a function, those echo.
type service struct {
	unary  func(context.Context, *text) (any, error)
	stream func(grpc.ServerStream) error
}

func (s service) register(r grpc.ServiceRegistrar) {
	if s.unary == nil {
		s.unary = func(_ context.Context, m *text) (any, error) { return m, nil }
	}
	if s.stream == nil {
		s.stream = echoStream
	}
	call := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		m := new(text)
		if err := decode(m); err != nil {
			return nil, err
		}
		if intercept == nil {
			return s.unary(ctx, m)
		}
		return intercept(ctx, m, &grpc.UnaryServerInfo{FullMethod: unary}, func(ctx context.Context, m any) (any, error) {
			return s.unary(ctx, m.(*text))
		})
	}
	desc := &grpc.ServiceDesc{ServiceName: "test.Service", Methods: []grpc.MethodDesc{{MethodName: "Unary", Handler: call}}}
	for _, name := range []string{upload, download, chat} {
		stream := *descs[name]
		stream.Handler = func(_ any, ss grpc.ServerStream) error { return s.stream(ss) }
		desc.Streams = append(desc.Streams, stream)
	}
	r.RegisterService(desc, nil)
}

func echoStream(s grpc.ServerStream) error {
	for {
		m := new(text)
		if err := s.RecvMsg(m); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := s.SendMsg(m); err != nil {
			return err
		}
	}
}

// A rig is a service on package rpc. Set its first fields, and then call start.
type rig struct {
	service
	mux                        rpc.Mux
	serverConfig, clientConfig rpc.Config
	serverOpts                 []xgrpc.ServerOption
	clientOpts                 []xgrpc.ClientOption

	server *rpc.Server
	client *rpc.Client
	grpc.ClientConnInterface
}

func (r *rig) start(t *testing.T) *rig {
	t.Cleanup(func() { requireNoLeak(t) })
	r.register(xgrpc.NewServer(&r.mux, r.serverOpts...))
	r.listen(t)
	var err error
	r.client, err = rpc.Dial(t.Context(), r.server.URL(), &r.clientConfig)
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.client.Close() })
	r.ClientConnInterface = xgrpc.NewClient(r.client, r.clientOpts...)
	return r
}

func (r *rig) listen(t *testing.T) {
	server, err := rpc.Listen("mem://"+url.PathEscape(strings.ReplaceAll(t.Name(), "/", "-")), &r.mux, &r.serverConfig)
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	r.server = server
}

func limited(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), waitLimit)
	t.Cleanup(cancel)
	return ctx
}

func await[T any](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(waitLimit):
		t.Fatal("nothing came")
	}
	return v
}

func requireNoLeak(t *testing.T) {
	for limit := time.Now().Add(waitLimit); !t.Failed(); {
		err := leak.Goroutines()
		if err == nil {
			return
		}
		require.True(t, time.Now().Before(limit), "%v", err)
	}
}

const (
	serverName = "store.invalid"
	workloadID = "spiffe://example.org/store"
)

// mutualTLS returns settings that suit both ends.
func mutualTLS(t *testing.T) *tls.Config {
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	id, err := url.Parse(workloadID)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{serverName}, URIs: []*url.URL{id}, NotAfter: time.Now().Add(24 * time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, ServerName: serverName,
		RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
	}
}
