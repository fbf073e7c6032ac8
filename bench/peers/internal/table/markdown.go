package table

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/goxprt/xprt/bench/internal/meter"
)

// A layout is a choice of columns.
type layout struct {
	headings []string
	cells    func(Result) []string
}

var (
	pageLayout = layout{[]string{"what", "xprt", "best peer", "ratio", "CPU µs: xprt", "peer"}, Result.pageCells}
	fullLayout = layout{
		slices.Concat(pageLayout.headings, []string{"p99 µs: xprt, peer", "gain over the release", "targets", "id"}),
		Result.fullCells,
	}
)

// markdown returns a table for each place.
func (l layout) markdown(results []Result, machine string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "Measured on %s. In brackets are 95%% intervals.\n", machine)
	line := func(cells []string) { fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | ")) }
	for i, r := range results {
		if i == 0 || r.Where != results[i-1].Where {
			fmt.Fprintf(&text, "\n### %s\n\n", r.Where)
			line(l.headings)
			line(slices.Repeat([]string{"---"}, len(l.headings)))
		}
		line(l.cells(r))
	}
	return text.String()
}

func (r Result) pageCells() []string {
	if r.Errors != nil {
		return []string{r.What, "**" + strings.Join(r.Errors, "; ") + "**", "", "", "", ""}
	}
	var peer, ratio, peerCPU string
	if len(r.Peers) > 0 {
		best := r.Peers[0]
		peer, ratio = meter.Number(best.Median)+" ("+best.Name+")", times(r.Ratio, r.Interval)
		if r.Ours.CPU > 0 {
			peerCPU = optional(best.CPU)
		}
	}
	ours := meter.Number(r.Ours.Median) + " " + r.Unit
	if ratio == "" {
		ours += r.Ours.Interval.inBrackets()
	}
	return []string{r.What, ours, peer, ratio, optional(r.Ours.CPU), peerCPU}
}

func (r Result) fullCells() []string {
	var p99, gain, targets string
	if r.Errors == nil {
		if r.Ours.P99 > 0 && len(r.Peers) > 0 {
			p99 = meter.Number(r.Ours.P99) + ", " + meter.Number(r.Peers[0].P99)
		}
		if r.Release != nil {
			gain = times(r.Gain, r.GainInterval) + " over " + meter.Number(r.Release.Median)
			if r.Release.CPU > 0 {
				gain += ", CPU " + meter.Number(r.Release.CPU)
			}
		}
		targets = r.verdict()
	}
	return append(r.pageCells(), p99, gain, targets, "`"+r.Row+"`")
}

func (r Result) verdict() string {
	var parts []string
	if r.Missed != nil {
		parts = append(parts, "**missed: "+strings.Join(r.Missed, ", ")+"**")
	}
	if r.Met {
		parts = append(parts, "met: "+r.Target)
	}
	if r.Unsure != nil {
		parts = append(parts, "within the noise: "+strings.Join(r.Unsure, ", "))
	}
	return strings.Join(parts, "; ")
}

func times(ratio float64, i Interval) string { return meter.Number(ratio) + "x" + i.inBrackets() }

func (i Interval) inBrackets() string {
	if i == (Interval{}) {
		return ""
	}
	return " [" + meter.Number(i.Low) + ", " + meter.Number(i.High) + "]"
}

func optional(v float64) string {
	if v == 0 {
		return ""
	}
	return meter.Number(v)
}

// pageRows are the rows of docs/performance.md.
var pageRows = []string{
	"rdma/latency/busy", "rdma/bulk/ib_send_bw", "rdma/rpc-sizes/4KiB", "rdma/rpc-sizes/64KiB", "rdma/rpc/results", "rdma/reconnect/redial",
	"ideal/latency/two-goroutines", "ideal/latency/rpc",
	"tcp/latency/plain", "tcp/bulk/plain", "tcp/dial/rate", "tcp/rpc-1/64B", "tcp/rpc-1/1MiB",
	"tcp/rpc-64/64B", "tcp/rpc-64/4KiB", "tcp/rpc-64/64KiB", "tcp/rpc-64/1MiB", "tcp/rpc-64/64KiB-keep",
	"tcp/tls/64B-1", "tcp/xgrpc/64B-64", "tcp/storm/plain", "tcp/silent/one",
}

// The page's table lies between these lines.
const (
	pageBegin = "<!-- scripts/bench-table -page writes from here -->\n"
	pageEnd   = "<!-- to here -->\n"
)

// writePage replaces the table in a page. It wants all of pageRows, so that no weak row drops out unnoticed.
func writePage(file string, results []Result, machine string) error {
	results = slices.DeleteFunc(slices.Clone(results), func(r Result) bool { return r.Errors != nil || !slices.Contains(pageRows, r.Row) })
	missing := slices.DeleteFunc(slices.Clone(pageRows), func(id string) bool {
		return slices.ContainsFunc(results, func(r Result) bool { return r.Row == id })
	})
	if len(missing) > 0 {
		return fmt.Errorf("-page also needs the rows %s; measure them, and give both files to -from", strings.Join(missing, ", "))
	}
	page, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	before, rest, _ := strings.Cut(string(page), pageBegin)
	_, after, found := strings.Cut(rest, pageEnd)
	if !found {
		return fmt.Errorf("%s lacks the lines %q and %q", file, pageBegin, pageEnd)
	}
	return os.WriteFile(file, []byte(before+pageBegin+"\n"+pageLayout.markdown(results, machine)+"\n"+pageEnd+after), 0o666)
}
