package rpcrdma

import (
	"cmp"
	"errors"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
)

// A Load is the outcome of fetching a call. With neither Message nor Refusal, the link has failed
// and the client will send the call again.
type Load struct {
	Message []byte           // the whole RPC message
	Refusal *Reply           // the answer to a call that cannot run; it has no blocks
	Blocks  [2]*region.Block // for the caller to release, in any case; either may be nil
}

// LoadLocked joins inline and x's Read chunks. It releases the lock meanwhile.
func (ch *ServerChannel) LoadLocked(x *Exchange, inline []byte) Load {
	ch.mu.Unlock()
	load := ch.load(x, inline)
	ch.mu.Lock()
	if ch.link.Err() != nil {
		load.Refusal = nil
	}
	return load
}

func (ch *ServerChannel) load(x *Exchange, inline []byte) Load {
	reads := x.header.Reads
	// Chunks may come in any order, but the segments of one are joined in the order of the list.
	slices.SortStableFunc(reads, func(a, b codec.ReadSegment) int { return cmp.Compare(a.Position, b.Position) })
	atZero := slices.IndexFunc(reads, func(s codec.ReadSegment) bool { return s.Position != 0 })
	if atZero < 0 {
		atZero = len(reads)
	}
	long := x.header.Proc == codec.ProcNoMsg
	if !ch.canRead || long != (atZero > 0) {
		return Load{Refusal: refusal(codec.FaultChunk, "the Read list does not suit the call or the link")}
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
func (ch *ServerChannel) read(x *Exchange, base []byte, reads []codec.ReadSegment) (load Load) {
	size, ok := x.lay(nil, base, reads)
	switch limit := ch.server.MaxPayload; {
	case !ok:
		return Load{Refusal: refusal(codec.FaultChunk, "the Read chunks overlap, or lie outside the call")}
	case size > int64(limit)+PayloadSlack+codec.MaxCallHeader:
		return Load{Refusal: refusal(codec.FaultTooLarge, OverLimit("arguments", limit))}
	}
	arena := region.Hold(ch.link, region.Servers)
	if arena == nil {
		return load
	}
	defer arena.Release()
	// The first chunk starts on a page: some processors copy to an odd address several times slower.
	skip := int(-reads[0].Position % region.Headroom)
	b, err := arena.Get(skip+int(size), ch.session.Serial())
	claims := append(x.transfer.claims[:0], region.Claim{Block: b})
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
	switch err := ch.move(x, reading); {
	case err == nil:
		load.Message = msg
	case errors.Is(err, errCancelled):
		load.Refusal = refusal(codec.FaultCancelled, "")
	}
	return load
}

// lay works out where base and the chunks go in the message, and returns its size. With msg not nil
// it copies base there and lists the Reads.
func (x *Exchange) lay(msg, base []byte, reads []codec.ReadSegment) (size int64, ok bool) {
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
				t.wrs = appendRequests(t.wrs, verbs.OpRead, msg[size:][:s.Length], t.claims[0].Slab().LKey(), s)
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
