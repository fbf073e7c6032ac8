package rpc

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/sendctx"
	"github.com/goxprt/xprt/verbs"
)

// A probe is the keepalive for a foreign client, which has no message for that: an RDMA Write of no
// bytes. It needs no key and no receive, and the client's device acknowledges it unseen. It is
// guarded by the peer's mu.
type probe struct {
	state   probeState
	since   time.Time // when the state began, or the client was last heard from
	heard   uint64    // the bytes received as of the last tick
	overdue bool      // at the last tick
}

type probeState uint8

const (
	probeIdle   probeState = iota
	probeDue               // waits for room in the send queue
	probePosted            // waits for its completion
)

// watchForeignLocked runs at each tick. It probes a foreign client that has been silent for
// KeepAlive, and drops one whose device does not answer.
func (p *peer) watchForeignLocked() {
	cfg, b, now := p.srv.cfg.links, &p.probe, time.Now()
	if cfg.KeepAlive < 0 {
		return
	}
	p.link.RequestTick()
	switch waited := now.Sub(b.since); {
	case b.heard != p.count.bytesReceived || p.transfers > 0: // transfers have a watch of their own
		b.since, b.heard, b.overdue = now, p.count.bytesReceived, false
	case b.heard == 0 && b.state == probeIdle && waited < cfg.HandshakeTimeout:
		// Until the client speaks, the link may not have been accepted, and a post would fail it.
	case b.state == probeIdle:
		if waited >= cfg.KeepAlive {
			b.state, b.since = probeDue, now
		}
	case b.overdue:
		p.link.Fail(link.ErrSilent)
	default: // one tick more, in case this process was paused with the completion unpolled
		b.overdue = waited >= cfg.PeerTimeout-cfg.KeepAlive
	}
}

func (p *peer) addProbeLocked(ring *sendctx.Ring) {
	p.probe.state = probePosted
	ring.Add(verbs.SendWR{Op: verbs.OpWrite}, (*probeCompleter)(p))
}

// A probeCompleter is a peer as the [sendctx.Completer] of its probe.
type probeCompleter peer

// Completed need not look at the error: a failed request ends the link, and a foreign client has
// only one.
func (p *probeCompleter) Completed(error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.probe = probe{since: time.Now(), heard: p.probe.heard}
}
