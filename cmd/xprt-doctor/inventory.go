package main

import (
	"cmp"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

const (
	sysDevices = "sys/class/infiniband"
	sysVerbs   = "sys/class/infiniband_verbs"
	deviceDir  = "/dev/infiniband"
	cmFile     = deviceDir + "/rdma_cm"
)

// A host is everything that the doctor reads from the system, so that tests can replace it.
type host struct {
	root       fs.FS
	rdma       verbs.Provider
	interfaces func() []netInterface
	open       func(path string) error
	memlock    func(root fs.FS) memlock
	test       func(p verbs.Provider, device string, ip netip.Addr, timeout time.Duration) *testRun
}

func systemInterfaces() []netInterface {
	all, _ := net.Interfaces() // without them, ports are reported as having none
	var list []netInterface
	for _, ifi := range all {
		if ifi.Flags&net.FlagLoopback != 0 {
			continue
		}
		n := netInterface{Name: ifi.Name, Up: ifi.Flags&net.FlagUp != 0, MTU: ifi.MTU, Addresses: []string{}}
		addrs, _ := ifi.Addrs()
		for _, a := range addrs {
			n.Addresses = append(n.Addresses, a.String())
		}
		list = append(list, n)
	}
	return list
}

// openDeviceFile opens the file for real, since a container may forbid what the mode allows.
func openDeviceFile(path string) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return f.Close()
}

func systemMemlock(root fs.FS) memlock {
	m := memlock{Limit: -1}
	m.Conns, m.PerConn, _ = transport.Capacity(nil) // only an invalid Config is an error
	for line := range strings.Lines(read(root, "proc/self/limits")) {
		if rest, ok := strings.CutPrefix(line, "Max locked memory"); ok {
			soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			if n, err := strconv.ParseInt(soft, 10, 64); err == nil {
				m.Limit = n
			}
		}
	}
	return m
}

// read returns a file's trimmed text. Sysfs refuses to read what does not apply, so errors give "".
func read(root fs.FS, elem ...string) string {
	text, _ := fs.ReadFile(root, path.Join(elem...))
	return strings.TrimSpace(string(text))
}

// label returns the text of a value such as "4: ACTIVE".
func label(root fs.FS, elem ...string) string {
	text := read(root, elem...)
	if _, after, ok := strings.Cut(text, ": "); ok {
		return after
	}
	return text
}

// names lists a directory, sorted so that 2 comes before 10.
func names(root fs.FS, elem ...string) []string {
	entries, _ := fs.ReadDir(root, path.Join(elem...))
	var list []string
	for _, e := range entries {
		list = append(list, e.Name())
	}
	slices.SortFunc(list, func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) })
	return list
}

