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
	header codec.RDMAHeader // the call's, and then the answer's
	body   []byte           // follows the answer's header

	// Of a load or a write.
	transfer transfer
	phase    phase
	queued   bool           // it is in the outbox for that
	arena    *region.Arena  // held while claims are pinned
	claims   []region.Claim // in room
	room     [2]region.Claim
	load     rpcwire.Load        // what it comes to if the Reads succeed
	later    []codec.ReadSegment // to be fetched after those
	copied   *region.Block       // holds a reply that was on the heap
	err      error               // why it did not begin
}

// A phase says what the device is doing for an exchange.
type phase uint8

const (
	idle    phase = iota // nothing
	reading              // its Reads
	writing              // its Writes and its answer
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

// settledLocked passes x on, once the device has done with it and it has left the outbox.
func (x *exchange) settledLocked() {
	if !x.queued && x.transfer.outstanding == 0 {
		then := x.Then
		x.Then = nil
		then.MovedLocked()
	}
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
