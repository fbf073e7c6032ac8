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

// An idealCommand runs "bench ideal".
type idealCommand struct {
	*Program
	flags    *flag.FlagSet
	spec     stack.Spec
	cases    []ideal.Case
	rounds   int
	duration time.Duration
	json     bool
}

func defineIdeal(p *Program, fs *flag.FlagSet) func() error {
	ic := &idealCommand{Program: p, flags: fs, spec: stack.Spec{Addr: ideal.Addr}}
	choices := map[string]ideal.Case{}
	var names []string
	usage := "`list` of what to measure, in turn:"
	for _, c := range ideal.Cases() {
		choices[c.Name], names = c, append(names, c.Name)
		usage += fmt.Sprintf("\n  %-14s %s", c.Name, c.What)
	}
	declare(fs, &ic.cases, "cases", strings.Join(names, ","), usage+"\n", listOf(oneOf(choices)))
	declare(fs, &ic.spec.Polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &ic.rounds, "rounds", "10", "`number` of rounds", count(1, 1000))
	declare(fs, &ic.duration, "duration", "100ms", "`time` of one round, after a warm-up of a quarter of it", durationAtLeast(time.Millisecond))
	fs.BoolVar(&ic.json, "json", false, "print the results as JSON")
	return func() error {
		if standin.Running() {
			return ic.measure()
		}
		return ic.reexec()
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

// reexec runs the command again in a child, since a process chooses its libraries when it starts.
func (ic *idealCommand) reexec() (err error) {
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
	ic.flags.Visit(func(f *flag.Flag) {
		value := f.Value.String()
		if strings.HasSuffix(f.Name, "profile") { // this process writes the file of the plain name
			value += ".ideal"
		}
		cmd.Args = append(cmd.Args, "-"+f.Name+"="+value)
	})
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), card.Env(standin.Ideal, standin.Free)...), ic.Out, ic.Err
	return cmd.Run()
}

func (ic *idealCommand) measure() error {
	report := IdealReport{Machine: Machine(), Polling: ic.flags.Lookup("polling").Value.String(), Rounds: ic.rounds}
	if !ic.json {
		ic.setting("machine", report.Machine)
		ic.setting("config", "polling "+report.Polling)
	}
	costs := make([][]meter.Cost, len(ic.cases))
	for range ic.rounds {
		for i, c := range ic.cases {
			cost, err := c.Run(ic.spec, ic.duration)
			if err != nil {
				return fmt.Errorf("%s: %w", c.Name, err)
			}
			costs[i] = append(costs[i], cost)
			if !ic.json {
				ic.printCost("Ideal/case="+c.Name, cost)
			}
		}
	}
	if !ic.json {
		return nil
	}
	for i, c := range ic.cases {
		report.Points = append(report.Points, IdealPoint{c.Name, meter.Cost{
			Nanos:    meter.Median(costs[i], func(c meter.Cost) float64 { return c.Nanos }),
			CPUNanos: meter.Median(costs[i], func(c meter.Cost) float64 { return c.CPUNanos }),
		}})
	}
	return WriteJSON(ic.Out, report)
}

func (p *Program) printCost(name string, c meter.Cost) {
	p.benchmark(name, 1, figure{c.Nanos, "ns/op"}, figure{c.CPUNanos, "cpu-ns/op"})
}
