package transport

import (
	"fmt"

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
	borrowed   int    // of the listener's budget, for unacknowledged bytes beyond a first window
	mode       mode
	fin        bool // no more will be written
	midMessage bool
	peerClosed bool // the peer takes no more
	discarded  bool // the queue is dropped: for that reason, or by Abort
	flushers   int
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

	direct  []byte // of a Read that waits; the handler fills it with small frames
	directN int
	message assembly
}

// protocolError describes a violation by the peer.
func protocolError(format string, a, b uint64) error {
	return fmt.Errorf("%w from the peer: %s", codec.ErrMalformed, fmt.Sprintf(format, a, b))
}

// acknowledgeLocked applies the peer's two counts.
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
	before := min(out.limit, out.acked+c.window) // beyond that, a Write may be waiting for the budget
	if ack > out.acked {
		if !out.discarded {
			out.queue.drop(int(min(ack, out.written) - out.acked))
		}
		out.acked, out.sent = ack, max(out.sent, ack) // an earlier link may have brought it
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

// acceptLocked takes a frame's payload and FIN.
func (ch *channel) acceptLocked(frame *codec.Frame, payload []byte) error {
	c, in := ch.conn, &ch.conn.in
	m := modeBytes
	if frame.Flags&codec.FrameMessages != 0 {
		m = modeMessages
	}
	end := frame.Seq + uint64(len(payload))
	switch {
	case frame.Seq != in.received || in.fin:
		return protocolError("data at %d does not follow what came up to %d", frame.Seq, in.received)
	case end > in.window.promised:
		return protocolError("data up to %d overruns the window, which ends at %d", end, in.window.promised)
	case len(payload) > 0 && in.mode != modeUnset && in.mode != m:
		return protocolError("data from %d to %d switches between bytes and messages", frame.Seq, end)
	}
	in.received = end
	if len(payload) > 0 {
		in.mode = m
		ch.placeLocked(payload)
	}
	if frame.Flags&codec.FrameFIN != 0 {
		in.received++
		in.fin = true
	}
	c.noteMovedLocked()
	c.readers.signal.Notify()
	return nil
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

// noteMovedLocked notes that data has moved, so that the queues are tidied up when it stops.
func (c *Conn) noteMovedLocked() {
	if !c.moved || c.channel == nil || c.unaccepted {
		c.attendToQueuesLocked()
	}
}

func (c *Conn) attendToQueuesLocked() {
	c.moved = true
	if c.channel != nil {
		c.channel.link.RequestTick()
	}
	c.tidyHeldLocked()
}

// trimLocked gives back the buffers of empty queues.
func (c *Conn) trimLocked() {
	for _, queue := range []*streamQueue{&c.in.queue, &c.out.queue} {
		if queue.len == 0 {
			queue.release()
		}
	}
}

// tidyHeldLocked follows each change to what a Conn holds. That matters without a link, when no tick
// comes, and before Accept: the listener's limit applies to both.
func (c *Conn) tidyHeldLocked() {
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
