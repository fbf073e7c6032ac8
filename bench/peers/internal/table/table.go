// Package table measures xprt beside its peers, and prints the table of docs/performance.md.
package table

import (
	"cmp"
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

	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/suite"
)

type runner struct {
	*suite.Program
	*workshop
	only               *regexp.Regexp
	rounds             int
	kernels, save, svg string
	ip                 netip.Addr
	list               bool
}

// Command returns the command named table.
func Command() suite.Command {
	return suite.Command{Name: "table", Summary: "every figure of docs/performance.md beside its peer, as Markdown", Define: define}
}

func define(p *suite.Program, fs *flag.FlagSet) func() error {
	r := &runner{Program: p, workshop: newWorkshop(), only: regexp.MustCompile("")}
	fs.Func("only", "run the groups whose id matches this `regexp`, such as ^tcp or rpc", func(s string) (err error) {
		r.only, err = regexp.Compile(s)
		return err
	})
	fs.BoolVar(&r.list, "list", false, "list the ids and their rows, and run nothing")
	fs.IntVar(&r.rounds, "rounds", 3, "`number` of rounds, for the groups that have none of their own")
	fs.StringVar(&r.kernels, "kernels", "6.12,6.1", "`list` of guest kernels for the rdma rows")
	fs.TextVar(&r.ip, "rdma", netip.Addr{}, "run the rdma rows on this host's device with this `IP`, not in a guest")
	fs.StringVar(&r.save, "save", "", "also write every round of every peer to `file`, as JSON")
	fs.StringVar(&r.svg, "svg", "", "also plot the rows of "+sizesID+" in `file`")
	return r.run
}

func (r *runner) pick(groups []group) []group {
	return slices.DeleteFunc(groups, func(g group) bool { return !r.only.MatchString(g.id) })
}

func (r *runner) run() (err error) {
	onHost, onDevice := r.pick(r.hostGroups()), r.pick(new(device).groups(""))
	kernels := strings.Split(r.kernels, ",")
	switch {
	case r.rounds < 1:
		return suite.UsageError("-rounds must be at least 1")
	case slices.ContainsFunc(kernels, func(k string) bool { return k != "6.12" && k != "6.1" }):
		return suite.UsageError("-kernels takes 6.12, 6.1 or 6.12,6.1")
	case len(onHost)+len(onDevice) == 0:
		return suite.UsageError("-only matches no id; -list shows them")
	case r.svg != "" && !r.only.MatchString(sizesID):
		return suite.UsageError("-svg plots " + sizesID + ", which -only leaves out")
	case r.list:
		for _, g := range slices.Concat(onDevice, onHost) {
			for _, each := range g.rows {
				fmt.Fprintf(r.Out, "%-19s %s\n", g.id, each.what)
			}
		}
		return nil
	}
	if r.dir, err = os.MkdirTemp("", "xprt-table"); err != nil {
		return err
	}
	defer os.RemoveAll(r.dir)

	began := time.Now()
	var results []Result
	if len(onDevice) > 0 {
		results, err = r.rdma(kernels)
	}
	results = append(results, r.measure(onHost)...)
	r.Progress("table: took %v", time.Since(began).Round(time.Second))
	return errors.Join(err, r.report(results))
}

func (r *runner) report(results []Result) (err error) {
	fmt.Fprintf(r.Out, "Medians of %d rounds, unless the method says otherwise, on %s.\n", r.rounds, suite.Machine())
	writeMarkdown(r.Out, results)
	for _, each := range results {
		if each.Bar != "" && !each.Met && os.Getenv("XPRT_TEST_GUEST") == "" { // the host lists a guest's
			r.Progress("table: misses %q: %s: %s", each.Bar, each.Where, strings.Join(each.cells()[:4], "; "))
		}
	}
	if r.svg != "" {
		var picture []byte
		if picture, err = drawSizes(results, "two processes; "+suite.Machine()); err == nil {
			err = os.WriteFile(r.svg, picture, 0o666)
		}
	}
	if r.save != "" {
		data, jsonErr := json.MarshalIndent(results, "", "  ")
		err = errors.Join(err, jsonErr, os.WriteFile(r.save, data, 0o666))
	}
	if slices.ContainsFunc(results, func(r Result) bool { return r.Errors != nil }) {
		err = errors.Join(err, errors.New("some rows failed to run; the causes are above"))
	}
	return err
}

func (r *runner) measure(groups []group) (results []Result) {
	for _, g := range groups {
		began, outcomes := time.Now(), map[*probe]outcome{}
		for range cmp.Or(g.rounds, r.rounds) {
			for _, p := range g.probes() {
				o := outcomes[p]
				if o.err != nil {
					continue
				}
				var f figures
				if f, o.err = p.run(); o.err != nil {
					r.Progress("table: %s: %v", g.id, o.err)
				} else {
					o.rounds = append(o.rounds, f)
				}
				outcomes[p] = o
			}
		}
		for _, each := range g.rows {
			results = append(results, g.judge(each, outcomes))
		}
		r.Progress("table: %s took %s", g.id, meter.Time(time.Since(began)))
	}
	return results
}

func (r *runner) rdma(kernels []string) (results []Result, err error) {
	for _, tool := range tools {
		if _, err := exec.LookPath(tool); err != nil {
			return nil, fmt.Errorf("%w; on Debian: apt-get install perftest rdmacm-utils", err)
		}
	}
	bare, err := r.bareLoop()
	if err != nil {
		return nil, err
	}
	if r.ip.IsValid() {
		d, where := &device{ip: r.ip.String(), bare: bare, scale: 50, port: 18600, ownHardware: true}, "`rdma://` on this host's device"
		if os.Getenv("XPRT_TEST_GUEST") != "" {
			d.scale, d.ownHardware = 1, false
		}
		return r.measure(r.pick(d.groups(where))), nil
	}
	for _, kernel := range kernels {
		rows, guestErr := r.guest(kernel, bare)
		results, err = append(results, rows...), errors.Join(err, guestErr)
	}
	return results, err
}

// guest runs this program's rdma rows under scripts/softroce.
func (r *runner) guest(kernel, bare string) ([]Result, error) {
	root, err := repository()
	if err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	var ids []string
	for _, g := range r.pick(new(device).groups("")) {
		ids = append(ids, g.id)
	}
	job := fmt.Sprintf("bench table -rdma $XPRT_TEST_RDMA -rounds %d -only '^(%s)$' -save /out/%s.json >/dev/null",
		r.rounds, strings.Join(ids, "|"), kernel)
	cmd := exec.Command(filepath.Join(root, "scripts", "softroce"), "-k", kernel, "-t", fmt.Sprint(120+180*r.rounds),
		"-o", r.dir, "-p", "bench="+self, "-p", bare, "-c", job)
	for _, tool := range tools {
		cmd.Args = append(cmd.Args, "-p", tool)
	}
	cmd.Stdout, cmd.Stderr = r.Err, r.Err
	r.Progress("table: guest with Linux %s", kernel)
	runErr := cmd.Run()
	data, err := os.ReadFile(filepath.Join(r.dir, kernel+".json"))
	if err != nil {
		return nil, fmt.Errorf("the guest with Linux %s left no results: %w", kernel, errors.Join(runErr, err))
	}
	var results []Result
	err = json.Unmarshal(data, &results)
	for i := range results {
		results[i].Where = "Soft-RoCE on Linux " + kernel + ": emulated, not hardware"
	}
	return results, err
}
