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

// An endpoint moves its queue pair from state to state itself. Were the QP attached to the id,
// librdmacm would modify it while fetching events, racing with its Close.
type endpoint struct {
	id            cmID
	dev           *device
	path          verbs.PathOptions
	local, remote netip.AddrPort
	passive       bool
	request       verbs.ConnParams // what the peer asked of a passive endpoint
	steps         chan cmEvent     // the events that Resolve and Connect wait for; nil if passive
	connecting    sync.WaitGroup   // a call into the kernel that a cancelled Connect may have left behind

	// Guarded by id.mu.
	qp    *qp
	phase phase
	lost  bool // the peer has gone, or has withdrawn its request
	// The kernel can disconnect only an established connection, so leaving may have to wait for left.
	leaving, left bool
}

type phase uint8

const (
	fresh       phase = iota // has not connected, accepted or rejected
	offered                  // has connected or accepted, and waits for the peer
	answered                 // has the listener's acceptance, and must confirm it
	established              // is connected, or has been
	refused                  // was never connected, and never will be
)

func (e *endpoint) Device() verbs.Device { return e.dev }
func (e *endpoint) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(e.local) }
func (e *endpoint) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(e.remote) }

func (e *endpoint) handle(ev *cmEvent) {
	switch ev.kind {
	case C.RDMA_CM_EVENT_ADDR_RESOLVED, C.RDMA_CM_EVENT_ADDR_ERROR,
		C.RDMA_CM_EVENT_ROUTE_RESOLVED, C.RDMA_CM_EVENT_ROUTE_ERROR, C.RDMA_CM_EVENT_DEVICE_REMOVAL:
	case C.RDMA_CM_EVENT_CONNECT_RESPONSE:
		e.phase = answered
	case C.RDMA_CM_EVENT_ESTABLISHED:
		e.phase = established
		if e.mustDisconnectLocked() {
			e.id.disconnect()
		}
	case C.RDMA_CM_EVENT_DISCONNECTED:
		e.phase, e.lost = established, true
		e.qp.notify(verbs.EventDisconnected)
	case C.RDMA_CM_EVENT_REJECTED, C.RDMA_CM_EVENT_UNREACHABLE, C.RDMA_CM_EVENT_CONNECT_ERROR, eventChannelLost:
		e.lost = true
		if e.passive || e.phase != offered { // otherwise Connect reports it
			e.qp.notify(verbs.EventDisconnected)
		}
		if e.phase == offered {
			e.phase = refused
		}
	case C.RDMA_CM_EVENT_ADDR_CHANGE:
		e.qp.notify(verbs.EventAddrChange)
		return
	default:
		return
	}
	select {
	case e.steps <- *ev:
	default: // nobody waits any more
	}
}

// dataArrived completes the handshake when the peer's first message overtakes its confirmation,
// which may have been lost.
func (e *endpoint) dataArrived() {
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if !e.id.closed && e.passive && e.phase == offered {
		_ = e.id.ch.call(func() error {
			rc, errno := C.x_rdma_notify(e.id.c, C.IBV_EVENT_COMM_EST)
			return cmErr(rc, errno)
		})
	}
}

func (e *endpoint) CreateQP(domain verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	defer control.enter().leave()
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
		err = e.adoptECE(q)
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
		return drainedQP{q}, nil
	}
	return q, nil
}

func (e *endpoint) Reject(data []byte) error {
	if len(data) > verbs.MaxRejectData {
		return fmt.Errorf("reject with %d bytes of private data: the most is %d", len(data), verbs.MaxRejectData)
	}
	defer control.enter().leave()
	if !e.refuse() {
		return errors.New("reject: the endpoint has no unanswered request")
	}
	// EINVAL means that the peer has withdrawn, which comes to the same.
	if err := e.id.reject(data); err != nil && !isStateError(err) {
		return e.dev.failure("reject", err)
	}
	return nil
}

// refuse reports whether there was a request to answer, which the caller must now reject.
func (e *endpoint) refuse() bool {
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if e.id.closed || !e.passive || e.phase != fresh {
		return false
	}
	e.phase = refused
	return true
}

func (e *endpoint) Disconnect() error {
	e.id.mu.Lock()
	e.leaving = true
	now := e.mustDisconnectLocked()
	e.id.mu.Unlock()
	if now {
		defer control.enter().leave()
		e.id.disconnect()
	}
	return nil
}

func (e *endpoint) mustDisconnectLocked() bool {
	if !e.leaving || e.left || e.phase != established || e.id.closed {
		return false
	}
	e.left = true
	return true
}

// beginClose waits until the endpoint or its queue pair may be destroyed, and returns the turnstile
// for that.
func (e *endpoint) beginClose() turnstile {
	e.connecting.Wait()
	e.id.mu.Lock()
	defer e.id.mu.Unlock()
	if e.phase == offered && e.dev.iwarp {
		return stalled
	}
	return control
}

func (e *endpoint) Close() error {
	defer e.beginClose().enter().leave()
	if e.refuse() {
		_ = e.id.reject(nil)
	}
	e.id.destroy()
	return nil
}
