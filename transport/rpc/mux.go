package rpc

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
)

// A Handler serves one call: it reads req, writes the results to reply and returns nil. If it
// returns an error or panics, what it wrote is discarded and that call alone fails; see
// [ErrProgramUnavailable], [VersionError] and [AuthError] for the errors that choose a status.
//
// Handlers run concurrently. ctx has the deadline of an xprt caller. It ends when that caller gives
// up, when the client is gone for good, when the server is closed, and when the handler returns;
// not when a link to an xprt client fails.
//
// After the return ctx stays ended, reply's methods fail, and req has empty Args. None of them ever
// comes to stand for another call. A slice of [Request].Args or from [Reply.Alloc] must not be kept.
type Handler func(ctx context.Context, req *Request, reply *Reply) error

// A Request is a call as its handler sees it.
type Request struct {
	Proc
	// Args is all the arguments in XDR, however they travelled. [Opaque] finds bulk data in it.
	//
	// It is emptied when the handler returns, so copy what must last longer. A kept slice of
	// arguments that came inline is overwritten by the same client's later calls. Larger ones lie
	// in memory that goes on to serve any client and is later unmapped: using a kept slice of those
	// reads or corrupts other clients' data, or crashes the program.
	Args []byte
	// Auth is the caller's credential, or nil for AUTH_NONE.
	Auth *AuthSys
	// XID is the same in a call and in its resends.
	XID uint32
	// Remote is the client's address on the link that brought the call.
	Remote net.Addr
}

// A Mux is the handlers and middleware of a server. The zero Mux is empty and ready to use. Fill it
// from one goroutine; [Listen] takes a copy.
type Mux struct {
	handlers   map[Proc]Handler
	middleware []func(Handler) Handler
}

// Handle registers the handler of a procedure. It panics if h is nil or the procedure has one. A
// version of a program that has any handler answers procedure 0 without one.
func (m *Mux) Handle(proc Proc, h Handler) {
	if h == nil || m.handlers[proc] != nil {
		panic(fmt.Sprintf("rpc: the handler of %v is nil, or is the second", proc))
	}
	if m.handlers == nil {
		m.handlers = make(map[Proc]Handler)
	}
	m.handlers[proc] = h
}

// Use adds middleware, which sees every call, those to unknown procedures too. The first added is
// the outermost.
func (m *Mux) Use(middleware func(next Handler) Handler) {
	m.middleware = append(m.middleware, middleware)
}

// handler returns the whole Mux as it is now.
func (m *Mux) handler() Handler {
	handlers := maps.Clone(m.handlers)
	versions := make(map[uint32][]uint32)
	for proc := range handlers {
		if !slices.Contains(versions[proc.Program], proc.Version) {
			versions[proc.Program] = append(versions[proc.Program], proc.Version)
		}
	}
	h := Handler(func(ctx context.Context, req *Request, reply *Reply) error {
		if h := handlers[req.Proc]; h != nil {
			return h(ctx, req, reply)
		}
		switch have := versions[req.Program]; {
		case have == nil:
			return ErrProgramUnavailable
		case !slices.Contains(have, req.Version):
			return &VersionError{Layer: LayerProgram, Low: slices.Min(have), High: slices.Max(have)}
		case req.Procedure != 0:
			return ErrProcedureUnavailable
		}
		return nil
	})
	for _, wrap := range slices.Backward(m.middleware) {
		h = wrap(h)
	}
	return h
}
