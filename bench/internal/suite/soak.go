package suite

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
)

// A SoakReport is the result of soak.
type SoakReport struct {
	Addr    string       `json:"addr"`
	Machine string       `json:"machine"`
	Seed    uint64       `json:"seed"`
	Runs    []SoakResult `json:"runs"`
}

// A SoakResult holds the figures of a soak on one device, with or without an SRQ.
type SoakResult struct {
	Device       string         `json:"device"`
	SRQ          bool           `json:"srq"`
	Elapsed      time.Duration  `json:"elapsed_ns"`
	Counters     stack.Counters `json:"counters"` // reconnects are counted once, the rest on both sides
	Kills        uint64         `json:"injected_kills"`
	Verified     uint64         `json:"verified_bytes"`
	WorkRequests int64          `json:"work_requests"`
	Memory       []int64        `json:"memory_bytes"` // heap and registered, at even steps of the run
	Problems     []string       `json:"problems"`
	Moves        fabric.Moves   `json:"moves"`
	Calls        uint64         `json:"verified_calls"`
}

// A soakCommand runs "bench soak".
type soakCommand struct {
	*Program
	addr              string
	reconnects, conns int
	moves             int // 0 unless paths fail in place of links
	// links is the number of links of each RPC client, or 0 for no RPC.
	links         int
	napPerConn    time.Duration
	standby       bool
	pathFlags     pathFlags
	seed          uint64
	sharings      []transport.Sharing
	personalities []soft.Personality
	polling       transport.Polling
	patience      time.Duration
	json          bool
}

// A device makes a provider for one run.
type device struct {
	name string
	srq  bool
	open func() verbs.Provider
}

func defineSoak(p *Program, fs *flag.FlagSet) func() error {
	s := &soakCommand{Program: p}
	byName := map[string]soft.Personality{}
	var names []string
	for _, each := range soft.Personalities() {
		byName[each.Name], names = each, append(names, each.Name)
	}
	declare(fs, &s.addr, "addr", "mem://soak", "`address` to listen at: mem://NAME, tcp://HOST:0 or rdma://HOST:0", address)
	fs.Uint64Var(&s.seed, "seed", 0, "`number` that picks sizes and breaks (default random)")
	fs.BoolVar(&s.json, "json", false, "print the results as JSON")
	declare(fs, &s.reconnects, "reconnects", "50000", "`number` of reconnects, divided among the runs", count(1, 2e9))
	declare(fs, &s.conns, "conns", "8", "`number` of Conns at once", count(1, 1000))
	declare(fs, &s.sharings, "sharing", "never,always", "`list` of never (no SRQ) and always (SRQ)",
		listOf(oneOf(map[string]transport.Sharing{"never": transport.ShareNever, "always": transport.ShareAlways})))
	declare(fs, &s.personalities, "personality", strings.Join(names, ","), "`list` of software devices", listOf(oneOf(byName)))
	declare(fs, &s.polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &s.patience, "patience", "60s", "`time` after which a wait counts as a hang", durationAtLeast(time.Millisecond))
	declare(fs, &s.moves, "moves", "", "fail whole paths, until this `number` of moves between them; in place of -reconnects", count(1, 2e9))
	declare(fs, &s.links, "links", "", "with -moves: add an RPC client for every four Conns, with this `number` of links", count(1, maxLinks))
	fs.BoolVar(&s.standby, "standby", false, "give three dialers in four a standby link")
	declare(fs, &s.napPerConn, "nap", "4ms", "with -moves: the longest `time` that a writer or a caller rests, for each Conn", durationAtLeast(1))
	s.pathFlags.declare(fs)
	return func() error {
		both := false
		fs.Visit(func(f *flag.Flag) { both = both || f.Name == "reconnects" && s.moves > 0 })
		switch {
		case both:
			return usagef("give -reconnects or -moves, not both")
		case s.moves == 0 && (s.links > 0 || s.pathFlags.via != nil):
			return usagef("-links and -via need -moves")
		}
		if err := s.pathFlags.check((stack.Spec{Addr: s.addr}).Scheme(), true); err != nil {
			return err
		}
		return s.soak()
	}
}

func (s *soakCommand) devices() ([]device, error) {
	open := soft.NewMem
	switch (stack.Spec{Addr: s.addr}).Scheme() {
	case "rdma":
		return []device{{"rdma", true, ibv.Provider}}, nil
	case "tcp":
		open = soft.NewTCP
	case "mem":
	default:
		return nil, usagef("-addr %q must start with mem://, tcp:// or rdma://", s.addr)
	}
	var list []device
	for _, p := range s.personalities {
		list = append(list, device{p.Name, !p.NoSRQ, func() verbs.Provider { return open(p) }})
	}
	return list, nil
}

