package table

import (
	"fmt"
	"slices"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// These are pieces of command lines.
const (
	onTCP      = " -addr tcp://127.0.0.1:0 -processes 2"
	onMem      = " -addr mem://table"
	ofXprt     = " -stacks xprt"
	besideIdle = ofXprt + " -idle 1000"
)

const (
	tcpSection = "`tcp://`, on loopback"
	memSection = "`mem://`, in one process"
)

// noSlower allows for the noise between two runs of the same code.
var noSlower = target{"at least 1x, less 5% for noise", atLeast(0.95).met}

func (w *workspace) hostGroups() []group {
	gate := newGroup("gate", "The gate",
		newRow("read", "entering and leaving", nanos, w.readSection("gate", "Gate"), atMost(1.25), w.readSection("RWMutex read lock", "RWMutex")))
	return slices.Concat(w.idealGroups(), w.connGroups(), w.rpcGroups(), w.failureGroups(), w.memGroups(), []group{gate})
}

func (w *workspace) ping(conns int) string {
	return fmt.Sprint("latency -size 64 -concurrency ", conns, w.durationFlag(1))
}

func (w *workspace) stream(size int) string {
	return fmt.Sprint("throughput -concurrency 1 -size ", size, w.durationFlag(1))
}

func plainTCP(args string) *benchmark    { return sweep("plain TCP", args+" -stacks tcp") }
func spinningTCP(args string) *benchmark { return sweep("TCP that spins", args+" -stacks tcp-spin") }

// noAllocations allows for what the runtime and the measuring itself allocate during a round.
func noAllocations(what string, ours *benchmark) row {
	none := target{"none (under 0.01)", func(figure, _ float64) bool { return figure < 0.01 }}
	return newRow("allocations", what, allocs, ours, none).withoutRelease()
}

// spinRows show that the default's spinning does no harm where it cannot help.
func (w *workspace) spinRows(on string) []row {
	spin := func(id, what, args, processors string) row {
		return newRow(id, what, perSecond, sweep("xprt", args+on+ofXprt, "env", processors), noSlower,
			sweep("spinning off", args+on+ofXprt+" -polling events", "env", processors))
	}
	return []row{
		spin("one-processor", "round trips with GOMAXPROCS=1", w.ping(1), "GOMAXPROCS=1"),
		spin("64-conns", "round trips on 64 busy Conns", w.ping(64), "GOMAXPROCS=2"),
	}
}

func (w *workspace) connGroups() []group {
	apart, together := w.ping(1)+onTCP, w.ping(1)+" -addr tcp://127.0.0.1:0"
	bulk, dial := w.stream(64<<10)+onTCP, "dial -concurrency 1"+w.durationFlag(1)+onTCP
	ping, stream, resting := sweep("xprt", apart+ofXprt), sweep("xprt", bulk+ofXprt), w.idle("-conns 1000"+onTCP)

	throttled := apart + w.durationFlag(5) // several of the quota's periods
	quota := newGroup("tcp/quota", tcpSection,
		newRow("half-core", "round trips, both ends under one quota of half a core", perSecond,
			wrappedSweep("xprt", throttled+ofXprt, w.quota.wrapper), atLeast(0.9), wrappedSweep("plain TCP", throttled+" -stacks tcp", w.quota.wrapper)))
	quota.prepare = w.quota.create

	return []group{
		newGroup("tcp/latency", tcpSection,
			newRow("plain", "64 B round trip", roundTrip, ping, atMost(1), plainTCP(apart)),
			newRow("spinning", "the same", roundTrip, ping, target{}, spinningTCP(apart)).withoutRelease(),
			noAllocations("per round trip: two Reads, two Writes", ping)),
		newGroup("tcp/standby", tcpSection,
			newRow("latency", "64 B round trip with an idle standby", roundTrip, sweep("xprt", apart+ofXprt+" -standby"), atMost(1.03),
				sweep("no standby", apart+ofXprt))),
		newGroup("tcp/one-process", tcpSection,
			newRow("plain", "64 B round trip, both ends in one process", roundTrip, sweep("xprt", together+ofXprt), atMost(1), plainTCP(together))),
		newGroup("tcp/bulk", tcpSection,
			newRow("plain", "bulk, 64 KiB writes", bandwidth, stream, atLeast(0.95), plainTCP(bulk)),
			newRow("spinning", "the same", bandwidth, stream, target{}, spinningTCP(bulk)).withoutRelease()),
		newGroup("tcp/crowded", tcpSection,
			newRow("bulk", "bulk beside 1,000 idle Conns", bandwidth, sweep("xprt", bulk+besideIdle), noSlower, sweep("no others", bulk+ofXprt)),
			newRow("latency", "64 B round trip beside them", roundTrip, sweep("xprt", apart+besideIdle), atMost(1.05), sweep("no others", apart+ofXprt)),
		).times(fewRounds),
		newGroup("tcp/dial", tcpSection,
			newRow("rate", "dial, one request and close", perSecond, sweep("xprt", dial+ofXprt), atLeast(0.3), plainTCP(dial))),
		newGroup("tcp/spin", tcpSection, w.spinRows(onTCP)...),
		quota,
		newGroup("tcp/idle", tcpSection,
			newRow("cpu", "1,000 idle Conns, both ends", idleCPU, resting, figureAtMost(2)),
			newRow("memory", "their memory at the server", memoryEach, resting, target{}),
		).times(1),
	}
}

func (w *workspace) failureGroups() []group {
	limited := func(rates, flags string) *benchmark {
		return w.calls("xprt-rpc", 1<<20, 8, w.durationFlag(4)+" -shape results -rates "+rates+flags)
	}
	twoPaths := func(id, what, second, flags string) row {
		const first = "100M"
		return newRow(id, what, bandwidth, limited(first+","+second, " -links 2"+flags), atLeast(0.9),
			together("the sum of each alone", limited(first, flags), limited(second, flags)))
	}
	const thousand = "-conns 1000" + onTCP
	ours := storm("xprt", thousand+ofXprt)
	standbyOne, standbyMany := silent("-standby -conns 1 -rounds 100"+onTCP), silent("-standby -conns 100 -rounds 3"+onTCP)
	return []group{
		newGroup("tcp/storm", tcpSection,
			newRow("plain", "storm, 1,000 Conns at once", allBack, ours, atMost(2), storm("plain TCP redials", thousand+" -stacks tcp")),
			newRow("grpc", "the same", allBack, ours, ahead(allBack), storm("grpc", thousand+" -stacks grpc")).withoutRelease()),
		newGroup("tcp/silent", tcpSection,
			newRow("one", "pause on a silent path, one Conn with a standby", pauseMedian, standbyOne, figureAtMost(25)),
			newRow("one-p99", "the same, p99", pauseTail, standbyOne, figureAtMost(50)),
			newRow("100", "the same, 100 Conns at once", pauseMedian, standbyMany, figureAtMost(25)),
			newRow("100-p99", "the same, p99", pauseTail, standbyMany, figureAtMost(50)),
			newRow("no-standby", "the same, 100 Conns without standbys, p99", pauseTail, silent("-conns 100 -rounds 3"+onTCP), figureAtMost(1000)),
		).times(1),
		newGroup("tcp/links", tcpSection,
			twoPaths("equal", "RPC, 1 MiB results, two paths of 100 MiB/s", "100M", ""),
			twoPaths("unequal", "the same, one at 25 MiB/s", "25M", ""),
			twoPaths("equal-tls", "RPC with TLS, 1 MiB results, two paths of 100 MiB/s", "100M", " -tls").withoutRelease(),
			twoPaths("unequal-tls", "the same, one at 25 MiB/s", "25M", " -tls").withoutRelease(),
		).times(1),
	}
}

func (w *workspace) memGroups() []group {
	ping, stream := sweep("xprt", w.ping(1)+onMem+ofXprt), sweep("xprt", w.stream(64<<10)+onMem+ofXprt)
	call := sweep("xprt-rpc", "rpc -stacks xprt-rpc -size 64 -concurrency 1"+w.durationFlag(1)+onMem)
	var storms []*benchmark
	for _, n := range []int{100, 1000, 10_000} {
		storms = append(storms, storm(meter.Count(n)+" Conns", fmt.Sprintf("-conns %d -rounds %d", n, min(10_000/n, 5))+onMem))
	}
	return []group{
		newGroup("mem/latency", memSection,
			newRow("plain", "64 B round trip", roundTrip, ping, atMost(0.1), plainTCP(w.ping(1)+onTCP)),
			noAllocations("per round trip: two Reads, two Writes", ping)),
		newGroup("mem/bulk", memSection,
			newRow("copy", "bulk, 64 KiB writes", bandwidth, stream, atLeast(0.25), memoryCopy()),
			noAllocations("per 64 KiB Write and its Reads", stream)),
		newGroup("mem/rpc", memSection,
			newRow("allocations", "per small RPC, both ends", allocs, call, figureAtMost(2)).withoutRelease()).times(fewRounds),
		newGroup("mem/exports", memSection, w.exportRows()...).times(fewRounds),
		newGroup("mem/storm", memSection,
			newRow("time-1000", "storm recovery, 1,000 Conns", backEach, storms[1], linear(2), storms[0]),
			newRow("time-10000", "storm recovery, 10,000 Conns", backEach, storms[2], linear(2), storms[1]),
			newRow("heap-1000", "heap after a storm, 1,000 Conns", memoryEach, storms[1], linear(1.25), storms[0]),
			newRow("heap-10000", "heap after a storm, 10,000 Conns", memoryEach, storms[2], linear(1.25), storms[1]),
		).times(fewRounds),
		newGroup("mem/spin", memSection, w.spinRows(onMem)...),
	}
}

func (w *workspace) exportRows() []row {
	flat, length := atMost(1.25), w.durationFlag(1)
	few, many, huge := exports("100, in 8 MiB", length), exports("xprt", "-exports 100000"+length), exports("xprt", "-buffer 4096"+length)
	return []row{
		newRow("cycle-many", "an export, its first read and `Close`, among 100,000", exportCycle, many, flat, few),
		newRow("cycle-huge", "the same among 100, in a `Buffer` of 4 GiB", exportCycle, huge, flat, few),
		newRow("read-many", "reading one export, among 100,000", readAgain, many, flat, few),
		newRow("read-huge", "the same among 100, in a `Buffer` of 4 GiB", readAgain, huge, flat, few),
		newRow("in-turn", "reading each of 100,000 in turn, which needs a new key", readInTurn, many, target{}, few),
	}
}
