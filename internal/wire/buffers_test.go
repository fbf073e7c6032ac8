package wire

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/codec"
)

// A pool keeps only the first byte of a buffer, so a size in the wrong class would reach beyond one.
func TestEachClassOfBuffersHasOneSize(t *testing.T) {
	const largest = codec.MaxCount + codec.MaxPrefix + PayloadSlack
	lastClass := -1
	for n := 1; n <= largest; {
		class, size := sizeClass(n)
		require.Greater(t, class, lastClass)
		require.Less(t, class, len(freeBuffers))
		require.GreaterOrEqual(t, size, n)
		require.LessOrEqual(t, size, max(n+n/8, 2*headroom), "it wastes over an eighth")
		for _, same := range []int{n + (size-n)/2, size} {
			otherClass, otherSize := sizeClass(same)
			require.Equal(t, [2]int{class, size}, [2]int{otherClass, otherSize}, same)
		}
		n, lastClass = size+1, class
	}
}

func TestRoundPayloadAndAFewWordsWasteLittle(t *testing.T) {
	for round := 1 << 10; round <= 1<<30; round *= 2 {
		require.Equal(t, round+headroom, BufferSize(round+12))
	}
}

func TestBufferComesBackAtAnyLength(t *testing.T) {
	for _, n := range []int{0, 1, 128, 129, 5000, 1<<20 + 65} {
		for _, length := range []int{n, 0, n / 2} {
			b := GetBuffer(n)
			require.Len(t, b, n)
			require.Equal(t, BufferSize(n), cap(b))
			PutBuffer(b[:length])
		}
	}
}

func TestWithinAndOverlap(t *testing.T) {
	b := make([]byte, 10)
	require.True(t, Within(b[2:5], b[2:5]))
	require.False(t, Within(b[1:5], b[2:5]))
	require.False(t, Within(b[2:6], b[2:5]))
	require.True(t, Overlap(b[:5], b[4:]))
	require.True(t, Overlap(b[4:5], b))
	require.False(t, Overlap(b[:5], b[5:]))
	require.False(t, Overlap(b[3:3], b))
}
