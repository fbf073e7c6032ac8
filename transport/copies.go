package transport

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

// Large data is copied once on its way out, from the user into the buffer that the device sends, and once on
// its way in. The user's goroutine makes both copies, with no lock held. Small data, and any for which the
// link lends no buffer, passes through memory that the Conn owns, under the lock.

const (
	// Writes are worth a loan from lendWrites bytes on; smaller ones may coalesce. Frames that arrive are from lendFrames on.
	lendWrites = smallFrame
	lendFrames = 4 << 10
	// piece bounds what a Read or a Write copies under the lock at a time, and so how long a handler may wait for it.
	piece = 256 << 10
	// lendBehind is the longest backlog that a loan may join. Behind more it would get stuck again and again,
	// and each time the whole queue would be copied to free it.
	lendBehind = 4 << 20
)

// portionLocked returns how many of n bytes to queue at once. A short tail goes along, to share the post. A longer one
// that is not worth a loan is evened out with the portion before it, if then both are.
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
	if len(body) >= lendWrites && c.channel != nil && c.channel.loanSize > 0 && c.out.queue.owned.len <= lendBehind {
		loan = c.channel.link.LendSend()
	}
	if loan == nil {
		if len(head) > 0 {
			c.out.queue.push(head)
		}
		c.out.queue.push(body)
	} else if !c.channel.frameLocked(loan, head, body) {
		return false
	}
	c.out.mode = m
	c.out.written += uint64(len(head) + len(body))
	c.noteMovedLocked()
	return true
}

// frameLocked lays head and body out in loan as frames that lack only their headers, and queues them and
// what does not fit. It releases mu while it copies, and in the end the caller's hold.
func (ch *channel) frameLocked(loan *link.Loan, head, body []byte) bool {
	defer loan.Release()
	c, buf := ch.conn, loan.Bytes()
	c.mu.Unlock()
	size := 0
	for len(body) > 0 && size+ch.maxFrame <= len(buf) {
		payload := buf[size+codec.FrameHeaderSize : size+ch.maxFrame]
		h := copy(payload, head)
		n := copy(payload[h:], body)
		head, body = nil, body[n:]
		size += codec.FrameHeaderSize + h + n
	}
	c.mu.Lock()
	if !ch.open || c.out.fin || c.out.discarded || c.ended {
		return false
	}
	for at := 0; at < size; at += ch.maxFrame {
		frame := buf[at:min(at+ch.maxFrame, size)]
		loan.Hold()
		c.out.queue.pushLent(loan, frame[codec.FrameHeaderSize:], frame)
	}
	c.out.queue.push(body)
	return true
}

// placeLocked puts payload, which is the link's until the handler returns, into the inbound stream.
func (ch *channel) placeLocked(payload []byte) {
	in := &ch.conn.in
	if d := &ch.conn.delivery; d.to != nil && !d.busy && in.queue.len == 0 {
		d.next = payload
		return
	}
	if len(payload) >= lendFrames && !ch.conn.unaccepted && in.queue.owned.len <= lendBehind {
		if loan := ch.link.LendReceived(); loan != nil {
			in.queue.pushLent(loan, payload, nil)
			return
		}
	}
	if in.mode == modeBytes && in.queue.len == 0 {
		n := copy(in.direct[in.directN:], payload)
		in.directN += n
		if n == len(payload) {
			return
		}
		payload = payload[n:]
	}
	in.queue.push(payload)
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

// collectLocked has the receives reposted that a reader has given back, if the peer may be waiting for them.
// Otherwise frames are sure to come, which do that. It may release mu.
func (c *Conn) collectLocked() {
	if ch := c.channel; ch != nil && ch.credits.worthGranting(ch.link.Receives()-ch.credits.granted) {
		c.unlocked(ch.link.Collect)
	}
}

// popUnlocked moves the first bytes of the inbound stream, which are from, into p with mu released.
func (c *Conn) popUnlocked(p []byte, loan *link.Loan, from []byte) {
	loan.Hold() // the queue may give its own back meanwhile
	c.mu.Unlock()
	copy(p, from)
	c.mu.Lock()
	loan.Release()
	if c.user == userOpen { // or else the queue is gone
		c.in.queue.drop(len(p))
	}
}

// GiveBack implements [link.Borrower].
func (ch *channel) GiveBack() { ch.Close() }

// unlocked runs what may be long, and must not keep handlers waiting.
func (c *Conn) unlocked(f func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	f()
}