func (h host) libraryPaths() []string {
	var paths []string
	for line := range strings.Lines(read(h.root, "proc/self/maps")) {
		if i := strings.IndexByte(line, '/'); i >= 0 {
			file := strings.TrimSpace(line[i:])
			if name := path.Base(file); strings.HasPrefix(name, "libibverbs.") || strings.HasPrefix(name, "librdmacm.") {
				paths = append(paths, file)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (h host) devices() []device {
	files := map[string]string{}
	for _, name := range names(h.root, sysVerbs) {
		files[read(h.root, sysVerbs, name, "ibdev")] = path.Join(deviceDir, name)
	}
	interfaces, devices := h.interfaces(), []device{}
	for _, name := range names(h.root, sysDevices) {
		dir := path.Join(sysDevices, name)
		d := device{Name: name, Firmware: read(h.root, dir, "fw_ver"), File: files[name], Type: "InfiniBand", Ports: []port{}}
		iwarp := label(h.root, dir, "node_type") == "RNIC"
		for _, number := range names(h.root, dir, "ports") {
			p := h.port(dir, number, iwarp, interfaces)
			if p.LinkLayer == "Ethernet" {
				d.Type = "RoCE"
			}
			d.Ports = append(d.Ports, p)
		}
		if iwarp {
			d.Type = "iWARP"
		} else if d.parent = read(h.root, dir, "parent"); d.parent != "" {
			d.Type = softRoCE
		}
		d.guid = read(h.root, dir, "node_guid")
		d.Driver, d.IDs = h.driver(dir, d.Type), h.modelIDs(dir)
		devices = append(devices, d)
	}
	return devices
}

func (h host) port(deviceDir, number string, iwarp bool, interfaces []netInterface) port {
	dir := path.Join(deviceDir, "ports", number)
	p := port{
		State: label(h.root, dir, "state"), Physical: label(h.root, dir, "phys_state"),
		LinkLayer: read(h.root, dir, "link_layer"), Rate: read(h.root, dir, "rate"),
		Interfaces: []netInterface{}, GIDs: []gid{},
	}
	p.Number, _ = strconv.Atoi(number)
	roce := p.LinkLayer == "Ethernet" && !iwarp

	// A port's interfaces are those of its GIDs, of its PCI function, or a software device's parent.
	own := []string{read(h.root, deviceDir, "parent")}
	for _, name := range names(h.root, deviceDir, "device/net") {
		if read(h.root, deviceDir, "device/net", name, "dev_port") == strconv.Itoa(p.Number-1) {
			own = append(own, name)
		}
	}
	for _, index := range names(h.root, dir, "gids") {
		ip, err := netip.ParseAddr(read(h.root, dir, "gids", index))
		// An unused entry is zero, or on InfiniBand the subnet's prefix alone.
		if raw := ip.As16(); err != nil || ip.IsUnspecified() || (!roce && !iwarp && [8]byte(raw[8:]) == [8]byte{}) {
			continue
		}
		g := gid{GID: ip.StringExpanded(), Type: read(h.root, dir, "gid_attrs/types", index), Interface: read(h.root, dir, "gid_attrs/ndevs", index)}
		g.Index, _ = strconv.Atoi(index)
		switch raw := ip.As16(); {
		case roce:
			g.Address = ip.Unmap().String()
		case iwarp && g.Interface == "": // as on Linux 6.1; the GID starts with the MAC address
			g.Interface = h.interfaceWith(raw[:6], interfaces)
		}
		p.GIDs, own = append(p.GIDs, g), append(own, g.Interface)
	}
	for _, n := range interfaces {
		if slices.Contains(own, n.Name) {
			if roce {
				n.RoCEMTU = roceMTU(n.MTU)
			}
			p.Interfaces = append(p.Interfaces, n)
		}
	}
	return p
}

// interfaceWith names the first interface that has the MAC address, if any does.
func (h host) interfaceWith(mac net.HardwareAddr, interfaces []netInterface) string {
	for _, n := range interfaces {
		if read(h.root, "sys/class/net", n.Name, "address") == mac.String() {
			return n.Name
		}
	}
	return ""
}

// roceMTU returns the largest of RoCE's payload sizes that fits a frame together with its headers.
func roceMTU(frame int) int {
	const headers = 96
	for size := 4096; size >= 256; size /= 2 {
		if size+headers <= frame {
			return size
		}
	}
	return 0
}

// address returns an address that peers could use to reach the port, by preference IPv4.
func (p port) address() (ip netip.Addr) {
	for _, n := range p.Interfaces {
		for _, text := range n.Addresses {
			prefix, err := netip.ParsePrefix(text)
			switch a := prefix.Addr(); {
			case err != nil || !n.Up || (a.Is6() && a.IsLinkLocalUnicast()):
			case a.Is4():
				return a
			case !ip.IsValid():
				ip = a
			}
		}
	}
	return ip
}

func (h host) system() system {
	s := system{Xprt: "unknown", Go: runtime.Version(), Arch: runtime.GOARCH, Kernel: read(h.root, "proc/sys/kernel/osrelease")}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		s.Xprt = info.Main.Version
	}
	return s
}

// coreVersion finds rdma-core's release, which ends a file name such as libibverbs.so.1.14.44.0.
func coreVersion(libraryPaths []string) string {
	for _, file := range libraryPaths {
		if m := regexp.MustCompile(`/libibverbs\.so\.1\.\d+\.(\d[\d.]*)$`).FindStringSubmatch(file); m != nil {
			return m[1]
		}
	}
	return ""
}

// driver names the kernel driver of the device in dir. It adds the version if the driver states one,
// as vendors' drivers do.
func (h host) driver(dir, kind string) string {
	link, _ := fs.ReadLink(h.root, path.Join(dir, "device/driver"))
	var name string
	switch {
	case kind == softRoCE:
		name = "rdma_rxe"
	case read(h.root, dir, "node_desc") == "Software iWARP stack":
		name = "siw"
	case link != "":
		name = path.Base(link)
	default:
		return ""
	}
	return strings.TrimSpace(name + " " + read(h.root, "sys/module", name, "version"))
}

// modelIDs says which product the device in dir is. None of them tells one unit from another.
func (h host) modelIDs(dir string) string {
	var ids []string
	for _, file := range []string{"device/vendor", "device/device", "device/revision", "hca_type"} {
		if id := read(h.root, dir, file); id != "" {
			ids = append(ids, path.Base(file)+" "+id)
		}
	}
	return strings.Join(ids, ", ")
}
