package table

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/perf/benchfmt"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/bench/internal/suite"
)

// A benchmark takes one round of one contender, mostly by running a command. Only xprt's benchmarks use the sourceTree.
type benchmark struct {
	name string
	run  func(*sourceTree) (figures, error)
}

// These limit the time of one round and of one build.
const (
	roundLimit = 3 * time.Minute
	buildLimit = 15 * time.Minute
)

// output runs a command and returns what it prints.
func output(words ...string) ([]byte, error) {
	out, _, err := runWithin(roundLimit, words...)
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

// A wrapper returns the words to put in front of a command.
type wrapper func() ([]string, error)

func prefix(words ...string) wrapper { return func() ([]string, error) { return words, nil } }

// bench makes a benchmark that runs the tree's bench. It reads JSON, which is the same in every release.
func bench[R any](name, args string, wrap wrapper, read func(R) figures) *benchmark {
	return &benchmark{name, func(t *sourceTree) (figures, error) {
		program, err := t.bench()
		if err != nil {
			return nil, err
		}
		words, err := wrap()
		if err != nil {
			return nil, err
		}
		out, err := output(slices.Concat(words, []string{program}, strings.Fields(args+" -json"))...)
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
func sweep(name, args string, words ...string) *benchmark {
	return wrappedSweep(name, args, prefix(words...))
}

func wrappedSweep(name, args string, wrap wrapper) *benchmark {
	return bench(name, args+" -rounds 1", wrap, func(r suite.SweepReport) figures {
		p := r.Points[0]
		return figures{
			roundTrip: micros(p.P50), tail: micros(p.P99), halfMedian: micros(p.P50) / 2, halfMean: 1e6 / p.PerSecond / 2,
			perSecond: p.PerSecond, bandwidth: p.MBPerSec, allocs: p.Allocs, cgoCalls: p.CgoCalls, cpuTime: micros(p.CPU),
		}
	})
}

func exports(name, args string) *benchmark {
	return bench(name, "exports "+args, prefix(), func(r suite.ExportsReport) figures {
		f := figures{}
		for m, cost := range map[metric]meter.Cost{exportCycle: r.Cycle, readAgain: r.Again, readInTurn: r.InTurn} {
			f[m], f[m.cpu()] = cost.Nanos/1e3, cost.CPUNanos/1e3
		}
		return f
	})
}

// storm kills all links at once. Like its peers it has no traffic but the request after the break.
func storm(name, args string) *benchmark {
	return bench(name, "storm -traffic 0 "+args, prefix(), func(r suite.StormReport) figures {
		s, n := r.Storms[0], float64(r.Conns)
		return figures{
			allBack: micros(s.AllBack) / 1e3, backEach: micros(s.AllBack) / n, cpuTime: micros(s.CPU),
			memoryEach: float64(s.Recovered.Heap-s.Before.Heap) / 1024 / n,
		}
	})
}

// silent silences the path in use, under traffic.
func silent(args string, words ...string) *benchmark {
	return bench("xprt", "storm -scenario silent "+args, prefix(words...), func(r suite.StormReport) figures {
		p := r.Storms[0].Pauses
		return figures{pauseMedian: micros(p.P50) / 1e3, pauseTail: micros(p.P99) / 1e3}
	})
}

// together adds up the bandwidths of benchmarks that run in turn.
func together(name string, parts ...*benchmark) *benchmark {
	return &benchmark{name, func(t *sourceTree) (figures, error) {
		sum := figures{}
		for _, b := range parts {
			f, err := b.run(t)
			if err != nil {
				return nil, err
			}
			sum[bandwidth] += f[bandwidth]
			sum[cpuTime] += f[cpuTime] / float64(len(parts))
		}
		return sum, nil
	}}
}

// idle measures for 11 s with the default duration, which is one period of the keepalives.
func (w *workspace) idle(args string) *benchmark {
	args = fmt.Sprintf("idle -busy 0 -sharing auto -rest %v %s", 15*w.duration, args) + w.durationFlag(110)
	return bench("xprt", args, prefix(), func(r suite.IdleReport) figures {
		p := r.Points[0]
		return figures{idleCPU: p.BothCPU, memoryEach: float64(p.Heap+p.Registered) / 1024}
	})
}

// memoryCopy copies between buffers far larger than any cache.
func memoryCopy() *benchmark {
	return &benchmark{"copy of 256 MiB", func(*sourceTree) (figures, error) {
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

// readSection runs a case of the gate's own benchmark.
func (w *workspace) readSection(name, which string) *benchmark {
	return &benchmark{name, func(t *sourceTree) (figures, error) {
		program, err := t.gateTest()
		if err != nil {
			return nil, err
		}
		out, err := output(program, "-test.run=^$", "-test.benchtime="+w.duration.String(), "-test.bench=^BenchmarkReadSection$/^"+which+"$")
		if err != nil {
			return nil, err
		}
		for lines := benchfmt.NewReader(bytes.NewReader(out), program); lines.Scan(); {
			if line, ok := lines.Result().(*benchfmt.Result); ok {
				return figuresOf(line), nil
			}
		}
		return nil, fmt.Errorf("no figure in %q", out)
	}}
}
