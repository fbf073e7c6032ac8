package xgrpc_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

// A scenario is played on grpc-go and on xgrpc. All that the two ends note must be the same.
type scenario struct {
	name             string
	unary            func(context.Context, *log, *text) (any, error)
	stream           func(*log, grpc.ServerStream) error
	play             func(*caller)
	secure           bool
	maxRecv, maxSend int  // at the server
	traced           bool // interceptors and stats handlers take notes too
}

// A log has a list of notes for each topic, since only those have an order.
type log struct {
	mu    sync.Mutex
	notes map[string][]string
	busy  sync.RWMutex // each call at the server has a read lock
}

func (l *log) awaitHandlers() {
	l.busy.Lock()
	defer l.busy.Unlock()
}

func (l *log) note(topic string, values ...any) {
	line := ""
	for _, v := range values {
		switch v := v.(type) {
		case metadata.MD:
			line += describeMetadata(v)
		case error:
			line += describeError(v)
		default:
			line += fmt.Sprint(v)
		}
		line += " "
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.notes[topic] = append(l.notes[topic], line)
}

// describeMetadata leaves out what belongs to HTTP/2.
func describeMetadata(md metadata.MD) string {
	md = md.Copy()
	for _, key := range []string{"user-agent", "content-type", ":authority", "grpc-accept-encoding", "grpc-status-details-bin"} {
		delete(md, key)
	}
	return fmt.Sprintf("%q", map[string][]string(md))
}

// describeError has the text only of a service's own errors, which start with "own".
func describeError(err error) string {
	s, ok := status.FromError(err)
	switch {
	case err == io.EOF: //nolint:errorlint // it must be bare
		return "EOF"
	case !ok:
		return "no status"
	case strings.HasPrefix(s.Message(), "own"):
		return fmt.Sprintf("%v %q %v", s.Code(), s.Message(), s.Details())
	}
	return s.Code().String()
}

// A caller notes all that it is told.
type caller struct {
	*log
	t   *testing.T
	ctx context.Context
	cc  grpc.ClientConnInterface
}

// results returns options that note a call's metadata and its end.
func (c *caller) results(opts []grpc.CallOption) []grpc.CallOption {
	var header, trailer metadata.MD
	return append(slices.Clip(opts), grpc.Header(&header), grpc.Trailer(&trailer), grpc.OnFinish(func(err error) {
		c.note("finish", err, header, header.Get("content-type"), trailer)
	}))
}

func (c *caller) invoke(method string, req any, opts ...grpc.CallOption) {
	reply := new(text)
	err := c.cc.Invoke(c.ctx, method, req, reply, c.results(opts)...)
	if c.note("caller", err); err == nil {
		c.note("caller", brief(reply))
	}
}

func brief(m *text) string { return fmt.Sprintf("%d bytes, %.20q", len(m.GetValue()), m.GetValue()) }

func (c *caller) open(method string, opts ...grpc.CallOption) grpc.ClientStream {
	s, err := c.cc.NewStream(c.ctx, descs[method], method, c.results(opts)...)
	require.NoError(c.t, err)
	return s
}

// exchange sends the messages, and reads until the end. Whether a send comes before the handler's return is a race.
func (c *caller) exchange(method string, opts []grpc.CallOption, messages ...string) {
	s := c.open(method, opts...)
	for _, m := range messages {
		if err := s.SendMsg(say(m)); err != nil && !errors.Is(err, io.EOF) {
			c.note("caller", "send", err)
		}
	}
	c.note("caller", s.CloseSend())
	c.drain(s)
}

func (c *caller) drain(s grpc.ClientStream) {
	for {
		m := new(text)
		if err := s.RecvMsg(m); err != nil {
			c.note("caller", err)
			break
		}
		c.note("caller", brief(m))
	}
	<-s.Context().Done()
	header, err := s.Header()
	c.note("caller", header == nil, header, err, s.Trailer())
}

// A tracer is a stats handler. It has a topic for each kind of event, whose order varies in grpc-go.
type tracer struct {
	*log
	side  string
	quiet bool
}

type tagKey string

func (h tracer) TagConn(ctx context.Context, info *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, tagKey("conn"), info.RemoteAddr != nil && info.LocalAddr != nil)
}

