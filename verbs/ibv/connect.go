//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// Numbers from the InfiniBand specification, which the libraries' headers do not have.
const (
	rejectNoListener = 8
	rejectByConsumer = 28

	retryForEver = 7
	rnrDelay1ms  = 14 // 1.28 ms
)

func (e *endpoint) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	if err := ctx.Err(); err != nil {
		return verbs.ConnParams{}, err
	}
	p = e.dev.limitDepths(p)
	q, err := e.sendRequest(ctx, p)
	if err != nil {
		return verbs.ConnParams{}, fmt.Errorf("connect to %s: %w", e.remote, err)
	}
	var ev cmEvent
	select {
	case ev = <-e.events:
		ev.params = e.dev.depths.answer(ev.params, p)
		switch ev.kind {
		case C.RDMA_CM_EVENT_CONNECT_RESPONSE:
			err = e.confirm(q, limitDepths(p, ev.params.InitiatorDepth, ev.params.ResponderDepth))
		case C.RDMA_CM_EVENT_ESTABLISHED: // iWARP, whose driver has moved the QP itself
		default:
			err = connectError(ev)
			if e.dev.iwarp && errors.Is(err, syscall.ECONNRESET) {
				err = errConnectReset
			}
		}
	case <-e.dev.gone:
		err = e.dev.goneErr
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		return verbs.ConnParams{}, fmt.Errorf("connect to %s: %w", e.remote, err)
	}
	return ev.params, nil
}

