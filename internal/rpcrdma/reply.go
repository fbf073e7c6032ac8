package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs"
)

// AnswerLocked implements [rpcwire.ServeWire].
func (ch *ServerChannel) AnswerLocked(x *rpcwire.Exchange, reply *rpcwire.Reply) (write bool) {
	return ch.answerLocked(x.Outer.(*exchange), reply)
}

func (ch *ServerChannel) answerLocked(x *exchange, reply *rpcwire.Reply) (write bool) {
	h := &x.header
	h.Reads, h.Timeout, h.Proc = h.Reads[:0], 0, codec.ProcMsg
	switch {
	case x.Cancelled:
		ch.policy.fault(x, codec.FaultCancelled, nil)
	case reply == nil:
		ch.policy.fault(x, codec.FaultLost, nil)
	case reply.Fault != 0:
		ch.policy.fault(x, reply.Fault, reply.Stream)
	case ch.fitLocked(x, reply):
		return true
	}
	ch.outbox.Push(x)
	return false
}

// fitLocked chooses how reply travels, and reports whether that takes RDMA Writes. If not, the
// answer is complete.
func (ch *ServerChannel) fitLocked(x *exchange, reply *rpcwire.Reply) (write bool) {
	h, size := &x.header, x.header.Size()
	long, bulk := size+len(reply.Stream) > ch.sendLimit, len(reply.Data) > 0
	switch {
	case ch.backward && len(reply.Stream) > ch.replyLimit+codec.ReplyHeaderSize+rpcwire.PayloadSlack:
		ch.policy.fault(x, codec.FaultTooLarge, rpcwire.AppendText(nil, rpcwire.OverLimit("results", ch.replyLimit)))
	case ch.backward:
		x.body = reply.Stream
	case size > ch.sendLimit || bulk && len(h.Writes) == 0:
		ch.policy.fault(x, codec.FaultChunk, nil)
	case long && h.Reply.Size() < int64(len(reply.Stream)) || bulk && h.Writes[0].Size() < int64(len(reply.Data)):
		ch.policy.fault(x, codec.FaultRoom, nil)
		h.Detail[1] = uint32(len(reply.Data))
		if long {
			h.Detail[0] = uint32(len(reply.Stream))
		}
	case long:
		h.Proc = codec.ProcNoMsg
		return true
	case bulk:
		x.body = reply.Stream
		return true
	default:
		x.body = reply.Stream
		if size > codec.RDMAHeaderSize { // the chunks go back unused
			x.scatter(nil, nil)
		}
	}
	return false
}

// WriteLocked implements [rpcwire.ServeWire].
func (ch *ServerChannel) WriteLocked(asked *rpcwire.Exchange, reply *rpcwire.Reply) (moving bool) {
	x := asked.Outer.(*exchange)
	ch.mu.Unlock()
	x.err = ch.planWrites(x, reply)
	ch.mu.Lock()
	if x.err == nil && ch.beginLocked(x, writing) {
		return true
	}
	ch.FinishWriteLocked(asked)
	return false
}

// FinishWriteLocked implements [rpcwire.Mover].
func (ch *ServerChannel) FinishWriteLocked(asked *rpcwire.Exchange) {
	x := asked.Outer.(*exchange)
	switch err := ch.endLocked(x); {
	case ch.state == closed || ch.link.Err() != nil:
	case err == nil:
		x.recycle()
		return
	case x.Cancelled:
		ch.answerLocked(x, nil)
	default:
		if excuse := ch.excuse(x, "the call ran, and its reply cannot be sent", err); excuse != nil {
			ch.answerLocked(x, excuse)
		}
	}
	ch.PumpLocked()
}

func (ch *ServerChannel) planWrites(x *exchange, reply *rpcwire.Reply) (err error) {
	if x.arena = ch.holdArena(); x.arena == nil {
		return region.ErrStopped
	}
	claims := make([]region.Claim, 0, 2)
	bulk, long := len(reply.Data) > 0, x.header.Proc == codec.ProcNoMsg
	if bulk {
		claims = append(claims, region.Claim{Block: reply.DataBlock, Span: reply.Data})
	}
	switch {
	case long && reply.StreamBlock == nil: // only just too long
		if x.copied, err = x.arena.Get(len(reply.Stream), ch.session.Serial()); err != nil {
			return err
		}
		claims = append(claims, region.Claim{Block: x.copied, Span: append(x.copied.Bytes()[:0], reply.Stream...)})
	case long:
		claims = append(claims, region.Claim{Block: reply.StreamBlock, Span: reply.Stream})
	}
	if err := ch.pin(x, claims...); err != nil {
		return err
	}
	var data, stream *region.Claim
	if bulk {
		data = &x.claims[0]
	}
	if long {
		stream = &x.claims[len(claims)-1]
	}
	x.scatter(data, stream)
	return nil
}

// scatter lists the Writes that put data in the first Write chunk and stream in the Reply chunk,
// and sets every segment's length to what it gets. Either claim may be nil.
func (x *exchange) scatter(data, stream *region.Claim) {
	for _, chunk := range x.header.Writes {
		x.fillChunk(chunk, data)
		data = nil
	}
	x.fillChunk(x.header.Reply, stream)
}

func (x *exchange) fillChunk(chunk codec.Chunk, from *region.Claim) {
	var rest []byte
	if from != nil {
		rest = from.Span
	}
	for i := range chunk {
		n := int(min(int64(len(rest)), int64(chunk[i].Length)))
		chunk[i].Length = uint32(n)
		if n > 0 {
			x.transfer.wrs = appendRequests(x.transfer.wrs, verbs.OpWrite, rest[:n], from.Slab().LKey(), chunk[i])
		}
		rest = rest[n:]
	}
}
