package region

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/codec"
)

func TestBlockSizes(t *testing.T) {
	require.EqualValues(t, 1<<20+headroom, blockSize(1<<20+codec.MaxCallHeader))
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 1<<30).Draw(t, "n")
		size := blockSize(n)
		require.GreaterOrEqual(t, size, n)
		require.LessOrEqual(t, size, max(n+n/4, 16<<10)+headroom)
		require.Equal(t, size, blockSize(size))
	})
}

func TestNextOwnerClearsWhatWasWritten(t *testing.T) {
	const size = 1 << 20
	a := new(Arena)
	defer a.Close()
	get := func(owner uint64) *Block {
		b, err := a.Get(size, owner)
		require.NoError(t, err)
		return b
	}
	b := get(1)
	b.Bytes()[0], b.Bytes()[size-1] = 1, 1
	b.Wrote(1)
	b.Release()

	require.Same(t, b, get(2))
	require.Equal(t, []byte{0, 1}, []byte{b.Bytes()[0], b.Bytes()[size-1]}, "the cost follows what was written")
	b.Release()

	require.Same(t, b, get(3))
	require.Zero(t, b.Bytes()[size-1], "a use that does not say may have written anywhere")
	b.Release()
}
