package region

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/goxprt/xprt/codec"
)

func TestBlockSizes(t *testing.T) {
	require.EqualValues(t, 1<<20+Headroom, BlockSize(1<<20+codec.MaxCallHeader))
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 1<<30).Draw(t, "n")
		size := BlockSize(n)
		require.GreaterOrEqual(t, size, n)
		require.LessOrEqual(t, size, max(n+n/4, 16<<10)+Headroom)
		require.Equal(t, size, BlockSize(size))
	})
}
