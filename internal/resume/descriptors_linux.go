package resume

import "golang.org/x/sys/unix"

// hasFreeDescriptors reports whether the process could open n more descriptors. It opens none, which at
// the limit would fail someone else. The lowest are used first, so it looks from the top.
func hasFreeDescriptors(n int) bool {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return true
	}
	const batch = 256
	for top := int(min(limit.Cur, 1<<30)); top > 0 && n > 0; {
		fds := make([]unix.PollFd, min(top, max(n, 16), batch))
		top -= len(fds)
		for i := range fds {
			fds[i].Fd = int32(top + i)
		}
		_, _ = unix.Poll(fds, 0) // it is interrupted only if all of them are open
		for _, fd := range fds {
			n -= count(fd.Revents&unix.POLLNVAL != 0)
		}
	}
	return n <= 0
}
