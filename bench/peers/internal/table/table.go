// Package table measures xprt beside its peers and its last release, keeps the rounds in Go's benchmark
// format, and prints them as a table. The statistics are those of benchstat's packages.
package table

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/suite"
)

type runner struct {
	*suite.Program
	*workspace
	only              *regexp.Regexp
	rounds            int
	kernels           string
	ip                netip.Addr
	list, withRelease bool
	from              string
	out, save         string
	svg, page         string

	record record
}

// Command returns the command named table.
func Command() suite.Command {
	return suite.Command{Name: "table", Summary: "xprt beside its peers and its last release, as Markdown", Define: define}
}

func define(p *suite.Program, fs *flag.FlagSet) func() error {
	r := &runner{Program: p, workspace: newWorkspace(), only: regexp.MustCompile("")}
	fs.Func("only", "take the rows whose id, or whose group's, matches this `regexp`, such as ^tcp or rpc-64/4KiB", func(s string) (err error) {
		r.only, err = regexp.Compile(s)
		return err
	})
	fs.BoolVar(&r.list, "list", false, "list the rows and their ids, and run nothing")
	fs.IntVar(&r.rounds, "rounds", 0, "`number` of rounds; an interval needs 6 (default 9, and fewer for slow groups)")
	fs.DurationVar(&r.duration, "duration", 100*time.Millisecond, "`time` of a round of small calls; slower work gets a multiple")
	fs.BoolVar(&r.withRelease, "release", true, "also measure the release in scripts/released-commit")
	fs.StringVar(&r.kernels, "kernels", "6.12", "`list` of guest kernels for the rdma rows, among 6.12 and 6.1")
	fs.TextVar(&r.ip, "rdma", netip.Addr{}, "run the rdma rows on this host's device with this `IP`, not in a guest")
	fs.StringVar(&r.out, "out", "", "keep every round in `file`, in Go's benchmark format")
	fs.StringVar(&r.from, "from", "", "measure nothing, and read this `list` of files from -out; a later file's rows replace an earlier one's")
	fs.StringVar(&r.save, "save", "", "also write the rows and their rounds to `file`, as JSON")
	fs.StringVar(&r.svg, "svg", "", "also plot the rows of "+sizesID+" in `file`")
	fs.StringVar(&r.page, "page", "", "also replace the table in `file`, which is docs/performance.md")
	return r.run
}

func (r *runner) deviceGroups(d *device, where string) []group {
	d.workspace = r.workspace
	return pick(d.groups(where), r.only)
}

func (r *runner) run() error {
	onDevice, onHost := r.deviceGroups(new(device), ""), pick(r.hostGroups(), r.only)
	groups := slices.Concat(onDevice, onHost)
	switch {
	case r.rounds < 0:
		return suite.UsageError("-rounds must be at least 1")
	case r.duration < time.Millisecond:
		return suite.UsageError("-duration must be at least 1ms")
	case slices.ContainsFunc(strings.Split(r.kernels, ","), func(k string) bool { return k != "6.12" && k != "6.1" }):
		return suite.UsageError("-kernels takes 6.12, 6.1 or 6.12,6.1")
	case len(groups) == 0:
		return suite.UsageError("-only matches no id; -list shows them")
	case r.svg != "" && !slices.ContainsFunc(groups, func(g group) bool { return g.id == sizesID }):
		return suite.UsageError("-svg plots " + sizesID + ", which -only leaves out")
	case r.list:
		for _, g := range groups {
			for _, each := range g.rows {
				fmt.Fprintf(r.Out, "%-34s %s\n", each.id, each.what)
			}
		}
		return nil
	}
	var err error
	if r.from != "" {
		err = r.load()
	} else {
		err = r.measureAll(len(onDevice) > 0, onHost)
	}
	if err != nil && r.record.samples == nil {
		return err
	}
	return errors.Join(err, r.report(r.record.results(groups)))
}

func (r *runner) load() error {
	var all record
	for file := range strings.SplitSeq(r.from, ",") {
		rec, err := readRecord(strings.TrimSpace(file))
		if err != nil {
			return err
		}
		all.update(rec)
	}
	r.record = all
	return r.saveRecord()
}

