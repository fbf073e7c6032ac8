//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goxprt/xprt/verbs"
)

// probeTimeout is generous because only a device that loses a request reaches it.
const probeTimeout = 5 * time.Second

// probeRetry is the least time between probes that fail for want of resources.
const probeRetry = time.Second

// A probeResult caches what a probe found out about a device. A shortage in the process says nothing
// about the device, so after one the probe is repeated.
type probeResult struct {
	mu      sync.Mutex
	settled bool
	works   bool
	retryAt time.Time
}

func (r *probeResult) get(now time.Time, probe func() error) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.settled && !now.Before(r.retryAt) {
		err := probe()
		r.works = err == nil
		r.settled = !outOfResources(err)
		r.retryAt = now.Add(probeRetry)
	}
	return r.works
}

// A localPort is a port of a device, with one of its own GIDs.
type localPort struct {
	num uint8
	gid C.union_ibv_gid
}

// probeWindows binds and invalidates a window, twice, on a queue pair that is connected to itself. The
// device's capability flags cannot be trusted, because some libraries cannot post what their hardware
// supports. Nothing goes on the wire.
func (d *device) probeWindows() error {
	if d.iwarp {
		return errors.New("an iWARP queue pair runs nothing without a peer")
	}
	domain, err := d.AllocPD()
	if err != nil {
		return err
	}
	defer domain.Close()
	buf, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(buf) }()
	region, err := domain.Register(buf, verbs.AccessLocalWrite|verbs.AccessBind)
	if err != nil {
		return err
	}
	defer region.Close()
	win, err := domain.(*pd).AllocWindow()
	if err != nil {
		return err
	}
	defer win.Close()

	bind := &verbs.Bind{Window: win, Region: region, Access: verbs.AccessRemoteRead | verbs.AccessRemoteWrite}
	var wrs []verbs.SendWR
	for turn := range uint32(2) {
		key := win.RKey()&^0xff | (win.RKey()+turn+1)&0xff
		wrs = append(wrs,
			verbs.SendWR{Op: verbs.OpBind, Buf: buf, Bind: bind, RKey: key, Flags: verbs.SendSignaled},
			verbs.SendWR{Op: verbs.OpInvalidate, RKey: key, Flags: verbs.SendSignaled})
	}
	return d.runLoopback(domain, d.port, wrs)
}

// runLoopback runs signalled work requests on a new queue pair that is its own peer.
func (d *device) runLoopback(domain verbs.PD, port localPort, wrs []verbs.SendWR) error {
	queue, err := d.CreateCQ(len(wrs))
	if err != nil {
		return err
	}
	defer queue.Close()
	control.acquire()
	q, err := d.createQP(domain, verbs.QPConfig{CQ: queue, SendDepth: len(wrs), RecvDepth: 1}, nil)
	control.release()
	if err != nil {
		return err
	}
	defer q.Close()
	if err := q.connectToSelf(port); err != nil {
		return err
	}
	if _, err := q.PostSend(wrs); err != nil {
		return err
	}
	var wc [1]verbs.WC
	for left, deadline := len(wrs), time.Now().Add(probeTimeout); left > 0; {
		switch n, err := queue.Poll(wc[:]); {
		case err != nil:
			return err
		case n == 1 && wc[0].Status != verbs.StatusOK:
			return errors.New(wc[0].Status.String())
		case n == 1:
			left--
		case time.Now().After(deadline):
			return os.ErrDeadlineExceeded
		default:
			time.Sleep(100 * time.Microsecond)
		}
	}
	return nil
}

func (q *qp) connectToSelf(port localPort) error {
	defer control.acquire().release()
	index, err := port.gidIndex(q.c.context)
	if err != nil {
		return err
	}
	lid := C.xprt_query_port(q.c.context, C.uint8_t(port.num)).lid // 0 on Ethernet
	attr := C.struct_ibv_qp_attr{
		port_num: C.uint8_t(port.num), path_mtu: C.IBV_MTU_256, dest_qp_num: C.uint32_t(q.num),
		ah_attr__port_num: C.uint8_t(port.num), ah_attr__dlid: lid, ah_attr__is_global: 1,
		ah_attr__grh__dgid: port.gid, ah_attr__grh__sgid_index: C.uint8_t(index), ah_attr__grh__hop_limit: 1,
	}
	for _, step := range []struct {
		state uint32
		mask  C.int
	}{
		{C.IBV_QPS_INIT, C.IBV_QP_PKEY_INDEX | C.IBV_QP_PORT | C.IBV_QP_ACCESS_FLAGS},
		{C.IBV_QPS_RTR, C.IBV_QP_AV | C.IBV_QP_PATH_MTU | C.IBV_QP_DEST_QPN | C.IBV_QP_RQ_PSN |
			C.IBV_QP_MAX_DEST_RD_ATOMIC | C.IBV_QP_MIN_RNR_TIMER},
		{C.IBV_QPS_RTS, C.IBV_QP_SQ_PSN | C.IBV_QP_TIMEOUT | C.IBV_QP_RETRY_CNT | C.IBV_QP_RNR_RETRY | C.IBV_QP_MAX_QP_RD_ATOMIC},
	} {
		attr.qp_state = step.state
		if err := q.modify(&attr, C.IBV_QP_STATE|step.mask); err != nil {
			return err
		}
	}
	return nil
}

func (p localPort) gidIndex(context *C.struct_ibv_context) (int, error) {
	var gid C.union_ibv_gid
	for i := 0; i < 256 && C.x_ibv_query_gid(context, C.uint8_t(p.num), C.int(i), &gid) == 0; i++ {
		if gid == p.gid {
			return i, nil
		}
	}
	return 0, errors.New("the port has lost its GID")
}
