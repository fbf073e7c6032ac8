package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/goxprt/xprt/transport/rpc"
)

// Bulk data goes from a Buffer to the handler, and from the handler into a Buffer.
func Example() {
	shout := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.Handle(shout, func(_ context.Context, req *rpc.Request, reply *rpc.Reply) error {
		in, _, err := rpc.Opaque(req.Args)
		if err != nil {
			return err
		}
		out, err := reply.Alloc(len(in))
		if err != nil {
			return err
		}
		for i, c := range in {
			out[i] = c &^ ' '
		}
		return reply.WriteData(out)
	})
	server, err := rpc.Listen("127.0.0.1:0", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()
	buffer, err := rpc.NewBuffer(1 << 20)
	if err != nil {
		log.Panic(err)
	}
	defer buffer.Close()

	call := rpc.Call{Proc: shout, Data: buffer.Bytes()[:1<<19], Into: buffer.Bytes()[1<<19:]}
	copy(call.Data, bytes.Repeat([]byte("rdma"), 1<<17))
	if err := client.Do(ctx, &call); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%d bytes: %s...\n", len(call.ResultData), call.ResultData[:8])
	// Output: 524288 bytes: RDMARDMA...
}

func ExampleMux_Use() {
	ping := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.Handle(ping, func(context.Context, *rpc.Request, *rpc.Reply) error { return nil })
	mux.Use(func(next rpc.Handler) rpc.Handler {
		return func(ctx context.Context, req *rpc.Request, reply *rpc.Reply) error {
			if req.Auth == nil {
				return rpc.AuthTooWeak
			}
			return next(ctx, req, reply)
		}
	})
	server, err := rpc.Listen("mem://middleware", &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	fmt.Println(errors.Is(client.Do(ctx, &rpc.Call{Proc: ping}), rpc.AuthTooWeak))
	fmt.Println(client.Do(ctx, &rpc.Call{Proc: ping, Auth: &rpc.AuthSys{UID: 1000, GID: 1000}}))
	// Output:
	// true
	// <nil>
}
