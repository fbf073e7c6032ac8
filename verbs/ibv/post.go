//go:build linux && cgo

package ibv

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/goxprt/xprt/verbs"
)

// maxChain is the most work requests in one call to the driver.
const maxChain = 128

// Posting must not allocate, so its errors are made beforehand.
var (
	errOpcode    = errors.New("post a send: unknown opcode")
	errTooLong   = errors.New("post a work request: its buffer is over the largest message of the device (max_msg_sz in `ibv_devinfo -v`)")
	errInline    = errors.New("post a send: only a Send or Write of at most MaxInline bytes may be inline")
	errBind      = errors.New("post a bind: it needs an open window and an open region of this provider")
	errEmptyRecv = errors.New("post a receive: its buffer is empty")
)

// cOwned lists the types that only C allocates, so that the collector neither moves nor frees them.
type cOwned interface {
	C.struct_ibv_context | C.struct_ibv_cq | C.struct_ibv_qp | C.struct_xprt_send_wr | C.struct_xprt_recv_wr
}

// ref hides p from cgo's pointer check, which is a tenth of the cost of a small round trip.
func ref[T cOwned](p *T) C.xprt_ref { return C.xprt_ref(uintptr(unsafe.Pointer(p))) }

// newChain allocates the work requests for one call to the driver. They are in C memory, because they
// point to each other.
func newChain[T C.struct_xprt_send_wr | C.struct_xprt_recv_wr](depth int) []T {
	// Drivers round a queue's depth up to as much as double. The chain is longer than that, so that a
	// batch too large for the queue fails in one call, rather than enter piecemeal as the queue
	// drains.
	n := min(2*depth+2, maxChain)
	chain := unsafe.Slice((*T)(C.malloc(C.size_t(n)*C.size_t(unsafe.Sizeof(*new(T))))), n)
	// Clear them as bytes, so that the write barrier does not take stale contents for pointers.
	clear(unsafe.Slice((*byte)(unsafe.Pointer(&chain[0])), uintptr(n)*unsafe.Sizeof(chain[0])))
	return chain
}

func (d *device) postError(errno C.int) error {
	if syscall.Errno(errno) == syscall.ENOMEM {
		return verbs.ErrQueueFull
	}
	if syscall.Errno(errno) == syscall.EACCES && d.inKernel {
		credentialsChanged.Store(true)
		return d.checkCredentials(d.attr.Name)
	}
	return d.failure("post a work request", syscall.Errno(errno))
}

// A sendQueue posts to a queue pair's send queue. Its lock guards chain, and parks posters that would
// otherwise spin in the driver.
type sendQueue struct {
	pd        *pd
	maxInline int

	mu    sync.Mutex
	qp    *C.struct_ibv_qp
	chain []C.struct_xprt_send_wr // nil once closed
	// fenced is set by the first Read on a device that overtakes Reads. From then on signalled
	// requests carry IBV_SEND_FENCE, which makes them wait for earlier Reads.
	fenced      bool
	invalidates uint64 // how many invalidates have been posted
}

func (s *sendQueue) open(p *pd, qp *C.struct_ibv_qp, depth, maxInline int) {
	s.pd, s.qp, s.maxInline, s.chain = p, qp, maxInline, newChain[C.struct_xprt_send_wr](depth)
}

func (s *sendQueue) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	C.free(unsafe.Pointer(unsafe.SliceData(s.chain)))
	s.qp, s.chain = nil, nil
}

func (q *qp) PostSend(wrs []verbs.SendWR) (int, error) {
	s := &q.send
	s.mu.Lock()
	done, err := s.postChain(wrs)
	for done < len(wrs) && err == nil {
		var n int
		n, err = s.postChain(wrs[done:])
		done += n
	}
	s.mu.Unlock()
	return done, err
}

// postChain posts as many of wrs as can go in one chain. An invalid request ends the chain, and its
// error is returned by the next call, in which it comes first.
func (s *sendQueue) postChain(wrs []verbs.SendWR) (int, error) {
	if s.chain == nil {
		return 0, verbs.ErrClosed
	}
	n, windows := 0, false
	var invalid error
	for i := range wrs {
		if i == len(s.chain) {
			break
		}
		wr := &wrs[i]
		if invalid = s.translate(&s.chain[i], wr); invalid != nil {
			break
		}
		if wr.Op == verbs.OpBind || wr.Op == verbs.OpInvalidate {
			if wr.Op == verbs.OpBind && windows && s.rebinds(n) {
				break
			}
			windows = true
		}
		n++
	}
	if n == 0 {
		return 0, invalid
	}
	result := C.xprt_post_send(ref(s.qp), ref(&s.chain[0]), C.int(n))
	runtime.KeepAlive(wrs) // the driver has copied the inline buffers, which it knew only by address
	if windows {
		s.pd.windows.posted(s.qp, &s.invalidates, s.chain[:result.count])
	}
	if result.error != 0 {
		return int(result.count), s.pd.dev.postError(result.error)
	}
	return int(result.count), nil
}

// rebinds reports whether request n of the chain binds the same window as an earlier one. It must then
// wait for the next chain, when the window has its new key.
func (s *sendQueue) rebinds(n int) bool {
	for i := range n {
		if wr := &s.chain[i].wr; wr.opcode == C.IBV_WR_BIND_MW && wr.bind_mw__mw == s.chain[n].wr.bind_mw__mw {
			return true
		}
	}
	return false
}

