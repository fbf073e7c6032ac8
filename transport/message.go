package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/goxprt/xprt/codec"
)

// Messages travel in the byte stream as fragments, so they share its window, replay and
// coalescing, and one of any size streams through bounded buffers.

// SendMessage sends p, which may be empty, as one message. It blocks as Write does. If it returns
// nil the Conn has the whole message; after an error the peer gets none of it.
func (c *Conn) SendMessage(ctx context.Context, p []byte) error {
	c.mu.Lock()
	err := c.sendMessageLocked(ctx, p)
	c.endWrite(len(p))
	return c.opError("write", err)
}

func (c *Conn) sendMessageLocked(ctx context.Context, p []byte) error {
	if len(p) > c.maxMessage {
		return fmt.Errorf("%w: %d bytes, and the limit is %d; split it, or raise Config.MaxMessage on both sides",
			ErrMessageTooLarge, len(p), c.maxMessage)
	}
	if err := c.enterLocked(ctx, &c.writers); err != nil {
		return err
	}
	defer c.writers.leave()
	// Each fragment leaves room for one that withdraws the message.
	const overhead = 2 * codec.FragmentHeaderSize
	for rest := p; ; {
		room, err := c.awaitRoomLocked(ctx, modeMessages, overhead+min(1, len(rest)))
		if err != nil {
			if c.out.midMessage {
				c.abortMessageLocked()
				c.pumpLocked()
			}
			return err
		}
		n := c.portionLocked(codec.FragmentHeaderSize+min(len(rest), room-overhead)) - codec.FragmentHeaderSize
		kind := codec.FragmentMore
		if n == len(rest) {
			kind = codec.FragmentLast
		}
		header := codec.FragmentHeader(kind, n)
		if !c.queueLocked(modeMessages, header[:], rest[:n]) {
			continue
		}
		if kind == codec.FragmentLast {
			c.count.messagesSent++
			c.count.bytesSent += uint64(len(p))
		}
		rest, c.out.midMessage = rest[n:], kind == codec.FragmentMore
		c.pumpLocked()
		if kind == codec.FragmentLast {
			return nil
		}
		c.relock()
	}
}

func (c *Conn) abortMessageLocked() {
	c.out.midMessage = false
	if !c.out.discarded && !c.ended {
		header := codec.FragmentHeader(codec.FragmentAbort, 0)
		c.queueLocked(modeMessages, header[:], nil)
	}
}

// assembly is the message being received. It belongs to the reader whose turn it is.
type assembly struct {
	saved     [][]byte // the parts read by calls that gave up; they are joined when the message is whole
	savedSize int
	open      bool  // its first header has been read
	left      int   // bytes to come in the current fragment
	last      bool  // the current fragment ends the message
	err       error // the peer broke the format
}

func (a *assembly) release() { a.saved, a.savedSize = nil, 0 }

// join puts the saved pieces, of size bytes in all, in front of msg.
func join(saved [][]byte, size int, msg []byte) []byte {
	whole := slices.Grow(msg, size)[:size+len(msg)]
	copy(whole[size:], msg)
	rest := whole
	for _, piece := range saved {
		rest = rest[copy(rest, piece):]
	}
	return whole
}

// ReceiveMessage waits for the next whole message and returns it, in buf if that has the capacity.
// buf may be nil. After the peer's last message it returns io.EOF. If it gives up in the middle of
// a message, nothing is lost: the next call returns that message.
func (c *Conn) ReceiveMessage(ctx context.Context, buf []byte) ([]byte, error) {
	c.mu.Lock()
	msg, err := c.receiveMessageLocked(ctx, buf[:0])
	c.mu.Unlock()
	if errors.Is(err, codec.ErrMalformed) {
		c.session.End(err) // the bytes are acknowledged, so no new link could mend them
	}
	return msg, c.opError("read", err)
}

func (c *Conn) receiveMessageLocked(ctx context.Context, msg []byte) ([]byte, error) {
	if err := c.enterLocked(ctx, &c.readers); err != nil {
		return nil, err
	}
	defer c.readers.leave()
	a := &c.in.message
	msg, err := c.assembleLocked(ctx, msg)
	if err == nil && c.user != userOpen { // the saved pieces are gone
		err = net.ErrClosed
	}
	if err == nil {
		if saved, size := a.saved, a.savedSize; size > 0 {
			a.release()
			c.updateHeldLocked()
			c.unlocked(func() { msg = join(saved, size, msg) })
		}
		c.count.messagesReceived++
		c.count.bytesReceived += uint64(len(msg))
		return msg, nil
	}
	if errors.Is(err, io.EOF) && (a.open || c.in.queue.len > 0) {
		a.err = fmt.Errorf("%w: the stream ends within a message", codec.ErrMalformed)
		return nil, a.err
	}
	if len(msg) > 0 {
		c.unlocked(func() { msg = slices.Clone(msg) })
		a.saved, a.savedSize = append(a.saved, msg), a.savedSize+len(msg)
		if c.user != userOpen {
			a.release()
		}
		c.updateHeldLocked()
	}
	return nil, err
}

// assembleLocked appends to msg until it is whole.
func (c *Conn) assembleLocked(ctx context.Context, msg []byte) ([]byte, error) {
	a, queue := &c.in.message, &c.in.queue
	for a.err == nil {
		switch {
		case a.left == 0 && a.last:
			a.open, a.last = false, false
			return msg, nil
		case a.left == 0:
			if err := c.awaitInputLocked(ctx, modeMessages, codec.FragmentHeaderSize); err != nil {
				return msg, err
			}
			msg = c.nextFragmentLocked(msg)
		case len(msg) == cap(msg):
			// Grow by what has arrived, and not by the size that the peer announces, which may be a lie.
			more := min(a.left, max(queue.len, 512))
			if !a.last {
				more = max(more, min(len(msg), c.maxMessage-len(msg)))
			}
			c.unlocked(func() { msg = slices.Grow(msg, more) })
		default:
			if err := c.awaitInputLocked(ctx, modeMessages, 1); err != nil {
				return msg, err
			}
			n := c.takeLocked(msg[len(msg):min(cap(msg), len(msg)+min(a.left, piece))])
			msg, a.left = msg[:len(msg)+n], a.left-n
			c.consumeLocked(n)
			if n == piece {
				c.relock()
			}
		}
	}
	return nil, a.err
}

// nextFragmentLocked reads a fragment's header. It returns msg, emptied if the sender has withdrawn the message.
func (c *Conn) nextFragmentLocked(msg []byte) []byte {
	a := &c.in.message
	var header [codec.FragmentHeaderSize]byte
	c.takeLocked(header[:])
	kind, n, err := codec.ParseFragmentHeader(header)
	if err == nil && n > c.maxMessage-a.savedSize-len(msg) {
		err = fmt.Errorf("%w: the peer's message is larger than the agreed %d bytes", codec.ErrMalformed, c.maxMessage)
	}
	a.left, a.last, a.open, a.err = n, kind == codec.FragmentLast, kind != codec.FragmentAbort, err
	c.consumeLocked(len(header))
	if kind == codec.FragmentAbort {
		a.release()
		return msg[:0]
	}
	return msg
}
