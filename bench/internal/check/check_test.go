package check

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func record(sender uint32, seq uint64) []byte {
	p := make([]byte, 40)
	Fill(p, sender, seq)
	return p
}

func TestLedger(t *testing.T) {
	var l Ledger
	for _, p := range [][]byte{record(1, 0), record(2, 0), record(1, 1), record(1, 1), record(2, 3), nil} {
		l.See(p)
	}
	for i := range 40 {
		p := record(1, 2)
		p[i] ^= 1
		l.See(p)
	}
	require.Equal(t, Tally{Good: 4, Lost: 2, Repeated: 1, Corrupted: 41}, l.Tally())
}

func TestStream(t *testing.T) {
	sender := NewStream(7)
	receiver := sender
	for range 2 * period / MaxChunk { // past the end of the pattern, in other pieces than were sent
		p := sender.Next(MaxChunk)
		require.NoError(t, receiver.Verify(p[:1000]))
		require.NoError(t, receiver.Verify(p[1000:]))
	}
	next, other := sender.Next(100), NewStream(8)
	for name, p := range map[string][]byte{
		"lost": next[1:], "repeated": slices.Concat(next[:50], next[:50]), "another's": other.Next(100),
		"corrupted": slices.Concat(next[:99], []byte{next[99] + 1}),
	} {
		r := receiver
		require.Error(t, r.Verify(p), name)
	}
}
