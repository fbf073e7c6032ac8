package table

import (
	"fmt"
	"net"
	"os/exec"
	"slices"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// A group is rows whose probes take turns. Its id is what -only matches.
type group struct {
	id, where string
	rows      []row
}

// A row compares xprt's figure with the best of its peers'.
type row struct {
	what   string
	metric metric
	ours   *probe
	bar    bar
	peers  []*probe
}

func versus(what string, m metric, ours *probe, b bar, peers ...*probe) row {
	return row{what, m, ours, b, peers}
}

// noSlower allows for the noise between two runs of the same code.
var noSlower = bar{"at least 1x, less 5% for noise", func(_, ratio float64) bool { return ratio >= 0.95 }}

// noAllocations allows for what the runtime and the measuring itself allocate during a round.
var noAllocations = bar{"none (under 0.01)", func(figure, _ float64) bool { return figure < 0.01 }}

func hostGroups() []group {
	const (
		tcp   = " -addr tcp://127.0.0.1:0 -processes 2"
		mem   = " -addr mem://table"
		ping  = "latency -duration 400ms -size 64 -concurrency 1"
		crowd = "latency -duration 400ms -size 64 -concurrency 64"
		bulk  = "throughput -duration 400ms -size 64k -concurrency 1"
		xprt  = " -stacks xprt"
		plain = " -stacks tcp"
	)
	rpc := func(stack, args string) *probe {
		return sweep(stack, "rpc -duration 400ms "+args+tcp+" -stacks "+stack)
	}
	pool := func(stack, args string) *probe {
		p := rpc(stack, args+" -pool")
		p.name += ", a connection each"
		return p
	}
	const one, many, large = "-size 64 -concurrency 1", "-size 64 -concurrency 64", "-size 1M -concurrency 1"
	rpcOne, rpcMany := rpc("xprt-rpc", one), rpc("xprt-rpc", many)
	tcpPing, tcpBulk := sweep("xprt", ping+tcp+xprt), sweep("xprt", bulk+tcp+xprt)
	memPing, memBulk := sweep("xprt", ping+mem+xprt), sweep("xprt", bulk+mem+xprt)
	tcpStorm := storm("xprt", "-conns 1000"+tcp+xprt)
	var storms []*probe
	for _, n := range []int{100, 1000, 10_000} {
		storms = append(storms, storm(meter.Count(n)+" Conns", fmt.Sprintf("-conns %d -rounds %d", n, min(10_000/n, 5))+mem))
	}
	spin := func(what, args string, wrapper ...string) row {
		return versus(what, perSecond, sweep("xprt", args+xprt, wrapper...), noSlower,
			sweep("spinning off", args+xprt+" -polling events", wrapper...))
	}
	limited := func(rates string) *probe {
		return rpc("xprt-rpc", "-size 1M -concurrency 8 -shape results -rates "+rates)
	}
	twoPaths := func(what, first, second string) row {
		return versus(what, bandwidth, limited(first+","+second+" -links 2"), atLeast(0.9),
			together("the sum of each alone", limited(first), limited(second)))
	}
	standbyOne, standbyMany := silent("-standby -conns 1 -rounds 100"+tcp), silent("-standby -conns 100 -rounds 3"+tcp)
	const onTCP, onMem = "`tcp://`", "`mem://`"
	return []group{
		{"tcp/latency", onTCP, []row{
			versus("64 B round trip", roundTrip, tcpPing, atMost(1.2), sweep("plain TCP", ping+tcp+plain)),
			versus("per round trip: two Reads, two Writes", allocs, tcpPing, noAllocations),
		}},
		{"tcp/bulk", onTCP, []row{
			versus("bulk, 64 KiB writes", bandwidth, tcpBulk, atLeast(0.7), sweep("plain TCP", bulk+tcp+plain)),
		}},
		{"tcp/rpc-1", onTCP, []row{
			versus("RPC, 64 B, one caller", perSecond, rpcOne, atLeast(3.5), rpc("grpc", one)),
			versus("the same", perSecond, rpcOne, atLeast(1.7), rpc("netrpc", one), rpc("drpc", one)),
			versus("per small RPC, both ends", allocs, rpcOne, figureAtMost(2)),
		}},
		{"tcp/rpc-64", onTCP, []row{
			versus("RPC, 64 B, 64 callers", perSecond, rpcMany, atLeast(5), rpc("grpc", many), pool("grpc", many)),
			versus("the same", perSecond, rpcMany, atLeast(3), rpc("netrpc", many), pool("netrpc", many), pool("drpc", many)),
		}},
		{"tcp/rpc-large", onTCP, []row{
			versus("RPC, 1 MiB each way", perSecond, rpc("xprt-rpc", large), atLeast(1.5),
				rpc("grpc", large), rpc("netrpc", large), rpc("drpc", large)),
		}},
		{"tcp/storm", onTCP, []row{
			versus("storm, 1,000 Conns at once", allBack, tcpStorm, atMost(1.6), storm("plain TCP redials", "-conns 1000"+tcp+plain)),
			versus("the same", allBack, tcpStorm, ahead(allBack), storm("grpc", "-conns 1000 -stacks grpc"+tcp)),
		}},
		{"tcp/silent", onTCP, []row{
			versus("pause on a silent path, one Conn with a standby", pauseMedian, standbyOne, figureAtMost(25)),
			versus("the same, p99", pauseTail, standbyOne, figureAtMost(50)),
			versus("the same, 100 Conns at once", pauseMedian, standbyMany, figureAtMost(25)),
			versus("the same, p99", pauseTail, standbyMany, figureAtMost(50)),
			versus("the same, 100 Conns without standbys, p99", pauseTail, silent("-conns 100 -rounds 3"+tcp), figureAtMost(1000)),
		}},
		{"tcp/standby", onTCP, []row{
			versus("64 B round trip with an idle standby", roundTrip, sweep("xprt", ping+tcp+xprt+" -standby"), atMost(1.03),
				sweep("no standby", ping+tcp+xprt)),
		}},
		{"tcp/links", onTCP, []row{
			twoPaths("RPC, 1 MiB results, two paths of 100 MiB/s", "100M", "100M"),
			twoPaths("the same, one at 25 MiB/s", "100M", "25M"),
		}},
		{"tcp/spin", onTCP, []row{
			spin("round trips with GOMAXPROCS=1", ping+tcp, "env", "GOMAXPROCS=1"),
			spin("round trips on 64 busy Conns", crowd+tcp, "env", "GOMAXPROCS=2"),
		}},
		{"tcp/idle", onTCP, []row{
			versus("1,000 idle Conns, both ends", idleCPU, idle("xprt", "-conns 1000"+tcp), figureAtMost(2),
				idle("spinning off", "-conns 1000 -polling events"+tcp)),
		}},
		{"mem/latency", onMem, []row{
			versus("64 B round trip", roundTrip, memPing, atMost(0.1), sweep("plain TCP", ping+tcp+plain)),
			versus("per round trip: two Reads, two Writes", allocs, memPing, noAllocations),
		}},
		{"mem/bulk", onMem, []row{
			versus("bulk, 64 KiB writes", bandwidth, memBulk, atLeast(0.25), memoryCopy()),
			versus("per 64 KiB Write and its Reads", allocs, memBulk, noAllocations),
		}},
		{"mem/rpc", onMem, []row{
			versus("per small RPC, both ends", allocs, sweep("xprt-rpc", "rpc -stacks xprt-rpc "+one+mem), figureAtMost(2)),
		}},
		{"mem/storm", onMem, []row{
			versus("storm recovery, 1,000 Conns", backEach, storms[1], linear(2), storms[0]),
			versus("storm recovery, 10,000 Conns", backEach, storms[2], linear(2), storms[1]),
			versus("heap after a storm, 1,000 Conns", memoryEach, storms[1], linear(1.25), storms[0]),
			versus("heap after a storm, 10,000 Conns", memoryEach, storms[2], linear(1.25), storms[1]),
		}},
		{"mem/spin", onMem, []row{
			spin("round trips with GOMAXPROCS=1", ping+mem, "env", "GOMAXPROCS=1"),
			spin("round trips on 64 busy Conns", crowd+mem, "env", "GOMAXPROCS=2"),
		}},
		{"gate", "host", []row{
			versus("entering and leaving the gate", section, readSection("gate", "Gate"), atMost(1.25),
				readSection("RWMutex read lock", "RWMutex")),
		}},
	}
}

// lowMemlock returns the words that run a command under a limit of 8 MiB. It does not bind root,
// so the guest has a command that also changes the user.
func lowMemlock() []string {
	if path, err := exec.LookPath("unprivileged"); err == nil {
		return []string{path}
	}
	return []string{"sh", "-c", `ulimit -l 8192 && exec "$@"`, "sh"}
}

func (d *device) groups(where string) []group {
	const (
		depth = 4 // of RPC's callers and of perftest's send queue
		ping  = "latency -stacks xprt -duration 500ms -size 64 -concurrency 1"
		write = "throughput -stacks xprt -duration 800ms -concurrency 1 -cgo -size "
	)
	at := " -processes 2 -addr rdma://" + net.JoinHostPort(d.ip, "0")
	rpc := func(shape string) *probe {
		return sweep("xprt-rpc", fmt.Sprintf("rpc -stacks xprt-rpc -duration 800ms -size 1M -concurrency %d -shape %s", depth, shape)+at)
	}
	transfer := func(program string) *probe {
		return d.perftest(program, program, 1<<20, 32, fmt.Sprintf("-N -t %d", depth))
	}
	polling, bulk, small := sweep("xprt, polling", ping+at+" -polling busy"), sweep("xprt", write+"64k"+at), sweep("xprt", write+"64"+at)
	sendLat, sendBW := d.perftest("ib_send_lat", "ib_send_lat", 64, 1000, ""), d.perftest("ib_send_bw", "ib_send_bw", 64<<10, 400, "-N")
	bareOnce := d.bareLoop("bare connect and disconnect", 1, 15)
	groups := []group{
		{"rdma/latency", where, []row{
			versus("half the 64 B round trip, PollBusy", halfMedian, polling, atMost(1.25), sendLat),
			versus("the same, as a mean", halfMean, polling, aim(ahead(halfMean)), d.rstream(64, 1, 1000)),
			versus("the same, default polling", halfMedian, sweep("xprt", ping+at), bar{}, sendLat),
		}},
		{"rdma/bulk", where, []row{
			versus("bulk, 64 KiB writes", bandwidth, bulk, atLeast(0.9), sendBW),
			versus("the same", bandwidth, bulk, ahead(bandwidth), d.rstream(64<<10, 200, 1)),
			versus("the same, memlock 8 MiB", bandwidth, sweep("xprt, memlock 8 MiB", write+"64k"+at, lowMemlock()...), bar{}, sendBW),
			versus("cgo per 64 KiB write, both ends", cgoCalls, bulk, bar{}),
		}},
		{"rdma/small", where, []row{
			versus("64 B writes, streaming", perSecond, small, atLeast(3),
				d.perftest("ib_send_bw", "ib_send_bw", 64, 4000, "-N"),
				d.perftest("ib_send_bw, lists of 16", "ib_send_bw", 64, 4000, "-N -t 32 -l 16 -Q 16")),
			versus("cgo per 64 B write, both ends", cgoCalls, small, figureAtMost(0.25)),
		}},
		{"rdma/rpc", where, []row{
			versus("RPC, 1 MiB results, 4 at once", bandwidth, rpc("results"), atLeast(0.85), transfer("ib_write_bw")),
			versus("RPC, 1 MiB arguments, 4 at once", bandwidth, rpc("arguments"), atLeast(0.85), transfer("ib_read_bw")),
		}},
		{"rdma/reconnect", where, []row{
			versus("break to first reply, one Conn", allBack, storm("xprt", "-conns 1 -rounds 15"+at), atMost(1.5), bareOnce),
			versus("the same, with a standby", allBack, storm("xprt", "-standby -conns 1 -rounds 15"+at), atMost(0.5), bareOnce),
		}},
		{"rdma/storm", where, []row{
			versus("storm, 240 Conns at once", allBack, storm("xprt", "-conns 240"+at), atMost(1.5),
				d.bareLoop("240 bare connects and disconnects", 240, 1)),
		}},
	}
	if d.ownHardware {
		return groups
	}
	return append(groups, group{"rdma/silent", where, []row{
		versus("pause on a silent path, one Conn with a standby", pauseMedian,
			silent("-standby -conns 1 -rounds 9 -traffic 200 -processes 2", "two-paths"), atMost(5), bareOnce),
	}})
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
