package oncrdma

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// liveness is what a server knows of its client's health. The association's lock guards it.
//
// Such a client has no message for a keepalive, so a silent one is probed with an RDMA Write of no bytes. That needs no key
// and no receive, and the client's device acknowledges it unseen. A link is lost when neither a probe nor any piece of a
// transfer completes for PeerTimeout. Messages do not count then: a client that posts no receive may still send.
type liveness struct {
	since   time.Time // of the last sign of life
	heard   uint64    // the bytes received as of the last tick
	pieces  int       // how many are being transferred
	moved   bool      // a piece or a probe has ended since the last tick
	probe   *completion
	overdue bool // PeerTimeout had passed at the last tick
}

// Tick implements [resume.Channel].
func (ch *serverChannel) Tick(bool) {
	ch.server.mu.Lock()
	defer ch.server.mu.Unlock()
	if !ch.closed && ch.server.opts.Links.KeepAlive >= 0 {
		ch.link.RequestTick()
		ch.checkClientLocked(time.Now())
	}
	ch.sender.PumpLocked()
}

func (ch *serverChannel) checkClientLocked(now time.Time) {
	v, cfg := &ch.liveness, ch.server.opts.Links
	if v.probe != nil && v.probe.succeeded() {
		v.probe, v.moved = nil, true
	}
	heard, owed := ch.received.Load(), v.pieces > 0 || v.probe != nil
	switch silence := now.Sub(v.since); {
	case v.moved, !owed && heard != v.heard:
		v.since, v.heard, v.moved, v.overdue = now, heard, false, false
	case owed && v.overdue:
		ch.link.Fail(link.ErrSilent)
	case owed: // one tick more, in case this process was paused with the completion unpolled
		v.overdue = silence >= cfg.PeerTimeout
	case heard == 0 && silence < cfg.HandshakeTimeout:
		// Until the client speaks, the link may not have been accepted, and a post would fail it.
	case silence >= cfg.KeepAlive:
		v.probe, v.since = new(completion), now.Add(-cfg.KeepAlive)
		ch.postLocked(verbs.SendWR{Op: verbs.OpWrite}, v.probe)
	}
}

// beginPieceLocked starts the clock, if nothing else is owed.
func (v *liveness) beginPieceLocked() {
	v.moved = v.moved || v.pieces == 0 && v.probe == nil
	v.pieces++
}

func (v *liveness) endPieceLocked() {
	v.moved = true
	v.pieces--
}
