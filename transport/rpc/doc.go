// Package rpc carries calls, streams and callbacks on the Conns of package transport, with the same addresses, and so
// through link failures.
//
// A server registers a [Handler] for each [Proc] on a [Mux], and calls [Listen]. A client calls
// [Dial], and then [Client.Call], [Client.Do] or [Client.Open] from any number of goroutines. Arguments and results
// are bytes; package typed makes them Go values. A handler knows its client as a [Peer], and may call that back.
// A [Pool] is one client for many servers.
// [Config].TLS encrypts it all, and [NewClient] and [NewServer] run the same service on any [net.Conn].
//
// Between two xprt peers a handler runs at most once for each call, and the caller gets that run's
// reply. Where that cannot be known, as after a restart of the server, the call fails with [ErrOutcomeUnknown].
//
// Other peers get standard ONC RPC (RFC 5531): on RPC-over-RDMA version 1 (RFC 8166), which is what Linux speaks for
// NFS over RDMA, or with record marking on TCP. There any link failure leaves a call's outcome unknown.
//
// Large payloads move by RDMA Read: [Call].Data into the handler's [Request].Args, and what the handler passes to
// [Reply.WriteData] into [Call].Into. Nothing is copied if that memory is in a [Buffer], which [Register] makes of the
// user's own; a server uses one through [Mux.Place] and [Reply.Lend]. With [Peer.Export] a client reads and writes the
// server's memory with no handler at all.
//
// docs/rpc.md is a guide, docs/rpc-guarantees.md has the guarantees, and docs/limits.md the limits.
package rpc
