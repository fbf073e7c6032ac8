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

	"github.com/goxprt/xprt/verbs"
)

// maxBacklog is the kernel's default ceiling. The kernel drops requests past its backlog without a
// word, so it always gets the most, and the listener rejects those past its own.
const maxBacklog = 1024

type listener struct {
	opt   verbs.ListenOptions
	addr  netip.AddrPort
	ids   []*cmID       // one for each IP version served
	watch *addressWatch // nil for a wildcard

	mu      sync.Mutex // taken after an id's
	changed sync.Cond
	waiting []*endpoint
	err     error // final
}

func newListener(opt verbs.ListenOptions) *listener {
	if opt.Backlog <= 0 {
		opt.Backlog = maxBacklog
	}
	l := &listener{opt: opt}
	l.changed.L = &l.mu
	return l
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
	defer control.enter().leave()
	for _, id := range l.ids {
		id.destroy()
	}
	return nil
}
