package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	selfTestConns = 2 // both ends are in this process
	fewConns      = 8
)

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// examine checks the host and tests its devices. Only the dial is left to do.
func examine(h host, timeout time.Duration) *report {
	r := &report{System: h.system(), Devices: h.devices(), Memlock: h.memlock(h.root), Files: []deviceFile{}, Problems: []problem{}}
	r.checkLibraries(h)
	if len(r.Devices) == 0 {
		r.add(exitSetUp, h.noDevice())
		return r
	}
	if p, ok := r.checkFile(h, cmFile, "rdma_ucm"); !ok {
		r.add(exitSetUp, p)
	}
	r.checkMemlock()
	ready := r.Status == exitOK

	// A fault of one device or port, such as an unplugged cable, is only a warning if another is
	// usable.
	var faults []problem
	usable := false
	for i := range r.Devices {
		d := &r.Devices[i]
		ip, found := r.checkDevice(h, d)
		faults = append(faults, found...)
		if !ip.IsValid() {
			continue
		}
		if !ready {
			usable = true
		} else if p, ok := h.checkDriver(d, ip); !ok {
			faults = slices.Insert(faults, 0, p) // it matters more than an idle port
		} else {
			usable = true
			d.SelfTest = h.test(h.rdma, d.Name, ip, timeout)
			r.noteFailures(d)
		}
	}
	for _, p := range faults {
		p.Warning = usable
		r.add(exitSetUp, p)
	}
	if !usable && len(faults) == 0 {
		r.add(exitSetUp, problem{Code: "port-down", Cause: "no RDMA device has a port", Fix: "dmesg", Note: "the driver's log may say why"})
	}
	return r
}

// findDevice makes the provider look for a device that reaches addr. It sends no request.
func findDevice(ctx context.Context, p verbs.Provider, addr netip.Addr, opt verbs.PathOptions) (device string, err error) {
	ep, err := p.Resolve(ctx, netip.AddrPortFrom(addr, 1).String(), opt)
	if err != nil {
		return "", err
	}
	return ep.Device().Attr().Name, ep.Close()
}

func (r *report) checkLibraries(h host) {
	// The provider refuses a loopback address, but only after it has loaded the libraries.
	_, err := findDevice(context.Background(), h.rdma, loopback, verbs.PathOptions{})
	if !errors.Is(err, verbs.ErrUnsupported) {
		paths := h.libraryPaths()
		r.Libraries = libraries{Loaded: true, Paths: paths, Version: coreVersion(paths)}
		return
	}
	cause, advice, _ := strings.Cut(err.Error(), "; ")
	p := problem{Code: "no-libraries", Cause: cause, Fix: h.install("libibverbs1 librdmacm1 ibverbs-providers", "libibverbs librdmacm")}
	if !strings.Contains(advice, "rdma-core") {
		p = problem{
			Code: "not-built-in", Cause: cause, Fix: "CGO_ENABLED=1 go build ./cmd/xprt-doctor",
			Note: "RDMA needs a program built with cgo for 64-bit Linux; tcp:// works in any",
		}
	}
	r.add(exitSetUp, p)
}

// install returns the command that installs packages on this host's distribution.
func (h host) install(debian, fedora string) string {
	if regexp.MustCompile(`(?m)^ID(_LIKE)?=.*(fedora|rhel|centos)`).MatchString(read(h.root, "etc/os-release")) {
		return "dnf install " + fedora
	}
	return "apt-get install " + debian
}

// rdmaModules maps the driver of an Ethernet adapter to the module that adds RDMA to it.
var rdmaModules = map[string]string{
	"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "ice": "irdma", "i40e": "irdma",
	"bnxt_en": "bnxt_re", "cxgb4": "iw_cxgb4", "qede": "qedr",
}

