package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

// A fakeHost has one RoCE adapter with two ports, the second of them unplugged. It stands for hardware
// that a virtual machine lacks; scripts/doctor-stages tests real faults.
type fakeHost struct {
	verbs.Provider
	files      fstest.MapFS
	interfaces []netInterface
	resolveErr error
	openErr    map[string]error
	memlock    memlock
	checks     []check
}

const mlx = sysDevices + "/mlx5_0/"

func newFakeHost() *fakeHost {
	f := &fakeHost{
		files: fstest.MapFS{},
		interfaces: []netInterface{
			{Name: "eth0", Up: true, MTU: 1500, Addresses: []string{"fe80::1/64", "2001:db8::1/64", "192.0.2.1/24"}},
			{Name: "eth1", Up: true, MTU: 9000},
		},
		resolveErr: context.Canceled, // not an error that the doctor acts on
		memlock:    memlock{Limit: 8 << 20, Conns: 13, PerConn: 532 << 10},
		checks:     []check{{Name: "transfer", Passed: true, Result: "fine"}},
	}
	f.set(sysVerbs+"/uverbs3/ibdev", "mlx5_0")
	f.set(mlx+"node_type", "1: CA", mlx+"fw_ver", "22.39.1002")
	f.set(mlx+"device/net/eth0/dev_port", "0", mlx+"device/net/eth1/dev_port", "1")
	f.set(mlx+"ports/1/state", "4: ACTIVE", mlx+"ports/1/phys_state", "5: LinkUp", mlx+"ports/1/link_layer", "Ethernet")
	f.set(mlx+"ports/2/state", "1: DOWN", mlx+"ports/2/phys_state", "3: Disabled", mlx+"ports/2/link_layer", "Ethernet")
	f.set(mlx+"ports/1/gids/10", "0000:0000:0000:0000:0000:ffff:c000:0201", mlx+"ports/1/gids/2", "0000:0000:0000:0000:0000:0000:0000:0000")
	f.set(mlx+"ports/1/gid_attrs/types/10", "RoCE v2", mlx+"ports/1/gid_attrs/ndevs/10", "eth0")
	return f
}

func (f *fakeHost) set(pairs ...string) {
	for i := 0; i < len(pairs); i += 2 {
		f.files[pairs[i]] = &fstest.MapFile{Data: []byte(pairs[i+1] + "\n")}
	}
}

func (f *fakeHost) Resolve(context.Context, string, verbs.PathOptions) (verbs.Endpoint, error) {
	return nil, f.resolveErr
}

func (f *fakeHost) run(args ...string) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	status = run(args, host{
		root: f.files, rdma: f,
		interfaces: func() []netInterface { return f.interfaces },
		open:       func(path string) error { return f.openErr[path] },
		memlock:    func(fs.FS) memlock { return f.memlock },
		test: func(_ verbs.Provider, _ string, ip netip.Addr, _ time.Duration) *testRun {
			return &testRun{Address: ip.String(), Checks: f.checks, Limits: &limits{1, 2, 3, 4}}
		},
	}, &out, &errs)
	return status, out.String(), errs.String()
}

func (f *fakeHost) report(t *testing.T, args ...string) report {
	status, stdout, stderr := f.run(append(args, "-json")...)
	require.Empty(t, stderr)
	var r report
	require.NoError(t, json.Unmarshal([]byte(stdout), &r))
	require.Equal(t, status, r.Status)
	return r
}

