package main

import (
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

// stubStacks run the generated code of grpc-go's own benchmark, with protobuf, on xgrpc and on grpc-go.
func stubStacks() (all []stack.Stack) {
	for _, s := range []struct {
		name          string
		xprt, streams bool
	}{
		{name: "xgrpc", xprt: true},
		{name: "grpc-stubs"},
		{name: "xgrpc-stream", xprt: true, streams: true},
		{name: "grpc-stream", streams: true},
	} {
		listen, connect := listenStubsOnGRPC, connectStubsOnGRPC
		if s.xprt {
			listen, connect = listenStubsOnXprt, connectStubsOnXprt
		}
		dial := func(ctx context.Context, url string, spec stack.Spec, path *stack.Path) (stack.Client, error) {
			c, cc, err := connect(ctx, url, spec, path)
			if err != nil {
				return nil, err
			}
			calls := stubCalls{c, pb.NewBenchmarkServiceClient(cc)}
			if s.streams {
				return &stubStreams{stubCalls: calls, burst: burstOf(spec)}, nil
			}
			return calls, nil
		}
		all = append(all, stack.Stack{Name: s.name, RPC: true, Shared: true, Resumes: s.xprt, TLS: true, Listen: listen, Dial: dial})
	}
	return all
}

// burstOf returns how many messages answer each on a stream. With "-shape results" they flow one way, as in a download.
func burstOf(spec stack.Spec) int {
	if spec.Service == stack.Fixed && spec.Reply > spec.Size {
		return 32
	}
	return 1
}

type stubService struct {
	pb.UnimplementedBenchmarkServiceServer
	handler stack.Handler
	burst   int
}

func (s stubService) UnaryCall(_ context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: &pb.Payload{Body: s.handler(r.GetPayload().GetBody())}}, nil
}

func (s stubService) StreamingCall(stream pb.BenchmarkService_StreamingCallServer) error {
	for {
		r, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		reply := &pb.SimpleResponse{Payload: &pb.Payload{Body: s.handler(r.GetPayload().GetBody())}}
		for range s.burst {
			if err := stream.Send(reply); err != nil {
				return err
			}
		}
	}
}

// A clientControl has the methods of a stack.Client other than Call.
type clientControl interface {
	Break()
	Counters() stack.Counters
	Close() error
}

type stubCalls struct {
	clientControl
	stub pb.BenchmarkServiceClient
}

func (c stubCalls) Call(request, _ []byte) ([]byte, error) {
	reply, err := c.stub.UnaryCall(context.Background(), &pb.SimpleRequest{Payload: &pb.Payload{Body: request}})
	return reply.GetPayload().GetBody(), err
}

// stubStreams has a stream for each concurrent caller. The streams end when the client closes.
type stubStreams struct {
	stubCalls
	burst int

	mu   sync.Mutex
	free []*stubStream
}

type stubStream struct {
	pb.BenchmarkService_StreamingCallClient
	// due counts the replies still to come.
	due int
}

func (c *stubStreams) take() (*stubStream, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.free) - 1; last >= 0 {
		s := c.free[last]
		c.free = c.free[:last]
		return s, nil
	}
	s, err := c.stub.StreamingCall(context.Background())
	return &stubStream{BenchmarkService_StreamingCallClient: s}, err
}

func (c *stubStreams) Call(request, _ []byte) ([]byte, error) {
	s, err := c.take()
	if err != nil {
		return nil, err
	}
	if s.due == 0 {
		_ = s.Send(&pb.SimpleRequest{Payload: &pb.Payload{Body: request}}) // Recv has the error
		s.due = c.burst
	}
	reply, err := s.Recv()
	if err != nil {
		return nil, err
	}
	s.due--
	c.mu.Lock()
	defer c.mu.Unlock()
	c.free = append(c.free, s)
	return reply.GetPayload().GetBody(), nil
}

func listenStubsOnGRPC(spec stack.Spec, h stack.Handler) (stack.Server, error) {
	return serveGRPC(spec, &pb.BenchmarkService_ServiceDesc, stubService{handler: h, burst: burstOf(spec)})
}

func connectStubsOnGRPC(ctx context.Context, url string, spec stack.Spec, path *stack.Path) (clientControl, grpc.ClientConnInterface, error) {
	c, err := connectGRPC(ctx, url, spec, path)
	if err != nil {
		return nil, nil, err
	}
	return c, c.cc, nil
}

func listenStubsOnXprt(spec stack.Spec, h stack.Handler) (stack.Server, error) {
	var mux rpc.Mux
	pb.RegisterBenchmarkServiceServer(xgrpc.NewServer(&mux), stubService{handler: h, burst: burstOf(spec)})
	return spec.ServeRPC(&mux)
}

func connectStubsOnXprt(ctx context.Context, url string, spec stack.Spec, path *stack.Path) (clientControl, grpc.ClientConnInterface, error) {
	c, err := spec.DialRPC(ctx, url, path)
	if err != nil {
		return nil, nil, err
	}
	return rpcControl{c}, xgrpc.NewClient(c), nil
}

type rpcControl struct{ *rpc.Client }

func (c rpcControl) Break()                   { c.Reconnect() }
func (c rpcControl) Counters() stack.Counters { return stack.RPCCounters(c.Stats()) }