func (h tracer) HandleConn(context.Context, stats.ConnStats) {}

func (h tracer) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, tagKey("call"), fmt.Sprint(info.FullMethodName, info.FailFast))
}

func (h tracer) HandleRPC(ctx context.Context, event stats.RPCStats) {
	var facts []any
	switch e := event.(type) {
	case *stats.Begin:
		if facts = []any{e.FailFast, e.IsClientStream, e.IsServerStream, e.BeginTime.IsZero()}; !e.Client {
			h.busy.RLock()
		}
	case *stats.InHeader:
		facts = []any{e.FullMethod, e.Header, e.Compression, e.RemoteAddr != nil, e.LocalAddr != nil}
	case *stats.OutHeader:
		facts = []any{e.FullMethod, e.Header, e.Compression, e.RemoteAddr != nil, e.LocalAddr != nil}
	case *stats.InPayload:
		facts = []any{reflect.TypeOf(e.Payload), e.Length, e.CompressedLength, e.RecvTime.IsZero()}
	case *stats.OutPayload:
		facts = []any{reflect.TypeOf(e.Payload), e.Length, e.CompressedLength, e.SentTime.IsZero()}
	case *stats.InTrailer:
		facts = []any{e.Trailer}
	case *stats.OutTrailer:
		facts = []any{e.Trailer}
	case *stats.End:
		if facts = []any{e.Error, e.EndTime.Before(e.BeginTime)}; !e.Client {
			defer h.busy.RUnlock()
		}
	default:
		return
	}
	if !h.quiet {
		tags := []any{event.IsClient(), ctx.Value(tagKey("call")), ctx.Value(tagKey("conn"))}
		h.note(fmt.Sprintf("%s %T", h.side, event), append(tags, facts...)...)
	}
}

// interceptors are two of each kind, or none.
type interceptors struct {
	serverUnary  []grpc.UnaryServerInterceptor
	serverStream []grpc.StreamServerInterceptor
	clientUnary  []grpc.UnaryClientInterceptor
	clientStream []grpc.StreamClientInterceptor
}

func (s scenario) interceptors(l *log) (all interceptors) {
	if !s.traced {
		return all
	}
	for _, name := range []string{"outer", "inner"} {
		all.serverUnary = append(all.serverUnary, func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			l.note("server interceptors", name, info.FullMethod, ctx.Value(tagKey("interceptor")))
			return next(context.WithValue(ctx, tagKey("interceptor"), name), req)
		})
		all.serverStream = append(all.serverStream, func(impl any, ss grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
			l.note("server interceptors", name, *info)
			return next(impl, ss)
		})
		all.clientUnary = append(all.clientUnary, func(
			ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, next grpc.UnaryInvoker, opts ...grpc.CallOption,
		) error {
			l.note("client interceptors", name, method, cc.Target(), len(opts))
			return next(metadata.AppendToOutgoingContext(ctx, "via", name), method, req, reply, cc, opts...)
		})
		all.clientStream = append(all.clientStream, func(
			ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, next grpc.Streamer, opts ...grpc.CallOption,
		) (grpc.ClientStream, error) {
			l.note("client interceptors", name, method, cc.Target(), len(opts), desc.StreamName)
			return next(metadata.AppendToOutgoingContext(ctx, "via", name), desc, cc, method, opts...)
		})
	}
	return all
}

func (s scenario) service(l *log) (svc service) {
	if s.unary != nil {
		svc.unary = func(ctx context.Context, m *text) (any, error) { return s.unary(ctx, l, m) }
	}
	if s.stream != nil {
		svc.stream = func(ss grpc.ServerStream) error { return s.stream(l, ss) }
	}
	return svc
}

