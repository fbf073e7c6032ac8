package mem

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestProcessBudgetFollowsTheRlimit(t *testing.T) {
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	low := unix.Rlimit{Cur: min(old.Cur, 32<<10), Max: old.Max}
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &low))
	defer func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()

	// The kernel's own answer: it applies one rule to mlock and to registration.
	buf, err := Map(1 << 20)
	require.NoError(t, err)
	want := int64(low.Cur)
	if unix.Mlock(buf) == nil {
		want = Unlimited
	}
	require.NoError(t, Unmap(buf))
	require.Equal(t, want, Process.Limit())
}

// flagsOf returns the kernel's flags for the mapping that starts at b.
func flagsOf(t *testing.T, b []byte) []string {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	found := regexp.MustCompile(fmt.Sprintf(`(?ms)^%x-.*?^VmFlags:(.*?)$`, uintptr(unsafe.Pointer(&b[0])))).FindSubmatch(maps)
	require.NotNil(t, found)
	return strings.Fields(string(found[1]))
}

func TestOnlyPinnedMemoryGetsHugePages(t *testing.T) {
	if _, err := os.Stat("/sys/kernel/mm/transparent_hugepage"); err != nil {
		t.Skip("this kernel has no transparent huge pages")
	}
	buf, err := Map(HugePage + 1)
	require.NoError(t, err)
	defer func() { require.NoError(t, Unmap(buf)) }()
	require.Zero(t, uintptr(unsafe.Pointer(&buf[0]))%HugePage)
	buf[HugePage] = 1

	Source{}.Prepare(buf)
	require.Contains(t, flagsOf(t, buf), "nh")
	Source{Budget: Process}.Prepare(buf)
	require.Contains(t, flagsOf(t, buf), "hg")
}
