package suite

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/transport"
)

func TestASilentPathIsLeft(t *testing.T) {
	for _, flags := range []string{"-standby", "-links 2", "-addr mem://silent", "-standby -links 2 -addr mem://silent"} {
		t.Run(flags, func(t *testing.T) {
			r := report[StormReport](t, "storm -scenario silent -conns 2 -stacks xprt,xprt-rpc "+flags)
			require.Len(t, r.Storms, 2)
			for _, s := range r.Storms {
				require.Positive(t, s.Breaks)
				require.Positive(t, s.Pauses.P50)
				require.LessOrEqual(t, s.Pauses.P50, s.Pauses.Max)
				require.NotNil(t, s.Moves)
			}
			require.Positive(t, r.Storms[0].Counters.Reconnects)
			if r.Storms[0].Counters.Provider == "tcp" { // a dial under way may slip past an injected silence
				require.Positive(t, r.Storms[0].Moves.All)
				require.Positive(t, r.Storms[1].Moves.All)
			}
		})
	}
}

func TestAStalledServer(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	for _, name := range []string{"pause", "saturate"} {
		t.Run(name, func(t *testing.T) {
			if name == "pause" && runtime.GOOS == "windows" {
				t.Skip("pausing a process needs a Unix")
			}
			r := report[StormReport](t, "storm -conns 3 -stacks xprt,tcp -standby -outage 20ms -duration 20ms -scenario "+name)
			require.True(t, r.Conditions.Standby)
			require.EqualValues(t, 3, r.Storms[0].Breaks)
			require.NotNil(t, r.Storms[0].Moves)
			require.Nil(t, r.Storms[1].Moves)
		})
	}
}

func TestLimitedPaths(t *testing.T) {
	r := report[SweepReport](t, "rpc -rates 100M,25M -links 2 -size 64k -concurrency 2 -rounds 1 -duration 2ms")
	require.Equal(t, 2, r.Conditions.Links)
	for _, p := range r.Points {
		require.Positive(t, p.MBPerSec)
	}
}

func TestSoakOfPaths(t *testing.T) {
	for _, addr := range []string{"mem://paths", "tcp://127.0.0.1:0"} {
		r := report[SoakReport](t, "soak -moves 20 -standby -links 2 -conns 4 -seed 1 -personality default -sharing never -addr "+addr)
		require.GreaterOrEqual(t, r.Runs[0].Moves.All, uint64(20))
	}
}

func TestSoakCatchesACallThatRanTwice(t *testing.T) {
	load := rpcLoad{callers: []*rpcCaller{{}}}
	record := make([]byte, check.MinRecord)
	check.Fill(record, 0, 0)
	load.callers[0].answered.steps.Inc()
	for _, once := range []bool{false, true, false} {
		_, err := load.verify()
		require.Equal(t, once, err == nil, "%v", err)
		load.ledger.See(record)
	}
}

func TestWhenAClientHasSettled(t *testing.T) {
	type paths = []transport.PathStats
	require.True(t, hasAllLinks(paths{{Active: 1, Standby: true}}, 1, 1, true))
	require.False(t, hasAllLinks(paths{{Active: 1, Standby: true}, {}}, 2, 1, true), "its standby would go silent too")
	require.True(t, hasAllLinks(paths{{Active: 1}, {Standby: true}}, 2, 1, true))
	require.False(t, hasAllLinks(paths{{Active: 2}, {}}, 2, 2, false))
	require.True(t, hasAllLinks(paths{{Active: 2}, {Active: 1, Standby: true}}, 2, 3, true))
}
