package xgrpc

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc"

	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/transport/rpc"
)

var unaryDesc grpc.StreamDesc

// A unaryCall is used again, with the memory of its results, whose size nobody knows beforehand.
type unaryCall struct {
	clientCall
	call    rpc.Call
	exposed bool // the server may still reach the call's memory
}

var freeCalls = sync.Pool{New: func() any { return new(unaryCall) }}

// call is the [grpc.UnaryInvoker] behind the interceptors.
func (c *client) call(ctx context.Context, name string, req, reply any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
	u := freeCalls.Get().(*unaryCall)
	u.client, u.ctx, u.name, u.opts = c, ctx, name, opts
	err := u.roundTrip(req, reply)
	u.finish(err)
	u.free()
	return err
}

// free does not let small replies keep large memory alive.
func (u *unaryCall) free() {
	const small = 64 << 10
	if u.exposed {
		return
	}
	wire.PutBuffer(u.call.Data)
	results := u.call.Results
	if cap(results) > max(small, 4*len(results)) {
		results = nil
	}
	*u = unaryCall{call: rpc.Call{Results: results[:0]}}
	freeCalls.Put(u)
}

func (u *unaryCall) roundTrip(req, reply any) error {
	head, err := u.begin(make([]byte, 0, 128), &unaryDesc)
	if err != nil {
		return err
	}
	request, size, err := u.format.encode(head, req)
	if err != nil {
		return err
	}
	m, call := methodNamed(u.name), &u.call
	call.Proc, call.Name, call.Data = procOf(callProgram, m.hash), u.name, request
	call.Idempotent, call.NoWait = u.idempotent || m.idempotent, u.waitPolicy == noWait
	if u.watchesServer() {
		var first sync.Once
		call.OnSend = func(server *rpc.Peer) error {
			err := u.onSend(server)
			if err == nil {
				first.Do(func() { u.client.observers.sent(u.ctx, atClient, req, size) })
			}
			return err
		}
	}
	err = u.client.caller.Do(u.ctx, call)
	for err != nil && u.again(err) {
		err = u.client.caller.Do(u.ctx, call)
	}
	if err != nil {
		u.exposed = errors.Is(err, rpc.ErrBufferExposed)
		return u.explain(err)
	}
	return u.takeReply(call.Results, reply)
}

func (c *clientCall) takeReply(results []byte, reply any) error {
	results, _, err := rpc.Opaque(results)
	if err != nil {
		return errMalformed
	}
	p := parser{rest: results}
	header, trailer := p.metadata(), p.metadata()
	if p.err != nil {
		return p.err
	}
	c.takeHeader(header)
	err = c.decode(p.rest, reply)
	c.takeTrailer(trailer)
	return err
}

func (c *clientCall) decode(b []byte, m any) error {
	size, err := c.format.decode(b, m)
	if err == nil {
		c.client.observers.received(c.ctx, atClient, m, size)
	}
	return err
}
