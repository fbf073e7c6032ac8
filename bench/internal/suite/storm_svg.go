package suite

import (
	"fmt"
	"math"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/plot"
)

// drawCurves plots the clients that work against time, one line for each stack.
func drawCurves(r StormReport) []byte {
	end := time.Microsecond
	for _, s := range r.Storms {
		if len(s.Curve) > 0 {
			end = max(end, s.Curve[len(s.Curve)-1].At)
		}
	}
	step := roundStep(end / 7)
	end = (end/step + 1) * step
	x := func(t time.Duration) float64 { return float64(t) / float64(end) }

	chart := plot.Chart{
		Title:    fmt.Sprintf("Clients working, of %s: %s", meter.Count(r.Conns), r.Scenario),
		XLabel:   "time since the first break",
		Footnote: r.Conditions.Layout + "; " + r.Conditions.Machine,
	}
	for percent := 0; percent <= 100; percent += 25 {
		chart.YTicks = append(chart.YTicks, plot.Tick{At: float64(percent) / 100, Label: fmt.Sprintf("%d%%", percent)})
	}
	for t := time.Duration(0); t <= end; t += step {
		chart.XTicks = append(chart.XTicks, plot.Tick{At: x(t), Label: t.String()})
	}
	for _, s := range r.Storms {
		height := 1.0
		points := []plot.Point{{Y: height}}
		for _, p := range s.Curve {
			next := float64(p.Working) / float64(r.Conns)
			points = append(points, plot.Point{X: x(p.At), Y: height}, plot.Point{X: x(p.At), Y: next})
			height = next
		}
		chart.Lines = append(chart.Lines, plot.Line{Label: s.label(), Points: append(points, plot.Point{X: 1, Y: height})})
	}
	return chart.SVG()
}

// roundStep returns the least of 1, 2 or 5 times a power of ten that is not under d.
func roundStep(d time.Duration) time.Duration {
	unit := time.Duration(math.Pow10(int(math.Log10(float64(d)))))
	for _, factor := range []time.Duration{1, 2, 5} {
		if factor*unit >= d {
			return factor * unit
		}
	}
	return 10 * unit
}
