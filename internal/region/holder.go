package region

import (
	"sync"

	"github.com/goxprt/xprt/internal/link"
)

// A Holder holds a domain's arena for one link's transfers, so that they write to nothing that other links
// share. Set its fields before its first use.
type Holder struct {
	Link  *link.Link
	Share *Share

	mu     sync.Mutex // comes before the domain's locks
	arena  *Arena     // held from the first transfer until the link and its transfers have ended
	users  int
	closed bool
}

// Hold returns the arena for use until Release, or nil if the domain is gone.
func (h *Holder) Hold() *Arena {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.arena == nil {
		h.arena = hold(h.Link.Domain(), h.Share)
	}
	if h.arena != nil {
		h.users++
	}
	return h.arena
}

// Release ends a use. It does not block.
func (h *Holder) Release() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.users--
	h.letGoLocked()
}

// Close follows the end of the link. It does not block.
func (h *Holder) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	h.letGoLocked()
}

func (h *Holder) letGoLocked() {
	if h.closed && h.users == 0 && h.arena != nil {
		h.arena.dom.ReleaseSoon()
		h.arena = nil
	}
}
