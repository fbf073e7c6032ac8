package xgrpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

func requireCode(t *testing.T, want codes.Code, err error) {
	t.Helper()
	require.Equal(t, want, status.Code(err), "%v", err)
}

// callerFunc stands in for a Client.
type callerFunc func(context.Context, *rpc.Call) error

func (f callerFunc) Do(ctx context.Context, call *rpc.Call) error { return f(ctx, call) }

func (f callerFunc) Open(ctx context.Context, call *rpc.Call) (*rpc.Stream, error) {
	return nil, f(ctx, call)
}

func TestEachRunsOnceThroughLinkFailures(t *testing.T) {
	const callers, rounds = 8, 40
	var runs atomic.Int64
	r := new(rig)
	r.unary = func(_ context.Context, m *text) (any, error) {
		if runs.Inc()%7 == 0 {
			r.server.Reconnect()
		}
		return m, nil
	}
	ctx := limited(t)
	r.start(t)
	var wg sync.WaitGroup
	for id := range callers {
		wg.Go(func() {
			s, err := r.NewStream(ctx, descs[chat], chat)
			if !assert.NoError(t, err) {
				return
			}
			for i := range rounds {
				// Replies are kept until the next call, which must not change them.
				sent, first, second := say(strings.Repeat(fmt.Sprint(id, i), 1<<(i%17))), new(text), new(text)
				err := errors.Join(s.SendMsg(sent), r.Invoke(ctx, unary, sent, first), s.RecvMsg(second))
				if !assert.NoError(t, err) || !assert.True(t, proto.Equal(sent, first) && proto.Equal(sent, second)) {
					return
				}
			}
			assert.NoError(t, s.CloseSend())
			assert.Equal(t, io.EOF, s.RecvMsg(new(text)))
		})
	}
	wg.Wait()
	require.EqualValues(t, callers*rounds, runs.Load())
	require.NotZero(t, r.client.Stats().Reconnects)
}

func TestCodesOfTransportErrors(t *testing.T) {
	lost := fmt.Errorf("%w: %w, %w", rpc.ErrOutcomeUnknown, net.ErrClosed, io.EOF)
	for cause, want := range map[error]codes.Code{
		lost:                  codes.Unavailable,
		rpc.ErrNotSent:        codes.Unavailable,
		transport.ErrConnLost: codes.Unavailable,
		transport.ErrRefused:  codes.Unavailable,
		&net.OpError{Op: "dial", Err: context.DeadlineExceeded}: codes.Unavailable,

		rpc.ErrProgramUnavailable:   codes.Unimplemented,
		rpc.ErrProcedureUnavailable: codes.Unimplemented,
		errors.ErrUnsupported:       codes.Unimplemented,
		rpc.AuthTooWeak:             codes.Unauthenticated,
		rpc.ErrTooLarge:             codes.ResourceExhausted,
		rpc.ErrTooManyStreams:       codes.ResourceExhausted,
		context.DeadlineExceeded:    codes.DeadlineExceeded,
		net.ErrClosed:               codes.Canceled,
		rpc.ErrSystem:               codes.Internal,
		errors.New("middleware"):    codes.Unknown,
		failures["status"]:          codes.NotFound,
	} {
		cc := xgrpc.NewClient(callerFunc(func(context.Context, *rpc.Call) error { return fmt.Errorf("rpc: %w", cause) }))
		_, openErr := cc.NewStream(t.Context(), descs[chat], chat)
		for _, err := range []error{cc.Invoke(t.Context(), unary, say(""), new(text)), openErr} {
			requireCode(t, want, err)
			require.ErrorIs(t, err, cause)
			require.NotErrorIs(t, err, io.EOF)
		}
	}
}

// stall returns a rig whose handlers report that they run, and wait for their context.
func stall(t *testing.T, streamResult func(context.Context) error) (*rig, <-chan struct{}) {
	running := make(chan struct{}, 2)
	r := &rig{service: service{
		unary: func(ctx context.Context, _ *text) (any, error) {
			running <- struct{}{}
			<-ctx.Done()
			return nil, ctx.Err()
		},
		stream: func(s grpc.ServerStream) error {
			running <- struct{}{}
			<-s.Context().Done()
			return streamResult(s.Context())
		},
	}}
	r.clientConfig.Transport = &transport.Config{ResumeWindow: 50 * time.Millisecond}
	return r.start(t), running
}

