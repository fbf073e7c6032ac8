package transport

import (
	"cmp"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/resume"
)

const (
	// Unless the user has fixed it, a window grows from firstWindow to largestWindow.
	firstWindow   = 1 << 20
	largestWindow = 64 << 20
	// windowQuota is how much the windows of a listener's Conns may grow by together, in both directions.
	windowQuota = 256 << 20
)

// A receiveWindow is the room that a Conn offers its peer. Its positions are sequence numbers:
//
//	consumed <= received <= promised, and limit <= promised
type receiveWindow struct {
	size     uint64 // what is offered beyond the bytes read
	limit    uint64 // the Limit that frames carry; only a recall lowers it
	promised uint64 // how far the peer may send; it keeps an earlier, higher limit until it yields
	borrowed int    // from the listener's quota, for what is promised beyond the initial window
}

// windows returns the least and the most that a side's window may be.
func windows(cfg *resume.Config) (first, largest uint64) {
	return uint64(cmp.Or(cfg.Window, firstWindow)), uint64(cmp.Or(cfg.Window, largestWindow))
}

func (c *Conn) agreeOnWindow(peer codec.StreamState) {
	first, largest := windows(c.cfg)
	c.window = min(first, uint64(peer.Window))
	c.maxWindow = max(c.window, min(largest, uint64(peer.MaxWindow)))
	c.out.limit = c.window
	c.in.window = receiveWindow{size: c.window, limit: c.window, promised: c.window}
}

// advertise returns the limit to tell the peer.
func (in *inbound) advertise() uint64 {
	w := &in.window
	w.limit = max(w.limit, in.consumed+w.size)
	w.promised = max(w.promised, w.limit)
	return w.limit
}

// quota returns nil, which is no limit, on a dialer: its own program decides how many Conns it has.
func (c *Conn) quota() *mem.Quota {
	if c.listener == nil {
		return nil
	}
	return &c.listener.windows
}

// resizeWindowLocked moves the receive window towards size, within its bounds and its share of the quota.
func (c *Conn) resizeWindowLocked(size uint64) {
	w := &c.in.window
	want := int(min(max(size, c.window), c.maxWindow) - c.window)
	share := c.quota().Resize(w.borrowed, 0, want)
	w.size = c.window + uint64(share)
	promised := int(w.promised-c.in.consumed) - int(c.window)
	w.borrowed = c.quota().Resize(share, max(share, promised), 0)
}

// unusedWindowLocked returns how much a recall would take back.
func (c *Conn) unusedWindowLocked() uint64 {
	in := &c.in
	return in.window.promised - min(in.window.promised, max(in.consumed+in.window.size, in.received+c.window))
}

// yieldedLocked follows the peer's answer to a recall.
func (c *Conn) yieldedLocked() {
	w := &c.in.window
	w.promised = min(w.promised, max(w.limit, c.in.received+c.window))
}

// roomLocked returns how many bytes may be queued now. That is at most the initial window, so a recall never takes back
// room that a Write is using.
func (c *Conn) roomLocked() int {
	out := &c.out
	room := int(min(out.limit-out.written, c.window))
	if beyond := int(out.unacked()) - int(c.window); beyond+room > 0 && !c.ended { // the peer's window has grown
		out.borrowed = c.quota().Resize(out.borrowed, max(beyond, 0), beyond+room)
		return out.borrowed - beyond
	}
	return room
}

// overQuotaLocked reports whether writes are held up by the listener's quota, and not by the peer's window.
func (c *Conn) overQuotaLocked() bool {
	out := &c.out
	return c.listener != nil && out.limit > out.acked+c.window && c.roomLocked() < int(min(out.limit-out.written, c.window/8))
}

// trimWindowsLocked gives back the quota that is not in use, and reports whether any is still borrowed.
func (c *Conn) trimWindowsLocked() (borrowed bool) {
	out := &c.out
	out.borrowed = c.quota().Resize(out.borrowed, max(0, int(out.unacked())-int(c.window)), 0)
	return out.borrowed+c.in.window.borrowed > 0
}

func (c *Conn) releaseWindowsLocked() {
	c.quota().Resize(c.out.borrowed+c.in.window.borrowed, 0, 0)
	c.out.borrowed, c.in.window.borrowed = 0, 0
}
