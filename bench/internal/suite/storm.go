package suite

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A StormReport is the result of storm.
type StormReport struct {
	Conditions Conditions    `json:"conditions"`
	Scenario   string        `json:"scenario"`
	Conns      int           `json:"conns"`
	Storms     []StormResult `json:"storms"`
}

// A StormResult holds one stack's figures from a storm.
type StormResult struct {
	Stack  string `json:"stack"`
	Breaks uint64 `json:"breaks"` // times that a working client lost its link

	// These times run from a break to the first verified reply to a request made after it.
	P50       time.Duration `json:"p50_ns"`
	P99       time.Duration `json:"p99_ns"`
	Max       time.Duration `json:"max_ns"`
	Histogram []meter.Bar   `json:"histogram"`
	// AllBack is the time from the kill (the last, if they are spread out) or the path's return
	// until every client worked: the median of the rounds.
	AllBack             time.Duration `json:"all_back_ns"`
	ReconnectsPerSecond float64       `json:"reconnects_per_second"`
	// CPU is what both processes used during the rounds, any traffic included, for each break.
	CPU time.Duration `json:"cpu_ns"`
	// OutageCPU is nil but in the scenario of that name.
	OutageCPU *OutageCPU `json:"outage_cpu,omitempty"`
	Pauses    Pauses     `json:"pauses"`
	// Moves is nil unless the clients have several paths.
	Moves *fabric.Moves `json:"moves,omitempty"`

	Counters    stack.Counters `json:"counters"` // reconnects and dials are the clients', the rest both sides'
	FailedCalls uint64         `json:"failed_calls"`
	Requests    check.Tally    `json:"requests"`
	Replies     check.Tally    `json:"replies"`

	// These are the resources of both processes together.
	Before    meter.Resources `json:"before"`
	Connected meter.Resources `json:"connected"`
	Recovered meter.Resources `json:"recovered"`
	After     meter.Resources `json:"after"`

	// Curve shows the last round.
	Curve    []Sample `json:"curve"`
	Problems []string `json:"problems"`
}

// Pauses sum up the longest call of each client in each round that hit it.
type Pauses struct {
	P50 time.Duration `json:"p50_ns"`
	P99 time.Duration `json:"p99_ns"`
	Max time.Duration `json:"max_ns"`
}

// OutageCPU is what the clients' process used while the path was down, in percent of a core: the
// median of the rounds.
type OutageCPU struct {
	Whole float64 `json:"whole_percent"`
	// SecondHalf leaves out the cost of ending the links, and the first, quick redials.
	SecondHalf float64 `json:"second_half_percent"`
}

func (r StormResult) label() string { return label(r.Stack, r.Counters.Provider) }

func label(stack, provider string) string {
	if stack == "tcp" {
		return "plain TCP"
	}
	return stack + " on " + provider
}

// A stormCommand runs "bench storm".
type stormCommand struct {
	*harness
	stacks                    []stack.Stack
	scenario                  scenario
	conns, rounds             int
	traffic, kills, servers   int
	duration, outage, flapGap time.Duration
	svg                       string
	pathFlags                 pathFlags
}

func defineStorm(p *Program, fs *flag.FlagSet) func() error {
	s := &stormCommand{harness: newHarness(p, fs, "auto")}
	s.declareStacks(&s.stacks, "xprt", func(stack.Stack) bool { return true })
	declare(fs, &s.scenario, "scenario", "all", "`name`: all (killed at once), random, flap or outage for links;\n"+
		"silent, pause or saturate for clients with two paths; crash or rolling-restart for server processes", oneOf(scenarios))
	declare(fs, &s.conns, "conns", "1000", "`number` of clients", count(1, 65_536))
	declare(fs, &s.rounds, "rounds", "1", "`number` of times to play the scenario, on the same clients", count(1, 10_000))
	declare(fs, &s.spec.Size, "size", "64", "`size` of a request and of its echo", size(check.MinRecord, 1<<20))
	declare(fs, &s.traffic, "traffic", "2000", "`requests` a second from all clients together, besides those that follow a break", count(0, 1e9))
	declare(fs, &s.kills, "kills", "500", "random: `number` of kills a second", count(1, 1e6))
	declare(fs, &s.duration, "duration", "3s", "random, flap, saturate, crash and rolling-restart: `time` that it lasts", durationAtLeast(time.Millisecond))
	declare(fs, &s.flapGap, "flap", "250ms", "flap: `time` that the path stays down, and up", durationAtLeast(time.Millisecond))
	declare(fs, &s.outage, "outage", "3s", "outage and pause: `time` that it lasts", durationAtLeast(time.Millisecond))
	declare(fs, &s.servers, "servers", "3", "crash and rolling-restart: `number` of server processes", count(2, 64))
	fs.StringVar(&s.svg, "svg", "", "draw the recovery curve in `file`")
	s.pathFlags.declare(fs)
	return func() error {
		if err := s.checkPaths(); err != nil {
			return err
		}
		if s.scenario.restart != nil {
			return s.runRestarts()
		}
		return s.run(s.measure)
	}
}

