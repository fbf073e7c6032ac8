//go:build unix

package soft

import (
	"os"

	"golang.org/x/sys/unix"
)

func setTOS(fd uintptr, ipv6 bool, tos int) error {
	err := unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, tos)
	if ipv6 { // the first was for its IPv4 peers, where the system allows that
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_TCLASS, tos)
	}
	return os.NewSyscallError("setsockopt", err)
}

func portableErrno(err error) error { return err }
