package table

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"golang.org/x/perf/benchmath"
)

// A Result is a row of the table. Its JSON fields are part of the compatibility promise.
type Result struct {
	// ID names the row's group.
	ID    string `json:"id"`
	Row   string `json:"row"`
	Where string `json:"where"`
	What  string `json:"what"`
	Unit  string `json:"unit"`
	// Size is set if the row is a point of the plot.
	Size  int       `json:"size,omitempty"`
	Ours  Measure   `json:"ours"`
	Peers []Measure `json:"peers,omitempty"` // the best first
	// Ratio is the median of xprt's figure divided by the best peer's in the same round.
	Ratio    float64  `json:"ratio,omitempty"`
	Interval Interval `json:"interval,omitzero"`
	Target   string   `json:"bar,omitempty"`
	Met      bool     `json:"met"`

	Release *Measure `json:"release,omitempty"`
	// Gain is how many times as good as the release xprt is, again round by round.
	Gain         float64  `json:"gain,omitempty"`
	GainInterval Interval `json:"gain_interval,omitzero"`

	Missed []string `json:"missed,omitempty"` // the parts of the target, and the gain, that fall short
	Unsure []string `json:"unsure,omitempty"` // those whose target lies within the interval
	Errors []string `json:"errors,omitempty"` // the row then has no verdict
}

// A Measure is one contender's figure. Its other figures are medians too.
type Measure struct {
	Name     string    `json:"name"`
	Median   float64   `json:"median"`
	Interval Interval  `json:"interval,omitzero"`
	Rounds   []float64 `json:"rounds"`
	// CPU is the CPU time of one operation at both ends.
	CPU float64 `json:"cpu_us,omitempty"`
	P99 float64 `json:"p99_us,omitempty"`
}

// An Interval holds a median with 95% confidence. It is zero if there are too few rounds for one.
type Interval struct {
	Low  float64 `json:"low"`
	High float64 `json:"high"`
}

// An estimate is a median, as benchstat gives it.
type estimate struct {
	median float64
	Interval
}

func estimateOf(values []float64) estimate {
	if len(values) == 0 {
		return estimate{}
	}
	s := benchmath.AssumeNothing.Summary(benchmath.NewSample(slices.Clone(values), &benchmath.DefaultThresholds), 0.95)
	if math.IsInf(s.Lo, 0) || math.IsInf(s.Hi, 0) {
		return estimate{median: s.Center}
	}
	return estimate{s.Center, Interval{s.Lo, s.Hi}}
}

// ends returns the ends of the interval, or without one the median twice.
func (e estimate) ends() (low, high float64) {
	if e.Interval == (Interval{}) {
		return e.median, e.median
	}
	return e.Low, e.High
}

func column(rounds []figures, m metric) (values []float64) {
	for _, f := range rounds {
		values = append(values, f[m])
	}
	return values
}

// ratios divides figures of the same round, which cancels what drift the machine has between rounds.
func ratios(ours, theirs []figures, m metric) (list []float64) {
	for i := range min(len(ours), len(theirs)) {
		if theirs[i][m] > 0 {
			list = append(list, ours[i][m]/theirs[i][m])
		}
	}
	return list
}

// gainOver returns how many times as good ours is.
func gainOver(ours, theirs []figures, m metric) estimate {
	var gains []float64
	for _, ratio := range ratios(ours, theirs, m) {
		if ratio > 0 {
			gains = append(gains, m.gain(ratio))
		}
	}
	return estimateOf(gains)
}

func failed(rounds []figures) bool {
	return slices.ContainsFunc(rounds, func(f figures) bool { return f[failures] > 0 })
}

// results returns the rows that the record has, place by place.
func (rec *record) results(groups []group) (results []Result) {
	for _, where := range rec.places() {
		for _, g := range groups {
			for _, r := range g.rows {
				if rec.rounds(where, r.id, ofToday) != nil {
					result := Result{ID: g.id, Row: r.id, Where: where, What: r.what, Unit: r.metric.unit(), Size: r.size, Target: r.target.text}
					result.fill(r, func(of string) []figures { return rec.rounds(where, r.id, of) })
					results = append(results, result)
				}
			}
		}
	}
	return results
}

func (res *Result) fill(r row, roundsOf func(contender string) []figures) {
	measure := func(name string, rounds []figures) Measure {
		if rounds == nil || failed(rounds) {
			res.Errors = append(res.Errors, name+" failed to run")
		}
		values := column(rounds, r.metric)
		e := estimateOf(values)
		return Measure{name, e.median, e.Interval, values, estimateOf(column(rounds, cpuTime)).median, estimateOf(column(rounds, tail)).median}
	}
	ours, release := roundsOf(ofToday), roundsOf(ofRelease)
	res.Ours = measure(r.ours.name, ours)
	gain := func(peer *benchmark) float64 { return gainOver(ours, roundsOf(peer.recordedName()), r.metric).median }
	peers := slices.SortedStableFunc(slices.Values(r.peers), func(a, b *benchmark) int { return cmp.Compare(gain(a), gain(b)) })
	for _, peer := range peers {
		res.Peers = append(res.Peers, measure(peer.name, roundsOf(peer.recordedName())))
	}
	if release != nil {
		res.Release = new(measure("the release", release))
	}
	if res.Errors != nil {
		return
	}

	var best []figures
	if len(peers) > 0 {
		best = roundsOf(peers[0].recordedName())
	}
	ratioOf := func(m metric) estimate {
		list := ratios(ours, best, m)
		if best != nil && list == nil { // a ratio of 0 would meet every upper target
			res.Errors = append(res.Errors, fmt.Sprintf("the peer gave no %s", m))
		}
		return estimateOf(list)
	}
	ratio := ratioOf(r.metric)
	res.Ratio, res.Interval = ratio.median, ratio.Interval
	res.judge(r.target, ratio)
	if r.lessCPU {
		res.judge(target{"less CPU", ahead(cpuTime).met}, ratioOf(cpuTime))
	}
	if r.tail {
		res.judge(target{"p99 no worse", atMost(1).met}, ratioOf(tail))
	}
	res.Met = r.target.met != nil && res.Missed == nil && res.Errors == nil
	if release != nil {
		e := gainOver(ours, release, r.metric)
		res.Gain, res.GainInterval = e.median, e.Interval
		res.judge(target{fmt.Sprintf("%gx the release", r.overRelease), atLeast(r.overRelease).met}, e)
	}
}

func (res *Result) judge(t target, ratio estimate) {
	if t.met == nil {
		return
	}
	if !t.met(res.Ours.Median, ratio.median) {
		res.Missed = append(res.Missed, t.text)
	}
	lowFigure, highFigure := estimate{res.Ours.Median, res.Ours.Interval}.ends()
	low, high := ratio.ends()
	if t.met(lowFigure, low) != t.met(highFigure, high) {
		res.Unsure = append(res.Unsure, t.text)
	}
}
