package main

import (
	"io/fs"
	"path"
	"regexp"
	"runtime"
	"runtime/debug"
	"strings"
)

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

// driver names the kernel driver of the device in dir, with its version if it states one, as those
// from vendors do.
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
