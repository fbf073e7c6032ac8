package suite

import (
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// An IdleReport is the result of idle.
type IdleReport struct {
	Conditions Conditions  `json:"conditions"`
	Points     []IdlePoint `json:"points"`
}

// An IdlePoint is the cost of some idle Conns. All but BothCPU is of the server's process, which
// holds the dialing ends too if there is only one.
type IdlePoint struct {
	Conns    int  `json:"conns"`
	OnceBusy bool `json:"once_busy"`
	// CPU is in percent of one core.
	CPU     float64 `json:"cpu_percent"`
	BothCPU float64 `json:"both_cpu_percent"`
	Threads int64   `json:"threads"`

	// These are bytes for each Conn, beyond what the process held before it listened.
	Heap       int64 `json:"heap_bytes"`
	Registered int64 `json:"registered_bytes"`
	Resident   int64 `json:"resident_bytes"`
	// Marginal is the heap and registered bytes for each Conn beyond the previous count, which leaves
	// out what a listener costs once.
	Marginal int64 `json:"marginal_bytes,omitempty"`
}

func (p IdlePoint) total() int64 { return (p.Heap + p.Registered) * int64(p.Conns) }

// An idleCommand runs "bench idle".
type idleCommand struct {
	*harness
	counts         []int
	duration, rest time.Duration
}

func defineIdle(p *Program, fs *flag.FlagSet) func() error {
	ic := &idleCommand{harness: newHarness(p, fs, "always")}
	declare(fs, &ic.counts, "conns", "", "`list` of numbers of Conns (default 100,1000, and 10000 on mem://)", listOf(count(1, 65_536)))
	declare(fs, &ic.spec.Size, "busy", "256k", "`size` that each Conn echoes before the second measurement; 0 for none", size(0, 1<<20))
	declare(fs, &ic.rest, "rest", "3s", "`time` to let the Conns fall idle", durationAtLeast(0))
	declare(fs, &ic.duration, "duration", "22s", "`time` over which CPU is measured; keepalives come every 10 to 11 s", durationAtLeast(time.Millisecond))
	fs.Lookup("processes").Usage += " (default 2, except on mem://)"
	return func() error {
		inMemory := ic.spec.Scheme() == "mem"
		if ic.processes == 0 && ic.server == "" && !inMemory {
			ic.processes = 2
		}
		if ic.counts == nil {
			if ic.counts = []int{100, 1000}; inMemory {
				ic.counts = append(ic.counts, 10_000)
			}
		}
		return ic.run(ic.measure)
	}
}

func (ic *idleCommand) measure() error {
	busy := ic.spec.Size
	ic.spec.Service, ic.spec.Size = stack.CopyBack, 1
	report := IdleReport{Conditions: ic.conditions()}
	var previous []IdlePoint
	for _, n := range ic.counts {
		points, err := ic.idle(n, busy)
		if err != nil {
			return err
		}
		for i, p := range previous {
			if more := int64(n - p.Conns); more > 0 {
				points[i].Marginal = (points[i].total() - p.total()) / more
			}
		}
		report.Points, previous = append(report.Points, points...), points
	}
	if ic.json {
		return WriteJSON(ic.Out, report)
	}
	ic.printConditions(report.Conditions)
	for _, p := range report.Points {
		figures := []figure{
			{p.CPU, "server-percent-of-core"},
			{p.BothCPU, "percent-of-core"},
			{float64(p.Threads), "threads"},
			{float64(p.Heap), "heap-B/Conn"},
			{float64(p.Registered), "registered-B/Conn"},
			{float64(p.Resident), "resident-B/Conn"},
		}
		if p.Marginal != 0 {
			figures = append(figures, figure{float64(p.Marginal), "B/added-Conn"})
		}
		ic.benchmark(fmt.Sprintf("Idle/conns=%d/once-busy=%s", p.Conns, yesNo(p.OnceBusy)), 1, figures...)
	}
	return nil
}

func yesNo(b bool) string {
	if b {
		return "yes"
	}
	return "no"
}

func (ic *idleCommand) idle(n, busy int) (points []IdlePoint, err error) {
	if _, err := ic.baseline(stack.Conn()); err != nil {
		return nil, err
	}
	before, err := ic.host.Held()
	if err != nil {
		return nil, err
	}
	f, err := ic.launch(stack.Conn(), ic.spec, n, nil)
	if err != nil {
		return nil, err
	}
	defer func() {
		_, closeErr := f.close()
		err = errors.Join(err, closeErr)
	}()
	for i, size := range []int{1, busy} {
		if size == 0 {
			break
		}
		ic.Progress("idle: %s Conns, after echoing %s each", meter.Count(n), meter.Bytes(size))
		request := stack.Payload(size)
		err := ic.withWatchdog(f, time.Duration(n)*time.Second/10, func() error {
			return each(n, fanOut, func(i int) error {
				_, err := f.clients[i].Call(request, make([]byte, size))
				return err
			})
		})
		if err != nil {
			return nil, err
		}
		time.Sleep(ic.rest)
		p := IdlePoint{Conns: n, OnceBusy: i > 0}
		if err := ic.sample(&p, before); err != nil {
			return nil, err
		}
		points = append(points, p)
	}
	if lost := f.counters().Reconnects; lost > 0 {
		return nil, fmt.Errorf("%d links failed, so the Conns were not idle", lost)
	}
	return points, nil
}

func (ic *idleCommand) sample(p *IdlePoint, before meter.Resources) error {
	server, err1 := ic.host.Spent()
	both, err2 := ic.host.BothSpent()
	began := time.Now()
	time.Sleep(ic.duration)
	percent := 100 / float64(time.Since(began))
	serverAfter, err3 := ic.host.Spent()
	bothAfter, err4 := ic.host.BothSpent()
	held, err5 := ic.host.Held()

	n := int64(p.Conns)
	p.CPU, p.BothCPU = float64(serverAfter.CPU-server.CPU)*percent, float64(bothAfter.CPU-both.CPU)*percent
	p.Threads, p.Heap = held.Threads, (held.Heap-before.Heap)/n
	p.Registered, p.Resident = (held.Registered-before.Registered)/n, (held.Resident-before.Resident)/n
	return errors.Join(err1, err2, err3, err4, err5)
}