func (h host) noDevice() problem {
	p := problem{Code: "no-device", Cause: "the kernel has no RDMA device"}
	interfaces := h.interfaces()
	for _, n := range interfaces {
		driver, _ := fs.ReadLink(h.root, path.Join("sys/class/net", n.Name, "device/driver"))
		if module := rdmaModules[path.Base(driver)]; module != "" {
			p.Fix, p.Note = "modprobe "+module, "this is the RDMA driver for the adapter of "+n.Name
			return p
		}
	}
	name := "INTERFACE"
	if i := slices.IndexFunc(interfaces, func(n netInterface) bool {
		return port{Interfaces: []netInterface{n}}.address().IsValid()
	}); i >= 0 {
		name = shellWord(interfaces[i].Name)
	}
	p.Fix = "rdma link add rxe0 type rxe netdev " + name
	p.Note = "this adds Soft-RoCE, which is for trying things out; for an adapter, load its driver instead"
	return p
}

// shellWord quotes a name if a shell would not take it as it is.
func shellWord(s string) string {
	if regexp.MustCompile(`^[\w./:@-]+$`).MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}

// checkFile tries to open a device file and adds it to the report. module is the kernel module that
// creates the file.
func (r *report) checkFile(h host, file, module string) (p problem, ok bool) {
	err := h.open(file)
	if err == nil {
		r.Files = append(r.Files, deviceFile{Path: file})
		return p, true
	}
	if pathErr := new(fs.PathError); errors.As(err, &pathErr) {
		err = pathErr.Err
	}
	r.Files = append(r.Files, deviceFile{Path: file, Error: err.Error()})
	const container = "a container needs `--device " + deviceDir + "`"
	p = problem{Code: "no-access", Cause: fmt.Sprintf("cannot open %s: %v", file, err)}
	if errors.Is(err, fs.ErrNotExist) {
		p.Code, p.Fix, p.Note = "no-device-file", "modprobe "+module, container
	} else {
		p.Fix, p.Note = "chmod a+rw "+file, "rdma-core's udev rules make this permanent; "+container
	}
	return p, false
}

func (r *report) checkMemlock() {
	m := r.Memlock
	if m.Conns < 0 || m.Conns >= fewConns {
		return
	}
	r.add(exitSetUp, problem{
		Code: "memlock", Warning: m.Conns >= selfTestConns,
		Cause: fmt.Sprintf("the locked-memory limit of %s is too low: %d Conns fit, at %s each", size(m.Limit), m.Conns, size(m.PerConn)),
		Fix:   "ulimit -l unlimited",
		Note: "if that is refused, put `* - memlock unlimited` in /etc/security/limits.conf and log in again; " +
			"systemd takes `LimitMEMLOCK=infinity`, and Docker `--ulimit memlock=-1`",
	})
}

// checkDevice returns the device's faults, and an address to test it on. The address is invalid if the
// device is unusable.
func (r *report) checkDevice(h host, d *device) (ip netip.Addr, faults []problem) {
	if d.guid == "0000:0000:0000:0000" {
		return netip.Addr{}, []problem{d.noGUID()}
	}
	for _, p := range d.Ports {
		where := fmt.Sprintf("port %d of %s", p.Number, d.Name)
		switch {
		case p.State != "ACTIVE":
			faults = append(faults, d.portDown(where, p))
		case !p.address().IsValid():
			faults = append(faults, noAddress(where, p))
		case !ip.IsValid():
			ip = p.address()
		}
	}
	if d.File == "" {
		return netip.Addr{}, append(faults, problem{Code: "no-device-file", Cause: d.Name + " has no device file", Fix: "modprobe ib_uverbs"})
	}
	if p, ok := r.checkFile(h, d.File, "ib_uverbs"); !ok {
		return netip.Addr{}, append(faults, p)
	}
	return ip, faults
}

func (d *device) noGUID() problem {
	fix := "ip link set PF vf N mac MAC"
	if d.Type == "InfiniBand" {
		fix = "ip link set PF vf N node_guid GUID"
	}
	return problem{
		Code: "no-guid", Cause: "the node GUID of " + d.Name + " is 0, so librdmacm cannot use it", Fix: fix,
		Note: "an SR-IOV function has no GUID at first; run this on the host, and then unbind and bind the function's driver",
	}
}

const recreateNote = "on Linux 6.12, a Soft-RoCE device whose interface has been set down connects no more until it is added again"

