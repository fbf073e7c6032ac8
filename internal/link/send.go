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
	mu      *sync.Mutex // the protocol's lock; it guards the fields below too
	posting bool
	asked   bool // PumpLocked has been called during the post
}

// Sender returns the sender for source, whose state mu guards. Keep it in place: do not copy it once
// it is in use.
func (l *Link) Sender(source Source, mu *sync.Mutex) Sender {
	return Sender{link: l, source: source, mu: mu}
}

// PumpLocked posts batches until nothing is due or fits. It releases the lock while it posts. A call
// made meanwhile returns at once, and leaves its work to the next batch.
func (s *Sender) PumpLocked() {
	s.asked = true
	for !s.posting && s.source.Due() {
		batch := s.link.beginBatch()
		if batch == nil {
			return
		}
		if !s.source.Fill(batch) {
			if batch.Starved() {
				s.link.dom.largeSends.await(s.link)
			}
			s.link.postBatch()
			return
		}
		s.postLocked()
	}
}

func (s *Sender) postLocked() {
	s.posting, s.asked = true, false
	s.mu.Unlock()
	s.link.postBatch()
	s.mu.Lock()
	s.posting = false
}

// BeginLocked starts a batch for a protocol that knows what it has to send, and so needs no Fill. It returns nil
// if a post is in progress, the queue is full or the link is over. Otherwise PostLocked must follow.
func (s *Sender) BeginLocked() *sendctx.Ring {
	if s.posting {
		return nil
	}
	batch := s.link.beginBatch()
	if batch != nil && batch.Room() == 0 {
		s.link.postBatch()
		return nil
	}
	return batch
}

// PostLocked posts the batch from BeginLocked, and then whatever became due meanwhile. It releases the lock to post.
func (s *Sender) PostLocked() {
	s.postLocked()
	if s.asked {
		s.PumpLocked()
	}
}

// MaxZeros is the most that SendZeros sends: more than a packet holds on any fabric.
const MaxZeros = 16 << 10

// SendHandshake posts msg, which fits a small send buffer. It and SendZeros are for the time before
// the link's Sender is first used. If they cannot send, the link has failed.
func (l *Link) SendHandshake(msg []byte) {
	batch := l.beginBatch()
	if batch == nil {
		return
	}
	defer l.postBatch()
	if batch.Room() == 0 {
		l.Fail(errNotReceiving)
		return
	}
	batch.Send(copy(batch.Stage(0), msg), nil)
}

// SendZeros posts a message of zeros, as large as the link's messages can be, up to most bytes. It
// does not depend on the large buffers, which other links may all be using.
func (l *Link) SendZeros(most int) {
	batch := l.beginBatch()
	if batch == nil {
		return
	}
	defer l.postBatch()
	most = min(most, MaxZeros)
	if zeros := l.dom.zeros; zeros.Buf != nil {
		zeros.Buf = zeros.Buf[:min(most, l.dom.shape.LargeSendSize)]
		batch.Add(zeros, nil)
		return
	}
	buf := batch.Stage(0)
	clear(buf)
	batch.Send(min(most, len(buf)), nil)
}

// beginBatch starts a batch, or returns nil if the link is over. One goroutine at a time builds a batch,
// and always follows with postBatch.
func (l *Link) beginBatch() *sendctx.Ring {
	if l.failed.Load() || !l.buffers.ring.Begin(l.epoch) {
		return nil
	}
	return l.buffers.ring
}

func (l *Link) postBatch() {
	if err := l.buffers.ring.End(); err != nil {
		l.Fail(err)
	}
}
