package rpc_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goxprt/xprt/transport/rpc"
)

// A Pool goes on with the servers that are left.
func ExamplePool() {
	whoami := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	serve := func(name string) *rpc.Server {
		var mux rpc.Mux
		mux.Handle(whoami, func(_ context.Context, _ *rpc.Request, reply *rpc.Reply) error {
			_, err := fmt.Fprint(reply, name)
			return err
		})
		server, err := rpc.Listen("mem://"+name, &mux, nil)
		if err != nil {
			log.Panic(err)
		}
		return server
	}
	pool, err := rpc.NewPool([]string{"mem://blue", "mem://green"}, nil)
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()

	ctx := context.Background()
	for _, name := range []string{"blue", "green"} {
		server := serve(name)
		results, err := pool.Call(ctx, whoami, nil)
		fmt.Println(string(results), err)
		if err := server.Shutdown(ctx); err != nil {
			log.Panic(err)
		}
	}
	// Output:
	// blue <nil>
	// green <nil>
}
