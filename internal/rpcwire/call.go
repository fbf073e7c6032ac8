package rpcwire

import (
	"context"
	"encoding/binary"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
)

// CancelGrace is how long a cancelled call or access on a Buffer waits for the server or the device to be done
// with it. Fencing memory that is in use costs the link.
const CancelGrace = 100 * time.Millisecond

// A Caller has the calls that a [CallWire] sends.
type Caller interface {
	// CorkedLocked reports whether to put sending off, because more calls are about to come.
	CorkedLocked() bool
	// FlushLocked sends what others have left to be sent, on all the caller's wires. It may release the lock meanwhile.
	FlushLocked()
	// WaitingLocked returns any call that waits to be sent, or nil.
	WaitingLocked() *Call
	// NextLocked returns the call to send now, or nil. From then on it counts as sent.
	NextLocked() *Call
	// NewXIDLocked returns an XID for a call to a foreign server.
	NewXIDLocked() uint32
	// AnsweredLocked reports a call's answer. One that is not final asks for more room.
	AnsweredLocked(call *Call, final bool)
	// NoticeLocked takes a notice from the server.
	NoticeLocked(n codec.Notice)
	// RetiredLocked reports that the server has acknowledged a [codec.NoticeRetire].
	RetiredLocked(id LinkID)
	// DetachedLocked reports the wire's end.
	DetachedLocked(how Ending)
}

// An Ending says how a [CallWire] ended.
type Ending uint8

// Endings.
const (
	Failed  Ending = iota // a call may be to blame
	Dropped               // by this side, or for no fault of a call
	Refused               // the server has discarded all that was sent on it
)

// A CallWire carries a [Caller]'s calls.
type CallWire interface {
	Wire
	// Connected reports whether a call could leave now, as far as is known.
	Connected() bool
	// SpareCreditsLocked returns how many more calls could be sent now.
	SpareCreditsLocked() int
	// PrepareLocked readies a call for one sending. It may release the lock to make a loan, which the
	// caller must revoke and free whatever else it returns. With neither ready nor an error, ctx or
	// the wire has ended.
	PrepareLocked(ctx context.Context, call *Call) (loan Loan, ready bool, err error)
	// AccessLocked makes an access without the server's help, or fails with ErrNoKey, ErrWireEnded, a
	// *DeniedError or any other cause. It releases the lock meanwhile. When it returns, the device has done with
	// the caller's memory, or that is quarantined.
	AccessLocked(ctx context.Context, a *Access) error
	// FenceLocked returns nil once no write that was posted on another link, which has ended here, can land. Else it
	// fails with ErrWireEnded or ctx's error. It releases the lock meanwhile.
	FenceLocked(ctx context.Context, id LinkID) error
	// NotifyLocked passes a notice to the server, if it can be told.
	NotifyLocked(n codec.Notice)
}

// A Loan is the memory that one sending of a call opens to the server. Its user holds no lock.
type Loan interface {
	// Direct reports whether the server can reach the caller's own memory.
	Direct() bool
	// Revoke cuts the server off from that, once the call is answered or its wire has gone.
	Revoke(ctx context.Context)
	// RevokeUnanswered is Revoke for a call that the server may still be working on.
	RevokeUnanswered(ctx context.Context)
	// Free follows the answer or the wire's end, when nothing more is to be read from the loan.
	Free()
}

// NoLoan is the [Loan] of a call that is only copied.
type NoLoan struct{}

// Direct implements [Loan].
func (NoLoan) Direct() bool { return false }

// Revoke implements [Loan].
func (NoLoan) Revoke(context.Context) {}

// RevokeUnanswered implements [Loan].
func (NoLoan) RevokeUnanswered(context.Context) {}

// Free implements [Loan].
func (NoLoan) Free() {}

// A Proc names a procedure.
type Proc struct{ Program, Version, Procedure uint32 }

// A Call is one call as a [CallWire] sees it, through all its sendings.
type Call struct {
	Content
	Slot   int // where it is among the caller's unanswered calls
	XID    uint32
	Answer Answer // set before AnsweredLocked, unless the call is abandoned

	abandoned bool
	copied    []byte // see Keep
}

// Content is what a caller asks for, as in rpc.Call, and what its sendings have found out.
type Content struct {
	Proc                   Proc
	Head                   []byte // all that precedes Args, with any XID; they end on a multiple of 4
	Args, Data, Into       []byte
	DataBuffer, IntoBuffer *region.Buffer // that hold Data and Into, or nil
	MaxResults             int
	Deadline               time.Time

	Loan                Loan // of the current sending, for the wire's own use
	ReplyRoom, DataRoom int  // that the server has asked for
	Setbacks            int  // wires dropped because a loan could not be made
}

// An Answer is what the server said to one sending of a call. Its slices are valid until the call
// is sent again or its loan is freed.
type Answer struct {
	Err     error // it breaks the protocol
	Faulty  bool  // there is no RPC reply, but a Fault
	Fault   codec.Fault
	Detail  [2]uint32
	XID     uint32
	Message []byte      // the RPC reply, or what explains the fault
	Data    []byte      // the bulk result; nil unless it travelled apart
	Long    *LongAnswer // holds those two, or nil
}

// A LongAnswer is memory for a large answer that is not in a loan. It is reused once its call is Reset.
type LongAnswer struct{ Bytes []byte }

var longAnswers = sync.Pool{New: func() any { return new(LongAnswer) }}

// NewLongAnswer returns one that is empty.
func NewLongAnswer() *LongAnswer { return longAnswers.Get().(*LongAnswer) }

// Reset readies a Call that was not abandoned for another use, and lets go of its caller's memory.
func (c *Call) Reset() {
	if long := c.Answer.Long; long != nil {
		long.Bytes = long.Bytes[:0]
		longAnswers.Put(long)
	}
	c.Content, c.Answer = Content{}, Answer{}
}

// AbandonLocked lets go of the caller's memory. From now on the call is sent as an abandonment, and
// its answer is not kept.
func (c *Call) AbandonLocked() {
	c.abandoned, c.Content = true, Content{Proc: c.Proc}
}

// Abandoned reports whether AbandonLocked has been called.
func (c *Call) Abandoned() bool { return c.abandoned }

// Keep returns a copy of a short answer, in memory that serves one call after another.
func (c *Call) Keep(answer []byte) []byte {
	c.copied = append(c.copied[:0], answer...)
	return c.copied
}

// Size returns the length of the whole RPC message.
func (c *Call) Size() int {
	size := len(c.Head) + len(c.Args)
	if c.Data != nil {
		size += 4 + len(c.Data) + codec.Pad(len(c.Data))
	}
	return size
}

// Volume estimates the bytes that one sending and its answer put on a wire.
func (c *Call) Volume() int {
	return c.Size() + max(len(c.Into), c.DataRoom) + max(c.MaxResults, c.ReplyRoom)
}

// Timeout returns the nanoseconds until the deadline, at least 1; or 0 if there is none.
func (c *Call) Timeout() uint64 {
	if c.Deadline.IsZero() {
		return 0
	}
	return uint64(max(1, time.Until(c.Deadline)))
}

// AppendMessage appends the RPC message. Without withData that ends at Data's length word.
func (c *Call) AppendMessage(b []byte, xid uint32, withData bool) []byte {
	b = binary.BigEndian.AppendUint32(b, xid)
	b = append(append(b, c.Head[4:]...), c.Args...)
	switch {
	case c.Data == nil:
		return b
	case withData:
		return codec.AppendOpaque(b, c.Data)
	}
	return binary.BigEndian.AppendUint32(b, uint32(len(c.Data)))
}
