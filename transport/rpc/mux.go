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
// [Error], [ErrProgramUnavailable], [VersionError] and [AuthError] for the errors that choose a status.
//
// Handlers run concurrently. ctx has the deadline of an xprt caller. It ends when that caller gives
// up, when the client is gone for good, when the server is closed, and when the handler returns;
// not when a link to an xprt client fails.
//
// Make calls and callbacks under ctx. They are then one level of nesting deeper, with credits and memory of their own,
// and cannot deadlock with the calls that wait for them. Under another context they can.
//
// After the return ctx stays ended, and reply's methods fail. None of the three ever comes to stand for another call.
type Handler func(ctx context.Context, req *Request, reply *Reply) error

// A Request is a call as its handler sees it.
type Request struct {
	Proc
	// Name is what [Mux.Name] has given the procedure, if anything.
	Name string
	// Args is all the arguments, however they travelled. [Opaque] finds bulk data in it.
	// It may be kept, unless [Request.Release] has been called.
	Args []byte
	// Data is the [Call]'s Data where a [Placer] has put it. Args is then the Call's Args alone. Without a
	// Placer it is nil, and so it is in middleware.
	Data []byte
	// Auth is the caller's credential, or nil for AUTH_NONE.
	Auth *AuthSys
	// XID tells the call from others in progress on its connection. A client that is not xprt keeps it in a resend.
	XID uint32
	// Remote is the client's address when the call began.
	Remote net.Addr
	// Peer is the client. It is the same in all that client's calls, across reconnects.
	Peer *Peer
	// Metadata is the [Call]'s, or nil if it had none. It may be kept.
	Metadata map[string]string

	call      *invocation
	streaming bool
}

// Streaming reports whether the call is from [Client.Open].
func (r *Request) Streaming() bool { return r.streaming }

// Release says that the handler, and the middleware around it, will keep nothing of Args or Data once they have
// returned, nor of what [Reply.Alloc] has given them so far. Until then they may use that memory, and reply from
// it. Once the reply has been sent it serves other calls, which is faster than leaving it to the collector. After the
// return Release does nothing.
func (r *Request) Release() {
	if v := r.call.lockIfOpen(); v != nil {
		defer v.mu.Unlock()
		v.released = true
		v.in.Release()
	}
}

// label returns what logs call the procedure.
func (r *Request) label() string {
	if r.Name != "" {
		return r.Name
	}
	return r.String()
}

// A Mux is the handlers and middleware of a server. The zero Mux is empty and ready to use. Fill it
// from one goroutine; [Listen] takes a copy.
type Mux struct {
	handlers   map[Proc]procedure
	placers    map[Proc]Placer
	names      map[Proc]string
	middleware []func(Handler) Handler
	hooks      hooks
}

// Handle registers the handler of a procedure. It panics if h is nil or the procedure has one. A
// version of a program that has any handler answers procedure 0 without one.
func (m *Mux) Handle(proc Proc, h Handler) { m.register(proc, procedure{handler: h}) }

// A procedure is a handler of calls, or of streams.
type procedure struct {
	handler Handler
	streams bool
}

// serve is the end of a call's way through the middleware.
func (p procedure) serve(ctx context.Context, req *Request, reply *Reply) error {
	v := reply.call
	switch {
	case p.streams && !req.streaming:
		return fmt.Errorf("%w: it has a stream; call it with Client.Open", ErrProcedureUnavailable)
	case !p.streams && req.streaming:
		return fmt.Errorf("%w: it has no stream; call it with Client.Do", ErrProcedureUnavailable)
	case v != nil && v.placing != nil:
		if err := v.land(ctx, req); err != nil {
			return err
		}
	}
	return p.handler(ctx, req, reply)
}

func (m *Mux) register(proc Proc, p procedure) {
	if p.handler == nil || m.handlers[proc].handler != nil {
		panic(fmt.Sprintf("rpc: the handler of %v is nil, or is the second", proc))
	}
	if m.handlers == nil {
		m.handlers = make(map[Proc]procedure)
	}
	m.handlers[proc] = p
}

// Place registers the Placer of a procedure. It panics if p is nil or the procedure has one.
//
// The Placer runs after the middleware, and before the data is fetched, unless that is small and has come with the
// call. It does not run for a call without Data. A client that is not xprt shows its Data only by sending it as one
// Read chunk that ends the call. Any other call of such a client gets [ErrGarbageArgs].
func (m *Mux) Place(proc Proc, p Placer) {
	if p == nil || m.placers[proc] != nil {
		panic(fmt.Sprintf("rpc: the Placer of %v is nil, or is the second", proc))
	}
	if m.placers == nil {
		m.placers = make(map[Proc]Placer)
	}
	m.placers[proc] = p
}

// Use adds middleware, which sees every call, those to unknown procedures too. The first added is
// the outermost.
func (m *Mux) Use(middleware func(next Handler) Handler) {
	m.middleware = append(m.middleware, middleware)
}

// Name gives a procedure a name, for logs and for [Request].Name.
func (m *Mux) Name(proc Proc, name string) {
	if m.names == nil {
		m.names = make(map[Proc]string)
	}
	m.names[proc] = name
}

// Admit sets the function that judges each new client, once, before any of its calls runs. It has a
// goroutine of its own, and may take its time. An error or a panic refuses the client: [Dial] fails
// with the error's text, and the calls of a client that is not xprt are denied.
func (m *Mux) Admit(admit func(*Peer) error) { m.hooks.admit = admit }

// OnLeave sets the function that runs once for each admitted client, when it has gone for good and
// its handlers have returned. [Server.Shutdown] waits for it.
func (m *Mux) OnLeave(leave func(*Peer)) { m.hooks.leave = leave }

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
		if p, ok := handlers[req.Proc]; ok {
			return p.serve(ctx, req, reply)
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
	if len(m.names) == 0 {
		return h
	}
	names := maps.Clone(m.names)
	return func(ctx context.Context, req *Request, reply *Reply) error {
		req.Name = names[req.Proc]
		return h(ctx, req, reply)
	}
}
