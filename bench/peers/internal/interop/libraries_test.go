package interop_test

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/timeout"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/interop"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

const loopback = "tcp://127.0.0.1:0"

func TestOtelgrpc(t *testing.T) {
	spans, reader := tracetest.NewSpanRecorder(), metric.NewManualReader()
	opts := []otelgrpc.Option{
		otelgrpc.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))),
		otelgrpc.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(reader))),
		otelgrpc.WithPropagators(propagation.TraceContext{}),
	}
	client := connect(t, loopback, nil, nil, xgrpc.StatsHandler(otelgrpc.NewServerHandler(opts...)))
	stub, ctx := pb.NewTestServiceClient(xgrpc.NewClient(client, xgrpc.WithStatsHandler(otelgrpc.NewClientHandler(opts...)))), limited(t)

	interop.DoEmptyUnaryCall(ctx, stub)
	interop.DoPingPong(ctx, stub)
	_, err := stub.UnaryCall(ctx, &pb.SimpleRequest{ResponseStatus: &pb.EchoStatus{Code: int32(codes.DataLoss), Message: "gone"}})
	require.Error(t, err)

	ended := spans.Ended()
	require.Len(t, ended, 6)
	for i, want := range []string{"EmptyCall OK Unset", "FullDuplexCall OK Unset", "UnaryCall DATA_LOSS Error"} {
		server, client := ended[2*i], ended[2*i+1]
		require.Equal(t, []trace.SpanKind{trace.SpanKindServer, trace.SpanKindClient}, []trace.SpanKind{server.SpanKind(), client.SpanKind()})
		require.Equal(t, client.SpanContext().WithRemote(true), server.Parent())
		for _, span := range ended[2*i:][:2] {
			attrs := attribute.NewSet(span.Attributes()...)
			code, _ := attrs.Value("rpc.status_code")
			address, _ := attrs.Value("server.address")
			require.Equal(t, "grpc.testing.TestService/"+want, fmt.Sprint(span.Name(), " ", code.AsString(), " ", span.Status().Code), span.Attributes())
			require.Equal(t, "127.0.0.1", address.AsString())
		}
	}

	var collected metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(ctx, &collected))
	calls := map[string]uint64{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		for _, point := range m.Data.(metricdata.Histogram[float64]).DataPoints {
			calls[m.Name] += point.Count
		}
	}
	require.Equal(t, map[string]uint64{"rpc.client.call.duration": 3, "rpc.server.call.duration": 3}, calls)
}

// flakyService fails in the ways that middleware is for.
type flakyService struct {
	pb.UnimplementedTestServiceServer
	attempts atomic.Int64
}

// attempt fails two of three.
func (s *flakyService) attempt() error {
	if s.attempts.Inc()%3 != 0 {
		return status.Error(codes.Unavailable, "not yet")
	}
	return nil
}

func (*flakyService) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) { panic("broken") }

func (s *flakyService) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	ip, _ := realip.FromContext(ctx)
	deadline, _ := ctx.Deadline()
	return &pb.SimpleResponse{Hostname: ip.String(), OauthScope: time.Until(deadline).Round(time.Hour).String()}, s.attempt()
}

func (s *flakyService) StreamingOutputCall(_ *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	if err := s.attempt(); err != nil {
		return err
	}
	return stream.Send(&pb.StreamingOutputCallResponse{})
}

func TestGoGRPCMiddleware(t *testing.T) {
	var mu sync.Mutex
	logged := map[string][]any{}
	logger := logging.LoggerFunc(func(_ context.Context, _ logging.Level, _ string, fields ...any) {
		values := map[string]any{}
		for it := logging.Fields(fields).Iterator(); it.Next(); {
			key, value := it.At()
			values[key] = value
		}
		mu.Lock()
		defer mu.Unlock()
		key := fmt.Sprint(values["grpc.component"], " ", values["grpc.method"])
		logged[key] = append(logged[key], values["grpc.code"])
	})
	atFinish := logging.WithLogOnEvents(logging.FinishCall)
	authenticate := func(ctx context.Context) (context.Context, error) {
		_, err := auth.AuthFromMD(ctx, "bearer")
		return ctx, err
	}
	recovered := recovery.WithRecoveryHandler(func(p any) error { return status.Errorf(codes.Aborted, "%v", p) })
	proxies := realip.WithTrustedPeers([]netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")})

	client := connect(t, loopback, nil, new(flakyService),
		xgrpc.ChainUnaryInterceptor(
			logging.UnaryServerInterceptor(logger, atFinish), auth.UnaryServerInterceptor(authenticate),
			realip.UnaryServerInterceptorOpts(proxies, realip.WithHeaders([]string{realip.XRealIp})), recovery.UnaryServerInterceptor(recovered)),
		xgrpc.ChainStreamInterceptor(logging.StreamServerInterceptor(logger, atFinish), auth.StreamServerInterceptor(authenticate)))
	stub := pb.NewTestServiceClient(xgrpc.NewClient(client,
		xgrpc.WithChainUnaryInterceptor(
			logging.UnaryClientInterceptor(logger, atFinish), timeout.UnaryClientInterceptor(2*time.Hour), retry.UnaryClientInterceptor()),
		xgrpc.WithChainStreamInterceptor(logging.StreamClientInterceptor(logger, atFinish), retry.StreamClientInterceptor())))

	_, err := stub.EmptyCall(t.Context(), &pb.Empty{})
	require.Equal(t, codes.Unauthenticated, status.Code(err))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer token", realip.XRealIp, "192.0.2.7")
	_, err = stub.EmptyCall(ctx, &pb.Empty{})
	require.ErrorIs(t, err, status.Error(codes.Aborted, "broken"))

	thrice := []grpc.CallOption{retry.WithMax(3), retry.WithBackoff(retry.BackoffLinear(0))}
	reply, err := stub.UnaryCall(ctx, &pb.SimpleRequest{}, thrice...)
	require.NoError(t, err)
	require.Equal(t, []string{"192.0.2.7", "2h0m0s"}, []string{reply.GetHostname(), reply.GetOauthScope()})
	stream, err := stub.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{}, thrice...)
	require.NoError(t, err)
	_, err = stream.Recv()
	require.NoError(t, err)
	_, err = stream.Recv()
	require.ErrorIs(t, err, io.EOF)

	mu.Lock()
	defer mu.Unlock()
	require.Equal(t, map[string][]any{
		"server EmptyCall":           {"Unauthenticated", "Aborted"},
		"client EmptyCall":           {"Unauthenticated", "Aborted"},
		"server UnaryCall":           {"Unavailable", "Unavailable", "OK"},
		"client UnaryCall":           {"OK"},
		"server StreamingOutputCall": {"Unavailable", "Unavailable", "OK"},
		"client StreamingOutputCall": {"OK"},
	}, logged)
}
