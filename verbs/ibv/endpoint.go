//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/goxprt/xprt/verbs"
)

// An endpoint moves its queue pair from state to state itself. If the QP were attached to the id,
// librdmacm would modify it while fetching events, which would race with the QP's Close.
type endpoint struct {
	id            cmID
	dev           *device
	path          verbs.PathOptions
	local, remote netip.AddrPort
	passive       bool
	request       verbs.ConnParams // what the peer asked of a passive endpoint
	events        chan cmEvent     // the events that Resolve and Connect wait for; nil if passive
	connecting    sync.WaitGroup   // a call into the kernel that a cancelled Connect may have left behind

	// Guarded by id.mu.
	qp    *qp
	phase phase
	lost  bool // the peer has gone, or has withdrawn its request
	// The kernel can disconnect only an established connection, so a disconnect may be wanted before
	// it can be sent.
	wantDisconnect, sentDisconnect bool
}

type phase uint8

const (
	phaseNew         phase = iota // has not connected, accepted or rejected
	phaseSent                     // has sent its request or acceptance, and waits for the peer
	phaseAccepted                 // has the listener's acceptance, and must confirm it
	phaseEstablished              // is connected, or has been
	phaseFailed                   // was never connected, and never will be
)

func (e *endpoint) Device() verbs.Device { return e.dev }
func (e *endpoint) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(e.local) }
func (e *endpoint) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(e.remote) }

func (e *endpoint) handle(ev *cmEvent) {
	switch ev.kind {
	case C.RDMA_CM_EVENT_ADDR_RESOLVED, C.RDMA_CM_EVENT_ADDR_ERROR,
		C.RDMA_CM_EVENT_ROUTE_RESOLVED, C.RDMA_CM_EVENT_ROUTE_ERROR, C.RDMA_CM_EVENT_DEVICE_REMOVAL:
	case C.RDMA_CM_EVENT_CONNECT_RESPONSE:
		e.phase = phaseAccepted
	case C.RDMA_CM_EVENT_ESTABLISHED:
		e.phase = phaseEstablished
		if e.mustDisconnectLocked() {
			e.id.disconnect()
		}
	case C.RDMA_CM_EVENT_DISCONNECTED:
		e.phase, e.lost = phaseEstablished, true
		e.qp.notify(verbs.EventDisconnected)
	case C.RDMA_CM_EVENT_REJECTED, C.RDMA_CM_EVENT_UNREACHABLE, C.RDMA_CM_EVENT_CONNECT_ERROR, eventChannelLost:
		e.lost = true
		if e.passive || e.phase != phaseSent { // otherwise Connect reports it
			e.qp.notify(verbs.EventDisconnected)
		}
		if e.phase == phaseSent {
			e.phase = phaseFailed
		}
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		e.qp.notify(verbs.EventAddrChange)
		return
	default:
		return
	}
	select {
	case e.events <- *ev:
	default: // nobody waits any more
	}
}

// dataArrived completes the handshake when the peer's first message overtakes its confirmation,
// which may have been lost.
func (e *endpoint) dataArrived() {
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if !e.id.closed && e.passive && e.phase == phaseSent {
		_ = e.id.ch.call(func() error {
			rc, errno := C.x_rdma_notify(e.id.c, C.IBV_EVENT_COMM_EST)
			return cmErr(rc, errno)
		})
	}
}

func (e *endpoint) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	defer control.acquire().release()
	e.id.mu.Lock()
	closed, taken := e.id.closed, e.qp != nil
	e.id.mu.Unlock()
	switch {
	case closed:
		return nil, verbs.ErrClosed
	case taken:
		return nil, errors.New("the endpoint already has a queue pair")
	}
	q, err := e.dev.createQP(domain, cfg, e)
	if err != nil {
		return nil, err
	}
	if e.passive {
		err = e.applyRemoteECE(q)
	}
	if err == nil {
		err = e.advance(q, C.IBV_QPS_INIT, verbs.ConnParams{})
	}
	if err != nil {
		_ = q.destroy()
		return nil, err
	}
	e.id.mu.Lock()
	e.qp = q
	e.id.mu.Unlock()
	if e.dev.softRoCE {
		return drainerQP{q}, nil
	}
	return q, nil
}

func (e *endpoint) Reject(data []byte) error {
	if len(data) > verbs.MaxRejectData {
		return fmt.Errorf("reject with %d bytes of private data: the most is %d", len(data), verbs.MaxRejectData)
	}
	defer control.acquire().release()
	if !e.refuse() {
		return errors.New("reject: the endpoint has no unanswered request")
	}
	// EINVAL means that the peer has withdrawn, which comes to the same.
	if err := e.id.reject(data); err != nil && !isStateError(err) {
		return e.dev.failure("reject", err)
	}
	return nil
}

// refuse marks an unanswered request as refused, and reports whether there was one. The caller must
// then reject it.
func (e *endpoint) refuse() bool {
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if e.id.closed || !e.passive || e.phase != phaseNew {
		return false
	}
	e.phase = phaseFailed
	return true
}

func (e *endpoint) Disconnect() error {
	e.id.mu.Lock()
	e.wantDisconnect = true
	now := e.mustDisconnectLocked()
	e.id.mu.Unlock()
	if now {
		defer control.acquire().release()
		e.id.disconnect()
	}
	return nil
}

// mustDisconnectLocked reports, at most once, that the caller must now send the disconnect.
func (e *endpoint) mustDisconnectLocked() bool {
	if !e.wantDisconnect || e.sentDisconnect || e.phase != phaseEstablished || e.id.closed {
		return false
	}
	e.sentDisconnect = true
	return true
}

// beginClose waits until the endpoint or its queue pair may be destroyed, and returns the semaphore to
// hold meanwhile.
func (e *endpoint) beginClose() semaphore {
	e.connecting.Wait()
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if e.phase == phaseSent && e.dev.iwarp {
		return slowCloses
	}
	return control
}

func (e *endpoint) Close() error {
	defer e.beginClose().acquire().release()
	if e.refuse() {
		_ = e.id.reject(nil)
	}
	e.id.destroy()
	return nil
}
