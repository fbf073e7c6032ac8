//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

// A deviceKey identifies an adapter until it is removed: the kernel gives it a new index when it
// returns. Before rdma-core 30 there is no index, and the name stands in for it.
type deviceKey struct {
	index int
	name  string
	guid  uint64
}

func keyOf(c *C.struct_ibv_device) deviceKey {
	key := deviceKey{index: int(C.xprt_device_index(c)), guid: uint64(C.x_ibv_get_device_guid(c))}
	if key.index < 0 {
		key.name = C.GoString(&c.name[0])
	}
	return key
}

// devices holds the adapters that connections have used and that are not known to be gone.
var devices = struct {
	mu    sync.Mutex
	known map[deviceKey]*device
}{known: map[deviceKey]*device{}}

// A device is an adapter that connections use. While it has objects it keeps a context of its own
// open, rather than use librdmacm's. That one may be closed at any time once the adapter is removed,
// and other users of librdmacm in the process may read its asynchronous events.
type device struct {
	key   deviceKey
	attr  verbs.DeviceAttr // without Windows
	iwarp bool
	traits

	port       localPort // the port of its first connection, on which probeWindows runs
	maxMessage int
	windows    probeResult
	maxInline  atomic.Int64  // the largest inline size that the device has not refused
	vector     atomic.Uint32 // counts CQs, to spread them over the completion vectors

	gone    chan struct{} // closed when the adapter is removed or fails
	goneErr error

	opening sync.Mutex // guards users and context; taken before mu
	users   int
	context *deviceContext

	mu   sync.Mutex
	qps  map[*C.struct_ibv_qp]*qp
	cqs  map[*C.struct_ibv_cq]*cq
	srqs map[*C.struct_ibv_srq]*srq
}

// deviceOf returns the device that an id is bound to.
func deviceOf(id *C.struct_rdma_cm_id) (*device, error) {
	if id.verbs == nil {
		return nil, noDevice("serves the connection", syscall.ENODEV)
	}
	key := keyOf(id.verbs.device)
	devices.mu.Lock()
	d, known := devices.known[key]
	var err error
	if !known {
		if d, err = newDevice(key, id); err == nil {
			devices.known[key] = d
		}
	}
	devices.mu.Unlock()
	if !known {
		forgetRemoved()
	}
	if err != nil {
		return nil, err
	}
	return d, d.checkCredentials(d.attr.Name)
}

func newDevice(key deviceKey, id *C.struct_rdma_cm_id) (*device, error) {
	name := C.GoString(&id.verbs.device.name[0])
	d := &device{
		key:     key,
		iwarp:   id.verbs.device.transport_type == C.IBV_TRANSPORT_IWARP,
		gone:    make(chan struct{}),
		goneErr: fmt.Errorf("%w: %s was removed or has failed", verbs.ErrDeviceGone, name),
		qps:     map[*C.struct_ibv_qp]*qp{},
		cqs:     map[*C.struct_ibv_cq]*cq{},
		srqs:    map[*C.struct_ibv_srq]*srq{},
	}
	var a C.struct_ibv_device_attr
	if err := verbsErr(C.x_ibv_query_device(id.verbs, &a)); err != nil {
		return nil, fmt.Errorf("%w: query: %w", d.goneErr, err)
	}
	d.traits = traitsOf(uint32(a.vendor_id), d.iwarp)
	d.attr = verbs.DeviceAttr{
		Name:    name,
		MaxQPWR: int(a.max_qp_wr),
		MaxCQE:  int(a.max_cqe),
		Pinned:  true,
		LastWQE: d.lastWQE,
		// siw and erdma flush a late post only for the kernel's own QPs, and irdma not reliably.
		NoLateFlush:     d.iwarp || d.strandsLatePosts,
		PinnedQueues:    !d.pagedQueues,
		LooseWindows:    d.softRoCE,
		InKernel:        d.inKernel,
		DatagramConnect: !d.iwarp,
		// To librdmacm a depth of 255 means "choose for me".
		MaxReadDepth: int(min(a.max_qp_rd_atom, a.max_qp_init_rd_atom, math.MaxUint8-1)),
	}
	if a.max_srq > 0 {
		d.attr.MaxSRQWR = int(a.max_srq_wr)
		if d.srqBelowLimit {
			d.attr.MaxSRQWR--
		}
	}
	d.maxInline.Store(inlineCeiling)
	d.vector.Store(rand.Uint32()) //nolint:gosec // only so that processes do not all start on the same one
	d.port = localPort{uint8(id.port_num), id.route__addr__addr__ibaddr__sgid}
	d.maxMessage = math.MaxInt32
	// Older versions of Soft-RoCE state a limit of 8 MiB, which later ones correct to 2 GiB.
	if most := C.xprt_query_port(id.verbs, id.port_num).max_message; most > 0 && !d.softRoCE {
		d.maxMessage = int(min(most, math.MaxInt32))
	}
	return d, nil
}

