package xgrpc_test

import (
	"context"
	"fmt"

	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/goxprt/xprt/transport/rpc"
	"github.com/goxprt/xprt/transport/rpc/xgrpc"
)

// grpc-go's health service, with its generated code, answers through a link failure.
func Example() {
	var mux rpc.Mux
	pb.RegisterHealthServer(xgrpc.NewServer(&mux), health.NewServer())
	server, err := rpc.Listen("mem://health", &mux, nil)
	if err != nil {
		panic(err)
	}
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, server.URL(), nil)
	if err != nil {
		panic(err)
	}
	defer client.Close()
	stub := pb.NewHealthClient(xgrpc.NewClient(client))

	client.Reconnect()
	reply, err := stub.Check(ctx, &pb.HealthCheckRequest{})
	fmt.Println(reply.GetStatus(), err)
	_, err = stub.Check(ctx, &pb.HealthCheckRequest{Service: "other"})
	fmt.Println(err)
	// Output:
	// SERVING <nil>
	// rpc error: code = NotFound desc = unknown service
}
