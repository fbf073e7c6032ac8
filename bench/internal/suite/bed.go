package suite

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"time"

	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
)

var (
	pollings = map[string]transport.Polling{
		"adaptive": transport.PollAdaptive, "busy": transport.PollBusy, "events": transport.PollEvents,
	}
	sharings = map[string]transport.Sharing{
		"auto": transport.ShareAuto, "always": transport.ShareAlways, "never": transport.ShareNever,
	}
)

// A bed is what the measurements have in common: where the server runs, and xprt's settings.
type bed struct {
	*Program
	flags     *flag.FlagSet
	spec      stack.Spec
	processes int
	server    string
	patience  time.Duration
	json      bool
	host      *stack.Host
	// lay, if not nil, makes the paths of a stack's clients. It may return nil.
	lay func(stack.Stack) *fabric.Fabric
}

func newBed(p *Program, fs *flag.FlagSet, sharing string) *bed {
	b := &bed{Program: p, flags: fs}
	declare(fs, &b.spec.Addr, "addr", "tcp://127.0.0.1:0", "`address` at which the server listens: rdma://HOST:0, tcp://HOST:0 or mem://NAME", address)
	declare(fs, &b.server, "server", "", "run the server in the \"bench server\" at this `host:port`", tcpAddress)
	fs.BoolVar(&b.json, "json", false, "print the results as JSON")
	declare(fs, &b.processes, "processes", "", "`number` of processes: 1, or 2 to run the server in a child", count(1, 2))
	declare(fs, &b.spec.Polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &b.spec.Sharing, "sharing", sharing, "`when` the server uses an SRQ: auto, always or never", oneOf(sharings))
	fs.BoolVar(&b.spec.Standby, "standby", false, "give each of xprt's clients a standby link")
	declare(fs, &b.spec.Links, "links", "1", "`number` of links of each xprt-rpc client", count(1, maxLinks))
	declare(fs, &b.patience, "patience", "60s", "`time` after which a wait counts as a hang", span(time.Millisecond))
	return b
}

// declareStacks adds the flag that picks among the stacks that fit.
func (b *bed) declareStacks(to *[]stack.Stack, initial string, fits func(stack.Stack) bool) {
	choices := map[string]stack.Stack{}
	var names []string
	for _, s := range b.Stacks {
		if fits(s) {
			choices[s.Name], names = s, append(names, s.Name)
		}
	}
	all := strings.Join(names, ",")
	if initial == "" {
		initial = all
	}
	declare(b.flags, to, "stacks", initial, "`list` of what to measure, in turn, among "+all, listOf(oneOf(choices)))
}

// run calls f with a host for servers.
func (b *bed) run(f func() error) (err error) {
	switch {
	case b.server != "" && b.processes != 0:
		return usagef("give -server or -processes, not both")
	case b.spec.Scheme() == "mem" && (b.server != "" || b.processes == 2):
		return usagef("mem:// connects within one process; use tcp:// or rdma:// for two")
	case b.server != "" && b.spec.Addr == b.flags.Lookup("addr").DefValue:
		host, _, err := net.SplitHostPort(b.server)
		if err != nil {
			return usagef("-server: %v", err)
		}
		b.spec.Addr = net.JoinHostPort(host, "0")
	}
	switch {
	case b.server != "":
		b.host, err = stack.Remote(b.server)
	case b.processes == 2:
		b.host, err = child(b.serverProfiles()...)
	default:
		b.host = stack.Local(b.Stacks)
	}
	if err != nil {
		return err
	}
	return errors.Join(f(), b.host.Close())
}

func child(flags ...string) (*stack.Host, error) {
	return stack.Child(append([]string{"server", "-listen", "-"}, flags...)...)
}

func (b *bed) serverProfiles() (flags []string) {
	for _, name := range []string{"cpuprofile", "memprofile"} {
		if file := b.flags.Lookup(name).Value.String(); file != "" {
			flags = append(flags, "-"+name, file+".server")
		}
	}
	return flags
}

// Conditions say how figures were taken.
type Conditions struct {
	Addr    string `json:"addr"`
	Layout  string `json:"layout"`
	Polling string `json:"polling"`
	Sharing string `json:"sharing"`
	Machine string `json:"machine"`
	Standby bool   `json:"standby"`
	Links   int    `json:"links"`
}

func (c Conditions) String() string {
	return fmt.Sprintf("%s, %s, polling %s, sharing %s%s\n%s",
		c.Addr, c.Layout, c.Polling, c.Sharing, describeLinks(c.Standby, c.Links), c.Machine)
}

// Machine describes this process's surroundings, and says if its RDMA is not hardware's.
func Machine() string {
	s := fmt.Sprintf("%s %s/%s, GOMAXPROCS %d", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0))
	if release, err := os.ReadFile("/proc/sys/kernel/osrelease"); err == nil {
		s += ", Linux " + strings.TrimSpace(string(release))
	}
	if os.Getenv("XPRT_TEST_GUEST") != "" {
		device := "Soft-RoCE"
		if os.Getenv("XPRT_TEST_DRIVER") == "siw" {
			device = "software iWARP"
		}
		s += ", " + device + " on an emulated CPU (not hardware)"
	}
	if standin.Running() {
		s += ", RDMA on a stand-in (not hardware)"
	}
	return s
}

