package port

import (
	"io"
	"net"
	"os"
	"syscall"
)

// reserve binds a socket that never listens. Linux then refuses connections to the port and gives
// it to nobody who asks for any port, but lets a listener with SO_REUSEADDR, as Go's are, name it.
func reserve(ip net.IP) (int, io.Closer, error) {
	family := syscall.AF_INET6
	var addr syscall.Sockaddr = &syscall.SockaddrInet6{Addr: [16]byte(ip.To16())}
	if v4 := ip.To4(); v4 != nil {
		family = syscall.AF_INET
		addr = &syscall.SockaddrInet4{Addr: [4]byte(v4)}
	}
	fd, err := syscall.Socket(family, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, err
	}
	socket := os.NewFile(uintptr(fd), "reserved port")
	number, err := bind(fd, addr)
	if err != nil {
		_ = socket.Close()
		return 0, nil, err
	}
	return number, socket, nil
}

func bind(fd int, addr syscall.Sockaddr) (int, error) {
	if err := syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1); err != nil {
		return 0, err
	}
	if err := syscall.Bind(fd, addr); err != nil {
		return 0, err
	}
	bound, err := syscall.Getsockname(fd)
	if err != nil {
		return 0, err
	}
	if v4, ok := bound.(*syscall.SockaddrInet4); ok {
		return v4.Port, nil
	}
	return bound.(*syscall.SockaddrInet6).Port, nil
}
