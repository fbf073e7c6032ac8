// Package typed gives the procedures of package rpc Go values for arguments and results.
//
// Values are encoded in XDR (RFC 4506) by github.com/stellar/go-xdr/xdr3, which documents the
// mapping. In short: integers, floats, bool, string, []byte, slices, arrays, maps and structs of
// them, with a pointer for an optional value and struct{} for void. int and uint are 32 bits on the
// wire, and a value that needs more is refused. Unexported fields are left out.
//
// It is a package of its own so that programs which encode for themselves do not link that module.
package typed

import (
	"context"
	"fmt"

	"github.com/valyala/bytebufferpool"

	"github.com/goxprt/xprt/transport/rpc"
)

// A Proc is a procedure that takes an A and returns an R. Declare it once, for server and client.
type Proc[A, R any] struct {
	Program, Version, Procedure uint32
	// Idempotent is as in [rpc.Call].
	Idempotent bool
	// MaxResults is as in [rpc.Call]: only a server that is not xprt needs it.
	MaxResults int
}

// Proc returns the procedure's numbers.
func (p Proc[A, R]) Proc() rpc.Proc {
	return rpc.Proc{Program: p.Program, Version: p.Version, Procedure: p.Procedure}
}

type requestKey struct{}

// Handle registers f as the procedure's handler. Arguments that are not exactly an A are refused
// with [rpc.ErrGarbageArgs]. f's errors are treated as an [rpc.Handler]'s. args is a copy, which f
// may keep.
func (p Proc[A, R]) Handle(mux *rpc.Mux, f func(ctx context.Context, args A) (R, error)) {
	mux.Handle(p.Proc(), func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		args, err := decode[A](req.Args)
		if err != nil {
			return fmt.Errorf("%w: %w", rpc.ErrGarbageArgs, err)
		}
		results, err := f(context.WithValue(ctx, requestKey{}, req), args)
		if err != nil {
			return err
		}
		if err := encode(reply, results); err != nil {
			return fmt.Errorf("encode the results: %w", err)
		}
		return nil
	})
}

// Request returns the call that ctx belongs to, with its credential and the client's address, or nil
// if ctx is not a typed handler's. Once the handler has returned, its Args are empty.
func Request(ctx context.Context) *rpc.Request {
	req, _ := ctx.Value(requestKey{}).(*rpc.Request)
	return req
}

// Call calls the procedure, as [rpc.Client.Do] does.
func (p Proc[A, R]) Call(ctx context.Context, c *rpc.Client, args A) (R, error) {
	var none R
	in, out := bytebufferpool.Get(), bytebufferpool.Get()
	defer bytebufferpool.Put(in)
	defer bytebufferpool.Put(out)
	if err := encode(in, args); err != nil {
		return none, fmt.Errorf("rpc: call %v: encode the arguments: %w", p.Proc(), err)
	}
	call := rpc.Call{Proc: p.Proc(), Args: in.B, Results: out.B, Idempotent: p.Idempotent, MaxResults: p.MaxResults}
	if err := c.Do(ctx, &call); err != nil {
		return none, err
	}
	out.B = call.Results
	results, err := decode[R](call.Results)
	if err != nil {
		return none, fmt.Errorf("rpc: call %v ran, but its results are not a %T: %w", p.Proc(), none, err)
	}
	return results, nil
}
