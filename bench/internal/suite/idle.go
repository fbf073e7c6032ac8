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
	Conns    int     `json:"conns"`
	OnceBusy bool    `json:"once_busy"`
	CPU      float64 `json:"cpu_percent"` // of one core
	BothCPU  float64 `json:"both_cpu_percent"`
	Threads  int64   `json:"threads"`

	// Bytes for each Conn, beyond what the process held before it listened.
	Heap       int64 `json:"heap_bytes"`
	Registered int64 `json:"registered_bytes"`
	Resident   int64 `json:"resident_bytes"`
	// Marginal is the heap and registered bytes for each Conn beyond the previous count, which leaves
	// out what a listener costs once.
	Marginal int64 `json:"marginal_bytes,omitempty"`
}

func (p IdlePoint) total() int64 { return (p.Heap + p.Registered) * int64(p.Conns) }

type idler struct {
	*bed
	counts         []int
	duration, rest time.Duration
}

func defineIdle(p *Program, fs *flag.FlagSet) func() error {
	d := &idler{bed: newBed(p, fs, "always")}
	declare(fs, &d.counts, "conns", "", "`list` of numbers of Conns (default 100,1000, and 10000 on mem://)", listOf(count(1, 65_536)))
	declare(fs, &d.spec.Size, "busy", "256k", "`size` that each Conn echoes before the second measurement; 0 for none", size(0, 1<<20))
	declare(fs, &d.rest, "rest", "3s", "`time` to let the Conns fall idle", span(0))
	declare(fs, &d.duration, "duration", "22s", "`time` over which CPU is measured; keepalives come every 10 to 11 s", span(time.Millisecond))
	fs.Lookup("processes").Usage += " (default 2, except on mem://)"
	return func() error {
		inMemory := d.spec.Scheme() == "mem"
		if d.processes == 0 && d.server == "" && !inMemory {
			d.processes = 2
		}
		if d.counts == nil {
			if d.counts = []int{100, 1000}; inMemory {
				d.counts = append(d.counts, 10_000)
			}
		}
		return d.run(d.measure)
	}
}

func (d *idler) measure() error {
	busy := d.spec.Size
	d.spec.Service, d.spec.Size = stack.Relay, 1
	report := IdleReport{Conditions: d.conditions()}
	var previous []IdlePoint
	for _, n := range d.counts {
		points, err := d.idle(n, busy)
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
	if d.json {
		return WriteJSON(d.Out, report)
	}
	d.printConditions(report.Conditions)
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
		d.benchmark(fmt.Sprintf("Idle/conns=%d/once-busy=%s", p.Conns, yesNo(p.OnceBusy)), 1, figures...)
	}
	return nil
}

func yesNo(b bool) string {
	if b {
		return "yes"
	}
	return "no"
}

func (d *idler) idle(n, busy int) (points []IdlePoint, err error) {
	if _, err := d.baseline(stack.Conn()); err != nil {
		return nil, err
	}
	before, err := d.host.Held()
	if err != nil {
		return nil, err
	}
	f, err := d.launch(stack.Conn(), d.spec, n, nil)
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
		d.Progress("idle: %s Conns, after echoing %s each", meter.Count(n), meter.Bytes(size))
		request := stack.Payload(size)
		err := d.guard(f, time.Duration(n)*time.Second/10, func() error {
			return each(n, fanOut, func(i int) error {
				_, err := f.clients[i].Call(request, make([]byte, size))
				return err
			})
		})
		if err != nil {
			return nil, err
		}
		time.Sleep(d.rest)
		p := IdlePoint{Conns: n, OnceBusy: i > 0}
		if err := d.sample(&p, before); err != nil {
			return nil, err
		}
		points = append(points, p)
	}
	if lost := f.counters().Reconnects; lost > 0 {
		return nil, fmt.Errorf("%d links failed, so the Conns were not idle", lost)
	}
	return points, nil
}

func (d *idler) sample(p *IdlePoint, before meter.Resources) error {
	server, err1 := d.host.Spent()
	both, err2 := d.host.BothSpent()
	began := time.Now()
	time.Sleep(d.duration)
	percent := 100 / float64(time.Since(began))
	serverAfter, err3 := d.host.Spent()
	bothAfter, err4 := d.host.BothSpent()
	held, err5 := d.host.Held()

	n := int64(p.Conns)
	p.CPU, p.BothCPU = float64(serverAfter.CPU-server.CPU)*percent, float64(bothAfter.CPU-both.CPU)*percent
	p.Threads, p.Heap = held.Threads, (held.Heap-before.Heap)/n
	p.Registered, p.Resident = (held.Registered-before.Registered)/n, (held.Resident-before.Resident)/n
	return errors.Join(err1, err2, err3, err4, err5)
}
