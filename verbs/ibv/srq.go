//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// Devices report the failure of an SRQ as catastrophic, and it never works again.
var errSRQFailed = fmt.Errorf("%w: it reports a fatal error of a shared receive queue", verbs.ErrDeviceGone)

type srq struct {
	dev    *device
	recv   recvQueue // its srq is nil once closed
	failed atomic.Bool
}

func (p *pd) CreateSRQ(depth int) (verbs.SRQ, error) {
	d := p.dev
	if depth < 1 || depth > d.attr.MaxSRQWR {
		return nil, fmt.Errorf("a shared receive queue of %d entries: %s allows 1 to %d", depth, d.attr.Name, d.attr.MaxSRQWR)
	}
	defer control.acquire().release()
	if err := p.hold(); err != nil {
		return nil, err
	}
	c, errno := C.x_ibv_create_srq(p.c, &C.struct_ibv_srq_init_attr{attr__max_wr: C.uint32_t(depth), attr__max_sge: 1}) //nolint:gocritic // it objects to the pointer check that cgo generates
	if c == nil {
		d.release()
		return nil, d.queueFailure("create a shared receive queue", errno)
	}
	s := &srq{dev: d}
	s.recv.open(d, p.context, nil, c, depth)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.srqs[c] = s
	return s, nil
}

func (s *srq) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if s.failed.Load() {
		return 0, errSRQFailed
	}
	return s.recv.post(wrs)
}

func (s *srq) Close() error {
	defer control.acquire().release()
	c := s.recv.srq
	if c == nil {
		return nil
	}
	if err := s.dev.destroyed("a shared receive queue", C.x_ibv_destroy_srq(c)); err != nil {
		return err
	}
	s.dev.mu.Lock()
	if s.dev.srqs[c] == s { // a new SRQ may have the address already
		delete(s.dev.srqs, c)
	}
	s.dev.mu.Unlock()
	s.recv.close()
	s.dev.release()
	return nil
}

// failSRQ handles the fatal error of an SRQ. It tells the SRQ's queue pairs that the device is gone,
// because they will get neither messages nor Last WQE Reached, and their owner must make new resources
// rather than use the SRQ again.
func (d *device) failSRQ(c *C.struct_ibv_srq) {
	d.mu.Lock()
	defer d.mu.Unlock()
	broken := d.srqs[c]
	if broken == nil {
		return
	}
	broken.failed.Store(true)
	for _, q := range d.qps {
		if q.srq == broken {
			q.notify(verbs.EventQPError)
			q.notify(verbs.EventDeviceGone)
		}
	}
}
