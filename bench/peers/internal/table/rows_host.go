package table

import (
	"fmt"
	"slices"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// Pieces of command lines.
const (
	onTCP      = " -addr tcp://127.0.0.1:0 -processes 2"
	onMem      = " -addr mem://table"
	pingArgs   = "latency -duration 300ms -size 64 -concurrency 1"
	crowdArgs  = "latency -duration 300ms -size 64 -concurrency 64"
	streamArgs = "throughput -duration 300ms -concurrency 1 -size "
	ofXprt     = " -stacks xprt"
	crowded    = ofXprt + " -idle 1000"
)

const (
	tcpSection = "`tcp://`, on loopback"
	memSection = "`mem://`, in one process"
	sizesID    = "tcp/rpc-64"
)

// noSlower allows for the noise between two runs of the same code.
var noSlower = bar{"at least 1x, less 5% for noise", func(_, ratio float64) bool { return ratio >= 0.95 }}

// noAllocations allows for what the runtime and the measuring itself allocate during a round.
var noAllocations = bar{"none (under 0.01)", func(figure, _ float64) bool { return figure < 0.01 }}

func (w *workshop) hostGroups() []group {
	gate := newGroup("gate", "The gate",
		versus("entering and leaving", nanos, readSection("gate", "Gate"), atMost(1.25), readSection("RWMutex read lock", "RWMutex")))
	return slices.Concat(w.idealGroups(), connGroups(), w.rpcGroups(), failureGroups(), memGroups(), []group{gate})
}

func plainTCP(args string) *probe    { return sweep("plain TCP", args+" -stacks tcp") }
func spinningTCP(args string) *probe { return sweep("TCP that spins", args+" -stacks tcp-spin") }

// spinRows show that the default's spinning does no harm where it cannot help.
func spinRows(on string) []row {
	spin := func(what, args, processors string) row {
		return versus(what, perSecond, sweep("xprt", args+on+ofXprt, "env", processors), noSlower,
			sweep("spinning off", args+on+ofXprt+" -polling events", "env", processors))
	}
	return []row{
		spin("round trips with GOMAXPROCS=1", pingArgs, "GOMAXPROCS=1"),
		spin("round trips on 64 busy Conns", crowdArgs, "GOMAXPROCS=2"),
	}
}

func connGroups() []group {
	const (
		apart    = pingArgs + onTCP
		together = pingArgs + " -duration 100ms -addr tcp://127.0.0.1:0"
		bulk     = streamArgs + "64k" + onTCP
		dial     = "dial -duration 300ms -concurrency 1" + onTCP
	)
	ping, stream := sweep("xprt", apart+ofXprt), sweep("xprt", bulk+ofXprt)
	inOne, plainInOne := sweep("xprt", together+ofXprt), plainTCP(together)
	return []group{
		newGroup("tcp/latency", tcpSection,
			versus("64 B round trip", roundTrip, ping, atMost(1), plainTCP(apart)),
			versus("the same", roundTrip, ping, bar{}, spinningTCP(apart)),
			versus("per round trip: two Reads, two Writes", allocs, ping, noAllocations)),
		newGroup("tcp/one-process", tcpSection,
			versus("64 B round trip, both ends in one process", roundTrip, inOne, atMost(1), plainInOne),
			versus("the same, in the worst of 10 runs", roundTrip, inOne, atMost(1), plainInOne).of(worstRound),
		).times(10),
		newGroup("tcp/bulk", tcpSection,
			versus("bulk, 64 KiB writes", bandwidth, stream, atLeast(0.95), plainTCP(bulk)),
			versus("the same", bandwidth, stream, bar{}, spinningTCP(bulk))),
		newGroup("tcp/crowded", tcpSection,
			versus("bulk beside 1,000 idle Conns", bandwidth, sweep("xprt", bulk+crowded), noSlower, sweep("no others", bulk+ofXprt)),
			versus("64 B round trip beside them", roundTrip, sweep("xprt", apart+crowded), atMost(1.05), sweep("no others", apart+ofXprt))),
		newGroup("tcp/dial", tcpSection,
			versus("dial, one request and close", perSecond, sweep("xprt", dial+ofXprt), atLeast(0.4), plainTCP(dial))),
		newGroup("tcp/spin", tcpSection, spinRows(onTCP)...),
		newGroup("tcp/idle", tcpSection,
			versus("1,000 idle Conns, both ends", idleCPU, idle("xprt", "-conns 1000"+onTCP), figureAtMost(2),
				idle("spinning off", "-conns 1000 -polling events"+onTCP)),
		).times(1),
	}
}

// rpcMillis is the length of a round of calls on TCP.
const rpcMillis = 250

func calls(stack string, size, callers int, more string) *probe {
	return sweep(stack, fmt.Sprintf("rpc -stacks %s -duration %dms -size %d -concurrency %d %s", stack, rpcMillis, size, callers, more)+onTCP)
}

// bothWays returns a stack's callers on one connection, and if they are several, on one each.
func bothWays(stack string, size, callers int, more string) []*probe {
	shared := calls(stack, size, callers, more)
	if callers == 1 {
		return []*probe{shared}
	}
	pool := calls(stack, size, callers, more+" -pool")
	pool.name += ", a connection each"
	return []*probe{shared, pool}
}

// rpcPeers returns grpc-go's probes first.
func (w *workshop) rpcPeers(size, callers int) []*probe {
	return slices.Concat(bothWays("grpc", size, callers, ""), bothWays("netrpc", size, callers, ""),
		[]*probe{calls("drpc", size, callers, ""), w.tirpc(size, callers)})
}

func (w *workshop) rpcGroups() []group {
	one, peers := calls("xprt-rpc", 64, 1, ""), w.rpcPeers(64, 1)
	return []group{
		newGroup("tcp/rpc-1", tcpSection,
			versus("RPC, 64 B, one caller", perSecond, one, atLeast(1.7), peers...),
			versus("the same", perSecond, one, atLeast(3.5), peers[0]),
			versus("per small RPC, both ends", allocs, one, figureAtMost(2))),
		newGroup("tcp/rpc-large", tcpSection,
			versus("RPC, 1 MiB each way, one caller", perSecond, calls("xprt-rpc", 1<<20, 1, ""), atLeast(1.5), w.rpcPeers(1<<20, 1)...)),
		newGroup(sizesID, tcpSection, w.sizeRows()...),
		newGroup("tcp/thresholds", tcpSection, thresholdRows()...),
		newGroup("tcp/tls", tcpSection, tlsRow(64, 1, 3), tlsRow(64, 64, 3), tlsRow(1<<20, 1, 1.2), tlsRow(1<<20, 64, 1.2)),
		newGroup("tcp/xgrpc", tcpSection, xgrpcRows()...),
	}
}

func (w *workshop) sizeRows() (rows []row) {
	for size := 64; size <= 1<<20; size *= 4 {
		goal := atLeast(1.5)
		if size <= 1<<10 {
			goal = atLeast(4)
		}
		r := versus("RPC, 64 callers, "+meter.Bytes(size)+" each way", perSecond, calls("xprt-rpc", size, 64, ""), goal, w.rpcPeers(size, 64)...)
		r.size = size
		rows = append(rows, r)
	}
	return rows
}

// thresholdRows straddle the sizes at which a message changes its path or its buffer: a Conn's frames and
// loans, the software device's direct reads, and the most that a call sends without a grant.
func thresholdRows() (rows []row) {
	straddle := func(what string, threshold int, at func(size int) *probe) {
		margin := threshold / 14 // more than any header
		above, below := at(threshold+margin), at(threshold-margin)
		below.name = "7% below"
		rows = append(rows, versus(what+" 7% above "+meter.Bytes(threshold), bandwidth, above, atLeast(0.85), below))
	}
	for _, threshold := range []int{4 << 10, 8 << 10, 16 << 10, 32 << 10, 64 << 10, 256 << 10} {
		straddle("RPC, 64 callers,", threshold, func(size int) *probe { return calls("xprt-rpc", size, 64, "") })
	}
	for _, threshold := range []int{16 << 10, 64 << 10} {
		straddle("writes", threshold, func(size int) *probe { return sweep("xprt", fmt.Sprint(streamArgs, size, onTCP, ofXprt)) })
	}
	return rows
}

func tlsRow(size, callers int, goal float64) row {
	who := "one caller"
	if callers > 1 {
		who = fmt.Sprint(callers, " callers")
	}
	return versus(fmt.Sprintf("RPC with TLS, %s, %s each way", who, meter.Bytes(size)), perSecond,
		calls("xprt-rpc", size, callers, "-tls"), atLeast(goal), bothWays("grpc", size, callers, "-tls")...)
}

// xgrpcRows run the same generated code on both sides of each row.
func xgrpcRows() []row {
	same := func(what, ours, theirs string, size, callers int, more string, goal float64) row {
		return versus("gRPC stubs, "+what, perSecond, calls(ours, size, callers, more), atLeast(goal), calls(theirs, size, callers, more))
	}
	return []row{
		same("64 B, one caller", "xgrpc", "grpc-stubs", 64, 1, "", 3),
		same("64 B, 64 callers", "xgrpc", "grpc-stubs", 64, 64, "", 3),
		same("1 MiB each way, one caller", "xgrpc", "grpc-stubs", 1<<20, 1, "", 1),
		same("1 MiB each way, 64 callers", "xgrpc", "grpc-stubs", 1<<20, 64, "", 1),
		same("1 MiB each way on one stream", "xgrpc-stream", "grpc-stream", 1<<20, 1, "", 1),
		same("1 MiB each way on 64 streams", "xgrpc-stream", "grpc-stream", 1<<20, 64, "", 1),
		same("1 MiB one way on one stream", "xgrpc-stream", "grpc-stream", 1<<20, 1, "-shape results -duration 1s", 1),
	}
}

func failureGroups() []group {
	limited := func(rates, flags string) *probe {
		return calls("xprt-rpc", 1<<20, 8, "-duration 400ms -shape results -rates "+rates+flags)
	}
	twoPaths := func(what, second, flags string) row {
		const first = "100M"
		return versus(what, bandwidth, limited(first+","+second, " -links 2"+flags), atLeast(0.9),
			together("the sum of each alone", limited(first, flags), limited(second, flags)))
	}
	const thousand = "-conns 1000" + onTCP
	ours := storm("xprt", thousand+ofXprt)
	standbyOne, standbyMany := silent("-standby -conns 1 -rounds 100"+onTCP), silent("-standby -conns 100 -rounds 3"+onTCP)
	return []group{
		newGroup("tcp/storm", tcpSection,
			versus("storm, 1,000 Conns at once", allBack, ours, atMost(1.6), storm("plain TCP redials", thousand+" -stacks tcp")),
			versus("the same", allBack, ours, ahead(allBack), storm("grpc", thousand+" -stacks grpc"))),
		newGroup("tcp/silent", tcpSection,
			versus("pause on a silent path, one Conn with a standby", pauseMedian, standbyOne, figureAtMost(25)),
			versus("the same, p99", pauseTail, standbyOne, figureAtMost(50)),
			versus("the same, 100 Conns at once", pauseMedian, standbyMany, figureAtMost(25)),
			versus("the same, p99", pauseTail, standbyMany, figureAtMost(50)),
			versus("the same, 100 Conns without standbys, p99", pauseTail, silent("-conns 100 -rounds 3"+onTCP), figureAtMost(1000))),
		newGroup("tcp/standby", tcpSection,
			versus("64 B round trip with an idle standby", roundTrip, sweep("xprt", pingArgs+onTCP+ofXprt+" -standby"), atMost(1.03),
				sweep("no standby", pingArgs+onTCP+ofXprt))),
		newGroup("tcp/links", tcpSection,
			twoPaths("RPC, 1 MiB results, two paths of 100 MiB/s", "100M", ""),
			twoPaths("the same, one at 25 MiB/s", "25M", ""),
			twoPaths("RPC with TLS, 1 MiB results, two paths of 100 MiB/s", "100M", " -tls"),
			twoPaths("the same, one at 25 MiB/s", "25M", " -tls")),
	}
}

func memGroups() []group {
	ping, stream := sweep("xprt", pingArgs+onMem+ofXprt), sweep("xprt", streamArgs+"64k"+onMem+ofXprt)
	var storms []*probe
	for _, n := range []int{100, 1000, 10_000} {
		storms = append(storms, storm(meter.Count(n)+" Conns", fmt.Sprintf("-conns %d -rounds %d", n, min(10_000/n, 5))+onMem))
	}
	return []group{
		newGroup("mem/latency", memSection,
			versus("64 B round trip", roundTrip, ping, atMost(0.1), plainTCP(pingArgs+onTCP)),
			versus("per round trip: two Reads, two Writes", allocs, ping, noAllocations)),
		newGroup("mem/bulk", memSection,
			versus("bulk, 64 KiB writes", bandwidth, stream, atLeast(0.25), memoryCopy()),
			versus("per 64 KiB Write and its Reads", allocs, stream, noAllocations)),
		newGroup("mem/rpc", memSection,
			versus("per small RPC, both ends", allocs, sweep("xprt-rpc", "rpc -stacks xprt-rpc -size 64 -concurrency 1"+onMem), figureAtMost(2))),
		newGroup("mem/exports", memSection, exportRows()...),
		newGroup("mem/storm", memSection,
			versus("storm recovery, 1,000 Conns", backEach, storms[1], linear(2), storms[0]),
			versus("storm recovery, 10,000 Conns", backEach, storms[2], linear(2), storms[1]),
			versus("heap after a storm, 1,000 Conns", memoryEach, storms[1], linear(1.25), storms[0]),
			versus("heap after a storm, 10,000 Conns", memoryEach, storms[2], linear(1.25), storms[1])),
		newGroup("mem/spin", memSection, spinRows(onMem)...),
	}
}

func exportRows() []row {
	flat := atMost(1.25)
	few, many, huge := exports("100, in 8 MiB", ""), exports("xprt", "-exports 100000"), exports("xprt", "-buffer 4096")
	return []row{
		versus("an export, its first read and `Close`, among 100,000", exportCycle, many, flat, few),
		versus("the same among 100, in a `Buffer` of 4 GiB", exportCycle, huge, flat, few),
		versus("reading one export, among 100,000", readAgain, many, flat, few),
		versus("the same among 100, in a `Buffer` of 4 GiB", readAgain, huge, flat, few),
		versus("reading each of 100,000 in turn, which needs a new key", readInTurn, many, bar{}, few),
	}
}
