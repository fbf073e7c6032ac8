package typed_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

type Pair struct{ A, B int64 }

var Add = typed.Proc[Pair, int64]{Program: 0x20000001, Version: 1, Procedure: 1}

func Example() {
	var mux rpc.Mux
	Add.Handle(&mux, func(_ context.Context, p Pair) (int64, error) { return p.A + p.B, nil })
	server, err := rpc.Listen("127.0.0.1:0", &mux, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	client.Reconnect() // a link failure does not show
	fmt.Println(Add.Call(ctx, client, Pair{A: 40, B: 2}))
	// Output: 42 <nil>
}
