package rpcrdma

import (
	"context"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A link that a client has left may still carry its Writes to the server. Before it repeats them on another, it
// has the server revoke all keys of the old one. That takes no credit, since handlers may be waiting for the Writes.

// FenceLocked implements [rpcwire.CallWire].
func (ch *ClientChannel) FenceLocked(ctx context.Context, id rpcwire.LinkID) error {
	r, ticket := &ch.keys, uint32(id)
	if r.fences == nil {
		r.fences = make(map[uint32]bool)
	}
	if !r.fences[ticket] {
		r.fences[ticket] = true
		r.control.tellKey(codec.KeyNotice{Kind: codec.NoticeFence, Ticket: ticket})
		ch.link.Note(link.Sent)
	}
	a := &access{ch: ch, transfer: transfer{mu: ch.mu}}
	ch.accesses = append(ch.accesses, a)
	defer a.leaveLocked()
	return a.awaitLocked(ctx, func() bool { return !r.fences[ticket] })
}

// fence answers a NoticeFence, now or when it is true.
func (s *keyIssuer) fence(ticket uint32) error {
	if s.fences[ticket] {
		return rpcwire.ProtocolError("it repeats the fence of link %d", ticket)
	}
	ch, answer := s.ch, codec.KeyNotice{Kind: codec.NoticeFenced, Ticket: ticket}
	revoked := ch.service.FenceLocked(rpcwire.LinkID(ticket))
	if revoked == nil {
		s.control.tellKey(answer)
		return nil
	}
	if s.fences == nil {
		s.fences = make(map[uint32]bool)
	}
	s.fences[ticket] = true
	go func() {
		<-revoked
		ch.mu.Lock()
		defer ch.mu.Unlock()
		delete(s.fences, ticket)
		s.control.tellKey(answer)
		ch.PumpLocked()
	}()
	return nil
}

// RevokeKeysLocked retires the channel. It returns what is closed when its last key is revoked, or nil if it has none.
func (ch *ServerChannel) RevokeKeysLocked() <-chan struct{} {
	ch.RetireLocked()
	s := &ch.keys
	if s.live > 0 && s.revoked == nil {
		s.revoked = make(chan struct{})
	}
	return s.revoked
}

// SpentLocked reports whether the channel is closed, and has no key left.
func (ch *ServerChannel) SpentLocked() bool { return ch.state == closed && ch.keys.live == 0 }
