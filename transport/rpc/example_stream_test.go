package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/goxprt/xprt/transport/rpc"
)

func ExampleStream() {
	shout := rpc.Proc{Program: 0x20000001, Version: 1, Procedure: 1}
	var mux rpc.Mux
	mux.HandleStream(shout, func(_ context.Context, _ *rpc.Request, s *rpc.Stream) error {
		for {
			msg, err := s.Recv(nil)
			if errors.Is(err, io.EOF) {
				return nil // the caller has sent all
			} else if err != nil {
				return err
			}
			if err := s.Send(bytes.ToUpper(msg)); err != nil {
				return err
			}
		}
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

	s, err := client.Open(context.Background(), &rpc.Call{Proc: shout})
	if err != nil {
		log.Panic(err)
	}
	defer s.Close()
	go func() {
		for _, word := range []string{"one", "two"} {
			if s.Send([]byte(word)) != nil {
				return // Recv says why
			}
		}
		_ = s.CloseSend()
	}()
	for {
		msg, err := s.Recv(nil)
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Printf("%s\n", msg)
	}
	// Output:
	// ONE
	// TWO
	// EOF
}
