//go:build linux && cgo

package ibv

import (
	"errors"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// An addressWatch notices when an address is taken off an interface. The connection manager does
// not: a listener stays tied to the device that had the address when it was bound. The watch sleeps
// on the kernel's routing socket, so it costs nothing while no address changes.
type addressWatch struct {
	socket *os.File
	done   chan struct{} // closed when the reader has ended
}

// watchAddress calls left, at most once, when ip may have left its interface.
func watchAddress(ip netip.Addr, left func()) (*addressWatch, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	group := uint32(unix.RTMGRP_IPV6_IFADDR)
	if ip.Is4() {
		group = unix.RTMGRP_IPV4_IFADDR
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: group}); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	w := &addressWatch{socket: os.NewFile(uintptr(fd), "address changes"), done: make(chan struct{})}
	go func() {
		defer close(w.done)
		if w.awaitRemoval(ip.WithZone("")) {
			left()
		}
	}()
	return w, nil
}

func (w *addressWatch) awaitRemoval(ip netip.Addr) bool {
	buf := make([]byte, 4096)
	for {
		n, err := w.socket.Read(buf)
		if err != nil {
			return errors.Is(err, syscall.ENOBUFS) // notices were lost, and one may have been of ip
		}
		if removes(buf[:n], ip) {
			return true
		}
	}
}

// removes reports whether a datagram of the routing socket announces the removal of ip.
func removes(datagram []byte, ip netip.Addr) bool {
	messages, _ := syscall.ParseNetlinkMessage(datagram)
	for _, m := range messages {
		if m.Header.Type != syscall.RTM_DELADDR || len(m.Data) < syscall.SizeofIfAddrmsg {
			continue
		}
		attrs, _ := syscall.ParseNetlinkRouteAttr(&m)
		for _, a := range attrs {
			got, _ := netip.AddrFromSlice(a.Value)
			if got == ip && (a.Attr.Type == syscall.IFA_LOCAL || a.Attr.Type == syscall.IFA_ADDRESS) {
				return true
			}
		}
	}
	return false
}

// close returns once left can run no more. It does nothing on a nil watch, and may be called again.
func (w *addressWatch) close() {
	if w != nil {
		_ = w.socket.Close()
		<-w.done
	}
}
