package main

import (
	"context"
	"errors"
	"net"
	"runtime"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"

	"github.com/goxprt/xprt/bench/internal/stack"
)

// grpcWindow is large enough never to stall, and being static it turns off the probing for one.
const grpcWindow = 64 << 20

// grpcMaxMessage has room for protobuf's framing.
const grpcMaxMessage = stack.MaxSize + 1<<10

// grpcBuffer lets a large message pass in few system calls, and keeps small clients small.
func grpcBuffer(spec stack.Spec) int { return min(max(spec.Size, spec.Reply, 32<<10), 256<<10) }

func grpcStack() stack.Stack {
	return stack.Stack{Name: "grpc", RPC: true, Shared: true, TLS: true, Listen: listenGRPC, Dial: dialGRPC}
}

// rawCodec passes gRPC's own buffers through. Sending a message gives up its references.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) { return *v.(*mem.BufferSlice), nil }

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	*v.(*mem.BufferSlice) = data
	return nil
}

func grpcCredentials(spec stack.Spec) (credentials.TransportCredentials, error) {
	if spec.TLS == nil {
		return insecure.NewCredentials(), nil
	}
	cfg, err := spec.TLS.Config()
	return credentials.NewTLS(cfg), err
}

func listenGRPC(spec stack.Spec, h stack.Handler) (stack.Server, error) {
	call := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		m := new(mem.BufferSlice)
		if err := decode(m); err != nil {
			return nil, err
		}
		switch spec.Service {
		case stack.Echo: // without a copy
			return m, nil
		case stack.Fixed:
			defer m.Free()
			return &mem.BufferSlice{mem.SliceBuffer(h(nil))}, nil
		}
		defer m.Free()
		return &mem.BufferSlice{mem.SliceBuffer(h(m.Materialize()))}, nil
	}
	desc := &grpc.ServiceDesc{ServiceName: "b", Methods: []grpc.MethodDesc{{MethodName: "c", Handler: call}}}
	return serveGRPC(spec, desc, nil, grpc.ForceServerCodecV2(rawCodec{}))
}

// serveGRPC starts a tuned server.
func serveGRPC(spec stack.Spec, desc *grpc.ServiceDesc, impl any, opts ...grpc.ServerOption) (stack.Server, error) {
	creds, err := grpcCredentials(spec)
	if err != nil {
		return nil, err
	}
	ln, err := spec.ListenTCP()
	if err != nil {
		return nil, err
	}
	s := grpc.NewServer(append(opts,
		grpc.Creds(creds), grpc.MaxRecvMsgSize(grpcMaxMessage),
		grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow),
		grpc.ReadBufferSize(grpcBuffer(spec)), grpc.WriteBufferSize(grpcBuffer(spec)),
		grpc.NumStreamWorkers(uint32(max(64, runtime.GOMAXPROCS(0)))), grpc.WaitForHandlers(true),
	)...)
	s.RegisterService(desc, impl)
	served := make(chan error, 1)
	go func() { served <- s.Serve(ln) }()
	return grpcServer{s, ln.Addr().String(), served}, nil
}

type grpcServer struct {
	s      *grpc.Server
	addr   string
	served chan error
}

func (s grpcServer) URL() string              { return s.addr }
func (s grpcServer) Counters() stack.Counters { return stack.Counters{} }

func (s grpcServer) Close() error {
	s.s.Stop()
	if err := <-s.served; !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

func dialGRPC(ctx context.Context, url string, spec stack.Spec, path *stack.Path) (stack.Client, error) {
	c, err := connectGRPC(ctx, url, spec, path, grpc.ForceCodecV2(rawCodec{}))
	if err != nil {
		return nil, err
	}
	return c, nil
}

// connectGRPC returns a tuned client.
func connectGRPC(ctx context.Context, url string, spec stack.Spec, path *stack.Path, opts ...grpc.CallOption) (*grpcClient, error) {
	creds, err := grpcCredentials(spec)
	if err != nil {
		return nil, err
	}
	socket := stack.NewSocket(url, path)
	cc, err := grpc.NewClient("passthrough:///"+url,
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return socket.Dial(ctx) }),
		grpc.WithTransportCredentials(creds), grpc.WithAuthority(stack.ServerName),
		grpc.WithDefaultCallOptions(append(opts, grpc.MaxCallRecvMsgSize(grpcMaxMessage), grpc.WaitForReady(true))...),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow),
		grpc.WithReadBufferSize(grpcBuffer(spec)), grpc.WithWriteBufferSize(grpcBuffer(spec)),
		grpc.WithDisableRetry(), grpc.WithDisableServiceConfig(), grpc.WithIdleTimeout(0),
		// The same back-off as xprt's; gRPC's own starts at a second.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: time.Millisecond, Multiplier: 2, Jitter: 0.33, MaxDelay: 750 * time.Millisecond},
			MinConnectTimeout: 10 * time.Second,
		}),
	)
	if err != nil {
		return nil, err
	}
	cc.Connect()
	for state := cc.GetState(); state != connectivity.Ready; state = cc.GetState() {
		if !cc.WaitForStateChange(ctx, state) {
			return nil, errors.Join(ctx.Err(), cc.Close())
		}
	}
	return &grpcClient{socket, cc}, nil
}

type grpcClient struct {
	*stack.Socket
	cc *grpc.ClientConn
}

func (c grpcClient) Call(request, buf []byte) ([]byte, error) {
	var reply mem.BufferSlice
	err := c.cc.Invoke(context.Background(), "/b/c", &mem.BufferSlice{mem.SliceBuffer(request)}, &reply)
	defer reply.Free()
	if reply.Len() > len(buf) {
		return reply.Materialize(), err
	}
	return buf[:reply.CopyTo(buf)], err
}

func (c grpcClient) Close() error { return errors.Join(c.cc.Close(), c.Socket.Close()) }
