package oncrdma

import (
	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// A channel is an association on one link: its [link.Source], and what both ends' [resume.Channel] have in common. It
// posts work requests in the order in which they were queued.
type channel struct {
	association *association
	link        *link.Link
	memory      region.ArenaRef

	sendLimit, recvLimit int // the inline thresholds
	backed               int // calls that this side has receives for: the credit word of its messages

	sent, received atomic.Uint64 // bytes

	// Guarded by the association's lock.
	sender   link.Sender
	queue    fifo.Queue[request]
	messages int // in the queue
	closed   bool
}

// A request is a work request that waits for room in the send queue.
type request struct {
	wr   verbs.SendWR
	done *completion

	msg    []byte // from [wire.GetBuffer]; if it is not nil, the request is its Send
	posted *bool  // if not nil, it is set when the message is
}

func (ch *channel) init(s *association, l *link.Link, peer resume.Peer) {
	sizes, shape := codec.ParseInlineSizes(peer.Params.Data), l.Shape()
	ch.association, ch.link, ch.memory.Link = s, l, l
	ch.sendLimit, ch.recvLimit = min(s.opts.inline(), sizes.Recv), min(s.opts.inline(), sizes.Send)
	ch.backed = max(1, min(s.opts.credits(), backedBy(max(shape.RecvDepth, shape.DeepDepth))))
	ch.sender = l.Sender(ch, &s.mu)
}

// header returns the start of a message, in a buffer with room for size bytes more.
func (ch *channel) header(h *codec.RDMAHeader, size int) []byte {
	h.Credits = uint32(ch.backed)
	return h.Append(wire.GetBuffer(h.Size() + size)[:0])
}

// sendLocked queues a message, and takes over its buffer. posted may be nil.
func (ch *channel) sendLocked(msg []byte, posted *bool) {
	if !ch.closed {
		ch.messages++
		ch.queue.Push(request{msg: msg, posted: posted})
	}
}

// postLocked queues a work request with a completion of its own. The completion of a later request would not show that a Read's data has
// arrived, nor on siw that a Write's source is free: TCP goes on sending from those very pages.
func (ch *channel) postLocked(wr verbs.SendWR, done *completion) {
	done.left.Inc()
	if ch.closed {
		done.Completed(sendctx.ErrFlushed)
	} else {
		ch.queue.Push(request{wr: wr, done: done})
	}
}

// Due implements [link.Source].
func (ch *channel) Due() bool { return ch.queue.Len() > 0 }

// Fill implements [link.Source].
func (ch *channel) Fill(batch *sendctx.Ring) (added bool) {
	for ch.queue.Len() > 0 && batch.Room() > 0 && ch.addLocked(batch, ch.queue.Peek()) {
		ch.queue.Pop()
		added = true
	}
	ch.link.KeepArmed(ch.queue.Len() > 0)
	return added
}

// addLocked reports whether the batch, which has room, has taken r.
func (ch *channel) addLocked(batch *sendctx.Ring, r request) bool {
	switch {
	case r.msg != nil:
		buf := batch.Stage(len(r.msg))
		if len(buf) < len(r.msg) { // other links have the large buffers, so no completion may be on its way
			ch.link.RequestTick()
			return false
		}
		batch.Send(copy(buf, r.msg), nil)
		ch.messages--
		ch.countSent(len(r.msg))
		wire.PutBuffer(r.msg)
		if r.posted != nil {
			*r.posted = true
			ch.link.Note(link.Sent)
		}
	case r.done == nil:
		batch.Add(r.wr, nil)
	default:
		batch.Add(r.wr, r.done)
	}
	return true
}

func (ch *channel) closeLocked() {
	ch.closed = true
	for ch.queue.Len() > 0 {
		if r := ch.queue.Pop(); r.done != nil {
			r.done.Completed(sendctx.ErrFlushed)
		}
	}
	ch.memory.Close()
}

func (ch *channel) countSent(n int) {
	ch.sent.Add(uint64(n))
	ch.association.cfg.Counters.Sent.Add(uint64(n))
}

func (ch *channel) countReceived(n int) {
	ch.received.Add(uint64(n))
	ch.association.cfg.Counters.Received.Add(uint64(n))
}

// Polled implements [resume.Channel].
func (ch *channel) Polled() {
	ch.association.mu.Lock()
	defer ch.association.mu.Unlock()
	ch.sender.PumpLocked()
}

// Traffic implements [resume.Channel].
func (ch *channel) Traffic() (sent, received uint64) { return ch.sent.Load(), ch.received.Load() }

// Confirmed implements [resume.Channel]. This wire has no commit to confirm.
func (*channel) Confirmed([]byte) error { return nil }

// Refused implements [resume.Channel]. This wire has no commit to refuse.
func (*channel) Refused() {}

// Owed implements [resume.Channel]. A peer that answers no ping is not watched for silence.
func (*channel) Owed() (owed bool, bytes int) { return false, 0 }

// A completion is the end of some work requests, which are all queued before the first is posted.
type completion struct {
	left   atomic.Int32
	failed atomic.Bool
	signal link.Signal
}

// Completed implements [sendctx.Completer].
func (c *completion) Completed(err error) {
	if err != nil {
		c.failed.Store(true)
	}
	if c.left.Dec() == 0 {
		c.signal.Notify()
	}
}

func (c *completion) succeeded() bool { return c.left.Load() == 0 && !c.failed.Load() }
