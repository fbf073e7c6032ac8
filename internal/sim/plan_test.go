package sim

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPlanSurvivesItsCommand(t *testing.T) {
	for seed := range uint64(200) {
		plan := Draw(seed)
		require.Equal(t, plan, Draw(seed))
		require.NotContains(t, plan.String(), "'", "the command quotes it")
		require.Equal(t, plan, parse(t, plan.String()))
	}
}

func TestShrinkKeepsOnlyWhatFails(t *testing.T) {
	fails := func(p Plan) bool {
		return slices.ContainsFunc(p.Groups, func(g Group) bool {
			return g.Standby && slices.ContainsFunc(g.Jobs, func(j Job) bool { return j.Size > 1000 })
		})
	}
	shrunk := 0
	for seed := range uint64(100) {
		plan := Draw(seed)
		if !fails(plan) {
			continue
		}
		shrunk++
		least := Shrink(plan, fails)
		require.Equal(t, Draw(seed), plan, "the original has changed")
		g := least.Groups[0]
		require.Equal(t, Plan{Groups: []Group{{Peers: 1, RPC: g.RPC, Standby: true, Paths: g.Paths[:1], Jobs: g.Jobs[:1]}}}, least)
		require.Equal(t, 1, g.Jobs[0].Count)
		require.InDelta(t, 1500, g.Jobs[0].Size, 500)
	}
	require.Greater(t, shrunk, 10)
}
