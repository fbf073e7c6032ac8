package table

import (
	"errors"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/plot"
)

// drawSizes plots the rows of the group sizesID, with each library in its best setting at each size.
func drawSizes(results []Result, footnote string) ([]byte, error) {
	// decades holds the logarithm of MB/s, by library and size.
	decades := map[string]map[int]float64{}
	var libraries []string
	var sizes []int
	lowest, highest := math.Inf(1), math.Inf(-1)
	for _, r := range results {
		if r.ID != sizesID || r.Errors != nil {
			continue
		}
		sizes = append(sizes, r.Size)
		byName := slices.SortedFunc(slices.Values(r.Peers), func(a, b Measure) int { return strings.Compare(a.Name, b.Name) })
		for _, m := range append([]Measure{r.Ours}, byName...) {
			library, _, _ := strings.Cut(m.Name, ",")
			if decades[library] == nil {
				decades[library], libraries = map[int]float64{}, append(libraries, library)
			}
			decade := math.Log10(m.Median * float64(r.Size) / 1e6)
			if other, ok := decades[library][r.Size]; !ok || decade > other {
				decades[library][r.Size] = decade
			}
			lowest, highest = min(lowest, math.Floor(decade)), max(highest, math.Ceil(decade))
		}
	}
	if sizes = slices.Compact(sizes); len(sizes) < 2 {
		return nil, errors.New("-svg needs two sizes of " + sizesID)
	}
	octave := func(size int) float64 { return math.Log2(float64(size) / float64(sizes[0])) }
	x := func(size int) float64 { return octave(size) / octave(sizes[len(sizes)-1]) }
	y := func(decade float64) float64 { return (decade - lowest) / (highest - lowest) }

	chart := plot.Chart{
		Title: "RPC with 64 callers on TCP loopback: MB/s each way", XLabel: "size of a call, and of its reply", Footnote: footnote,
	}
	for _, size := range sizes {
		chart.XTicks = append(chart.XTicks, plot.Tick{At: x(size), Label: meter.Bytes(size)})
	}
	for decade := lowest; decade <= highest; decade++ {
		chart.YTicks = append(chart.YTicks, plot.Tick{At: y(decade), Label: meter.Number(math.Pow(10, decade))})
	}
	for _, library := range libraries {
		line := plot.Line{Label: library}
		for _, size := range slices.Sorted(maps.Keys(decades[library])) {
			line.Points = append(line.Points, plot.Point{X: x(size), Y: y(decades[library][size])})
		}
		chart.Lines = append(chart.Lines, line)
	}
	return chart.SVG(), nil
}
