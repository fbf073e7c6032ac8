package region

import (
	"maps"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func oneByteBuffers(n int) (all []*Buffer) {
	memory := make([]byte, n)
	for i := range memory {
		all = append(all, &Buffer{Block: Block{mem: memory[i : i+1]}})
	}
	return all
}

// Every version is checked at the end, since a look-up may still be in an old one.
func TestIndexFindsTheFloorInEveryVersion(t *testing.T) {
	all := oneByteBuffers(24)
	rapid.Check(t, func(t *rapid.T) {
		var x *index
		listed, versions := map[*Buffer]bool{}, map[*index]map[*Buffer]bool{}
		for _, i := range rapid.SliceOf(rapid.IntRange(0, len(all)-1)).Draw(t, "changes") {
			b := all[i]
			if listed[b] = !listed[b]; listed[b] {
				x = x.with(b)
			} else {
				x = x.without(b)
			}
			versions[x] = maps.Clone(listed)
		}
		for x, listed := range versions {
			var want *Buffer
			for _, b := range all {
				if listed[b] {
					want = b
				}
				require.Same(t, want, x.floor(Address(b.mem)))
			}
		}
	})
}

func TestIndexCopiesLittleForAnUpdate(t *testing.T) {
	all := oneByteBuffers(20000)
	var x *index
	for _, b := range all { // in order, which is the worst for a plain tree
		x = x.with(b)
	}
	for _, b := range []*Buffer{all[0], all[len(all)/2], all[len(all)-1]} {
		require.Less(t, testing.AllocsPerRun(10, func() { x = x.without(b).with(b) }), 300.0)
	}
}