func (d *device) Attr() verbs.DeviceAttr {
	attr := d.attr
	attr.Windows = d.windows.get(time.Now(), d.probeWindows)
	return attr
}

// forgetRemoved finds removals that raised no event. Software devices announce theirs only to
// connections and bound listeners, and there may have been none.
func forgetRemoved() {
	var removed []*device
	devices.mu.Lock()
	_ = withAdapters(func(present map[deviceKey]*C.struct_ibv_device) {
		for key, d := range devices.known {
			if present[key] == nil {
				removed = append(removed, d)
			}
		}
	})
	devices.mu.Unlock()
	for _, d := range removed {
		d.fail()
	}
}

// deviceRemoved handles the connection manager's removal event. cmContext is librdmacm's context for
// the adapter.
func deviceRemoved(cmContext *C.struct_ibv_context) {
	devices.mu.Lock()
	d := devices.known[keyOf(cmContext.device)]
	devices.mu.Unlock()
	if d != nil {
		d.fail()
	}
	// The kernel takes hardware away from a process, but waits for the process to let go of a software
	// device, and librdmacm never closes its last one. Until then the device could not be added again.
	// The descriptors are replaced, not closed, since the library may yet close them.
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_ = unix.Dup3(null, int(cmContext.cmd_fd), unix.O_CLOEXEC)
		_ = unix.Dup3(null, int(cmContext.async_fd), unix.O_CLOEXEC)
		_ = unix.Close(null)
	}
}

// fail tells everything on the device that it is gone.
func (d *device) fail() {
	devices.mu.Lock()
	if devices.known[d.key] == d {
		delete(devices.known, d.key)
	}
	devices.mu.Unlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isGone() {
		return
	}
	close(d.gone)
	for _, c := range d.cqs {
		c.fail(d.goneErr)
	}
	for _, q := range d.qps {
		q.notify(verbs.EventDeviceGone)
	}
}

func (d *device) isGone() bool {
	select {
	case <-d.gone:
		return true
	default:
		return false
	}
}

// meansRemoval reports whether errno says that the kernel has removed the adapter. If the driver
// returns EIO for other failures too, only the removal event counts.
func (d *device) meansRemoval(errno error) bool {
	return d.isGone() || (errors.Is(errno, syscall.EIO) && !d.ambiguousEIO)
}

// failure describes a failed call.
func (d *device) failure(op string, errno error) error {
	if d.meansRemoval(errno) {
		return fmt.Errorf("%s: %w", op, d.goneErr)
	}
	return fmt.Errorf("%s on %s: %w", op, d.attr.Name, withCgroupAdvice(cause(errno)))
}

// destroyed interprets the result of destroying an object. After EIO the kernel has done it already.
func (d *device) destroyed(what string, rc C.int) error {
	err := verbsErr(rc)
	if err == nil || errors.Is(err, syscall.EIO) {
		return nil
	}
	return fmt.Errorf("close %s on %s: %w; close what uses it first", what, d.attr.Name, err)
}

// A deviceContext is an open device, with the reader of its asynchronous events. The reader handles
// an event before acknowledging it, and destroying an object waits for that, so the event's object
// stays valid throughout.
type deviceContext struct {
	c       *C.struct_ibv_context
	spacer  *C.struct_ibv_cq // an unused CQ that works around badOffset; nil on other devices
	events  *eventFile
	closing atomic.Bool
	done    chan struct{} // closed when the reader has ended
}

// spacerEntries makes a ring of 1 MiB on siw. As the first ring of a context, it covers the bad
// offset, which is at 576 KiB.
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

// overrun fails a CQ and tells its queue pairs, because not every device does that itself.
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
