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
//
// # On the wire
//
// A unary method is in the program 0x2f677263, and every method is a stream in 0x2f677273. The version and the procedure
// are the upper and lower halves of the 64-bit FNV-1a hash of "/package.Service/Method", with the procedure's top bit set.
//
// A string is a varint of its length, and its bytes. Metadata is a varint of how many values it has, and a key and a value
// for each.
//
//   - A call's Data is the content subtype, the compressor's name and metadata; then, unless it opens a stream, the message.
//   - Its results are one opaque: header, trailer, message.
//   - A stream's message is 0 and a message; 1 and the header, before the server's first message; or 2 and the trailer,
//     after its last.
//   - A failure is an [rpc.Error] with the status's code and text. If there is more, the text stops at its first NUL or its
//     end, and these follow: a NUL, the rest of the text as a string, header, trailer, and a google.rpc.Status with the details.
package xgrpc
