package suite

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// The picture's size, and the edges of the plot within it.
const (
	svgWidth, svgHeight = 760, 400
	left, right         = 64.0, 730.0
	top, bottom         = 96.0, 330.0
)

// colours stay apart for readers who are colour-blind.
var colours = []string{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"}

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
	x := func(t time.Duration) float64 { return left + (right-left)*float64(t)/float64(end) }
	y := func(share float64) float64 { return bottom - (bottom-top)*share }

	var b bytes.Buffer
	text := func(x, y float64, attributes, s string) {
		fmt.Fprintf(&b, "<text x=\"%.1f\" y=\"%.1f\" %s>%s</text>\n", x, y, attributes, html.EscapeString(s))
	}
	line := func(x1, y1, x2, y2 float64, colour string, width int) {
		fmt.Fprintf(&b, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\" stroke-width=\"%d\"/>\n", x1, y1, x2, y2, colour, width)
	}
	title := fmt.Sprintf("Clients working, of %s: %s", meter.Count(r.Conns), r.Scenario)
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="sans-serif" font-size="12" fill="#333" role="img">`+"\n<title>%s</title>\n"+
		`<rect width="100%%" height="100%%" fill="#fff"/>`+"\n", svgWidth, svgHeight, html.EscapeString(title))
	text(left, 28, `font-size="16" font-weight="bold"`, title)
	for quarter := range 5 {
		at := y(float64(quarter) / 4)
		line(left, at, right, at, "#e4e4e4", 1)
		text(left-8, at+4, `text-anchor="end"`, fmt.Sprintf("%d%%", 25*quarter))
	}
	for t := time.Duration(0); t <= end; t += step {
		line(x(t), bottom, x(t), bottom+5, "#888", 1)
		text(x(t), bottom+19, `text-anchor="middle"`, t.String())
	}
	text((left+right)/2, bottom+38, `text-anchor="middle"`, "time since the first break")
	text(left, svgHeight-10, `font-size="11" fill="#666"`, r.Conditions.Layout+"; "+r.Conditions.Machine)

	for i, s := range r.Storms {
		colour := colours[i%len(colours)]
		fmt.Fprintf(&b, `<path fill="none" stroke="%s" stroke-width="2" stroke-linejoin="round" d="M%.1f %.1f`, colour, left, top)
		for _, p := range s.Curve {
			fmt.Fprintf(&b, "H%.1fV%.1f", x(p.At), y(float64(p.Working)/float64(r.Conns)))
		}
		fmt.Fprintf(&b, "H%.1f\"/>\n", right)
		keyX, keyY := left+float64(i%3)*(right-left)/3, 54+float64(i/3)*18
		line(keyX, keyY-4, keyX+20, keyY-4, colour, 3)
		text(keyX+26, keyY, "", s.label())
	}
	b.WriteString("</svg>\n")
	return b.Bytes()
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