func (s scenario) onGRPC(t *testing.T, l *log) grpc.ClientConnInterface {
	creds, all := insecure.NewCredentials(), s.interceptors(l)
	if s.secure {
		creds = credentials.NewTLS(mutualTLS(t))
	}
	opts := []grpc.ServerOption{
		grpc.Creds(creds), grpc.StatsHandler(tracer{l, "server", !s.traced}),
		grpc.ChainUnaryInterceptor(all.serverUnary...), grpc.ChainStreamInterceptor(all.serverStream...),
	}
	if s.maxRecv > 0 {
		opts = append(opts, grpc.MaxRecvMsgSize(s.maxRecv), grpc.MaxSendMsgSize(s.maxSend))
	}
	server, ln := grpc.NewServer(opts...), bufconn.Listen(1<<20)
	s.service(l).register(server)
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(server.Stop)
	cc, err := grpc.NewClient("passthrough:///"+serverName,
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return ln.DialContext(ctx) }),
		grpc.WithTransportCredentials(creds), grpc.WithStatsHandler(tracer{l, "client", !s.traced}),
		grpc.WithDefaultCallOptions(grpc.StaticMethod()),
		grpc.WithChainUnaryInterceptor(all.clientUnary...), grpc.WithChainStreamInterceptor(all.clientStream...))
	require.NoError(t, err)
	t.Cleanup(func() { _ = cc.Close() })
	return cc
}

func (s scenario) onXgrpc(t *testing.T, l *log) grpc.ClientConnInterface {
	all := s.interceptors(l)
	r := &rig{service: s.service(l)}
	r.serverOpts = []xgrpc.ServerOption{
		xgrpc.StatsHandler(tracer{l, "server", !s.traced}),
		xgrpc.ChainUnaryInterceptor(all.serverUnary...), xgrpc.ChainStreamInterceptor(all.serverStream...),
	}
	r.clientOpts = []xgrpc.ClientOption{
		xgrpc.WithAuthority(serverName), xgrpc.WithStatsHandler(tracer{l, "client", !s.traced}),
		xgrpc.WithDefaultCallOptions(grpc.StaticMethod()),
		xgrpc.WithChainUnaryInterceptor(all.clientUnary...), xgrpc.WithChainStreamInterceptor(all.clientStream...),
	}
	if s.maxRecv > 0 {
		r.serverOpts = append(r.serverOpts, xgrpc.MaxRecvMsgSize(s.maxRecv), xgrpc.MaxSendMsgSize(s.maxSend))
	}
	if s.secure {
		r.serverConfig.TLS = mutualTLS(t)
		r.clientConfig.TLS = r.serverConfig.TLS
	}
	return r.start(t)
}

// notesOn plays s, and waits for its handlers.
func (s scenario) notesOn(t *testing.T, name string, connect func(*testing.T, *log) grpc.ClientConnInterface) map[string][]string {
	l := &log{notes: map[string][]string{}}
	t.Run(name, func(t *testing.T) {
		s.play(&caller{l, t, limited(t), connect(t, l)})
		l.awaitHandlers()
	})
	// One call's last events may follow the next call's first.
	for topic, notes := range l.notes {
		if strings.HasPrefix(topic, "server *") {
			slices.Sort(notes)
		}
	}
	return l.notes
}

func TestSameAsGRPC(t *testing.T) {
	for _, s := range slices.Concat(outcomeScenarios, metadataScenarios, streamScenarios, optionScenarios) {
		t.Run(s.name, func(t *testing.T) {
			want := s.notesOn(t, "grpc", s.onGRPC)
			require.NotEmpty(t, want["caller"])
			require.Equal(t, want, s.notesOn(t, "xgrpc", s.onXgrpc))
		})
	}
}
