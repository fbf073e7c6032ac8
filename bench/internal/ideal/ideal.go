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

// A Cost is that of one operation.
type Cost struct {
	Nanos    float64 `json:"ns"`     // in the median batch
	CPUNanos float64 `json:"cpu_ns"` // the mean, of both ends together
}

// A Case is something to measure.
type Case struct {
	Name, What string
	// Run takes xprt's settings from the spec.
	Run func(spec stack.Spec, length time.Duration) (Cost, error)
}

// Cases returns every Case, with each of C's behind those that it is the limit of.
func Cases() []Case {
	return []Case{
		{"lockstep", "64 B round trip, both ends in one goroutine", lockstep},
		{"c-lockstep", "the same in C", inC("lockstep")},
		{"roundtrip", "64 B round trip between two goroutines", calls(stack.Conn(), stack.Echo, small, small)},
		{"rpc", "64 B RPC, one caller", calls(stack.RPC(), stack.Echo, small, small)},
		{"c-roundtrip", "64 B round trip between two threads in C", inC("roundtrip")},
		{"write", "Write of 64 KiB", stream(func(write, _ time.Duration) time.Duration { return write })},
		{"read", "Read of 64 KiB", stream(func(_, read time.Duration) time.Duration { return read })},
		{"memcpy", "memcpy of 64 KiB that is in the cache", inC("memcpy")},
		{"arguments-64k", "RPC with 64 KiB of arguments", calls(stack.RPC(), stack.Fixed, block, stack.Token)},
		{"arguments-1m", "RPC with 1 MiB of arguments", calls(stack.RPC(), stack.Fixed, large, stack.Token)},
		{"results-64k", "RPC with 64 KiB of results", calls(stack.RPC(), stack.Fixed, stack.Token, block)},
		{"results-1m", "RPC with 1 MiB of results", calls(stack.RPC(), stack.Fixed, stack.Token, large)},
	}
}

func inC(name string) func(stack.Spec, time.Duration) (Cost, error) {
	return func(_ stack.Spec, length time.Duration) (Cost, error) {
		nanos, cpu, err := standin.Limit(name, length)
		return Cost{nanos, cpu}, err
	}
}

// batchSize is small, so that most batches escape preemption.
const batchSize = 20

// A batch does batchSize operations, and returns how much of its time counts.
type batch func() (time.Duration, error)

// whole makes a batch whose time all counts.
func whole(operation func() error) batch {
	return func() (time.Duration, error) {
		began := time.Now()
		for range batchSize {
			if err := operation(); err != nil {
				return 0, err
			}
		}
		return time.Since(began), nil
	}
}

// measure warms up for a quarter of the length.
func (b batch) measure(length time.Duration) (Cost, error) {
	if _, err := b.repeat(length / 4); err != nil {
		return Cost{}, err
	}
	return b.repeat(length)
}

func (b batch) repeat(length time.Duration) (Cost, error) {
	times := make([]time.Duration, 0, 1<<16)
	var counted, elapsed time.Duration
	before, began := meter.Spent(), time.Now()
	for elapsed <= length {
		t, err := b()
		if err != nil {
			return Cost{}, err
		}
		times = append(times, t)
		counted += t
		elapsed = time.Since(began)
	}
	busyCores := float64(meter.Spent().Since(before).CPU) / float64(elapsed)
	return Cost{
		Nanos:    meter.Median(times, func(t time.Duration) float64 { return float64(t) }) / batchSize,
		CPUNanos: busyCores * float64(counted) / float64(len(times)) / batchSize,
	}, nil
}