// sendRequest sends the connection request. It returns when ctx ends, even if an iWARP driver is still
// inside the call.
func (e *endpoint) sendRequest(ctx context.Context, p verbs.ConnParams) (*qp, error) {
	if !e.dev.iwarp {
		defer control.acquire().release()
		return e.sendHandshake(p, false)
	}
	p.Data = bytes.Clone(p.Data)
	var q *qp
	sent := make(chan error, 1)
	e.connecting.Go(func() {
		dialing.do(ctx, e.remote.Addr(), func() {
			var err error
			q, err = e.sendHandshake(p, false)
			sent <- err
		})
	})
	select {
	case err := <-sent:
		return q, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func connectError(ev cmEvent) error {
	rejected := ev.kind == C.RDMA_CM_EVENT_REJECTED
	switch {
	case ev.kind == C.RDMA_CM_EVENT_DEVICE_REMOVAL:
		return verbs.ErrDeviceGone
	case ev.kind == eventChannelLost:
		return errChannelLost
	case rejected && unpadded(ev.params.Data) == bareRejection:
		return &verbs.RejectError{Data: make([]byte, len(ev.params.Data))}
	case rejected && ev.status == rejectByConsumer && unpadded(ev.params.Data) == "":
		// The kernel itself rejects like this when the port has a listener only at another address of
		// the device.
		return fmt.Errorf("%w, or a server that is not xprt refused", errNoListener)
	case rejected && (ev.status == rejectByConsumer || (ev.status < 0 && len(ev.params.Data) > 0)):
		return &verbs.RejectError{Data: ev.params.Data}
	case rejected && (ev.status == rejectNoListener || ev.status == -int(syscall.ECONNREFUSED)):
		return errNoListener
	case ev.status == -int(syscall.ETIMEDOUT):
		return fmt.Errorf("%w: the peer does not answer over RDMA", syscall.ETIMEDOUT)
	case ev.status < 0:
		return syscall.Errno(-ev.status)
	case ev.status > 0:
		return fmt.Errorf("%w: the peer's connection manager refused, with reason %d", syscall.ECONNRESET, ev.status)
	}
	return syscall.ECONNRESET
}

func (e *endpoint) Accept(p verbs.ConnParams) error {
	defer control.acquire().release()
	if _, err := e.sendHandshake(limitDepths(p, e.request.InitiatorDepth, e.request.ResponderDepth), true); err != nil {
		return fmt.Errorf("accept from %s: %w", e.remote, err)
	}
	return nil
}

// sendHandshake sends this side's half of the handshake: a request, or an acceptance. The caller holds
// a semaphore.
func (e *endpoint) sendHandshake(p verbs.ConnParams, accept bool) (*qp, error) {
	limit, reply := verbs.MaxConnectData, C.int(0)
	if accept {
		limit, reply = verbs.MaxAcceptData, 1
	}
	switch {
	case len(p.Data) > limit:
		return nil, fmt.Errorf("%d bytes of private data: the most is %d", len(p.Data), limit)
	case p.Retries > retryForEver || p.RNRRetries > retryForEver:
		return nil, fmt.Errorf("%d retries and %d RNR retries: the most is %d", p.Retries, p.RNRRetries, retryForEver)
	}
	q, err := e.beginHandshake(accept)
	if err != nil {
		return nil, err
	}
	if accept {
		err = e.activate(q, p)
	}
	if err == nil {
		e.setLocalECE(q)
		param := C.struct_rdma_conn_param{
			private_data_len:    C.uint8_t(len(p.Data)),
			responder_resources: C.uint8_t(p.ResponderDepth),
			initiator_depth:     C.uint8_t(p.InitiatorDepth),
			retry_count:         C.uint8_t(p.Retries),
			rnr_retry_count:     C.uint8_t(p.RNRRetries),
			qp_num:              C.uint32_t(q.num),
		}
		if q.srq != nil {
			param.srq = 1
		}
		var data [verbs.MaxAcceptData]C.uint8_t
		for i, b := range p.Data {
			data[i] = C.uint8_t(b)
		}
		err = e.id.ch.call(func() error {
			rc, errno := C.xprt_connect_or_accept(e.id.c, reply, param, &data[0])
			return cmErr(rc, errno)
		})
		err = e.handshakeError("send the handshake", err)
	}
	if err != nil {
		e.id.mu.Lock()
		e.phase = phaseFailed
		e.id.mu.Unlock()
	}
	return q, err
}

func (e *endpoint) beginHandshake(accept bool) (*qp, error) {
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	switch {
	case e.id.closed:
		return nil, verbs.ErrClosed
	case e.dev.isGone():
		return nil, e.dev.goneErr
	case e.passive != accept:
		return nil, errors.New("an endpoint from Resolve connects, and one from a listener accepts")
	case e.lost && e.phase == phaseNew:
		return nil, errWithdrawn
	case e.phase != phaseNew:
		return nil, errors.New("the endpoint has been used already")
	case e.qp == nil:
		return nil, errors.New("the endpoint has no queue pair; call CreateQP first")
	}
	e.phase = phaseSent
	return e.qp, nil
}

// confirm finishes the connecting side's handshake on InfiniBand and RoCE.
func (e *endpoint) confirm(q *qp, p verbs.ConnParams) error {
	defer control.acquire().release()
	if err := e.applyRemoteECE(q); err != nil {
		return err
	}
	if err := e.activate(q, p); err != nil {
		return err
	}
	err := e.id.ch.call(func() error {
		rc, errno := C.x_rdma_establish(e.id.c)
		return cmErr(rc, errno)
	})
	if err != nil {
		return e.handshakeError("confirm the connection", err)
	}
	e.id.mu.Lock()
	e.phase = phaseEstablished
	disconnect := e.mustDisconnectLocked()
	e.id.mu.Unlock()
	if disconnect {
		e.id.disconnect()
	}
	return nil
}

// activate moves q through ready-to-receive to ready-to-send.
func (e *endpoint) activate(q *qp, p verbs.ConnParams) error {
	if err := e.advance(q, C.IBV_QPS_RTR, p); err != nil {
		return err
	}
	return e.advance(q, C.IBV_QPS_RTS, p)
}

// advance moves q to a state, with the attributes that the connection manager has worked out. It
// leaves the manager's mask as it is: on iWARP that omits what does not apply, even the state.
func (e *endpoint) advance(q *qp, state uint32, p verbs.ConnParams) error {
	attr, mask := C.struct_ibv_qp_attr{qp_state: state}, C.int(0)
	err := e.id.ch.call(func() error {
		rc, errno := C.x_rdma_init_qp_attr(e.id.c, &attr, &mask)
		return cmErr(rc, errno)
	})
	if err != nil {
		return e.handshakeError("get the queue pair's attributes", err)
	}
	switch state {
	case C.IBV_QPS_INIT:
		// Before the handshake the manager grants no remote access. Granting it here saves a second
		// move to this state; a responder depth of 0 still refuses Reads.
		attr.qp_access_flags |= C.IBV_ACCESS_REMOTE_WRITE | C.IBV_ACCESS_REMOTE_READ
	case C.IBV_QPS_RTR:
		attr.max_dest_rd_atomic = C.uint8_t(p.ResponderDepth)
		if p.RNRRetries == retryForEver {
			// The default RNR delay, 655 ms, is useful only to stretch a limited number of retries.
			attr.min_rnr_timer = rnrDelay1ms
		}
	case C.IBV_QPS_RTS:
		attr.max_rd_atomic = C.uint8_t(p.InitiatorDepth)
		if e.dev.softRoCE {
			// Soft-RoCE takes 7 to mean for ever here too, and would never report a silent peer.
			attr.retry_cnt = min(attr.retry_cnt, retryForEver-1)
		}
		if e.path.AckTimeout > 0 {
			attr.timeout = C.uint8_t(ackExponent(e.path.AckTimeout))
		}
	}
	return q.modify(&attr, mask)
}

// ackExponent returns the least n for which 4.096 µs × 2ⁿ covers d. It is never 0, which would mean
// no time-out at all.
func ackExponent(d time.Duration) uint8 {
	n := uint8(1)
	for n < 31 && 4096*time.Nanosecond<<n < d {
		n++
	}
	return n
}

var (
	errNoListener = fmt.Errorf("%w: nothing listens for RDMA there", syscall.ECONNREFUSED)
	// irdma and cxgb4 report a closed port as a reset, and so does any iWARP device that meets a TCP server.
	errConnectReset = fmt.Errorf("%w (the connect was reset); if the port is served on TCP, iWARP needs an rdma:// listener on another",
		errNoListener)
	errWithdrawn = fmt.Errorf("%w: the peer gave up during the handshake", syscall.ECONNRESET)
)

// isStateError reports whether the kernel refused a step because the id is in the wrong state. This
// side takes its steps in order, so the peer must have changed the state.
func isStateError(err error) bool { return errors.Is(err, syscall.EINVAL) }

func (e *endpoint) handshakeError(op string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ECONNREFUSED): // siw connects within the call
		return errNoListener
	case isStateError(err) && !e.dev.isGone():
		return fmt.Errorf("%s: %w", op, errWithdrawn)
	}
	return e.dev.failure(op, err)
}

