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

// An mkey is the memory and the access rights that a key stands for. Each region and window has one.
//
// The device touches memory only between acquiring the mkey and releasing it, and holds it only for
// one copy or one non-blocking system call. A longer transfer acquires it again for each step.
// Revoking a key therefore never waits long, and no access follows it.
type mkey struct {
	// guard is read-locked while the key is acquired, and write-locked for as long as it is revoked.
	guard      sync.RWMutex
	buf        []byte
	lkey, rkey uint32
	access     verbs.Access
	pd         *pd
	window     *window // nil for a region
	qp         *qp     // the queue pair that a window is bound to
}

func (mk *mkey) release() {
	if mk != nil {
		mk.guard.RUnlock()
	}
}

// slice returns the n bytes at addr, or nil if they are not all inside.
func (mk *mkey) slice(addr uint64, n int) []byte {
	off, size := addr-addrOf(mk.buf), uint64(len(mk.buf))
	if off > size || uint64(n) > size-off {
		return nil
	}
	return mk.buf[off:][:n:n]
}

func addrOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// acquireLocal acquires the region that lkey names. It returns nil unless the region covers buf with
// the access needed.
func (p *pd) acquireLocal(lkey uint32, buf []byte, need verbs.Access) *mkey {
	mk := p.dev.keys.lookup(lkey)
	if mk == nil || mk.window != nil || mk.pd != p || !mk.guard.TryRLock() {
		return nil
	}
	if mk.lkey != lkey || mk.access&need != need || mk.slice(addrOf(buf), len(buf)) == nil {
		mk.release()
		return nil
	}
	return mk
}

// acquireRemote acquires the n bytes that q's peer names by rkey and addr. It returns nil if the peer
// may not access them.
func (q *qp) acquireRemote(rkey uint32, addr uint64, n int, need verbs.Access) (*mkey, []byte) {
	mk := q.dev.keys.lookup(rkey)
	if mk == nil || mk.pd != q.pd || !mk.guard.TryRLock() {
		return nil, nil
	}
	buf := mk.slice(addr, n)
	if buf == nil || mk.rkey != rkey || mk.access&need != need || mk.window != nil && mk.qp != q {
		mk.release()
		return nil, nil
	}
	return mk, buf
}

// A keyTable finds an mkey by its index, the top 24 bits of the key, without a lock.
type keyTable struct {
	entries atomic.Pointer[[]atomic.Pointer[mkey]]

	mu   sync.Mutex
	used uint32       // the highest index handed out; index 0 is never used
	free ring[uint32] // the last key of each free index
}

// keyQuarantine is how many indexes must be free before the oldest is reused, so that stale keys fail.
const keyQuarantine = 1024

func (t *keyTable) lookup(key uint32) *mkey {
	if s := t.entries.Load(); s != nil && int(key>>8) < len(*s) {
		return (*s)[key>>8].Load()
	}
	return nil
}

// add gives mk a local and a remote key. They differ, so that using one for the other fails.
func (t *keyTable) add(mk *mkey) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.free.len() > keyQuarantine:
		old := *t.free.at(0)
		t.free.pop()
		mk.lkey = old&^0xff | (old+1)&0x7f
	case t.used == 1<<24-1:
		return fmt.Errorf("soft: all memory keys are in use: %w", syscall.ENOMEM)
	default:
		t.used++
		mk.lkey = t.used << 8
	}
	mk.rkey = mk.lkey | 0x80
	var entries []atomic.Pointer[mkey]
	if s := t.entries.Load(); s != nil {
		entries = *s
	}
	if int(t.used) >= len(entries) {
		grown := make([]atomic.Pointer[mkey], max(64, 2*len(entries)))
		for i := range entries {
			grown[i].Store(entries[i].Load())
		}
		t.entries.Store(&grown)
		entries = grown
	}
	entries[mk.lkey>>8].Store(mk)
	return nil
}

func (t *keyTable) remove(mk *mkey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.entries.Load())[mk.lkey>>8].Store(nil)
	*t.free.push() = mk.lkey
}

func (p *pd) addKey(mk *mkey) error {
	if err := p.users.add(pdName); err != nil {
		return err
	}
	mk.pd = p
	err := p.dev.keys.add(mk)
	if err != nil {
		p.users.done()
	}
	return err
}

func (p *pd) removeKey(mk *mkey) {
	p.dev.keys.remove(mk)
	p.users.done()
}

const (
	regionName   = "memory region"
	accessRemote = verbs.AccessRemoteRead | verbs.AccessRemoteWrite
)

type region struct {
	mkey
	windows refCount
	_       [24]byte // rounds the size to whole cache lines, since every acquire writes to guard
}

func (p *pd) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	switch {
	case len(buf) == 0:
		return nil, invalid("cannot register an empty buffer")
	case access&verbs.AccessRemoteWrite != 0 && access&verbs.AccessLocalWrite == 0:
		return nil, invalid("AccessRemoteWrite needs AccessLocalWrite")
	}
	r := &region{mkey: mkey{buf: buf, access: access}}
	if err := p.addKey(&r.mkey); err != nil {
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
	r.pd.removeKey(&r.mkey)
	return nil
}

type window struct {
	mkey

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
	if err := p.addKey(&w.mkey); err != nil {
		return nil, err
	}
	return w, nil
}

// RKey returns the key that the window was allocated with. It is kept in lkey, which binds do not
// change.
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
	w.pd.removeKey(&w.mkey)
	return nil
}

func (w *window) revokeLocked() {
	w.guard.Lock()
	w.region.windows.done()
	w.region, w.qp, w.buf = nil, nil, nil
}

// runLocal carries out an OpBind or an OpInvalidate. The caller must hold no mkey, since an
// invalidation waits for every holder.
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
	mk := q.dev.keys.lookup(rkey)
	if mk == nil || mk.window == nil {
		return false
	}
	w := mk.window
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.qp != q || w.rkey != rkey {
		return false
	}
	w.revokeLocked()
	return true
}
