package suite

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// A figure is a value with its unit, as in Go's benchmark format.
type figure struct {
	value float64
	unit  string
}

// setting prints a configuration line of that format. It applies to the results that follow.
func (p *Program) setting(key, value string) { fmt.Fprintf(p.Out, "%s: %s\n", key, value) }

func (p *Program) printConditions(c Conditions) {
	p.setting("machine", c.Machine)
	p.setting("addr", c.Addr)
	p.setting("layout", c.Layout)
	p.setting("config", fmt.Sprintf("polling %s, sharing %s%s", c.Polling, c.Sharing, describeLinks(c.Standby, c.Links)))
}

// benchmark prints a result line, which benchstat reads.
func (p *Program) benchmark(name string, operations uint64, figures ...figure) {
	var line strings.Builder
	fmt.Fprintf(&line, "Benchmark%s \t%8d", name, operations)
	for _, f := range figures {
		decimals := 0
		if math.Abs(f.value) < 1000 && f.value != math.Trunc(f.value) {
			decimals = 3
		}
		fmt.Fprintf(&line, "\t%9s %s", strconv.FormatFloat(f.value, 'f', decimals, 64), f.unit)
	}
	fmt.Fprintln(p.Out, line.String())
}
