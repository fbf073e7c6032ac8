package table

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// A bar is a threshold for a row. It shows only in the JSON of -save, whose fields are part of the
// compatibility promise. The zero bar is for a row without one.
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

func aim(b bar) bar { return bar{"aim: " + b.text, b.met} }

// A Result is a row of the table.
type Result struct {
	ID     string    `json:"id"`
	Where  string    `json:"where"`
	What   string    `json:"what"`
	Unit   string    `json:"unit"`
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
}

// An outcome is what a probe gave in each round, until it failed.
type outcome struct {
	rounds []figures
	err    error
}

func (g group) judge(r row, outcomes map[*probe]outcome) Result {
	result := Result{ID: g.id, Where: g.where, What: r.what, Unit: r.metric.unit(), Bar: r.bar.text}
	measure := func(p *probe) Measure {
		m := Measure{Name: p.name}
		for _, f := range outcomes[p].rounds {
			m.Rounds = append(m.Rounds, f[r.metric])
		}
		m.Median = meter.Median(m.Rounds, func(v float64) float64 { return v })
		if err := outcomes[p].err; err != nil {
			result.Errors = append(result.Errors, err.Error())
		}
		return m
	}
	result.Ours = measure(r.ours)
	for _, p := range r.peers {
		result.Peers = append(result.Peers, measure(p))
		if last := len(result.Peers) - 1; r.metric.better(result.Peers[last].Median, result.Peers[0].Median) {
			result.Peers[0], result.Peers[last] = result.Peers[last], result.Peers[0]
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

func writeMarkdown(w io.Writer, results []Result) {
	line := func(cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }
	line("where", "what", "xprt", "best peer", "ratio")
	line(slices.Repeat([]string{"---"}, 5)...)
	for _, r := range results {
		if r.Errors != nil {
			line(r.Where, r.What, "**failed to run**", "", "")
			continue
		}
		var peer, ratio string
		if len(r.Peers) > 0 {
			peer, ratio = meter.Number(r.Peers[0].Median)+" ("+r.Peers[0].Name+")", meter.Number(r.Ratio)+"x"
		}
		line(r.Where, r.What, meter.Number(r.Ours.Median)+" "+r.Unit, peer, ratio)
	}
}