func limitDepths(p verbs.ConnParams, initiator, responder uint8) verbs.ConnParams {
	p.InitiatorDepth, p.ResponderDepth = min(p.InitiatorDepth, initiator), min(p.ResponderDepth, responder)
	return p
}

func (d *device) limitDepths(p verbs.ConnParams) verbs.ConnParams {
	return limitDepths(p, uint8(d.attr.MaxReadDepth), uint8(d.attr.MaxReadDepth))
}

// Enhanced connection establishment (ECE) lets two adapters of one vendor agree on options, such as
// mlx5's adaptive routing and selective repeat. librdmacm negotiates only for a queue pair that is
// attached to the id, so an endpoint takes the same steps itself. A connection works without the
// options, and most drivers have none.

// eceOptions returns q's options, if the libraries and the driver have such a thing.
func (q *qp) eceOptions() (C.struct_ibv_ece, bool) {
	var own C.struct_ibv_ece
	if q.dev.iwarp || C.xprt_has_ece() == 0 || C.x_ibv_query_ece(q.c, &own) != 0 {
		return own, false
	}
	return own, own.vendor_id != 0
}

// setLocalECE puts q's options into the handshake that is about to be sent.
func (e *endpoint) setLocalECE(q *qp) {
	if own, ok := q.eceOptions(); ok {
		C.x_rdma_set_local_ece(e.id.c, &own)
	}
}

// applyRemoteECE gives q the peer's options. At q's next change of state the driver keeps those that
// it supports too.
func (e *endpoint) applyRemoteECE(q *qp) error {
	own, ok := q.eceOptions()
	var peer C.struct_ibv_ece
	if !ok || C.x_rdma_get_remote_ece(e.id.c, &peer) != 0 {
		return nil
	}
	agreed := C.struct_ibv_ece{vendor_id: own.vendor_id}
	if peer.vendor_id == own.vendor_id {
		agreed.options = peer.options
	}
	// mlx5 answers the query even where the firmware lacks the feature, and refuses only here.
	err := verbsErr(C.x_ibv_set_ece(q.c, &agreed))
	if err != nil && !errors.Is(err, syscall.EOPNOTSUPP) {
		return e.dev.failure("set the connection's vendor options", err)
	}
	return nil
}
