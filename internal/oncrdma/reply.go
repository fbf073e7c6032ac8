package oncrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
)

// reply sends the call's outcome: the bulk result to the first Write chunk, and the rest inline or to the Reply chunk.
func (c *call) reply() {
	s, ch, h := c.server, &c.server.channel, &c.header
	h.Proc, h.Reads = codec.ProcMsg, nil
	head := c.ReplyHeader(make([]byte, 0, codec.ReplyHeaderSize))
	stream, size, bulk := append([][]byte{head}, c.Result.Parts...), len(head)+c.Result.Size, c.Result.Data

	inline, long := size, 0
	if h.Size()+size > ch.sendLimit {
		h.Proc, inline, long = codec.ProcNoMsg, 0, size
	}
	fits := h.Size() <= ch.sendLimit && trim(h.Reply, long)
	for i, rest := 0, len(bulk); i < len(h.Writes); i, rest = i+1, 0 {
		fits = fits && trim(h.Writes[i], rest)
	}
	if !fits {
		s.answer(ch.fault(h))
		return
	}
	if c.chargeBlock(s.ctx, max(toCopy(bulk), long), quota.Outbound) != nil { // the link has gone
		return
	}
	msg := ch.header(h, inline)
	if long == 0 {
		for _, part := range stream {
			msg = append(msg, part...)
		}
	}
	c.Claim.Depart(len(bulk) + size)
	switch { // a push that fails has ended the link
	case len(bulk)+long == 0:
		s.answer(msg)
	case long == 0:
		_ = c.push([][]byte{bulk}, len(bulk), h.Writes[0], msg)
	case len(bulk) == 0 || c.push([][]byte{bulk}, len(bulk), h.Writes[0], nil) == nil:
		_ = c.push(stream, size, h.Reply, msg)
	}
}

// trim sets the length of each segment to what it gets of n bytes, and reports whether they fit.
func trim(chunk codec.Chunk, n int) bool {
	for i := range chunk {
		chunk[i].Length = uint32(min(int64(n), int64(chunk[i].Length)))
		n -= int(chunk[i].Length)
	}
	return n == 0
}

// answer sends a call's last message.
func (s *Server) answer(msg []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.answerLocked(msg)
	s.channel.sender.PumpLocked()
}

func (s *Server) answerLocked(msg []byte) {
	s.unanswered--
	s.channel.sendLocked(msg, nil)
}
