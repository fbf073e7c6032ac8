// Package rpcrdma is RPC-over-RDMA on one link, at both ends: credits, inline thresholds, control
// messages, chunks and their transfers. What outlives a link is its user's, package rpc.
//
// A [ClientChannel] sends a [Caller]'s calls, and a [ServerChannel] brings calls to a [Service]. A
// channel is made when a link is attached and is closed for good when it fails, so whatever comes
// late finds it closed. It has no lock of its own: its user's mutex guards it, and methods whose
// names end in Locked, in both directions, run under that.
//
// What differs between an xprt peer and a foreign one, which speaks RFC 8166 alone, is in a policy.
// Each end has one of each kind. docs/rpc.md has the wire format.
package rpcrdma
