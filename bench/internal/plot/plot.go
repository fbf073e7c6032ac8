// Package plot draws line charts as SVG.
package plot

import (
	"bytes"
	"fmt"
	"html"
)

// A Chart places everything by shares of its axes: from 0, at the left or the bottom, to 1.
type Chart struct {
	Title, XLabel, Footnote string
	XTicks, YTicks          []Tick
	Lines                   []Line
}

// A Tick is a label on an axis.
type Tick struct {
	At    float64
	Label string
}

// A Line joins its points with straight pieces.
type Line struct {
	Label  string
	Points []Point
}

// A Point is a place in a Chart.
type Point struct{ X, Y float64 }

// The picture's size, and the edges of the plot within it.
const (
	width, height = 760, 400
	left, right   = 64.0, 730.0
	top, bottom   = 96.0, 330.0
)

// colours stay apart for readers who are colour-blind.
var colours = []string{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"}

func x(share float64) float64 { return left + (right-left)*share }
func y(share float64) float64 { return bottom - (bottom-top)*share }

// SVG draws c.
func (c Chart) SVG() []byte {
	var b bytes.Buffer
	text := func(x, y float64, attributes, s string) {
		fmt.Fprintf(&b, "<text x=\"%.1f\" y=\"%.1f\" %s>%s</text>\n", x, y, attributes, html.EscapeString(s))
	}
	rule := func(x1, y1, x2, y2 float64, colour string, width int) {
		fmt.Fprintf(&b, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\" stroke-width=\"%d\"/>\n", x1, y1, x2, y2, colour, width)
	}
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" `+
		`font-family="sans-serif" font-size="12" fill="#333" role="img">`+"\n<title>%s</title>\n"+
		`<rect width="100%%" height="100%%" fill="#fff"/>`+"\n", width, height, html.EscapeString(c.Title))
	text(left, 28, `font-size="16" font-weight="bold"`, c.Title)
	for _, t := range c.YTicks {
		rule(left, y(t.At), right, y(t.At), "#e4e4e4", 1)
		text(left-8, y(t.At)+4, `text-anchor="end"`, t.Label)
	}
	for _, t := range c.XTicks {
		rule(x(t.At), bottom, x(t.At), bottom+5, "#888", 1)
		text(x(t.At), bottom+19, `text-anchor="middle"`, t.Label)
	}
	text(x(0.5), bottom+38, `text-anchor="middle"`, c.XLabel)
	text(left, height-10, `font-size="11" fill="#666"`, c.Footnote)

	for i, line := range c.Lines {
		colour := colours[i%len(colours)]
		fmt.Fprintf(&b, `<polyline fill="none" stroke="%s" stroke-width="2" stroke-linejoin="round" points="`, colour)
		for _, p := range line.Points {
			fmt.Fprintf(&b, "%.1f,%.1f ", x(p.X), y(p.Y))
		}
		b.WriteString("\"/>\n")
		keyX, keyY := x(float64(i%3)/3), 54+float64(i/3)*18
		rule(keyX, keyY-4, keyX+20, keyY-4, colour, 3)
		text(keyX+26, keyY, "", line.Label)
	}
	b.WriteString("</svg>\n")
	return b.Bytes()
}
