package transport

import (
	"context"
	"io"
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

// Large data is copied once on its way out: the writer's goroutine copies it into the buffer that the device sends,
// with no lock held. Small data, and any for which the link lends no buffer, passes through the Conn's own memory.

// Write writes p, blocking while [Config].Window bytes are unread. It returns once the Conn has
// the bytes, which it keeps until the peer does. After an error, exactly the first n will be sent.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.mu.Lock()
	if c.writeAtOnceLocked(p) {
		c.mu.Unlock()
		return len(p), nil
	}
	n, err = c.writeLocked(p)
	c.endWrite(n)
	return n, c.opError("write", err)
}

// writeAtOnceLocked is the fast path of Write, for a small write that has nothing ahead of it. It sends p as one
// frame, as writeLocked would, or takes nothing and returns false. It needs no turn, since it takes all of p before it
// releases mu.
func (c *Conn) writeAtOnceLocked(p []byte) bool {
	ch, out, n := c.channel, &c.out, len(p)
	switch {
	case ch == nil, n == 0, n > ch.maxAtOnce, !c.steadyLocked(), c.ended:
		return false
	case c.writers.busy, c.writers.expired, out.mode != modeBytes:
		return false
	case out.sent != out.written, n > c.roomLocked(), ch.rttSampler.holds():
		return false
	case ch.credits.held <= max(1, ch.lowCredits), ch.burst >= burstLimit, ch.sidebandDue():
		return false
	}
	batch := ch.sender.BeginLocked()
	if batch == nil {
		return false
	}
	buf := batch.Stage(codec.FrameHeaderSize + n)
	if len(buf) < codec.FrameHeaderSize+n { // no large send buffer is free
		ch.sender.PostLocked()
		return false
	}
	out.queue.push(p)
	out.written += uint64(n)
	c.count.bytesSent += uint64(n)
	c.noteMovedLocked()

	frame := codec.Frame{Seq: out.sent}
	copy(buf[codec.FrameHeaderSize:], p)
	ch.burst++
	ch.carryLocked(&frame, n)
	ch.fillHeaderLocked(&frame)
	frame.Put(buf)
	batch.Send(codec.FrameHeaderSize+n, nil)
	ch.sender.PostLocked()
	return true
}

func (c *Conn) writeLocked(p []byte) (n int, err error) {
	if err := c.enterLocked(context.Background(), &c.writers); err != nil {
		return 0, err
	}
	defer c.writers.leave()
	for {
		room, err := c.awaitRoomLocked(context.Background(), modeBytes, min(1, len(p)))
		if err != nil || len(p) == 0 {
			return n, err
		}
		take := c.portionLocked(min(len(p)-n, room))
		if !c.queueLocked(modeBytes, nil, p[n:n+take]) {
			continue
		}
		c.count.bytesSent += uint64(take)
		if c.channel == nil || !c.channel.joinsCorkedLocked(take) {
			c.pumpLocked()
		}
		n += take
		if n == len(p) {
			return n, nil
		}
		c.relock()
	}
}

// awaitRoomLocked waits until the peer has room for need bytes of the given mode.
func (c *Conn) awaitRoomLocked(ctx context.Context, want mode, need int) (room int, err error) {
	out := &c.out
	for {
		switch err := c.interruptedLocked(ctx, &c.writers); {
		case err != nil:
			c.interruptCloseLocked(errWriteInterrupted) // a Close that interrupts a Write is meant to return at once
			return 0, err
		case c.err != nil:
			return 0, c.err
		case out.fin:
			return 0, errWriteClosed
		case out.peerClosed:
			return 0, errPeerClosed
		case out.mode == modeMessages && want == modeBytes:
			return 0, errSentMessages
		case out.mode == modeBytes && want == modeMessages:
			return 0, errWroteBytes
		}
		room = c.roomLocked()
		if room >= need {
			return room, nil
		}
		c.waitLocked(ctx, &c.writers)
	}
}

// portionLocked returns how many of n bytes to queue at once, which is normally what one lent buffer holds. A short
// remainder is included, to save a post. If the remainder would be too small for a loan, n is halved instead, so that
// both halves get one.
func (c *Conn) portionLocked(n int) int {
	most := piece
	if c.channel != nil && c.channel.loanSize > 0 {
		most = c.channel.loanSize
	}
	switch {
	case n < most+lendFrames:
		return n
	case n < most+lendWrites && n/2 >= lendWrites+codec.FragmentHeaderSize:
		return n / 2
	}
	return most
}

// loanSize returns the payload of as many whole frames as a large send buffer holds, or 0 if that is not worth a loan.
func loanSize(buffer, frame int) int {
	size := buffer / frame * (frame - codec.FrameHeaderSize)
	if size < lendWrites || frame < lendFrames {
		return 0
	}
	return size
}

