//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// A pd is a protection domain. Its C handle, like an mr's, is nil once it is closed.
type pd struct {
	dev     *device
	context *C.struct_ibv_context
	c       *C.struct_ibv_pd
	channel *channel // held so that it is not reopened for each reconnect
	windows windowTable
}

func (d *device) AllocPD() (verbs.PD, error) {
	defer control.acquire().release()
	context, err := d.hold()
	if err != nil {
		return nil, err
	}
	ch, err := holdChannel()
	if err != nil {
		d.release()
		return nil, err
	}
	c, errno := C.x_ibv_alloc_pd(context)
	if c == nil {
		ch.release()
		d.release()
		return nil, d.failure("allocate a protection domain", errno)
	}
	return &pd{dev: d, context: context, c: c, channel: ch}, nil
}

// hold is device.hold for an object of the domain.
func (p *pd) hold() error {
	if p.c == nil {
		return verbs.ErrClosed
	}
	_, err := p.dev.hold()
	return err
}

func (p *pd) Close() error {
	defer control.acquire().release()
	if p.c == nil {
		return nil
	}
	if err := p.dev.destroyed("a protection domain", C.x_ibv_dealloc_pd(p.c)); err != nil {
		return err
	}
	p.c = nil
	p.channel.release()
	p.dev.release()
	return nil
}

type mr struct {
	dev        *device
	c          *C.struct_ibv_mr
	buf        []byte
	lkey, rkey uint32
}

func (p *pd) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	if len(buf) == 0 {
		return nil, errors.New("register memory: the buffer is empty")
	}
	defer control.acquire().release()
	if err := p.hold(); err != nil {
		return nil, err
	}
	if p.dev.iwarp && access&verbs.AccessReadTarget != 0 {
		access |= verbs.AccessRemoteWrite
	}
	m := &mr{dev: p.dev, buf: buf}
	var errno error
	if m.c, errno = C.xprt_register(p.c, address(buf), C.size_t(len(buf)), C.int(regionFlags(access))); m.c == nil {
		p.dev.release()
		if errors.Is(errno, syscall.ENOMEM) || errors.Is(errno, syscall.EPERM) {
			return nil, lockLimitError(len(buf))
		}
		return nil, p.dev.failure("register memory", errno)
	}
	m.lkey, m.rkey = uint32(m.c.lkey), uint32(m.c.rkey)
	return m, nil
}

// address returns the address of buf. That is stable for every buffer that this package sees: what is
// passed to an interface's method is not on a stack, and the heap does not move.
func address(buf []byte) C.uint64_t {
	return C.uint64_t(uintptr(unsafe.Pointer(unsafe.SliceData(buf))))
}

// regionFlags asks for relaxed ordering on the bus, unless a peer may write to the region. In other
// regions only a completion announces data, and a completion never overtakes its data.
func regionFlags(access verbs.Access) C.uint {
	flags := accessFlags(access)
	if access&(verbs.AccessRemoteWrite|verbs.AccessBind) == 0 {
		flags |= C.IBV_ACCESS_RELAXED_ORDERING
	}
	return flags
}

func accessFlags(access verbs.Access) (flags C.uint) {
	if access&verbs.AccessLocalWrite != 0 {
		flags |= C.IBV_ACCESS_LOCAL_WRITE
	}
	if access&verbs.AccessRemoteWrite != 0 {
		flags |= C.IBV_ACCESS_REMOTE_WRITE
	}
	if access&verbs.AccessRemoteRead != 0 {
		flags |= C.IBV_ACCESS_REMOTE_READ
	}
	if access&verbs.AccessBind != 0 {
		flags |= C.IBV_ACCESS_MW_BIND
	}
	return flags
}

func (m *mr) Bytes() []byte { return m.buf }
func (m *mr) Addr() uint64  { return uint64(address(m.buf)) }
func (m *mr) LKey() uint32  { return m.lkey }
func (m *mr) RKey() uint32  { return m.rkey }

func (m *mr) Close() error {
	defer control.acquire().release()
	if m.c == nil {
		return nil
	}
	if err := m.dev.destroyed("a memory region", C.x_ibv_dereg_mr(m.c)); err != nil {
		return err
	}
	m.c = nil
	m.dev.release()
	return nil
}