func TestCallsInProgressWhenAnEndCloses(t *testing.T) {
	for end, want := range map[string]codes.Code{"server": codes.Unavailable, "client": codes.Canceled} {
		t.Run(end, func(t *testing.T) {
			r, running := stall(t, context.Context.Err)
			ctx, failed := limited(t), make(chan error)
			s, err := r.NewStream(ctx, descs[chat], chat)
			require.NoError(t, err)
			go func() { failed <- r.Invoke(ctx, unary, say(""), new(text)) }()
			await(t, running)
			await(t, running)
			require.NoError(t, map[string]io.Closer{"server": r.server, "client": r.client}[end].Close())

			err = await(t, failed)
			requireCode(t, want, err)
			require.NotErrorIs(t, err, rpc.ErrNotSent)
			requireCode(t, want, s.RecvMsg(new(text)))
			err = r.Invoke(ctx, unary, say(""), new(text))
			requireCode(t, want, err)
			require.ErrorIs(t, err, rpc.ErrNotSent)
		})
	}
}

// A clean end would pass for a whole answer, and Canceled for the caller's own doing.
func TestShutdownEndsAStreamAsUnavailable(t *testing.T) {
	for name, result := range map[string]error{"nil": nil, "cancelled": status.Error(codes.Canceled, "done"), "other": errors.New("query failed")} {
		t.Run(name, func(t *testing.T) {
			r, running := stall(t, func(context.Context) error { return result })
			s, err := r.NewStream(limited(t), descs[chat], chat)
			require.NoError(t, err)
			await(t, running)
			require.NoError(t, r.server.Shutdown(limited(t)))
			requireCode(t, codes.Unavailable, s.RecvMsg(new(text)))
		})
	}
}

func TestDeadlineEndsBothSides(t *testing.T) {
	r, _ := stall(t, context.Context.Err)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	s, err := r.NewStream(ctx, descs[chat], chat)
	requireCode(t, codes.DeadlineExceeded, r.Invoke(ctx, unary, say(""), new(text)))
	if err == nil {
		err = s.RecvMsg(new(text))
	}
	requireCode(t, codes.DeadlineExceeded, err)
	require.NoError(t, r.server.Shutdown(limited(t)), "the handlers have returned")
}

func TestWaitForReady(t *testing.T) {
	r := &rig{clientConfig: rpc.Config{Transport: &transport.Config{ResumeWindow: time.Millisecond}}}
	ctx := limited(t)
	require.NoError(t, r.start(t).server.Shutdown(ctx))
	requireCode(t, codes.Unavailable, r.Invoke(ctx, unary, say(""), new(text)))
	requireCode(t, codes.Unavailable, r.Invoke(ctx, unary, say(""), new(text), grpc.WaitForReady(false)))

	brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	requireCode(t, codes.DeadlineExceeded, r.Invoke(brief, unary, say(""), new(text), grpc.WaitForReady(true)))

	back := sync.OnceFunc(func() { r.listen(t) })
	r.client.Use(func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		defer back()
		return next(ctx, call)
	})
	require.NoError(t, r.Invoke(ctx, unary, say(""), new(text), grpc.WaitForReady(true)))
}

func init() {
	method := func(name string, level descriptorpb.MethodOptions_IdempotencyLevel) *descriptorpb.MethodDescriptorProto {
		return &descriptorpb.MethodDescriptorProto{
			Name: &name, InputType: new(".google.protobuf.StringValue"), OutputType: new(".google.protobuf.StringValue"),
			Options: &descriptorpb.MethodOptions{IdempotencyLevel: &level},
		}
	}
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name: new("levels.proto"), Package: new("test"), Dependency: []string{"google/protobuf/wrappers.proto"},
		Service: []*descriptorpb.ServiceDescriptorProto{{Name: new("Levels"), Method: []*descriptorpb.MethodDescriptorProto{
			method("Add", descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN),
			method("Get", descriptorpb.MethodOptions_NO_SIDE_EFFECTS),
			method("Put", descriptorpb.MethodOptions_IDEMPOTENT),
		}}},
	}, protoregistry.GlobalFiles)
	if err != nil || protoregistry.GlobalFiles.RegisterFile(file) != nil {
		panic(err)
	}
}

