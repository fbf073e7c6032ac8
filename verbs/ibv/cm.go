//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// A channel carries the connection manager's events for all ids, and lives as long as any id or
// protection domain.
//
// Its reader handles an event before acknowledging it. Destroying an id waits for that, so the id
// of an event stays valid throughout, and its address cannot pass to another id.
type channel struct {
	c      *C.struct_rdma_event_channel
	events *eventFile
	event  *C.struct_rdma_cm_event // just fetched
	done   chan struct{}           // closed when the reader has ended

	// Guarded by channels.mu.
	users int
	ids   map[*C.struct_rdma_cm_id]*cmID
}

var channels struct {
	mu      sync.Mutex
	current *channel
}

func holdChannel() (*channel, error) {
	channels.mu.Lock()
	defer channels.mu.Unlock()
	if channels.current == nil {
		ch, err := openChannel()
		if err != nil {
			return nil, err
		}
		channels.current = ch
	}
	channels.current.users++
	return channels.current, nil
}

func openChannel() (*channel, error) {
	c, errno := C.x_rdma_create_event_channel()
	if c == nil {
		if outOfResources(errno) {
			return nil, fmt.Errorf("open the RDMA connection manager: %w", errno)
		}
		return nil, whyUnusable(errno)
	}
	ch := &channel{c: c, done: make(chan struct{}), ids: map[*C.struct_rdma_cm_id]*cmID{}}
	event := new(*C.struct_rdma_cm_event)
	var err error
	ch.events, err = newEventFile(int(c.fd), func() error {
		rc, errno := C.x_rdma_get_cm_event(c, event)
		ch.event = *event
		return cmErr(rc, errno)
	})
	if err != nil {
		C.x_rdma_destroy_event_channel(c)
		return nil, err
	}
	go ch.read()
	return ch, nil
}

func (ch *channel) release() {
	channels.mu.Lock()
	ch.users--
	last := ch.users == 0
	if last {
		channels.current = nil
	}
	channels.mu.Unlock()
	if last {
		ch.events.close()
		<-ch.done
		C.x_rdma_destroy_event_channel(ch.c)
	}
}

func (ch *channel) read() {
	defer close(ch.done)
	for {
		var errno syscall.Errno
		switch err := ch.events.next(); {
		case err == nil:
			ch.dispatch(ch.event)
		case errors.As(err, &errno):
			// The library is short of memory. The event is still queued.
			time.Sleep(10 * time.Millisecond)
		default:
			return
		}
	}
}

// A cmEvent is a copy of an event of the connection manager.
type cmEvent struct {
	kind    uint32
	status  int // a negative errno, or InfiniBand's positive reason for a rejection
	params  verbs.ConnParams
	request *C.struct_rdma_cm_id // the new id of a connection request
}

func (ch *channel) dispatch(c *C.struct_rdma_cm_event) {
	ev, target := cmEvent{kind: c.event, status: int(c.status), params: copyParams(&c.param__conn)}, c.id
	if ev.kind == C.RDMA_CM_EVENT_CONNECT_REQUEST {
		ev.request, target = c.id, c.listen_id
	}
	channels.mu.Lock()
	id := ch.ids[target]
	channels.mu.Unlock()
	if id != nil {
		id.deliver(&ev)
	}
	C.x_rdma_ack_cm_event(c)
	if ev.request != nil {
		_ = reject(ev.request, nil)
		C.x_rdma_destroy_id(ev.request)
	}
}

func copyParams(p *C.struct_rdma_conn_param) verbs.ConnParams {
	params := verbs.ConnParams{
		InitiatorDepth: uint8(p.initiator_depth),
		ResponderDepth: uint8(p.responder_resources),
		Retries:        uint8(p.retry_count),
		RNRRetries:     uint8(p.rnr_retry_count),
	}
	if p.private_data != nil {
		params.Data = C.GoBytes(p.private_data, C.int(p.private_data_len))
	}
	return params
}

// reject always sends some data: on iWARP nothing else tells a rejection from a closed port.
func reject(id *C.struct_rdma_cm_id, data []byte) error {
	var buf [verbs.MaxRejectData]byte
	n := max(copy(buf[:], data), 1)
	rc, errno := C.x_rdma_reject(id, unsafe.Pointer(&buf), C.uint8_t(n)) //nolint:gocritic // it objects to the pointer check that cgo generates
	return cmErr(rc, errno)
}

// A cmID is the connection manager's socket. It is part of a listener or an endpoint.
type cmID struct {
	c  *C.struct_rdma_cm_id
	ch *channel
	// handle runs on the channel's reader with mu held, and must not block. It clears ev.request if
	// it takes that id over; otherwise the request is rejected.
	handle func(ev *cmEvent)

	mu     sync.Mutex // also guards the state of an endpoint
	closed bool
}

func (id *cmID) create(handle func(*cmEvent)) error {
	ch, err := holdChannel()
	if err != nil {
		return err
	}
	var c *C.struct_rdma_cm_id
	if rc, errno := C.x_rdma_create_id(ch.c, &c, nil, C.RDMA_PS_TCP); rc != 0 { //nolint:gocritic // it objects to the pointer check that cgo generates
		ch.release()
		return fmt.Errorf("create an RDMA connection id: %w", cause(errno))
	}
	id.c, id.ch, id.handle = c, ch, handle
	channels.mu.Lock()
	defer channels.mu.Unlock()
	ch.ids[c] = id
	return nil
}

// adopt takes over the id of a connection request.
func (id *cmID) adopt(ch *channel, c *C.struct_rdma_cm_id, handle func(*cmEvent)) {
	id.c, id.ch, id.handle = c, ch, handle
	channels.mu.Lock()
	defer channels.mu.Unlock()
	ch.users++
	ch.ids[c] = id
}

func (id *cmID) deliver(ev *cmEvent) {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.closed {
		return
	}
	if ev.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL && id.c.verbs != nil {
		deviceRemoved(id.c.verbs)
	}
	id.handle(ev)
}

// destroy frees the id, disconnecting it if need be. It may be called again.
func (id *cmID) destroy() {
	id.mu.Lock()
	again := id.closed
	id.closed = true
	id.mu.Unlock()
	if again {
		return
	}
	channels.mu.Lock()
	delete(id.ch.ids, id.c)
	channels.mu.Unlock()
	C.x_rdma_destroy_id(id.c)
	id.ch.release()
}

func (id *cmID) bind(ap netip.AddrPort) error {
	sa, err := newSockaddr(ap)
	if err != nil {
		return err
	}
	rc, errno := C.x_rdma_bind_addr(id.c, sa.c())
	return cmErr(rc, errno)
}

// deviceName returns the name of the device that the id is bound to, if any.
func (id *cmID) deviceName() string {
	if id.c.verbs == nil {
		return ""
	}
	return C.GoString(&id.c.verbs.device.name[0])
}

func setOption[T uint8 | int32](id *C.struct_rdma_cm_id, option C.int, value T) error {
	rc, errno := C.x_rdma_set_option(id, C.RDMA_OPTION_ID, option, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))) //nolint:gocritic // it objects to the pointer check that cgo generates
	return cmErr(rc, errno)
}

func (id *cmID) setTOS(tos uint8) error {
	if tos == 0 {
		return nil
	}
	if err := setOption(id.c, C.RDMA_OPTION_ID_TOS, tos); err != nil {
		return fmt.Errorf("set the type of service to %d: %w", tos, err)
	}
	return nil
}
