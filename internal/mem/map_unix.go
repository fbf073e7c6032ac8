//go:build unix

package mem

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Map returns size zeroed bytes outside the Go heap. Pages are committed when first touched.
func Map(size int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	advise(b)
	return b, nil
}

// Unmap frees what Map returned.
func Unmap(b []byte) error { return unix.Munmap(b) }
