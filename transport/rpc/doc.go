// Package rpc is an ONC RPC client and server (RFC 5531) on RPC-over-RDMA version 1 (RFC 8166),
// which is what Linux speaks for NFS over RDMA. It runs on the links of package transport, with the
// same addresses, and its calls survive link failures.
//
// A server registers a [Handler] for each [Proc] on a [Mux], and calls [Listen]. A client calls
// [Dial], and then [Client.Call] or [Client.Do] from any number of goroutines. Arguments and results
// are bytes; package typed makes them Go values.
//
// [Config].TLS encrypts the calls. [NewClient] and [NewServer] run the same service on any [net.Conn], as
// ONC RPC over TCP. A handler knows its client as a [Peer], and may call that back.
//
// Between two xprt peers a handler runs at most once for each call, and the caller gets that run's
// reply. Where that cannot be known, as after a restart of the server, the call fails with
// [ErrOutcomeUnknown]. With any other peer a call that was unanswered when its link failed runs again.
//
// Small calls are copied into a message. Bulk data moves by RDMA Read and Write: [Call].Data into
// the handler's [Request].Args, and what the handler passes to [Reply.WriteData] into [Call].Into.
// Nothing is copied if that memory is in a [Buffer], which [Register] makes of the user's own; a server
// uses one through [Mux.Place] and [Reply.Lend]. With [Peer.Export] a client reads and writes the server's
// memory with no handler at all.
//
// docs/rpc.md and docs/memory.md have the guarantees and the limits, and docs/rpc-wire.md the wire format.
package rpc
