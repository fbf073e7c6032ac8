package mem

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

var errUnmapped = errors.New("part of the memory is not mapped")

// A mapping is one range of the process's addresses.
type mapping struct {
	end              uint64
	writable, shared bool
	major, minor     uint32 // the device of its file
}

// mappingAt returns the mapping that holds addr. maps is /proc/self/maps.
func mappingAt(maps *os.File, addr uint64) (mapping, error) {
	m, err := queryMapping(maps, addr)
	if err != nil {
		return scanMappings(maps, addr)
	}
	return m, nil
}

// procmapQuery is the struct procmap_query of linux/fs.h.
type procmapQuery struct {
	size, flags, addr                           uint64
	start, end, rights, pageSize, offset, inode uint64
	major, minor, nameSize, buildIDSize         uint32
	name, buildID                               uint64
}

const (
	procmapQueryIoctl = 0xc0686611

	procmapReadWrite = 0x3
	procmapShared    = 0x8
)

// queryMapping costs the same however many mappings there are. It needs Linux 6.11.
func queryMapping(maps *os.File, addr uint64) (mapping, error) {
	q := procmapQuery{size: uint64(unsafe.Sizeof(procmapQuery{})), addr: addr}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, maps.Fd(), procmapQueryIoctl, uintptr(unsafe.Pointer(&q))); errno != 0 {
		return mapping{}, errno
	}
	return mapping{
		end: q.end, writable: q.rights&procmapReadWrite == procmapReadWrite, shared: q.rights&procmapShared != 0,
		major: q.major, minor: q.minor,
	}, nil
}

// scanMappings reads no further than addr. The list ascends, and new mappings tend to come first.
func scanMappings(maps io.ReadSeeker, addr uint64) (m mapping, err error) {
	if _, err := maps.Seek(0, io.SeekStart); err != nil {
		return m, err
	}
	lines := bufio.NewScanner(maps)
	for lines.Scan() {
		span, rest, _ := strings.Cut(lines.Text(), " ")
		from, to, _ := strings.Cut(span, "-")
		if m.end, err = strconv.ParseUint(to, 16, 64); err != nil || m.end <= addr {
			continue
		}
		if start, _ := strconv.ParseUint(from, 16, 64); start > addr {
			break
		}
		var rights, offset string
		_, err = fmt.Sscanf(rest, "%s %s %x:%x", &rights, &offset, &m.major, &m.minor)
		m.writable, m.shared = strings.HasPrefix(rights, "rw"), strings.HasSuffix(rights, "s")
		return m, err
	}
	if err := lines.Err(); err != nil {
		return m, err
	}
	return m, errUnmapped
}