func TestWhatPackageRPCIsAsked(t *testing.T) {
	var asked rpc.Call
	cc := xgrpc.NewClient(callerFunc(func(_ context.Context, call *rpc.Call) error {
		asked = *call
		return rpc.ErrSystem
	}))
	for _, c := range []struct {
		method             string
		opts               []grpc.CallOption
		idempotent, noWait bool
	}{
		{method: "/test.Levels/Get", idempotent: true},
		{method: "/test.Levels/Put", idempotent: true},
		{method: "/test.Levels/Add"},
		{method: "/test.Levels/Add", opts: with(xgrpc.Idempotent()), idempotent: true},
		{method: "/test.Levels/Add"},
		{method: unary, opts: with(grpc.WaitForReady(false)), noWait: true},
		{method: unary, opts: with(grpc.WaitForReady(false), grpc.WaitForReady(true))},
	} {
		require.Error(t, cc.Invoke(t.Context(), c.method, say(""), new(text), c.opts...))
		require.Equal(t, []any{c.method, c.idempotent, c.noWait}, []any{asked.Name, asked.Idempotent, asked.NoWait})
	}
}

func TestOptionsThatCannotBeHonouredAreErrors(t *testing.T) {
	cc := xgrpc.NewClient(callerFunc(func(context.Context, *rpc.Call) error {
		t.Error("the call was sent")
		return nil
	}))
	hidden := struct{ grpc.CallOption }{grpc.MaxCallRecvMsgSize(1)}
	for _, opt := range with(experimental.AcceptCompressors("gzip"), hidden, &grpc.FailFastCallOption{}, nil) {
		var finished error
		err := cc.Invoke(t.Context(), unary, say(""), new(text), opt, grpc.OnFinish(func(err error) { finished = err }))
		requireCode(t, codes.Internal, err)
		require.ErrorContains(t, err, fmt.Sprintf("%T", opt))
		require.Equal(t, err, finished)
		_, err = cc.NewStream(t.Context(), descs[chat], chat, opt)
		requireCode(t, codes.Internal, err)
	}
	_, err := cc.NewStream(t.Context(), descs[chat], chat, xgrpc.Idempotent())
	requireCode(t, codes.Internal, err)
}

func TestMaxPayloadIsTheOnlyDefaultLimit(t *testing.T) {
	const limit = 5 << 20
	r := &rig{serverConfig: rpc.Config{MaxPayload: limit}}
	r.unary = func(_ context.Context, m *text) (any, error) { return say(m.GetValue() + m.GetValue()), nil }
	r.stream = func(s grpc.ServerStream) error {
		_ = s.RecvMsg(new(text))
		return s.SendMsg(say(strings.Repeat("x", limit)))
	}
	ctx := limited(t)
	r.start(t)
	require.NoError(t, r.Invoke(ctx, unary, say(strings.Repeat("x", limit/2-100)), new(text)))
	for _, size := range []int{limit / 2, limit} {
		m := say(strings.Repeat("x", size))
		err := r.Invoke(ctx, unary, m, new(text))
		requireCode(t, codes.ResourceExhausted, err)
		require.ErrorContains(t, err, "MaxPayload")

		s, err := r.NewStream(ctx, descs[chat], chat)
		require.NoError(t, err)
		require.Equal(t, size == limit, s.SendMsg(m) != nil)
		requireCode(t, codes.ResourceExhausted, s.RecvMsg(new(text)))
	}
}

func TestMetadataIsBounded(t *testing.T) {
	r := new(rig).start(t)
	for values, want := range map[int]codes.Code{1 << 14: codes.OK, 1<<14 + 1: codes.ResourceExhausted} {
		ctx := metadata.NewOutgoingContext(limited(t), metadata.MD{"k": make([]string, values)})
		requireCode(t, want, r.Invoke(ctx, unary, say(""), new(text)))
	}
}

// events is a stats handler that passes on the ends of calls, and all about connections.
type events chan any

func (events) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context   { return ctx }
func (events) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }
func (e events) HandleConn(_ context.Context, s stats.ConnStats)                 { e <- s }

func (e events) HandleRPC(_ context.Context, s stats.RPCStats) {
	if end, ok := s.(*stats.End); ok {
		e <- status.Code(end.Error)
	}
}

