package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// bugReport returns what a maintainer needs to know of the hardware, and nothing that names the host
// or its network. Devices are numbered, since udev may name one after its GUID.
func (r *report) bugReport(hostName string) string {
	var p page
	s := r.System
	p.line("xprt", fmt.Sprintf("%s, %s, %s", s.Xprt, s.Go, s.Arch))
	p.line("kernel", cmp.Or(s.Kernel, "unknown"))
	p.line("rdma-core", cmp.Or(r.Libraries.Version, "unknown"))
	p.line("locked memory", size(r.Memlock.Limit))
	for i, d := range r.Devices {
		p.line(fmt.Sprint("device ", i+1), fmt.Sprintf("%s, driver %s, firmware %s", d.Type, cmp.Or(d.Driver, "unknown"), cmp.Or(d.Firmware, "unknown")))
		p.line("  ids", cmp.Or(d.IDs, "none"))
		for _, port := range d.Ports {
			p.line(fmt.Sprint("  port ", port.Number), fmt.Sprintf("%s, %s, %s", port.State, port.LinkLayer, port.Rate))
		}
		if d.SelfTest == nil {
			p.line("  self-test", "not run")
			continue
		}
		if l := d.SelfTest.Limits; l != nil {
			p.line("  limits", fmt.Sprintf("queue %d, CQ %d, SRQ %d, Reads %d", l.Queue, l.CQ, l.SRQ, l.Reads))
		}
		for _, c := range d.SelfTest.Checks {
			if !c.Passed { // the text of an error may name anything
				c.Result = d.withoutNames(withoutAddresses(c.Result), hostName)
			}
			p.line("  "+c.Name, c.outcome())
		}
	}
	var codes []string
	for _, problem := range r.Problems {
		codes = append(codes, problem.Code)
	}
	slices.Sort(codes)
	p.line("problems", cmp.Or(strings.Join(slices.Compact(codes), ", "), "none"))
	return p.String()
}

// withoutAddresses replaces IP addresses, with or without a port.
func withoutAddresses(text string) string {
	text = regexp.MustCompile(`(?i)[0-9a-f]*:[0-9a-f.]*:[0-9a-f:.]*`).ReplaceAllStringFunc(text, func(word string) string {
		for start := range len(word) { // a colon may come before it, and a port or punctuation after
			for end := len(word); end > start; end-- {
				if _, err := netip.ParseAddr(word[start:end]); err == nil {
					return word[:start] + "ADDRESS" + word[end:]
				}
			}
		}
		return word
	})
	return regexp.MustCompile(`\d+(\.\d+){3}`).ReplaceAllLiteralString(text, "ADDRESS")
}

// withoutNames replaces the names of the host, the device and its interfaces.
func (d *device) withoutNames(text, hostName string) string {
	replace := func(name, with string) {
		if name != "" {
			text = regexp.MustCompile(`\b`+regexp.QuoteMeta(strings.ToValidUTF8(name, ""))+`\b`).ReplaceAllLiteralString(text, with)
		}
	}
	replace(hostName, "HOST")
	replace(d.Name, "DEVICE")
	for _, port := range d.Ports {
		for _, n := range port.Interfaces {
			replace(n.Name, "INTERFACE")
		}
	}
	return text
}
