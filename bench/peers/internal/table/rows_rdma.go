package table

import (
	"fmt"
	"net"
	"os/exec"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// lowMemlock returns the words that run a command under a limit of 8 MiB. It does not bind root,
// so the guest has a command that also changes the user.
func lowMemlock() []string {
	if path, err := exec.LookPath("unprivileged"); err == nil {
		return []string{path}
	}
	return []string{"sh", "-c", `ulimit -l 8192 && exec "$@"`, "sh"}
}

// at returns the flags that put a command on the device.
func (d *device) at() string { return " -processes 2 -addr rdma://" + net.JoinHostPort(d.ip, "0") }

func (d *device) groups(where string) []group {
	at := d.at()
	ping := "latency -stacks xprt -size 64 -concurrency 1" + d.durationFlag(3) + at
	write := "throughput -stacks xprt -concurrency 1 -cgo" + d.durationFlag(4) + at + " -size "
	read := "-size 64 -concurrency 1" + d.durationFlag(3)
	polling, bulk, small := sweep("xprt, polling", ping+" -polling busy"), sweep("xprt", write+"64k"), sweep("xprt", write+"64")
	sendLat, sendBW := d.perftest("ib_send_lat", "ib_send_lat", 64, 1000, ""), d.perftest("ib_send_bw", "ib_send_bw", 64<<10, 300, "-N")
	readLat, bareOnce := d.readLatency(64, 3000), d.bareConnects("bare connect and disconnect", 1, 15)
	groups := []group{
		newGroup("rdma/latency", where,
			newRow("busy", "half the 64 B round trip, `PollBusy`", halfMedian, polling, atMost(1.5), sendLat),
			newRow("mean", "the same, as a mean", halfMean, polling, ahead(halfMean), d.rstream(64, 1, 1000)),
			newRow("default", "half the 64 B round trip, default polling", halfMedian, sweep("xprt", ping), atMost(3), sendLat),
		).times(fewRounds),
		newGroup("rdma/bulk", where,
			newRow("ib_send_bw", "bulk, 64 KiB writes", bandwidth, bulk, atLeast(0.9), sendBW),
			newRow("rstream", "the same", bandwidth, bulk, ahead(bandwidth), d.rstream(64<<10, 150, 1)).withoutRelease(),
			newRow("memlock", "the same, memlock 8 MiB", bandwidth, sweep("xprt, memlock 8 MiB", write+"64k", lowMemlock()...), atLeast(0.9), sendBW),
			newRow("cgo", "cgo per 64 KiB write, both ends", cgoCalls, bulk, target{}),
		).times(fewRounds),
		newGroup("rdma/small", where,
			newRow("rate", "64 B writes, streaming", perSecond, small, atLeast(3),
				d.perftest("ib_send_bw", "ib_send_bw", 64, 4000, "-N"),
				d.perftest("ib_send_bw, lists of 16", "ib_send_bw", 64, 4000, "-N -t 32 -l 16 -Q 16")),
			newRow("cgo", "cgo per 64 B write, both ends", cgoCalls, small, figureAtMost(0.25)),
		).times(fewRounds),
		newGroup("rdma/rpc-sizes", where, d.sizeRow(4<<10, 2000, 0.4), d.sizeRow(16<<10, 800, 0.75), d.sizeRow(64<<10, 300, 0.9)),
		newGroup("rdma/rpc", where, d.largeRows()...).times(fewRounds),
		newGroup("rdma/readat", where,
			newRow("busy", "`ReadAt` of 64 B, `PollBusy`", roundTrip, d.reads(read+" -polling busy"), atMost(1.5), readLat),
			newRow("default", "the same, default polling", roundTrip, d.reads(read), atMost(1.5), readLat),
		).times(fewRounds),
		newGroup("rdma/reconnect", where,
			newRow("redial", "break to first reply, one Conn", allBack, storm("xprt", "-conns 1 -rounds 15"+at), atMost(1.5), bareOnce),
			newRow("standby", "the same, with a standby", allBack, storm("xprt", "-standby -conns 1 -rounds 15"+at), atMost(0.5), bareOnce),
		).times(1),
		newGroup("rdma/storm", where,
			newRow("240", "storm, 240 Conns at once", allBack, storm("xprt", "-conns 240"+at), atMost(1.5),
				d.bareConnects("240 bare connects and disconnects", 240, 1)),
		).times(1),
	}
	if d.ownHardware {
		return groups
	}
	return append(groups, newGroup("rdma/silent", where,
		newRow("one", "pause on a silent path, one Conn with a standby", pauseMedian,
			silent("-standby -conns 1 -rounds 9 -traffic 200 -processes 2", "two-paths"), atMost(5), bareOnce),
	).times(1))
}

func (d *device) oneWayCalls(shape string, size, callers int) *benchmark {
	return sweep("xprt-rpc", fmt.Sprintf("rpc -stacks xprt-rpc -shape %s -size %d -concurrency %d", shape, size, callers)+d.durationFlag(4)+d.at())
}

func (d *device) reads(args string) *benchmark { return sweep("xprt", "readat "+args+d.at()) }

func (d *device) sizeRow(size, iterations int, goal float64) row {
	return newRow(sizeID(size), "RPC, "+meter.Bytes(size)+" of arguments, 16 at once", bandwidth, d.oneWayCalls("arguments", size, 16), atLeast(goal),
		d.perftest("ib_send_bw", "ib_send_bw", size, iterations, "-N -t 16"))
}

func (d *device) largeRows() []row {
	transfer := func(program string) *benchmark { return d.perftest(program, program, 1<<20, 24, "-N -t 4") }
	write, read := transfer("ib_write_bw"), transfer("ib_read_bw")
	return []row{
		newRow("results", "RPC, 1 MiB of results, 4 at once", bandwidth, d.oneWayCalls("results", 1<<20, 4), atLeast(0.85), write),
		newRow("arguments", "RPC, 1 MiB of arguments, 4 at once", bandwidth, d.oneWayCalls("arguments", 1<<20, 4), atLeast(0.85), read),
		newRow("readat", "`ReadAt` of 1 MiB, 4 at once", bandwidth, d.reads("-size 1M -concurrency 4"+d.durationFlag(4)), atLeast(0.9), read),
	}
}
