package rpcrdma

import (
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
)

// noSlot marks an exchange that the channel answers without its Service.
const noSlot = -1

// An Exchange is one message of a client on one link, up to its answer. A call that outlives its
// link is answered in a later exchange. The Service has it until AnsweredLocked or DetachedLocked.
type Exchange struct {
	Slot      int  // set by the Service, for its own use
	Cancelled bool // the client has given up, so its chunks are not to be touched

	header   codec.RDMAHeader // the call's, and then the answer's
	body     []byte           // follows the answer's header
	phase    phase
	transfer transfer
}

// A phase says why a worker waits for an exchange to leave the outbox.
type phase uint8

const (
	idle    phase = iota // none does
	reading              // for its Reads
	writing              // for its Writes and its answer
)

var exchanges = sync.Pool{New: func() any { return new(Exchange) }}

func newExchange() *Exchange {
	x := exchanges.Get().(*Exchange)
	x.Slot = noSlot
	return x
}

func (x *Exchange) recycle() {
	x.body, x.Cancelled = nil, false
	exchanges.Put(x)
}

// XID returns the XID of the call.
func (x *Exchange) XID() uint32 { return x.header.XID }

// Timeout returns the time that the caller allows, or 0 for no limit.
func (x *Exchange) Timeout() time.Duration { return time.Duration(min(x.header.Timeout, 1<<62)) }

// Partial reports whether some of the call must be fetched with LoadLocked.
func (x *Exchange) Partial() bool { return len(x.header.Reads) > 0 }

// TakesData reports whether the caller has offered memory for a [Reply]'s Data.
func (x *Exchange) TakesData() bool { return len(x.header.Writes) > 0 && len(x.header.Writes[0]) > 0 }

// inline returns the part of the call that is in body, which followed the header.
func (x *Exchange) inline(body []byte) []byte {
	if x.header.Proc == codec.ProcNoMsg {
		return nil
	}
	return body
}
