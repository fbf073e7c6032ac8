package suite

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/ideal"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/internal/standin"
)

// An IdealReport is the result of ideal.
type IdealReport struct {
	Machine string       `json:"machine"`
	Polling string       `json:"polling"`
	Rounds  int          `json:"rounds"`
	Points  []IdealPoint `json:"points"`
}

// An IdealPoint holds the medians of one case's rounds.
type IdealPoint struct {
	Case string `json:"case"`
	meter.Cost
}

type idealBench struct {
	*Program
	flags    *flag.FlagSet
	spec     stack.Spec
	cases    []ideal.Case
	rounds   int
	duration time.Duration
	json     bool
}

func defineIdeal(p *Program, fs *flag.FlagSet) func() error {
	b := &idealBench{Program: p, flags: fs, spec: stack.Spec{Addr: ideal.Addr}}
	choices := map[string]ideal.Case{}
	var names []string
	for _, c := range ideal.Cases() {
		choices[c.Name], names = c, append(names, c.Name)
	}
	declare(fs, &b.cases, "cases", strings.Join(names, ","), "`list` of what to measure, in turn", listOf(oneOf(choices)))
	declare(fs, &b.spec.Polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &b.rounds, "rounds", "3", "`number` of rounds", count(1, 1000))
	declare(fs, &b.duration, "duration", "100ms", "`time` of one round, after a warm-up of a quarter of it", span(time.Millisecond))
	fs.BoolVar(&b.json, "json", false, "print the results as JSON")
	return func() error {
		if standin.Running() {
			return b.measure()
		}
		return b.startOver()
	}
}

// IdealCard builds the stand-in in dir, and returns the environment of a process that is to use it.
func IdealCard(dir string) ([]string, error) {
	library, err := standin.Build(dir)
	if err != nil {
		return nil, fmt.Errorf("build the stand-in, which needs Linux, a C compiler and a working directory in xprt's repository: %w", err)
	}
	return library.Env(standin.Ideal, standin.Free), nil
}

// startOver runs the command again in a child, since a process chooses its libraries when it starts.
func (b *idealBench) startOver() (err error) {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "xprt-ideal")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	env, err := IdealCard(dir)
	if err != nil {
		return err
	}
	cmd := exec.Command(self, "ideal")
	b.flags.Visit(func(f *flag.Flag) {
		value := f.Value.String()
		if strings.HasSuffix(f.Name, "profile") { // this process writes the file of the plain name
			value += ".ideal"
		}
		cmd.Args = append(cmd.Args, "-"+f.Name+"="+value)
	})
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), b.Out, b.Err
	return cmd.Run()
}

func (b *idealBench) measure() error {
	costs := make([][]meter.Cost, len(b.cases))
	for range b.rounds {
		for i, c := range b.cases {
			cost, err := c.Run(b.spec, b.duration)
			if err != nil {
				return fmt.Errorf("%s: %w", c.Name, err)
			}
			costs[i] = append(costs[i], cost)
		}
	}
	report := IdealReport{Machine: Machine(), Polling: b.flags.Lookup("polling").Value.String(), Rounds: b.rounds}
	rows := [][]string{{"case", "what", "ns", "CPU ns"}}
	for i, c := range b.cases {
		cost := meter.Cost{
			Nanos:    meter.Median(costs[i], func(c meter.Cost) float64 { return c.Nanos }),
			CPUNanos: meter.Median(costs[i], func(c meter.Cost) float64 { return c.CPUNanos }),
		}
		report.Points = append(report.Points, IdealPoint{c.Name, cost})
		rows = append(rows, []string{c.Name, c.What, meter.Number(cost.Nanos), meter.Number(cost.CPUNanos)})
	}
	if b.json {
		return WriteJSON(b.Out, report)
	}
	fmt.Fprintf(b.Out, "ideal: polling %s\n%s\nmedians of %d rounds; CPU is of both ends together\n\n", report.Polling, report.Machine, b.rounds)
	b.table(rows)
	return nil
}
