package table

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/perf/benchfmt"
)

// A record holds every round of a run, in order. Its file is in Go's benchmark format, with a line
// such as "BenchmarkTable/tcp/rpc-64/4KiB/of=xprt" for each round of each contender of a row.
type record struct {
	machine string
	samples []sample
}

// A sample is one round of one contender.
type sample struct {
	where, row, of string
	figures        figures
}

func (rec *record) rounds(where, row, of string) (list []figures) {
	for _, s := range rec.samples {
		if s.where == where && s.row == row && s.of == of {
			list = append(list, s.figures)
		}
	}
	return list
}

// places returns where the rows ran, in order.
func (rec *record) places() (list []string) {
	for _, s := range rec.samples {
		if !slices.Contains(list, s.where) {
			list = append(list, s.where)
		}
	}
	return list
}

// update takes the rows of newer, in place of any that it has.
func (rec *record) update(newer *record) {
	rec.machine = cmp.Or(rec.machine, newer.machine)
	rec.samples = slices.DeleteFunc(rec.samples, func(s sample) bool { return newer.rounds(s.where, s.row, ofToday) != nil })
	rec.samples = append(rec.samples, newer.samples...)
}

func (rec *record) write(file string) error {
	var text bytes.Buffer
	fmt.Fprintf(&text, "machine: %s\n", rec.machine)
	for i, s := range rec.samples {
		if i == 0 || s.where != rec.samples[i-1].where {
			fmt.Fprintf(&text, "\nwhere: %s\n", s.where)
		}
		fmt.Fprintf(&text, "BenchmarkTable/%s/of=%s 1", s.row, s.of)
		for _, m := range slices.Sorted(maps.Keys(s.figures)) {
			fmt.Fprintf(&text, " %.6g %s", s.figures[m], m)
		}
		text.WriteByte('\n')
	}
	return os.WriteFile(file, text.Bytes(), 0o666)
}

func readRecord(file string) (*record, error) {
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	rec, lines := new(record), benchfmt.NewReader(f, file)
	for lines.Scan() {
		switch line := lines.Result().(type) {
		case *benchfmt.SyntaxError:
			return nil, line
		case *benchfmt.Result:
			if name, ok := strings.CutPrefix(string(line.Name), "Table/"); ok {
				row, of, _ := strings.Cut(name, "/of=")
				rec.machine = line.GetConfig("machine")
				rec.samples = append(rec.samples, sample{line.GetConfig("where"), row, of, figuresOf(line)})
			}
		}
	}
	if lines.Err() == nil && rec.samples == nil {
		return nil, fmt.Errorf("%s has no rounds of the table; -out writes such a file", file)
	}
	return rec, lines.Err()
}

// figuresOf returns a line's figures as written, where benchfmt would turn ns into seconds and MB into bytes.
func figuresOf(line *benchfmt.Result) figures {
	f := figures{}
	for _, v := range line.Values {
		if v.OrigUnit != "" {
			v.Value, v.Unit = v.OrigValue, v.OrigUnit
		}
		f[metric(v.Unit)] = v.Value
	}
	return f
}