func TestInventory(t *testing.T) {
	r := newFakeHost().report(t)
	require.Equal(t, exitOK, r.Status, "an unplugged second port is no failure")
	require.Len(t, r.Devices, 1)
	d := r.Devices[0]
	assert.Equal(t, []string{"mlx5_0", "RoCE", "22.39.1002", "/dev/infiniband/uverbs3"}, []string{d.Name, d.Type, d.Firmware, d.File})
	assert.Equal(t, []gid{{10, "0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2", "eth0", "192.0.2.1"}}, d.Ports[0].GIDs)
	assert.Equal(t, 1024, d.Ports[0].Interfaces[0].RoCEMTU)
	assert.Equal(t, 4096, d.Ports[1].Interfaces[0].RoCEMTU)
	assert.Equal(t, "192.0.2.1", d.SelfTest.Address)
	require.Len(t, r.Problems, 1)
	assert.True(t, r.Problems[0].Warning)
	assert.Equal(t, "port 2 of mlx5_0 is DOWN (Disabled): its interface eth1 has no carrier", r.Problems[0].Cause)
}

func TestInterfaceOfIWARPIsFoundByItsMAC(t *testing.T) {
	const siw = sysDevices + "/siw0/"
	f := newFakeHost()
	f.files = fstest.MapFS{}
	f.set(sysVerbs+"/uverbs0/ibdev", "siw0", siw+"node_type", "4: RNIC", siw+"node_desc", "Software iWARP stack")
	f.set(siw+"ports/1/state", "4: ACTIVE", siw+"ports/1/link_layer", "Ethernet")
	f.set(siw+"ports/1/gids/0", "02f9:33ad:3318:0000:0000:0000:0000:0000", "sys/class/net/eth0/address", "02:f9:33:ad:33:18")
	r := f.report(t)
	require.Empty(t, r.Problems)
	d := r.Devices[0]
	assert.Equal(t, []string{"iWARP", "siw", "192.0.2.1"}, []string{d.Type, d.Driver, d.SelfTest.Address})
}

func TestProblems(t *testing.T) {
	infiniBand := func(f *fakeHost) {
		f.set(mlx+"ports/1/link_layer", "InfiniBand")
		f.interfaces = nil
	}
	missing := fmt.Errorf("%w: libibverbs.so.1 not found; install rdma-core", verbs.ErrUnsupported)
	for _, c := range []struct {
		code, fix string
		status    int
		stage     func(*fakeHost)
	}{
		{"no-libraries", "dnf install libibverbs librdmacm", exitSetUp, func(f *fakeHost) {
			f.resolveErr = missing
			f.set("etc/os-release", "ID=rocky\nID_LIKE=\"rhel centos fedora\"")
		}},
		{"not-built-in", "CGO_ENABLED=1 go build ./cmd/xprt-doctor", exitSetUp, func(f *fakeHost) { f.resolveErr = verbs.ErrUnsupported }},
		{"no-device", "modprobe irdma", exitSetUp, func(f *fakeHost) {
			f.files = fstest.MapFS{"sys/class/net/eth1/device/driver": {Mode: fs.ModeSymlink, Data: []byte("../../drivers/ice")}}
		}},
		{"no-device", "rdma link add rxe0 type rxe netdev 'a;b'", exitSetUp, func(f *fakeHost) { f.files, f.interfaces[0].Name = nil, "a;b" }},
		{"no-driver", "apt-get install ibverbs-providers", exitSetUp, func(f *fakeHost) { f.resolveErr = verbs.ErrNoDevice }},
		{"no-guid", "ip link set PF vf N node_guid GUID", exitSetUp, func(f *fakeHost) {
			infiniBand(f)
			f.set(mlx+"ports/2/link_layer", "InfiniBand", mlx+"node_guid", "0000:0000:0000:0000")
		}},
		{"no-guid", "ip link set PF vf N mac MAC", exitSetUp, func(f *fakeHost) {
			f.resolveErr = fmt.Errorf("%w is usable: its node GUID is 0; set one", verbs.ErrNoDevice)
		}},
		{"no-device-file", "modprobe rdma_ucm", exitSetUp, func(f *fakeHost) { f.openErr = map[string]error{cmFile: fs.ErrNotExist} }},
		{"no-address", "modprobe ib_ipoib", exitSetUp, infiniBand},
		{"port-down", "systemctl start opensm", exitSetUp, func(f *fakeHost) {
			infiniBand(f)
			f.set(mlx+"ports/1/state", "2: INIT")
		}},
		{"no-address", "ip address add ADDRESS/PREFIX dev eth0", exitSetUp, func(f *fakeHost) { f.interfaces[0].Addresses = []string{"fe80::1/64"} }},
		{"memlock", "ulimit -l unlimited", exitSetUp, func(f *fakeHost) { f.memlock.Conns = 1 }},
		{"memlock", "ulimit -l unlimited", exitOK, func(f *fakeHost) { f.memlock.Conns = 2 }},
		{"self-test", "rdma link delete mlx5_0 && rdma link add mlx5_0 type rxe netdev eth0", exitSelfTest, func(f *fakeHost) {
			f.checks[0].Passed = false
			f.set(mlx+"parent", "eth0")
		}},
		{"self-test", "rping -s -C 1 -a 192.0.2.1 & sleep 1; rping -c -v -C 1 -a 192.0.2.1", exitSelfTest, func(f *fakeHost) { f.checks[0].Passed = false }},
	} {
		t.Run(c.code, func(t *testing.T) {
			f := newFakeHost()
			c.stage(f)
			r := f.report(t)
			assert.Equal(t, c.status, r.Status)
			assert.Equal(t, c.code, r.Problems[0].Code)
			assert.Equal(t, c.fix, r.Problems[0].Fix)
			_, text, _ := f.run()
			assert.Contains(t, text, r.Problems[0].Cause)
			assert.Contains(t, text, c.fix)
			assert.Contains(t, text, verdicts[c.status])
		})
	}
}

