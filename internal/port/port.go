// Package port keeps a TCP port for a server and its successors, so that no other program is given
// it between the end of one and the start of the next.
package port

import (
	"cmp"
	"fmt"
	"io"
	"net"
)

// A Reservation is a port on which nothing listens yet. Close gives it up.
type Reservation struct {
	Number int
	io.Closer
}

// Reserve picks a free port of host.
func Reserve(host string) (Reservation, error) {
	addr, err := net.ResolveIPAddr("ip", cmp.Or(host, "0.0.0.0"))
	if err != nil {
		return Reservation{}, err
	}
	number, holder, err := reserve(addr.IP)
	if err != nil {
		return Reservation{}, fmt.Errorf("reserve a port of %v: %w", addr, err)
	}
	return Reservation{number, holder}, nil
}
