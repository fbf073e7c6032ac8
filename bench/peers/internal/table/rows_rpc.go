package table

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
)

const (
	sizesID = "tcp/rpc-64"

	keepName         = "xprt-rpc without Release"
	withoutReleasing = ", without `Release`"
)

func sizeID(size int) string { return strings.ReplaceAll(meter.Bytes(size), " ", "") }

func pointID(size, callers int) string { return fmt.Sprint(sizeID(size), "-", callers) }

func describeCallers(callers int) string {
	if callers == 1 {
		return "one caller"
	}
	return fmt.Sprint(callers, " callers")
}

// roundLength gives large calls from many callers the time for each caller to make several.
func roundLength(size, callers int) int {
	switch inFlight := size * callers; {
	case inFlight > 32<<20:
		return 3
	case inFlight > 8<<20:
		return 2
	}
	return 1
}

func (w *workspace) calls(stack string, size, callers int, more string) *benchmark {
	args := fmt.Sprintf("rpc -stacks %s -size %d -concurrency %d", stack, size, callers)
	return sweep(stack, args+w.durationFlag(roundLength(size, callers))+onTCP+more)
}

// bothWays returns a stack's callers on one connection, and if they are several, on one each.
func (w *workspace) bothWays(stack string, size, callers int, more string) []*benchmark {
	shared := w.calls(stack, size, callers, more)
	if callers == 1 {
		return []*benchmark{shared}
	}
	pool := w.calls(stack, size, callers, more+" -pool")
	pool.name += ", a connection each"
	return []*benchmark{shared, pool}
}

func (w *workspace) tirpc(size, callers int) *benchmark {
	return &benchmark{"libtirpc", func(*sourceTree) (figures, error) {
		path, err := w.tirpcEchoes()
		if err != nil {
			return nil, err
		}
		length := time.Duration(roundLength(size, callers)) * w.duration
		v, err := printedNumbers(3, path, fmt.Sprint(size), fmt.Sprint(callers), fmt.Sprint(length.Milliseconds()))
		if err != nil {
			return nil, err
		}
		return figures{perSecond: v[0], cpuTime: v[1] / 1e3, tail: v[2] / 1e3}, nil
	}}
}

// echoRows returns a row against every peer, and one against grpc-go for a handler that does not call Release.
func (w *workspace) echoRows(size, callers int, goal float64) (releasing, keeping row) {
	grpc := w.bothWays("grpc", size, callers, "")
	peers := slices.Concat([]*benchmark{w.tirpc(size, callers)}, w.bothWays("netrpc", size, callers, ""), []*benchmark{w.calls("drpc", size, callers, "")}, grpc)
	what := fmt.Sprintf("RPC, %s, %s each way", describeCallers(callers), meter.Bytes(size))
	keeper := w.calls("xprt-rpc", size, callers, " -keep")
	keeper.name = keepName
	return newRow(sizeID(size), what, perSecond, w.calls("xprt-rpc", size, callers, ""), atLeast(goal), peers...),
		newRow(sizeID(size)+"-keep", what+withoutReleasing, perSecond, keeper, ahead(perSecond), grpc...).withoutRelease()
}

func (w *workspace) rpcGroups() []group {
	tls := func(size, callers int, goal float64) row {
		more := " -tls" + w.durationFlag(2*roundLength(size, callers)-1)
		return newRow(pointID(size, callers), fmt.Sprintf("RPC with TLS, %s, %s each way", describeCallers(callers), meter.Bytes(size)), perSecond,
			w.calls("xprt-rpc", size, callers, more), atLeast(goal), w.bothWays("grpc", size, callers, more)...)
	}
	return []group{
		newGroup("tcp/rpc-1", tcpSection, w.oneCallerRows()...),
		newGroup(sizesID, tcpSection, w.sizeRows()...),
		newGroup("tcp/thresholds", tcpSection, w.thresholdRows()...),
		newGroup("tcp/tls", tcpSection, tls(64, 1, 4), tls(64, 64, 3), tls(1<<20, 1, 1.2), tls(1<<20, 64, 1.1)),
		newGroup("tcp/xgrpc", tcpSection, w.xgrpcRows()...),
	}
}

