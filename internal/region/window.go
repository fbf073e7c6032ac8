package region

import "github.com/goxprt/xprt/verbs"

// A Window is a memory window with the key of its latest bind.
type Window struct {
	verbs.Window
	Key uint32
}

// TakeWindow returns an unbound window with a new key.
func (a *Arena) TakeWindow() (*Window, error) {
	var w *Window
	memory.mu.Lock()
	if n := len(a.windows); n > 0 {
		w, a.windows = a.windows[n-1], a.windows[:n-1]
	}
	a.lent = true
	memory.mu.Unlock()
	if w == nil {
		made, err := a.dom.PD.(verbs.WindowAllocator).AllocWindow()
		if err != nil {
			return nil, err
		}
		w = &Window{Window: made, Key: made.RKey()}
	}
	w.Key = w.Key&^0xff | (w.Key+1)&0xff
	return w, nil
}

// PutWindow takes back a window that is known to be unbound.
func (a *Arena) PutWindow(w *Window) {
	memory.mu.Lock()
	defer memory.mu.Unlock()
	a.windows = append(a.windows, w)
}
