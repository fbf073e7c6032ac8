package typed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/valyala/bytebufferpool"

	"github.com/goxprt/xprt/transport/rpc"
)

// A StreamProc is a procedure that takes an A, and then has a stream: the caller sends Ins, and the handler sends
// Outs. Use struct{} for what it lacks. The fields are as in a [Proc].
type StreamProc[A, In, Out any] struct {
	Program, Version, Procedure uint32
	Name                        string
	NoWait                      bool
	Codec                       Codec
}

// Proc returns the procedure's numbers.
func (p StreamProc[A, In, Out]) Proc() rpc.Proc {
	return rpc.Proc{Program: p.Program, Version: p.Version, Procedure: p.Procedure}
}

func (p StreamProc[A, In, Out]) checkTypes() error {
	return cmp.Or(checkType[A](p.Codec, "arguments"), checkType[In](p.Codec, "caller's messages"), checkType[Out](p.Codec, "handler's messages"))
}

// Handle registers f as the procedure's handler, as [rpc.Mux.HandleStream] does.
func (p StreamProc[A, In, Out]) Handle(mux *rpc.Mux, f func(ctx context.Context, args A, s *Stream[Out, In]) error) {
	if p.Name != "" {
		mux.Name(p.Proc(), p.Name)
	}
	refusal := p.checkTypes()
	mux.HandleStream(p.Proc(), func(ctx context.Context, req *rpc.Request, s *rpc.Stream) error {
		if refusal != nil {
			return refusal
		}
		args, err := takeArgs[A](p.Codec, req)
		if err != nil {
			return err
		}
		return f(context.WithValue(ctx, requestKey{}, req), args, &Stream[Out, In]{raw: s, codec: p.Codec})
	})
}

// Open calls the procedure, as [rpc.Client.Open] and [rpc.Pool.Open] do.
func (p StreamProc[A, In, Out]) Open(ctx context.Context, c rpc.Caller, args A) (*Stream[In, Out], error) {
	in := bytebufferpool.Get()
	defer bytebufferpool.Put(in)
	if err := p.checkTypes(); err != nil {
		return nil, notSent(p.Name, p.Proc(), err)
	}
	if err := marshal(p.Codec, in, args); err != nil {
		return nil, notSent(p.Name, p.Proc(), fmt.Errorf("encode the arguments: %w", err))
	}
	s, err := c.Open(ctx, &rpc.Call{Proc: p.Proc(), Name: p.Name, Args: in.B, NoWait: p.NoWait})
	if err != nil {
		return nil, err
	}
	return &Stream[In, Out]{raw: s, codec: p.Codec}, nil
}

// A Stream is an [rpc.Stream] that sends values of the type S, and receives those of R.
type Stream[S, R any] struct {
	raw   *rpc.Stream
	codec Codec
}

// Send is as [rpc.Stream.Send]. A value that cannot be encoded is not sent, and the stream goes on.
func (s *Stream[S, R]) Send(v S) error {
	msg := bytebufferpool.Get()
	defer bytebufferpool.Put(msg)
	if err := marshal(s.codec, msg, v); err != nil {
		return fmt.Errorf("rpc: encode a message: %w", err)
	}
	return s.raw.Send(msg.B)
}

// Recv is as [rpc.Stream.Recv]. A message that is not exactly an R gives an error that matches [rpc.ErrGarbageArgs].
func (s *Stream[S, R]) Recv() (R, error) {
	var none R
	msg, err := s.raw.Recv(nil) // a pooled buffer would be held for as long as the stream is idle
	if err != nil {
		return none, err
	}
	v, err := unmarshal[R](s.codec, msg)
	if errors.Is(err, io.EOF) { // it would pass for the end of the stream
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return none, fmt.Errorf("rpc: a message is not a %T: %w: %w", none, rpc.ErrGarbageArgs, err)
	}
	return v, nil
}

// CloseSend is as [rpc.Stream.CloseSend].
func (s *Stream[S, R]) CloseSend() error { return s.raw.CloseSend() }

// Close is as [rpc.Stream.Close].
func (s *Stream[S, R]) Close() error { return s.raw.Close() }
