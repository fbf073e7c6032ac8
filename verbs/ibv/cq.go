//go:build linux && cgo

package ibv

/*
#cgo noescape xprt_take_notification
#cgo nocallback xprt_take_notification
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

type cq struct {
	dev     *device
	channel *C.struct_ibv_comp_channel
	events  *eventFile
	qps     atomic.Int32
	err     atomic.Pointer[error] // set once, except that Close replaces it

	// Close may end a Wait whose goroutine is about to poll again, so using c takes a read lock.
	mu sync.RWMutex
	c  *C.struct_ibv_cq // nil once closed
}

func (d *device) CreateCQ(size int) (verbs.CQ, error) {
	if size < 1 || size > d.attr.MaxCQE {
		return nil, fmt.Errorf("a completion queue of %d entries: %s allows 1 to %d", size, d.attr.Name, d.attr.MaxCQE)
	}
	defer control.acquire().release()
	context, err := d.hold()
	if err != nil {
		return nil, err
	}
	c := &cq{dev: d}
	if err := c.open(context, size); err != nil {
		c.free()
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cqs[c.c] = c
	if d.isGone() {
		c.fail(d.goneErr)
	}
	return c, nil
}

func (c *cq) open(context *C.struct_ibv_context, size int) (err error) {
	if c.channel, err = C.x_ibv_create_comp_channel(context); c.channel == nil {
		return c.dev.failure("create a completion channel", err)
	}
	c.events, err = newEventFile(int(c.channel.fd), func() error { return verbsErr(C.xprt_take_notification(c.channel)) })
	if err != nil {
		return err
	}
	// Each vector is an interrupt of its own, which the kernel steers to its own processor.
	vector := c.dev.vector.Inc() % uint32(max(context.num_comp_vectors, 1))
	c.c, err = C.x_ibv_create_cq(context, C.int(size), nil, c.channel, C.int(vector))
	if c.c == nil {
		c.events.close()
		return c.dev.queueFailure("create a completion queue", err)
	}
	return nil
}

// free releases everything except the queue itself and its eventFile.
func (c *cq) free() {
	// The library keeps the channel if the kernel, having taken the adapter away, refused to destroy the queue.
	if c.channel != nil && C.x_ibv_destroy_comp_channel(c.channel) != 0 {
		_ = unix.Close(int(c.channel.fd))
	}
	c.dev.release()
}

// fail ends Wait, and reports whether err is the queue's first error.
func (c *cq) fail(err error) bool {
	first := c.err.CompareAndSwap(nil, &err)
	c.events.interrupt()
	return first
}

func (c *cq) failed() error {
	if err := c.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *cq) Poll(wcs []verbs.WC) (int, error) {
	var polled C.struct_xprt_polled
	c.mu.RLock()
	if c.err.Load() == nil {
		polled = C.xprt_poll(ref(c.c), (*C.struct_xprt_wc)(unsafe.Pointer(unsafe.SliceData(wcs))), C.size_t(len(wcs)))
	}
	if polled.count < 0 {
		c.dev.overrun(c.c)
	}
	c.mu.RUnlock()
	if polled.count <= 0 {
		return 0, c.failed()
	}
	if polled.failures != 0 {
		translateFailures(wcs[:polled.count])
	}
	return int(polled.count), nil
}

func translateFailures(wcs []verbs.WC) {
	for i := range wcs {
		if wcs[i].Status != C.IBV_WC_SUCCESS {
			wcs[i].Status = status(uint8(wcs[i].Status))
		}
	}
}

// Poll lets C write into a []verbs.WC. This compiles only while the two layouts agree.
func _() {
	var (
		g    verbs.WC
		c    C.struct_xprt_wc
		zero [1]struct{}
	)
	_ = zero[unsafe.Sizeof(g)^unsafe.Sizeof(c)]
	_ = zero[unsafe.Offsetof(g.ID)^unsafe.Offsetof(c.id)]
	_ = zero[unsafe.Offsetof(g.QP)^unsafe.Offsetof(c.qp)]
	_ = zero[unsafe.Offsetof(g.Len)^unsafe.Offsetof(c.len)]
	_ = zero[unsafe.Offsetof(g.Vendor)^unsafe.Offsetof(c.vendor)]
	_ = zero[unsafe.Offsetof(g.Status)^unsafe.Offsetof(c.status)]
	_ = zero[verbs.StatusOK^C.IBV_WC_SUCCESS]
}

func status(failure uint8) verbs.Status {
	switch failure {
	case C.IBV_WC_WR_FLUSH_ERR:
		return verbs.StatusFlushed
	case C.IBV_WC_LOC_LEN_ERR:
		return verbs.StatusLocalLength
	case C.IBV_WC_LOC_PROT_ERR, C.IBV_WC_LOC_ACCESS_ERR:
		return verbs.StatusLocalProtection
	case C.IBV_WC_MW_BIND_ERR:
		return verbs.StatusBindError
	case C.IBV_WC_REM_INV_REQ_ERR, C.IBV_WC_REM_OP_ERR:
		return verbs.StatusRemoteInvalid
	case C.IBV_WC_REM_ACCESS_ERR:
		return verbs.StatusRemoteAccess
	case C.IBV_WC_RNR_RETRY_EXC_ERR:
		return verbs.StatusRNRExceeded
	case C.IBV_WC_RETRY_EXC_ERR:
		return verbs.StatusRetryExceeded
	}
	return verbs.StatusOther
}

func (c *cq) Arm() error {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if err := c.failed(); err != nil {
		return err
	}
	if err := verbsErr(C.xprt_arm(ref(c.c))); err != nil {
		return c.dev.failure("arm a completion queue", err)
	}
	return nil
}

func (c *cq) Wait() error {
	if c.events.next() != nil && c.failed() == nil {
		// This package did not end the wait, so the kernel has revoked the descriptor.
		c.dev.fail()
	}
	return c.failed()
}

func (c *cq) Close() error {
	if c.qps.Load() > 0 {
		return errors.New("close a completion queue: a queue pair still uses it")
	}
	defer control.acquire().release()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.c == nil {
		return nil
	}
	closed := verbs.ErrClosed
	c.err.Store(&closed)
	c.events.close()
	c.dev.mu.Lock()
	delete(c.dev.cqs, c.c)
	c.dev.mu.Unlock()
	if err := c.dev.destroyed("a completion queue", C.x_ibv_destroy_cq(c.c)); err != nil {
		return err
	}
	c.c = nil
	c.free()
	return nil
}
