package meter

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHistogramAgreesWithSorting(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var halves [2]Histogram
	all := make([]time.Duration, 10_000)
	for i := range all {
		all[i] = time.Duration(random.Int64N(1 << random.IntN(36)))
		halves[i%2].Add(all[i])
	}
	h := &halves[0]
	h.Merge(&halves[1])
	slices.Sort(all)
	for _, q := range []float64{0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 1} {
		want := float64(all[int(math.Ceil(q*float64(len(all))))-1])
		require.InDelta(t, want, float64(h.Quantile(q)), want/100, "quantile %v", q)
	}
	var counted uint64
	for _, bar := range h.Bars() {
		shorter, _ := slices.BinarySearch(all, bar.From)
		require.EqualValues(t, shorter, counted)
		counted += bar.Count
	}
	require.Equal(t, h.Count(), counted)
}

func TestHistogramExtremes(t *testing.T) {
	var h Histogram
	require.Zero(t, h.Quantile(0.5))
	require.Empty(t, h.Bars())
	h.Add(-1)
	h.Add(math.MaxInt64)
	require.Zero(t, h.Quantile(0.5))
	require.EqualValues(t, int64(math.MaxInt64), h.Quantile(1))
	var text strings.Builder
	Draw(&text, h.Bars())
	require.Equal(t, 2, strings.Count(text.String(), "50.00%"))
}

func TestFormats(t *testing.T) {
	for _, c := range [][2]string{
		{Count(-123456), "-123,456"}, {Count(1000), "1,000"}, {Number(1234.5), "1,235"}, {Number(9.999), "10.0"},
		{Time(1500), "1.50 µs"}, {Time(2 * time.Second), "2.00 s"},
		{Bytes(64), "64 B"}, {Bytes(1 << 20), "1 MiB"}, {Bytes(-1536), "-1.50 KiB"},
	} {
		require.Equal(t, c[1], c[0])
	}
	for text, want := range map[string]int{"64": 64, "64B": 64, "4k": 4096, "4 KiB": 4096, "1M": 1 << 20} {
		n, err := ParseSize(text)
		require.NoError(t, err)
		require.Equal(t, want, n)
	}
	for _, text := range []string{"", "k", "-1", "1.5M", "4x", "99G"} {
		_, err := ParseSize(text)
		require.ErrorContains(t, err, "not a size", text)
	}
	same := func(v float64) float64 { return v }
	require.Equal(t, []float64{2, 2.5}, []float64{Median([]float64{9, 1, 2}, same), Median([]float64{9, 1, 2, 3}, same)})
}
