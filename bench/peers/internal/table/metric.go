package table

import "strings"

// A metric is a figure that benchmarks may give. Its value is its unit in a benchmark line.
type metric string

const (
	perSecond   metric = "ops/s"
	bandwidth   metric = "MB/s"
	allocs      metric = "allocs/op"
	cgoCalls    metric = "cgo-calls/op"
	nanos       metric = "ns/op"
	roundTrip   metric = "p50-µs"
	tail        metric = "p99-µs"
	halfMedian  metric = "half-p50-µs"
	halfMean    metric = "half-mean-µs"
	allBack     metric = "all-back-ms"
	pauseMedian metric = "p50-pause-ms"
	pauseTail   metric = "p99-pause-ms"
	backEach    metric = "µs/Conn"
	memoryEach  metric = "KiB/Conn"
	idleCPU     metric = "percent-of-core"
	exportCycle metric = "export-µs"
	readAgain   metric = "read-again-µs"
	readInTurn  metric = "read-in-turn-µs"
	// period is the mean time of an operation, from which a tool's cpuTime is estimated.
	period metric = "mean-µs"
	// cpuTime is that of one operation, at both ends together.
	cpuTime metric = "cpu-µs"
	// failures is the only figure of a round that failed.
	failures metric = "failures"
)

var unitsInWords = map[metric]string{
	perSecond: "a second", allocs: "allocations", cgoCalls: "calls", nanos: "ns",
	backEach: "µs a Conn", memoryEach: "KiB a Conn", idleCPU: "% of a core",
}

// unit returns what follows a figure in the table.
func (m metric) unit() string {
	if words, ok := unitsInWords[m]; ok {
		return words
	}
	return string(m[strings.LastIndexByte(string(m), '-')+1:])
}

// gain turns the ratio of two figures into how many times as good the first is.
func (m metric) gain(ratio float64) float64 {
	if m == perSecond || m == bandwidth {
		return ratio
	}
	return 1 / ratio
}

// cpu returns the metric of the CPU time that goes with m, for a benchmark that times several operations.
func (m metric) cpu() metric { return "cpu-" + m }

// figures are the results of one round.
type figures map[metric]float64
