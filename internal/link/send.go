package link

import (
	"sync"

	"github.com/goxprt/xprt/sendctx"
)

// A Source is what a protocol has to send on one link. Its methods run under the [Sender]'s lock.
type Source interface {
	// Due reports whether Fill may have something to add. It is false once the protocol has left
	// the link.
	Due() bool
	// Fill adds what is due and fits to a batch, and reports whether it added anything.
	Fill(batch *sendctx.Ring) bool
}

// A Sender posts a protocol's work requests on one link. A link has one at most.
type Sender struct {
	link    *Link
	source  Source
	mu      *sync.Mutex // the protocol's; it guards posting too
	posting bool
}

// Sender returns the sender for source, whose state mu guards. Keep it in place: do not copy it once
// it is in use.
func (l *Link) Sender(source Source, mu *sync.Mutex) Sender {
	return Sender{link: l, source: source, mu: mu}
}

// PumpLocked posts batches until nothing is due or fits. It releases the lock while it posts. A call
// made meanwhile returns at once, and leaves its work to the next batch.
func (s *Sender) PumpLocked() {
	for !s.posting && s.source.Due() {
		batch := s.link.begin()
		if batch == nil {
			return
		}
		if !s.source.Fill(batch) {
			s.link.end()
			return
		}
		s.posting = true
		s.mu.Unlock()
		s.link.end()
		s.mu.Lock()
		s.posting = false
	}
}

// SendFirst posts a message of the handshake, padded with zeros to size bytes. It must return before
// the link's Sender is first used. If it cannot send, the link has failed.
func (l *Link) SendFirst(msg []byte, size int) {
	batch := l.begin()
	if batch == nil {
		return
	}
	defer l.end()
	size = max(size, len(msg))
	buf := batch.Stage(size)
	if len(buf) < size {
		l.Fail(errNoBuffer)
		return
	}
	clear(buf[copy(buf, msg):size]) // a large buffer has held other links' data
	batch.Send(size, nil)
}

// begin starts a batch, or returns nil if the link is over. One goroutine at a time builds a batch,
// and always follows with end.
func (l *Link) begin() *sendctx.Ring {
	if l.failed.Load() || !l.buffers.ring.Begin(l.epoch) {
		return nil
	}
	return l.buffers.ring
}

// end posts the batch.
func (l *Link) end() {
	if err := l.buffers.ring.End(); err != nil {
		l.Fail(err)
	}
}
