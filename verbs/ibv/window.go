//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/goxprt/xprt/verbs"
)

type window struct {
	pd   *pd
	rkey uint32

	closing sync.Mutex       // both its owner and a closing queue pair may free it
	c       *C.struct_ibv_mw // nil once closed; drivers name the window by c.rkey, the key of its latest bind

	// Guarded by the table's mu.
	qp      *C.struct_ibv_qp // where it was last bound
	revoked uint64           // when the invalidate was posted, by the table's clock; notRevoked before that
}

const notRevoked = math.MaxUint64

// A windowTable follows the binds and invalidates of a domain's windows, because some devices,
// Soft-RoCE among them, cannot destroy a queue pair that a window is bound to.
type windowTable struct {
	mu    sync.Mutex
	all   map[uint32]*window // by the part of the key that binds do not change
	clock uint64
}

func windowIndex(rkey uint32) uint32 { return rkey >> 8 }

func (p *pd) AllocWindow() (verbs.Window, error) {
	defer control.enter().leave()
	if err := p.hold(); err != nil {
		return nil, err
	}
	c, errno := C.xprt_alloc_window(p.context, p.c)
	if c == nil {
		p.dev.release()
		return nil, p.dev.failure("allocate a memory window", errno)
	}
	w, t := &window{pd: p, c: c, rkey: uint32(c.rkey)}, &p.windows
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all == nil {
		t.all = map[uint32]*window{}
	}
	t.all[windowIndex(w.rkey)] = w
	return w, nil
}

func (w *window) RKey() uint32 { return w.rkey }

func (w *window) Close() error {
	defer control.enter().leave()
	return w.free()
}

func (w *window) free() error {
	w.closing.Lock()
	defer w.closing.Unlock()
	if w.c == nil {
		return nil
	}
	t := &w.pd.windows
	t.mu.Lock()
	delete(t.all, windowIndex(w.rkey))
	t.mu.Unlock()
	if err := w.pd.dev.destroyed("a memory window", C.xprt_free_window(w.pd.context, w.c)); err != nil {
		return err
	}
	w.c = nil
	w.pd.dev.release()
	return nil
}

// posted records the binds and invalidates among slots, which qp has taken.
func (t *windowTable) posted(qp *C.struct_ibv_qp, slots []C.struct_xprt_send_slot) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range slots {
		switch wr := &slots[i].wr; wr.opcode {
		case C.IBV_WR_BIND_MW:
			// A window that is bound already stays where it is: this bind will fail.
			if w := t.all[windowIndex(uint32(wr.bind_mw__rkey))]; w != nil && w.revoked != notRevoked {
				w.qp, w.revoked, w.c.rkey = qp, notRevoked, wr.bind_mw__rkey
			}
		case C.IBV_WR_LOCAL_INV:
			if w := t.all[windowIndex(uint32(wr.invalidate_rkey))]; w != nil && w.qp == qp && w.c.rkey == wr.invalidate_rkey {
				t.clock++
				w.revoked = t.clock
			}
		}
	}
}

// detach takes the windows last used on qp, which posts no more. Those in bound have had no
// invalidate. Those in doubtful have, and come newest first: a queue runs in order, so any whose
// invalidate never ran are in front.
func (t *windowTable) detach(qp *C.struct_ibv_qp) (bound, doubtful []*window) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, w := range t.all {
		switch {
		case w.qp != qp:
			continue
		case w.revoked == notRevoked:
			bound = append(bound, w)
		default:
			doubtful = append(doubtful, w)
		}
		w.qp = nil
	}
	slices.SortFunc(doubtful, func(a, b *window) int { return cmp.Compare(b.revoked, a.revoked) })
	return bound, doubtful
}

// freeDetached frees a window that detach returned, unless it has since been bound elsewhere.
func (t *windowTable) freeDetached(w *window) {
	t.mu.Lock()
	idle := w.qp == nil
	t.mu.Unlock()
	if idle {
		_ = w.free() // if this fails, so does destroying the queue pair, which is reported
	}
}
