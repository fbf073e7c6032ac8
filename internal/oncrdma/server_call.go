package oncrdma

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/wire"
)

// firstFetch is how much of a long call is fetched at once. It holds any RPC header, and all of a call that has
// only just missed the least inline size.
const firstFetch = 2 * codec.MinInline

// A call is one call on a server, and the [wire.Body] of its own Incoming.
type call struct {
	wire.Incoming
	server *Server
	header codec.RDMAHeader // the call's, and then the answer's

	base       []byte      // the message without its chunks: what came inline, or at position zero
	atZero     codec.Chunk // holds the base of a long call; until Load, only its start has been fetched
	baseGiven  bool        // the handler has seen base, so only Reset may reuse it
	chunks     []readChunk // the Read chunks that belong in base, in order
	size       int         // the size of the message with those chunks
	headerSize int         // the size of its RPC header
}

// A readChunk is the segments of a Read list that have one position.
type readChunk struct {
	position int64
	segments codec.Chunk
}

// serve runs the call from its Read list to its reply.
func (c *call) serve() {
	s := c.server
	<-s.started
	c.Body, c.Claim, c.Limit = c, s.account.Claim(0), s.cfg.MaxPayload
	defer c.leave()
	if c.begin() != nil {
		s.answer(s.channel.fault(&c.header))
		return
	}
	defer c.reply() // also if the handler ends its goroutine
	if c.Result.Status.Code == codec.Success {
		s.cfg.Serve(&c.Incoming)
	}
}

func (c *call) leave() {
	s := c.server
	s.mu.Lock()
	delete(s.calls, c)
	s.mu.Unlock()
	if !c.baseGiven {
		wire.PutBuffer(c.base)
	}
	c.Reset()
}

// begin checks the Read list, and fills in what precedes the arguments. A call that is too large is refused before
// anything waits for it.
func (c *call) begin() error {
	s, long := c.server, c.header.Proc == codec.ProcNoMsg
	c.chunks = sortReads(c.header.Reads)
	if long != (len(c.chunks) > 0 && c.chunks[0].position == 0) || len(c.chunks) > 0 && !s.channel.canRead {
		return ErrChunk
	}
	baseSize := int64(len(c.base))
	if long {
		c.atZero, c.chunks = c.chunks[0].segments, c.chunks[1:]
		baseSize = c.atZero.Size()
	}
	limit := int64(s.cfg.MaxPayload) + wire.PayloadSlack
	size, ok := joinedSize(baseSize, c.chunks)
	if !ok || size > limit+codec.MaxCallHeader {
		return ErrChunk
	}
	if long { // the rest gets no memory before the client is admitted
		c.base = wire.GetBuffer(int(min(baseSize, firstFetch)))
		if err := c.fetch(c.base, c.atZero); err != nil {
			return err
		}
	}
	if !codec.IsCall(c.base) || binary.BigEndian.Uint32(c.base) != c.header.XID {
		return ErrChunk
	}
	c.size, c.headerSize = int(size), c.ParseCall(c.base)
	if len(c.chunks) > 0 && c.chunks[0].position < int64(c.headerSize) || size-int64(c.headerSize) > limit {
		return ErrChunk
	}
	c.DataSize, c.TakesData = c.dataSize(), len(c.header.Writes) > 0 && len(c.header.Writes[0]) > 0
	return nil
}

// sortReads returns the chunks of a Read list. They may come in any order, but the segments of one are joined as listed.
func sortReads(reads []codec.ReadSegment) (chunks []readChunk) {
	slices.SortStableFunc(reads, func(a, b codec.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	for i, r := range reads {
		if i == 0 || r.Position != reads[i-1].Position {
			chunks = append(chunks, readChunk{position: int64(r.Position)})
		}
		last := &chunks[len(chunks)-1]
		last.segments = append(last.segments, r.Segment)
	}
	return chunks
}

// joinedSize returns the size of a message with its chunks in place and padded. It fails if they overlap or lie outside it.
func joinedSize(base int64, chunks []readChunk) (size int64, ok bool) {
	for _, k := range chunks {
		gap := k.position - size
		if gap < 0 || gap > base {
			return 0, false
		}
		base, size = base-gap, k.position+padded(k.segments.Size())
	}
	return size + base, true
}

func padded(n int64) int64 { return n + -n&3 }

// dataSize returns the length word that base ends in, if the call's one chunk holds those bytes.
func (c *call) dataSize() int {
	if c.atZero != nil || len(c.chunks) != 1 || c.chunks[0].position != int64(len(c.base)) || len(c.base) < c.headerSize+4 {
		return wire.NoData
	}
	size := int64(binary.BigEndian.Uint32(c.base[len(c.base)-4:]))
	if chunk := c.chunks[0].segments.Size(); chunk != size && chunk != padded(size) {
		return wire.NoData
	}
	return int(size)
}

// Load implements [wire.Body].
func (c *call) Load(ctx context.Context, apart bool) error {
	if err := c.loadBase(ctx); err != nil {
		return err
	}
	if len(c.chunks) > 0 && !apart {
		return c.join(ctx)
	}
	c.Give(c.base)
	c.Args, c.baseGiven = slices.Clip(c.base[c.headerSize:]), true
	if apart {
		c.Args = slices.Clip(c.Args[:len(c.Args)-4])
	}
	return nil
}

// loadBase charges for the base, and completes that of a long call.
func (c *call) loadBase(ctx context.Context) error {
	if int64(len(c.base)) >= c.atZero.Size() {
		defer c.Claim.Settle()
		return c.Claim.Acquire(ctx, cap(c.base), quota.Inbound)
	}
	base, err := c.allocateAndFetch(ctx, int(c.atZero.Size()), c.atZero)
	if err == nil {
		c.base = base // the Credential lies in the old one, which is left to the collector
	}
	return err
}

// join makes Args of base and the chunks.
func (c *call) join(ctx context.Context) error {
	args, err := c.Allocate(ctx, c.size-c.headerSize)
	if err != nil {
		return err
	}
	defer c.Claim.Settle()
	at, base := 0, c.base[c.headerSize:]
	for _, k := range c.chunks {
		start, size := int(k.position)-c.headerSize, int(k.segments.Size())
		base = base[copy(args[at:start], base):]
		if err := c.fetch(args[start:][:size], k.segments); err != nil {
			return err
		}
		at = start + size + codec.Pad(size)
		clear(args[start+size : at])
	}
	copy(args[at:], base)
	c.Give(args)
	c.Args = slices.Clip(args)
	return nil
}

// LoadData implements [wire.Body].
func (c *call) LoadData(ctx context.Context, into []byte) ([]byte, error) {
	if into != nil {
		if err := c.chargeBlock(ctx, toCopy(into), quota.Inbound); err != nil {
			return nil, err
		}
		defer c.Claim.Settle()
		return into, c.fetch(into, c.chunks[0].segments)
	}
	data, err := c.allocateAndFetch(ctx, c.DataSize, c.chunks[0].segments)
	c.Give(data)
	return slices.Clip(data), err
}

func (c *call) allocateAndFetch(ctx context.Context, size int, from codec.Chunk) ([]byte, error) {
	b, err := c.Allocate(ctx, size)
	if err != nil {
		return nil, err
	}
	defer c.Claim.Settle()
	if err := c.fetch(b, from); err != nil {
		return nil, err
	}
	return b, nil
}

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
	c.Claim.HoldUntilSent(len(bulk) + size)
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
