//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"bytes"
	"fmt"
	"net/netip"
	"sync"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// A cmID is an rdma_cm_id, the connection manager's counterpart of a socket. It is part of a listener
// or an endpoint.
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
	err := id.createOnCurrent(handle)
	if isChannelLost(err) {
		return id.createOnCurrent(handle)
	}
	return err
}

func (id *cmID) createOnCurrent(handle func(*cmEvent)) error {
	ch, err := holdChannel()
	if err != nil {
		return err
	}
	defer ch.release()
	var c *C.struct_rdma_cm_id
	err = ch.call(func() error {
		rc, errno := C.x_rdma_create_id(ch.c, &c, nil, C.RDMA_PS_TCP) //nolint:gocritic // it objects to the pointer check that cgo generates
		if rc == 0 {
			id.adopt(ch, c, handle)
		}
		return cmErr(rc, errno)
	})
	if isChannelLost(err) {
		ch.abandon()
	}
	if err != nil {
		return fmt.Errorf("create an RDMA connection id: %w", err)
	}
	return nil
}

// adopt takes over an id of the library. It must run on the reader or within channel.call, so that the
// channel cannot close without knowing of the id.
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
	if isChannelLost(id.free()) {
		id.ch.abandon()
	}
	id.ch.release()
}

func (id *cmID) free() error {
	return id.ch.call(func() error {
		rc, errno := C.x_rdma_destroy_id(id.c)
		return cmErr(rc, errno)
	})
}

// bareRejection is the private data of a rejection that gives no reason. An empty one would look like
// a closed port on iWARP, and on any device where another address has a listener on the same port.
const bareRejection = "no reason (xprt)"

// unpadded returns private data without the zeros that a transport may have added.
func unpadded(data []byte) string { return string(bytes.TrimRight(data, "\x00")) }

func (id *cmID) reject(data []byte) error {
	if unpadded(data) == "" {
		data = []byte(bareRejection)
	}
	var buf [verbs.MaxRejectData]byte
	n := copy(buf[:], data)
	return id.ch.call(func() error {
		rc, errno := C.x_rdma_reject(id.c, unsafe.Pointer(&buf), C.uint8_t(n)) //nolint:gocritic // it objects to the pointer check that cgo generates
		return cmErr(rc, errno)
	})
}

// disconnect ignores errors, since it fails only if the connection has ended already.
func (id *cmID) disconnect() {
	_ = id.ch.call(func() error {
		rc, errno := C.x_rdma_disconnect(id.c)
		return cmErr(rc, errno)
	})
}

func (id *cmID) bind(ap netip.AddrPort) error {
	sa, err := newSockaddr(ap)
	if err != nil {
		return err
	}
	err = id.ch.call(func() error {
		rc, errno := C.x_rdma_bind_addr(id.c, sa.c())
		return cmErr(rc, errno)
	})
	// The kernel has found a device for the address, and librdmacm takes a GUID of 0 to mean none.
	if err == nil && id.c.verbs == nil && !ap.Addr().IsUnspecified() {
		return errNoGUID
	}
	return err
}

// deviceName returns the name of the device that the id is bound to, if any.
func (id *cmID) deviceName() string {
	if id.c.verbs == nil {
		return ""
	}
	return C.GoString(&id.c.verbs.device.name[0])
}

func setOption[T uint8 | int32](id *cmID, option C.int, value T) error {
	return id.ch.call(func() error {
		rc, errno := C.x_rdma_set_option(id.c, C.RDMA_OPTION_ID, option, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))) //nolint:gocritic // it objects to the pointer check that cgo generates
		return cmErr(rc, errno)
	})
}

func (id *cmID) setTOS(tos uint8) error {
	if tos == 0 {
		return nil
	}
	if err := setOption(id, C.RDMA_OPTION_ID_TOS, tos); err != nil {
		return fmt.Errorf("set the type of service to %d: %w", tos, err)
	}
	return nil
}
