//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

// inlineCeiling is more than any device sends inline.
const inlineCeiling = 1024

// inlineSteps are the sizes to fall back on. They include the known limits: 512 on rxe, what fits
// mlx5's send WQE of 512 bytes, 101 on the E810, 96 on bnxt_re and erdma, 80 on siw and 48 on the
// X722.
var inlineSteps = [...]int64{512, 316, 220, 128, 101, 96, 80, 64, 48}

func lessInline(refused int64) int64 {
	for _, step := range inlineSteps {
		if step < refused {
			return step
		}
	}
	return 0
}

type qp struct {
	dev      *device
	endpoint *endpoint // nil for a probe
	pd       *pd
	cq       *cq
	srq      *srq
	c        *C.struct_ibv_qp // nil once closed
	num      uint32
	send     sendQueue
	recv     recvQueue

	eventMu sync.Mutex // held during onEvent, so that Close can wait it out; no lock is taken under it
	onEvent func(verbs.Event)
}

func (d *device) createQP(domain verbs.PD, cfg verbs.QPConfig, e *endpoint) (*qp, error) {
	p, _ := domain.(*pd)
	q := &qp{dev: d, pd: p, endpoint: e, onEvent: cfg.OnEvent}
	q.cq, _ = cfg.CQ.(*cq)
	q.srq, _ = cfg.SRQ.(*srq)
	switch most := d.attr.MaxQPWR; {
	case d.isGone():
		return nil, d.goneErr
	case p == nil || p.dev != d || q.cq == nil || q.cq.dev != d || (cfg.SRQ != nil && (q.srq == nil || q.srq.dev != d)):
		return nil, fmt.Errorf("create a queue pair: its protection domain, CQ and SRQ must be made from the endpoint's device, %s", d.attr.Name)
	case cfg.SendDepth < 1 || cfg.SendDepth > most || (q.srq == nil && (cfg.RecvDepth < 1 || cfg.RecvDepth > most)):
		return nil, fmt.Errorf("a queue pair of %d sends and %d receives: %s allows 1 to %d", cfg.SendDepth, cfg.RecvDepth, d.attr.Name, most)
	case q.cq.failed() != nil:
		return nil, fmt.Errorf("create a queue pair: %w", q.cq.failed())
	case q.srq != nil && q.srq.recv.srq == nil:
		return nil, fmt.Errorf("create a queue pair: its SRQ: %w", verbs.ErrClosed)
	}
	if q.srqFailed() {
		q.notify(verbs.EventDeviceGone) // the SRQ may have had no queue pair to tell when it failed
		return nil, fmt.Errorf("create a queue pair: %w", errSRQFailed)
	}
	if err := p.hold(); err != nil {
		return nil, err
	}
	inline, err := q.create(cfg)
	if err != nil {
		d.release()
		return nil, err
	}
	q.num = uint32(q.c.qp_num)
	q.send.open(p, q.c, cfg.SendDepth, inline)
	if q.srq == nil {
		q.recv.open(d, p.context, q.c, nil, cfg.RecvDepth)
	}
	q.cq.qps.Inc()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.qps[q.c] = q
	if d.isGone() || q.srqFailed() {
		q.notify(verbs.EventDeviceGone)
	}
	return q, nil
}

func (q *qp) srqFailed() bool { return q.srq != nil && q.srq.failed.Load() }

