package rpcstream

import (
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
)

const (
	// batchSize is how much is gathered for one write, which the peer must take within the patience. With what
	// TLS adds, it fits one frame of a Conn and one TCP packet on loopback. A larger reply is written from its own memory.
	batchSize = 63 << 10
	// The pause between looks at a carrier that has no link doubles between these.
	minLook = 200 * time.Microsecond
	maxLook = 20 * time.Millisecond
)

// A batch is what the writer has gathered.
type batch struct {
	bytes   []byte
	answers bool      // it holds some
	large   *exchange // whose reply follows bytes, or nil
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (b *batch) recycle() {
	*b = batch{bytes: b.bytes[:0]}
	batches.Put(b)
}

func (b *batch) full() bool { return len(b.bytes) >= batchSize || b.large != nil }

// startRecord starts a record whose header, unless the peer is foreign, is followed by size bytes.
func (s *Stream) startRecord(b *batch, h codec.RecordHeader, size int) {
	if s.Foreign {
		b.bytes = codec.AppendMark(b.bytes, size)
	} else {
		size += codec.RecordHeaderSize
		b.bytes = h.Append(codec.AppendMark(b.bytes, size))
	}
	s.traffic.Sent += uint64(size)
}

func (s *Stream) dueLocked() bool {
	return len(s.signals) > 0 || s.serves != nil && s.serves.outbox.Len() > 0 || s.calls != nil && s.calls.dueLocked()
}

// fillLocked takes from the two halves in turn, so that neither starves the other.
func (s *Stream) fillLocked(b *batch) {
	for added := true; added && !b.full(); {
		if s.betweenRecordsLocked() {
			s.addSignalsLocked(b)
		}
		added = s.calls != nil && s.calls.addLocked(b)
		if s.serves != nil && s.betweenRecordsLocked() && s.serves.addLocked(b) {
			added = true
		}
	}
}

func (s *Stream) betweenRecordsLocked() bool { return s.calls == nil || !s.calls.tail.pending() }

func (s *Stream) addSignalsLocked(b *batch) {
	for _, h := range s.signals {
		s.startRecord(b, h, 0)
	}
	s.signals = s.signals[:0]
}

// write sends what is due until the stream fails.
func (s *Stream) write() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.cause == nil {
		if !s.dueLocked() {
			s.due.Wait()
			continue
		}
		if !s.Connected() {
			s.awaitLinkLocked()
			continue
		}
		b := batches.Get().(*batch)
		s.fillLocked(b)
		s.writing = b.answers
		s.mu.Unlock()
		err := s.writeBatch(b)
		s.mu.Lock()
		if err != nil {
			return err
		}
		if b.large != nil {
			b.large.lent = false
			s.changed.Broadcast()
		}
		s.writing = false
		b.recycle()
	}
	return s.cause
}

// awaitLinkLocked keeps calls and replies with the engine while the carrier has no link. So a call can
// still be taken back or go to the next server, and a reply counts as owed. It releases the lock meanwhile.
func (s *Stream) awaitLinkLocked() {
	for pause := minLook; s.cause == nil && !s.Connected(); pause = min(2*pause, maxLook) {
		s.mu.Unlock()
		time.Sleep(pause)
		s.mu.Lock()
	}
}

func (s *Stream) writeBatch(b *batch) error {
	parts := [3][]byte{b.bytes}
	if x := b.large; x != nil {
		parts[1], parts[2] = x.stream, x.data
	}
	for _, part := range parts {
		for piece := range slices.Chunk(part, batchSize) {
			if s.cfg.Patience > 0 {
				_ = s.conn.SetWriteDeadline(time.Now().Add(s.cfg.Patience)) // a conn without deadlines just waits
			}
			gathererOf(s.conn).expect(len(piece))
			if _, err := s.conn.Write(piece); errors.Is(err, os.ErrDeadlineExceeded) {
				return errStalled
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}
