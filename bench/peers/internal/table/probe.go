package table

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/bench/internal/suite"
)

// A metric is a figure that probes may give. Its value is its unit, after what tells it apart.
type metric string

const (
	roundTrip    metric = "median:µs"
	halfMedian   metric = "half median:µs"
	halfMean     metric = "half mean:µs"
	perSecond    metric = "rate:a second"
	bandwidth    metric = "bandwidth:MB/s"
	allocs       metric = "allocs:allocations"
	cgoCalls     metric = "cgo:calls"
	allBack      metric = "all back:ms"
	pauseMedian  metric = "median pause:ms"
	pauseTail    metric = "p99 pause:ms"
	backEach     metric = "recovery:µs a Conn"
	memoryEach   metric = "memory:KiB a Conn"
	idleCPU      metric = "idle:% of a core"
	nanos        metric = "time:ns"
	instructions metric = "count:instructions"
	exportCycle  metric = "export:µs"
	readAgain    metric = "read again:µs"
	readInTurn   metric = "read in turn:µs"
	// period is the mean time of an operation, from which a tool's cpuTime is estimated.
	period metric = "mean:µs"
	// cpuTime is that of one operation, at both ends together.
	cpuTime metric = "CPU:µs"
)

func (m metric) unit() string {
	_, unit, _ := strings.Cut(string(m), ":")
	return unit
}

// better reports whether a is a better figure than b.
func (m metric) better(a, b float64) bool {
	if m == perSecond || m == bandwidth {
		return a > b
	}
	return a < b
}

// cpu returns the metric of the CPU time that goes with m, for a probe that times several operations.
func (m metric) cpu() metric { return "CPU of " + m }

type figures map[metric]float64

// A probe takes one round of one contender, mostly by running a command.
type probe struct {
	name string
	run  func() (figures, error)
}

// probeLimit is how long one round may take.
const probeLimit = 3 * time.Minute

// output runs a command and returns what it prints.
func output(words ...string) ([]byte, error) {
	out, _, err := runWithin(probeLimit, words...)
	return out, err
}

func runWithin(limit time.Duration, words ...string) (out []byte, cpu time.Duration, _ error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	var errs bytes.Buffer
	cmd := exec.CommandContext(ctx, words[0], words[1:]...)
	cmd.Stderr, cmd.WaitDelay = &errs, time.Second
	out, err := cmd.Output()
	if err != nil {
		lines := strings.Split(strings.TrimSpace(errs.String()), "\n")
		return nil, 0, fmt.Errorf("%s: %w: %q", strings.Join(words, " "), err, lines[max(len(lines)-3, 0):])
	}
	return out, cpuOf(cmd), nil
}

// cpuOf returns the CPU time of a command that has ended.
func cpuOf(cmd *exec.Cmd) time.Duration {
	return cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
}

// printedNumbers runs a command that is to print n numbers.
func printedNumbers(n int, words ...string) ([]float64, error) {
	out, err := output(words...)
	if err != nil {
		return nil, err
	}
	v := numbers(string(out))
	if len(v) != n {
		return nil, fmt.Errorf("%s printed %q", strings.Join(words, " "), out)
	}
	return v, nil
}

func numbers(text string) (list []float64) {
	for word := range strings.FieldsSeq(text) {
		if v, err := strconv.ParseFloat(word, 64); err == nil {
			list = append(list, v)
		}
	}
	return list
}

// bench makes a probe that runs this program, behind the words of a wrapper command.
func bench[R any](name, args string, wrapper []string, read func(R) figures) *probe {
	return &probe{name, func() (figures, error) {
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		words := append(append([]string{}, wrapper...), self)
		out, err := output(append(words, strings.Fields(args+" -json")...)...)
		if err != nil {
			return nil, err
		}
		var report R
		if err := json.Unmarshal(out, &report); err != nil {
			return nil, fmt.Errorf("bench %s: %w", args, err)
		}
		return read(report), nil
	}}
}

func micros(d time.Duration) float64 { return float64(d) / 1e3 }

