//go:build !linux

package port

import (
	"io"
	"net"
)

// reserve only finds a port that is free now. Here a bound socket would keep the server out too.
func reserve(ip net.IP) (int, io.Closer, error) {
	ln, err := net.ListenTCP("tcp", &net.TCPAddr{IP: ip})
	if err != nil {
		return 0, nil, err
	}
	return ln.Addr().(*net.TCPAddr).Port, io.NopCloser(nil), ln.Close()
}
