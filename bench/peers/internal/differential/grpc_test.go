//go:build unix

// Package differential runs the differential suite under gRPC. It is apart from the tests that use a
// device, so that scripts/softroce does not start its many processes on an emulated CPU.
package differential

import (
	"context"
	"net"
	"os"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/internal/differ"
)

// unavailable is gRPC's one code for whatever befalls a connection.
const unavailable differ.Outcome = "Unavailable"

var grpcGo = differ.Software{
	NewServer: newUnaryServer,
	NewClient: newUnaryClient,
	Describe:  describeGRPC,
	ReportedAs: map[differ.Outcome]differ.Outcome{
		differ.HungUp:   unavailable,
		differ.Reset:    unavailable,
		differ.Refused:  unavailable,
		differ.TimedOut: unavailable,
	},
}

func TestMain(m *testing.M) {
	differ.Child(grpcGo)
	os.Exit(m.Run())
}

func TestGRPCFaresAsOnTCP(t *testing.T) { differ.Run(t, grpcGo) }

type unaryService struct {
	pb.UnimplementedTestServiceServer
	handle differ.Handler
}

func (unaryService) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	return new(pb.Empty), nil
}

func (s unaryService) UnaryCall(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	reply, err := s.handle(ctx, r.GetPayload().GetBody())
	return &pb.SimpleResponse{Payload: &pb.Payload{Body: reply}}, err
}

func (s unaryService) CacheableUnaryCall(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return s.UnaryCall(ctx, r)
}

type unaryServer struct{ *grpc.Server }

func newUnaryServer(handle differ.Handler) differ.Server {
	s := grpc.NewServer()
	pb.RegisterTestServiceServer(s, unaryService{handle: handle})
	return unaryServer{s}
}

func (s unaryServer) Shutdown() error {
	s.GracefulStop()
	return nil
}

const repeatCacheable = `{"methodConfig": [{
	"name": [{"service": "grpc.testing.TestService", "method": "CacheableUnaryCall"}],
	"retryPolicy": {
		"maxAttempts": 2, "retryableStatusCodes": ["UNAVAILABLE"],
		"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1
	}
}]}`

type unaryClient struct {
	conn *grpc.ClientConn
	stub pb.TestServiceClient
}

func newUnaryClient(addr string, dial differ.Dial) (differ.Client, error) {
	conn, err := grpc.NewClient("passthrough:///"+addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(repeatCacheable),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dial(ctx, "tcp", addr) }),
	)
	if err != nil {
		return nil, err
	}
	return unaryClient{conn, pb.NewTestServiceClient(conn)}, nil
}

func (c unaryClient) Connect(ctx context.Context) error {
	_, err := c.stub.EmptyCall(ctx, new(pb.Empty))
	return err
}

func (c unaryClient) Call(ctx context.Context, request []byte) ([]byte, error) {
	reply, err := c.stub.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: request}})
	return reply.GetPayload().GetBody(), err
}

func (c unaryClient) CallRepeatable(ctx context.Context, request []byte) ([]byte, error) {
	reply, err := c.stub.CacheableUnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: request}})
	return reply.GetPayload().GetBody(), err
}

func (c unaryClient) Close() error { return c.conn.Close() }

func describeGRPC(err error) differ.Outcome {
	switch status.Code(err) {
	case codes.Canceled:
		return differ.Cancelled
	case codes.Unavailable:
		return unavailable
	}
	return differ.Outcome(err.Error())
}
