package main

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// A page collects labelled lines.
type page struct{ strings.Builder }

func (p *page) line(label, text string) {
	const width = 22
	p.WriteString(strings.TrimRight(fmt.Sprintf("%-*s %s", width, printable(label), printable(text)), " ") + "\n")
}

// printable escapes what a terminal would act on. Some of the text is a peer's.
func printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

func size(n int64) string {
	switch {
	case n < 0:
		return "unlimited"
	case n >= 1<<20 && n%(1<<20) == 0:
		return fmt.Sprintf("%d MiB", n>>20)
	}
	return fmt.Sprintf("%d KiB", (n+1023)>>10)
}

func (r *report) text() string {
	var p page
	if r.Libraries.Loaded {
		p.line("Libraries", cmp.Or(strings.Join(r.Libraries.Paths, ", "), "loaded"))
	} else {
		p.line("Libraries", "not loaded")
	}
	for _, f := range r.Files {
		p.line("Device file", f.Path+": "+cmp.Or(f.Error, "can be opened"))
	}
	m := r.Memlock
	fit := fmt.Sprintf("%s: %d Conns fit", size(m.Limit), m.Conns)
	if m.Conns < 0 {
		if fit = "unlimited"; m.Limit >= 0 {
			fit = size(m.Limit) + ", which this process's privileges lift"
		}
	}
	p.line("Locked memory", fmt.Sprintf("%s; a Conn pins %s", fit, size(m.PerConn)))
	if len(r.Devices) == 0 {
		p.line("Devices", "none")
	}
	for _, d := range r.Devices {
		p.WriteString("\n")
		p.device(d)
	}
	if d := r.Dial; d != nil {
		p.WriteString("\n")
		switch {
		case d.Connected:
			p.line("Dial", d.Address+" uses "+d.Provider)
		case d.Provider != "":
			p.line("Dial", d.Address+" would use "+d.Provider+", but the dial failed")
		default:
			p.line("Dial", d.Address+" cannot be dialed")
		}
		p.line("  because", d.Reason)
	}
	for _, path := range r.Paths {
		if path.Works {
			p.line("  path", path.Path+" works, from "+path.From)
		} else {
			p.line("  path", path.Path+" fails: "+path.Error)
		}
	}
	for _, problem := range r.Problems {
		p.WriteString("\n")
		kind := "Problem"
		if problem.Warning {
			kind = "Warning"
		}
		p.line(kind, problem.Cause)
		p.line("  fix", problem.Fix)
		if problem.Note != "" {
			p.line("  note", problem.Note)
		}
	}
	p.WriteString("\n" + verdicts[r.Status] + "\n")
	if r.BugReport != "" {
		p.WriteString("\nFor a bug report, paste this. It has no host names or addresses.\n\n```\n" + r.BugReport + "```\n")
	}
	return p.String()
}

var verdicts = map[int]string{
	exitOK:       "RDMA works on this host.",
	exitSetUp:    "RDMA does not work on this host, so plain addresses use TCP. Most fixes need root.",
	exitSelfTest: "A device failed its self-test. Do not use xprt on it.",
	exitDial:     "The address is not reached over RDMA.",
}

func (p *page) device(d device) {
	about := d.Type
	if d.Firmware != "" {
		about += ", firmware " + d.Firmware
	}
	p.line("Device "+d.Name, about)
	for _, port := range d.Ports {
		p.line(fmt.Sprint("  port ", port.Number), fmt.Sprintf("%s (%s), %s, %s", port.State, port.Physical, port.LinkLayer, port.Rate))
		for _, n := range port.Interfaces {
			state, mtu := "down", fmt.Sprint("MTU ", n.MTU)
			if n.Up {
				state = "up"
			}
			if n.RoCEMTU > 0 {
				mtu += fmt.Sprintf(" (RoCE %d)", n.RoCEMTU)
			}
			p.line("    "+n.Name, fmt.Sprintf("%s, %s, %s", state, mtu, cmp.Or(strings.Join(n.Addresses, " "), "no address")))
		}
		for _, g := range port.GIDs {
			p.line(fmt.Sprint("    GID ", g.Index), strings.Join(strings.Fields(strings.Join([]string{g.GID, g.Type, g.Interface, g.Address}, " ")), " "))
		}
	}
	if d.SelfTest == nil {
		p.line("  self-test", "not run; see below")
		return
	}
	p.line("  self-test", "on "+d.SelfTest.Address)
	for _, c := range d.SelfTest.Checks {
		p.line("    "+c.Name, c.outcome())
	}
}

func (c check) outcome() string {
	if c.Passed {
		return "ok: " + c.Result
	}
	return "FAILED: " + c.Result
}
