package rpc

import (
	"context"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcrdma"
)

// A clientWire carries a client's calls on one link. [rpcrdma.ClientChannel] documents the methods.
type clientWire interface {
	Link() *link.Link
	PumpLocked()
	SpareCreditsLocked() int
	PrepareLocked(ctx context.Context, call *rpcrdma.Call) (chunks *rpcrdma.Chunks, ready bool, err error)
	NotifyLocked(n codec.Notice)
}

// A serverWire carries one client's calls and their answers on one link. [rpcrdma.ServerChannel]
// documents the methods.
type serverWire interface {
	PumpLocked()
	LoadLocked(x *rpcrdma.Exchange, inline []byte) rpcrdma.Load
	Block(n int) (*region.Block, error)
	AnswerLocked(x *rpcrdma.Exchange, reply *rpcrdma.Reply) (write bool)
	WriteLocked(x *rpcrdma.Exchange, reply *rpcrdma.Reply)
	AnnounceClosingLocked() (inUse bool)
}
