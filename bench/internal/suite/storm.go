package suite

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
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
	Conditions Conditions `json:"conditions"`
	Scenario   string     `json:"scenario"`
	Conns      int        `json:"conns"`
	Storms     []Storm    `json:"storms"`
}

// A Storm is how one stack came through.
type Storm struct {
	Stack  string `json:"stack"`
	Breaks uint64 `json:"breaks"` // times that a working client lost its link

	// From a break to the first verified reply to a request made after it.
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

	// Of both processes together.
	Before    meter.Resources `json:"before"`
	Connected meter.Resources `json:"connected"`
	Recovered meter.Resources `json:"recovered"`
	After     meter.Resources `json:"after"`

	Curve    []Sample `json:"curve"` // of the last round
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

func (r Storm) label() string { return label(r.Stack, r.Counters.Provider) }

func label(stack, provider string) string {
	if stack == "tcp" {
		return "plain TCP"
	}
	return stack + " on " + provider
}

type stormer struct {
	*bed
	stacks                    []stack.Stack
	scenario                  scenario
	conns, rounds             int
	traffic, kills, servers   int
	duration, outage, flapGap time.Duration
	svg                       string
	wiring                    wiring
}

// A scenario ends links or server processes, or stalls them.
type scenario struct {
	explain   func(*stormer) string
	path      bool // it takes the one path down
	multipath bool // the clients have several
	silences  bool // one of them
	pauses    bool // the server's process
	// play breaks links, and returns when the last obstacle to recovery went.
	play func(*crowd) time.Time
	// turn plays a round of ending and replacing servers.
	turn func(*cluster) error
}

var scenarios = map[string]scenario{
	"all": {play: (*crowd).killAll, explain: func(*stormer) string { return "all links killed at once" }},
	"random": {play: (*crowd).killAtRandom, explain: func(s *stormer) string {
		return fmt.Sprintf("%d random kills a second for %v", s.kills, s.duration)
	}},
	"flap": {path: true, play: (*crowd).flap, explain: func(s *stormer) string {
		return fmt.Sprintf("the path down and up for %v each, for %v", s.flapGap, s.duration)
	}},
	"outage": {path: true, play: (*crowd).sitOut, explain: func(s *stormer) string {
		return fmt.Sprintf("an outage of %v", s.outage)
	}},
	"silent": {multipath: true, silences: true, play: (*crowd).silence, explain: func(*stormer) string {
		return "the path in use goes silent"
	}},
	"pause": {multipath: true, pauses: true, play: (*crowd).pauseServer, explain: func(s *stormer) string {
		return fmt.Sprintf("the server paused for %v", s.outage)
	}},
	"saturate": {multipath: true, play: (*crowd).saturate, explain: func(s *stormer) string {
		return fmt.Sprintf("the server's processors kept busy for %v", s.duration)
	}},
	"crash": {turn: (*cluster).crash, explain: func(s *stormer) string {
		return fmt.Sprintf("one of %d servers killed", s.servers)
	}},
	"rolling-restart": {turn: (*cluster).roll, explain: func(s *stormer) string {
		return fmt.Sprintf("%d servers restarted in turn", s.servers)
	}},
}

func (c *crowd) killAll() time.Time {
	at := time.Now()
	for _, m := range c.members {
		m.Break()
		c.broke(m, at)
	}
	return at
}

func (c *crowd) killAtRandom() (at time.Time) {
	began, gap := time.Now(), time.Second/time.Duration(c.kills)
	for due := time.Duration(0); due < c.duration; due += gap {
		time.Sleep(due - time.Since(began))
		m := c.members[rand.N(len(c.members))]
		at = time.Now()
		m.Break()
		c.broke(m, at)
	}
	return at
}

func (c *crowd) flap() time.Time {
	for began := time.Now(); ; time.Sleep(c.flapGap) {
		if up := c.cut(c.flapGap); time.Since(began) >= c.duration {
			return up
		}
	}
}

func (c *crowd) cut(d time.Duration) time.Time {
	time.Sleep(d - time.Since(c.takeDown()))
	c.path.Up()
	return time.Now()
}

func (c *crowd) takeDown() time.Time {
	at := time.Now()
	c.path.Down()
	for _, m := range c.members {
		c.broke(m, at)
	}
	return at
}

// sitOut is a cut during which the CPU time is taken.
func (c *crowd) sitOut() time.Time {
	start := readCPU()
	at := c.takeDown()
	time.Sleep(c.outage/2 - time.Since(at))
	middle := readCPU()
	time.Sleep(c.outage - time.Since(at))
	end := readCPU()
	c.outages = append(c.outages, OutageCPU{end.percentSince(start), end.percentSince(middle)})
	c.path.Up()
	return time.Now()
}

type cpuReading struct {
	at   time.Time
	used time.Duration
}

func readCPU() cpuReading { return cpuReading{time.Now(), meter.Spent().CPU} }

func (r cpuReading) percentSince(earlier cpuReading) float64 {
	return 100 * float64(r.used-earlier.used) / float64(max(r.at.Sub(earlier.at), 1))
}

func defineStorm(p *Program, fs *flag.FlagSet) func() error {
	s := &stormer{bed: newBed(p, fs, "auto")}
	s.declareStacks(&s.stacks, "xprt", func(stack.Stack) bool { return true })
	declare(fs, &s.scenario, "scenario", "all", "`name`: all (killed at once), random, flap or outage for links;\n"+
		"silent, pause or saturate for clients with two paths; crash or rolling-restart for server processes", oneOf(scenarios))
	declare(fs, &s.conns, "conns", "1000", "`number` of clients", count(1, 65_536))
	declare(fs, &s.rounds, "rounds", "1", "`number` of times to play the scenario, on the same clients", count(1, 10_000))
	declare(fs, &s.spec.Size, "size", "64", "`size` of a request and of its echo", size(check.MinRecord, 1<<20))
	declare(fs, &s.traffic, "traffic", "2000", "`requests` a second from all clients together, besides those that follow a break", count(0, 1e9))
	declare(fs, &s.kills, "kills", "500", "random: `number` of kills a second", count(1, 1e6))
	declare(fs, &s.duration, "duration", "3s", "random, flap, saturate, crash and rolling-restart: `time` that it lasts", span(time.Millisecond))
	declare(fs, &s.flapGap, "flap", "250ms", "flap: `time` that the path stays down, and up", span(time.Millisecond))
	declare(fs, &s.outage, "outage", "3s", "outage and pause: `time` that it lasts", span(time.Millisecond))
	declare(fs, &s.servers, "servers", "3", "crash and rolling-restart: `number` of server processes", count(2, 64))
	fs.StringVar(&s.svg, "svg", "", "draw the recovery curve in `file`")
	s.wiring.declare(fs)
	return func() error {
		if err := s.checkPaths(); err != nil {
			return err
		}
		if s.scenario.turn != nil {
			return s.runTurnover()
		}
		return s.run(s.measure)
	}
}

func (s *stormer) measure() error {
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
func (s *stormer) eachStack(play func(stack.Stack) ([]string, error)) (problems []error, _ error) {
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
func (s *stormer) leaksOf(st stack.Stack, play func() error) (before, after meter.Resources, leaks []string, err error) {
	if before, err = s.baseline(st); err != nil {
		return before, after, nil, err
	}
	if err := play(); err != nil {
		return before, after, nil, err
	}
	after, leaks, err = settle(s.host.BothHeld, before, s.patience)
	if len(leaks) > 0 {
		s.dumpGoroutines()
	}
	return before, after, leaks, err
}

func (s *stormer) storm(st stack.Stack) (Storm, error) {
	r := Storm{Stack: st.Name}
	c := &crowd{stormer: s, resumes: st.Resumes}
	before, after, leaks, err := s.leaksOf(st, func() error { return c.play(st, &r) })
	if err != nil {
		return r, err
	}
	r.Before, r.After, r.Problems = before, after, append(r.Problems, leaks...)
	if paths := c.fleet.fabric; paths != nil { // only now have the goroutines that report moves ended
		r.Moves = new(paths.Moves().Since(c.movesBefore))
	}
	return r, nil
}

// play connects the clients, plays the rounds and closes everything.
func (c *crowd) play(st stack.Stack, r *Storm) error {
	s := c.stormer
	if s.scenario.path {
		c.path = new(stack.Path)
	}
	f, err := s.launch(st, s.spec, s.conns, c.path)
	if err != nil {
		return err
	}
	c.fleet = f
	c.start(f.clients)
	stormErr := c.await()
	var connectedErr, recoveredErr error
	r.Connected, connectedErr = s.host.BothHeld()
	first := f.counters()
	c.movesBefore = f.fabric.Moves()

	workBefore, beforeErr := s.host.BothSpent()
	var backs []time.Duration
	var busy time.Duration
	for len(backs) < s.rounds && stormErr == nil {
		if stormErr = s.awaitLinks(f); stormErr != nil {
			break
		}
		// Let the old links finish draining, as they would have long before the next storm.
		time.Sleep(min(20*time.Millisecond+busy/time.Duration(4*max(len(backs), 1)), time.Second))
		began := c.beginRound()
		cleared := s.scenario.play(c)
		if stormErr = c.mishap; stormErr == nil {
			stormErr = c.await()
		}
		var last time.Time
		r.Curve, last = c.endRound()
		backs, busy = append(backs, max(last.Sub(cleared), 0)), busy+last.Sub(began)
	}
	workAfter, afterErr := s.host.BothSpent()
	r.Recovered, recoveredErr = s.host.BothHeld()
	sent := c.stop(f.hangUp, stormErr != nil)
	r.Counters = f.counters()
	served, err := f.close()
	r.Counters.DialAttempts -= first.DialAttempts
	r.Counters.Reconnects -= first.Reconnects
	served.Counters.Reconnects, served.Counters.DialAttempts = 0, 0
	r.Counters = r.Counters.Plus(served.Counters)

	r.Breaks, r.Histogram = c.times.Count(), c.times.Bars()
	r.P50, r.P99, r.Max = c.times.Quantile(0.5), c.times.Quantile(0.99), c.times.Quantile(1)
	r.Pauses = Pauses{c.pauses.Quantile(0.5), c.pauses.Quantile(0.99), c.pauses.Quantile(1)}
	r.AllBack = meter.Median(backs, func(d time.Duration) time.Duration { return d })
	r.CPU = workAfter.Since(workBefore).CPU / time.Duration(max(r.Breaks, 1))
	r.ReconnectsPerSecond = float64(r.Counters.Reconnects) / max(busy, 1).Seconds()
	if len(c.outages) > 0 {
		r.OutageCPU = &OutageCPU{
			Whole:      meter.Median(c.outages, func(o OutageCPU) float64 { return o.Whole }),
			SecondHalf: meter.Median(c.outages, func(o OutageCPU) float64 { return o.SecondHalf }),
		}
	}
	r.FailedCalls, r.Requests, r.Replies = c.failed.Load(), served.Requests, c.replies.Tally()
	if stormErr != nil {
		r.Problems = append(r.Problems, stormErr.Error())
	}
	r.judge(sent, st.Resumes, c.failure.Load())
	return errors.Join(connectedErr, beforeErr, afterErr, recoveredErr, err)
}

// judge adds the problems that the counts show. A stack that does not resume sends a failed call
// again, so its server may see it twice.
func (r *Storm) judge(sent uint64, resumes bool, failure error) {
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

// baseline returns the resources after one connection has come and gone, since runtimes and
// libraries keep some from their first use.
func (b *bed) baseline(st stack.Stack) (meter.Resources, error) {
	f, err := b.launch(st, b.spec, 1, nil)
	if err != nil {
		return meter.Resources{}, err
	}
	if _, err := f.close(); err != nil {
		return meter.Resources{}, err
	}
	last, err := b.host.BothHeld()
	for deadline := time.Now().Add(b.patience); err == nil && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
		previous := last
		if last, err = b.host.BothHeld(); last.Registered == 0 && len(previous.Leaks(last)) == 0 {
			break
		}
	}
	return last, err
}

func (s *stormer) print(r StormReport) {
	fmt.Fprintf(s.Out, "storm: %s clients, %s\n%v\n\n", meter.Count(r.Conns), r.Scenario, r.Conditions)
	var rows [][]string
	row := func(name string, cell func(Storm) string) {
		cells := []string{name}
		for _, each := range r.Storms {
			cells = append(cells, cell(each))
		}
		rows = append(rows, cells)
	}
	row("", Storm.label)
	row("breaks", func(t Storm) string { return meter.Count(t.Breaks) })
	row("break to first reply, p50", func(t Storm) string { return meter.Time(t.P50) })
	row("p99", func(t Storm) string { return meter.Time(t.P99) })
	row("max", func(t Storm) string { return meter.Time(t.Max) })
	row("all back, once they could be", func(t Storm) string { return meter.Time(t.AllBack) })
	row("a client's longest pause, p50", func(t Storm) string { return meter.Time(t.Pauses.P50) })
	row("p99", func(t Storm) string { return meter.Time(t.Pauses.P99) })
	row("max", func(t Storm) string { return meter.Time(t.Pauses.Max) })
	if s.scenario.multipath {
		moves := func(t Storm) *fabric.Moves { return cmp.Or(t.Moves, new(fabric.Moves)) }
		row("moves", func(t Storm) string { return meter.Count(moves(t).All) })
		row("links left for silence", func(t Storm) string { return meter.Count(moves(t).Silences) })
	}
	row("reconnects", func(t Storm) string { return meter.Count(t.Counters.Reconnects) })
	row("reconnects a second", func(t Storm) string { return meter.Number(t.ReconnectsPerSecond) })
	row("dial attempts", func(t Storm) string { return meter.Count(t.Counters.DialAttempts) })
	if !slices.ContainsFunc(r.Storms, func(t Storm) bool { return t.OutageCPU == nil }) {
		row("% of a core in the outage", func(t Storm) string { return meter.Number(t.OutageCPU.Whole) })
		row("in its second half", func(t Storm) string { return meter.Number(t.OutageCPU.SecondHalf) })
	}
	row("replayed", func(t Storm) string { return meter.Bytes(t.Counters.ReplayedBytes) })
	row("calls sent again", func(t Storm) string { return meter.Count(t.Counters.Resends) })
	row("drain time-outs", func(t Storm) string { return meter.Count(t.Counters.DrainTimeouts) })
	row("calls verified", func(t Storm) string { return meter.Count(t.Replies.Good) })
	row("calls failed", func(t Storm) string { return meter.Count(t.FailedCalls) })
	row("lost", func(t Storm) string { return meter.Count(t.Requests.Lost + t.Replies.Lost) })
	row("repeated", func(t Storm) string { return meter.Count(t.Requests.Repeated + t.Replies.Repeated) })
	row("corrupted", func(t Storm) string { return meter.Count(t.Requests.Corrupted + t.Replies.Corrupted) })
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

func (s *stormer) benchmarkName(stack string) string {
	return fmt.Sprintf("Storm/scenario=%s/conns=%d/stack=%s", s.flags.Lookup("scenario").Value, s.conns, stack)
}
