package rpcrdma

import (
	"encoding/binary"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
)

// A Proc names a procedure.
type Proc struct{ Program, Version, Procedure uint32 }

// A Call is one call as a [ClientChannel] sees it, through all its sendings.
type Call struct {
	Content
	Slot int // where it is among the client's unanswered calls
	XID  uint32

	header    codec.RDMAHeader // of the current sending
	room      chunkSizes       // that the server has asked for
	setbacks  int              // links dropped because its chunks could not be opened
	sentAt    time.Time        // kept for a foreign server only
	abandoned bool
	answer    codec.RDMAHeader
	body      []byte // what followed the answer's header
}

// Content is what a caller asks for. The fields are those of rpc.Call.
type Content struct {
	Proc                   Proc
	Head                   []byte // the RPC header, with any XID
	Args, Data, Into       []byte
	DataBuffer, IntoBuffer *region.Buffer // that hold Data and Into, or nil
	MaxResults             int
	Deadline               time.Time
}

// Reset readies a Call that was not abandoned for another use, and lets go of its caller's memory.
func (c *Call) Reset() {
	c.Content = Content{Head: c.Head[:0]}
	c.room, c.setbacks = chunkSizes{}, 0
}

// AbandonLocked lets go of the caller's memory. From now on the call is sent as an abandonment, and
// its answer is not kept.
func (c *Call) AbandonLocked() {
	c.abandoned, c.Content = true, Content{Proc: c.Proc}
}

// Abandoned reports whether AbandonLocked has been called.
func (c *Call) Abandoned() bool { return c.abandoned }

// appendMessage appends the RPC message. Without withData that ends at Data's length word.
func (c *Call) appendMessage(b []byte, xid uint32, withData bool) []byte {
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

// An Answer is what the server said to one sending of a call. Its slices are valid until the call
// is sent again or its chunks are freed.
type Answer struct {
	Faulty  bool // there is no RPC reply, but a Fault
	Fault   codec.Fault
	Detail  [2]uint32
	XID     uint32
	Message []byte // the RPC reply, or what explains the fault
	Data    []byte // the used part of the Write chunk; nil if none was offered
}

// ReadAnswer fills a zero Answer, and checks it against the chunks that were offered, if any.
func (c *Call) ReadAnswer(a *Answer, chunks *Chunks) error {
	h := &c.answer
	a.XID, a.Message = h.XID, c.body
	if h.Proc == codec.ProcError || h.Proc == codec.ProcOutcome {
		a.Faulty, a.Fault, a.Detail = true, h.Fault, h.Detail
		return nil
	}
	var into, long []byte
	if chunks != nil {
		into, long = chunks.into, chunks.reply
	}
	var written int64
	if len(h.Writes) > 0 {
		written = h.Writes[0].Size()
	}
	switch {
	case len(h.Reads) > 0 || len(h.Writes) > 1:
		return ProtocolError("a reply has chunks that were not offered")
	case written > int64(len(into)) || h.Reply.Size() > int64(len(long)):
		return ProtocolError("a reply has more in a chunk than was offered")
	case h.Proc == codec.ProcNoMsg:
		a.Message = long[:h.Reply.Size()]
	}
	a.Data = into[:written]
	return nil
}

// MakeRoom has later sendings offer a Reply and a Write chunk of at least these sizes.
func (c *Call) MakeRoom(reply, data int) {
	c.room.reply, c.room.into = max(c.room.reply, reply), max(c.room.into, data)
}
