// Package suite holds the commands of bench.
package suite

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/goxprt/xprt/bench/internal/stack"
)

// A Program is bench with a choice of stacks.
type Program struct {
	Stacks []stack.Stack
	Extra  []Command
	// Out takes the results, and Err the progress and errors.
	Out, Err io.Writer
}

// A Command is one of a Program's.
type Command struct {
	Name, Summary string
	// Define declares the flags, and returns what to run once they are parsed.
	Define func(*Program, *flag.FlagSet) func() error
}

// A UsageError is a mistake on the command line.
type UsageError string

func (e UsageError) Error() string { return string(e) }

func usagef(format string, args ...any) error { return UsageError(fmt.Sprintf(format, args...)) }

func (p *Program) commands() []Command {
	return append([]Command{
		{"latency", "round trips on a Conn, beside plain TCP", latencySweep.define},
		{"throughput", "one-way streaming on a Conn, beside plain TCP", throughputSweep.define},
		{"rpc", "calls, beside other RPC libraries", rpcSweep.define},
		{"readat", "one-sided reads of an export", readSweep.define},
		{"exports", "the cost of one export and of one read, among many or in a large Buffer", defineExports},
		{"dial", "a dial, one request and a close, beside plain TCP", dialSweep.define},
		{"ideal", "xprt's own cost, on a stand-in for a card that takes no time, beside C", defineIdeal},
		{"storm", "many clients under verified traffic while their links or servers fail", defineStorm},
		{"idle", "CPU, threads and memory of idle Conns", defineIdle},
		{"server", "serve the commands above for a client on another host", defineServer},
		{"soak", "many audited reconnects on every kind of device", defineSoak},
	}, p.Extra...)
}

// Main runs a command line and returns the exit status: 1 for a failure, 2 for a mistake in args.
func (p *Program) Main(args []string) int {
	commands := p.commands()
	if len(args) == 0 {
		p.usage(p.Err)
		return 2
	}
	i := slices.IndexFunc(commands, func(c Command) bool { return c.Name == args[0] })
	if i < 0 {
		if name := strings.TrimLeft(args[0], "-"); name == "h" || name == "help" {
			p.usage(p.Out)
			return 0
		}
		fmt.Fprintf(p.Err, "bench: no command %q\n", args[0])
		p.usage(p.Err)
		return 2
	}
	c := commands[i]
	fs := flag.NewFlagSet(c.Name, flag.ContinueOnError)
	fs.SetOutput(io.Discard)
	cpu := fs.String("cpuprofile", "", "write a CPU profile to `file`, and a child's to file.server or file.ideal")
	heap := fs.String("memprofile", "", "write a profile of allocations to `file`, likewise")
	run := c.Define(p, fs)
	err := fs.Parse(args[1:])
	switch {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprintf(p.Out, "bench %s: %s\n", c.Name, c.Summary)
		fs.SetOutput(p.Out)
		fs.PrintDefaults()
		return 0
	case err != nil:
		err = UsageError(err.Error())
	case fs.NArg() > 0:
		err = usagef("unexpected argument %q", fs.Arg(0))
	default:
		err = profile(*cpu, *heap, run)
	}
	if err == nil {
		return 0
	}
	fmt.Fprintf(p.Err, "bench %s: %v\n", c.Name, err)
	if errors.As(err, new(UsageError)) {
		fmt.Fprintf(p.Err, "see bench %s -h\n", c.Name)
		return 2
	}
	return 1
}

func (p *Program) usage(w io.Writer) {
	fmt.Fprint(w, "usage: bench COMMAND [FLAG]...\n\n")
	for _, c := range p.commands() {
		fmt.Fprintf(w, "  %-11s %s\n", c.Name, c.Summary)
	}
	fmt.Fprint(w, "\nbench COMMAND -h lists the flags.\n")
}

func profile(cpu, heap string, run func() error) (err error) {
	if heap != "" {
		f, createErr := os.Create(heap)
		if createErr != nil {
			return createErr
		}
		runtime.MemProfileRate = 512
		defer func() {
			runtime.GC()
			err = errors.Join(err, pprof.Lookup("allocs").WriteTo(f, 0), f.Close())
		}()
	}
	if cpu != "" {
		f, err := os.Create(cpu)
		if err != nil {
			return err
		}
		defer f.Close()
		if err := pprof.StartCPUProfile(f); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	return run()
}

// Progress prints a line about the work under way.
func (p *Program) Progress(format string, args ...any) { fmt.Fprintf(p.Err, format+"\n", args...) }

// WriteJSON writes v, indented.
func WriteJSON[T any](w io.Writer, v T) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(v)
}

// table prints rows in aligned columns.
func (p *Program) table(rows [][]string) {
	w := tabwriter.NewWriter(p.Out, 0, 0, 2, ' ', tabwriter.AlignRight)
	for _, row := range rows {
		fmt.Fprintln(w, strings.Join(row, "\t")+"\t")
	}
	_ = w.Flush()
}
