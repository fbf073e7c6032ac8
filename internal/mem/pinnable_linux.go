package mem

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"
)

// memoryFileSystems write nothing back, so the kernel lets a device hold their pages for any time.
var memoryFileSystems = []string{"tmpfs", "hugetlbfs", "ramfs", "devtmpfs"}

// CheckPinnable returns why some device would refuse to write to b, or nil. Without /proc it cannot tell.
func CheckPinnable(b []byte) error {
	maps, err := os.Open("/proc/self/maps")
	if err != nil {
		return nil // the device will judge
	}
	defer maps.Close()
	next := uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	for end := next + uint64(len(b)); next < end; {
		m, err := mappingAt(maps, next)
		switch {
		case errors.Is(err, errUnmapped):
			return err
		case err != nil:
			return nil // the device will judge
		case !m.writable:
			return errors.New("the memory is mapped read-only, which not every kernel pins; map it with PROT_READ|PROT_WRITE, " +
				"and a file that must not change with MAP_PRIVATE")
		case m.shared && writesBack(m.major, m.minor):
			return errors.New("the memory is a shared mapping of a file on disk, which Linux does not let a device write; " +
				"keep the file on tmpfs or hugetlbfs, or map it with MAP_PRIVATE")
		}
		next = m.end
	}
	return nil
}

// writesBack reports whether the file system with this device number is backed by more than memory. The
// kernel's own, which has shared anonymous memory, is not mounted anywhere.
func writesBack(major, minor uint32) bool {
	if major != 0 {
		return true
	}
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(mounts)) {
		mount, source, _ := strings.Cut(line, " - ")
		if fields := strings.Fields(mount); len(fields) > 2 && fields[2] == fmt.Sprintf("0:%d", minor) {
			kind, _, _ := strings.Cut(source, " ")
			return !slices.Contains(memoryFileSystems, kind)
		}
	}
	return false
}
