package rpc

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"go.uber.org/atomic"
)

// An Invoker makes a call, as [Client.Do] does.
type Invoker func(ctx context.Context, call *Call) error

// Middleware stands between a client's callers and the server. It may change call, and passes it to
// next any number of times: each is a call of its own. The caller gets call's results, and sees none
// of the other changes. The Metadata that call comes with is a copy, and is never nil.
//
// For a stream it has a goroutine of its own, and next returns when the stream has ended. So a time-out or a span
// covers all of it. Only a next that has failed to open the stream may be called again.
type Middleware func(ctx context.Context, call *Call, next Invoker) error

// Use adds middleware for the calls that start from now on. The first added is the outermost.
func (c *Client) Use(m Middleware) { c.middleware.add(m) }

// A chain is the middleware of a Client or a Pool. Readers take no lock.
type chain struct {
	mu   sync.Mutex
	list atomic.Pointer[[]Middleware]
}

func (c *chain) add(m Middleware) {
	if m == nil {
		panic("rpc: the Middleware is nil")
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.list.Store(new(append(slices.Clip(c.load()), m)))
}

func (c *chain) load() []Middleware {
	if list := c.list.Load(); list != nil {
		return *list
	}
	return nil
}

// through passes call along the chain to last. It keeps its own account of what was sent, since middleware may return the error of a
// retry, of another call, or of none.
func through(ctx context.Context, chain []Middleware, call *Call, last Invoker) error {
	var mayHaveRun atomic.Int32
	invoke := Invoker(func(ctx context.Context, call *Call) error {
		mayHaveRun.Inc()
		err := last(ctx, call)
		if errors.Is(err, ErrNotSent) {
			mayHaveRun.Dec()
		}
		return err
	})
	for _, m := range slices.Backward(chain) {
		next := invoke
		invoke = func(ctx context.Context, call *Call) error { return m(ctx, call, next) }
	}
	own := *call
	own.Metadata = make(map[string]string, len(call.Metadata))
	maps.Copy(own.Metadata, call.Metadata)
	if err := invoke(ctx, &own); err != nil {
		call.Results, call.ResultData = call.Results[:0], nil
		return markSent(err, mayHaveRun.Load() > 0)
	}
	call.Results, call.ResultData = own.Results, own.ResultData
	return nil
}
