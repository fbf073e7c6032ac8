package mem

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// advise is best effort. A fork must not move this process off the pages that a device has pinned, and a huge page
// would commit a whole pool for the first byte touched.
func advise(b []byte) {
	_ = unix.Madvise(b, unix.MADV_DONTFORK)
	_ = unix.Madvise(b, unix.MADV_NOHUGEPAGE)
}

// adviseHuge asks for huge pages, which the kernel may refuse.
func adviseHuge(b []byte) { _ = unix.Madvise(b, unix.MADV_HUGEPAGE) }

// lockLimit returns how many bytes the kernel lets this process pin.
func lockLimit() int64 {
	var lim unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &lim) != nil || lim.Cur >= Unlimited || mayLockAny() {
		return Unlimited
	}
	return int64(lim.Cur)
}

// mayLockAny reports whether the process has CAP_IPC_LOCK in the initial user namespace, the only one where it lifts
// the limit. That namespace's map covers every id.
func mayLockAny() bool {
	hdr := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if unix.Capget(&hdr, &caps[0]) != nil || caps[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	ids, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Contains(string(ids), "4294967295")
}