func (r *runner) saveRecord() error {
	if r.out == "" {
		return nil
	}
	return r.record.write(r.out)
}

func (r *runner) measureAll(onDevice bool, onHost []group) (err error) {
	if r.dir, err = os.MkdirTemp("", "xprt-table"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.cleanUp()) }()
	began := time.Now()
	r.record.machine = suite.Machine()
	if r.withRelease {
		if _, err := r.release.bench(); err != nil {
			return fmt.Errorf("build the release, which -release=false leaves out: %w", err)
		}
	}
	if onDevice {
		err = r.rdma()
	}
	err = errors.Join(err, r.measure(onHost))
	r.Progress("table: took %v", time.Since(began).Round(time.Second))
	return err
}

func (r *runner) report(results []Result) error {
	fmt.Fprint(r.Out, fullLayout.markdown(results, r.record.machine))
	var errs []error
	if r.svg != "" {
		picture, err := drawSizes(results, "two processes; "+r.record.machine)
		if err == nil {
			err = os.WriteFile(r.svg, picture, 0o666)
		}
		errs = append(errs, err)
	}
	if r.save != "" {
		data, err := json.MarshalIndent(results, "", "  ")
		errs = append(errs, err, os.WriteFile(r.save, data, 0o666))
	}
	if r.page != "" {
		errs = append(errs, writePage(r.page, results, r.record.machine))
	}
	if slices.ContainsFunc(results, func(r Result) bool { return r.Errors != nil }) {
		errs = append(errs, errors.New("some rows failed to run; the causes were printed as they did"))
	}
	return errors.Join(errs...)
}

func (r *runner) rdma() (err error) {
	for _, tool := range tools {
		if _, err := exec.LookPath(tool); err != nil {
			return fmt.Errorf("%w; on Debian: apt-get install perftest rdmacm-utils", err)
		}
	}
	bare, err := r.bareLoop()
	if err != nil {
		return err
	}
	if r.ip.IsValid() {
		d := &device{ip: r.ip.String(), bare: bare, scale: 50, port: 18600, ownHardware: true}
		if os.Getenv("XPRT_TEST_GUEST") != "" {
			d.scale, d.ownHardware = 1, false
		}
		return r.measure(r.deviceGroups(d, "`rdma://` on this host's device"))
	}
	for kernel := range strings.SplitSeq(r.kernels, ",") {
		err = errors.Join(err, r.guest(kernel, bare))
	}
	return err
}

// guest runs this program's rdma rows under scripts/softroce.
func (r *runner) guest(kernel, bare string) error {
	root, err := repository()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	var ids []string
	for _, g := range r.deviceGroups(new(device), "") {
		for _, each := range g.rows {
			ids = append(ids, each.id)
		}
	}
	job := fmt.Sprintf("bench table -rdma $XPRT_TEST_RDMA -rounds %d -duration %dms -release=%t -only '^(%s)$' -out /out/%s.txt >/dev/null",
		r.rounds, r.duration.Milliseconds(), r.withRelease, strings.Join(ids, "|"), kernel)
	limit := time.Duration(max(r.rounds, usualRounds)) * (3*time.Minute + 200*r.duration)
	cmd := exec.Command(filepath.Join(root, "scripts", "softroce"), "-k", kernel, "-t", fmt.Sprint(int(limit.Seconds())), "-o", r.dir, "-c", job)
	programs := append([]string{"bench=" + self, bare}, tools...)
	if r.withRelease {
		release, err := r.release.bench()
		if err != nil {
			return err
		}
		programs = append(programs, release)
	}
	for _, program := range programs {
		cmd.Args = append(cmd.Args, "-p", program)
	}
	cmd.Stdout, cmd.Stderr = r.Err, r.Err
	r.Progress("table: guest with Linux %s", kernel)
	runErr := cmd.Run()
	rec, err := readRecord(filepath.Join(r.dir, kernel+".txt"))
	if err != nil {
		return fmt.Errorf("the guest with Linux %s left no results: %w", kernel, errors.Join(runErr, err))
	}
	for i := range rec.samples {
		rec.samples[i].where = "Soft-RoCE on Linux " + kernel + ": emulated, not hardware"
	}
	r.record.update(rec)
	return errors.Join(runErr, r.saveRecord())
}
