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
	rows := slices.DeleteFunc(slices.Clone(results), func(r Result) bool { return r.ID != sizesID || r.Errors != nil })
	if len(rows) < 2 {
		return nil, errors.New("-svg needs the rows of " + sizesID)
	}
	decades := map[string][]float64{} // of MB/s, by library and row
	lowest, highest := math.Inf(1), math.Inf(-1)
	for i, r := range rows {
		for _, m := range append([]Measure{r.Ours}, r.Peers...) {
			library, _, _ := strings.Cut(m.Name, ",")
			decade := math.Log10(m.Median * float64(r.Size) / 1e6)
			if len(decades[library]) == i {
				decades[library] = append(decades[library], decade)
			}
			decades[library][i] = max(decades[library][i], decade)
			lowest, highest = min(lowest, math.Floor(decade)), max(highest, math.Ceil(decade))
		}
	}
	octave := func(r Result) float64 { return math.Log2(float64(r.Size) / float64(rows[0].Size)) }
	x := func(r Result) float64 { return octave(r) / octave(rows[len(rows)-1]) }
	y := func(decade float64) float64 { return (decade - lowest) / (highest - lowest) }

	chart := plot.Chart{
		Title: "RPC with 64 callers on TCP loopback: MB/s each way", XLabel: "size of a call, and of its reply", Footnote: footnote,
	}
	for _, r := range rows {
		chart.XTicks = append(chart.XTicks, plot.Tick{At: x(r), Label: meter.Bytes(r.Size)})
	}
	for decade := lowest; decade <= highest; decade++ {
		chart.YTicks = append(chart.YTicks, plot.Tick{At: y(decade), Label: meter.Number(math.Pow(10, decade))})
	}
	ours := rows[0].Ours.Name
	peers := slices.DeleteFunc(slices.Sorted(maps.Keys(decades)), func(library string) bool { return library == ours })
	for _, library := range append([]string{ours}, peers...) {
		line := plot.Line{Label: library}
		for i, decade := range decades[library] {
			line.Points = append(line.Points, plot.Point{X: x(rows[i]), Y: y(decade)})
		}
		chart.Lines = append(chart.Lines, line)
	}
	return chart.SVG(), nil
}
