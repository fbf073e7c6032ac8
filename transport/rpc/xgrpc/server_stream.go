package xgrpc

import (
	"context"
	"errors"
	"io"

	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport/rpc"
)

var (
	errNoRequest    = status.Error(codes.Internal, "xgrpc: cardinality violation: the method takes one request, and got none")
	errManyRequests = status.Error(codes.Internal, "xgrpc: cardinality violation: the method takes one request, and got more")
)

// A serverStream is a handler's [grpc.ServerStream].
type serverStream struct {
	serverCall
	life     context.Context // the context of the rpc.Stream
	received bool
	sent     atomic.Bool
	broken   atomic.Pointer[error] // the first failure to send or receive, which is the outcome whatever the handler returns
}

// serveStream is the handler of a method's streams.
func (e *endpoint) serveStream(ctx context.Context, req *rpc.Request, pipe *rpc.Stream) error {
	req.Release()
	s := &serverStream{serverCall: serverCall{pipe: pipe}, life: ctx}
	if _, err := s.begin(ctx, e, req); err != nil {
		return s.failure(err)
	}
	outcome := errPanicked
	defer s.end(&outcome)
	switch outcome = s.conclude(s.run()); {
	case outcome == nil:
		return nil
	case s.interrupted():
		return ctx.Err() // package rpc knows whether that was the caller or a shutdown
	}
	return s.failure(outcome)
}

func (s *serverStream) run() error {
	if intercept := s.server.stream; intercept != nil && s.unary == nil {
		return intercept(s.impl, s, new(s.StreamServerInfo), s.stream)
	}
	return s.stream(s.impl, s)
}

func (e *endpoint) unaryAsStream(impl any, s grpc.ServerStream) error {
	response, err := e.unary(impl, s.Context(), s.RecvMsg, e.server.unary)
	if err != nil {
		return err
	}
	return s.SendMsg(response)
}

// interrupted reports whether the stream has ended from outside.
func (s *serverStream) interrupted() bool { return s.life.Err() != nil && s.broken.Load() == nil }

// conclude returns the outcome of a stream whose handler has returned err. If that is nil, it has sent the metadata.
func (s *serverStream) conclude(err error) error {
	switch broken := s.broken.Load(); {
	case broken != nil:
		return *broken
	case err != nil:
		return handlerError(err)
	case s.interrupted() && (s.IsServerStream || !s.sent.Load()):
		// Handlers often return nil once their context has ended. After a shutdown the caller would take that for a whole answer.
		return status.FromContextError(s.life.Err()).Err()
	}
	header, trailer := s.seal()
	if len(header) > 0 {
		err = s.sendMetadata(kindHeader, header)
	}
	if len(trailer) > 0 && err == nil {
		err = s.sendMetadata(kindTrailer, trailer)
	}
	return err
}

// fail ends the stream with err, unless that is nil or the stream has ended.
func (s *serverStream) fail(err error) error {
	if err != nil && s.life.Err() == nil && s.broken.CompareAndSwap(nil, new(err)) {
		_ = s.pipe.Close() // never fails
	}
	return err
}

// Context implements [grpc.ServerStream].
func (s *serverStream) Context() context.Context { return s.ctx }

// SetTrailer implements [grpc.ServerStream].
func (s *serverStream) SetTrailer(md metadata.MD) { _ = s.serverCall.SetTrailer(md) }

// SendMsg implements [grpc.ServerStream].
func (s *serverStream) SendMsg(m any) error { return s.fail(s.send(m)) }

func (s *serverStream) send(m any) error {
	b, size, err := s.format.encode([]byte{kindMessage}, m)
	if err != nil {
		return err
	}
	if !s.sent.Load() {
		if err := s.SendHeader(nil); err != nil && !errors.Is(err, errHeaderSent) {
			return err
		}
	}
	if err := sendMessage(s.pipe, b); err != nil {
		return withStatus(s.life, err)
	}
	s.sent.Store(true)
	s.server.observers.sent(s.ctx, atServer, m, size)
	return nil
}

// RecvMsg implements [grpc.ServerStream].
func (s *serverStream) RecvMsg(m any) error {
	b, err := s.next()
	defer wire.PutBuffer(b)
	switch {
	case err != nil:
		return s.fail(err)
	case b == nil && !s.IsClientStream && !s.received:
		return s.fail(errNoRequest)
	case b == nil:
		return io.EOF
	}
	s.received = true
	if err := s.decode(b[1:], m); err != nil || s.IsClientStream {
		return s.fail(err)
	}
	extra, err := s.next()
	if extra != nil {
		err = errManyRequests
	}
	return s.fail(err)
}

// next returns a message with its kind, for [wire.PutBuffer], or nil after the last.
func (s *serverStream) next() ([]byte, error) {
	switch b, err := s.pipe.Recv(nil); {
	case errors.Is(err, io.EOF):
		return nil, nil
	case err != nil:
		return nil, withStatus(s.life, err)
	case len(b) == 0 || b[0] != kindMessage:
		return nil, errMalformed
	default:
		return b, nil
	}
}
