package xgrpc

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/stats"

	"github.com/goxprt/xprt/transport/rpc"
)

type client struct {
	caller rpc.Caller
	format format
	peers  connections

	unary     []grpc.UnaryClientInterceptor
	stream    []grpc.StreamClientInterceptor
	observers observers
	defaults  []grpc.CallOption
	authority string

	invoke grpc.UnaryInvoker // through the interceptors
	open   grpc.Streamer     // through the interceptors
	conn   *grpc.ClientConn  // what the interceptors are given
}

// A ClientOption is an option of [NewClient]. Each is as its namesake in package grpc.
type ClientOption func(*client)

// NewClient returns what generated clients take. c is a [*rpc.Client] or a [*rpc.Pool], and stays the user's to close.
// The middleware of c runs inside the interceptors, and finds the method in [rpc.Call].Name.
//
// Every error has a gRPC status. One that is xprt's also matches its cause, such as [rpc.ErrNotSent].
// A call with an option that cannot be honoured fails with codes.Internal, and is not sent.
func NewClient(c rpc.Caller, opts ...ClientOption) grpc.ClientConnInterface {
	if c == nil {
		panic("xgrpc: the Caller is nil; pass an rpc.Client or an rpc.Pool")
	}
	x := &client{caller: c, format: defaultFormat()}
	for _, opt := range opts {
		opt(x)
	}
	x.invoke, x.open = x.call, x.openStream
	for _, intercept := range slices.Backward(x.unary) {
		next := x.invoke
		x.invoke = func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts ...grpc.CallOption) error {
			return intercept(ctx, method, req, reply, cc, next, opts...)
		}
	}
	for _, intercept := range slices.Backward(x.stream) {
		next := x.open
		x.open = func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			return intercept(ctx, desc, cc, method, next, opts...)
		}
	}
	if len(x.unary)+len(x.stream) > 0 {
		x.conn = closedConn(cmp.Or(x.authority, defaultAuthority))
	}
	return x
}

// closedConn returns a ClientConn that holds nothing and has never dialed. Interceptors ask theirs for its Target, so nil will not do.
func closedConn(authority string) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+url.PathEscape(authority), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		panic(fmt.Sprintf("xgrpc: invalid authority %q: %v", authority, err))
	}
	_ = conn.Close() // only a second Close fails
	return conn
}

// WithChainUnaryInterceptor adds interceptors of unary calls. The first added is the outermost. The ClientConn that
// they get is closed, and good only for its Target.
func WithChainUnaryInterceptor(interceptors ...grpc.UnaryClientInterceptor) ClientOption {
	return func(c *client) { c.unary = append(c.unary, interceptors...) }
}

// WithChainStreamInterceptor is [WithChainUnaryInterceptor] for streams.
func WithChainStreamInterceptor(interceptors ...grpc.StreamClientInterceptor) ClientOption {
	return func(c *client) { c.stream = append(c.stream, interceptors...) }
}

// WithStatsHandler adds a stats handler, such as otelgrpc's. The client then lives as long as its connections do,
// to report their ends, so make it once.
func WithStatsHandler(h stats.Handler) ClientOption {
	if h == nil {
		panic("xgrpc: the stats handler is nil")
	}
	return func(c *client) { c.observers = append(c.observers, h) }
}

// WithDefaultCallOptions adds options that come before each call's own.
func WithDefaultCallOptions(opts ...grpc.CallOption) ClientOption {
	return func(c *client) { c.defaults = append(c.defaults, opts...) }
}

// WithAuthority names the service in the metadata's ":authority", in the audience of per-call credentials, and in the
// Target that interceptors see. The default is "xprt". The name that TLS verifies is in [rpc.Config].
func WithAuthority(authority string) ClientOption { return func(c *client) { c.authority = authority } }

// Invoke implements [grpc.ClientConnInterface].
func (c *client) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return c.invoke(ctx, method, req, reply, c.conn, c.withDefaults(opts)...)
}

// NewStream implements [grpc.ClientConnInterface].
func (c *client) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.open(ctx, desc, c.conn, method, c.withDefaults(opts)...)
}

func (c *client) withDefaults(opts []grpc.CallOption) []grpc.CallOption {
	if c.defaults == nil {
		return opts
	}
	return slices.Concat(c.defaults, opts)
}
