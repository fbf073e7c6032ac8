package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// echoService enters each request in a ledger, which shows any that ran twice or never.
type echoService struct {
	pb.UnimplementedTestServiceServer
	ledger check.Ledger
}

func (s *echoService) UnaryCall(_ context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.ledger.See(r.GetPayload().GetBody())
	return &pb.SimpleResponse{Payload: r.GetPayload()}, nil
}

func (s *echoService) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for {
		r, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		s.ledger.See(r.GetPayload().GetBody())
		if err := stream.Send(&pb.StreamingOutputCallResponse{Payload: r.GetPayload()}); err != nil {
			return err
		}
	}
}

// A callKind makes one call that carries the next records, and checks their echoes.
type callKind func(ctx context.Context, client pb.TestServiceClient, next func() *pb.Payload) error

func same(sent, got *pb.Payload) error {
	if !bytes.Equal(sent.GetBody(), got.GetBody()) {
		return errors.New("the echo differs")
	}
	return nil
}

func unary(ctx context.Context, client pb.TestServiceClient, next func() *pb.Payload) error {
	sent := next()
	reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: sent})
	if err != nil {
		return err
	}
	return same(sent, reply.GetPayload())
}

// twoWay keeps one message ahead of the echoes, so that both directions are busy.
func twoWay(ctx context.Context, client pb.TestServiceClient, next func() *pb.Payload) error {
	stream, err := client.FullDuplexCall(ctx)
	if err != nil {
		return err
	}
	sent := []*pb.Payload{next(), next(), next()}
	for i := range len(sent) + 1 {
		if i < len(sent) {
			err = stream.Send(&pb.StreamingOutputCallRequest{Payload: sent[i]})
		} else {
			err = stream.CloseSend()
		}
		if err == nil && i > 0 {
			var reply *pb.StreamingOutputCallResponse
			if reply, err = stream.Recv(); err == nil {
				err = same(sent[i-1], reply.GetPayload())
			}
		}
		if err != nil {
			return err
		}
	}
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		return fmt.Errorf("the stream did not end cleanly: %w", err)
	}
	return nil
}

func TestGRPCThroughLinkFailures(t *testing.T) {
	for _, device := range []struct {
		name     string
		provider verbs.Provider
		addr     string
		calls    int
	}{
		{"mem", soft.Mem(), "mem://grpc", 10_000},
		{"tcp", soft.TCP(), "tcp://127.0.0.1:0", 10_000},
		{"rdma", ibv.Provider(), "rdma://" + net.JoinHostPort(os.Getenv("XPRT_TEST_RDMA"), "0"), 500},
	} {
		for name, call := range map[string]callKind{"unary": unary, "streams": twoWay} {
			t.Run(device.name+"/"+name, func(t *testing.T) {
				if device.name == "rdma" && os.Getenv("XPRT_TEST_RDMA") == "" {
					t.Skip("XPRT_TEST_RDMA does not give the address of an RDMA device")
				}
				if testing.Short() || device.name != "rdma" && os.Getenv("XPRT_TEST_GUEST") != "" {
					device.calls = 200
				}
				callThroughFailures(t, device.provider, device.addr, device.calls, call)
			})
		}
	}
}

// callThroughFailures makes the calls from several goroutines, with a link failure for every ten.
func callThroughFailures(t *testing.T, p verbs.Provider, addr string, calls int, call callKind) {
	const callers, every = 4, 10
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	faults := verbstest.Inject(p)
	cfg := &transport.Config{Provider: verbstest.Audited(t, faults)}
	ln, err := transport.Listen(addr, cfg)
	require.NoError(t, err)
	service, server := new(echoService), grpc.NewServer()
	pb.RegisterTestServiceServer(server, service)
	go func() { _ = server.Serve(ln) }()
	defer server.Stop()

	var conn atomic.Pointer[transport.Conn]
	cc, err := grpc.NewClient("passthrough:///"+ln.URL(), grpc.WithDisableRetry(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			c, err := transport.Dial(ctx, addr, cfg)
			if err == nil && !conn.CompareAndSwap(nil, c) {
				t.Error("gRPC dialed again, so it noticed a failure")
			}
			return c, err
		}))
	require.NoError(t, err)
	defer cc.Close()

	var records atomic.Uint64
	errs := make(chan error, callers)
	for id := range uint32(callers) {
		var seq uint64
		next := func() *pb.Payload {
			body := make([]byte, check.MinRecord+seq*seq%3001)
			if seq%97 == 0 {
				body = make([]byte, 100<<10)
			}
			check.Fill(body, id, seq)
			seq++
			records.Inc()
			return &pb.Payload{Body: body}
		}
		go func() {
			for i := range calls / callers {
				if err := call(ctx, pb.NewTestServiceClient(cc), next); err != nil {
					errs <- fmt.Errorf("call %d of caller %d: %w", i, id, err)
					return
				}
				// One caller does the breaking, each time after a call that proves a new link, and
				// while the others' calls are under way.
				if id == 0 && (i+1)*callers/every > i*callers/every {
					if i%2 == 0 {
						conn.Load().Reconnect()
					} else {
						faults.KillLinks()
					}
				}
			}
			errs <- nil
		}()
	}
	for range callers {
		err = errors.Join(err, <-errs)
	}
	require.NoError(t, err)
	_, err = pb.NewTestServiceClient(cc).UnaryCall(ctx, &pb.SimpleRequest{Payload: lastRecord(callers)})
	require.NoError(t, err)
	require.Equal(t, check.Tally{Good: records.Load() + 1}, service.ledger.Tally())
	require.GreaterOrEqual(t, conn.Load().Stats().Reconnects, uint64(calls/every))
}

// lastRecord is for a call that waits out the last failure.
func lastRecord(sender uint32) *pb.Payload {
	body := make([]byte, check.MinRecord)
	check.Fill(body, sender, 0)
	return &pb.Payload{Body: body}
}
