package xgrpc

import (
	"context"
	"fmt"
	"maps"
	"reflect"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/stats"

	"github.com/goxprt/xprt/transport/rpc"
)

// A Server adds gRPC services to a Mux. It is a [grpc.ServiceRegistrar], and suits package reflection. Listening and
// stopping are up to the [rpc.Server].
type Server struct {
	mux      *rpc.Mux
	services map[string]grpc.ServiceInfo
	peers    connections

	unary       grpc.UnaryServerInterceptor  // or nil
	stream      grpc.StreamServerInterceptor // or nil
	observers   observers
	format      format
	forcedCodec bool
}

// A ServerOption is an option of [NewServer]. Each is as its namesake in package grpc.
type ServerOption func(*Server)

// NewServer returns a Server for mux. Register the services before [rpc.Listen], which takes a copy of mux.
// The mux's middleware runs outside the interceptors, and finds the method in [rpc.Request].Name.
func NewServer(mux *rpc.Mux, opts ...ServerOption) *Server {
	if mux == nil {
		panic("xgrpc: the Mux is nil; pass the one that goes to rpc.Listen")
	}
	s := &Server{mux: mux, services: make(map[string]grpc.ServiceInfo), format: defaultFormat()}
	for _, opt := range opts {
		opt(s)
	}
	return s
}

// ChainUnaryInterceptor adds interceptors of unary methods. The first added is the outermost.
func ChainUnaryInterceptor(interceptors ...grpc.UnaryServerInterceptor) ServerOption {
	return func(s *Server) {
		for _, inner := range interceptors {
			outer := s.unary
			if s.unary = inner; outer == nil {
				continue
			}
			s.unary = func(ctx context.Context, req any, info *grpc.UnaryServerInfo, h grpc.UnaryHandler) (any, error) {
				return outer(ctx, req, info, func(ctx context.Context, req any) (any, error) { return inner(ctx, req, info, h) })
			}
		}
	}
}

// ChainStreamInterceptor adds interceptors of streaming methods. The first added is the outermost.
func ChainStreamInterceptor(interceptors ...grpc.StreamServerInterceptor) ServerOption {
	return func(s *Server) {
		for _, inner := range interceptors {
			outer := s.stream
			if s.stream = inner; outer == nil {
				continue
			}
			s.stream = func(impl any, ss grpc.ServerStream, info *grpc.StreamServerInfo, h grpc.StreamHandler) error {
				return outer(impl, ss, info, func(impl any, ss grpc.ServerStream) error { return inner(impl, ss, info, h) })
			}
		}
	}
}

// StatsHandler adds a stats handler, such as otelgrpc's. To it a connection is an [rpc.Peer], from its first call on.
func StatsHandler(h stats.Handler) ServerOption {
	if h == nil {
		panic("xgrpc: the stats handler is nil")
	}
	return func(s *Server) { s.observers = append(s.observers, h) }
}

// MaxRecvMsgSize limits the messages that the server takes. Without it [rpc.Config].MaxPayload alone does, and a
// compressed message may grow to 4 MiB.
func MaxRecvMsgSize(bytes int) ServerOption { return func(s *Server) { s.format.maxRecv = bytes } }

// MaxSendMsgSize limits the messages that the server sends, within [rpc.Config].MaxPayload.
func MaxSendMsgSize(bytes int) ServerOption { return func(s *Server) { s.format.maxSend = bytes } }

// ForceServerCodecV2 has all calls use codec, and not the registered one that they name.
func ForceServerCodecV2(codec encoding.CodecV2) ServerOption {
	if codec == nil {
		panic("xgrpc: the codec is nil")
	}
	return func(s *Server) {
		s.format.setCodec(codec)
		s.forcedCodec = true
	}
}

// RegisterService is for generated code. It panics if impl lacks a method, or the service is registered already.
func (s *Server) RegisterService(desc *grpc.ServiceDesc, impl any) {
	if impl != nil && desc.HandlerType != nil {
		if want := reflect.TypeOf(desc.HandlerType).Elem(); !reflect.TypeOf(impl).Implements(want) {
			panic(fmt.Sprintf("xgrpc: %T does not implement %v", impl, want))
		}
	}
	if _, ok := s.services[desc.ServiceName]; ok {
		panic(fmt.Sprintf("xgrpc: the service %s is registered twice", desc.ServiceName))
	}
	info := grpc.ServiceInfo{Metadata: desc.Metadata}
	add := func(m grpc.MethodInfo) *endpoint {
		info.Methods = append(info.Methods, m)
		return &endpoint{server: s, impl: impl, StreamServerInfo: grpc.StreamServerInfo{
			FullMethod: "/" + desc.ServiceName + "/" + m.Name, IsClientStream: m.IsClientStream, IsServerStream: m.IsServerStream,
		}}
	}
	for _, m := range desc.Methods {
		e := add(grpc.MethodInfo{Name: m.MethodName})
		e.unary, e.stream = m.Handler, e.unaryAsStream
		s.mux.Handle(e.name(callProgram), e.serveCall)
		s.mux.HandleStream(e.name(streamProgram), e.serveStream)
	}
	for _, m := range desc.Streams {
		e := add(grpc.MethodInfo{Name: m.StreamName, IsClientStream: m.ClientStreams, IsServerStream: m.ServerStreams})
		e.stream = m.Handler
		s.mux.HandleStream(e.name(streamProgram), e.serveStream)
	}
	s.services[desc.ServiceName] = info
}

// GetServiceInfo returns the registered services, by their full names.
func (s *Server) GetServiceInfo() map[string]grpc.ServiceInfo { return maps.Clone(s.services) }

// An endpoint is a registered method.
type endpoint struct {
	grpc.StreamServerInfo
	server *Server
	impl   any
	unary  grpc.MethodHandler // nil for a streaming method
	stream grpc.StreamHandler
}

// name tells the Mux what the method's procedure in program is called, and returns that.
func (e *endpoint) name(program uint32) rpc.Proc {
	proc := procOf(program, hashOf(e.FullMethod))
	e.server.mux.Name(proc, e.FullMethod)
	return proc
}
