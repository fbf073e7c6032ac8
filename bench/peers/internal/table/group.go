package table

import (
	"cmp"
	"slices"
)

// A group is rows whose probes take turns. Its id is what -only matches.
type group struct {
	id, where string
	rows      []row
	rounds    int // if not 0, in place of -rounds
}

func newGroup(id, where string, rows ...row) group { return group{id: id, where: where, rows: rows} }

func (g group) times(rounds int) group {
	g.rounds = rounds
	return g
}

// probes returns the group's probes, each once, with xprt's and its peers' in turn.
func (g group) probes() (list []*probe) {
	for _, r := range g.rows {
		for _, p := range append([]*probe{r.ours}, r.peers...) {
			if !slices.Contains(list, p) {
				list = append(list, p)
			}
		}
	}
	return list
}

// A row compares xprt's figure with the best of its peers'.
type row struct {
	what   string
	metric metric
	ours   *probe
	bar    bar
	peers  []*probe
	size   int       // if it is a point of the plot
	only   selection // nil for all rounds
}

func versus(what string, m metric, ours *probe, b bar, peers ...*probe) row {
	return row{what: what, metric: m, ours: ours, bar: b, peers: peers}
}

// of narrows a row that has one peer, and a metric of time, to some of its rounds.
func (r row) of(s selection) row {
	r.only = s
	return r
}

// A selection picks the rounds that count. Both contenders have the same number, and at least one.
type selection func(m metric, ours, peer []figures) (_, _ []figures)

// slowestRound sets xprt's slowest round against all of the peer's.
func slowestRound(m metric, ours, peer []figures) (_, _ []figures) {
	return []figures{slices.MaxFunc(ours, func(a, b figures) int { return cmp.Compare(a[m], b[m]) })}, peer
}

// worstRound picks the round in which xprt compared worst.
func worstRound(m metric, ours, peer []figures) (_, _ []figures) {
	worst := 0
	for i := range ours {
		if ours[i][m]/peer[i][m] > ours[worst][m]/peer[worst][m] {
			worst = i
		}
	}
	return ours[worst : worst+1], peer[worst : worst+1]
}
