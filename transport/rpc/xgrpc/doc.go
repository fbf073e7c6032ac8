// Package xgrpc runs the stubs of protoc-gen-go-grpc, unchanged, on package rpc. So a call outlives link
// failures, and its handler runs at most once.
//
//	var mux rpc.Mux
//	pb.RegisterStoreServer(xgrpc.NewServer(&mux), service)
//	server, err := rpc.Listen(":7000", &mux, nil)
//
//	client, err := rpc.Dial(ctx, "server:7000", nil)
//	store := pb.NewStoreClient(xgrpc.NewClient(client))
//
// Status codes, metadata, deadlines, peers, interceptors, stats handlers, codecs and compressors are grpc-go's own.
// Addresses, TLS and limits are those of [rpc.Config]. The wire is xprt's, so both ends must use this package.
// docs/grpc.md lists what differs from grpc-go.
package xgrpc
