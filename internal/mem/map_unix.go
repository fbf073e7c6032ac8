//go:build unix

package mem

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Map returns size zeroed bytes outside the Go heap. Pages are committed when first touched. A mapping
// that can hold a huge page starts where one would.
func Map(size int) ([]byte, error) {
	slack := 0
	if size >= HugePage {
		slack = HugePage
	}
	whole, err := unix.MmapPtr(-1, 0, nil, uintptr(size+slack), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	start := whole
	if slack > 0 {
		// If cutting off the slack fails, only address space is lost.
		before := -uintptr(whole) % HugePage
		start = unsafe.Add(whole, before)
		_ = unix.MunmapPtr(whole, before)
		_ = unix.MunmapPtr(unsafe.Add(start, Pages(size)), HugePage-before)
	}
	b := unsafe.Slice((*byte)(start), size)
	advise(b)
	return b, nil
}

// Unmap frees the whole of what Map returned, once. Nothing checks that.
func Unmap(b []byte) error {
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b)))
}
