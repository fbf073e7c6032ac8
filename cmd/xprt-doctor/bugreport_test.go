package main

import (
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBugReport(t *testing.T) {
	f := newFakeHost()
	f.files[mlx+"device/driver"] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../../bus/pci/drivers/mlx5_core")}
	f.set("proc/sys/kernel/osrelease", "6.8.0-45-generic", "proc/sys/kernel/hostname", "db7.example.com")
	f.set("proc/self/maps", "7f00-7f01 r-xp 0 0:0 1 /usr/lib/libibverbs.so.1.14.50.0", "sys/module/mlx5_core/version", "24.04")
	f.set(mlx+"device/vendor", "0x15b3", mlx+"device/device", "0x101d", mlx+"hca_type", "MT4125\x1b[2J\n```")
	f.set(mlx+"ports/1/rate", "100 Gb/sec", mlx+"ports/2/rate", "40 Gb/sec")
	f.checks = append(f.checks, check{Name: "reconnect", Result: "db7.example.com: dial 192.0.2.1:7 on mlx5_0 (eth0): no"})

	report := f.report(t).BugReport
	first, rest, _ := strings.Cut(report, "\n")
	assert.Regexp(t, `^xprt +\S+, go1`, first)
	assert.Equal(t, `kernel                 6.8.0-45-generic
rdma-core              50.0
locked memory          8 MiB
device 1               RoCE, driver mlx5_core 24.04, firmware 22.39.1002
  ids                  vendor 0x15b3, device 0x101d, hca_type MT4125\x1b[2J\n`+"```"+`
  port 1               ACTIVE, Ethernet, 100 Gb/sec
  port 2               DOWN, Ethernet, 40 Gb/sec
  limits               queue 1, CQ 2, SRQ 3, Reads 4
  transfer             ok: fine
  reconnect            FAILED: HOST: dial ADDRESS:7 on DEVICE (INTERFACE): no
problems               port-down, self-test
`, rest)

	_, text, _ := f.run()
	require.True(t, strings.HasSuffix(text, "\n```\n"+report+"```\n"), text)

	f.files = nil
	assert.Empty(t, f.report(t).BugReport, "there is no hardware to report on")
}

func TestWithoutAddresses(t *testing.T) {
	for text, want := range map[string]string{
		"to 192.0.2.1.":                      "to ADDRESS.",
		"192.0.2.1:7000: refused":            "ADDRESS:7000: refused",
		"rdma://[2001:db8::1]:7000: refused": "rdma://[ADDRESS]:7000: refused",
		"reaches 2001:DB8::A: no":            "reaches ADDRESS: no",
		"::ffff:192.0.2.1, ::1":              "ADDRESS, ADDRESS",
		"dial:2001:db8::1":                   "dial:ADDRESS",
		"read: bad: 1.5ms":                   "read: bad: 1.5ms",
	} {
		assert.Equal(t, want, withoutAddresses(text))
	}
}
