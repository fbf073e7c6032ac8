package suite

import (
	"flag"
	"fmt"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A sweep describes a command that measures every pair of a size and a concurrency.
type sweep struct {
	// name starts the names of its benchmarks.
	name string
	// sizes and concurrency are the defaults of their flags.
	sizes, concurrency        string
	rpc, oneWay, dials, reads bool
}

var (
	latencySweep    = sweep{name: "Latency", sizes: "64,4k,64k", concurrency: "1,16"}
	throughputSweep = sweep{name: "Throughput", sizes: "64,4k,64k,1M", concurrency: "1,8", oneWay: true}
	rpcSweep        = sweep{name: "RPC", sizes: "64,4k,1M", concurrency: "1,64", rpc: true}
	dialSweep       = sweep{name: "Dial", sizes: "64", concurrency: "1,16", dials: true}
	readSweep       = sweep{name: "ReadAt", sizes: "64,4k,1M", concurrency: "1,4", reads: true}
)

// A SweepReport is the result of latency, throughput, rpc, readat or dial.
type SweepReport struct {
	Conditions Conditions `json:"conditions"`
	Rounds     int        `json:"rounds"`
	TLS        bool       `json:"tls"`
	Points     []Point    `json:"points"`
}

// A Point holds one stack's figures at one size and concurrency. Each is the median of the rounds.
// Costs are per operation, of client and server together.
type Point struct {
	Stack       string `json:"stack"`
	Provider    string `json:"provider"`
	Size        int    `json:"size"`
	Concurrency int    `json:"concurrency"`

	PerSecond float64 `json:"per_second"`
	// MBPerSec counts one direction.
	MBPerSec float64       `json:"mb_per_second"`
	P50      time.Duration `json:"p50_ns"`
	P99      time.Duration `json:"p99_ns"`
	P999     time.Duration `json:"p999_ns"`
	// Max covers all rounds.
	Max      time.Duration `json:"max_ns"`
	CPU      time.Duration `json:"cpu_ns"`
	Allocs   float64       `json:"allocs"`
	CgoCalls float64       `json:"cgo_calls"`
	// Moves counts the moves between the paths of -rates, in all rounds.
	Moves uint64 `json:"moves"`

	// Histogram covers all rounds.
	Histogram []meter.Bar `json:"histogram"`
}

// A shape says which way the bytes of a call go.
type shape func(size int) (service stack.Service, request, reply int)

var shapes = map[string]shape{
	"echo":      func(n int) (stack.Service, int, int) { return stack.Echo, n, n },
	"arguments": func(n int) (stack.Service, int, int) { return stack.Fixed, n, stack.SmallSize },
	"results":   func(n int) (stack.Service, int, int) { return stack.Fixed, stack.SmallSize, n },
}

// A sweepCommand runs a sweep with the settings from its flags.
type sweepCommand struct {
	*harness
	sweep
	stacks         []stack.Stack
	sizes, callers []int
	rounds, idle   int
	duration       time.Duration
	shape          shape
	pool, tls      bool
	rates          []int
}

func (s sweep) define(p *Program, fs *flag.FlagSet) func() error {
	sw := &sweepCommand{harness: newHarness(p, fs, "auto"), sweep: s, shape: shapes["echo"]}
	if s.reads {
		sw.stacks, sw.shape = []stack.Stack{stack.ReadAt()}, shapes["results"]
	} else {
		sw.declareStacks(&sw.stacks, "", func(t stack.Stack) bool { return t.RPC == s.rpc })
	}
	declare(fs, &sw.sizes, "size", s.sizes, "`list` of sizes", listOf(size(1, stack.MaxSize)))
	declare(fs, &sw.callers, "concurrency", s.concurrency, "`list` of numbers of callers", listOf(count(1, 10_000)))
	declare(fs, &sw.idle, "idle", "0", "`number` of idle clients that connect first", count(0, 10_000))
	declare(fs, &sw.rounds, "rounds", "10", "`number` of rounds", count(1, 1000))
	declare(fs, &sw.duration, "duration", "100ms", "`time` of one round, after a warm-up of a quarter of it", durationAtLeast(time.Millisecond))
	fs.BoolVar(&sw.spec.CountPolls, "cgo", false, "count empty polls, and leave them out of the cgo calls")
	declare(fs, &sw.rates, "rates", "", "`list` of bytes a second, such as 200M,50M: a relayed path of that rate for each;\n"+
		"the peers use the first", listOf(size(1<<10, 1<<30)))
	if s.rpc {
		fs.BoolVar(&sw.pool, "pool", false, "give each caller a connection of its own, even where they could share one")
		fs.BoolVar(&sw.tls, "tls", false, "encrypt with TLS, which xprt-rpc and the stacks of gRPC can")
		fs.BoolVar(&sw.spec.Keep, "keep", false, "xprt-rpc's handler does not call Release, so its memory is left to the garbage collector")
		declare(fs, &sw.shape, "shape", "echo", "`what` has the size: arguments, results, or echo for both", oneOf(shapes))
	}
	if s.oneWay {
		sw.shape = func(n int) (stack.Service, int, int) { return stack.Sink, n, 0 }
	}
	return func() error {
		if err := sw.secure(); err != nil {
			return err
		}
		if sw.rates != nil {
			if sw.spec.Scheme() != "tcp" {
				return usagef("-rates limits TCP relays, so -addr must start with tcp://")
			}
			sw.newFabric = func(stack.Stack) *fabric.Fabric { return fabric.Relays(sw.rates...) }
		}
		return sw.run(sw.measure)
	}
}

// secure carries out -tls.
func (sw *sweepCommand) secure() (err error) {
	if !sw.tls {
		return nil
	}
	for _, s := range sw.stacks {
		if !s.TLS {
			return usagef("the stack %s has no TLS; leave it out of -stacks", s.Name)
		}
	}
	sw.spec.TLS, err = stack.NewIdentity()
	return err
}

func (sw *sweepCommand) measure() error {
	report := SweepReport{Conditions: sw.conditions(), Rounds: sw.rounds, TLS: sw.tls}
	if !sw.json {
		sw.printConditions(report.Conditions)
		sw.setting("tls", fmt.Sprint(sw.tls))
	}
	for _, size := range sw.sizes {
		for _, callers := range sw.callers {
			if sw.json {
				sw.Progress("%s: %s, concurrency %d", sw.flags.Name(), meter.Bytes(size), callers)
			}
			rounds := make([][]*round, len(sw.stacks))
			for range sw.rounds {
				for i, s := range sw.stacks {
					r, err := sw.round(s, size, callers)
					if err != nil {
						return fmt.Errorf("%s: %w", s.Name, err)
					}
					rounds[i] = append(rounds[i], r)
					if !sw.json {
						sw.printRound(summarize(s.Name, size, callers, []*round{r}), r.operations)
					}
				}
			}
			for i, s := range sw.stacks {
				report.Points = append(report.Points, summarize(s.Name, size, callers, rounds[i]))
			}
		}
	}
	if sw.json {
		return WriteJSON(sw.Out, report)
	}
	return nil
}

func summarize(name string, size, callers int, rounds []*round) Point {
	var all meter.Histogram
	var moves uint64
	for _, r := range rounds {
		all.Merge(&r.times)
		moves += r.moves
	}
	quantile := func(q float64) time.Duration {
		return meter.Median(rounds, func(r *round) time.Duration { return r.times.Quantile(q) })
	}
	cost := func(f func(meter.Work) int64) float64 {
		return meter.Median(rounds, func(r *round) float64 { return float64(f(r.work)) / float64(r.operations) })
	}
	rate := meter.Median(rounds, func(r *round) float64 { return float64(r.operations) / r.elapsed.Seconds() })
	return Point{
		Stack: name, Provider: rounds[0].provider, Size: size, Concurrency: callers,
		PerSecond: rate, MBPerSec: rate * float64(size) / 1e6,
		P50: quantile(0.5), P99: quantile(0.99), P999: quantile(0.999), Max: all.Quantile(1),
		CPU:    time.Duration(cost(func(w meter.Work) int64 { return int64(w.CPU) })),
		Allocs: cost(func(w meter.Work) int64 { return w.Allocs }),
		// Only the real provider's polls are cgo calls.
		CgoCalls:  cost(func(w meter.Work) int64 { return max(w.CgoCalls-w.EmptyPolls, 0) }),
		Moves:     moves,
		Histogram: all.Bars(),
	}
}

// printRound prints the costs of one operation, at both ends together.
func (sw *sweepCommand) printRound(p Point, operations uint64) {
	figures := []figure{
		{p.PerSecond, "ops/s"},
		{p.MBPerSec, "MB/s"},
		{float64(p.P50), "p50-ns"},
		{float64(p.P99), "p99-ns"},
		{float64(p.CPU), "cpu-ns/op"},
		{p.Allocs, "allocs/op"},
		{p.CgoCalls, "cgo-calls/op"},
	}
	if len(sw.rates) > 1 {
		figures = append(figures, figure{float64(p.Moves), "moves"})
	}
	sw.benchmark(fmt.Sprintf("%s/size=%d/callers=%d/stack=%s", sw.name, p.Size, p.Concurrency, p.Stack), operations, figures...)
}
