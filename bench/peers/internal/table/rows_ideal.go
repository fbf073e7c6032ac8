package table

import (
	"path/filepath"
	"slices"
	"sync"

	"github.com/goxprt/xprt/bench/internal/suite"
)

const idealSection = "The ideal card: a stand-in, not hardware"

func (w *workshop) idealGroups() []group {
	ours := func(which string) *probe { return w.ideal("xprt", which) }
	memcpy, ping, fresh := w.ideal("memcpy", "memcpy"), w.ideal("a Conn's round trip", "roundtrip"), w.ideal("their median", "roundtrip")
	flat := func(shape string) row {
		return versus("CPU of an RPC with 1 MiB of "+shape+", between users' memory", cpuTime, ours(shape+"-1m"), atMost(1.25), w.ideal("64 KiB", shape+"-64k"))
	}
	inGo, inC := w.instructions()
	return []group{
		newGroup("ideal/instructions", idealSection,
			versus("64 B round trip, both ends", instructions, inGo, figureAtMost(7500), inC),
		).times(1),
		newGroup("ideal/latency", idealSection,
			versus("64 B round trip, both ends in one goroutine", nanos, ours("lockstep"), bar{}, w.ideal("C", "c-lockstep")),
			versus("the same between two goroutines", nanos, ping, bar{}, w.ideal("C, two threads", "c-roundtrip")),
			versus("RPC, 64 B, one caller", nanos, ours("rpc"), atMost(1.25), ping),
		).times(9),
		newGroup("ideal/fresh", idealSection,
			versus("64 B round trip, the slowest of 20 fresh processes", nanos, fresh, atMost(2), fresh).of(slowestRound),
		).times(20),
		newGroup("ideal/copies", idealSection,
			versus("`Write` of 64 KiB", nanos, ours("write"), atMost(1.35), memcpy),
			versus("`Read` of 64 KiB", nanos, ours("read"), atMost(1.25), memcpy),
		).times(9),
		newGroup("ideal/in-place", idealSection, flat("arguments"), flat("results")).times(9),
	}
}

// ideal runs one case in a fresh process.
func (w *workshop) ideal(name, which string) *probe {
	return &probe{name, func() (figures, error) {
		env, err := w.idealCard()
		if err != nil {
			return nil, err
		}
		args := "ideal -rounds 1 -duration 60ms -cases " + which
		return bench(name, args, append([]string{"env"}, env...), func(r suite.IdealReport) figures {
			return figures{nanos: r.Points[0].Nanos, cpuTime: r.Points[0].CPUNanos / 1e3}
		}).run()
	}}
}

// instructions returns two probes that share one run of scripts/instructions, since a count repeats.
func (w *workshop) instructions() (inGo, inC *probe) {
	counts := sync.OnceValues(func() ([]float64, error) {
		root, err := repository()
		if err != nil {
			return nil, err
		}
		env, err := w.idealCard()
		if err != nil {
			return nil, err
		}
		return printedNumbers(2, slices.Concat([]string{"env"}, env, []string{filepath.Join(root, "scripts", "instructions")})...)
	})
	pick := func(name string, i int) *probe {
		return &probe{name, func() (figures, error) {
			v, err := counts()
			if err != nil {
				return nil, err
			}
			return figures{instructions: v[i]}, nil
		}}
	}
	return pick("xprt", 0), pick("C", 1)
}