// queueLocked adds head, which is a few bytes, and body to the outbound stream. It may release mu. If
// the stream or the link has ended meanwhile it adds nothing, and returns false.
func (c *Conn) queueLocked(m mode, head, body []byte) bool {
	var loan *link.Loan
	if len(body) >= lendWrites {
		loan = c.lendLocked()
	}
	if loan == nil {
		if len(head) > 0 {
			c.out.queue.push(head)
		}
		c.out.queue.push(body)
	} else if !c.channel.frameLocked(loan, head, body) {
		return false
	}
	c.noteWrittenLocked(m, len(head)+len(body))
	return true
}

// outputEndedLocked reports whether the outbound stream takes no more bytes.
func (c *Conn) outputEndedLocked() bool { return c.out.fin || c.out.discarded || c.ended }

func (c *Conn) noteWrittenLocked(m mode, n int) {
	c.out.mode = m
	c.out.written += uint64(n)
	c.noteMovedLocked()
}

// lendLocked returns a send buffer for the next bytes, or nil if they must go in the Conn's own memory.
func (c *Conn) lendLocked() *link.Loan {
	if c.channel == nil || c.channel.loanSize == 0 || c.out.queue.owned.len > lendBehind {
		return nil
	}
	return c.channel.link.LendSend()
}

// frameLocked copies head and body into loan and queues them. What does not fit is queued in the Conn's own memory.
// It releases mu while it copies, and ends the caller's hold on loan.
func (ch *channel) frameLocked(loan *link.Loan, head, body []byte) bool {
	defer loan.Release()
	c := ch.conn
	frames := ch.layOutLocked(loan, make([][]byte, 0, usualFrames), func(payload []byte) int {
		h := copy(payload, head)
		n := copy(payload[h:], body)
		head, body = nil, body[n:]
		return h + n
	})
	if !ch.open || c.outputEndedLocked() {
		return false
	}
	for _, frame := range frames {
		c.out.queue.pushFrame(loan, frame)
	}
	c.out.queue.push(body)
	return true
}

// usualFrames is how many frames a send buffer holds with default settings, if the peer receives on an SRQ.
const usualFrames = 8

// layOutLocked has fill write the payloads of frames into loan, until that is full or fill returns 0. It appends the
// frames, which lack only their headers, to frames. It releases mu meanwhile.
func (ch *channel) layOutLocked(loan *link.Loan, frames [][]byte, fill func(payload []byte) int) [][]byte {
	ch.conn.mu.Unlock()
	defer ch.conn.mu.Lock()
	for buf := loan.Bytes(); len(buf) >= ch.maxFrame; buf = buf[ch.maxFrame:] {
		n := fill(buf[codec.FrameHeaderSize:ch.maxFrame])
		if n == 0 {
			break
		}
		frames = append(frames, buf[:codec.FrameHeaderSize+n])
	}
	return frames
}

// endWrite unlocks after a write of n bytes. A large write polls for its own completions, and one that left data unsent
// arms the CQ, so that a completion sends the rest.
func (c *Conn) endWrite(n int) {
	l, left := c.linkLocked(), c.out.sent < c.out.written
	c.mu.Unlock()
	switch {
	case l == nil:
	case n >= smallFrame:
		l.Poll()
	case left:
		l.Arm()
	}
}

// Flush waits until the peer has everything written before the call, and the end of the stream if
// CloseWrite was called. The peer's program need not have read it.
func (c *Conn) Flush(ctx context.Context) error {
	c.mu.Lock()
	err := c.flushLocked(ctx)
	c.mu.Unlock()
	return c.opError("flush", err)
}

func (c *Conn) flushLocked(ctx context.Context) error {
	out := &c.out
	bytes, all := out.written, out.end()
	out.flushers++
	defer func() { out.flushers-- }()
	c.pumpLocked()
	for {
		switch {
		case c.user != userOpen:
			return net.ErrClosed
		case out.acked >= all, out.acked >= bytes && out.peerClosed:
			return nil
		case out.peerClosed:
			return errPeerClosed
		case c.ended:
			return c.err
		case ctx.Err() != nil:
			return ctx.Err()
		}
		c.awaitChangeLocked(ctx)
	}
}

// ReadFrom writes what it reads from r, until io.EOF or an error.
func (c *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	buf := getBuffer(64 << 10)
	defer putBuffer(buf)
	for err == nil {
		var n int
		if n, err = r.Read(buf.B); n > 0 {
			written, werr := c.Write(buf.B[:n])
			total += int64(written)
			if werr != nil {
				return total, werr
			}
		}
	}
	if err == io.EOF {
		err = nil
	}
	return total, err
}