// checkPaths returns the mistake in the flags that concern paths, and gives the harness its fabric.
func (s *stormCommand) checkPaths() error {
	name, sc := s.flags.Lookup("scenario").Value, s.scenario
	if !sc.multipath {
		if s.pathFlags.via != nil || s.pathFlags.program != "" {
			return usagef("%s has one path; leave out -via and -switch", name)
		}
		return nil
	}
	base, err := s.spec.Provider()
	switch {
	case err != nil:
		return UsageError(err.Error())
	case sc.silences && slices.ContainsFunc(s.stacks, func(st stack.Stack) bool { return !st.Resumes }):
		return usagef("%s needs clients that can take another path; use -stacks xprt,xprt-rpc", name)
	case sc.pauses && (s.server != "" || s.processes == 1):
		return usagef("%s stops a child process; leave out -server and -processes", name)
	case sc.pauses:
		s.processes = 2
	}
	s.newFabric = func(st stack.Stack) *fabric.Fabric {
		if !st.Resumes {
			return nil
		}
		return s.pathFlags.newFabric(base, 2, sc.silences)
	}
	return s.pathFlags.check(s.spec.Scheme(), sc.silences)
}

func (s *stormCommand) measure() error {
	s.spec.Service, s.spec.Reply = stack.Checked, s.spec.Size
	report := StormReport{Conditions: s.conditions(), Scenario: s.scenario.explain(s), Conns: s.conns}
	problems, err := s.eachStack(func(st stack.Stack) ([]string, error) {
		result, err := s.storm(st)
		report.Storms = append(report.Storms, result)
		return result.Problems, err
	})
	if err != nil {
		return err
	}
	if s.json {
		problems = append(problems, WriteJSON(s.Out, report))
	} else {
		s.print(report)
	}
	if s.svg != "" {
		problems = append(problems, os.WriteFile(s.svg, drawCurves(report), 0o666))
	}
	return errors.Join(problems...)
}

// eachStack plays the scenario on the stacks in turn, and gathers their problems. An error ends it.
func (s *stormCommand) eachStack(play func(stack.Stack) ([]string, error)) (problems []error, _ error) {
	for _, st := range s.stacks {
		s.Progress("storm: %s: %s clients, %s", st.Name, meter.Count(s.conns), s.scenario.explain(s))
		found, err := play(st)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", st.Name, err)
		}
		if len(found) > 0 {
			problems = append(problems, fmt.Errorf("%s: %s", st.Name, strings.Join(found, "; ")))
		}
	}
	return problems, nil
}

// leaksOf returns the resources of both ends before and after play, and what it has left behind.
func (s *stormCommand) leaksOf(st stack.Stack, play func() error) (before, after meter.Resources, leaks []string, err error) {
	if before, err = s.baseline(st); err != nil {
		return before, after, nil, err
	}
	if err := play(); err != nil {
		return before, after, nil, err
	}
	after, leaks, err = awaitRelease(s.host.BothHeld, before, s.patience)
	if len(leaks) > 0 {
		s.dumpGoroutines()
	}
	return before, after, leaks, err
}

func (s *stormCommand) storm(st stack.Stack) (StormResult, error) {
	result := StormResult{Stack: st.Name}
	r := &stormRun{stormCommand: s, resumes: st.Resumes}
	before, after, leaks, err := s.leaksOf(st, func() error { return r.play(st, &result) })
	if err != nil {
		return result, err
	}
	result.Before, result.After, result.Problems = before, after, append(result.Problems, leaks...)
	if paths := r.fixture.fabric; paths != nil { // only now have the goroutines that report moves ended
		result.Moves = new(paths.Moves().Since(r.movesBefore))
	}
	return result, nil
}

// verify adds the problems that the counts show. A stack that does not resume sends a failed call
// again, so its server may see it twice.
func (r *StormResult) verify(sent uint64, resumes bool, failure error) {
	note := func(n uint64, format string, args ...any) {
		if n > 0 {
			r.Problems = append(r.Problems, meter.Count(n)+" "+fmt.Sprintf(format, args...))
		}
	}
	for i, t := range []*check.Tally{&r.Requests, &r.Replies} {
		what := []string{"requests", "replies"}[i]
		t.Lost = max(t.Lost, sent-min(sent, t.Good)) // a ledger cannot miss the last ones
		note(t.Lost, "%s lost", what)
		note(t.Corrupted, "%s corrupted", what)
		if resumes {
			note(t.Repeated, "%s repeated", what)
		}
	}
	if resumes {
		note(r.FailedCalls, "calls failed, one with: %v", failure)
	}
	note(r.Counters.DrainTimeouts, "drains hit their time limit")
}

