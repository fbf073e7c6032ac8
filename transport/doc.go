// Package transport provides a [net.Conn] over RDMA that survives link failures.
//
// A [Conn] runs on one link at a time: an RDMA queue pair, or its software stand-in over TCP or in
// memory. When the link fails, the dialer connects another and both sides send again what the other
// lacks. Every byte arrives once and in order, or the Conn ends with an error that says why.
//
// # Addresses
//
//	host:port          RDMA where it works, else TCP; a listener serves both
//	rdma://host:port   RDMA only
//	tcp://host:port    the software device over TCP
//	mem://name         the software device within this process
//
// A dialer's address may end in "?source=192.0.2.1", "?device=mlx5_0" or both, joined by "&". That replaces
// [Config].Source and Device for its paths.
//
// Hosts and ports are written as for package net. Both ends must be xprt: tcp:// is not a plain TCP
// stream. Nothing is encrypted or authenticated; wrap the Conn in crypto/tls for that.
package transport