func (b *bed) conditions() Conditions {
	layout := "one process"
	if b.server != "" {
		layout = "server at " + b.server
	} else if b.host.Apart {
		layout = "two processes"
	}
	text := func(name string) string { return b.flags.Lookup(name).Value.String() }
	return Conditions{b.spec.Addr, layout, text("polling"), text("sharing"), Machine(), b.spec.Standby, b.spec.Links}
}

// A fleet is a server and its clients.
type fleet struct {
	host    *stack.Host
	clients []stack.Client
	hangUp  func()         // closes the clients, once
	links   int            // that each client keeps active
	fabric  *fabric.Fabric // nil if they dial the server as it is
	routes  []string       // over the fabric
}

// fanOut limits concurrent dials and closes outside the measurements.
const fanOut = 32

// each calls f for 0 to n-1, on at most width goroutines, each of which stops at an error. It
// returns the first.
func each(n, width int, f func(i int) error) error {
	var (
		wg    sync.WaitGroup
		once  sync.Once
		first error
	)
	for start := range min(n, width) {
		wg.Go(func() {
			for i := start; i < n; i += width {
				if err := f(i); err != nil {
					once.Do(func() { first = err })
					return
				}
			}
		})
	}
	wg.Wait()
	return first
}

func (b *bed) launch(s stack.Stack, spec stack.Spec, n int, path *stack.Path) (*fleet, error) {
	spec.Stack = s.Name
	url, err := b.host.Start(spec)
	if err != nil {
		return nil, err
	}
	f := &fleet{host: b.host, clients: make([]stack.Client, n), links: 1}
	if s.RPC {
		f.links = spec.Links
	}
	f.hangUp = sync.OnceFunc(func() {
		_ = each(n, fanOut, func(i int) error {
			if c := f.clients[i]; c != nil {
				_ = c.Close() // what matters shows as a loss or a leak
			}
			return nil
		})
	})
	if b.lay != nil {
		f.fabric = b.lay(s)
	}
	if err := b.connect(f, s, spec, url, path); err != nil {
		_, _ = f.close()
		return nil, err
	}
	return f, nil
}

func (b *bed) connect(f *fleet, s stack.Stack, spec stack.Spec, url string, path *stack.Path) (err error) {
	if f.fabric != nil {
		if f.routes, err = f.fabric.Routes(url); err != nil {
			return err
		}
		url, spec = f.routes[0], spec.Over(f.fabric, f.routes)
	}
	err = each(len(f.clients), fanOut, func(i int) (err error) {
		ctx, cancel := context.WithTimeout(context.Background(), b.patience)
		defer cancel()
		f.clients[i], err = s.Dial(ctx, url, spec, path)
		return err
	})
	if err != nil {
		return err
	}
	return b.awaitLinks(f)
}

func (f *fleet) counters() (sum stack.Counters) {
	for _, c := range f.clients {
		sum = sum.Plus(c.Counters())
	}
	return sum
}

func (f *fleet) close() (stack.Report, error) {
	f.hangUp()
	report, err := f.host.Stop()
	if f.fabric != nil {
		err = errors.Join(err, f.fabric.Close())
	}
	return report, err
}

// guard runs work, and ends the fleet's calls if it takes longer than expected plus the patience.
func (b *bed) guard(f *fleet, expected time.Duration, work func() error) error {
	fired := make(chan struct{})
	limit := time.AfterFunc(expected+b.patience, func() {
		defer close(fired)
		b.dumpGoroutines()
		f.hangUp()
	})
	err := work()
	if !limit.Stop() {
		<-fired
		return fmt.Errorf("hang: not done %v after it was due", b.patience)
	}
	return err
}

func (p *Program) dumpGoroutines() { _ = pprof.Lookup("goroutine").WriteTo(p.Err, 1) }

func defineServer(p *Program, fs *flag.FlagSet) func() error {
	var addr string
	declare(fs, &addr, "listen", "", "TCP `host:port` for the client's -server flag, or - for standard input and output;\n"+
		"whoever reaches it can start servers here, so keep it to a trusted network", tcpAddress)
	return func() error {
		switch addr {
		case "":
			return usagef("-listen is needed, such as -listen 192.0.2.1:7400")
		case "-":
			in, err := stack.Stdin()
			if err != nil {
				return err
			}
			stack.Serve(stack.Duplex{Reader: in, WriteCloser: os.Stdout}, p.Stacks)
			return nil
		}
		ln, err := net.Listen("tcp", addr)
		if err != nil {
			return err
		}
		defer ln.Close()
		p.Progress("waiting for clients: bench COMMAND -server %v", ln.Addr())
		for { // one at a time, since the figures are the whole process's
			c, err := ln.Accept()
			if err != nil {
				return err
			}
			p.Progress("serving %v", c.RemoteAddr())
			stack.Serve(c, p.Stacks)
		}
	}
}
