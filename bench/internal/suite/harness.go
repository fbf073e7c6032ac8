package suite

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"runtime"
	"strings"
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

// A harness holds what the measurements have in common: where the server runs, and xprt's settings.
type harness struct {
	*Program
	flags     *flag.FlagSet
	spec      stack.Spec
	processes int
	server    string
	patience  time.Duration
	json      bool
	host      *stack.Host
	// newFabric, if not nil, makes the paths of a stack's clients. It may return nil.
	newFabric func(stack.Stack) *fabric.Fabric
}

func newHarness(p *Program, fs *flag.FlagSet, sharing string) *harness {
	h := &harness{Program: p, flags: fs}
	declare(fs, &h.spec.Addr, "addr", "tcp://127.0.0.1:0", "`address` at which the server listens: rdma://HOST:0, tcp://HOST:0 or mem://NAME", address)
	declare(fs, &h.server, "server", "", "run the server in the \"bench server\" at this `host:port`", tcpAddress)
	fs.BoolVar(&h.json, "json", false, "print the results as JSON")
	declare(fs, &h.processes, "processes", "", "`number` of processes: 1, or 2 to run the server in a child", count(1, 2))
	declare(fs, &h.spec.Polling, "polling", "adaptive", "polling `mode`: adaptive, busy or events", oneOf(pollings))
	declare(fs, &h.spec.Sharing, "sharing", sharing, "`when` the server uses an SRQ: auto, always or never", oneOf(sharings))
	fs.BoolVar(&h.spec.Standby, "standby", false, "give each of xprt's clients a standby link")
	declare(fs, &h.spec.Links, "links", "1", "`number` of links of each xprt-rpc client", count(1, maxLinks))
	declare(fs, &h.patience, "patience", "60s", "`time` after which a wait counts as a hang", durationAtLeast(time.Millisecond))
	return h
}

// declareStacks adds the flag that picks among the stacks that fit.
func (h *harness) declareStacks(to *[]stack.Stack, initial string, fits func(stack.Stack) bool) {
	choices := map[string]stack.Stack{}
	var names []string
	for _, s := range h.Stacks {
		if fits(s) {
			choices[s.Name], names = s, append(names, s.Name)
		}
	}
	all := strings.Join(names, ",")
	if initial == "" {
		initial = all
	}
	declare(h.flags, to, "stacks", initial, "`list` of what to measure, in turn, among "+all, listOf(oneOf(choices)))
}

// run calls f with a host for servers.
func (h *harness) run(f func() error) (err error) {
	switch {
	case h.server != "" && h.processes != 0:
		return usagef("give -server or -processes, not both")
	case h.spec.Scheme() == "mem" && (h.server != "" || h.processes == 2):
		return usagef("mem:// connects within one process; use tcp:// or rdma:// for two")
	case h.server != "" && h.spec.Addr == h.flags.Lookup("addr").DefValue:
		host, _, err := net.SplitHostPort(h.server)
		if err != nil {
			return usagef("-server: %v", err)
		}
		h.spec.Addr = net.JoinHostPort(host, "0")
	}
	switch {
	case h.server != "":
		h.host, err = stack.Remote(h.server)
	case h.processes == 2:
		h.host, err = child(h.serverProfiles()...)
	default:
		h.host = stack.Local(h.Stacks)
	}
	if err != nil {
		return err
	}
	return errors.Join(f(), h.host.Close())
}

func child(flags ...string) (*stack.Host, error) {
	return stack.Child(append([]string{"server", "-listen", "-"}, flags...)...)
}

func (h *harness) serverProfiles() (flags []string) {
	for _, name := range []string{"cpuprofile", "memprofile"} {
		if file := h.flags.Lookup(name).Value.String(); file != "" {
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

func (h *harness) conditions() Conditions {
	layout := "one process"
	if h.server != "" {
		layout = "server at " + h.server
	} else if h.host.OtherProcess {
		layout = "two processes"
	}
	text := func(name string) string { return h.flags.Lookup(name).Value.String() }
	return Conditions{h.spec.Addr, layout, text("polling"), text("sharing"), Machine(), h.spec.Standby, h.spec.Links}
}
