package rpcstream

import (
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A caller may give up at any time and take its memory back, so that is touched only under the lock. Bulk data
// is copied a piece at a time: the lock is never held for long, and the peer works on one piece during the next.

// A tail is the end of a record that has been begun: a call's Data, and its padding.
type tail struct {
	data []byte
	pad  int
	of   *rpcwire.Call // whose memory data is; nil if it is a copy
}

func (t *tail) pending() bool { return len(t.data) > 0 }

func (t *tail) begin(call *rpcwire.Call) {
	*t = tail{data: call.Data, pad: codec.Pad(len(call.Data)), of: call}
}

// addTo adds as much as b has room for.
func (t *tail) addTo(b *batch) {
	n := min(len(t.data), max(0, batchSize-len(b.bytes)))
	b.bytes, t.data = append(b.bytes, t.data[:n]...), t.data[n:]
	if !t.pending() {
		b.bytes = append(b.bytes, make([]byte, t.pad)...)
		*t = tail{}
	}
}

// letGoOf comes before call's memory goes back to its caller. A record cannot be cut short, so the rest is copied.
func (t *tail) letGoOf(call *rpcwire.Call) {
	if t.of == call {
		t.data, t.of = slices.Clone(t.data), nil
	}
}

// landing returns the call whose Into can take a reply's bulk result as it arrives, or nil; and how many
// bytes precede that result. They are all within the have bytes that have been read.
func (c *callHalf) landing(h codec.RecordHeader, have int) (_ *rpcwire.Call, front int) {
	front = int(c.in.size - codec.RecordHeaderSize - int64(h.Size))
	if c.Foreign || c.in.ended() || !c.in.last || front < 0 || front > have {
		return nil, 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.sent[h.XID]; call != nil && int64(h.Size) <= int64(len(call.Into)) {
		return call, front
	}
	return nil, 0
}

// land reads the rest of a reply, which is the message front and a bulk result that begins with piece.
func (c *callHalf) land(call *rpcwire.Call, front, piece []byte) (err error) {
	scratch := batches.Get().(*batch)
	defer scratch.recycle()
	size := 0
	for {
		c.mu.Lock()
		if !call.Abandoned() {
			size += copy(call.Into[size:], piece)
		}
		if c.in.ended() {
			break
		}
		c.mu.Unlock()
		if scratch.bytes, err = c.in.appendUpTo(scratch.bytes[:0], batchSize); err != nil {
			return err
		}
		piece = scratch.bytes
	}
	defer c.mu.Unlock()
	c.traffic.Received += uint64(c.in.size)
	if !call.Abandoned() {
		call.Answer = rpcwire.Answer{XID: call.XID, Message: call.Keep(front), Data: call.Into[:size]}
	}
	c.answerLocked(call)
	return nil
}
