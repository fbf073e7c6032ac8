package soft

import (
	"errors"
	"fmt"
	"syscall"

	"golang.org/x/sys/windows"
)

// setTOS does its best: Windows leaves the marking of packets to its QoS policy.
func setTOS(fd uintptr, _ bool, tos int) error {
	_ = windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_IP, windows.IP_TOS, tos)
	return nil
}

// portableErrno makes Winsock's errors match the POSIX ones that package verbs promises.
func portableErrno(err error) error {
	switch {
	case errors.Is(err, windows.WSAECONNREFUSED):
		return fmt.Errorf("%w (%w)", syscall.ECONNREFUSED, err)
	case errors.Is(err, windows.WSAEADDRINUSE):
		return fmt.Errorf("%w (%w)", syscall.EADDRINUSE, err)
	}
	return err
}
