package table

import (
	"fmt"
	"slices"
	"time"

	"github.com/goxprt/xprt/bench/internal/ideal"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/suite"
	"github.com/goxprt/xprt/internal/standin"
)

const idealSection = "The ideal card: a stand-in, not hardware"

func (w *workspace) idealGroups() []group {
	ours := func(which string) *benchmark { return w.idealCase("xprt", which) }
	memcpy, ping := w.idealCase("memcpy", "memcpy"), w.idealCase("a Conn's round trip", "roundtrip")
	flat := func(shape string) row {
		return newRow(shape, "CPU of an RPC with 1 MiB of "+shape+", between users' memory", cpuTime, ours(shape+"-1m"), atMost(1.25),
			w.idealCase("64 KiB", shape+"-64k"))
	}
	return []group{
		newGroup("ideal/latency", idealSection,
			newRow("one-goroutine", "64 B round trip, both ends in one goroutine", nanos, ours("lockstep"), target{}, w.idealCase("C", "c-lockstep")),
			newRow("two-goroutines", "64 B round trip between two goroutines", nanos, ping, target{}, w.idealCase("C, two threads", "c-roundtrip")),
			newRow("rpc", "RPC, one caller, 64 B each way", nanos, ours("rpc"), atMost(1.25), ping)),
		newGroup("ideal/rpc", idealSection, slices.Concat(w.idealCalls(64, 1, 1.5), w.idealCalls(4<<10, 1, 1.7), w.idealCalls(4<<10, 64, 1.7))...),
		newGroup("ideal/copies", idealSection,
			newRow("write", "`Write` of 64 KiB", nanos, ours("write"), atMost(1.35), memcpy),
			newRow("read", "`Read` of 64 KiB", nanos, ours("read"), atMost(1.25), memcpy)),
		newGroup("ideal/in-place", idealSection, flat("arguments"), flat("results")),
	}
}

func (w *workspace) onIdealCard(dma standin.DMA) wrapper {
	return func() ([]string, error) {
		card, err := w.idealCard()
		return append([]string{"env"}, card.Env(standin.Ideal, dma)...), err
	}
}

// idealCase runs one case of "bench ideal" in a fresh process.
func (w *workspace) idealCase(name, which string) *benchmark {
	args := fmt.Sprintf("ideal -rounds 1 -duration %v -cases %s", max(w.duration/2, time.Millisecond), which)
	return bench(name, args, w.onIdealCard(standin.Free), func(r suite.IdealReport) figures {
		return figures{nanos: r.Points[0].Nanos, cpuTime: r.Points[0].CPUNanos / 1e3}
	})
}

// idealCalls returns a row against the release, and one for a handler that does not call Release.
// The card copies all bytes here, since one message may hold the headers of several calls.
func (w *workspace) idealCalls(size, callers int, overRelease float64) []row {
	args := fmt.Sprintf("rpc -stacks xprt-rpc -size %d -concurrency %d -addr %s", size, callers, ideal.Addr) + w.durationFlag(1)
	id, what := pointID(size, callers), fmt.Sprintf("RPC, %s, %s each way", describeCallers(callers), meter.Bytes(size))
	releasing := wrappedSweep("with Release", args, w.onIdealCard(standin.Copy))
	r := newRow(id, what, perSecond, releasing, target{})
	r.overRelease = overRelease
	keeping := wrappedSweep(keepName, args+" -keep", w.onIdealCard(standin.Copy))
	return []row{r, newRow(id+"-keep", what+withoutReleasing, perSecond, keeping, target{}, releasing).withoutRelease()}
}