func (w *workspace) oneCallerRows() []row {
	small, smallKept := w.echoRows(64, 1, 1.7)
	middle, middleKept := w.echoRows(16<<10, 1, 1)
	large, largeKept := w.echoRows(1<<20, 1, 1.5)
	return []row{
		small, newRow("64B-grpc", small.what+", against grpc-go", perSecond, small.ours, atLeast(3.5), smallKept.peers...).withoutRelease(),
		newRow("allocations", "per small RPC, both ends", allocs, small.ours, figureAtMost(2)).withoutRelease(),
		smallKept, middle, middleKept, large, largeKept,
	}
}

func (w *workspace) sizeRows() (rows []row) {
	for i, goal := range []float64{4, 4, 4, 2, 1.3, 1.1, 0.95, 0.95} {
		size := 64 << (2 * i)
		releasing, keeping := w.echoRows(size, 64, goal)
		releasing.size, keeping.size = size, size
		if size >= 4<<10 {
			releasing.lessCPU, releasing.tail = true, true
		}
		rows = append(rows, releasing, keeping)
	}
	return rows
}

// thresholdRows straddle the sizes at which bytes change their path or their buffer.
func (w *workspace) thresholdRows() (rows []row) {
	straddle := func(id, what string, threshold int, at func(size int) *benchmark) {
		margin := threshold / 14 // more than any header
		above, below := at(threshold+margin), at(threshold-margin)
		below.name = "7% below"
		r := newRow(id+"-"+sizeID(threshold), what+" 7% above "+meter.Bytes(threshold), bandwidth, above, atLeast(0.85), below)
		rows = append(rows, r.withoutRelease()) // its thresholds are others
	}
	for _, threshold := range []int{
		4 << 10,   // results are lent, not copied
		8 << 10,   // the software device reads into place
		16 << 10,  // a Conn lends its buffers to a write
		64 << 10,  // a payload takes two frames, and is no longer small for the quota
		128 << 10, // it exceeds the allowance, and is announced
		256 << 10, // it takes two RDMA requests
	} {
		straddle("rpc", "RPC, 64 callers,", threshold, func(size int) *benchmark {
			return w.calls("xprt-rpc", size, 64, w.durationFlag(roundLength(threshold, 64)))
		})
	}
	for _, threshold := range []int{
		16 << 10,  // writes no longer coalesce
		64 << 10,  // one takes two frames
		256 << 10, // it is queued in two portions
	} {
		straddle("write", "writes", threshold, func(size int) *benchmark { return sweep("xprt", w.stream(size)+onTCP+ofXprt) })
	}
	return rows
}

// xgrpcRows run the same generated code on both sides of each row.
func (w *workspace) xgrpcRows() []row {
	same := func(id, what, ours, theirs string, size, callers int, more string) row {
		r := newRow(id, "gRPC stubs, "+what, perSecond, w.calls(ours, size, callers, more), atLeast(3), w.calls(theirs, size, callers, more))
		if size > 64 {
			r.target, r.lessCPU = atLeast(1), true
		}
		return r.withoutRelease()
	}
	unary := func(size, callers int) row {
		return same(pointID(size, callers), describeCallers(callers)+", "+meter.Bytes(size)+" each way", "xgrpc", "grpc-stubs", size, callers, "")
	}
	return []row{
		unary(64, 1), unary(64, 64), unary(1<<20, 1), unary(1<<20, 64),
		same("stream-1", "1 MiB each way on one stream", "xgrpc-stream", "grpc-stream", 1<<20, 1, ""),
		same("stream-64", "1 MiB each way on 64 streams", "xgrpc-stream", "grpc-stream", 1<<20, 64, ""),
		same("download", "1 MiB one way on one stream", "xgrpc-stream", "grpc-stream", 1<<20, 1, " -shape results"+w.durationFlag(3)),
	}
}
