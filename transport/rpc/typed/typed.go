// Package typed gives the procedures of package rpc Go values for arguments and results.
//
// A value arrives whole, or the call fails with an error that names the field. If the fault is in the
// type, of the arguments or of the results, nothing is sent and no handler runs.
//
// Values are encoded in XDR (RFC 4506):
//
//	bool, floats, string      the same
//	int64, uint64             hyper
//	other integers            32 bits; an int or uint that needs more is refused
//	[]byte, [N]byte           opaque
//	slice, array              array
//	map                       array of pairs
//	pointer                   optional data
//	struct                    its fields, embedded ones too; struct{} is void
//	time.Time                 string in RFC 3339: the instant and the zone's offset, but not its name
//
// A nil slice or map is the same as an empty one, and what two pointers share arrives as two copies.
// The Enum, Union and Sized of github.com/stellar/go-xdr/xdr3 apply, and its tags xdrmaxsize and
// xdropaque. A field with the tag `xdr:"-"` is left out.
//
// Any other type, such as a struct with an unexported field, travels as opaque data if it has
// MarshalBinary, GobEncode or MarshalText, tried in that order, and the method that undoes it. So do
// netip.Addr, big.Int and url.URL. A method that an embedded field has too does not count. The rest,
// with interfaces, channels and functions, are refused.
//
// A [Codec] replaces XDR and these rules.
//
// It is a package of its own so that programs which encode for themselves link no XDR module.
package typed

import (
	"cmp"
	"context"
	"fmt"
	"reflect"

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

// checkTypes comes before a call, so that none runs whose results cannot come back.
func (p Proc[A, R]) checkTypes() error {
	return cmp.Or(checkType[A](p.Codec, "arguments"), checkType[R](p.Codec, "results"))
}

func checkType[T any](c Codec, what string) error {
	if c != nil {
		return nil
	}
	if _, err := formOf(reflect.TypeFor[T]()); err != nil {
		return fmt.Errorf("encode the %s: %w", what, err)
	}
	return nil
}

// takeArgs decodes a copy of the arguments, and releases their memory.
func takeArgs[A any](c Codec, req *rpc.Request) (A, error) {
	req.Release()
	args, err := unmarshal[A](c, req.Args)
	if err != nil {
		return args, fmt.Errorf("%w: %w", rpc.ErrGarbageArgs, err)
	}
	return args, nil
}

func notSent(name string, proc rpc.Proc, cause error) error {
	return fmt.Errorf("rpc: call %s: %w: %w", cmp.Or(name, proc.String()), rpc.ErrNotSent, cause)
}

type requestKey struct{}

// Handle registers f as the procedure's handler. Arguments that are not exactly an A are refused
// with [rpc.ErrGarbageArgs]. f's errors are treated as an [rpc.Handler]'s. args is a copy, which f
// may keep.
func (p Proc[A, R]) Handle(mux *rpc.Mux, f func(ctx context.Context, args A) (R, error)) {
	if p.Name != "" {
		mux.Name(p.Proc(), p.Name)
	}
	refusal := p.checkTypes()
	mux.Handle(p.Proc(), func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
		if refusal != nil {
			return refusal
		}
		args, err := takeArgs[A](p.Codec, req)
		if err != nil {
			return err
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

// Call calls the procedure, as [rpc.Client.Do] and [rpc.Pool.Do] do.
func (p Proc[A, R]) Call(ctx context.Context, c rpc.Caller, args A) (R, error) {
	return p.call(ctx, c, args)
}

// CallPeer makes a callback, as [rpc.Peer.Do] does.
func (p Proc[A, R]) CallPeer(ctx context.Context, peer *rpc.Peer, args A) (R, error) {
	return p.call(ctx, peer, args)
}

// A doer is an rpc.Caller or an *rpc.Peer.
type doer interface {
	Do(ctx context.Context, call *rpc.Call) error
}

// do keeps call on the stack for the library's own types. Behind an interface it would cost an allocation.
func do(ctx context.Context, d doer, call *rpc.Call) error {
	switch d := d.(type) {
	case *rpc.Client:
		return d.Do(ctx, call)
	case *rpc.Pool:
		return d.Do(ctx, call)
	case *rpc.Peer:
		return d.Do(ctx, call)
	}
	own := *call
	err := d.Do(ctx, &own)
	call.Results = own.Results
	return err
}

func (p Proc[A, R]) call(ctx context.Context, d doer, args A) (R, error) {
	var none R
	if err := p.checkTypes(); err != nil {
		return none, notSent(p.Name, p.Proc(), err)
	}
	in, out := bytebufferpool.Get(), bytebufferpool.Get()
	defer bytebufferpool.Put(in)
	defer bytebufferpool.Put(out)
	if err := marshal(p.Codec, in, args); err != nil {
		return none, notSent(p.Name, p.Proc(), fmt.Errorf("encode the arguments: %w", err))
	}
	call := rpc.Call{
		Proc: p.Proc(), Name: p.Name, Args: in.B, Results: out.B,
		Idempotent: p.Idempotent, NoWait: p.NoWait, MaxResults: p.MaxResults,
	}
	if err := do(ctx, d, &call); err != nil {
		return none, err
	}
	out.B = call.Results
	results, err := unmarshal[R](p.Codec, call.Results)
	if err != nil {
		return none, fmt.Errorf("rpc: call %s ran, but its results are not a %T: %w", p.label(), none, err)
	}
	return results, nil
}