// sweep runs one round of latency, throughput, rpc, readat or dial at one point.
func sweep(name, args string, wrapper ...string) *probe {
	return bench(name, args+" -rounds 1", wrapper, func(r suite.SweepReport) figures {
		p := r.Points[0]
		return figures{
			roundTrip: micros(p.P50), halfMedian: micros(p.P50) / 2, halfMean: 1e6 / p.PerSecond / 2,
			perSecond: p.PerSecond, bandwidth: p.MBPerSec, allocs: p.Allocs, cgoCalls: p.CgoCalls, cpuTime: micros(p.CPU),
		}
	})
}

func exports(name, args string) *probe {
	return bench(name, "exports "+args, nil, func(r suite.ExportsReport) figures {
		f := figures{}
		for m, cost := range map[metric]meter.Cost{exportCycle: r.Cycle, readAgain: r.Again, readInTurn: r.InTurn} {
			f[m], f[m.cpu()] = cost.Nanos/1e3, cost.CPUNanos/1e3
		}
		return f
	})
}

// storm kills all links at once. Like its peers it has no traffic but the request after the break.
func storm(name, args string) *probe {
	return bench(name, "storm -traffic 0 "+args, nil, func(r suite.StormReport) figures {
		s, n := r.Storms[0], float64(r.Conns)
		return figures{
			allBack: micros(s.AllBack) / 1e3, backEach: micros(s.AllBack) / n, cpuTime: micros(s.CPU),
			memoryEach: float64(s.Recovered.Heap-s.Before.Heap) / 1024 / n,
		}
	})
}

// silent silences the path in use, under traffic.
func silent(args string, wrapper ...string) *probe {
	return bench("xprt", "storm -scenario silent "+args, wrapper, func(r suite.StormReport) figures {
		p := r.Storms[0].Pauses
		return figures{pauseMedian: micros(p.P50) / 1e3, pauseTail: micros(p.P99) / 1e3}
	})
}

// together adds up the bandwidths of probes that run in turn.
func together(name string, parts ...*probe) *probe {
	return &probe{name, func() (figures, error) {
		sum := figures{}
		for _, p := range parts {
			f, err := p.run()
			if err != nil {
				return nil, err
			}
			sum[bandwidth] += f[bandwidth]
			sum[cpuTime] += f[cpuTime] / float64(len(parts))
		}
		return sum, nil
	}}
}

// idle measures over one period of the keepalives.
func idle(name, args string) *probe {
	return bench(name, "idle -busy 0 -rest 1500ms -duration 11s -sharing auto "+args, nil, func(r suite.IdleReport) figures {
		return figures{idleCPU: r.Points[0].BothCPU}
	})
}

// memoryCopy copies between buffers far larger than any cache.
func memoryCopy() *probe {
	return &probe{"copy of 256 MiB", func() (figures, error) {
		const size, passes = 256 << 20, 4
		from, to := bytes.Repeat(stack.Payload(4096), size/4096), make([]byte, size)
		copy(to, from) // the page faults are not timed
		began := time.Now()
		for range passes {
			copy(to, from)
		}
		return figures{bandwidth: passes * size / micros(time.Since(began))}, nil
	}}
}

var nanosPerOp = regexp.MustCompile(`([0-9.]+) ns/op`)

// readSection runs a case of the gate's own benchmark, since the gate is not public.
func readSection(name, which string) *probe {
	return &probe{name, func() (figures, error) {
		root, err := repository()
		if err != nil {
			return nil, err
		}
		out, err := output("go", "test", "-C", root, "-vet=off", "-run=^$", "-benchtime=200ms",
			"-bench=^BenchmarkReadSection$/^"+which+"$", "./internal/epoch")
		if err != nil {
			return nil, err
		}
		match := nanosPerOp.FindSubmatch(out)
		if match == nil {
			return nil, fmt.Errorf("no figure in %q", out)
		}
		ns, err := strconv.ParseFloat(string(match[1]), 64)
		return figures{nanos: ns}, err
	}}
}

func repository() (string, error) {
	out, err := output("go", "list", "-m", "-f", "{{.Dir}}", "github.com/goxprt/xprt")
	if err != nil {
		return "", fmt.Errorf("run this within xprt's repository: %w", err)
	}
	return strings.TrimSpace(string(out)), nil
}
