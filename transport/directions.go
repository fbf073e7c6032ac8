package transport

import (
	"github.com/goxprt/xprt/codec"
)

// A mode says what a direction carries.
type mode uint8

const (
	modeUnset mode = iota
	modeBytes
	modeMessages
)

// outbound is the sending direction. Sequence numbers count bytes, and then one for the FIN:
//
//	acked <= sent <= high <= end(), and written <= limit
//
// Write takes only what the peer has room for, so nothing written waits for the peer's user.
type outbound struct {
	queue      streamQueue // from acked up to written: a send's completion does not prove delivery
	written    uint64      // taken from the user
	sent       uint64      // posted on this link
	high       uint64      // posted on any link
	acked      uint64
	limit      uint64 // the peer has room up to here
	borrowed   int    // from the listener's quota, for unacknowledged bytes beyond the initial window
	mode       mode
	fin        bool // no more will be written
	midMessage bool
	peerClosed bool // the peer takes no more
	discarded  bool // the queue has been dropped, because the peer has closed or by Abort
	flushers   int  // calls of Flush in progress
}

func (o *outbound) end() uint64 {
	if o.fin {
		return o.written + 1
	}
	return o.written
}

func (o *outbound) discard() {
	o.discarded = true
	o.queue.release()
}

// unacked returns how many of the bytes written the peer may lack.
func (o *outbound) unacked() uint64 { return o.written - min(o.acked, o.written) }

func (o *outbound) unsent() int {
	if o.discarded || o.sent >= o.written {
		return 0
	}
	return int(o.written - o.sent)
}

// inbound is the receiving direction.
type inbound struct {
	queue       streamQueue // received and unread
	received    uint64
	consumed    uint64
	window      receiveWindow
	mode        mode
	fin         bool
	refusalSeen bool // the user has closed the Conn, and the peer knows that it takes no more

	into    []byte // the buffer of a waiting Read, into which the handler copies small frames
	intoN   int    // how much of into is filled
	message assembly
}

// acknowledgeLocked applies what the peer says it has received, and how far it has room.
func (c *Conn) acknowledgeLocked(ack, limit uint64) error {
	out := &c.out
	switch {
	case ack > out.high:
		return protocolError("it acknowledged %d, and only %d was sent", ack, out.high)
	case ack < out.acked:
		return protocolError("it acknowledged %d after %d", ack, out.acked)
	case limit > ack+c.maxWindow:
		return protocolError("it offers room up to %d, which is more than a window beyond %d", limit, ack)
	}
	before := min(out.limit, out.acked+c.window) // beyond that, a Write may be waiting for the quota
	if ack > out.acked {
		if !out.discarded {
			out.queue.drop(int(min(ack, out.written) - out.acked))
		}
		out.acked, out.sent = ack, max(out.sent, ack) // an earlier link may have delivered more than this one has sent
		c.changeLocked()
	}
	// A lower limit takes back a grown window, but leaves room for a Write that has begun.
	out.limit = max(limit, min(out.limit, out.written+c.window))
	if out.limit > before {
		c.writers.signal.Notify()
	}
	return nil
}

// dropKnown cuts from a frame what has been received before, and returns the rest of its payload.
func (in *inbound) dropKnown(frame *codec.Frame, payload []byte) []byte {
	if frame.Seq >= in.received {
		return payload
	}
	known := min(in.received-frame.Seq, uint64(len(payload)))
	frame.Seq += known
	if frame.Seq < in.received {
		frame.Flags &^= codec.FrameFIN
	}
	return payload[known:]
}

func (c *Conn) peerClosedLocked() {
	c.out.peerClosed = true
	c.out.discard()
	c.wakeAllLocked()
}

// finishedLocked reports whether both directions are finished, as far as this side is concerned.
func (c *Conn) finishedLocked() bool {
	return (c.in.fin || c.in.refusalSeen) && (c.out.peerClosed || c.out.acked > c.out.written)
}

func (c *Conn) noteFinishedLocked() {
	if c.finishedLocked() {
		c.session.MarkFinished()
	}
}

// noteMovedLocked notes that data has moved, so that a tick frees the queues' memory when it stops. The slow part is
// apart, so that this is inlined.
func (c *Conn) noteMovedLocked() {
	if !c.moved || c.channel == nil || c.unaccepted {
		c.noteMovedSlowLocked()
	}
}

func (c *Conn) noteMovedSlowLocked() {
	c.moved = true
	if c.channel != nil {
		c.channel.link.RequestTick()
	}
	c.updateHeldLocked()
}

// trimLocked gives back the buffers of empty queues.
func (c *Conn) trimLocked() {
	for _, queue := range []*streamQueue{&c.in.queue, &c.out.queue} {
		if queue.len == 0 {
			queue.release()
		}
	}
}

// updateHeldLocked follows each change to the memory that a Conn holds. The listener limits that memory while a Conn
// has no link or waits for Accept, and without a link no tick comes to free it.
func (c *Conn) updateHeldLocked() {
	if c.channel == nil || c.unaccepted {
		c.reportHeldLocked()
	}
}

func (c *Conn) reportHeldLocked() {
	c.trimLocked()
	held := 0
	if c.unaccepted || c.channel == nil && !c.ended {
		held = c.out.queue.owned.size() + c.in.queue.owned.size() + c.in.message.savedSize
	}
	c.session.SetHeld(int64(held))
}
