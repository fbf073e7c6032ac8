package oncrdma

import (
	"context"
	"errors"
	"net"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs"
)

// A server transfers a payload piece by piece, so that its size does not depend on the pinned budget. A piece in a Buffer
// moves straight from or to there. Any other goes through a block, so no device ever reaches a handler's memory.
const (
	maxPiece = 1 << 20
	minPiece = 16 << 10
	// piecesInBudget is how many pieces a small budget is to have room for.
	piecesInBudget = 32
)

var errTransfer = errors.New("an RDMA transfer failed")

func pieceSize(d *link.Domain) int {
	if d.Budget == nil {
		return maxPiece
	}
	return int(max(minPiece, min(maxPiece, d.Budget.Limit()/piecesInBudget)))
}

// A transfer is the RDMA Reads or Writes of one chunk. If it fails, it ends the link: the client would take ERR_CHUNK as
// final, while it sends the call again on its next link.
type transfer struct {
	call   *call
	op     verbs.Opcode
	arena  *region.Arena
	buffer *region.Buffer // holds the payload, or is nil
	rest   codec.Chunk    // what has yet to move
}

// transfer runs move, on a payload that starts with first and has size bytes.
func (c *call) transfer(op verbs.Opcode, chunk codec.Chunk, first []byte, size int, move func(*transfer) error) error {
	ch := &c.server.channel
	t := transfer{call: c, op: op, arena: ch.memory.Hold(), rest: slices.Clone(chunk)}
	if t.arena == nil {
		return region.ErrStopped
	}
	defer ch.memory.Release()
	if len(first) == size {
		t.buffer = region.UseBuffer(first)
		defer t.buffer.Done()
	}
	err := move(&t)
	if err != nil {
		ch.link.Fail(err)
	}
	return err
}

// chargeBlock waits for room for the block that a call copies size bytes through. Without that, a client that has stalled
// would hold a block for each credit, since the service's own memory is not charged.
func (c *call) chargeBlock(ctx context.Context, size int, way quota.Direction) error {
	return c.Claim.Acquire(ctx, min(size, c.server.channel.piece), way)
}

// toCopy returns how much of p goes through a block: none if it is in a Buffer.
func toCopy(p []byte) int {
	if region.BufferOf(p) != nil {
		return 0
	}
	return len(p)
}

// fetch fills into from the start of a Read chunk.
func (c *call) fetch(into []byte, from codec.Chunk) error {
	return c.transfer(verbs.OpRead, from, into, len(into), func(t *transfer) error {
		for piece := range slices.Chunk(into, c.server.channel.piece) {
			if err := t.read(piece); err != nil {
				return err
			}
			c.server.channel.countReceived(len(piece))
		}
		return nil
	})
}

func (t *transfer) read(piece []byte) error {
	if t.buffer != nil {
		return t.move(t.arena.ReadTarget(&t.buffer.Block, piece), nil)
	}
	block, err := t.arena.GetLocal(len(piece), t.call.server.session.Serial())
	if err != nil {
		return err
	}
	defer block.Release()
	if err := t.move(region.Area{Block: block, Span: block.Bytes()[:len(piece)]}, nil); err != nil {
		return err
	}
	copy(piece, block.Bytes())
	return nil
}

// push writes parts, of size bytes in all, to a chunk. The call's answer, unless it is nil, follows the last Write.
func (c *call) push(parts net.Buffers, size int, to codec.Chunk, answer []byte) error {
	return c.transfer(verbs.OpWrite, to, parts[0], size, func(t *transfer) error {
		ch := &c.server.channel
		for ; size > ch.piece; size -= ch.piece {
			if err := t.write(&parts, ch.piece, nil); err != nil {
				return err
			}
		}
		return t.write(&parts, size, answer)
	})
}

// write moves the next n bytes of parts.
func (t *transfer) write(parts *net.Buffers, n int, answer []byte) error {
	t.call.server.channel.countSent(n)
	if t.buffer != nil {
		piece := (*parts)[0][:n]
		(*parts)[0] = (*parts)[0][n:]
		return t.move(region.Area{Block: &t.buffer.Block, Span: piece}, answer)
	}
	block, err := t.arena.GetLocal(n, t.call.server.session.Serial())
	if err != nil {
		return err
	}
	defer block.Release()
	_, _ = parts.Read(block.Bytes()[:n]) // they have that much
	return t.move(region.Area{Block: block, Span: block.Bytes()[:n]}, answer)
}

// move transfers one piece, and returns when the device has done with it.
func (t *transfer) move(area region.Area, answer []byte) error {
	s, ch, areas := t.call.server, &t.call.server.channel, []region.Area{area}
	if err := t.arena.Pin(&s.pinned, areas, nil, s.ctx.Done()); err != nil {
		return err
	}
	done := new(completion)
	s.mu.Lock()
	for piece := area.Span; len(piece) > 0; {
		segment := t.take(len(piece))
		wr := verbs.SendWR{Op: t.op, Buf: piece[:segment.Length], LKey: areas[0].Slab().LKey(), RKey: segment.Handle, RemoteAddr: segment.Offset}
		ch.postLocked(wr, done)
		piece = piece[segment.Length:]
	}
	if answer != nil {
		s.answerLocked(answer)
	}
	ch.liveness.beginPieceLocked()
	ch.sender.PumpLocked()
	s.mu.Unlock()

	// Polling would leave the CQ unarmed for a goroutine that does not come back.
	ch.link.WhileArmed(func() { done.signal.Wait(nil, nil) })
	s.mu.Lock()
	ch.liveness.endPieceLocked()
	s.mu.Unlock()
	t.call.Claim.Moved(len(area.Span))
	if revoked := t.arena.Unpin(areas); !revoked {
		return region.ErrExposed
	} else if !done.succeeded() {
		return errTransfer
	}
	return nil
}

// take cuts up to n bytes off the chunk, and at least one.
func (t *transfer) take(n int) codec.Segment {
	for t.rest[0].Length == 0 {
		t.rest = t.rest[1:]
	}
	s := t.rest[0]
	s.Length = min(s.Length, uint32(n))
	t.rest[0].Length -= s.Length
	t.rest[0].Offset += uint64(s.Length)
	return s
}
