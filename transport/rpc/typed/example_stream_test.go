package typed_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/typed"
)

func ExampleStreamProc() {
	// It takes a number, and the handler alone sends messages.
	countdown := typed.StreamProc[int32, struct{}, string]{Program: 0x20000001, Version: 1, Procedure: 3}
	var mux rpc.Mux
	countdown.Handle(&mux, func(_ context.Context, from int32, s *typed.Stream[string, struct{}]) error {
		for n := from; n > 0; n-- {
			if err := s.Send(fmt.Sprint(n, " to go")); err != nil {
				return err
			}
		}
		return nil
	})
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	server, err := rpc.NewServer(ln, &mux, nil)
	if err != nil {
		log.Panic(err)
	}
	defer server.Close()
	conn, err := net.Dial("tcp", server.URL())
	if err != nil {
		log.Panic(err)
	}
	client, err := rpc.NewClient(conn, nil)
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	s, err := countdown.Open(context.Background(), client, 2)
	if err != nil {
		log.Panic(err)
	}
	defer s.Close()
	for {
		line, err := s.Recv()
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Println(line)
	}
	// Output:
	// 2 to go
	// 1 to go
	// EOF
}
