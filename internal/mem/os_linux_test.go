package mem

import (
	"testing"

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
