package main

import (
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

func TestSelfTestOnTheSoftwareDevice(t *testing.T) {
	run := selfTest(soft.TCP(), "", loopback, time.Minute)
	require.Len(t, run.Checks, 7)
	for _, c := range run.Checks {
		assert.True(t, c.Passed, "%s: %s", c.Name, c.Result)
	}
}

func results(run *testRun) map[string]string {
	all := map[string]string{}
	for _, c := range run.Checks {
		all[c.Name] = c.outcome()
	}
	return all
}

func TestSelfTestOnIWARP(t *testing.T) {
	traits := soft.Personality{LatePosts: soft.LateLost, NoRNR: true, NoWindows: true, NoLastWQE: true, MaxQPWR: 100}
	run := selfTest(soft.NewTCP(traits), "", loopback, time.Minute)
	for _, c := range run.Checks {
		assert.True(t, c.Passed, "%s: %s", c.Name, c.Result)
	}
	got := results(run)
	assert.Contains(t, got["flush after error"], "a late send never flushes, as xprt expects")
	assert.Contains(t, got["memory windows"], "not available")
	assert.Contains(t, got["plain address"], "TCP alone")
	assert.Equal(t, 100, run.Limits.Queue)
}

func TestSelfTestFindsOvertakenReads(t *testing.T) {
	got := results(selfTest(soft.NewTCP(soft.Personality{OvertakenReads: true}), "", loopback, time.Minute))
	assert.Contains(t, got["transfer"], "ok: ")
	assert.Equal(t, "FAILED: a Send completed ahead of the RDMA Read that was posted before it", got["completion order"])
}

func TestSelfTestFindsFaults(t *testing.T) {
	broken := errors.New("broken on purpose")
	failOp := func(op verbs.Opcode) func(verbstest.Call) error {
		return func(c verbstest.Call) error {
			if len(c.Sends) > 0 && c.Sends[0].Op == op {
				return broken
			}
			return nil
		}
	}
	failCall := func(name string) func(verbstest.Call) error {
		return func(c verbstest.Call) error {
			if c.Name == name {
				return broken
			}
			return nil
		}
	}
	faults := verbstest.Inject(soft.TCP())
	tg := target{provider: faults, ip: loopback}
	for name, c := range map[string]struct {
		hook func(verbstest.Call) error
		run  func() (string, error)
	}{
		"accept":      {failCall("Endpoint.Accept"), func() (string, error) { return tg.checkTransfer(t.Context()) }},
		"read":        {failOp(verbs.OpRead), func() (string, error) { return tg.checkTransfer(t.Context()) }},
		"error state": {failCall("QP.SetError"), func() (string, error) { return tg.checkFlush(t.Context()) }},
		"invalidate":  {failOp(verbs.OpInvalidate), func() (string, error) { return tg.checkWindows(t.Context()) }},
		"listen":      {failCall("Provider.Listen"), func() (string, error) { return tg.checkPlainAddress(t.Context()) }},
		"no Conn":     {failCall("PD.Register"), func() (string, error) { return tg.checkReconnect(t.Context()) }},
	} {
		faults.SetHook(c.hook)
		_, err := c.run()
		assert.ErrorIs(t, err, broken, name)
	}

	faults.SetHook(func(c verbstest.Call) error {
		if len(c.Sends) > 0 && c.Sends[0].Op == verbs.OpRead {
			c.Sends[0].RemoteAddr++
		}
		return nil
	})
	run := selfTest(faults, "", loopback, time.Minute)
	assert.Equal(t, []check{{Name: "transfer", Result: "an RDMA Read did not return what a Write had put there"}}, run.Checks)
}

func TestOnDevice(t *testing.T) {
	ip := os.Getenv("XPRT_TEST_RDMA")
	if ip == "" {
		t.Skip("needs an RDMA device: run scripts/softroce, or set XPRT_TEST_RDMA to a device's IP address")
	}
	h := thisHost()
	name, err := findDevice(t.Context(), h.rdma, netip.MustParseAddr(ip), verbs.PathOptions{})
	require.NoError(t, err)
	var out strings.Builder
	require.Equal(t, exitOK, run([]string{"-timeout", "2m"}, h, &out, &out), out.String())
	for _, want := range []string{"libibverbs.so", "librdmacm.so", "Device " + name, "ACTIVE", "GID 0", ip, "through 10 link failures"} {
		assert.Contains(t, out.String(), want)
	}
	_, pasted, _ := strings.Cut(out.String(), "```")
	assert.Regexp(t, `(?s)kernel +\d.*limits +queue \d.*completion order +ok`, pasted)
	assert.NotContains(t, pasted, "driver unknown")
	assert.NotContains(t, pasted, ip)
}
