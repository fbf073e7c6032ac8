package main

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/goxprt/xprt/transport"
)

// gRPC needs only a listener and a dialer. Its calls do not notice when a link fails.
func Example_grpc() {
	ln, err := transport.Listen("127.0.0.1:0", nil) // RDMA where the address has it, else TCP
	if err != nil {
		log.Fatal(err)
	}
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(ln) }()
	defer server.Stop()

	client, err := grpc.NewClient("passthrough:///"+ln.URL(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			return transport.Dial(ctx, addr, nil)
		}))
	if err != nil {
		log.Panic(err)
	}
	defer client.Close()

	reply, err := healthpb.NewHealthClient(client).Check(context.Background(), &healthpb.HealthCheckRequest{})
	fmt.Println(reply.GetStatus(), err)
	// Output: SERVING <nil>
}
