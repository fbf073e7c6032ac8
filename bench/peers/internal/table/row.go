package table

import (
	"fmt"
	"regexp"
	"slices"
)

// A group is rows whose contenders take turns, round after round.
type group struct {
	id, where string
	rows      []row
	rounds    int
	// prepare, if not nil, runs first. If it fails, the machine cannot run the group, which is left out.
	prepare func() error
}

const (
	// usualRounds is the fewest for which the interval of a median leaves out the best round and the worst.
	usualRounds = 9
	// fewRounds is for slow groups whose figures are steady or far from a target. They get no interval.
	fewRounds = 3
)

func newGroup(id, where string, rows ...row) group {
	for i := range rows {
		rows[i].id = id + "/" + rows[i].id
	}
	return group{id: id, where: where, rows: rows, rounds: usualRounds}
}

func (g group) times(rounds int) group {
	g.rounds = rounds
	return g
}

// pick keeps the rows whose id matches, or whose group's does.
func pick(groups []group, only *regexp.Regexp) (picked []group) {
	for _, g := range groups {
		g.rows = slices.DeleteFunc(slices.Clone(g.rows), func(r row) bool { return !only.MatchString(g.id) && !only.MatchString(r.id) })
		if len(g.rows) > 0 {
			picked = append(picked, g)
		}
	}
	return picked
}

// A row compares xprt's figure with the best of its peers', and with the release's.
type row struct {
	id, what string
	metric   metric
	ours     *benchmark
	peers    []*benchmark
	// size is set if the row is a point of the plot.
	size int

	target  target
	lessCPU bool // the target also asks for less CPU time than the best peer's
	tail    bool // the target also asks for a p99 no longer than the best peer's
	// overRelease is how many times as good as the release xprt should be. With 0 the release does not run.
	overRelease float64
}

func newRow(id, what string, m metric, ours *benchmark, t target, peers ...*benchmark) row {
	return row{id: id, what: what, metric: m, ours: ours, target: t, peers: peers, overRelease: 0.9}
}

// withoutRelease is for what the release lacks, and for counts that may be zero.
func (r row) withoutRelease() row {
	r.overRelease = 0
	return r
}

// These are the names of a row's contenders in a record, besides its peers'.
const (
	ofToday   = "xprt"
	ofRelease = "release"
)

var notInName = regexp.MustCompile(`\W+`)

// recordedName has no hyphen, since benchstat takes a final "-16" for GOMAXPROCS.
func (b *benchmark) recordedName() string { return notInName.ReplaceAllString(b.name, "_") }

// A target is what a row's figure or ratio should reach. A row without one has the zero value.
type target struct {
	text string
	met  func(figure, ratio float64) bool
}

func atMost(x float64) target {
	return target{fmt.Sprintf("at most %gx", x), func(_, ratio float64) bool { return ratio <= x }}
}

func atLeast(x float64) target {
	return target{fmt.Sprintf("at least %gx", x), func(_, ratio float64) bool { return ratio >= x }}
}

func ahead(m metric) target {
	return target{"ahead", func(_, ratio float64) bool { return m.gain(ratio) > 1 }}
}

func figureAtMost(x float64) target {
	return target{fmt.Sprintf("at most %g", x), func(figure, _ float64) bool { return figure <= x }}
}

// linear bounds the cost of each Conn when there are ten times as many.
func linear(x float64) target { return target{"linear: " + atMost(x).text, atMost(x).met} }
