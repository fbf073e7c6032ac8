package rpcstream

import (
	"context"
	"encoding/binary"
	"errors"
	"math"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A callHalf is the [rpcwire.CallWire] of a stream.
type callHalf struct {
	*Stream
	caller    rpcwire.Caller
	slots     int
	sent      map[uint32]*rpcwire.Call // by XID, until they are answered
	announced map[uint32]bool          // those that wait for a grant
	granted   fifo.Queue[*rpcwire.Call]
	bodyWent  bool // since the last new call
	tail      tail
}

// OpenCalls returns the wire for a caller that has the given number of slots.
func (s *Stream) OpenCalls(caller rpcwire.Caller, slots int) rpcwire.CallWire {
	s.calls = &callHalf{
		Stream: s, caller: caller, slots: slots,
		sent: make(map[uint32]*rpcwire.Call), announced: make(map[uint32]bool),
	}
	return s.calls
}

func (c *callHalf) SpareCreditsLocked() int { return c.slots - len(c.sent) }

func (*callHalf) PrepareLocked(context.Context, *rpcwire.Call) (rpcwire.Loan, bool, error) {
	return rpcwire.NoLoan{}, true, nil
}

func (*callHalf) AccessLocked(context.Context, *rpcwire.Access) error { return rpcwire.ErrNoKey }

// FenceLocked has nothing to do: a stream has no keys.
func (*callHalf) FenceLocked(context.Context, rpcwire.LinkID) error { return nil }

func (c *callHalf) NotifyLocked(n codec.Notice) {
	switch {
	case n.Kind == codec.NoticeBye:
		c.failLocked(nil)
	case n.Kind == codec.NoticeRelease: // nothing is resent on a stream, so no reply is kept
	case c.Foreign: // it grants no credits and may never answer, so the slot need not wait
		c.answerLocked(c.sent[n.XID])
	default:
		c.tail.letGoOf(c.sent[n.XID])
		// If the call has only been announced, the notice stands for its body.
		delete(c.announced, n.XID)
		fifo.Remove(&c.granted, c.sent[n.XID])
		c.noticeLocked(n)
	}
}

func (c *callHalf) dueLocked() bool {
	return c.tail.pending() || c.granted.Len() > 0 || c.caller.WaitingLocked() != nil
}

// addLocked adds a record, or a piece of one, to b if there is one, and reports whether there was.
func (c *callHalf) addLocked(b *batch) bool {
	if c.tail.pending() {
		c.tail.addTo(b)
		return true
	}
	var call *rpcwire.Call
	if c.granted.Len() == 0 || c.bodyWent { // bodies and new calls take turns, so that neither starves
		call = c.caller.NextLocked()
	}
	c.bodyWent = call == nil
	var h codec.RecordHeader
	switch {
	case call != nil:
		c.sent[call.XID] = call
		h = codec.RecordHeader{Kind: codec.RecordCall, XID: call.XID, Timeout: call.Timeout()}
		if call.Into != nil {
			h.Code = codec.CodeTakesData
		}
	case c.granted.Len() > 0:
		call = c.granted.Pop()
		h = codec.RecordHeader{Kind: codec.RecordBody, XID: call.XID}
	default:
		return false
	}
	size := call.Size()
	if !c.Foreign && h.Kind == codec.RecordCall && size > codec.MaxUnannounced {
		h.Kind, h.Size = codec.RecordAnnounce, uint32(size)
		c.announced[call.XID] = true
		c.startRecord(b, h, 0)
		return true
	}
	c.startRecord(b, h, size)
	b.bytes = call.AppendMessage(b.bytes, call.XID, false)
	c.tail.begin(call)
	c.tail.addTo(b)
	return true
}

// takeLocked takes a short record that is not a reply.
func (c *callHalf) takeLocked(h codec.RecordHeader, body []byte) error {
	switch h.Kind {
	case codec.RecordNotice:
		c.caller.NoticeLocked(codec.Notice{Kind: codec.NoticeKind(h.Code), XID: h.XID})
	case codec.RecordGrant:
		if c.announced[h.XID] { // else the call has been given up
			delete(c.announced, h.XID)
			c.granted.Push(c.sent[h.XID])
			c.PumpLocked()
		}
	case codec.RecordOutcome:
		if codec.Fault(h.Code) == codec.FaultRoom {
			return rpcwire.ProtocolError("it asks for chunks on a stream")
		}
		return c.deliverLocked(rpcwire.Answer{XID: h.XID, Faulty: true, Fault: codec.Fault(h.Code), Message: body}, 0, nil)
	}
	return nil
}

// takePlain takes a foreign server's record, and drops it unless a call waits for it.
func (c *callHalf) takePlain() error {
	if len(c.head) < 8 || codec.IsCall(c.head) {
		return c.in.skip()
	}
	return c.takeReply(codec.RecordHeader{XID: binary.BigEndian.Uint32(c.head)}, c.head)
}

// takeReply reads the rest of a reply that starts with msg.
func (c *callHalf) takeReply(h codec.RecordHeader, msg []byte) (err error) {
	if call, front := c.landing(h, len(msg)); call != nil {
		return c.land(call, msg[:front], msg[front:])
	}
	var long *rpcwire.LongAnswer
	if !c.in.ended() {
		long = rpcwire.NewLongAnswer()
		msg, err = c.in.appendUpTo(append(long.Bytes, msg...), math.MaxInt)
		long.Bytes = msg
	}
	switch {
	case errors.Is(err, errOversize):
		return c.refuse(h.XID, err)
	case err != nil:
		return err
	case int64(h.Size) > int64(len(msg)):
		return rpcwire.ProtocolError("a reply of %d bytes has a bulk result of %d", len(msg), h.Size)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.traffic.Received += uint64(c.in.size)
	return c.deliverLocked(rpcwire.Answer{XID: h.XID, Message: msg}, int(h.Size), long)
}

// refuse fails a call whose reply is over the limit, and drops the rest of that.
func (c *callHalf) refuse(xid uint32, oversize error) error {
	text := rpcwire.AppendText(nil, oversize.Error())
	c.mu.Lock()
	err := c.deliverLocked(rpcwire.Answer{XID: xid, Faulty: true, Fault: codec.FaultTooLarge, Message: text}, 0, nil)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return c.in.skip()
}

// deliverLocked answers a call with a message that ends in bulk bytes of data. The call takes over long,
// which holds that; or if that is nil, gets a copy.
func (c *callHalf) deliverLocked(answer rpcwire.Answer, bulk int, long *rpcwire.LongAnswer) error {
	call := c.sent[answer.XID]
	switch {
	case call == nil && c.Foreign:
		return nil
	case call == nil:
		return rpcwire.ProtocolError("no call waits for a reply with the XID %#x", answer.XID)
	case !call.Abandoned():
		answer.Long = long
		if long == nil {
			answer.Message = call.Keep(answer.Message)
		}
		if end := len(answer.Message) - bulk; !c.Foreign && call.Into != nil {
			answer.Message, answer.Data = answer.Message[:end], answer.Message[end:]
		}
		call.Answer = answer
	}
	c.answerLocked(call)
	return nil
}

func (c *callHalf) answerLocked(call *rpcwire.Call) {
	c.tail.letGoOf(call)
	delete(c.sent, call.XID)
	delete(c.announced, call.XID)
	fifo.Remove(&c.granted, call)
	c.caller.AnsweredLocked(call, true)
}
