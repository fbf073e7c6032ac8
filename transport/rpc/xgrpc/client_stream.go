package xgrpc

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport/rpc"
)

var (
	errIdempotentStream = status.Error(codes.Internal, "xgrpc: a stream is never sent again; give Idempotent only to unary calls")
	errSendClosed       = status.Error(codes.Internal, "xgrpc: SendMsg was called after CloseSend")
	errNoResponse       = status.Error(codes.Internal, "xgrpc: cardinality violation: the method has one response, and sent none")
	errManyResponses    = status.Error(codes.Internal, "xgrpc: cardinality violation: the method has one response, and sent more")
)

// A clientStream is a caller's [grpc.ClientStream].
type clientStream struct {
	clientCall
	desc   *grpc.StreamDesc
	pipe   *rpc.Stream
	life   context.Context // ctx with the peer
	cancel context.CancelFunc

	sendClosed atomic.Bool
	received   bool
	start      sync.Once // reads what comes first, for Header or RecvMsg
	ending     sync.Once
	outcome    atomic.Pointer[error] // a status error, or io.EOF; nil until the end
}

// openStream is the [grpc.Streamer] behind the interceptors.
func (c *client) openStream(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, name string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &clientStream{clientCall: clientCall{client: c, name: name, opts: opts}, desc: desc}
	s.ctx, s.cancel = context.WithCancel(ctx)
	if err := s.open(); err != nil {
		return nil, s.end(err)
	}
	s.life = peer.NewContext(s.ctx, cmp.Or(s.server(), new(peer.Peer)))
	// Observers and options must hear of a stream that is cancelled and never read.
	context.AfterFunc(s.ctx, func() { _ = s.end(status.FromContextError(s.ctx.Err()).Err()) })
	return s, nil
}

func (s *clientStream) open() error {
	head, err := s.begin(nil, s.desc)
	if err != nil {
		return err
	}
	if s.idempotent {
		return errIdempotentStream
	}
	call := &rpc.Call{Proc: procOf(streamProgram, hashOf(s.name)), Name: s.name, Data: head, NoWait: s.waitPolicy == noWait, OnSend: s.onSend}
	s.pipe, err = s.client.caller.Open(s.ctx, call)
	for err != nil && s.again(err) {
		s.pipe, err = s.client.caller.Open(s.ctx, call)
	}
	if err != nil {
		return s.explain(err)
	}
	return nil
}

// end ends the stream with a status error or io.EOF, unless it has ended. It returns the first.
func (s *clientStream) end(outcome error) error {
	s.ending.Do(func() {
		defer s.cancel()
		if s.outcome.Store(new(outcome)); errors.Is(outcome, io.EOF) {
			outcome = nil
		}
		s.finish(outcome)
	})
	return *s.outcome.Load()
}

// Context implements [grpc.ClientStream].
func (s *clientStream) Context() context.Context { return s.life }

// SendMsg implements [grpc.ClientStream]. If the stream has ended it returns io.EOF, and RecvMsg says why.
func (s *clientStream) SendMsg(m any) error {
	if s.sendClosed.Load() {
		return s.fail(errSendClosed)
	}
	b, size, err := s.format.encode([]byte{kindMessage}, m)
	if err != nil {
		return s.fail(err)
	}
	switch err := sendMessage(s.pipe, b); {
	case err == nil:
		s.client.observers.sent(s.ctx, atClient, m, size)
	case errors.Is(err, rpc.ErrTooLarge):
		return s.fail(withStatus(s.ctx, err))
	case s.desc.ClientStreams: // else generated code would return io.EOF in place of the status
		return io.EOF
	}
	if !s.desc.ClientStreams {
		return s.CloseSend()
	}
	return nil
}

// fail returns err, even if the stream has ended otherwise.
func (s *clientStream) fail(err error) error {
	_ = s.end(err)
	return err
}

// CloseSend implements [grpc.ClientStream].
func (s *clientStream) CloseSend() error {
	s.sendClosed.Store(true)
	return s.pipe.CloseSend()
}

// Header implements [grpc.ClientStream]. If the stream ends without one it returns nil, and RecvMsg says why.
func (s *clientStream) Header() (metadata.MD, error) {
	s.awaitHeader()
	return s.headerCopy(), nil
}

func (s *clientStream) awaitHeader() {
	s.start.Do(func() {
		b, err := s.next(kindHeader)
		if err != nil {
			return
		}
		defer wire.PutBuffer(b)
		if md, err := s.parseMetadata(b); err == nil {
			s.takeHeader(md)
		}
	})
}

// RecvMsg implements [grpc.ClientStream].
func (s *clientStream) RecvMsg(m any) error {
	s.awaitHeader()
	b, err := s.next(kindMessage)
	if err != nil {
		return err
	}
	defer wire.PutBuffer(b)
	if err := s.decode(b[1:], m); err != nil {
		return s.fail(err)
	}
	if s.received = true; s.desc.ServerStreams {
		return nil
	}
	switch _, err := s.next(kindMessage); {
	case err == nil:
		return s.fail(errManyResponses)
	case !errors.Is(err, io.EOF):
		return err
	}
	return nil
}

// next returns a message of the given kind, for [wire.PutBuffer], or the stream's outcome.
func (s *clientStream) next(kind byte) ([]byte, error) {
	if outcome := s.outcome.Load(); outcome != nil {
		return nil, s.end(*outcome) // which waits until the options are set
	}
	b, err := s.pipe.Recv(nil)
	var trailer metadata.MD
	if len(b) > 0 && b[0] == kindTrailer {
		if trailer, err = s.parseMetadata(b); err != nil {
			return nil, err
		}
		if _, err = s.pipe.Recv(nil); err == nil {
			return nil, s.end(errMalformed)
		}
	}
	switch {
	case errors.Is(err, io.EOF):
		if s.takeTrailer(trailer); !s.desc.ServerStreams && !s.received {
			return nil, s.end(errNoResponse)
		}
		return nil, s.end(io.EOF)
	case err != nil:
		return nil, s.end(s.explain(err))
	case len(b) == 0 || b[0] != kind:
		return nil, s.end(errMalformed)
	}
	return b, nil
}

// parseMetadata ends the stream if it fails.
func (s *clientStream) parseMetadata(b []byte) (metadata.MD, error) {
	p := parser{rest: b[1:]}
	md := p.metadata()
	if p.err != nil {
		return nil, s.end(p.err)
	}
	return md, nil
}