func TestPanicsAndConnectionsReachStatsHandlers(t *testing.T) {
	atServer, atClient := make(events, 10), make(events, 10)
	r := &rig{
		service:      service{func(context.Context, *text) (any, error) { panic("secret") }, func(grpc.ServerStream) error { panic("secret") }},
		serverConfig: rpc.Config{Transport: &transport.Config{Logger: slog.New(slog.DiscardHandler)}},
		serverOpts:   []xgrpc.ServerOption{xgrpc.StatsHandler(atServer)},
		clientOpts:   []xgrpc.ClientOption{xgrpc.WithStatsHandler(atClient)},
	}
	err := r.start(t).Invoke(limited(t), unary, say(""), new(text))
	requireCode(t, codes.Internal, err)
	require.NotContains(t, err.Error(), "secret")
	r.client.Reconnect()
	s, err := r.NewStream(limited(t), descs[chat], chat)
	require.NoError(t, err)
	requireCode(t, codes.Internal, s.RecvMsg(new(text)))
	require.NoError(t, r.client.Close())
	for side, client := range map[events]bool{atServer: false, atClient: true} {
		for _, want := range []any{&stats.ConnBegin{Client: client}, codes.Internal, codes.Internal, &stats.ConnEnd{Client: client}} {
			require.Equal(t, want, await(t, side))
		}
	}
}

func TestMiddlewareOfPackageRPC(t *testing.T) {
	seen := make(chan string, 1)
	r := &rig{service: service{unary: func(context.Context, *text) (any, error) { return nil, failures["status"] }}}
	r.mux.Use(func(next rpc.Handler) rpc.Handler {
		return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
			if code, err := strconv.Atoi(req.Metadata["refuse"]); err == nil {
				return &rpc.Error{Code: uint32(code), Message: "refused"}
			}
			err := next(ctx, req, reply)
			seen <- fmt.Sprint(req.Name, " ", err)
			return err
		}
	})
	r.start(t)
	requireCode(t, codes.NotFound, r.Invoke(limited(t), unary, say(""), new(text)))
	require.Equal(t, unary+` error 5: "own: no such key"`, await(t, seen))

	var refuse codes.Code
	r.client.Use(func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		call.Metadata["refuse"] = strconv.Itoa(int(refuse))
		return next(ctx, call)
	})
	requireCode(t, codes.Unknown, r.Invoke(limited(t), unary, say(""), new(text)))
	refuse = codes.PermissionDenied
	require.ErrorIs(t, r.Invoke(limited(t), unary, say(""), new(text)), status.Error(refuse, "refused"))
}

// keeper is a codec that holds on to what it is given, as gRPC allows.
type keeper struct{ kept chan mem.BufferSlice }

func (keeper) Name() string { return "keeper" }

func (keeper) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(v.(*text).GetValue())}, nil
}

func (k keeper) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	k.kept <- data
	v.(*text).Value = string(data.Materialize())
	return nil
}

func TestCodecMayKeepItsInput(t *testing.T) {
	const calls = 20
	codec := keeper{make(chan mem.BufferSlice, 2*calls)}
	r := &rig{serverOpts: []xgrpc.ServerOption{xgrpc.ForceServerCodecV2(codec)}}
	r.start(t)
	message := func(i int) string { return strings.Repeat(strconv.Itoa(i%10), 10+i/10*5000) }
	for i := range calls {
		require.NoError(t, r.Invoke(limited(t), unary, say(message(i)), new(text), grpc.ForceCodecV2(codec)))
	}
	for i := range 2 * calls {
		require.Equal(t, message(i/2), string((<-codec.kept).Materialize()))
	}
}

