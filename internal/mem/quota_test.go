package mem

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAQuotaEndsUpInEqualParts(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		q, held := &Quota{Limit: 100 + random.IntN(10_000)}, make([]int, 1+random.IntN(20))
		for range 200 {
			h := &held[random.IntN(len(held))]
			least := random.IntN(*h + 1)
			*h = q.Resize(*h, least, random.IntN(2*q.Limit))
			require.True(t, *h >= least && q.Used() <= q.Limit, "seed %d", seed)
		}
		for range 500 {
			for i := range held {
				held[i] = q.Resize(held[i], 0, q.Limit)
			}
		}
		require.LessOrEqual(t, slices.Max(held)-slices.Min(held), 2, "seed %d: %v", seed, held)
		require.Greater(t, q.Used(), q.Limit*6/10, "seed %d", seed)
		for _, h := range held {
			q.Resize(h, 0, 0)
		}
		require.Zero(t, q.Used())
	}
}
