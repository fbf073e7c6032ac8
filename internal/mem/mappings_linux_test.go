package mem

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A kernel takes only one of the two ways by itself.
func TestQueryAndScanFindTheSameMapping(t *testing.T) {
	maps, err := os.Open("/proc/self/maps")
	require.NoError(t, err)
	defer maps.Close()
	page := os.Getpagesize()
	for _, flags := range []int{unix.MAP_PRIVATE, unix.MAP_SHARED} {
		// The guard pages keep it from merging with a neighbour.
		b, err := unix.Mmap(-1, 0, 5*page, unix.PROT_NONE, flags|unix.MAP_ANON)
		require.NoError(t, err)
		require.NoError(t, unix.Mprotect(b[page:3*page], unix.PROT_READ|unix.PROT_WRITE))
		require.NoError(t, unix.Mprotect(b[3*page:4*page], unix.PROT_READ))
		base := uint64(uintptr(unsafe.Pointer(&b[0])))
		for offset, end := range map[int]int{page: 3 * page, 3*page - 1: 3 * page, 3 * page: 4 * page} {
			scanned, err := scanMappings(maps, base+uint64(offset))
			require.NoError(t, err)
			require.Equal(t, base+uint64(end), scanned.end)
			require.Equal(t, offset < 3*page, scanned.writable)
			require.Equal(t, flags == unix.MAP_SHARED, scanned.shared)
			if queried, err := queryMapping(maps, base+uint64(offset)); !errors.Is(err, unix.ENOTTY) {
				require.NoError(t, err)
				require.Equal(t, scanned, queried)
			}
		}
		require.NoError(t, unix.Munmap(b))
	}
	_, err = mappingAt(maps, 1)
	require.ErrorIs(t, err, errUnmapped)
}
