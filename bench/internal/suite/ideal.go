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
	usage := "`list` of what to measure, in turn:"
	for _, c := range ideal.Cases() {
		choices[c.Name], names = c, append(names, c.Name)
		usage += fmt.Sprintf("\n  %-14s %s", c.Name, c.What)
	}
	declare(fs, &b.cases, "cases", strings.Join(names, ","), usage+"\n", listOf(oneOf(choices)))
	declare(fs, &b.spec.Polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &b.rounds, "rounds", "10", "`number` of rounds", count(1, 1000))
	declare(fs, &b.duration, "duration", "100ms", "`time` of one round, after a warm-up of a quarter of it", span(time.Millisecond))
	fs.BoolVar(&b.json, "json", false, "print the results as JSON")
	return func() error {
		if standin.Running() {
			return b.measure()
		}
		return b.startOver()
	}
}

// IdealCard builds the stand-in in dir.
func IdealCard(dir string) (standin.Library, error) {
	library, err := standin.Build(dir)
	if err != nil {
		return library, fmt.Errorf("build the stand-in, which needs Linux, a C compiler and a working directory in xprt's repository: %w", err)
	}
	return library, nil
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
	card, err := IdealCard(dir)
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
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), card.Env(standin.Ideal, standin.Free)...), b.Out, b.Err
	return cmd.Run()
}

func (b *idealBench) measure() error {
	report := IdealReport{Machine: Machine(), Polling: b.flags.Lookup("polling").Value.String(), Rounds: b.rounds}
	if !b.json {
		b.setting("machine", report.Machine)
		b.setting("config", "polling "+report.Polling)
	}
	costs := make([][]meter.Cost, len(b.cases))
	for range b.rounds {
		for i, c := range b.cases {
			cost, err := c.Run(b.spec, b.duration)
			if err != nil {
				return fmt.Errorf("%s: %w", c.Name, err)
			}
			costs[i] = append(costs[i], cost)
			if !b.json {
				b.printCost("Ideal/case="+c.Name, cost)
			}
		}
	}
	if !b.json {
		return nil
	}
	for i, c := range b.cases {
		report.Points = append(report.Points, IdealPoint{c.Name, meter.Cost{
			Nanos:    meter.Median(costs[i], func(c meter.Cost) float64 { return c.Nanos }),
			CPUNanos: meter.Median(costs[i], func(c meter.Cost) float64 { return c.CPUNanos }),
		}})
	}
	return WriteJSON(b.Out, report)
}

func (p *Program) printCost(name string, c meter.Cost) {
	p.benchmark(name, 1, figure{c.Nanos, "ns/op"}, figure{c.CPUNanos, "cpu-ns/op"})
}
