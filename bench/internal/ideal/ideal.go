// Package ideal measures xprt's own cost. It runs the real provider on the stand-in's ideal profile,
// where a transfer takes no time and only its first bytes are copied.
package ideal

import (
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/internal/standin"
)

// Addr is where the servers listen. It is only a label for the stand-in, which opens no socket.
const Addr = "rdma://198.51.100.1:0"

const (
	small = 64
	block = 64 << 10
	large = 1 << 20
)

// A Case is something to measure.
type Case struct {
	Name, What string
	Run        run
}

// A run takes xprt's settings from the spec.
type run func(spec stack.Spec, length time.Duration) (meter.Cost, error)

// Cases returns every Case, with each of C's behind those that it is the limit of.
func Cases() []Case {
	return []Case{
		{"lockstep", "64 B round trip, both ends in one goroutine", lockstep},
		{"c-lockstep", "the same in C", inC("lockstep")},
		{"roundtrip", "64 B round trip between two goroutines", echoes(stack.Conn())},
		{"rpc", "64 B RPC, one caller", echoes(stack.RPC())},
		{"c-roundtrip", "64 B round trip between two threads in C", inC("roundtrip")},
		{"write", "Write of 64 KiB", stream(func(write, _ time.Duration) time.Duration { return write })},
		{"read", "Read of 64 KiB", stream(func(_, read time.Duration) time.Duration { return read })},
		{"memcpy", "memcpy of 64 KiB that is in the cache", inC("memcpy")},
		{"arguments-64k", "RPC with 64 KiB of arguments, between users' memory", inPlace(arguments, block)},
		{"arguments-1m", "the same with 1 MiB", inPlace(arguments, large)},
		{"results-64k", "RPC with 64 KiB of results, between users' memory", inPlace(results, block)},
		{"results-1m", "the same with 1 MiB", inPlace(results, large)},
	}
}

func inC(name string) run {
	return func(_ stack.Spec, length time.Duration) (meter.Cost, error) {
		nanos, cpu, err := standin.Limit(name, length)
		return meter.Cost{Nanos: nanos, CPUNanos: cpu}, err
	}
}
