package rpc

import (
	"context"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// What a chunk of one segment adds to a header.
const (
	readChunkSize  = 24
	writeChunkSize = 24
	replyChunkSize = 20
)

// maxHints bounds the procedures whose long replies a client remembers.
const maxHints = 256

// A plan has the sizes of the chunks that a call needs on one link; 0 for none.
type plan struct {
	xid               uint32
	read, into, reply int
	long              bool // the Read chunk is the whole message, not Data
}

func (p plan) chunked() bool { return p.read|p.into|p.reply != 0 }

// planLocked chooses how the call travels on the current link.
func (c *Client) planLocked(p *pending, call *Call) plan {
	pl := plan{xid: p.xid, reply: p.room[0]}
	p.header.Reset()
	p.args, p.data, p.length = call.Args, call.Data, -1

	header := codec.RDMAHeaderSize
	if call.Into != nil {
		pl.into = max(min(len(call.Into), c.cfg.MaxPayload), p.room[1], 1)
		header += writeChunkSize
	}
	worst := codec.ReplyHeaderSize + call.MaxResults
	if c.foreign {
		worst = codec.MaxReplyHeader + call.MaxResults
	} else if len(c.hints) > 0 {
		worst = max(worst, c.hints[p.proc])
	}
	if header+worst > c.recvLimit {
		pl.reply = max(pl.reply, worst+codec.Pad(worst))
	}
	if pl.reply > 0 {
		header += replyChunkSize
	}
	if !c.foreign && !p.deadline.IsZero() {
		header += codec.TimeoutSize
	}

	front, bulk := len(p.head)+len(call.Args), 0
	if call.Data != nil {
		front, bulk = front+4, len(call.Data)+codec.Pad(len(call.Data))
	}
	switch {
	case header+front+bulk <= c.sendLimit:
	case bulk > 0 && header+readChunkSize+front <= c.sendLimit:
		pl.read, p.data, p.length = len(call.Data), nil, len(call.Data)
	default:
		pl.read, pl.long = front+bulk, true
	}
	return pl
}

// prepare makes the chunks of a plan and names them in the call's header. It may return an offer
// with an error.
func (c *Client) prepare(ctx context.Context, l *link.Link, owner uint64, p *pending, call *Call, pl plan) (*offer, error) {
	a := holdArena(l, clientSide)
	if a == nil {
		return nil, errStopped
	}
	o := &offer{client: c, link: l, arena: a, owner: owner}
	if pl.long || pl.read > 0 && !o.lend(p.dataIn, call.Data, verbs.AccessRemoteRead) {
		buf, err := o.bounce(pl.read, verbs.AccessRemoteRead)
		if err != nil {
			return o, err
		}
		if pl.long {
			p.appendInline(buf[:0], pl.xid)
		} else {
			copy(buf, call.Data)
		}
	}
	var err error
	if pl.into > 0 && pl.into <= len(call.Into) && o.lend(p.intoIn, call.Into[:pl.into], verbs.AccessRemoteWrite) {
		o.into = call.Into[:pl.into]
	} else if pl.into > 0 {
		o.into, err = o.bounce(pl.into, verbs.AccessRemoteWrite)
	}
	if err == nil && pl.reply > 0 {
		o.reply, err = o.bounce(pl.reply, verbs.AccessRemoteWrite)
	}
	if err == nil {
		err = o.open(ctx)
	}
	if err != nil {
		return o, err
	}

	h, next := &p.header, 0
	if pl.long {
		h.Proc, h.Reads, next = codec.ProcNoMsg, append(h.Reads, codec.ReadSegment{Segment: o.segment(0)}), 1
	} else if pl.read > 0 {
		at := uint32(len(p.head) + len(call.Args) + 4)
		h.Reads, next = append(h.Reads, codec.ReadSegment{Position: at, Segment: o.segment(0)}), 1
	}
	if pl.into > 0 {
		h.Writes = slices.Grow(h.Writes, 1)[:1]
		h.Writes[0] = append(h.Writes[0][:0], o.segment(next))
		next++
	}
	if h.HasReply = pl.reply > 0; h.HasReply {
		h.Reply = append(h.Reply, o.segment(next))
	}
	return o, nil
}

// decode turns a final answer into the call's results or its error. o may be nil.
func (c *Client) decode(p *pending, o *offer, call *Call) error {
	h, msg := &p.answer, p.body
	if h.Proc == codec.ProcError || h.Proc == codec.ProcOutcome {
		return faultError(h, msg)
	}
	var into, long []byte
	if o != nil {
		into, long = o.into, o.reply
	}
	var written int64
	if len(h.Writes) > 0 {
		written = h.Writes[0].Size()
	}
	switch {
	case len(h.Reads) > 0 || len(h.Writes) > 1:
		return nonsense("a reply has chunks that were not offered")
	case written > int64(len(into)) || h.Reply.Size() > int64(len(long)):
		return nonsense("a reply has more in a chunk than was offered")
	case h.Proc == codec.ProcNoMsg:
		msg = long[:h.Reply.Size()]
	}
	var reply codec.ReplyHeader
	results, err := reply.Parse(msg)
	switch {
	case err != nil:
		return err
	case reply.XID != h.XID:
		return nonsense("a reply has the XIDs %#x and %#x", h.XID, reply.XID)
	case reply.Status != codec.Success:
		return errorOf(&reply, results)
	case int64(len(results))+written > int64(c.cfg.MaxPayload)+payloadSlack:
		return tooLarge("results", int64(len(results))+written, c.cfg.MaxPayload)
	}
	call.Results, call.ResultData = append(call.Results[:0], results...), nil
	switch {
	case into == nil:
	case written > int64(len(call.Into)):
		call.ResultData = slices.Clone(into[:written])
	default:
		if call.ResultData = call.Into[:written]; address(into) != address(call.Into) {
			copy(call.ResultData, into)
		}
	}
	return nil
}

// hintLocked remembers how long a procedure's replies are, so that the next call offers a Reply
// chunk at once. The size falls slowly, and is forgotten at a reply that came inline.
func (c *Client) hintLocked(proc Proc, h *codec.RDMAHeader) {
	switch {
	case h.Proc == codec.ProcNoMsg && !c.foreign:
		if c.hints == nil || len(c.hints) >= maxHints {
			c.hints = make(map[Proc]int)
		}
		c.hints[proc] = max(int(min(h.Reply.Size(), int64(c.cfg.MaxPayload+codec.ReplyHeaderSize))), c.hints[proc]/8*7)
	case h.Proc == codec.ProcMsg && len(c.hints) > 0:
		delete(c.hints, proc)
	}
}
