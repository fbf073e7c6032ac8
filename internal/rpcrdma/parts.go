package rpcrdma

import (
	"encoding/binary"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// A splitter carries the long messages of a backward channel, which has no chunks, in parts. Each part
// but the last is answered before the next goes, so a callback still has one message in flight at most,
// and needs no more than its credit.
type splitter struct {
	ch      *channel
	limit   int                   // on a whole message from the peer
	expects func(xid uint32) bool // reports whether the peer may start one

	scratch  []byte            // where the channel puts a message together
	outgoing map[uint32][]byte // by XID, what is left to send once the peer asks
	incoming map[uint32]*assembly
	queue    fifo.Queue[part]
	header   codec.RDMAHeader // of the message being received
}

// A part is the rest of a message whose next part is due, or with no bytes a request for the peer's next.
type part struct {
	xid  uint32
	rest []byte
}

// An assembly is a message of which some parts have arrived.
type assembly struct {
	msg       []byte
	left      int
	abandoned bool // it is a call, and a cancellation has overtaken it
}

func newSplitter(ch *channel, maxPayload int, expects func(xid uint32) bool) *splitter {
	return &splitter{
		ch: ch, limit: maxPayload + rpcwire.CallOverhead + codec.RDMAHeaderSize + codec.TimeoutSize, expects: expects,
		outgoing: make(map[uint32][]byte), incoming: make(map[uint32]*assembly),
	}
}

// send adds msg, which was put together in scratch, or its first part.
func (s *splitter) send(batch *sendctx.Ring, msg []byte) {
	if len(msg) <= s.ch.sendLimit {
		s.scratch = msg
		s.ch.post(batch, append(batch.Stage(0)[:0], msg...))
		return
	}
	s.scratch = nil // msg may be in it
	s.add(batch, part{xid: binary.BigEndian.Uint32(msg), rest: msg})
}

func (s *splitter) due() bool {
	return s.ch.state != closed && s.queue.Len() > 0 && s.ch.borrower.maySend()
}

func (s *splitter) fill(batch *sendctx.Ring) (added bool) {
	for ; batch.Room() > 0 && s.due(); added = true {
		s.ch.borrower.spend()
		s.add(batch, s.queue.Pop())
	}
	return added
}

func (s *splitter) add(batch *sendctx.Ring, p part) {
	h := codec.RDMAHeader{XID: p.xid, Version: codec.RDMAVersion, Credits: s.ch.creditWord(), Proc: codec.ProcPart}
	if len(p.rest) == 0 {
		h.Proc = codec.ProcMore
		s.ch.post(batch, h.Append(batch.Stage(0)[:0]))
		return
	}
	msg := h.Append(batch.Stage(0)[:0])
	n := min(len(p.rest), s.ch.sendLimit-len(msg)-4)
	if n < len(p.rest) {
		s.outgoing[p.xid] = p.rest[n:]
	}
	msg = binary.BigEndian.AppendUint32(msg, uint32(len(p.rest)-n))
	s.ch.post(batch, append(msg, p.rest[:n]...))
}

// receive returns the message for the channel: msg itself, one that it completes, or nil.
func (s *splitter) receive(msg []byte) ([]byte, error) {
	h := &s.header
	body, err := h.Parse(msg)
	switch {
	case err != nil:
		return nil, err
	case h.Proc == codec.ProcPart:
		return s.assemble(h.XID, body)
	case h.Proc != codec.ProcMore:
		return msg, nil
	}
	rest, ok := s.outgoing[h.XID]
	if !ok {
		return nil, rpcwire.ProtocolError("it asks for more of %#x, which has none", h.XID)
	}
	delete(s.outgoing, h.XID)
	s.queue.Push(part{xid: h.XID, rest: rest})
	return nil, nil
}

func (s *splitter) assemble(xid uint32, body []byte) ([]byte, error) {
	if len(body) <= 4 {
		return nil, rpcwire.ProtocolError("a part of %#x is empty", xid)
	}
	left, data := int64(binary.BigEndian.Uint32(body)), body[4:]
	a, size := s.incoming[xid], left+int64(len(data))
	switch {
	case s.queue.Len() > 2*s.ch.backed:
		return nil, rpcwire.ProtocolError("it sends parts without waiting to be asked")
	case a != nil && size != int64(a.left):
		return nil, rpcwire.ProtocolError("the parts of %#x do not add up", xid)
	case a == nil && (size > int64(s.limit) || len(s.incoming) >= s.ch.backed || !s.expects(xid)):
		return nil, rpcwire.ProtocolError("a message of %d bytes for %#x is over the limit or out of turn", size, xid)
	case a == nil:
		a = new(assembly)
		s.incoming[xid] = a
	}
	a.msg, a.left = append(a.msg, data...), int(left)
	if left > 0 {
		s.queue.Push(part{xid: xid})
		return nil, nil
	}
	delete(s.incoming, xid)
	if a.abandoned {
		h := codec.RDMAHeader{XID: xid, Version: codec.RDMAVersion, Proc: codec.ProcAbandon}
		return h.Append(nil), nil
	}
	return a.msg, nil
}

// heed keeps a call whose parts are still coming from running, if n cancels it.
func (s *splitter) heed(n codec.Notice) {
	if a := s.incoming[n.XID]; a != nil && (n.Kind == codec.NoticeCancel || n.Kind == codec.NoticeDeadline) {
		a.abandoned = true
	}
}
