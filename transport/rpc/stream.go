package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/wire"
)

var (
	errOpenedTwice = errors.New("middleware cannot open a stream again once its caller has it")
	errNotOpened   = errors.New("middleware returned nil, and opened no stream")
	errStreamInto  = errors.New("a stream has no bulk result; leave Call.Into nil")
)

// A Stream carries messages either way between a caller and a handler, within one call. Each arrives once and in
// order, through link failures. A stream that is not read holds up only its own sender.
//
// Its methods may be called from any goroutine. Sends take turns, and so do Recvs.
type Stream struct {
	wire   wire.Stream
	label  string
	ctx    context.Context // ends with the stream, and then has its error as the cause
	end    context.CancelCauseFunc
	client context.Context // ends when the caller's Client or Pool is closed; nil for a handler
	chain  *chainResult    // nil unless it has passed through a client's middleware
}

// A chainResult is what middleware returns for a stream, once that has ended.
type chainResult struct {
	done chan struct{}
	err  error
}

// A streamEnd is the cause of a stream's context if that has not ended by itself.
type streamEnd struct{ error }

func newStream(ctx context.Context, label string) *Stream {
	s := &Stream{label: label}
	s.ctx, s.end = context.WithCancelCause(ctx)
	return s
}

// HandleStream registers the handler of a procedure that is called by [Client.Open]. It panics if h is nil or
// the procedure has a handler. h is as a [Handler], and its return ends the stream. Its ctx also ends when the server
// begins to shut down.
func (m *Mux) HandleStream(proc Proc, h func(ctx context.Context, req *Request, s *Stream) error) {
	var handler Handler
	if h != nil {
		handler = func(ctx context.Context, req *Request, reply *Reply) error {
			s := newStream(ctx, req.label())
			defer s.end(nil)
			if s.wire = reply.stream(); s.wire == nil {
				return errReplied
			}
			return h(s.ctx, req, s)
		}
	}
	m.register(proc, procedure{handler: handler, streams: true})
}

// Open calls a procedure of [Mux.HandleStream], and returns once the call has been sent. ctx covers the stream's life.
// End it with [Stream.Close], with ctx, or by calling [Stream.Recv] until that fails.
//
// A stream takes none of the Credits. Past the server's [Config].MaxStreams, Open fails with [ErrTooManyStreams]. With
// a server that is not xprt it fails with [errors.ErrUnsupported]. A stream is never sent again, even if it is Idempotent.
func (c *Client) Open(ctx context.Context, call *Call) (*Stream, error) {
	if chain := c.middleware.load(); chain != nil {
		return openThrough(ctx, chain, call, c.open)
	}
	return c.open(ctx, call)
}

func (c *Client) open(ctx context.Context, call *Call) (*Stream, error) {
	c.count.calls.Inc()
	s, err := openStream(ctx, c.ctx, call, c.cfg, func(s *Stream, o *pendingCall) error {
		for {
			server, err := c.server(ctx, o.NoWait)
			if err != nil {
				return err
			}
			if ended, err := o.open(s, server); ended == nil { // else it was not sent
				return err
			}
		}
	})
	if err != nil {
		c.count.failures.Inc()
	}
	return s, err
}

// openStream checks call, and has send find a server for it. client is the context of the Client or the Pool.
func openStream(ctx, client context.Context, call *Call, cfg *settings, send func(*Stream, *pendingCall) error) (*Stream, error) {
	s := newStream(ctx, call.label())
	s.client = client
	o, err := prepare(ctx, call, cfg)
	defer o.free()
	if call.Into != nil {
		err = errStreamInto
	} else if err == nil {
		err = send(s, o)
	}
	if err != nil {
		s.end(nil)
		return nil, call.fail(err, o.mayHaveRun)
	}
	return s, nil
}

// openThrough runs the middleware for as long as the stream lasts, so that what it does around a call covers that.
func openThrough(ctx context.Context, chain []Middleware, call *Call, open func(context.Context, *Call) (*Stream, error)) (*Stream, error) {
	result, opened := &chainResult{done: make(chan struct{})}, make(chan *Stream, 1)
	var taken atomic.Bool
	own := *call
	own.streaming, own.Args, own.Data = true, slices.Clone(call.Args), slices.Clone(call.Data)
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer close(result.done)
		defer cancel()
		result.err = through(ctx, chain, &own, func(ctx context.Context, call *Call) error {
			if taken.Swap(true) {
				return call.fail(errOpenedTwice, false)
			}
			s, err := open(ctx, call)
			if err != nil {
				taken.Store(false)
				return err
			}
			s.chain = result
			opened <- s
			<-s.ctx.Done()
			if err := s.explain(s.ctx.Err()); err != io.EOF { //nolint:errorlint // only a clean end is bare
				return err
			}
			return nil
		})
	}()
	select {
	case s := <-opened:
		return s, nil
	case <-result.done:
		if result.err == nil {
			return nil, call.fail(errNotOpened, false)
		}
		return nil, result.err
	}
}

// Send sends msg, which may be empty and is at most [Config].MaxPayload. It waits while the peer has 256 KiB of the
// stream unread, and returns once it needs msg no more, unless its error matches [ErrBufferExposed].
// Once the handler has returned, a caller's Send fails with
// the handler's error, or with [io.EOF].
func (s *Stream) Send(msg []byte) error { return s.explain(s.wire.Send(s.ctx, msg)) }

// Recv waits for the next message and returns it, in buf if that has the capacity. buf may be nil.
//
// A handler gets [io.EOF] after the caller's CloseSend. A caller gets that when the handler has returned nil, or else
// the call's error, as from [Client.Do]. Either comes after all the messages that were sent before it.
func (s *Stream) Recv(buf []byte) ([]byte, error) {
	msg, err := s.wire.Recv(s.ctx, buf)
	if err == nil {
		return msg, nil
	}
	if err = s.explain(err); s.client == nil { // a handler may still send
		return nil, err
	}
	s.end(streamEnd{err})
	if s.chain == nil {
		return nil, err
	}
	if <-s.chain.done; s.chain.err != nil {
		return nil, s.chain.err
	}
	return nil, err
}

// CloseSend ends this side's messages. It may be called again.
func (s *Stream) CloseSend() error {
	s.wire.CloseSend()
	return nil
}

// Close gives the stream up, and drops what is unread. The other methods then fail with [net.ErrClosed]. For a caller
// that cancels the handler, unless that has returned. It may be called again.
func (s *Stream) Close() error {
	s.end(streamEnd{fmt.Errorf("rpc: stream %s: %w", s.label, net.ErrClosed)})
	return nil
}

// explain returns the error for the user.
func (s *Stream) explain(err error) error {
	if err == nil {
		return nil
	}
	if end, ok := context.Cause(s.ctx).(streamEnd); ok && !errors.Is(err, ErrBufferExposed) { //nolint:errorlint // it is never wrapped
		return end.error
	}
	if err == io.EOF { //nolint:errorlint // only a clean end is bare
		return err
	}
	if _, ended := errors.AsType[*wire.Ended](err); ended && s.client != nil && s.client.Err() != nil {
		err = net.ErrClosed
	}
	if err = callError(err); errors.Is(err, io.EOF) {
		err = hidingError{err, io.EOF} // the end of a connection must not pass for the clean end of a stream
	}
	return fmt.Errorf("rpc: stream %s: %w", s.label, err)
}
