package transport

import (
	"context"
	"errors"
	"io"
	"net"
)

// Read reads bytes. It returns io.EOF only after the peer has closed its sending direction and
// everything before that has been read.
func (c *Conn) Read(p []byte) (int, error) {
	p = p[:min(len(p), 4*piece)]
	c.mu.Lock()
	if n := c.readNextLocked(p); n > 0 {
		c.mu.Unlock()
		return n, nil
	}
	n, err := c.readLocked(p)
	c.mu.Unlock()
	return n, c.opError("read", err)
}

func (c *Conn) readLocked(p []byte) (int, error) {
	if err := c.enterLocked(context.Background(), &c.readers); err != nil {
		return 0, err
	}
	defer c.readers.leave()
	if len(p) == 0 {
		return 0, nil
	}
	c.in.direct = p
	if err := c.awaitInputLocked(context.Background(), modeBytes, 1); err != nil {
		c.in.direct = nil
		return 0, err
	}
	return c.endReadLocked(p), nil
}

// endReadLocked adds what is queued to what handlers have put into p, and returns the count of both.
func (c *Conn) endReadLocked(p []byte) int {
	in := &c.in
	n := in.directN
	in.direct, in.directN = nil, 0
	if in.queue.len > 0 {
		n += c.takeLocked(p[n:])
	}
	c.count.bytesReceived += uint64(n)
	c.consumeLocked(n)
	return n
}

// awaitInputLocked waits until need bytes of the given mode can be read.
func (c *Conn) awaitInputLocked(ctx context.Context, want mode, need int) error {
	in := &c.in
	for in.directN == 0 {
		switch err := c.interruptedLocked(ctx, &c.readers); {
		case err != nil:
			return err
		case in.mode == modeMessages && want == modeBytes:
			return errPeerSendsMsgs
		case in.mode == modeBytes && want == modeMessages:
			return errPeerSendsData
		case in.queue.len >= need:
			return nil
		case in.fin:
			return io.EOF
		case c.ended:
			return c.err
		case c.channel != nil && c.channel.burst > 0:
			// The answer may depend on what is held back. Pumping unlocks, so look again.
			c.channel.burst = 0
			c.pumpLocked()
		default:
			c.waitLocked(ctx, &c.readers)
		}
	}
	return nil
}

// consumeLocked makes room for n more bytes from the peer.
func (c *Conn) consumeLocked(n int) {
	c.in.consumed += uint64(n)
	if c.channel == nil {
		c.tidyHeldLocked()
	} else if c.channel.windowDueLocked() {
		c.pumpLocked()
	}
}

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
		c.pumpLocked()
		n += take
		if n == len(p) {
			return n, nil
		}
		c.breatheLocked()
	}
}

// breatheLocked lets a waiting handler in between two pieces.
func (c *Conn) breatheLocked() { c.unlocked(func() {}) }

// awaitRoomLocked waits until the peer has room for need bytes of the given mode.
func (c *Conn) awaitRoomLocked(ctx context.Context, want mode, need int) (room int, err error) {
	out := &c.out
	for {
		switch err := c.interruptedLocked(ctx, &c.writers); {
		case err != nil:
			c.interruptCloseLocked(errWriteInterrupted) // whoever closes under a Write wants out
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

// endWrite unlocks after a write of n bytes, and sees to the completions that it needs.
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

// WriteTo writes what it reads to w, until io.EOF or an error. It holds no buffer while it
// waits for input. What w does not take stays to be read.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	total, werr, err := c.writeTo(w)
	if werr != nil || errors.Is(err, io.EOF) {
		return total, werr
	}
	return total, c.opError("read", err)
}

func (c *Conn) writeTo(w io.Writer) (total int64, werr, err error) {
	c.mu.Lock()
	defer c.mu.Unlock() // w may panic, and a lock left held would stop every Conn on the CQ
	if err := c.enterLocked(context.Background(), &c.readers); err != nil {
		return 0, nil, err
	}
	defer c.readers.leave()
	for werr == nil {
		if err := c.awaitInputLocked(context.Background(), modeBytes, 1); err != nil {
			return total, nil, err
		}
		var n int
		n, werr = c.handOverLocked(w)
		total += int64(n)
	}
	return total, werr, nil
}

// handOverLocked writes the queue to w with mu released. Handlers go on with a new queue meanwhile,
// and what was taken counts against the window until it is written.
func (c *Conn) handOverLocked(w io.Writer) (total int, err error) {
	var taken byteQueue
	if queue := &c.in.queue; queue.lent.Len() == 0 {
		taken, *queue = queue.owned, streamQueue{}
	} else { // w may take for ever, and a link's end waits for its buffers
		taken.buf = getBuffer(min(queue.len, piece))
		taken.len = c.takeLocked(taken.buf.B)
	}
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		if taken.len > 0 && c.user == userOpen {
			c.in.queue.putBack(taken)
			defer c.collectLocked()
		} else {
			taken.release()
		}
		c.count.bytesReceived += uint64(total)
		c.consumeLocked(total)
	}()
	for taken.len > 0 && err == nil {
		span, _ := taken.spans(0, taken.len)
		var n int
		if n, err = w.Write(span); err == nil && n < len(span) {
			err = io.ErrShortWrite
		}
		n = max(0, min(n, len(span)))
		taken.drop(n)
		total += n
	}
	return total, err
}
