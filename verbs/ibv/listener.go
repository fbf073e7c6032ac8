//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

// maxBacklog is the kernel's default ceiling. The kernel silently drops requests beyond its backlog,
// so it is always given the maximum, and the listener itself rejects those beyond opt.Backlog.
const maxBacklog = 1024

type listener struct {
	opt   verbs.ListenOptions
	addr  netip.AddrPort
	ids   []*cmID       // one for each IP version served
	watch *addressWatch // nil for a wildcard

	mu      sync.Mutex // taken after an id's
	changed sync.Cond
	waiting []*endpoint
	err     error // ends Next, once set
}

func newListener(opt verbs.ListenOptions) *listener {
	if opt.Backlog <= 0 {
		opt.Backlog = maxBacklog
	}
	l := &listener{opt: opt}
	l.changed.L = &l.mu
	return l
}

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
	// Listening on a wildcard opens no device, so it would succeed even if none were usable.
	return checkAnyUsable(adapters)
}

func ownPortError(device string) error {
	return fmt.Errorf("%w, and %s is an iWARP device; for RDMA listen on an rdma:// address, with a tcp:// one on another port",
		verbs.ErrNeedsOwnPort, device)
}

func (l *listener) start(ap netip.AddrPort) (err error) {
	defer control.acquire().release()
	switch ap.Addr() {
	case netip.IPv6Unspecified():
		l.addr, err = l.listenOnBothVersions(ap.Port())
	case netip.IPv4Unspecified():
		l.addr, err = l.listenOn(ap)
	default:
		// Watch before binding, so that no removal of the address is missed. A sandbox may forbid the
		// watch's socket, and the listener then does without.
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

// listenOnBothVersions listens with one id for IPv4 and one for IPv6, because on iWARP an id serves
// only its own version.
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

// portTaken reports whether a bind failed because the port is in use. If either user of the port is a
// wildcard the kernel says EADDRNOTAVAIL, as it does for an address that the host lacks. Binding the
// same address to any port tells the two apart.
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

func (l *listener) handle(ch *channel, ev *cmEvent) {
	switch ev.kind {
	case C.RDMA_CM_EVENT_CONNECT_REQUEST:
		l.admit(ch, ev)
	case C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		l.fail(verbs.ErrDeviceGone)
	case eventChannelLost:
		l.fail(errChannelLost)
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		// After a failover of a bond, the address may belong to another device.
		l.fail(fmt.Errorf("%w: the interface changed beneath the listener", verbs.ErrDeviceGone))
	}
}

// admit queues a request for Next. If it leaves ev.request set, the channel rejects the request.
func (l *listener) admit(ch *channel, ev *cmEvent) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil || len(l.waiting) >= l.opt.Backlog {
		return
	}
	c, path := ev.request, l.opt.Path
	dev, err := deviceOf(c)
	if errors.Is(err, errPostsRefused) { // listening again tells whether another device is left
		l.failLocked(errChannelLost)
	}
	if err != nil || (path.Device != "" && path.Device != dev.attr.Name) {
		return
	}
	e := &endpoint{
		dev: dev, path: path, passive: true, request: dev.limitDepths(dev.depths.request(ev.params)),
		local: storedAddr(&c.route__addr__src_storage), remote: storedAddr(&c.route__addr__dst_storage),
	}
	e.id.adopt(ch, c, e.handle)
	ev.request = nil
	l.waiting = append(l.waiting, e)
	l.changed.Signal()
}

func (l *listener) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failLocked(err)
}

func (l *listener) failLocked(err error) {
	if l.err == nil {
		l.err = err
	}
	l.changed.Broadcast()
}

func (l *listener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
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
	l.mu.Lock()
	l.err = verbs.ErrClosed
	l.changed.Broadcast()
	waiting := l.waiting
	l.waiting = nil
	l.mu.Unlock()
	l.watch.close()
	for _, e := range waiting {
		_ = e.Close()
	}
	defer control.acquire().release()
	for _, id := range l.ids {
		id.destroy()
	}
	return nil
}