func TestHealthAndReflection(t *testing.T) {
	r := new(rig)
	server := xgrpc.NewServer(&r.mux)
	healthpb.RegisterHealthServer(server, health.NewServer())
	reflection.RegisterV1(server)
	require.Contains(t, server.GetServiceInfo()["grpc.health.v1.Health"].Methods, grpc.MethodInfo{Name: "Watch", IsServerStream: true})
	require.PanicsWithValue(t, "xgrpc: the service grpc.health.v1.Health is registered twice", func() {
		healthpb.RegisterHealthServer(server, health.NewServer())
	})
	require.Panics(t, func() { xgrpc.NewServer(new(rpc.Mux)).RegisterService(&healthpb.Health_ServiceDesc, 7) })
	ctx := limited(t)

	watch, err := healthpb.NewHealthClient(r.start(t)).Watch(ctx, &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	state, err := watch.Recv()
	require.NoError(t, err)
	require.Equal(t, healthpb.HealthCheckResponse_SERVING, state.GetStatus())

	info, err := reflectionpb.NewServerReflectionClient(r).ServerReflectionInfo(ctx)
	require.NoError(t, err)
	require.NoError(t, info.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	list, err := info.Recv()
	require.NoError(t, err)
	require.Len(t, list.GetListServicesResponse().GetService(), 2)
}

// Small bytes make lengths and kinds that a parser follows further.
var nonsense = rapid.SliceOfN(rapid.OneOf(rapid.ByteRange(0, 3), rapid.Byte()), 0, 24)

func TestNonsenseFromACaller(t *testing.T) {
	r := new(rig).start(t)
	ctx := limited(t)
	rapid.Check(t, func(t *rapid.T) {
		data, message := nonsense.Draw(t, "data"), nonsense.Draw(t, "message")
		cc := xgrpc.NewClient(callerFunc(func(ctx context.Context, call *rpc.Call) error {
			if call.Name == unary {
				return r.client.Do(ctx, &rpc.Call{Proc: call.Proc, Data: data})
			}
			s, err := r.client.Open(ctx, call)
			require.NoError(t, err)
			require.NoError(t, errors.Join(s.Send(message), s.CloseSend()))
			for err == nil {
				_, err = s.Recv(nil)
			}
			return err
		}))
		_, err := cc.NewStream(ctx, descs[chat], chat)
		require.NotErrorIs(t, err, rpc.ErrSystem)
		require.NotErrorIs(t, cc.Invoke(ctx, unary, say(""), new(text)), rpc.ErrSystem)
	})
	require.Zero(t, r.server.Stats().Panics)
}

func TestNonsenseFromAServer(t *testing.T) {
	raw := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	r, script := new(rig), make(chan [][]byte, 1)
	r.mux.HandleStream(raw, func(_ context.Context, _ *rpc.Request, s *rpc.Stream) (err error) {
		for _, message := range <-script {
			err = errors.Join(err, s.Send(message))
		}
		return err
	})
	r.start(t).client.Use(func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		call.Proc = raw
		return next(ctx, call)
	})
	ctx := limited(t)
	rapid.Check(t, func(t *rapid.T) {
		data := nonsense.Draw(t, "data")
		failing := xgrpc.NewClient(callerFunc(func(context.Context, *rpc.Call) error { return &rpc.Error{Code: 5, Message: string(data)} }))
		require.Contains(t, []codes.Code{codes.NotFound, codes.Internal}, status.Code(failing.Invoke(ctx, unary, say(""), new(text))))
		answering := xgrpc.NewClient(callerFunc(func(_ context.Context, call *rpc.Call) error {
			call.Results = append(append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...), 0, 0, 0)
			return nil
		}))
		require.Contains(t, []codes.Code{codes.OK, codes.Internal}, status.Code(answering.Invoke(ctx, unary, say(""), new(text))))

		script <- rapid.SliceOfN(nonsense, 0, 3).Draw(t, "messages")
		s, err := r.NewStream(ctx, descs[chat], chat)
		for err == nil {
			err = s.RecvMsg(new(text))
		}
		require.True(t, errors.Is(err, io.EOF) || status.Code(err) == codes.Internal, err)
	})
}

func TestPoolKeepsTokensFromServersWithoutTLS(t *testing.T) {
	r, ctx := new(rig).start(t), limited(t)
	pool, err := rpc.NewPool([]string{r.server.URL()}, nil)
	require.NoError(t, err)
	cc, secret := xgrpc.NewClient(pool), grpc.PerRPCCredentials(tokens{needTLS: true})
	requireCode(t, codes.Unauthenticated, cc.Invoke(ctx, unary, say(""), new(text), secret))
	_, err = cc.NewStream(ctx, descs[chat], chat, secret)
	requireCode(t, codes.Unauthenticated, err)
	require.Zero(t, r.server.Stats().Calls)

	var server peer.Peer
	require.NoError(t, cc.Invoke(ctx, unary, say(""), new(text), grpc.Peer(&server)))
	require.Equal(t, r.server.Addr().String(), server.Addr.String())
	require.NoError(t, r.server.Shutdown(ctx))
	requireCode(t, codes.Unavailable, cc.Invoke(ctx, unary, say(""), new(text), grpc.WaitForReady(false)))
	require.NoError(t, pool.Close())
	requireCode(t, codes.Canceled, cc.Invoke(ctx, unary, say(""), new(text), grpc.WaitForReady(true)))
}

// A client has no Close, so a program may well make one for each request.
func TestConnectionKeepsNoClientAlive(t *testing.T) {
	r := new(rig).start(t)
	header := new(metadata.MD)
	kept := weak.Make(header)
	cc := xgrpc.NewClient(r.client, xgrpc.WithDefaultCallOptions(grpc.Header(header)))
	require.NoError(t, cc.Invoke(limited(t), unary, say(""), new(text), grpc.Peer(new(peer.Peer))))
	require.Eventually(t, func() bool {
		runtime.GC()
		return kept.Value() == nil
	}, waitLimit, time.Millisecond)
}
