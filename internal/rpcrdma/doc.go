// Package rpcrdma is RPC-over-RDMA on one link, at both ends: credits, inline thresholds, control
// messages, chunks and their transfers. What outlives a link is its user's, package rpc.
//
// A [ClientChannel] is an [rpcwire.CallWire], and a [ServerChannel] an [rpcwire.ServeWire]. A channel
// is made when a link is attached, and is closed for good when it fails.
//
// What differs between an xprt peer and a foreign one, which speaks RFC 8166 alone, is in a policy.
// Each end has one of each kind. docs/rpc-wire.md has the wire format.
package rpcrdma
