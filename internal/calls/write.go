package calls

import (
	"context"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/wire"
)

const (
	// maxWrite is the most in one write, which is one post.
	maxWrite = 512 << 10
	// batchSize is the most of that which is made outside the Conn's send buffers. With what TLS adds, it fits two frames of a Conn.
	batchSize = 127 << 10
	// minRoom is the least that is worth a write. The smallest window frees more.
	minRoom = 1 << 10
	// maxCorked is how many payloads may wait for a woken caller to write them.
	maxCorked = 32
)

// A writer decides what leaves next. A batch is made only when the connection can take it. So a call that has not
// left can be taken back, and whatever is small waits for no more than the connection's window.
type writer struct {
	control []byte               // encoded frames without a payload; they go first
	fresh   fifo.List[*exchange] // payloads that have not begun
	flowing fifo.List[*exchange] // payloads that have begun, and may go on; they take turns
	busy    bool                 // somebody is writing
	blocked bool                 // the connection had no room
}

func (t *Trunk) sendControlLocked(f codec.CallFrame) {
	if t.phase != ended {
		t.writer.control = f.Append(t.writer.control)
	}
}

// maxControl is more than a peer can make this side queue while it keeps to its windows: a few frames for each call.
func (t *Trunk) maxControl() int {
	return 128 * (2*streamClass*t.cfg.Credits + t.cfg.MaxStreams + t.group.credits[streamClass].used)
}

// sendLocked queues a payload.
func (x *exchange) sendLocked(p outPayload) {
	for _, part := range p.parts {
		p.size += len(part)
	}
	x.out = p
	x.trunk.writer.fresh.Push(&x.node, x)
}

func (x *exchange) takeGrantLocked(from, n int) error {
	out := &x.out
	switch {
	case out.source == nil: // it has been given up
	case !out.begun, out.sent < out.allowed, from < out.sent, from > out.sent && !out.offered, n == 0, n > out.size-from:
		return wire.Violation("it grants %d bytes of the call %d out of turn", n, x.id)
	default:
		out.skip(from - out.sent)
		out.allowed = from + n
		out.offered = out.offered && out.source != source(x.stream) // a message's grant is for all the rest
		x.trunk.writer.flowing.Push(&x.node, x)
		x.trunk.wakeLocked(x.sender())
	}
	return nil
}

// sender returns who waits for the payload that is being sent, and may as well write it.
func (x *exchange) sender() *waiter {
	if x.stream != nil && x.out.source == source(x.stream) {
		return &x.stream.sender
	}
	return &x.waiter
}

func (t *Trunk) writableLocked() bool {
	w := &t.writer
	return len(w.control)+w.fresh.Len()+w.flowing.Len() > 0 && !w.busy && !w.blocked && t.phase != ended
}

// writeLocked writes one batch if it can, and reports whether it did. It releases mu meanwhile.
func (t *Trunk) writeLocked() bool {
	w := &t.writer
	if !t.writableLocked() {
		return false
	}
	room := t.carrier.room()
	if w.blocked = room < minRoom; w.blocked {
		return false
	}
	room = min(room, maxWrite)
	composed := t.composeLocked(room)
	batch := t.fillLocked(wire.GetBuffer(batchSize)[:0], min(room-composed, batchSize))
	w.busy = true
	t.mu.Unlock()
	t.cfg.Counters.Sent.Add(uint64(composed + len(batch)))
	err := t.carrier.write(batch, composed > 0)
	wire.PutBuffer(batch)
	t.mu.Lock()
	w.busy = false
	if err != nil {
		t.endLocked(err)
	}
	return true
}

// composeLocked starts a batch of up to size bytes in the Conn's send buffers, which saves large payloads a copy. It
// returns how many bytes it has put there.
func (t *Trunk) composeLocked(size int) (composed int) {
	for t.writer.dueIsLarge() && size-composed >= rawconn.MinLoan && t.carrier.composes() {
		n := t.carrier.raw.Compose((*composer)(t), size-composed)
		if n == 0 {
			break
		}
		composed += n
	}
	return composed
}

// dueIsLarge reports whether about rawconn.MinLoan bytes or more could be written.
func (w *writer) dueIsLarge() bool {
	due := 0
	for x := range w.flowing.All {
		if due += x.out.allowed - x.out.sent; due >= rawconn.MinLoan {
			return true
		}
	}
	for x := range w.fresh.All {
		if !x.out.offered {
			due += x.out.size
		}
		if due >= rawconn.MinLoan {
			return true
		}
	}
	return false
}

// composer is a locked Trunk as a [rawconn.Composer].
type composer Trunk

func (c *composer) Fill(p []byte) int { return len((*Trunk)(c).fillLocked(p[:0], len(p))) }

// fillLocked appends up to size bytes to b, which is empty. New payloads go ahead of those that flow, but each batch
// has some of those too, so that neither starves.
func (t *Trunk) fillLocked(b []byte, size int) []byte {
	w := &t.writer
	n := min(len(w.control), size)
	b = append(b, w.control[:n]...)
	w.control = w.control[:copy(w.control, w.control[n:])]

	forFresh := size
	if w.flowing.Len() > 0 {
		forFresh /= 2
	}
	for w.fresh.Len() > 0 && len(b)+codec.MaxCallFrame < forFresh {
		b = w.fresh.Pop().addFrameLocked(b, forFresh)
	}
	for w.flowing.Len() > 0 && len(b)+codec.MaxCallFrame < size {
		b = w.flowing.Pop().addFrameLocked(b, size)
	}
	return b
}

// addFrameLocked appends the payload's next frame to b, up to size bytes in all.
func (x *exchange) addFrameLocked(b []byte, size int) []byte {
	out, f := &x.out, &x.trunk.frame
	*f = codec.CallFrame{Kind: codec.KindPiece, Flags: x.side}
	if !out.begun {
		out.allowed, out.begun = out.source.beginLocked(f), true
	}
	n := min(out.allowed-out.sent, codec.MaxPiece, size-len(b)-f.Kind.HeaderSize())
	f.ID, f.Length = x.id, uint32(n)
	b = out.take(f.Append(b), n)
	if out.claim != nil {
		out.claim.Moved(n)
	}
	switch from := out.source; {
	case out.sent == out.size && !out.offered:
		x.out = outPayload{}
		from.sentLocked()
	case out.sent < out.allowed:
		x.trunk.writer.flowing.Push(&x.node, x)
	}
	return b
}

// pushLocked has a user's goroutine write its own payload for as long as that needs no waiting. It releases mu meanwhile.
func (x *exchange) pushLocked(ctx context.Context) {
	t := x.trunk
	for t.mayWriteLocked() && x.node.Listed() && ctx.Err() == nil {
		if !t.writeLocked() {
			return
		}
	}
}

// flushLocked writes what is due, or wakes a worker for that. Whoever has queued something, or was woken, calls it
// before it unlocks for good. It releases mu meanwhile.
func (t *Trunk) flushLocked() {
	if t.mayWriteLocked() {
		t.writeLocked()
	}
	t.wakeWorkerLocked()
}

// mayWriteLocked reports whether a user's goroutine should write. Only a worker may block in a write.
func (t *Trunk) mayWriteLocked() bool { return t.carrier.raw != nil && !t.corkedLocked() }

// corkedLocked leaves the writing to the last of the callers that a batch of replies has woken. They tend to call
// again at once, and so their calls share one write.
func (t *Trunk) corkedLocked() bool { return t.workers.woken > 0 && t.writer.fresh.Len() < maxCorked }
