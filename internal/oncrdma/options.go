// Package oncrdma is plain RPC-over-RDMA version 1, RFC 8166, for peers that are not xprt. It has no extensions, and
// calls go one way.
//
// Each call is straight-line code in one goroutine, which queues work requests on the link's channel and waits for them.
package oncrdma

import (
	"cmp"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

const (
	defaultCredits   = 64
	lowMemoryCredits = 16 // the default where pinned memory is scarce
	// spareReceives take what a peer sends beyond its credits, such as calls on a backchannel.
	spareReceives = 2
)

// Options are one side's settings for this wire.
type Options struct {
	Links         *resume.Config
	Credits       int // 0 for the default
	Inline        int
	ResendTimeout time.Duration // negative for none
}

// Service describes the links of this wire, whose associations get their protocol from start.
func (o *Options) Service(start func(*resume.Session) resume.Protocol) *resume.Foreign {
	return &resume.Foreign{
		Preamble:  codec.InlineSizes{Send: o.inline(), Recv: o.inline()}.Encode(),
		Shape:     o.shape(o.credits()),
		LowMemory: o.shape(cmp.Or(o.Credits, lowMemoryCredits)),
		Start:     start,
	}
}

func (o *Options) credits() int { return cmp.Or(o.Credits, defaultCredits) }

// inline returns the inline threshold, which must fit a link's buffers.
func (o *Options) inline() int {
	return min(o.Inline, cmp.Or(o.Links.BufferSize, o.Inline)/codec.MinInline*codec.MinInline)
}

func (o *Options) shape(credits int) link.Shape {
	depth := link.MinCredits
	for backedBy(depth) < credits {
		depth++
	}
	return link.Shape{
		RecvDepth: depth, RecvSize: o.inline(), RecvBatch: max(1, depth/8),
		SendDepth: cmp.Or(o.Links.SendDepth, max(lowMemoryCredits, credits)), SmallSendSize: o.inline(),
	}
}

// backedBy returns the calls that a receive queue backs. Up to a quarter of it may be waiting to be reposted, the
// message that is being handled included.
func backedBy(depth int) int { return depth - max(1, depth/4) - spareReceives }
