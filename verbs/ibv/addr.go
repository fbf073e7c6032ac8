//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

// parseAddr takes "ip:port", or ":port" for every address.
func parseAddr(s string) (netip.AddrPort, error) {
	full := s
	if strings.HasPrefix(s, ":") {
		full = "[::]" + s
	}
	ap, err := netip.ParseAddrPort(full)
	if err != nil {
		return ap, fmt.Errorf("malformed address %q, want ip:port: %w", s, err)
	}
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port()), nil
}

func loopbackError(ip netip.Addr) error {
	return fmt.Errorf("%w serves the loopback address %s; use the address of an RDMA interface (xprt-doctor lists them)",
		verbs.ErrNoDevice, ip)
}

// A sockaddr holds an address of either family.
type sockaddr struct{ raw unix.RawSockaddrInet6 }

func newSockaddr(ap netip.AddrPort) (*sockaddr, error) {
	sa, ip := new(sockaddr), ap.Addr()
	binary.BigEndian.PutUint16(sa.port(), ap.Port())
	if ip.Is4() {
		sa.raw.Family, sa.inet4().Addr = unix.AF_INET, ip.As4()
		return sa, nil
	}
	sa.raw.Family, sa.raw.Addr = unix.AF_INET6, ip.As16()
	if index, err := strconv.ParseUint(ip.Zone(), 10, 32); err == nil {
		sa.raw.Scope_id = uint32(index)
	} else if ip.Zone() != "" {
		ifi, err := net.InterfaceByName(ip.Zone())
		if err != nil {
			return nil, fmt.Errorf("zone of the address %q: %w", ip, err)
		}
		sa.raw.Scope_id = uint32(ifi.Index)
	}
	return sa, nil
}

// port returns the bytes of the port, which both families keep in the same place.
func (sa *sockaddr) port() []byte { return (*[2]byte)(unsafe.Pointer(&sa.raw.Port))[:] }

func (sa *sockaddr) inet4() *unix.RawSockaddrInet4 {
	return (*unix.RawSockaddrInet4)(unsafe.Pointer(sa))
}

func (sa *sockaddr) c() *C.struct_sockaddr { return (*C.struct_sockaddr)(unsafe.Pointer(sa)) }

func (sa *sockaddr) addrPort() netip.AddrPort {
	ip := netip.AddrFrom16(sa.raw.Addr).Unmap()
	if sa.raw.Family == unix.AF_INET {
		ip = netip.AddrFrom4(sa.inet4().Addr)
	} else if ip.IsLinkLocalUnicast() && sa.raw.Scope_id != 0 {
		ip = ip.WithZone(strconv.FormatUint(uint64(sa.raw.Scope_id), 10))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(sa.port()))
}

func storedAddr(s *C.struct_sockaddr_storage) netip.AddrPort {
	return (*sockaddr)(unsafe.Pointer(s)).addrPort()
}
