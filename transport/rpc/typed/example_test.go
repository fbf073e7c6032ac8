package typed_test

import (
	"context"
	"encoding/json"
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

// JSON is a Codec. One for protobuf is the same, with proto.Marshal(v.(proto.Message)) and
// proto.Unmarshal(data, v.(proto.Message)).
type JSON struct{}

func (JSON) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (JSON) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

func ExampleCodec() {
	divide := typed.Proc[*Pair, float64]{Program: 0x20000001, Version: 1, Procedure: 2, Name: "Divide", Codec: JSON{}}
	var mux rpc.Mux
	divide.Handle(&mux, func(_ context.Context, p *Pair) (float64, error) {
		if p.B == 0 {
			return 0, &rpc.Error{Code: 1, Message: "division by zero"}
		}
		return float64(p.A) / float64(p.B), nil
	})
	server, err := rpc.Listen("mem://codec", &mux, nil)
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

	fmt.Println(divide.Call(ctx, client, &Pair{A: 3, B: 2}))
	fmt.Println(divide.Call(ctx, client, &Pair{A: 3}))
	// Output:
	// 1.5 <nil>
	// 0 rpc: call Divide: error 1: "division by zero"
}

// The server calls its client back, here to tell it of a change.
func ExampleProc_CallPeer() {
	subscribe := typed.Proc[string, struct{}]{Program: 0x20000001, Version: 1, Procedure: 3}
	changed := typed.Proc[string, bool]{Program: 0x40000001, Version: 1, Procedure: 1}

	subscribers := make(chan *rpc.Peer, 1)
	var mux rpc.Mux
	subscribe.Handle(&mux, func(ctx context.Context, _ string) (struct{}, error) {
		subscribers <- typed.Request(ctx).Peer
		return struct{}{}, nil
	})
	server, err := rpc.Listen("mem://callbacks", &mux, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	var callbacks rpc.Mux
	changed.Handle(&callbacks, func(_ context.Context, key string) (bool, error) {
		fmt.Println("the client forgets", key)
		return true, nil
	})
	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), &rpc.Config{Callbacks: &callbacks})
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	if _, err := subscribe.Call(ctx, client, "color"); err != nil {
		log.Panic(err)
	}
	fmt.Println(changed.CallPeer(ctx, <-subscribers, "color"))
	// Output:
	// the client forgets color
	// true <nil>
}
