package rpcwire

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
)

// A Service runs the calls that a [ServeWire] brings, for one peer.
type Service interface {
	// SlotCallLocked takes a call, a resend or an abandonment from an xprt peer, whose XID names
	// a slot. It must copy what it needs of inline. An error ends the wire.
	SlotCallLocked(x *Exchange, inline []byte) error
	// PlainCallLocked takes a call from a foreign client, which cannot be told from a resend.
	PlainCallLocked(x *Exchange, inline []byte)
	// NoticeLocked takes a notice about a call.
	NoticeLocked(n codec.Notice)
	// ExportLocked returns the open export that h names, or why there is none.
	ExportLocked(h codec.Handle) (*Export, codec.ExportStatus)
	// FenceLocked ends another of the peer's links. It returns what is closed when that has no keys left, or
	// nil if it has none.
	FenceLocked(id LinkID) <-chan struct{}
	// AnsweredLocked reports that the wire is done with x and its reply. An answer that is not final
	// asks the caller to come back with more room.
	AnsweredLocked(x *Exchange, final bool)
	// WaryLocked reports that nobody may be free to Wait on the wire, so it must look after itself.
	WaryLocked() bool
	// PolledLocked follows a batch of messages.
	PolledLocked()
	// TickLocked follows RequestTickLocked within a second.
	TickLocked()
	// DetachedLocked reports the wire's end.
	DetachedLocked()
}

// A ServeWire brings one peer's calls to a [Service], and carries their answers.
type ServeWire interface {
	Wire
	// RequestTickLocked asks for one TickLocked.
	RequestTickLocked()
	// LoadLocked fetches the rest of a call that starts with inline. It releases the lock meanwhile.
	LoadLocked(x *Exchange, inline []byte) Load
	// Block returns memory for a reply that is likely to be sent on this wire. The caller holds no lock.
	Block(n int) (*region.Block, error)
	// AnswerLocked answers x with reply, which is nil if it is no longer kept. It reports whether that
	// takes a call of WriteLocked, which needs reply until it has finished. If not, the answer is queued for
	// the next pump, and needs reply until AnsweredLocked or DetachedLocked.
	AnswerLocked(x *Exchange, reply *Reply) (write bool)
	// WriteLocked writes reply into the caller's memory, and answers. It releases the lock meanwhile. A [Mover]
	// may return with that under way.
	WriteLocked(x *Exchange, reply *Reply) (moving bool)
	// NotifyLocked passes a notice about a call to an xprt peer.
	NotifyLocked(n codec.Notice)
	// AnnounceClosingLocked tells the client that the server is closing. It reports whether the
	// client needs the wire still: to say goodbye, or for an answer on its way.
	AnnounceClosingLocked() (inUse bool)
}

// A Mover is a [ServeWire] whose device moves bulk data, so that no goroutine waits for that. When a load or
// a write returns as moving, it is queued for the next pump. The Service sets the exchange's Then before it
// releases the lock, and calls the Finish method after that has run. These release the lock meanwhile.
type Mover interface {
	// LandLocked is LoadLocked for an exchange with a DataSize: the data goes to into, which lies in b, and the
	// Message is inline alone.
	LandLocked(x *Exchange, inline, into []byte, b *region.Buffer) Load
	FinishLoadLocked(x *Exchange) Load
	FinishWriteLocked(x *Exchange)
}

// A Sequel is told, once, that the device has done with an exchange's data. It must not block.
type Sequel interface{ MovedLocked() }

// An Exchange is one message of a caller on one wire, up to its answer. A call that outlives its
// wire is answered in a later exchange. The Service has it until AnsweredLocked or DetachedLocked, and
// one that is moving until it has finished that.
type Exchange struct {
	XID       uint32
	Timeout   time.Duration // that the caller allows; 0 for no limit
	Footprint int64         // the memory that LoadLocked needs, which it may lower; 0 if all of the call has arrived
	DataSize  int64         // of the bulk data that ends the call, if that is all that a Mover has yet to fetch; else 0
	TakesData bool          // the caller has offered memory for a Reply's Data
	Cancelled bool          // the caller has given up, so its memory is not to be touched

	Then  Sequel // see Mover
	Slot  int    // for the Service's own use
	Outer any    // for the wire's: what it keeps the Exchange in
}

// Timeout converts the nanoseconds that a peer has stated.
func Timeout(ns uint64) time.Duration { return time.Duration(min(ns, 1<<62)) }

// A Load is the outcome of fetching a call. With none of its first three, the wire has failed.
type Load struct {
	Moving  bool             // see Mover
	Message []byte           // the whole RPC message
	Refusal *Reply           // the answer to a call that cannot run; it has no blocks
	Blocks  [2]*region.Block // for the caller to release, in any case; either may be nil
}

// A Reply is what a call came to: an RPC reply, or a fault.
type Reply struct {
	Fault       codec.Fault
	Stream      []byte        // the RPC reply without Data, or the text of a fault
	StreamBlock *region.Block // holds Stream, unless that is on the heap
	Data        []byte        // the bulk result
	DataBlock   *region.Block
}

// Refusal returns the answer to a call that cannot run.
func Refusal(fault codec.Fault, text string) *Reply {
	return &Reply{Fault: fault, Stream: AppendText(nil, text)}
}

// Failure returns the reply to a call that the server had no memory for.
func Failure(xid uint32, text string) *Reply {
	header := codec.ReplyHeader{XID: xid, Status: codec.SystemError}
	return &Reply{Stream: AppendText(header.Append(nil), text)}
}
