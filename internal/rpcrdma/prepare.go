package rpcrdma

import (
	"context"
	"errors"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/verbs"
)

const (
	// What a chunk of one segment adds to a header.
	readChunkSize  = 24
	writeChunkSize = 24
	replyChunkSize = 20

	// maxSetbacks limits the links that a call may drop because the device would not open its chunks.
	maxSetbacks = 3
)

// chunkSizes has the sizes of a call's Read, Write and Reply chunks; 0 for none.
type chunkSizes struct{ read, into, reply int }

// A plan says how a call travels on one link.
type plan struct {
	chunkSizes
	long bool // the Read chunk is the whole message, not Data
}

// PrepareLocked implements [rpcwire.CallWire].
func (ch *ClientChannel) PrepareLocked(ctx context.Context, call *rpcwire.Call) (loan rpcwire.Loan, ready bool, err error) {
	call.Loan = rpcwire.NoLoan{}
	if ch.backward { // it goes in parts if it must
		return call.Loan, true, nil
	}
	pl := ch.planLocked(call)
	if pl.chunkSizes == (chunkSizes{}) {
		return call.Loan, true, nil
	}
	xid := call.XID
	ch.caller.FlushLocked() // this call may wait for memory that the queued ones hold
	ch.mu.Unlock()
	var chunks *Chunks
	err = region.ErrStopped
	if arena := ch.memory.Hold(); arena != nil {
		chunks = newChunks(ch, arena)
		call.Loan = chunks
		err = chunks.offer(ctx, call, xid, pl)
	}
	ch.mu.Lock()
	if err != nil || ch.state == closed {
		return call.Loan, false, ch.setback(call, err)
	}
	chunks.bindLocked()
	return chunks, true, nil
}

// setback judges a failure to open a call's chunks. It returns nil if the call should try again.
func (ch *ClientChannel) setback(call *rpcwire.Call, err error) error {
	switch {
	case isShortage(err): // a new link would not help
		return err
	case err == nil || errors.Is(err, region.ErrStopped) || ch.link.Err() != nil:
		return nil //nolint:nilerr // the caller looks at its context and its link again
	case call.Setbacks < maxSetbacks:
		call.Setbacks++
		ch.link.Fail(err) // the device may be going
		return nil
	}
	return err
}

func isShortage(err error) bool {
	return errors.Is(err, mem.ErrLimit) || errors.Is(err, region.ErrNoMapping)
}

func (ch *ClientChannel) planLocked(call *rpcwire.Call) plan {
	pl := plan{chunkSizes: chunkSizes{reply: call.ReplyRoom}}
	worst, extension := ch.policy.allowance(call)
	header := codec.RDMAHeaderSize
	if call.Into != nil {
		pl.into = max(min(len(call.Into), ch.client.MaxPayload), call.DataRoom, 1)
		header += writeChunkSize
	}
	if header+worst > ch.recvLimit {
		pl.reply = max(pl.reply, worst+codec.Pad(worst))
	}
	if pl.reply > 0 {
		header += replyChunkSize
	}
	header += extension

	front, bulk := len(call.Head)+len(call.Args), 0
	if call.Data != nil {
		front, bulk = front+4, len(call.Data)+codec.Pad(len(call.Data))
	}
	switch {
	case header+front+bulk <= ch.sendLimit:
	case bulk > 0 && header+readChunkSize+front <= ch.sendLimit:
		pl.read = len(call.Data)
	default:
		pl.read, pl.long = front+bulk, true
	}
	return pl
}

// offer makes the chunks of a plan, opens them, and names them in the header.
func (c *Chunks) offer(ctx context.Context, call *rpcwire.Call, xid uint32, pl plan) error {
	if err := c.gather(call, xid, pl); err != nil {
		return err
	}
	if err := c.open(ctx); err != nil {
		return err
	}
	h, next := &c.header, 0
	if pl.read > 0 {
		read := codec.ReadSegment{Segment: c.segment(next)}
		if pl.long {
			h.Proc = codec.ProcNoMsg
		} else {
			read.Position = uint32(len(call.Head) + len(call.Args) + 4)
		}
		h.Reads = append(c.reads[:0], read)
		next++
	}
	if pl.into > 0 {
		h.Writes = append(c.writes[:0], append(c.segments[:0], c.segment(next)))
		next++
	}
	if pl.reply > 0 {
		h.HasReply, h.Reply = true, append(c.segments[1:1], c.segment(next))
	}
	return nil
}

// gather finds the memory for each chunk: the caller's own if it is in a Buffer, or a bounce block.
func (c *Chunks) gather(call *rpcwire.Call, xid uint32, pl plan) (err error) {
	switch {
	case pl.read == 0:
	case !pl.long && call.DataBuffer != nil:
		c.borrow(call.DataBuffer, call.Data, verbs.AccessRemoteRead)
	default:
		buf, err := c.bounce(pl.read, verbs.AccessRemoteRead)
		if err != nil {
			return err
		}
		if pl.long {
			call.AppendMessage(buf[:0], xid, true)
		} else {
			copy(buf, call.Data)
		}
	}
	switch {
	case pl.into == 0:
	case pl.into <= len(call.Into) && call.IntoBuffer != nil:
		c.into = call.Into[:pl.into]
		c.borrow(call.IntoBuffer, c.into, verbs.AccessRemoteWrite)
	default:
		c.into, err = c.bounce(pl.into, verbs.AccessRemoteWrite)
	}
	if err == nil && pl.reply > 0 {
		c.reply, err = c.bounce(pl.reply, verbs.AccessRemoteWrite)
	}
	return err
}