func (s *stormCommand) print(r StormReport) {
	fmt.Fprintf(s.Out, "storm: %s clients, %s\n%v\n\n", meter.Count(r.Conns), r.Scenario, r.Conditions)
	var rows [][]string
	row := func(name string, cell func(StormResult) string) {
		cells := []string{name}
		for _, each := range r.Storms {
			cells = append(cells, cell(each))
		}
		rows = append(rows, cells)
	}
	row("", StormResult.label)
	row("breaks", func(t StormResult) string { return meter.Count(t.Breaks) })
	row("break to first reply, p50", func(t StormResult) string { return meter.Time(t.P50) })
	row("p99", func(t StormResult) string { return meter.Time(t.P99) })
	row("max", func(t StormResult) string { return meter.Time(t.Max) })
	row("all back, once they could be", func(t StormResult) string { return meter.Time(t.AllBack) })
	row("a client's longest pause, p50", func(t StormResult) string { return meter.Time(t.Pauses.P50) })
	row("p99", func(t StormResult) string { return meter.Time(t.Pauses.P99) })
	row("max", func(t StormResult) string { return meter.Time(t.Pauses.Max) })
	if s.scenario.multipath {
		moves := func(t StormResult) *fabric.Moves { return cmp.Or(t.Moves, new(fabric.Moves)) }
		row("moves", func(t StormResult) string { return meter.Count(moves(t).All) })
		row("links left for silence", func(t StormResult) string { return meter.Count(moves(t).Silences) })
	}
	row("reconnects", func(t StormResult) string { return meter.Count(t.Counters.Reconnects) })
	row("reconnects a second", func(t StormResult) string { return meter.Number(t.ReconnectsPerSecond) })
	row("dial attempts", func(t StormResult) string { return meter.Count(t.Counters.DialAttempts) })
	if !slices.ContainsFunc(r.Storms, func(t StormResult) bool { return t.OutageCPU == nil }) {
		row("% of a core in the outage", func(t StormResult) string { return meter.Number(t.OutageCPU.Whole) })
		row("in its second half", func(t StormResult) string { return meter.Number(t.OutageCPU.SecondHalf) })
	}
	row("replayed", func(t StormResult) string { return meter.Bytes(t.Counters.ReplayedBytes) })
	row("calls sent again", func(t StormResult) string { return meter.Count(t.Counters.Resends) })
	row("drain time-outs", func(t StormResult) string { return meter.Count(t.Counters.DrainTimeouts) })
	row("calls verified", func(t StormResult) string { return meter.Count(t.Replies.Good) })
	row("calls failed", func(t StormResult) string { return meter.Count(t.FailedCalls) })
	row("lost", func(t StormResult) string { return meter.Count(t.Requests.Lost + t.Replies.Lost) })
	row("repeated", func(t StormResult) string { return meter.Count(t.Requests.Repeated + t.Replies.Repeated) })
	row("corrupted", func(t StormResult) string { return meter.Count(t.Requests.Corrupted + t.Replies.Corrupted) })
	s.table(rows)

	for _, t := range r.Storms {
		fmt.Fprintf(s.Out, "\n%s: resources of both ends\n", t.Stack)
		rows = [][]string{{"", "goroutines", "threads", "descriptors", "heap", "registered", "resident"}}
		names := []string{"before", "connected", "recovered", "closed"}
		for i, h := range []meter.Resources{t.Before, t.Connected, t.Recovered, t.After} {
			rows = append(rows, []string{
				names[i], meter.Count(h.Goroutines), meter.Count(h.Threads), meter.Count(h.Files),
				meter.Bytes(h.Heap), meter.Bytes(h.Registered), meter.Bytes(h.Resident),
			})
		}
		s.table(rows)
		fmt.Fprintf(s.Out, "\n%s: break to first reply\n", t.Stack)
		meter.Draw(s.Out, t.Histogram)
	}
	fmt.Fprintln(s.Out)
	for _, t := range r.Storms {
		s.benchmark(s.benchmarkName(t.Stack), t.Breaks, figure{float64(t.AllBack), "all-back-ns"}, figure{float64(t.P50), "p50-ns"},
			figure{float64(t.P99), "p99-ns"}, figure{float64(t.Pauses.P99), "p99-pause-ns"}, figure{float64(t.CPU), "cpu-ns/op"})
	}
}

func (s *stormCommand) benchmarkName(stack string) string {
	return fmt.Sprintf("Storm/scenario=%s/conns=%d/stack=%s", s.flags.Lookup("scenario").Value, s.conns, stack)
}
