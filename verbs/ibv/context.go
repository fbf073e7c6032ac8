//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"unsafe"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A deviceContext is an open device, with the reader of its asynchronous events. The reader handles
// an event before acknowledging it, and destroying an object waits for that, so the event's object
// stays valid throughout.
type deviceContext struct {
	c       *C.struct_ibv_context
	spacer  *C.struct_ibv_cq // nil on most devices
	events  *eventFile
	closing atomic.Bool
	done    chan struct{} // closed when the reader has ended
}

// spacerEntries makes a ring of 1 MiB on siw. As a context's first, it covers the bad offset of 576 KiB.
const spacerEntries = 1 << 15

// hold returns the device's context for a new object, which calls release once it is destroyed.
func (d *device) hold() (*C.struct_ibv_context, error) {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.isGone() {
		return nil, d.goneErr
	}
	if d.users == 0 {
		if err := d.openLocked(); err != nil {
			return nil, err
		}
	}
	d.users++
	return d.context.c, nil
}

func (d *device) openLocked() error {
	var c *C.struct_ibv_context
	var found bool
	var errno error
	err := withAdapters(func(present map[deviceKey]*C.struct_ibv_device) {
		if found = present[d.key] != nil; found {
			c, errno = C.x_ibv_open_device(present[d.key])
		}
	})
	switch {
	case err != nil:
		return d.failure("list the devices", err)
	case !found:
		d.fail()
		return d.goneErr
	case c == nil:
		return d.failure("open the device", errno)
	}
	ctx, event := &deviceContext{c: c, done: make(chan struct{})}, new(C.struct_ibv_async_event)
	ctx.events, err = newEventFile(int(c.async_fd), func() error {
		rc, errno := C.x_ibv_get_async_event(c, event)
		return cmErr(rc, errno)
	})
	if err != nil {
		C.x_ibv_close_device(c)
		return err
	}
	if d.badOffset {
		ctx.spacer = C.x_ibv_create_cq(c, spacerEntries, nil, nil, 0) // without it, dozens of queues still work
	}
	d.context = ctx
	go func() {
		defer close(ctx.done)
		for ctx.events.next() == nil {
			d.dispatch(event)
			C.x_ibv_ack_async_event(event)
		}
		if !ctx.closing.Load() {
			d.fail()
		}
	}()
	return nil
}

func (d *device) release() {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.users--; d.users > 0 {
		return
	}
	d.context.closing.Store(true)
	d.context.events.close()
	<-d.context.done
	if d.context.spacer != nil {
		C.x_ibv_destroy_cq(d.context.spacer)
	}
	C.x_ibv_close_device(d.context.c)
	d.context = nil
}

func (d *device) dispatch(event *C.struct_ibv_async_event) {
	switch event.event_type {
	case C.IBV_EVENT_DEVICE_FATAL:
		d.fail()
	case C.IBV_EVENT_CQ_ERR:
		d.overrun((*C.struct_ibv_cq)(unsafe.Pointer(event.element__qp)))
	case C.IBV_EVENT_SRQ_ERR:
		d.failSRQ((*C.struct_ibv_srq)(unsafe.Pointer(event.element__qp)))
	case C.IBV_EVENT_QP_FATAL, C.IBV_EVENT_QP_REQ_ERR, C.IBV_EVENT_QP_ACCESS_ERR:
		d.findQP(event.element__qp).notify(verbs.EventQPError)
	case C.IBV_EVENT_QP_LAST_WQE_REACHED:
		d.findQP(event.element__qp).notify(verbs.EventLastWQE)
	case C.IBV_EVENT_COMM_EST:
		if q := d.findQP(event.element__qp); q != nil && q.endpoint != nil {
			q.endpoint.dataArrived()
		}
	}
}

func (d *device) findQP(c *C.struct_ibv_qp) *qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.qps[c]
}

// overrun fails a CQ and tells its queue pairs, which not every device does.
func (d *device) overrun(c *C.struct_ibv_cq) {
	d.mu.Lock()
	defer d.mu.Unlock()
	broken := d.cqs[c]
	if broken == nil || !broken.fail(verbs.ErrOverrun) {
		return
	}
	for _, q := range d.qps {
		if q.cq == broken {
			q.notify(verbs.EventQPError)
		}
	}
}
