package oncrdma

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// ErrChunk is ERR_CHUNK.
var ErrChunk = errors.New("the server could not use the call's chunks; if the reply did not fit, raise Call.MaxResults")

// A VersionError is ERR_VERS.
type VersionError struct{ Low, High uint32 }

// Error implements error.
func (e *VersionError) Error() string { return fmt.Sprintf("ERR_VERS %d to %d", e.Low, e.High) }

// run makes the call on x's link. data and into hold the call's Data and Into, or are nil.
func (x *attempt) run(ctx context.Context, call *wire.Call, data, into *region.Buffer) error {
	ch := x.channel
	msg, chunks, err := ch.encode(ctx, call, data, into)
	if err != nil {
		chunks.free()
		ch.client.mu.Lock()
		defer ch.client.mu.Unlock()
		x.endLocked()
		return err
	}

	ch.client.mu.Lock()
	x.startTimeoutLocked()
	chunks.bindLocked()
	ch.sendLocked(msg, &x.posted)
	ch.sender.PumpLocked()
	over := x.awaitLocked(ctx)
	call.Sent = x.posted || x.lost == nil // what is still queued will be posted
	ch.client.mu.Unlock()

	switch {
	case !over:
		x.abandon(ctx, chunks)
		return ctx.Err()
	case x.lost != nil:
		x.abandon(ctx, chunks)
		return &wire.Ended{Cause: x.lost}
	}
	defer wire.PutBuffer(x.body)
	defer chunks.free()
	chunks.revoke(ctx)
	return x.decode(call, chunks)
}

// startTimeoutLocked starts the clock of ResendTimeout.
func (x *attempt) startTimeoutLocked() {
	x.sentAt = time.Now()
	x.channel.link.RequestTick()
}

// endLocked frees x's credit.
func (x *attempt) endLocked() {
	if !x.over {
		x.over = true
		delete(x.channel.calls, x.xid)
		x.signal.Notify()
		x.channel.client.grantLocked()
	}
}

// awaitLocked reports whether x is over before cancel is done. It polls the link, and releases the lock meanwhile.
func (x *attempt) awaitLocked(cancel link.Canceller) (over bool) {
	if !x.over {
		x.signal.Reset()
		x.channel.client.mu.Unlock()
		x.signal.Wait(x.channel.link, cancel)
		x.channel.client.mu.Lock()
	}
	return x.over
}

// abandon leaves a call that has no answer. The server may still be working on it, so it keeps its credit, and its keys
// must not come to mean another call's memory. Only the caller's own memory is closed at once.
func (x *attempt) abandon(ctx context.Context, chunks *chunks) {
	if chunks == nil {
		return
	}
	if chunks.inPlace() {
		chunks.revokeUnanswered(ctx)
	}
	go func() {
		x.channel.client.mu.Lock()
		x.awaitLocked(nil)
		x.channel.client.mu.Unlock()
		chunks.free()
	}()
}

// encode returns the call's message, and the chunks that it names, which may be nil. Free those after an error too.
func (ch *clientChannel) encode(ctx context.Context, call *wire.Call, data, into *region.Buffer) ([]byte, *chunks, error) {
	rpcHeader := call.Header(call.XID)
	head := rpcHeader.Append(make([]byte, 0, codec.MaxCallHeader))
	p := ch.plan(call, len(head))
	h := codec.RDMAHeader{XID: call.XID, Version: codec.RDMAVersion}
	var c *chunks
	if p.read+p.write+p.reply > 0 {
		if c = ch.newChunks(); c == nil {
			return nil, nil, region.ErrStopped
		}
		if err := c.gather(call, head, p, data, into); err != nil {
			return nil, c, err
		}
		if err := c.open(ctx); err != nil {
			return nil, c, err
		}
		c.name(&h, p)
		ch.countSent(p.read)
	}
	switch {
	case p.long:
		return ch.header(&h, 0), c, nil
	case p.read > 0:
		return binary.BigEndian.AppendUint32(append(append(ch.header(&h, p.front), head...), call.Args...), uint32(p.read)), c, nil
	}
	return call.AppendArgs(append(ch.header(&h, p.size), head...)), c, nil
}

// What a chunk of one segment adds to a header.
const (
	readChunkSize  = 24
	writeChunkSize = 24
	replyChunkSize = 20
)

// A plan says how a call travels.
type plan struct {
	size, front        int  // of the RPC message, and of its part before the bytes of Data
	read, write, reply int  // the sizes of the chunks; 0 for none
	long               bool // the Read chunk is the whole message, not Data
}

func (ch *clientChannel) plan(call *wire.Call, head int) (p plan) {
	header := codec.RDMAHeaderSize
	if call.Into != nil {
		p.write = max(1, min(len(call.Into), ch.client.cfg.MaxPayload))
		header += writeChunkSize
	}
	if worst := codec.MaxReplyHeader + call.MaxResults; header+worst > ch.recvLimit {
		p.reply = worst + codec.Pad(worst)
		header += replyChunkSize
	}
	p.front = head + len(call.Args)
	if call.Data != nil {
		p.front += 4
	}
	p.size = p.front + len(call.Data) + codec.Pad(len(call.Data))
	switch {
	case header+p.size <= ch.sendLimit:
	case len(call.Data) > 0 && header+readChunkSize+p.front <= ch.sendLimit:
		p.read = len(call.Data)
	default:
		p.read, p.long = p.size, true
	}
	return p
}

// decode gives the call its results, after it has checked the answer against the chunks, which may be nil.
func (x *attempt) decode(call *wire.Call, c *chunks) error {
	h, msg := &x.answer, x.body
	switch {
	case h.Proc == codec.ProcError && h.Fault == codec.FaultVersion:
		return &VersionError{Low: h.Detail[0], High: h.Detail[1]}
	case h.Proc == codec.ProcError:
		return ErrChunk
	case len(h.Reads) > 0 || len(h.Writes) > 1:
		return wire.Violation("a reply has chunks that were not offered")
	}
	bulk, long, err := c.filled(h)
	if err != nil {
		return err
	}
	x.channel.countReceived(len(bulk) + len(long))
	if h.Proc == codec.ProcNoMsg {
		msg = long
	}
	results, err := wire.ParseReply(msg, x.channel.client.cfg.MaxPayload)
	switch {
	case err != nil:
		return err
	case binary.BigEndian.Uint32(msg) != x.xid:
		return wire.Violation("a reply has two XIDs")
	}
	call.Results = append(call.Results[:0], results...)
	switch {
	case call.Into == nil:
	case wire.Overlap(bulk, call.Into):
		call.ResultData = call.Into[:len(bulk)]
	default:
		call.ResultData = call.Into[:0:len(call.Into)]
		call.ResultData = append(call.ResultData, bulk...)
	}
	return nil
}
