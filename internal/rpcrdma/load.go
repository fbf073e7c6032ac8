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
func (ch *ServerChannel) LoadLocked(x *rpcwire.Exchange, inline []byte) rpcwire.Load {
	ch.mu.Unlock()
	return ch.relock(ch.load(x.Outer.(*exchange), inline))
}

// LandLocked implements [rpcwire.Lander].
func (ch *ServerChannel) LandLocked(x *rpcwire.Exchange, inline, into []byte, b *region.Buffer) rpcwire.Load {
	ch.mu.Unlock()
	return ch.relock(ch.land(x.Outer.(*exchange), inline, into, b))
}

// relock takes the lock again after a load. Nothing is refused on a link that has failed.
func (ch *ServerChannel) relock(load rpcwire.Load) rpcwire.Load {
	ch.mu.Lock()
	if ch.link.Err() != nil {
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

func (ch *ServerChannel) land(x *exchange, inline, into []byte, b *region.Buffer) (load rpcwire.Load) {
	if !ch.canRead {
		return rpcwire.Load{Refusal: unsuitableReads()}
	}
	arena := ch.holdArena()
	if arena == nil {
		return load
	}
	defer arena.Release()
	claims := append(x.claims[:0], arena.ReadTarget(&b.Block, into))
	if err := ch.pin(arena, claims); err != nil {
		return rpcwire.Load{Refusal: ch.excuse(x, "the call did not run", err)}
	}
	defer arena.Unpin(claims)
	for _, s := range x.header.Reads {
		n := int(min(int64(len(into)), int64(s.Length))) // the padding stays behind
		x.transfer.wrs = appendRequests(x.transfer.wrs, verbs.OpRead, into[:n], claims[0].Slab().LKey(), s.Segment)
		into = into[n:]
	}
	load.Message, load.Refusal = ch.fetch(x, inline)
	return load
}

// fetch runs x's Reads, and returns msg if they succeed. With neither result, the link has failed.
func (ch *ServerChannel) fetch(x *exchange, msg []byte) (_ []byte, refusal *rpcwire.Reply) {
	switch err := ch.move(x, reading); {
	case err == nil:
		return msg, nil
	case errors.Is(err, errCancelled):
		return nil, rpcwire.Refusal(codec.FaultCancelled, "")
	}
	return nil, nil
}

func unsuitableReads() *rpcwire.Reply {
	return rpcwire.Refusal(codec.FaultChunk, "the Read list does not suit the call or the link")
}

// footprint returns the size of the blocks that load takes.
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

func (ch *ServerChannel) load(x *exchange, inline []byte) rpcwire.Load {
	reads := x.header.Reads
	// Chunks may come in any order, but the segments of one are joined in the order of the list.
	slices.SortStableFunc(reads, func(a, b codec.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	atZero := slices.IndexFunc(reads, func(s codec.ReadSegment) bool { return s.Position != 0 })
	if atZero < 0 {
		atZero = len(reads)
	}
	long := x.header.Proc == codec.ProcNoMsg
	if !ch.canRead || long != (atZero > 0) {
		return rpcwire.Load{Refusal: unsuitableReads()}
	}
	if !long {
		return ch.read(x, inline, reads)
	}
	// The chunk at position zero stands for the inline part.
	base := ch.read(x, nil, reads[:atZero])
	if base.Message == nil || atZero == len(reads) {
		return base
	}
	whole := ch.read(x, base.Message, reads[atZero:])
	whole.Blocks[1] = base.Blocks[0]
	return whole
}

// read makes one block of base with the chunks of reads put in, each in its place and padded.
func (ch *ServerChannel) read(x *exchange, base []byte, reads []codec.ReadSegment) (load rpcwire.Load) {
	size, ok := x.lay(nil, base, reads)
	switch limit := ch.server.MaxPayload; {
	case !ok:
		return rpcwire.Load{Refusal: rpcwire.Refusal(codec.FaultChunk, "the Read chunks overlap, or lie outside the call")}
	case size > int64(limit)+rpcwire.CallOverhead:
		return rpcwire.Load{Refusal: rpcwire.Refusal(codec.FaultTooLarge, rpcwire.OverLimit("arguments", limit))}
	}
	arena := ch.holdArena()
	if arena == nil {
		return load
	}
	defer arena.Release()
	// The first chunk starts on a page: some processors copy to an odd address several times slower.
	skip := int(-reads[0].Position % region.Headroom)
	b, err := arena.Get(skip+int(size), ch.session.Serial())
	claims := append(x.claims[:0], region.Claim{Block: b})
	if err == nil {
		load.Blocks[0] = b
		err = ch.pin(arena, claims)
	}
	if err != nil {
		load.Refusal = ch.excuse(x, "the call did not run", err)
		return load
	}
	defer arena.Unpin(claims)
	msg := b.Bytes()[skip:][:size]
	x.lay(msg, base, reads)
	load.Message, load.Refusal = ch.fetch(x, msg)
	return load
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