// create makes the queue pair, and returns its inline size. Devices do not state their limit, so it
// asks for less and less until one size is accepted, and remembers that.
func (q *qp) create(cfg verbs.QPConfig) (int, error) {
	wanted := min(int64(max(cfg.MaxInline, 0)), q.dev.maxInline.Load())
	for inline := wanted; ; inline = lessInline(inline) {
		attr := C.struct_ibv_qp_init_attr{
			send_cq: q.cq.c, recv_cq: q.cq.c, qp_type: C.IBV_QPT_RC,
			cap__max_send_wr: C.uint32_t(cfg.SendDepth), cap__max_send_sge: 1, cap__max_inline_data: C.uint32_t(inline),
		}
		if q.srq != nil {
			attr.srq = q.srq.recv.srq
		} else {
			attr.cap__max_recv_wr, attr.cap__max_recv_sge = C.uint32_t(cfg.RecvDepth), 1
		}
		var errno error
		if q.c, errno = C.x_ibv_create_qp(q.pd.c, &attr); q.c != nil { //nolint:gocritic // it objects to the pointer check that cgo generates
			if inline < wanted {
				q.dev.maxInline.Store(inline)
			}
			return int(attr.cap__max_inline_data), nil
		}
		// Any other error may be about the size: bnxt_re refuses it without setting errno.
		if inline == 0 || outOfResources(errno) || q.dev.meansRemoval(errno) {
			return 0, q.dev.queueFailure("create a queue pair", errno)
		}
	}
}

// queueFailure describes a failure to create a queue, whose memory most devices pin.
func (d *device) queueFailure(op string, errno error) error {
	if errors.Is(errno, syscall.ENOMEM) {
		return fmt.Errorf("%w; queues may count against `ulimit -l`", d.failure(op, errno))
	}
	return d.failure(op, errno)
}

func (q *qp) Num() uint32    { return q.num }
func (q *qp) MaxInline() int { return q.send.maxInline }

var errOnSRQ = errors.New("post a receive: the queue pair takes its receives from an SRQ")

func (q *qp) PostRecv(wrs []verbs.RecvWR) (int, error) {
	if q.srq != nil {
		return 0, errOnSRQ
	}
	return q.recv.post(wrs)
}

// notify does nothing on a nil qp.
func (q *qp) notify(ev verbs.Event) {
	if q == nil {
		return
	}
	q.eventMu.Lock()
	defer q.eventMu.Unlock()
	if q.onEvent != nil {
		q.onEvent(ev)
	}
}

func (q *qp) modify(attr *C.struct_ibv_qp_attr, mask C.int) error {
	if q.c == nil {
		return verbs.ErrClosed
	}
	state := attr.qp_state
	if err := verbsErr(C.x_ibv_modify_qp(q.c, attr, mask)); err != nil {
		return q.dev.failure(fmt.Sprintf("move a queue pair to state %d", state), err)
	}
	return nil
}

func (q *qp) SetError() error {
	defer control.acquire().release()
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.IBV_QPS_ERR}, C.IBV_QP_STATE)
}

func (q *qp) Close() error {
	sem := control
	if q.endpoint != nil {
		sem = q.endpoint.beginClose()
	}
	defer sem.acquire().release()
	return q.destroy()
}

func (q *qp) destroy() error {
	if q.c == nil {
		return nil
	}
	q.eventMu.Lock()
	q.onEvent = nil
	q.eventMu.Unlock()
	q.send.close()
	q.recv.close()
	q.dev.mu.Lock()
	delete(q.dev.qps, q.c)
	q.dev.mu.Unlock()
	if err := q.dev.destroyed("a queue pair", q.destroyWithWindows()); err != nil {
		return err
	}
	q.c = nil
	q.cq.qps.Dec()
	q.dev.release()
	return nil
}

// destroyWithWindows destroys the queue pair, first freeing the windows that are still bound to it.
// That is safe because their owner may only close them now. Windows that were invalidated in time stay
// usable.
func (q *qp) destroyWithWindows() C.int {
	bound, maybeBound := q.pd.windows.detach(q.c)
	for _, w := range bound {
		q.pd.windows.freeDetached(w)
	}
	rc := C.x_ibv_destroy_qp(q.c)
	for ; errors.Is(verbsErr(rc), syscall.EBUSY) && len(maybeBound) > 0; maybeBound = maybeBound[1:] {
		q.pd.windows.freeDetached(maybeBound[0])
		rc = C.x_ibv_destroy_qp(q.c)
	}
	return rc
}

// A drainerQP is a queue pair on Soft-RoCE. Posting a receive there rings no doorbell, so the driver
// flushes late receives only when it is told to change state again.
type drainerQP struct{ *qp }

func (q drainerQP) Drain() error { return q.SetError() }