func (s *soakCommand) soak() error {
	devices, err := s.devices()
	if err != nil {
		return err
	}
	s.seed = cmp.Or(s.seed, rand.Uint64())
	var runs []*soakRun
	for _, d := range devices {
		for _, sharing := range s.sharings {
			if srq := sharing == transport.ShareAlways; d.srq || !srq {
				runs = append(runs, &soakRun{soakCommand: s, device: d, sharing: sharing, SoakResult: SoakResult{Device: d.name, SRQ: srq}})
			}
		}
	}
	if len(runs) == 0 {
		return usagef("that device has no SRQ; add never to -sharing")
	}
	report := SoakReport{Addr: s.addr, Machine: Machine(), Seed: s.seed}
	s.Progress("soak: seed %d", s.seed)
	var failure error
	for _, r := range runs {
		if err := r.run(uint64((cmp.Or(s.moves, s.reconnects) + len(runs) - 1) / len(runs))); err != nil {
			return fmt.Errorf("%v: %w", r, err)
		}
		report.Runs = append(report.Runs, r.SoakResult)
		if len(r.Problems) > 0 { // what it left behind would spoil the later runs
			failure = fmt.Errorf("%v, -seed %d:\n%s", r, s.seed, strings.Join(r.Problems, "\n"))
			break
		}
	}
	if s.json {
		return errors.Join(failure, WriteJSON(s.Out, report))
	}
	s.print(report)
	return failure
}

func (s *soakCommand) print(r SoakReport) {
	fmt.Fprintf(s.Out, "soak: %s, %d Conns%s, seed %d, audited\n%s\n\n", r.Addr, s.conns, describeLinks(s.standby, s.links), r.Seed, r.Machine)
	rows := [][]string{{
		"device", "SRQ", "reconnects", "per second", "kills", "verified", "replayed", "work requests",
		"drain time-outs", "memory early", "late", "problems",
	}}
	var total uint64
	var elapsed time.Duration
	for _, run := range r.Runs {
		c := run.Counters
		total, elapsed = total+c.Reconnects, elapsed+run.Elapsed
		early, late := trend(run.Memory)
		rows = append(rows, []string{
			run.Device, yesNo(run.SRQ),
			meter.Count(c.Reconnects), meter.Number(float64(c.Reconnects) / run.Elapsed.Seconds()), meter.Count(run.Kills),
			meter.Bytes(run.Verified), meter.Bytes(c.ReplayedBytes), meter.Count(run.WorkRequests), meter.Count(c.DrainTimeouts),
			meter.Bytes(early), meter.Bytes(late), meter.Count(len(run.Problems)),
		})
	}
	s.table(rows)
	fmt.Fprintf(s.Out, "\n%s reconnects in %s\n", meter.Count(total), meter.Time(elapsed))
	if s.moves > 0 {
		s.printMoves(r)
	}
}

func (s *soakCommand) printMoves(r SoakReport) {
	rows := [][]string{{"device", "SRQ", "moves", "links left for silence", "calls verified", "calls sent again"}}
	var total uint64
	for _, run := range r.Runs {
		total += run.Moves.All
		rows = append(rows, []string{
			run.Device, yesNo(run.SRQ), meter.Count(run.Moves.All), meter.Count(run.Moves.Silences),
			meter.Count(run.Calls), meter.Count(run.Counters.Resends),
		})
	}
	fmt.Fprintln(s.Out)
	s.table(rows)
	fmt.Fprintf(s.Out, "\n%s moves\n", meter.Count(total))
}

// warmMoves is how many moves for each Conn a run needs before its memory shows a trend. Until then
// the pools of each path are still filling.
const warmMoves = 50

// memorySteps is how many samples of memory a run takes.
const memorySteps = 12

// trend returns the most memory in the first half of a run, and the least in its last quarter.
// Buffers come and go, but a leak lifts even the least.
func trend(samples []int64) (early, late int64) {
	if len(samples) == 0 {
		return 0, 0
	}
	return slices.Max(samples[:(len(samples)+1)/2]), slices.Min(samples[len(samples)*3/4:])
}

// grew reports whether memory rose by more than its noise explains.
func grew(samples []int64) bool {
	early, late := trend(samples)
	return len(samples) == memorySteps && late-early > max(2<<20, early/10)
}

// grewSteadily reports whether memory grew, and rested at most once in the run's second half. Pools of registered
// memory take megabytes at each new peak of load, which may come at any time, but seldom.
func grewSteadily(samples []int64) bool {
	const leastRise = 512 << 10
	rests := 0
	for i := memorySteps / 2; i < len(samples); i++ {
		if samples[i]-samples[i-1] < leastRise {
			rests++
		}
	}
	return rests <= 1 && grew(samples)
}

// awaitRelease waits for what is closed in the background, and returns the resources and the leaks.
func awaitRelease(held func() (meter.Resources, error), before meter.Resources, limit time.Duration) (meter.Resources, []string, error) {
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		now, err := held()
		leaks := now.Leaks(before)
		if err != nil || len(leaks) == 0 || time.Now().After(deadline) {
			return now, leaks, err
		}
		time.Sleep(pause)
	}
}
