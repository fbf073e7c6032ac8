package table

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// A bar is a threshold for a row. It shows in the progress, and in the JSON of -save, whose fields are
// part of the compatibility promise. The zero bar is for a row without one.
type bar struct {
	text string
	met  func(figure, ratio float64) bool
}

func atMost(x float64) bar {
	return bar{fmt.Sprintf("at most %gx", x), func(_, ratio float64) bool { return ratio <= x }}
}

func atLeast(x float64) bar {
	return bar{fmt.Sprintf("at least %gx", x), func(_, ratio float64) bool { return ratio >= x }}
}

func ahead(m metric) bar {
	return bar{"ahead", func(_, ratio float64) bool { return m.better(ratio, 1) }}
}

func figureAtMost(x float64) bar {
	return bar{fmt.Sprintf("at most %g", x), func(figure, _ float64) bool { return figure <= x }}
}

// linear bounds the cost of each Conn when there are ten times as many.
func linear(x float64) bar { return bar{"linear: " + atMost(x).text, atMost(x).met} }

// A Result is a row of the table.
type Result struct {
	ID     string    `json:"id"`
	Where  string    `json:"where"`
	What   string    `json:"what"`
	Unit   string    `json:"unit"`
	Size   int       `json:"size,omitempty"` // of a point of the plot
	Ours   Measure   `json:"ours"`
	Peers  []Measure `json:"peers,omitempty"` // the best first
	Ratio  float64   `json:"ratio,omitempty"`
	Bar    string    `json:"bar,omitempty"`
	Met    bool      `json:"met"`
	Errors []string  `json:"errors,omitempty"` // of probes; the row then has no verdict
}

// A Measure is one contender's figure.
type Measure struct {
	Name   string    `json:"name"`
	Median float64   `json:"median"`
	Rounds []float64 `json:"rounds"`
	CPU    float64   `json:"cpu_us,omitempty"` // of one operation at both ends: the median of the rounds
}

// An outcome is what a probe gave in each round, until it failed.
type outcome struct {
	rounds []figures
	err    error
}

func (g group) judge(r row, outcomes map[*probe]outcome) Result {
	result := Result{ID: g.id, Where: g.where, What: r.what, Unit: r.metric.unit(), Size: r.size, Bar: r.bar.text}
	var rounds [][]figures // xprt's, and then each peer's
	for _, p := range append([]*probe{r.ours}, r.peers...) {
		rounds = append(rounds, outcomes[p].rounds)
		if err := outcomes[p].err; err != nil {
			result.Errors = append(result.Errors, err.Error())
		}
	}
	if r.only != nil && result.Errors == nil {
		rounds[0], rounds[1] = r.only(r.metric, rounds[0], rounds[1])
	}
	result.Ours = summarize(r.ours.name, r.metric, rounds[0])
	for i, p := range r.peers {
		result.Peers = append(result.Peers, summarize(p.name, r.metric, rounds[i+1]))
		if r.metric.better(result.Peers[i].Median, result.Peers[0].Median) {
			result.Peers[0], result.Peers[i] = result.Peers[i], result.Peers[0]
		}
	}
	if len(r.peers) > 0 && result.Peers[0].Median > 0 {
		result.Ratio = result.Ours.Median / result.Peers[0].Median
	} else if len(r.peers) > 0 && r.metric != idleCPU { // a ratio of 0 would meet every upper bar
		result.Errors = append(result.Errors, "the peer gave no figure")
	}
	result.Met = r.bar.met != nil && result.Errors == nil && r.bar.met(result.Ours.Median, result.Ratio)
	return result
}

func summarize(name string, of metric, rounds []figures) Measure {
	median := func(m metric) float64 { return meter.Median(rounds, func(f figures) float64 { return f[m] }) }
	m := Measure{Name: name, Median: median(of), CPU: cmp.Or(median(of.cpu()), median(cpuTime))}
	for _, f := range rounds {
		m.Rounds = append(m.Rounds, f[of])
	}
	return m
}

// writeMarkdown writes a table for each place.
func writeMarkdown(w io.Writer, results []Result) {
	line := func(cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }
	for i, r := range results {
		if i == 0 || r.Where != results[i-1].Where {
			fmt.Fprintf(w, "\n### %s\n\n", r.Where)
			line("what", "xprt", "best peer", "ratio", "CPU µs: xprt", "peer")
			line(slices.Repeat([]string{"---"}, 6)...)
		}
		line(r.cells()...)
	}
}

func (r Result) cells() []string {
	if r.Errors != nil {
		return []string{r.What, "**failed to run**", "", "", "", ""}
	}
	var peer, ratio, peerCPU string
	if len(r.Peers) > 0 {
		best := r.Peers[0]
		peer, ratio = meter.Number(best.Median)+" ("+best.Name+")", meter.Number(r.Ratio)+"x"
		if r.Ours.CPU > 0 {
			peerCPU = best.cpuCell()
		}
	}
	return []string{r.What, meter.Number(r.Ours.Median) + " " + r.Unit, peer, ratio, r.Ours.cpuCell(), peerCPU}
}

func (m Measure) cpuCell() string {
	if m.CPU == 0 {
		return ""
	}
	return meter.Number(m.CPU)
}