func TestUsage(t *testing.T) {
	for _, args := range [][]string{{"-what"}, {"a:1", "b:1"}, {"-timeout", "0s"}, {"no-port"}, {"http://localhost:1"}, {"localhost:70x"}, {"TCP://localhost:70000/"}} {
		status, stdout, stderr := newFakeHost().run(args...)
		assert.Equal(t, exitUsage, status, args)
		assert.Empty(t, stdout, args)
		assert.Contains(t, stderr, "xprt-doctor: ", args)
	}
	status, stdout, _ := newFakeHost().run("--help")
	assert.Equal(t, exitOK, status)
	assert.Equal(t, usage, stdout)
}

func TestTextEscapesControlCharacters(t *testing.T) {
	f := newFakeHost()
	f.checks[0].Result = "a\x1b[2Jb\nc"
	_, text, _ := f.run()
	assert.Contains(t, text, `a\x1b[2Jb\nc`)
}

func TestDial(t *testing.T) {
	ln, err := transport.Listen("tcp://127.0.0.1:0", nil)
	require.NoError(t, err)
	defer ln.Close()
	f, plain := newFakeHost(), ln.Addr().String()

	r := f.report(t, ln.URL())
	assert.Equal(t, &dialResult{Address: ln.URL(), Connected: true, Provider: "tcp", Reason: "the address asks for it"}, r.Dial)
	assert.Equal(t, exitOK, r.Status)

	r = f.report(t, plain)
	assert.True(t, r.Dial.Connected)
	assert.Equal(t, "tcp", r.Dial.Provider)
	assert.Contains(t, r.Dial.Reason, "RDMA")
	for _, p := range r.Paths { // a path on RDMA is listed if the libraries are there
		assert.Equal(t, p.Path == ln.URL(), p.Works, p.Path)
		assert.Equal(t, p.Works, p.Error == "")
	}
	assert.Contains(t, r.text(), ln.URL()+" works, from 127.0.0.1:")
	assert.Equal(t, exitDial, r.Status)

	r = f.report(t, "rdma://"+plain)
	assert.Empty(t, r.Dial.Provider)
	assert.Contains(t, r.Dial.Reason, "never falls back")
	assert.Equal(t, exitDial, r.Status)

	r = f.report(t, "mem://nobody")
	assert.False(t, r.Dial.Connected)
	assert.Equal(t, "dial", r.Problems[len(r.Problems)-1].Code)
}
