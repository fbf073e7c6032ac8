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

	// Guarded by its shard's mu.
	qp      *C.struct_ibv_qp // where it was last bound
	revoked uint64           // how many invalidates its send queue had posted, up to this window's; notRevoked while it is bound
}

const notRevoked = math.MaxUint64

// A windowTable follows the binds and invalidates of a domain's windows, because some devices,
// Soft-RoCE among them, cannot destroy a queue pair that a window is bound to.
type windowTable [64]windowShard

// A windowShard holds part of the table, so that queue pairs seldom contend for a lock.
type windowShard struct {
	mu  sync.Mutex
	all map[uint32]*window // by the part of the key that binds do not change
	_   [48]byte           // fills a cache line
}

func (t *windowTable) shard(rkey uint32) *windowShard { return &t[windowIndex(rkey)%uint32(len(t))] }

func windowIndex(rkey uint32) uint32 { return rkey >> 8 }

func (p *pd) AllocWindow() (verbs.Window, error) {
	defer control.acquire().release()
	if err := p.hold(); err != nil {
		return nil, err
	}
	c, errno := C.xprt_alloc_window(p.context, p.c)
	if c == nil {
		p.dev.release()
		return nil, p.dev.failure("allocate a memory window", errno)
	}
	w := &window{pd: p, c: c, rkey: uint32(c.rkey)}
	t := p.windows.shard(w.rkey)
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
	defer control.acquire().release()
	return w.free()
}

func (w *window) free() error {
	w.closing.Lock()
	defer w.closing.Unlock()
	if w.c == nil {
		return nil
	}
	t := w.pd.windows.shard(w.rkey)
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

// posted records the binds and invalidates in chain, which qp has accepted. count is the number of
// qp's invalidates so far.
func (t *windowTable) posted(qp *C.struct_ibv_qp, count *uint64, chain []C.struct_xprt_send_wr) {
	for i := range chain {
		switch wr := &chain[i].wr; wr.opcode {
		case C.IBV_WR_BIND_MW:
			t.shard(uint32(wr.bind_mw__rkey)).bound(qp, wr.bind_mw__rkey)
		case C.IBV_WR_LOCAL_INV:
			*count++
			t.shard(uint32(wr.invalidate_rkey)).invalidated(qp, wr.invalidate_rkey, *count)
		}
	}
}

func (s *windowShard) bound(qp *C.struct_ibv_qp, rkey C.uint32_t) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A window that is bound already stays where it is: this bind will fail.
	if w := s.all[windowIndex(uint32(rkey))]; w != nil && w.revoked != notRevoked {
		w.qp, w.revoked, w.c.rkey = qp, notRevoked, rkey
	}
}

func (s *windowShard) invalidated(qp *C.struct_ibv_qp, rkey C.uint32_t, now uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := s.all[windowIndex(uint32(rkey))]; w != nil && w.qp == qp && w.c.rkey == rkey {
		w.revoked = now
	}
}

// detach takes the windows last used on qp, which posts no more. Those in bound have had no invalidate
// posted. Those in maybeBound have, but it may have been flushed. They come newest first, which puts
// the flushed ones in front, since a queue runs in order.
func (t *windowTable) detach(qp *C.struct_ibv_qp) (bound, maybeBound []*window) {
	revoked := make(map[*window]uint64)
	for i := range t {
		s := &t[i]
		s.mu.Lock()
		for _, w := range s.all {
			switch {
			case w.qp != qp:
				continue
			case w.revoked == notRevoked:
				bound = append(bound, w)
			default:
				maybeBound, revoked[w] = append(maybeBound, w), w.revoked
			}
			w.qp = nil
		}
		s.mu.Unlock()
	}
	slices.SortFunc(maybeBound, func(a, b *window) int { return cmp.Compare(revoked[b], revoked[a]) })
	return bound, maybeBound
}

// freeDetached frees a window that detach returned, unless it has since been bound elsewhere.
func (t *windowTable) freeDetached(w *window) {
	s := t.shard(w.rkey)
	s.mu.Lock()
	idle := w.qp == nil
	s.mu.Unlock()
	if idle {
		_ = w.free() // if this fails, so does destroying the queue pair, which is reported
	}
}
