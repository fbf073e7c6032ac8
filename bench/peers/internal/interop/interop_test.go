// Package interop_test runs gRPC's own interoperability cases, and libraries that are written for grpc-go, on xgrpc.
package interop_test

import (
	"context"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

type interopCase func(context.Context, *testing.T, grpc.ClientConnInterface)

func stock(run func(context.Context, pb.TestServiceClient, ...grpc.CallOption), opts ...grpc.CallOption) interopCase {
	return func(ctx context.Context, _ *testing.T, cc grpc.ClientConnInterface) {
		run(ctx, pb.NewTestServiceClient(cc), opts...)
	}
}

// cases are all of package interop but those that need a cloud account, or a grpc.ClientConn with its balancer: the
// soaks and ORCA. One that fails ends the process.
var cases = map[string]interopCase{
	"empty_unary":                 stock(interop.DoEmptyUnaryCall),
	"large_unary":                 stock(interop.DoLargeUnaryCall),
	"large_unary with gzip":       stock(interop.DoLargeUnaryCall, grpc.UseCompressor(gzip.Name)),
	"client_streaming":            stock(interop.DoClientStreaming),
	"server_streaming":            stock(interop.DoServerStreaming),
	"ping_pong":                   stock(interop.DoPingPong),
	"empty_stream":                stock(interop.DoEmptyStream),
	"timeout_on_sleeping_server":  stock(interop.DoTimeoutOnSleepingServer),
	"cancel_after_begin":          stock(interop.DoCancelAfterBegin),
	"cancel_after_first_response": stock(interop.DoCancelAfterFirstResponse),
	"custom_metadata":             stock(interop.DoCustomMetadata),
	"status_code_and_message":     stock(interop.DoStatusCodeAndMessage),
	"special_status_message":      stock(interop.DoSpecialStatusMessage),
	"pick_first_unary": func(ctx context.Context, _ *testing.T, cc grpc.ClientConnInterface) {
		interop.DoPickFirstUnary(ctx, pb.NewTestServiceClient(cc))
	},
	"unimplemented_service": func(ctx context.Context, _ *testing.T, cc grpc.ClientConnInterface) {
		interop.DoUnimplementedService(ctx, pb.NewUnimplementedServiceClient(cc))
	},
	// The package's own function for this takes a grpc.ClientConn.
	"unimplemented_method": func(ctx context.Context, t *testing.T, cc grpc.ClientConnInterface) {
		require.Equal(t, codes.Unimplemented, status.Code(cc.Invoke(ctx, pb.TestService_UnimplementedCall_FullMethodName, nil, nil)))
	},
}

// identify fills in the server's ID, which the package's server leaves out.
func identify(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	reply, err := next(ctx, req)
	if r, ok := req.(*pb.SimpleRequest); ok && r.GetFillServerId() && err == nil {
		reply.(*pb.SimpleResponse).ServerId = "only"
	}
	return reply, err
}

// A linkKiller is a stats handler that has the link fail as calls begin and as messages pass, up to a number of times.
type linkKiller struct {
	faults *verbstest.Faults
	kills  chan struct{}
}

func (linkKiller) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (linkKiller) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (linkKiller) HandleConn(context.Context, stats.ConnStats)                       {}

func (k linkKiller) HandleRPC(_ context.Context, event stats.RPCStats) {
	switch event.(type) {
	case *stats.Begin, *stats.InPayload, *stats.OutPayload:
		select {
		case k.kills <- struct{}{}:
			k.faults.KillLinks()
		default:
		}
	}
}

// connect returns a client of the test service, or of impl if that is not nil.
func connect(t *testing.T, addr string, cfg *rpc.Config, impl pb.TestServiceServer, opts ...xgrpc.ServerOption) *rpc.Client {
	if impl == nil {
		impl = interop.NewTestServer()
	}
	var mux rpc.Mux
	pb.RegisterTestServiceServer(xgrpc.NewServer(&mux, opts...), impl)
	server, err := rpc.Listen(addr, &mux, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	client, err := rpc.Dial(t.Context(), server.URL(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, client.Close()) })
	return client
}

func limited(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func TestInteropThroughLinkFailures(t *testing.T) {
	identity, err := stack.NewIdentity()
	require.NoError(t, err)
	for _, device := range []struct {
		name     string
		provider verbs.Provider
		addr     string
	}{
		{"mem", soft.Mem(), "mem://interop"},
		{"tcp", soft.TCP(), "tcp://127.0.0.1:0"},
		{"rdma", ibv.Provider(), "rdma://" + net.JoinHostPort(os.Getenv("XPRT_TEST_RDMA"), "0")},
	} {
		for security, identity := range map[string]*stack.Identity{"plain": nil, "tls": identity} {
			t.Run(device.name+"/"+security, func(t *testing.T) {
				if device.name == "rdma" && os.Getenv("XPRT_TEST_RDMA") == "" {
					t.Skip("XPRT_TEST_RDMA does not give the address of an RDMA device")
				}
				if device.name != "rdma" && os.Getenv("XPRT_TEST_GUEST") != "" {
					t.Skip("it does not use the device")
				}
				for name, run := range cases {
					t.Run(name, func(t *testing.T) { runThroughFailures(t, device.provider, device.addr, identity, run) })
				}
			})
		}
	}
}

func runThroughFailures(t *testing.T, p verbs.Provider, addr string, identity *stack.Identity, run interopCase) {
	const maxFailures = 20
	secure, err := identity.Config()
	require.NoError(t, err)
	k := linkKiller{verbstest.Inject(p), make(chan struct{}, maxFailures)}
	cfg := &rpc.Config{TLS: secure, Transport: &transport.Config{Provider: verbstest.Audited(t, k.faults)}}
	client, ctx := connect(t, addr, cfg, nil, xgrpc.StatsHandler(k), xgrpc.ChainUnaryInterceptor(identify)), limited(t)

	run(ctx, t, xgrpc.NewClient(client, xgrpc.WithStatsHandler(k)))

	// A method that no handler sees waits out the last failure.
	interop.DoUnimplementedService(ctx, pb.NewUnimplementedServiceClient(xgrpc.NewClient(client)))
	require.NotZero(t, client.Stats().Reconnects)
	t.Logf("%d reconnects", client.Stats().Reconnects)
}
