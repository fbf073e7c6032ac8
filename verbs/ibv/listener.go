//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

// maxBacklog is the kernel's default ceiling. The kernel drops requests past its backlog without a
// word, so it always gets the most, and the listener rejects those past its own.
const maxBacklog = 1024

type listener struct {
	id      cmID
	addr    netip.AddrPort
	path    verbs.PathOptions
	backlog int

	// Guarded by id.mu.
	changed sync.Cond
	waiting []*endpoint
	err     error // final
}

func (provider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ap, err := parseAddr(addr)
	if err != nil {
		return nil, err
	}
	if err := load(); err != nil {
		return nil, err
	}
	adapters, err := findAdapters(opt.Path.Device)
	if err != nil {
		return nil, err
	}
	if ap.Addr().IsLoopback() {
		return nil, loopbackError(ap.Addr())
	}
	// A wildcard opens no device, and would listen in vain if none could be opened.
	if ap.Addr().IsUnspecified() {
		if err := checkOpens(adapters); err != nil {
			return nil, err
		}
	}
	l, err := listen(ap, opt)
	if ap.Addr() == netip.IPv6Unspecified() && errors.Is(err, syscall.EAFNOSUPPORT) {
		l, err = listen(netip.AddrPortFrom(netip.IPv4Unspecified(), ap.Port()), opt)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func listen(ap netip.AddrPort, opt verbs.ListenOptions) (*listener, error) {
	defer control.enter().leave()
	l := &listener{path: opt.Path, backlog: opt.Backlog}
	l.changed.L = &l.id.mu
	if l.backlog <= 0 {
		l.backlog = maxBacklog
	}
	if err := l.id.create(l.handle); err != nil {
		return nil, err
	}
	if err := l.start(ap); err != nil {
		l.id.destroy()
		return nil, err
	}
	return l, nil
}

func (l *listener) start(ap netip.AddrPort) error {
	if ap.Addr() == netip.IPv6Unspecified() {
		if err := setOption(l.id.c, C.RDMA_OPTION_ID_AFONLY, int32(0)); err != nil {
			return fmt.Errorf("listen on both IP versions: %w", err)
		}
	}
	if err := l.id.setTOS(l.path.TOS); err != nil {
		return err
	}
	switch err := l.id.bind(ap); {
	case errors.Is(err, syscall.EADDRINUSE):
		return fmt.Errorf("bind RDMA port %d: %w; `rdma resource show cm_id` shows by whom", ap.Port(), err)
	case errors.Is(err, syscall.EACCES) && ap.Port() != 0 && ap.Port() < 1024:
		return fmt.Errorf("bind RDMA port %d: %w; use a port from 1024 up", ap.Port(), err)
	case err != nil:
		return noDevice("has the address "+ap.Addr().String(), err)
	}
	if got := l.id.deviceName(); got != "" && l.path.Device != "" && got != l.path.Device {
		return fmt.Errorf("%w named %q has the address %s: it belongs to %s", verbs.ErrNoDevice, l.path.Device, ap.Addr(), got)
	}
	l.addr = netip.AddrPortFrom(ap.Addr(), storedAddr(&l.id.c.route__addr__src_storage).Port())
	if rc, errno := C.x_rdma_listen(l.id.c, maxBacklog); rc != 0 {
		return fmt.Errorf("listen on RDMA address %s: %w", l.addr, cause(errno))
	}
	return nil
}

func (l *listener) handle(ev *cmEvent) {
	switch ev.kind {
	case C.RDMA_CM_EVENT_CONNECT_REQUEST:
		l.admitLocked(ev)
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		l.failLocked(verbs.ErrDeviceGone)
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		// After a failover of a bond, the address may belong to another device.
		l.failLocked(fmt.Errorf("%w: the interface changed beneath the listener", verbs.ErrDeviceGone))
	}
}

func (l *listener) admitLocked(ev *cmEvent) {
	if l.err != nil || len(l.waiting) >= l.backlog {
		return
	}
	c := ev.request
	dev, err := deviceOf(c)
	if err != nil || (l.path.Device != "" && l.path.Device != dev.attr.Name) {
		return
	}
	e := &endpoint{
		dev: dev, path: l.path, passive: true, request: dev.limitDepths(ev.params),
		local: storedAddr(&c.route__addr__src_storage), remote: storedAddr(&c.route__addr__dst_storage),
	}
	e.id.adopt(l.id.ch, c, e.handle)
	ev.request = nil
	l.waiting = append(l.waiting, e)
	l.changed.Signal()
}

func (l *listener) failLocked(err error) {
	if l.err == nil {
		l.err = err
	}
	l.changed.Broadcast()
}

func (l *listener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	l.id.mu.Lock()
	defer l.id.mu.Unlock()
	for l.err == nil && len(l.waiting) == 0 {
		l.changed.Wait()
	}
	if l.err != nil {
		return nil, verbs.ConnParams{}, l.err
	}
	e := l.waiting[0]
	l.waiting[0], l.waiting = nil, l.waiting[1:]
	return e, e.request, nil
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.addr) }

func (l *listener) Close() error {
	l.id.mu.Lock()
	l.err = verbs.ErrClosed
	l.changed.Broadcast()
	waiting := l.waiting
	l.waiting = nil
	l.id.mu.Unlock()
	for _, e := range waiting {
		_ = e.Close()
	}
	defer control.enter().leave()
	l.id.destroy()
	return nil
}