func (s *sendQueue) translate(entry *C.struct_xprt_send_wr, from *verbs.SendWR) error {
	wr := &entry.wr
	wr.wr_id, wr.num_sge, wr.send_flags, wr.invalidate_rkey = C.uint64_t(from.ID), 0, 0, 0
	entry.sge = C.struct_ibv_sge{}
	if from.Flags&verbs.SendSignaled != 0 {
		wr.send_flags = C.IBV_SEND_SIGNALED
		if s.fenced && from.Op != verbs.OpRead { // Reads keep their order, and siw refuses to fence one
			wr.send_flags |= C.IBV_SEND_FENCE
		}
	}
	if from.Flags&verbs.SendInline != 0 {
		if len(from.Buf) > s.maxInline || (from.Op != verbs.OpSend && from.Op != verbs.OpWrite) {
			return errInline
		}
		wr.send_flags |= C.IBV_SEND_INLINE
	}
	switch from.Op {
	case verbs.OpSend:
		wr.opcode = C.IBV_WR_SEND
	case verbs.OpWrite:
		wr.opcode = C.IBV_WR_RDMA_WRITE
	case verbs.OpRead:
		wr.opcode = C.IBV_WR_RDMA_READ
		s.fenced = s.pd.dev.overtakesReads
	case verbs.OpInvalidate:
		wr.opcode, wr.invalidate_rkey = C.IBV_WR_LOCAL_INV, C.uint32_t(from.RKey)
		return nil
	case verbs.OpBind:
		return translateBind(wr, from)
	default:
		return errOpcode
	}
	if len(from.Buf) > s.pd.dev.maxMessage {
		return errTooLong
	}
	wr.wr__rdma__remote_addr, wr.wr__rdma__rkey = C.uint64_t(from.RemoteAddr), C.uint32_t(from.RKey)
	// An empty message has no buffer: to some hardware a length of 0 means 2 GiB.
	if len(from.Buf) > 0 {
		wr.num_sge = 1
		entry.sge = C.struct_ibv_sge{addr: address(from.Buf), length: C.uint32_t(len(from.Buf)), lkey: C.uint32_t(from.LKey)}
	}
	return nil
}

func translateBind(wr *C.struct_ibv_send_wr, from *verbs.SendWR) error {
	if from.Bind == nil {
		return errBind
	}
	w, _ := from.Bind.Window.(*window)
	m, _ := from.Bind.Region.(*mr)
	if w == nil || w.c == nil || m == nil || m.c == nil {
		return errBind
	}
	wr.opcode = C.IBV_WR_BIND_MW
	wr.bind_mw__mw, wr.bind_mw__rkey, wr.bind_mw__bind_info__mr = w.c, C.uint32_t(from.RKey), m.c
	wr.bind_mw__bind_info__addr, wr.bind_mw__bind_info__length = address(from.Buf), C.uint64_t(len(from.Buf))
	wr.bind_mw__bind_info__mw_access_flags = accessFlags(from.Bind.Access)
	return nil
}

// A recvQueue belongs to a queue pair or is a shared receive queue. Its lock is as a sendQueue's.
type recvQueue struct {
	dev     *device
	context *C.struct_ibv_context

	mu    sync.Mutex
	qp    *C.struct_ibv_qp
	srq   *C.struct_ibv_srq
	chain []C.struct_xprt_recv_wr // nil once closed
}

func (r *recvQueue) open(d *device, context *C.struct_ibv_context, qp *C.struct_ibv_qp, srq *C.struct_ibv_srq, depth int) {
	r.dev, r.context, r.qp, r.srq, r.chain = d, context, qp, srq, newChain[C.struct_xprt_recv_wr](depth)
}

func (r *recvQueue) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	C.free(unsafe.Pointer(unsafe.SliceData(r.chain)))
	r.qp, r.srq, r.chain = nil, nil, nil
}

func (r *recvQueue) post(wrs []verbs.RecvWR) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.chain == nil {
		return 0, verbs.ErrClosed
	}
	done := 0
	for done < len(wrs) {
		n, invalid := r.fill(wrs[done:])
		if n == 0 {
			return done, invalid
		}
		srq := C.xprt_ref(uintptr(unsafe.Pointer(r.srq))) // an incomplete type cannot be ref's argument
		result := C.xprt_post_recv(ref(r.context), ref(r.qp), srq, ref(&r.chain[0]), C.int(n))
		done += int(result.count)
		if result.error != 0 {
			return done, r.dev.postError(result.error)
		}
	}
	return done, nil
}

func (r *recvQueue) fill(wrs []verbs.RecvWR) (n int, invalid error) {
	for ; n < min(len(wrs), len(r.chain)); n++ {
		from, entry := &wrs[n], &r.chain[n]
		switch {
		case len(from.Buf) == 0:
			return n, errEmptyRecv
		case len(from.Buf) > math.MaxInt32:
			return n, errTooLong
		}
		entry.wr.wr_id, entry.wr.num_sge = C.uint64_t(from.ID), 1
		entry.sge = C.struct_ibv_sge{addr: address(from.Buf), length: C.uint32_t(len(from.Buf)), lkey: C.uint32_t(from.LKey)}
	}
	return n, nil
}
