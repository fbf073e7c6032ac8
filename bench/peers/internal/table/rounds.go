package table

import (
	"cmp"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// After fewRounds, a peer stops running if the best of its row is farBehind times as good.
const farBehind = 1.25

// A contender is a benchmark, run on today's xprt or on the release.
type contender struct {
	benchmark  *benchmark
	sourceTree *sourceTree
}

// A turn is a contender's part in one round of one row.
type turn struct {
	contender
	row row
	of  string
}

// measure adds the groups' rounds to the record, and saves it after each group.
func (r *runner) measure(groups []group) error {
	for _, g := range groups {
		if g.prepare != nil {
			if err := g.prepare(); err != nil {
				r.Progress("table: %s is left out: %v", g.id, err)
				continue
			}
		}
		began := time.Now()
		for round := range cmp.Or(r.rounds, g.rounds) {
			r.play(g, round)
		}
		r.Progress("table: %s took %s", g.id, meter.Time(time.Since(began)))
		if err := r.saveRecord(); err != nil {
			return err
		}
	}
	return nil
}

// play runs each contender once, however many rows it is in. Odd rounds run backwards, so that nobody is always first.
func (r *runner) play(g group, round int) {
	var turns []turn
	for _, each := range g.rows {
		turns = append(turns, r.turns(g.where, each, round)...)
	}
	if round%2 == 1 {
		slices.Reverse(turns)
	}
	played := map[contender]figures{}
	for _, t := range turns {
		if played[t.contender] == nil {
			f, err := t.benchmark.run(t.sourceTree)
			if err != nil {
				r.Progress("table: %s: %v", t.row.id, err)
				f = figures{failures: 1}
			}
			played[t.contender] = f
		}
		r.record.samples = append(r.record.samples, sample{g.where, t.row.id, t.of, t.row.keep(played[t.contender])})
	}
}

// turns returns who still runs in a row.
func (r *runner) turns(where string, each row, round int) []turn {
	roundsOf := func(of string) []figures { return r.record.rounds(where, each.id, of) }
	var turns []turn
	if r.withRelease && each.overRelease > 0 {
		turns = append(turns, turn{contender{each.ours, r.release}, each, ofRelease})
	}
	turns = append(turns, turn{contender{each.ours, r.today}, each, ofToday})
	var gains []float64
	for _, b := range each.peers {
		gains = append(gains, gainOver(roundsOf(ofToday), roundsOf(b.recordedName()), each.metric).median)
	}
	for i, b := range each.peers {
		if round < fewRounds || gains[i] <= farBehind*slices.Min(gains) {
			turns = append(turns, turn{contender{b, r.today}, each, b.recordedName()})
		}
	}
	return slices.DeleteFunc(turns, func(t turn) bool {
		rounds := roundsOf(t.of)
		return len(rounds) < round || failed(rounds) // one that has missed a round would be paired with the wrong ones
	})
}

// keep returns those of a benchmark's figures that the row shows.
func (r row) keep(all figures) figures {
	if all[failures] > 0 {
		return all
	}
	kept := figures{r.metric: all[r.metric]}
	if cpu := cmp.Or(all[r.metric.cpu()], all[cpuTime]); cpu > 0 {
		kept[cpuTime] = cpu
	}
	if r.tail {
		kept[tail] = all[tail]
	}
	return kept
}
