package rpcrdma

import (
	"cmp"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

const (
	// readDepth is how many RDMA Reads either side has in progress on a link, if the device allows: one
	// for each call of the default credits.
	readDepth = 64
	// controlReceives are kept on each side for the peer's control message and for the answer to
	// this side's.
	controlReceives = 2
	// sharedSendDepth keeps a link on an SRQ cheap: its send buffers are most of what it pins.
	sharedSendDepth = 8
)

// Links describes links that back credits calls, or leanCredits where pinned memory is scarce, and
// callbacks too if that is set. A sendDepth of 0 means the default.
func Links(credits, leanCredits, inline, sendDepth int, callbacks bool) resume.Service {
	backs := func(depth int) int {
		if !callbacks {
			return grant(depth)
		}
		forward, _ := split(grant(depth))
		return forward
	}
	shape := func(credits int) link.Shape {
		depth := 4
		for backs(depth) < credits {
			depth++
		}
		return link.Shape{
			RecvDepth: depth, RecvSize: inline, RecvBatch: max(1, depth/8),
			SendDepth: cmp.Or(sendDepth, max(16, credits)), CellSize: inline,
			SharedSendDepth: cmp.Or(sendDepth, sharedSendDepth),
		}
	}
	return resume.Service{
		ID: codec.ServiceRPC, ReadDepth: readDepth, Shape: shape(credits), Lean: shape(leanCredits),
		Spreads:  true,
		Preamble: func(s link.Shape) [8]byte { return codec.InlineSizes{Send: s.CellSize, Recv: s.RecvSize}.Encode() },
	}
}

// grant returns the calls that a receive queue backs. Up to a quarter of it may be waiting to be
// reposted, the message that is being handled included.
func grant(depth int) int { return depth - max(1, depth/4) - controlReceives }

// split divides a grant between calls and callbacks, which have control messages of their own.
func split(grant int) (forward, backward int) {
	grant -= controlReceives
	backward = max(2, grant/8)
	return grant - backward, backward
}
