//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

// resolveMillis limits the kernel's search for a neighbour, and for an InfiniBand path.
const resolveMillis = 3000

func (provider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	dst, err := parseAddr(addr)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(ctx.Err(), load()); err != nil {
		return nil, err
	}
	r := route{dst: dst.Addr(), src: opt.Source.Unmap(), device: opt.Device}
	src, known := goodRoutes.get(r)
	if !known {
		if _, err := findAdapters(r.device); err != nil {
			return nil, err
		}
	}
	if !known || r.device == "" { // follow changes of the routing table
		switch found, err := r.findSource(); {
		case err == nil:
			src = found
		case !known || !outOfResources(err): // a reconnect does not fail for want of a descriptor
			goodRoutes.forget(r)
			return nil, err
		}
	}
	e := &endpoint{remote: dst, path: opt, events: make(chan cmEvent, 4)}
	if err := e.resolve(ctx, src); err != nil {
		if ctx.Err() == nil {
			goodRoutes.forget(r)
		}
		return nil, err
	}
	goodRoutes.put(r, src)
	return e, nil
}

func (e *endpoint) resolve(ctx context.Context, src netip.Addr) (err error) {
	control.acquire()
	err = e.id.create(e.handle)
	control.release()
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			_ = e.Close()
		}
	}()
	if err := e.startResolve(src); err != nil {
		return err
	}
	if err := e.awaitResolved(ctx, C.RDMA_CM_EVENT_ADDR_RESOLVED); err != nil {
		return err
	}
	if err := e.startRoute(); err != nil {
		return err
	}
	return e.awaitResolved(ctx, C.RDMA_CM_EVENT_ROUTE_RESOLVED)
}

func (e *endpoint) startResolve(src netip.Addr) error {
	defer control.acquire().release()
	if err := e.id.setTOS(e.path.TOS); err != nil {
		return err
	}
	if err := e.id.bind(netip.AddrPortFrom(src, 0)); err != nil {
		return noDevice(fmt.Sprintf("reaches %s from %s", e.remote.Addr(), src), err)
	}
	dst, err := newSockaddr(e.remote)
	if err != nil {
		return err
	}
	err = e.id.ch.call(func() error {
		rc, errno := C.x_rdma_resolve_addr(e.id.c, nil, dst.c(), resolveMillis)
		return cmErr(rc, errno)
	})
	if err != nil {
		return e.unreachable(err)
	}
	return nil
}

func (e *endpoint) startRoute() (err error) {
	defer control.acquire().release()
	if e.dev, err = deviceOf(e.id.c); err != nil {
		return err
	}
	if want := e.path.Device; want != "" && want != e.dev.attr.Name {
		return fmt.Errorf("%w named %q reaches %s: the path leads through %s; change the device or the source address",
			verbs.ErrNoDevice, want, e.remote.Addr(), e.dev.attr.Name)
	}
	e.local = storedAddr(&e.id.c.route__addr__src_storage)
	err = e.id.ch.call(func() error {
		rc, errno := C.x_rdma_resolve_route(e.id.c, resolveMillis)
		return cmErr(rc, errno)
	})
	if err != nil {
		return e.unreachable(err)
	}
	return nil
}

func (e *endpoint) awaitResolved(ctx context.Context, want uint32) error {
	select {
	case ev := <-e.events:
		switch {
		case ev.kind == want:
			return nil
		case ev.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL:
			return fmt.Errorf("resolve %s: %w", e.remote.Addr(), verbs.ErrDeviceGone)
		case ev.kind == eventChannelLost:
			return fmt.Errorf("resolve %s: %w", e.remote.Addr(), errChannelLost)
		case ev.status >= -1: // the library's own failure to open the device, rather than an errno
			return e.unreachable(syscall.ENODEV)
		}
		return e.unreachable(syscall.Errno(-ev.status))
	case <-ctx.Done():
		return fmt.Errorf("resolve %s: %w", e.remote.Addr(), ctx.Err())
	}
}