// recreate returns the command that replaces a Soft-RoCE device.
func (d *device) recreate() string {
	return fmt.Sprintf("rdma link delete %[1]s && rdma link add %[1]s type rxe netdev %[2]s", shellWord(d.Name), shellWord(d.parent))
}

func (d *device) portDown(where string, p port) problem {
	fault := problem{Code: "port-down", Cause: fmt.Sprintf("%s is %s (%s)", where, p.State, p.Physical)}
	switch {
	case p.LinkLayer == "InfiniBand" && p.Physical == "LinkUp":
		fault.Cause += ": no subnet manager has configured it"
		fault.Fix, fault.Note = "systemctl start opensm", "one host or switch of the fabric must run a subnet manager"
	case p.LinkLayer == "InfiniBand" || len(p.Interfaces) == 0:
		fault.Fix, fault.Note = "rdma link show", "check the cable and the switch's port until this shows LINK_UP"
	case !p.Interfaces[0].Up:
		fault.Cause += ": its interface " + p.Interfaces[0].Name + " is down"
		fault.Fix = "ip link set " + shellWord(p.Interfaces[0].Name) + " up"
		if d.Type == softRoCE {
			fault.Fix, fault.Note = fault.Fix+" && "+d.recreate(), recreateNote
		}
	default:
		fault.Cause += ": its interface " + p.Interfaces[0].Name + " has no carrier"
		fault.Fix, fault.Note = "ethtool "+shellWord(p.Interfaces[0].Name), "check the cable and the switch's port until this detects a link"
	}
	return fault
}

func noAddress(where string, p port) problem {
	fault := problem{Code: "no-address", Cause: where + " has no network interface here, and so no IP address"}
	switch {
	case len(p.Interfaces) > 0:
		name := p.Interfaces[0].Name
		fault.Cause = fmt.Sprintf("the interface %s of %s has no IP address", name, where)
		fault.Fix = "ip address add ADDRESS/PREFIX dev " + shellWord(name)
		if !p.Interfaces[0].Up {
			fault.Cause = fmt.Sprintf("the interface %s of %s is down", name, where)
			fault.Fix = "ip link set " + shellWord(name) + " up"
		}
	case p.LinkLayer == "InfiniBand":
		fault.Fix, fault.Note = "modprobe ib_ipoib", "xprt finds InfiniBand peers by their IPoIB addresses"
	default:
		fault.Fix, fault.Note = "ip link set INTERFACE netns NAMESPACE", "the interface is in another network namespace; or give the container `--network host`"
	}
	return fault
}

// checkDriver detects a device that looks healthy in sysfs, but that the libraries cannot use.
func (h host) checkDriver(d *device, ip netip.Addr) (p problem, ok bool) {
	_, err := findDevice(context.Background(), h.rdma, ip, verbs.PathOptions{Source: ip})
	if !errors.Is(err, verbs.ErrNoDevice) {
		return p, true // the self-test reports anything else
	}
	cause, _, _ := strings.Cut(err.Error(), "; ")
	if strings.Contains(cause, "node GUID is 0") {
		return d.noGUID(), false
	}
	return problem{
		Code: "no-driver", Cause: fmt.Sprintf("libibverbs cannot use %s at %s: %s", d.Name, ip, cause),
		Fix: h.install("ibverbs-providers", "libibverbs"), Note: "each kind of device needs its user-space driver",
	}, false
}

func (r *report) noteFailures(d *device) {
	for _, c := range d.SelfTest.Checks {
		if c.Passed {
			continue
		}
		p := problem{
			Code: "self-test", Cause: fmt.Sprintf("%s failed the check %q: %s", d.Name, c.Name, c.Result),
			Fix:  fmt.Sprintf("rping -s -C 1 -a %[1]s & sleep 1; rping -c -v -C 1 -a %[1]s", d.SelfTest.Address),
			Note: "if that fails too, the fault is in the driver or firmware; if not, send xprt the bug report below",
		}
		if d.Type == softRoCE && c.Name == transferCheck {
			p.Fix, p.Note = d.recreate(), recreateNote
		}
		r.add(exitSelfTest, p)
	}
}
