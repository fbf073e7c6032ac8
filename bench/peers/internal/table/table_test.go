package table

import (
	"encoding/json"
	"errors"
	"io"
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
			return figures{perSecond: v, roundTrip: v}, nil
		}}
	}
	ours, low, high := scripted("x", 90, 30, 1), scripted("low", 10, 10, 99), scripted("high", 20, 20, 20)
	r := runner{Program: &suite.Program{Err: io.Discard}, rounds: 3}
	var out strings.Builder
	results := r.measure([]group{{"id", "here", []row{
		versus("rate", perSecond, ours, atLeast(1.5), low, high),
		versus("time", roundTrip, ours, ahead(roundTrip), high, low),
		versus("alone", roundTrip, ours, bar{}),
		versus("peerless", roundTrip, ours, atMost(9), scripted("broken")),
	}}})
	writeMarkdown(&out, results)
	require.Equal(t, strings.Fields(strings.Repeat("x low high ", 3)), order)
	require.Equal(t, `| where | what | xprt | best peer | ratio |
| --- | --- | --- | --- | --- |
| here | rate | 30.0 a second | 20.0 (high) | 1.50x |
| here | time | 30.0 µs | 10.0 (low) | 3.00x |
| here | alone | 30.0 µs |  |  |
| here | peerless | **failed to run** |  |  |
`, out.String())

	for i, want := range []string{`"bar":"at least 1.5x","met":true`, `"bar":"ahead","met":false`} {
		saved, err := json.Marshal(results[i])
		require.NoError(t, err)
		require.Contains(t, string(saved), want)
	}
}

func TestToolsOutput(t *testing.T) {
	const header = " Mtu : 4096[B]\n TX depth : 64\n #bytes #iterations\n"
	require.Equal(t, figures{halfMedian: 80.5, halfMean: 90.25},
		readPerftest(header+" 64 1000 75.70 256.84 80.50 \t 90.25 \t 4.74 188.92 256.84\n", 64))
	require.Equal(t, figures{bandwidth: 2.097152, perSecond: 31250}, readPerftest(header+" 64 3000 0.00 2.00 \t 0.03125\n", 64))
	require.Nil(t, readPerftest(header+" 64 500 0.00 0.00 0.000000\n", 64), "a clock that failed to calibrate")
	require.Equal(t, figures{halfMean: 2048, bandwidth: 32},
		readRstream("name bytes xfers iters total time Gb/sec usec/xfer\ncustom 64k 100 1 12m 0.41s 0.26 2048.00\n", 64<<10))
	require.Nil(t, readRstream("rconnect: Connection refused\n", 64))
}