func (e *endpoint) unreachable(err error) error {
	if errors.Is(err, syscall.ETIMEDOUT) {
		return fmt.Errorf("resolve %s: %w; check that the host is up and on the RDMA network", e.remote.Addr(), syscall.EHOSTUNREACH)
	}
	return noDevice("reaches "+e.remote.Addr().String(), err)
}

// A route is a destination with the caller's constraints on the way there.
type route struct {
	dst, src netip.Addr
	device   string
}

// findSource picks the local address to connect from. Binding to it fails at once if no device has it,
// whereas the kernel, left to choose, would first wait for address resolution. Binding also fails for
// a device without a GUID, on which some releases of librdmacm would crash while resolving.
func (r route) findSource() (netip.Addr, error) {
	switch {
	case r.dst.IsLoopback() || r.dst.IsUnspecified():
		return netip.Addr{}, loopbackError(r.dst)
	case r.src.IsLoopback():
		return netip.Addr{}, loopbackError(r.src)
	case r.src.IsValid() && r.src.Is4() != r.dst.Is4():
		return netip.Addr{}, fmt.Errorf("the source address %s and the destination %s are of different IP versions", r.src, r.dst)
	case r.src.IsValid() && !r.src.IsUnspecified():
		return r.src, nil
	}
	src, err := routedSource(r.dst)
	if r.device != "" && (err != nil || !onDevice(src, r.device)) {
		return r.sourceOnDevice()
	}
	if err != nil {
		return netip.Addr{}, noDevice("reaches "+r.dst.String(), err)
	}
	if src.IsLoopback() {
		return netip.Addr{}, loopbackError(src)
	}
	return src, nil
}

// routedSource asks the routing table. Connecting a UDP socket sends nothing.
func routedSource(dst netip.Addr) (netip.Addr, error) {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(dst, 9)))
	if err != nil {
		var errno syscall.Errno
		if errors.As(err, &errno) {
			err = errno
		}
		return netip.Addr{}, err
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}

// sourceOnDevice searches the host's addresses, those on the destination's subnet first.
func (r route) sourceOnDevice() (netip.Addr, error) {
	addrs, err := net.InterfaceAddrs()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("find an address of %s: %w", r.device, err)
	}
	var near, far []netip.Addr
	for _, a := range addrs {
		p, err := netip.ParsePrefix(a.String())
		switch {
		case err != nil || p.Addr().Is4() != r.dst.Is4() || p.Addr().IsLoopback():
		case p.Contains(r.dst):
			near = append(near, p.Addr())
		default:
			far = append(far, p.Addr())
		}
	}
	for _, src := range slices.Concat(near, far) {
		if onDevice(src, r.device) {
			return src, nil
		}
	}
	return netip.Addr{}, noDevice(fmt.Sprintf("named %q has an address from which to reach %s", r.device, r.dst), syscall.EADDRNOTAVAIL)
}

func onDevice(ip netip.Addr, name string) bool {
	defer control.acquire().release()
	var id cmID
	if id.create(func(*cmEvent) {}) != nil {
		return false
	}
	defer id.destroy()
	return id.bind(netip.AddrPortFrom(ip, 0)) == nil && id.deviceName() == name
}

// A routeCache remembers the routes that worked last time, each with its source. So a reconnect lists
// no adapters, and does not search for the address of a named device.
type routeCache struct {
	mu      sync.Mutex
	sources map[route]netip.Addr
}

const maxRoutes = 4096

var goodRoutes = routeCache{sources: map[route]netip.Addr{}}

func (c *routeCache) get(r route) (netip.Addr, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	src, ok := c.sources[r]
	return src, ok
}

func (c *routeCache) put(r route, src netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, known := c.sources[r]; !known && len(c.sources) >= maxRoutes {
		clear(c.sources)
	}
	c.sources[r] = src
}

func (c *routeCache) forget(r route) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.sources, r)
}
