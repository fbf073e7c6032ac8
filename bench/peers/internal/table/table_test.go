package table

import (
	"encoding/json"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/bench/internal/suite"
)

func TestRowsTakeTurnsAndMeetTheBestPeer(t *testing.T) {
	var order []string
	scripted := func(name string, values ...float64) *probe {
		return &probe{name, func() (figures, error) {
			if len(values) == 0 {
				return nil, errors.New("broken")
			}
			v := values[0]
			order, values = append(order, name), values[1:]
			return figures{perSecond: v, roundTrip: v, cpuTime: 2 * v}, nil
		}}
	}
	ours, low, high := scripted("x", 90, 30, 1), scripted("low", 10, 10, 99), scripted("high", 20, 20, 20)
	r := runner{Program: &suite.Program{Err: io.Discard}, rounds: 3}
	var out strings.Builder
	results := r.measure([]group{newGroup("id", "here",
		versus("rate", perSecond, ours, atLeast(1.5), low, high),
		versus("time", roundTrip, ours, ahead(roundTrip), high, low),
		versus("alone", roundTrip, ours, bar{}),
		versus("peerless", roundTrip, ours, atMost(9), scripted("broken")),
		versus("slowest", roundTrip, ours, bar{}, ours).of(slowestRound),
		versus("worst", roundTrip, high, bar{}, ours).of(worstRound),
		versus("no rounds", roundTrip, ours, bar{}, scripted("broken")).of(worstRound),
	)})
	writeMarkdown(&out, results)
	require.Equal(t, strings.Fields(strings.Repeat("x low high ", 3)), order)
	require.Equal(t, `
### here

| what | xprt | best peer | ratio | CPU µs: xprt | peer |
| --- | --- | --- | --- | --- | --- |
| rate | 30.0 a second | 20.0 (high) | 1.50x | 60.0 | 40.0 |
| time | 30.0 µs | 10.0 (low) | 3.00x | 60.0 | 20.0 |
| alone | 30.0 µs |  |  | 60.0 |  |
| peerless | **failed to run** |  |  |  |  |
| slowest | 90.0 µs | 30.0 (x) | 3.00x | 180 | 60.0 |
| worst | 20.0 µs | 1.00 (x) | 20.0x | 40.0 | 2.00 |
| no rounds | **failed to run** |  |  |  |  |
`, out.String())

	for i, want := range []string{`"bar":"at least 1.5x","met":true`, `"bar":"ahead","met":false`} {
		saved, err := json.Marshal(results[i])
		require.NoError(t, err)
		require.Contains(t, string(saved), want)
	}
}

func TestToolsOutput(t *testing.T) {
	const header = " Mtu : 4096[B]\n TX depth : 64\n #bytes #iterations\n"
	require.Equal(t, figures{halfMedian: 80.5, halfMean: 90.25, period: 180.5},
		readPerftest(header+" 64 1000 75.70 256.84 80.50 \t 90.25 \t 4.74 188.92 256.84\n", 64))
	require.Equal(t, figures{bandwidth: 2.097152, perSecond: 31250, period: 30.517578125}, readPerftest(header+" 64 3000 0.00 2.00 \t 0.03125\n", 64))
	require.Nil(t, readPerftest(header+" 64 500 0.00 0.00 0.000000\n", 64), "a clock that failed to calibrate")
	require.Equal(t, figures{halfMean: 2048, bandwidth: 32, period: 2048},
		readRstream("name bytes xfers iters total time Gb/sec usec/xfer\ncustom 64k 100 1 12m 0.41s 0.26 2048.00\n", 64<<10))
	require.Nil(t, readRstream("rconnect: Connection refused\n", 64))
}

func TestPlotShowsEachLibraryAtItsBest(t *testing.T) {
	at := func(size int, ours, shared, pooled float64) Result {
		return Result{ID: sizesID, Size: size, Ours: Measure{Name: "xprt", Median: ours},
			Peers: []Measure{{Name: "grpc", Median: shared}, {Name: "grpc, a connection each", Median: pooled}}}
	}
	picture, err := drawSizes([]Result{{ID: "other"}, at(100, 1e5, 1e4, 2e4), at(10_000, 1e5, 1e4, 1e3)}, "")
	require.NoError(t, err)
	var parsed struct {
		Lines []struct {
			Points string `xml:"points,attr"`
		} `xml:"polyline"`
	}
	require.NoError(t, xml.Unmarshal(picture, &parsed))
	require.Len(t, parsed.Lines, 2)
	// The axis runs from 1 MB/s at 330 to 1,000 at 96.
	require.Equal(t, "64.0,252.0 730.0,96.0 ", parsed.Lines[0].Points)
	require.Equal(t, "64.0,306.5 730.0,174.0 ", parsed.Lines[1].Points)

	_, err = drawSizes(nil, "")
	require.Error(t, err)
}

func TestLibtirpc(t *testing.T) {
	if _, err := os.Stat("/usr/include/tirpc"); err != nil {
		t.Skip("needs libtirpc-dev")
	}
	w := newWorkshop()
	w.dir = t.TempDir()
	f, err := w.tirpc(300_001, 3).run()
	require.NoError(t, err)
	require.Positive(t, f[perSecond])
	require.Positive(t, f[cpuTime])
}
