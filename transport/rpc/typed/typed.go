// Package typed gives the procedures of package rpc Go values for arguments and results.
//
// Values are encoded in XDR (RFC 4506) by github.com/stellar/go-xdr/xdr3, which documents the
// mapping. In short: integers, floats, bool, string, []byte, slices, arrays, maps and structs of
// them, with a pointer for an optional value and struct{} for void. int and uint are 32 bits on the
// wire, and a value that needs more is refused. Unexported fields are left out.
//
// A [Codec] replaces XDR.
//
// It is a package of its own so that programs which encode for themselves do not link that module.
package typed

import (
	"cmp"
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
	// Name, if not empty, stands for the numbers in logs and errors.
	Name string
	// NoWait is as in [rpc.Call].
	NoWait bool
	// Codec encodes the arguments and the results. The default is XDR.
	Codec Codec
}

// Proc returns the procedure's numbers.
func (p Proc[A, R]) Proc() rpc.Proc {
	return rpc.Proc{Program: p.Program, Version: p.Version, Procedure: p.Procedure}
}

func (p Proc[A, R]) label() string { return cmp.Or(p.Name, p.Proc().String()) }

type requestKey struct{}

// Handle registers f as the procedure's handler. Arguments that are not exactly an A are refused
// with [rpc.ErrGarbageArgs]. f's errors are treated as an [rpc.Handler]'s. args is a copy, which f
// may keep.
func (p Proc[A, R]) Handle(mux *rpc.Mux, f func(ctx context.Context, args A) (R, error)) {
	if p.Name != "" {
		mux.Name(p.Proc(), p.Name)
	}
	mux.Handle(p.Proc(), func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		args, err := unmarshal[A](p.Codec, req.Args)
		if err != nil {
			return fmt.Errorf("%w: %w", rpc.ErrGarbageArgs, err)
		}
		results, err := f(context.WithValue(ctx, requestKey{}, req), args)
		if err != nil {
			return err
		}
		if err := marshal(p.Codec, reply, results); err != nil {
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
	return p.call(ctx, c, nil, args)
}

// CallPeer makes a callback, as [rpc.Peer.Do] does.
func (p Proc[A, R]) CallPeer(ctx context.Context, peer *rpc.Peer, args A) (R, error) {
	return p.call(ctx, nil, peer, args)
}

// call calls c, or peer if that is nil. Behind an interface, the rpc.Call would cost an allocation.
func (p Proc[A, R]) call(ctx context.Context, c *rpc.Client, peer *rpc.Peer, args A) (R, error) {
	var none R
	in, out := bytebufferpool.Get(), bytebufferpool.Get()
	defer bytebufferpool.Put(in)
	defer bytebufferpool.Put(out)
	if err := marshal(p.Codec, in, args); err != nil {
		return none, fmt.Errorf("rpc: call %s: %w: encode the arguments: %w", p.label(), rpc.ErrNotSent, err)
	}
	call := rpc.Call{
		Proc: p.Proc(), Name: p.Name, Args: in.B, Results: out.B,
		Idempotent: p.Idempotent, NoWait: p.NoWait, MaxResults: p.MaxResults,
	}
	var err error
	if c != nil {
		err = c.Do(ctx, &call)
	} else {
		err = peer.Do(ctx, &call)
	}
	if err != nil {
		return none, err
	}
	out.B = call.Results
	results, err := unmarshal[R](p.Codec, call.Results)
	if err != nil {
		return none, fmt.Errorf("rpc: call %s ran, but its results are not a %T: %w", p.label(), none, err)
	}
	return results, nil
}
