package suite

import (
	"flag"
	"fmt"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A sweep is a command that measures every pair of a size and a concurrency.
type sweep struct {
	name, operation           string
	sizes, concurrency        string // defaults
	rpc, oneWay, dials, reads bool
}

var (
	latencySweep    = sweep{name: "latency", operation: "round trip", sizes: "64,4k,64k", concurrency: "1,16"}
	throughputSweep = sweep{name: "throughput", operation: "write", sizes: "64,4k,64k,1M", concurrency: "1,8", oneWay: true}
	rpcSweep        = sweep{name: "rpc", operation: "call", sizes: "64,4k,1M", concurrency: "1,64", rpc: true}
	dialSweep       = sweep{name: "dial", operation: "connection", sizes: "64", concurrency: "1,16", dials: true}
	readSweep       = sweep{name: "readat", operation: "read", sizes: "64,4k,1M", concurrency: "1,4", reads: true}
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

	PerSecond float64       `json:"per_second"`
	MBPerSec  float64       `json:"mb_per_second"` // in one direction
	P50       time.Duration `json:"p50_ns"`
	P99       time.Duration `json:"p99_ns"`
	P999      time.Duration `json:"p999_ns"`
	Max       time.Duration `json:"max_ns"` // of all rounds
	CPU       time.Duration `json:"cpu_ns"`
	Allocs    float64       `json:"allocs"`
	CgoCalls  float64       `json:"cgo_calls"`
	Moves     uint64        `json:"moves"` // between the paths of -rates, in all rounds

	Histogram []meter.Bar `json:"histogram"` // of all rounds
}

// A shape says which way the bytes of a call go.
type shape func(size int) (service stack.Service, request, reply int)

var shapes = map[string]shape{
	"echo":      func(n int) (stack.Service, int, int) { return stack.Echo, n, n },
	"arguments": func(n int) (stack.Service, int, int) { return stack.Fixed, n, stack.Token },
	"results":   func(n int) (stack.Service, int, int) { return stack.Fixed, stack.Token, n },
}

type sweeper struct {
	*bed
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
	w := &sweeper{bed: newBed(p, fs, "auto"), sweep: s, shape: shapes["echo"]}
	if s.reads {
		w.stacks, w.shape = []stack.Stack{stack.ReadAt()}, shapes["results"]
	} else {
		w.declareStacks(&w.stacks, "", func(t stack.Stack) bool { return t.RPC == s.rpc })
	}
	declare(fs, &w.sizes, "size", s.sizes, "`list` of sizes", listOf(size(1, stack.MaxSize)))
	declare(fs, &w.callers, "concurrency", s.concurrency, "`list` of numbers of callers", listOf(count(1, 10_000)))
	declare(fs, &w.idle, "idle", "0", "`number` of idle clients that connect first", count(0, 10_000))
	declare(fs, &w.rounds, "rounds", "5", "`number` of rounds", count(1, 1000))
	declare(fs, &w.duration, "duration", "200ms", "`time` of one round, after a warm-up of a quarter of it", span(time.Millisecond))
	fs.BoolVar(&w.spec.CountPolls, "cgo", false, "count empty polls, and leave them out of the cgo calls")
	declare(fs, &w.rates, "rates", "", "`list` of bytes a second, such as 200M,50M: a relayed path of that rate for each;\n"+
		"the peers use the first", listOf(size(1<<10, 1<<30)))
	if s.rpc {
		fs.BoolVar(&w.pool, "pool", false, "give each caller a connection of its own, even where they could share one")
		fs.BoolVar(&w.tls, "tls", false, "encrypt with TLS, which xprt-rpc and the stacks of gRPC can")
		declare(fs, &w.shape, "shape", "echo", "`what` has the size: arguments, results, or echo for both", oneOf(shapes))
	}
	if s.oneWay {
		w.shape = func(n int) (stack.Service, int, int) { return stack.Sink, n, 0 }
	}
	return func() error {
		if err := w.secure(); err != nil {
			return err
		}
		if w.rates != nil {
			if w.spec.Scheme() != "tcp" {
				return usagef("-rates limits TCP relays, so -addr must start with tcp://")
			}
			w.lay = func(stack.Stack) *fabric.Fabric { return fabric.Relays(w.rates...) }
		}
		return w.run(w.measure)
	}
}

// secure carries out -tls.
func (w *sweeper) secure() (err error) {
	if !w.tls {
		return nil
	}
	for _, s := range w.stacks {
		if !s.TLS {
			return usagef("the stack %s has no TLS; leave it out of -stacks", s.Name)
		}
	}
	w.spec.TLS, err = stack.NewIdentity()
	return err
}

func (w *sweeper) measure() error {
	report := SweepReport{Conditions: w.conditions(), Rounds: w.rounds, TLS: w.tls}
	for _, size := range w.sizes {
		for _, callers := range w.callers {
			w.Progress("%s: %s, concurrency %d", w.name, meter.Bytes(size), callers)
			rounds := make([][]*round, len(w.stacks))
			for range w.rounds {
				for i, s := range w.stacks {
					r, err := w.round(s, size, callers)
					if err != nil {
						return fmt.Errorf("%s: %w", s.Name, err)
					}
					rounds[i] = append(rounds[i], r)
				}
			}
			for i, s := range w.stacks {
				report.Points = append(report.Points, summarize(s.Name, size, callers, rounds[i]))
			}
		}
	}
	if w.json {
		return WriteJSON(w.Out, report)
	}
	w.print(report)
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

func (w *sweeper) print(r SweepReport) {
	title := w.name
	if r.TLS {
		title += " with TLS"
	}
	fmt.Fprintf(w.Out, "%s: %v\nmedians of %d rounds; times and costs are per %s, both ends together\n\n",
		title, r.Conditions, r.Rounds, w.operation)
	rows := [][]string{{"size", "callers", "stack", "on", "per second", "MB/s", "p50", "p99", "p99.9", "max", "CPU", "allocs", "cgo"}}
	for _, p := range r.Points {
		rows = append(rows, []string{
			meter.Bytes(p.Size), meter.Count(p.Concurrency), p.Stack, p.Provider,
			meter.Number(p.PerSecond), meter.Number(p.MBPerSec),
			meter.Time(p.P50), meter.Time(p.P99), meter.Time(p.P999), meter.Time(p.Max),
			meter.Time(p.CPU), meter.Number(p.Allocs), meter.Number(p.CgoCalls),
		})
	}
	if len(w.rates) > 1 {
		rows[0] = append(rows[0], "moves")
		for i, p := range r.Points {
			rows[i+1] = append(rows[i+1], meter.Count(p.Moves))
		}
	}
	w.table(rows)
	for _, p := range r.Points[:len(w.stacks)] {
		fmt.Fprintf(w.Out, "\n%s, %s, concurrency %d: time per %s\n", p.Stack, meter.Bytes(p.Size), p.Concurrency, w.operation)
		meter.Draw(w.Out, p.Histogram)
	}
}
