package soft

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A grant is what a key opens: a region, or a window.
//
// The device touches memory only while it pins the grant, and pins it only for a copy or a system
// call that does not block. A longer transfer presents its key again for each step. So revoking a
// grant is quick, and final.
type grant struct {
	// guard is read-locked by each pin, and write-locked for as long as the grant is revoked.
	guard      sync.RWMutex
	buf        []byte
	lkey, rkey uint32
	access     verbs.Access
	pd         *pd
	window     *window // nil for a region
	qp         *qp     // the one that a window is bound to
}

func (g *grant) unpin() {
	if g != nil {
		g.guard.RUnlock()
	}
}

// slice returns the n bytes at addr, or nil if they are not all inside.
func (g *grant) slice(addr uint64, n int) []byte {
	off, size := addr-addrOf(g.buf), uint64(len(g.buf))
	if off > size || uint64(n) > size-off {
		return nil
	}
	return g.buf[off:][:n:n]
}

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// pinLocal pins the region that lkey names if it covers buf with the access needed, or returns nil.
func (p *pd) pinLocal(lkey uint32, buf []byte, need verbs.Access) *grant {
	g := p.dev.keys.lookup(lkey)
	if g == nil || g.window != nil || g.pd != p || !g.guard.TryRLock() {
		return nil
	}
	if g.lkey != lkey || g.access&need != need || g.slice(addrOf(buf), len(buf)) == nil {
		g.unpin()
		return nil
	}
	return g
}

// pinRemote pins the memory that q's peer names, or returns nil.
func (q *qp) pinRemote(rkey uint32, addr uint64, n int, need verbs.Access) (*grant, []byte) {
	g := q.dev.keys.lookup(rkey)
	if g == nil || g.pd != q.pd || !g.guard.TryRLock() {
		return nil, nil
	}
	buf := g.slice(addr, n)
	if buf == nil || g.rkey != rkey || g.access&need != need || g.window != nil && g.qp != q {
		g.unpin()
		return nil, nil
	}
	return g, buf
}

// A keyTable finds a grant by the top 24 bits of its key, without a lock.
type keyTable struct {
	slots atomic.Pointer[[]atomic.Pointer[grant]]

	mu   sync.Mutex
	used uint32       // highest index handed out; 0 never is
	free ring[uint32] // the last key of each free index
}

// keyQuarantine is how many indexes rest before the oldest is reused, so that stale keys fail.
const keyQuarantine = 1024

func (t *keyTable) lookup(key uint32) *grant {
	if s := t.slots.Load(); s != nil && int(key>>8) < len(*s) {
		return (*s)[key>>8].Load()
	}
	return nil
}

// add gives g its keys. They differ, so that using one for the other fails.
func (t *keyTable) add(g *grant) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.free.len() > keyQuarantine:
		old := *t.free.at(0)
		t.free.pop()
		g.lkey = old&^0xff | (old+1)&0x7f
	case t.used == 1<<24-1:
		return fmt.Errorf("soft: all memory keys are in use: %w", syscall.ENOMEM)
	default:
		t.used++
		g.lkey = t.used << 8
	}
	g.rkey = g.lkey | 0x80
	var slots []atomic.Pointer[grant]
	if s := t.slots.Load(); s != nil {
		slots = *s
	}
	if int(t.used) >= len(slots) {
		grown := make([]atomic.Pointer[grant], max(64, 2*len(slots)))
		for i := range slots {
			grown[i].Store(slots[i].Load())
		}
		t.slots.Store(&grown)
		slots = grown
	}
	slots[g.lkey>>8].Store(g)
	return nil
}

func (t *keyTable) remove(g *grant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.slots.Load())[g.lkey>>8].Store(nil)
	*t.free.push() = g.lkey
}

func (p *pd) addGrant(g *grant) error {
	if err := p.users.add(pdName); err != nil {
		return err
	}
	g.pd = p
	err := p.dev.keys.add(g)
	if err != nil {
		p.users.done()
	}
	return err
}

func (p *pd) removeGrant(g *grant) {
	p.dev.keys.remove(g)
	p.users.done()
}

const (
	regionName   = "memory region"
	accessRemote = verbs.AccessRemoteRead | verbs.AccessRemoteWrite
)

type region struct {
	grant
	windows users
	_       [24]byte // rounds the size to whole cache lines, since pins write to it
}

func (p *pd) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	switch {
	case len(buf) == 0:
		return nil, invalid("cannot register an empty buffer")
	case access&verbs.AccessRemoteWrite != 0 && access&verbs.AccessLocalWrite == 0:
		return nil, invalid("AccessRemoteWrite needs AccessLocalWrite")
	}
	r := &region{grant: grant{buf: buf, access: access}}
	if err := p.addGrant(&r.grant); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *region) Bytes() []byte { return r.buf }
func (r *region) Addr() uint64  { return addrOf(r.buf) }
func (r *region) LKey() uint32  { return r.lkey }
func (r *region) RKey() uint32  { return r.rkey }

func (r *region) Close() error {
	if err := r.windows.close(regionName, "bound windows"); err != nil {
		return err
	}
	r.guard.Lock()
	r.pd.removeGrant(&r.grant)
	return nil
}

type window struct {
	grant

	mu     sync.Mutex
	region *region // nil while unbound
	closed bool
}

func (p *pd) AllocWindow() (verbs.Window, error) {
	if !p.dev.attr.Windows {
		return nil, fmt.Errorf("soft: %s has no memory windows: %w", p.dev.attr.Name, errors.ErrUnsupported)
	}
	w := &window{}
	w.window = w
	w.guard.Lock()
	if err := p.addGrant(&w.grant); err != nil {
		return nil, err
	}
	return w, nil
}

// RKey returns lkey, which a window has no other use for and which binds leave alone.
func (w *window) RKey() uint32 { return w.lkey }

func (w *window) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return closed("memory window")
	}
	w.closed = true
	if w.region != nil {
		w.revokeLocked()
	}
	w.pd.removeGrant(&w.grant)
	return nil
}

func (w *window) revokeLocked() {
	w.guard.Lock()
	w.region.windows.done()
	w.region, w.qp, w.buf = nil, nil, nil
}

// runLocal carries out an OpBind or an OpInvalidate. The caller holds no pin.
func (q *qp) runLocal(e *sendWQE) verbs.Status {
	if e.op == verbs.OpBind && q.bind(e) || e.op == verbs.OpInvalidate && q.invalidate(e.rkey) {
		return verbs.StatusOK
	}
	return verbs.StatusBindError
}

func (q *qp) bind(e *sendWQE) bool {
	w, r := e.window, e.region
	need := verbs.AccessBind
	if e.access&verbs.AccessRemoteWrite != 0 {
		need |= verbs.AccessLocalWrite
	}
	if w.pd != q.pd || r.pd != q.pd || e.rkey>>8 != w.lkey>>8 || e.access&^accessRemote != 0 ||
		r.access&need != need || r.slice(addrOf(e.buf), len(e.buf)) == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed || w.region != nil || r.windows.add(regionName) != nil {
		return false
	}
	w.region, w.qp, w.buf, w.rkey, w.access = r, q, e.buf, e.rkey, e.access
	if q.dev.traits.LooseWindows {
		w.buf = r.buf
	}
	w.guard.Unlock()
	return true
}

func (q *qp) invalidate(rkey uint32) bool {
	g := q.dev.keys.lookup(rkey)
	if g == nil || g.window == nil {
		return false
	}
	w := g.window
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.qp != q || w.rkey != rkey {
		return false
	}
	w.revokeLocked()
	return true
}
