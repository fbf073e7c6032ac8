package transport

import "github.com/goxprt/xprt/codec"

// These are the short ways for requests and replies, where there is nothing to decide. Each does just what the
// general way would, or else leaves the call to that.

// writeAtOnceLocked sends a small write that has nothing ahead of it, and reports whether it did. It needs no turn,
// since it takes all of p before it releases mu.
func (c *Conn) writeAtOnceLocked(p []byte) bool {
	ch, out, n := c.channel, &c.out, len(p)
	switch {
	case ch == nil, n == 0, n > ch.maxAtOnce, !c.steadyLocked(), c.ended:
		return false
	case c.writers.busy, c.writers.expired, out.mode != modeBytes:
		return false
	case out.sent != out.written, n > c.roomLocked():
		return false
	case ch.credits.held <= max(1, ch.lowCredits), ch.burst >= burstLimit, ch.passengerDue():
		return false
	}
	batch := ch.sender.BeginLocked()
	if batch == nil {
		return false
	}
	out.queue.push(p)
	out.written += uint64(n)
	c.count.bytesSent += uint64(n)
	c.noteMovedLocked()

	buf, frame := batch.Stage(0), codec.Frame{Seq: out.sent}
	copy(buf[codec.FrameHeaderSize:], p)
	ch.burst++
	ch.carryLocked(&frame, n)
	ch.fillHeaderLocked(&frame)
	frame.Put(buf)
	batch.Send(codec.FrameHeaderSize+n, nil)
	ch.sender.PostLocked()
	return true
}

// readNextLocked waits once for the next frame, if there is nothing to read or to send before it. It returns how
// many bytes it has read into p, which may be none.
func (c *Conn) readNextLocked(p []byte) int {
	ch, in, readers := c.channel, &c.in, &c.readers
	switch {
	case ch == nil, len(p) == 0, c.user != userOpen, c.ended:
		return 0
	case readers.busy, readers.expired, c.out.sent < c.out.written:
		return 0
	case in.mode != modeBytes, in.queue.len > 0, in.fin:
		return 0
	}
	readers.busy, in.direct, ch.burst = true, p, 0
	readers.signal.Reset()
	c.mu.Unlock()
	readers.signal.Wait(ch.link, nil)
	c.mu.Lock()
	n := c.endReadLocked(p)
	readers.leave()
	return n
}
