package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"
)

var errNoFarewell = errors.New("it was sent away, and has not answered")

// Close sends the client away as [Server.Shutdown] would, and does not wait for it to go. So a handler may call it. The
// contexts of the client's streams end, and calls that it has sent run to their end. It may connect anew, as another Peer.
//
// It fails with [net.ErrClosed] if that has been done, or the client has gone. A server cannot be sent away.
func (p *Peer) Close() error {
	switch {
	case !p.isClient:
		return fmt.Errorf("rpc: close: %w: the Peer is a server; close the Client", errors.ErrUnsupported)
	case p.ctx.Err() != nil || p.dismissed.Swap(true):
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	if !p.goAway() {
		go p.seeOff()
	}
	return nil
}

// goAway tells a client to go, and ends its connection if nothing is left to wait for. It may be called again.
func (p *Peer) goAway() (ended bool) {
	if ended = p.conn.GoAway(); ended {
		p.conn.End(nil)
	}
	return ended
}

// seeOff returns when a client that was sent away has gone. No Shutdown's context limits that, so one that does not
// answer, and could go on calling, is dropped.
func (p *Peer) seeOff() {
	links, began := p.service.cfg.links, time.Now()
	for sleep(p.ctx, shutdownPoll) && !p.goAway() {
		if g := p.conn.group; g != nil && time.Since(began)-links.PeerTimeout > links.ResumeWindow && g.AwaitsFarewell() {
			p.conn.End(errNoFarewell)
		}
	}
}

// closeAtExpiry has a client sent away when its certificate expires. One that the user's own code has let in after its
// time stays, since it would only come back.
func (p *Peer) closeAtExpiry() {
	end := expiry(p.tls)
	if end.IsZero() {
		return
	}
	now := time.Now
	if cfg := p.service.cfg.TLS; cfg != nil && cfg.Time != nil {
		now = cfg.Time
	}
	if left := end.Sub(now()); left > 0 || len(p.tls.VerifiedChains) > 0 {
		timer := time.AfterFunc(left, func() { _ = p.Close() })
		context.AfterFunc(p.ctx, func() { timer.Stop() })
	}
}
