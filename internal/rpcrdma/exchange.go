package rpcrdma

import (
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// noSlot marks an exchange that the channel answers without its Service.
const noSlot = -1

// An exchange is an [rpcwire.Exchange] with its chunks.
type exchange struct {
	rpcwire.Exchange
	header   codec.RDMAHeader // the call's, and then the answer's
	body     []byte           // follows the answer's header
	phase    phase
	claims   [2]region.Claim
	transfer transfer
}

// A phase says why a worker waits for an exchange to leave the outbox.
type phase uint8

const (
	idle    phase = iota // none does
	reading              // for its Reads
	writing              // for its Writes and its answer
)

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

func newExchange() *exchange {
	x := exchanges.Get().(*exchange)
	x.Exchange = rpcwire.Exchange{Slot: noSlot, Outer: x}
	return x
}

func (x *exchange) recycle() {
	x.body = nil
	exchanges.Put(x)
}

// describe fills in what the Service needs to know of a parsed header, and returns the part of the call
// that is in body, which followed it.
func (x *exchange) describe(body []byte) (inline []byte) {
	h := &x.header
	if h.Proc != codec.ProcNoMsg {
		inline = body
	}
	x.XID, x.Timeout = h.XID, rpcwire.Timeout(h.Timeout)
	x.TakesData = len(h.Writes) > 0 && len(h.Writes[0]) > 0
	x.Cancelled = h.Proc == codec.ProcAbandon
	if len(h.Reads) > 0 {
		x.Footprint, x.DataSize = x.footprint(len(inline)), x.dataSize(inline)
	}
	return inline
}
