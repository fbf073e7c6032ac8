package rpc

import (
	"context"
	"fmt"
)

// A Caller makes calls: a [*Client] or a [*Pool].
type Caller interface {
	Do(ctx context.Context, call *Call) error
	Open(ctx context.Context, call *Call) (*Stream, error)
}

// A Call is one call for [Client.Do]. It may be used again once Do has returned.
type Call struct {
	Proc
	// Name, if not empty, stands for the procedure's numbers in errors. It is not sent.
	Name string
	// Args is the arguments. Between xprt peers they are any bytes. Other servers take only XDR, whose length is a
	// multiple of 4.
	Args []byte
	// Data, if not nil, is a last argument of the type opaque<>, without length word or padding.
	// If it is large, the server fetches it when it has the room.
	Data []byte
	// Into, if not nil, takes the bulk result: what an xprt handler passes to [Reply.WriteData]. Results then has only
	// the length word of that opaque, unless the server speaks plain ONC RPC on TCP: that leaves it all in Results.
	// After an error the content of Into is undefined. It must not overlap Args or Data, which may be sent again.
	Into []byte
	// Idempotent says that the call may run more than once. It is then sent again, up to 8 times, where another
	// would fail with [ErrOutcomeUnknown].
	Idempotent bool
	// NoWait fails the call with [ErrNotSent] if there is no link to send it on, or the server is
	// shutting down. Once it has been sent, it waits for a new link like any other.
	NoWait bool
	// Metadata reaches the handler as [Request].Metadata: at most 8 KiB of keys and values. It is
	// left out if the server is not xprt.
	Metadata map[string]string
	// Auth, if not nil, replaces [Config].Auth.
	Auth *AuthSys
	// MaxResults is the most that Results can be. An RPC-over-RDMA server that is not xprt must be told that if it
	// is near [Config].Inline or over. No other server needs it.
	MaxResults int
	// OnSend, if not nil, is told the server before each attempt to send the call. An error fails the call.
	OnSend func(server *Peer) error

	// Results is set to the results. Its capacity is used if it is enough.
	Results []byte
	// ResultData is set to the bulk result if Into is not nil: the start of Into, or a new slice
	// if an xprt server had more than fits there.
	ResultData []byte

	streaming bool
}

// Streaming tells a client's [Middleware] whether the call is from [Client.Open].
func (call *Call) Streaming() bool { return call.streaming }

// Call calls proc with args and returns the results. It is [Client.Do] without the options.
func (c *Client) Call(ctx context.Context, proc Proc, args []byte) ([]byte, error) {
	call := Call{Proc: proc, Args: args}
	if err := c.Do(ctx, &call); err != nil {
		return nil, err
	}
	return call.Results, nil
}

// Do makes a call and waits for its reply, through link failures too. Any number of goroutines may
// call it at once. When it returns, for whatever reason, neither the client nor the server can
// touch the call's memory any more, unless its error matches [ErrBufferExposed].
//
// When ctx ends, Do returns an error that matches ctx.Err(), and the call may or may not have run.
// An xprt server passes the deadline and the cancellation on to the handler.
func (c *Client) Do(ctx context.Context, call *Call) error {
	if chain := c.middleware.load(); chain != nil {
		return through(ctx, chain, call, c.call)
	}
	return c.call(ctx, call)
}

// label returns what errors call the procedure.
func (call *Call) label() string {
	if call.Name != "" {
		return call.Name
	}
	return call.String()
}

// fail empties the call's results, and returns the error for its caller.
func (call *Call) fail(cause error, sent bool) error {
	call.Results, call.ResultData = call.Results[:0], nil
	return markSent(fmt.Errorf("rpc: call %s: %w", call.label(), cause), sent)
}
