//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

// portTries is how many ports are picked in search of one that is free for both IP versions and,
// on iWARP, for TCP.
const portTries = 32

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
	if ap.Addr().IsUnspecified() {
		if err := checkWildcard(adapters, opt); err != nil {
			return nil, err
		}
	}
	for try := 1; ; try++ {
		l := newListener(opt)
		err := l.start(ap)
		if err == nil {
			return l, nil
		}
		_ = l.Close()
		if ap.Port() != 0 || try == portTries || !errors.Is(err, syscall.EADDRINUSE) {
			return nil, err
		}
	}
}

// checkWildcard looks at every adapter, since the kernel makes a wildcard listen on them all.
func checkWildcard(adapters []adapter, opt verbs.ListenOptions) error {
	i := slices.IndexFunc(adapters, func(a adapter) bool { return a.iwarp })
	if opt.BesideTCP && i >= 0 {
		return ownPortError(adapters[i].name)
	}
	// A wildcard opens no device, and would listen in vain if none could be used.
	return checkAnyUsable(adapters)
}

func ownPortError(device string) error {
	return fmt.Errorf("%w, and %s is an iWARP device; for RDMA listen on an rdma:// address, with a tcp:// one on another port",
		verbs.ErrNeedsOwnPort, device)
}

func (l *listener) start(ap netip.AddrPort) (err error) {
	defer control.enter().leave()
	switch ap.Addr() {
	case netip.IPv6Unspecified():
		l.addr, err = l.listenOnBothVersions(ap.Port())
	case netip.IPv4Unspecified():
		l.addr, err = l.listenOn(ap)
	default:
		// The watch comes first, so that no move goes unseen. A sandbox may forbid its socket, and
		// the listener then does without.
		l.watch, err = watchAddress(ap.Addr(), func() {
			l.fail(fmt.Errorf("%w: the address %s has left it", verbs.ErrDeviceGone, ap.Addr()))
		})
		if outOfResources(err) {
			return fmt.Errorf("watch the address %s: %w", ap.Addr(), err)
		}
		l.addr, err = l.listenOn(ap)
	}
	return err
}

// listenOnBothVersions takes an id for each, because an iWARP listener serves only its own.
func (l *listener) listenOnBothVersions(port uint16) (netip.AddrPort, error) {
	v4, err := l.listenOn(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	if err != nil {
		return v4, err
	}
	v6, err := l.listenOn(netip.AddrPortFrom(netip.IPv6Unspecified(), v4.Port()))
	if errors.Is(err, syscall.EAFNOSUPPORT) {
		return v4, nil
	}
	return v6, err
}

// listenOn adds an id to the listener, and returns its address.
func (l *listener) listenOn(ap netip.AddrPort) (bound netip.AddrPort, err error) {
	id := new(cmID)
	if err := id.create(func(ev *cmEvent) { l.handle(id.ch, ev) }); err != nil {
		return bound, err
	}
	defer func() {
		if err != nil {
			id.destroy()
		}
	}()
	if err := l.bind(id, ap); err != nil {
		return bound, err
	}
	bound = netip.AddrPortFrom(ap.Addr(), storedAddr(&id.c.route__addr__src_storage).Port())
	err = id.ch.call(func() error {
		rc, errno := C.x_rdma_listen(id.c, maxBacklog)
		return cmErr(rc, errno)
	})
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return bound, fmt.Errorf("listen on RDMA address %s: %w; iWARP needs the TCP port too, and `ss -tlnp` shows who has it", bound, err)
	case err != nil:
		return bound, fmt.Errorf("listen on RDMA address %s: %w", bound, err)
	}
	l.ids = append(l.ids, id)
	return bound, nil
}

func (l *listener) bind(id *cmID, ap netip.AddrPort) error {
	// Without this even a specific IPv6 address takes its port from the IPv4 wildcard.
	if err := setOption(id, C.RDMA_OPTION_ID_AFONLY, int32(1)); err != nil {
		return fmt.Errorf("listen on one IP version: %w", err)
	}
	if err := id.setTOS(l.opt.Path.TOS); err != nil {
		return err
	}
	switch err := id.bind(ap); {
	case portTaken(ap, err):
		return fmt.Errorf("bind RDMA port %d: %w; `rdma resource show cm_id` shows by whom", ap.Port(), syscall.EADDRINUSE)
	case errors.Is(err, syscall.EACCES) && ap.Port() != 0 && ap.Port() < 1024:
		return fmt.Errorf("bind RDMA port %d: %w; use a port from 1024 up", ap.Port(), err)
	case errors.Is(err, syscall.EAFNOSUPPORT) && ap.Addr().IsUnspecified():
		return fmt.Errorf("bind RDMA address %s: %w", ap, err)
	case err != nil:
		return noDevice("has the address "+ap.Addr().String(), err)
	case ap.Addr().IsUnspecified():
		return nil
	}
	got := describe(id.c.verbs.device)
	if want := l.opt.Path.Device; want != "" && got.name != want {
		return fmt.Errorf("%w named %q has the address %s: it belongs to %s", verbs.ErrNoDevice, want, ap.Addr(), got.name)
	}
	// Binding takes no TCP port yet; listening would.
	if got.iwarp && l.opt.BesideTCP {
		return ownPortError(got.name)
	}
	return checkCredentialsOn(id.c.verbs)
}

// portTaken interprets a failure to bind. When either party to a clash is a wildcard, the kernel
// says EADDRNOTAVAIL, as it does for an address that the host lacks.
func portTaken(ap netip.AddrPort, err error) bool {
	if !errors.Is(err, syscall.EADDRNOTAVAIL) || ap.Port() == 0 {
		return errors.Is(err, syscall.EADDRINUSE)
	}
	var id cmID
	if id.create(func(*cmEvent) {}) != nil {
		return false
	}
	defer id.destroy()
	return id.bind(netip.AddrPortFrom(ap.Addr(), 0)) == nil
}
