package check

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
)

// MaxChunk is the most that a Stream makes or checks at a time.
const MaxChunk = 256 << 10

// period is prime, so that no run of whole buffers is a multiple of it and can vanish unseen.
const period = 1_000_003

var pattern = sync.OnceValue(func() []byte {
	p := make([]byte, period, period+MaxChunk)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // never fails
	return append(p, p[:MaxChunk]...)
})

// A Stream is a position in a sequence of random bytes. Sender and receiver each have one, from
// the same seed.
type Stream struct {
	start uint64
	// Offset counts the bytes so far.
	Offset uint64
}

// NewStream returns the start of the sequence that seed picks.
func NewStream(seed uint64) Stream { return Stream{start: seed * 0x9e3779b97f4a7c15 % period} }

// Next returns the next n bytes, which must not be changed.
func (s *Stream) Next(n int) []byte {
	at := (s.start + s.Offset) % period
	s.Offset += uint64(n)
	return pattern()[at:][:n]
}

// Verify returns an error unless p is what comes next.
func (s *Stream) Verify(p []byte) error {
	offset := s.Offset
	want := s.Next(len(p))
	if bytes.Equal(p, want) {
		return nil
	}
	for i := 0; ; i++ {
		if p[i] != want[i] {
			return fmt.Errorf("data was lost, repeated or corrupted: byte %d is %#02x, not %#02x", offset+uint64(i), p[i], want[i])
		}
	}
}
