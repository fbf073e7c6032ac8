package region

import (
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A Window is a memory window with the key of its latest bind.
type Window struct {
	verbs.Window
	Key  uint32
	home *freeList
}

// TakeWindow returns an unbound window with a new key, for owner.
func (a *Arena) TakeWindow(owner uint64) (*Window, error) {
	var w *Window
	s := a.freeListOf(owner)
	s.mu.Lock()
	if n := len(s.windows); n > 0 {
		w, s.windows = s.windows[n-1], s.windows[:n-1]
	}
	s.wanted = true
	s.mu.Unlock()
	if w == nil {
		made, err := a.dom.PD.(verbs.WindowAllocator).AllocWindow()
		if err != nil {
			return nil, err
		}
		w = &Window{Window: made, Key: made.RKey(), home: s}
	}
	w.Key = w.Key&^0xff | (w.Key+1)&0xff
	return w, nil
}

// Discard closes a window that may still be bound to the block. Its link has ended.
func (b *Block) Discard(w *Window) {
	if link.CloseHard(w) != nil {
		b.Quarantine()
	}
}

// Release gives back a window that is known to be unbound. Its arena is still held.
func (w *Window) Release() {
	w.home.mu.Lock()
	defer w.home.mu.Unlock()
	w.home.windows = append(w.home.windows, w)
}
