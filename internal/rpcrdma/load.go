package rpcrdma

import (
	"cmp"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs"
)

// LoadLocked implements [rpcwire.ServeWire]: it joins inline and x's Read chunks.
func (ch *ServerChannel) LoadLocked(asked *rpcwire.Exchange, inline []byte) rpcwire.Load {
	x := asked.Outer.(*exchange)
	ch.mu.Unlock()
	ch.planLoad(x, inline)
	ch.mu.Lock()
	return ch.fetchLocked(x)
}

// LandLocked implements [rpcwire.Mover].
func (ch *ServerChannel) LandLocked(asked *rpcwire.Exchange, inline, into []byte, b *region.Buffer) rpcwire.Load {
	x := asked.Outer.(*exchange)
	ch.mu.Unlock()
	ch.planLanding(x, inline, into, b)
	ch.mu.Lock()
	return ch.fetchLocked(x)
}

// fetchLocked starts the Reads that are planned, if there are any.
func (ch *ServerChannel) fetchLocked(x *exchange) rpcwire.Load {
	if x.load.Message != nil && ch.beginLocked(x, reading) {
		return rpcwire.Load{Moving: true}
	}
	return ch.FinishLoadLocked(&x.Exchange)
}

// FinishLoadLocked implements [rpcwire.Mover]. Nothing is refused on a link that has failed.
func (ch *ServerChannel) FinishLoadLocked(asked *rpcwire.Exchange) rpcwire.Load {
	x := asked.Outer.(*exchange)
	err := ch.endLocked(x)
	load, later := x.load, x.later
	x.load, x.later = rpcwire.Load{}, nil
	switch {
	case errors.Is(err, errCancelled):
		load.Message, load.Refusal = nil, rpcwire.Refusal(codec.FaultCancelled, "")
	case err != nil:
		load.Message = nil
	case load.Message != nil && len(later) > 0:
		x.load.Blocks[1] = load.Blocks[0]
		ch.mu.Unlock()
		ch.planReads(x, load.Message, later)
		ch.mu.Lock()
		return ch.fetchLocked(x)
	}
	if load.Refusal != nil && ch.link.Err() != nil {
		load.Refusal = nil
	}
	return load
}

// dataSize returns the length word that inline ends in, if the Read list is one chunk that holds those bytes; else 0.
func (x *exchange) dataSize(inline []byte) int64 {
	var chunk int64
	for _, s := range x.header.Reads {
		if int64(s.Position) != int64(len(inline)) || len(inline) < 4 {
			return 0
		}
		chunk += int64(s.Length)
	}
	size := int64(binary.BigEndian.Uint32(inline[len(inline)-4:]))
	if chunk != size && chunk != size+(-size&3) {
		return 0
	}
	return size
}

func (ch *ServerChannel) planLanding(x *exchange, inline, into []byte, b *region.Buffer) {
	if !ch.canRead {
		x.load.Refusal = unsuitableReads()
		return
	}
	if x.arena = ch.holdArena(); x.arena == nil {
		return
	}
	if err := ch.pin(x, x.arena.ReadTarget(&b.Block, into)); err != nil {
		x.load.Refusal = ch.excuse(x, "the call did not run", err)
		return
	}
	for _, s := range x.header.Reads {
		n := int(min(int64(len(into)), int64(s.Length))) // the padding stays behind
		x.transfer.wrs = appendRequests(x.transfer.wrs, verbs.OpRead, into[:n], x.claims[0].Slab().LKey(), s.Segment)
		into = into[n:]
	}
	x.load.Message = inline
}

func unsuitableReads() *rpcwire.Reply {
	return rpcwire.Refusal(codec.FaultChunk, "the Read list does not suit the call or the link")
}

// footprint returns the size of the blocks that a load takes.
func (x *exchange) footprint(inline int) int64 {
	var base, rest int64
	first := ^uint32(0)
	for _, s := range x.header.Reads {
		if s.Position == 0 {
			base += int64(s.Length)
		} else {
			rest += int64(s.Length)
			first = min(first, s.Position)
		}
	}
	whole := int64(-first%region.Headroom) + int64(inline) + base + rest
	switch {
	case rest == 0:
		return region.BlockSize(base)
	case base == 0:
		return region.BlockSize(whole)
	}
	return region.BlockSize(base) + region.BlockSize(whole)
}

func (ch *ServerChannel) planLoad(x *exchange, inline []byte) {
	reads := x.header.Reads
	// Chunks may come in any order, but the segments of one are joined in the order of the list.
	slices.SortStableFunc(reads, func(a, b codec.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	atZero := slices.IndexFunc(reads, func(s codec.ReadSegment) bool { return s.Position != 0 })
	if atZero < 0 {
		atZero = len(reads)
	}
	switch long := x.header.Proc == codec.ProcNoMsg; {
	case !ch.canRead || long != (atZero > 0):
		x.load.Refusal = unsuitableReads()
	case long: // the chunk at position zero stands for the inline part
		x.later = reads[atZero:]
		ch.planReads(x, nil, reads[:atZero])
	default:
		ch.planReads(x, inline, reads)
	}
}

// planReads makes one block of base with room for the chunks of reads, each in its place and padded.
func (ch *ServerChannel) planReads(x *exchange, base []byte, reads []codec.ReadSegment) {
	size, ok := x.lay(nil, base, reads)
	switch limit := ch.server.MaxPayload; {
	case !ok:
		x.load.Refusal = rpcwire.Refusal(codec.FaultChunk, "the Read chunks overlap, or lie outside the call")
		return
	case size > int64(limit)+rpcwire.CallOverhead:
		x.load.Refusal = rpcwire.Refusal(codec.FaultTooLarge, rpcwire.OverLimit("arguments", limit))
		return
	}
	if x.arena = ch.holdArena(); x.arena == nil {
		return
	}
	// The first chunk starts on a page: some processors copy to an odd address several times slower.
	skip := int(-reads[0].Position % region.Headroom)
	b, err := x.arena.Get(skip+int(size), ch.session.Serial())
	if err == nil {
		x.load.Blocks[0] = b
		err = ch.pin(x, region.Claim{Block: b})
	}
	if err != nil {
		x.load.Refusal = ch.excuse(x, "the call did not run", err)
		return
	}
	x.load.Message = b.Bytes()[skip:][:size]
	x.lay(x.load.Message, base, reads)
}

// lay works out where base and the chunks go in the message, and returns its size. With msg not nil
// it copies base there and lists the Reads.
func (x *exchange) lay(msg, base []byte, reads []codec.ReadSegment) (size int64, ok bool) {
	t := &x.transfer
	for len(reads) > 0 {
		position := reads[0].Position
		gap := int64(position) - size
		if gap < 0 || gap > int64(len(base)) {
			return 0, false
		}
		if msg != nil {
			copy(msg[size:], base[:gap])
		}
		size, base = size+gap, base[gap:]
		for ; len(reads) > 0 && reads[0].Position == position; reads = reads[1:] {
			s := reads[0].Segment
			if msg != nil {
				t.wrs = appendRequests(t.wrs, verbs.OpRead, msg[size:][:s.Length], x.claims[0].Slab().LKey(), s)
			}
			size += int64(s.Length)
		}
		pad := -size & 3
		if msg != nil {
			clear(msg[size:][:pad])
		}
		size += pad
	}
	if msg != nil {
		copy(msg[size:], base)
	}
	return size + int64(len(base)), true
}
