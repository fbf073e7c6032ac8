package transport

import (
	"context"
	"errors"
	"io"

	"github.com/goxprt/xprt/internal/link"
)

// Large data is copied once on its way in: it stays in its receive buffer until the reader's goroutine copies it out,
// with no lock held. Small data, and any for which the link lends no buffer, is copied under the lock.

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

// readNextLocked is the fast path of Read, for when there is nothing to read or to send yet. It waits once for the next
// frame, and returns how many bytes it has read into p. With 0 the caller goes on to readLocked.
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
	readers.busy, in.into, ch.burst = true, p, 0
	readers.signal.Reset()
	c.mu.Unlock()
	readers.signal.Wait(ch.link, nil)
	c.mu.Lock()
	n := c.endReadLocked(p)
	readers.leave()
	return n
}

func (c *Conn) readLocked(p []byte) (int, error) {
	if err := c.enterLocked(context.Background(), &c.readers); err != nil {
		return 0, err
	}
	defer c.readers.leave()
	if len(p) == 0 {
		return 0, nil
	}
	c.in.into = p
	if err := c.awaitInputLocked(context.Background(), modeBytes, 1); err != nil {
		c.in.into = nil
		return 0, err
	}
	return c.endReadLocked(p), nil
}

// endReadLocked adds what is queued to what handlers have put into p, and returns the count of both.
func (c *Conn) endReadLocked(p []byte) int {
	in := &c.in
	n := in.intoN
	in.into, in.intoN = nil, 0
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
	for in.intoN == 0 {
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
			// The peer may be waiting for writes that are held back to coalesce. Pumping unlocks, so check again.
			c.channel.burst = 0
			c.pumpLocked()
		default:
			c.waitLocked(ctx, &c.readers)
		}
	}
	return nil
}

// takeLocked moves inbound bytes into p, for the reader whose turn it is, and returns how many. It may release mu.
func (c *Conn) takeLocked(p []byte) (n int) {
	queue := &c.in.queue
	if queue.lent.Len() == 0 {
		return queue.pop(p)
	}
	for n < len(p) && queue.len > 0 {
		left, run, _ := queue.locate(0)
		into := p[n:min(len(p), n+left)]
		if run == nil || len(into) < lendFrames {
			queue.pop(into)
		} else {
			c.popUnlocked(into, run.loan, run.data[len(run.data)-left:])
		}
		n += len(into)
	}
	c.collectLocked()
	return n
}

// popUnlocked moves the first bytes of the inbound stream into p, with mu released during the copy. They lie in loan,
// at from.
func (c *Conn) popUnlocked(p []byte, loan *link.Loan, from []byte) {
	loan.Hold() // the queue may end its own hold during the copy
	c.mu.Unlock()
	copy(p, from)
	c.mu.Lock()
	loan.Release()
	if c.user == userOpen { // Close has emptied the queue otherwise
		c.in.queue.drop(len(p))
	}
}

// collectLocked reposts the receive buffers that a reader has released, if the peer may be waiting for their credits.
// Otherwise more frames are sure to come, and their handler reposts them. It may release mu.
func (c *Conn) collectLocked() {
	if ch := c.channel; ch != nil && ch.credits.worthGranting(ch.link.Receives()-ch.credits.granted) {
		c.unlocked(ch.link.Collect)
	}
}

// consumeLocked makes room for n more bytes from the peer.
func (c *Conn) consumeLocked(n int) {
	c.in.consumed += uint64(n)
	if c.channel == nil {
		c.updateHeldLocked()
	} else if c.channel.windowDueLocked() {
		c.pumpLocked()
	}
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
		n, werr = c.writeQueueLocked(w)
		total += int64(n)
	}
	return total, werr, nil
}

// writeQueueLocked writes the queue to w with mu released. Handlers go on with a new queue meanwhile,
// and what was taken counts against the window until it is written.
func (c *Conn) writeQueueLocked(w io.Writer) (total int, err error) {
	var taken byteQueue
	if queue := &c.in.queue; queue.lent.Len() == 0 {
		taken, *queue = queue.owned, streamQueue{}
	} else { // copy, since w may block for ever and a link's drain waits for its lent buffers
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
