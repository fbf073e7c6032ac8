package rpcrdma

import (
	"errors"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

var errRetired = errors.New("the peer has left this link for its others")

// A Responder is what all the channels of one server share. Set its fields before the first Attach.
type Responder struct {
	Links       *resume.Config
	Credits     int
	MaxPayload  int
	SpareMemory int64 // as in [region.Arena.KeepAtMost]
	Closing     atomic.Bool

	floor region.Floor
}

// A serverPolicy is a [policy] towards a client.
type serverPolicy interface {
	policy
	// fault makes x's answer a fault, and not an RPC reply.
	fault(x *exchange, fault codec.Fault, text []byte)
	// resendsAfter reports whether a call that lacks memory should lose its link, not be refused.
	resendsAfter(shortage error) bool
	// announceClosing tells the client that the server is closing, and reports whether it can be told.
	announceClosing() bool
	// notify tells the client something about a call, if it can be told.
	notify(n codec.Notice)
}

// A ServerChannel is a server on one client's link: its [resume.Channel] and its [link.Source].
type ServerChannel struct {
	channel
	server  *Responder
	service rpcwire.Service
	policy  serverPolicy
	beside  *ClientChannel // the other direction on its link, or nil
	keys    keyIssuer

	outbox     fifo.Queue[*exchange]
	unanswered int // exchanges whose answer has not been posted
	transfers  transferWatch
	pinned     region.Account
	replyLimit int  // of a backward channel: the server's MaxPayload
	armed      bool // as told to the link
}

// AttachLocked opens a channel on l. mu guards service and traffic.
func (r *Responder) AttachLocked(
	mu *sync.Mutex, service rpcwire.Service, traffic *rpcwire.Traffic, s *resume.Session, l *link.Link, peer resume.Peer,
) *ServerChannel {
	ch := &ServerChannel{
		channel: newChannel(mu, traffic, s, l, peer, r.Credits),
		server:  r, service: service,
	}
	ch.sender, ch.memory = new(l.Sender(ch, mu)), &region.Holder{Link: l, Share: region.Servers}
	if peer.Foreign {
		r.floor.Measure(l) // only a foreign client's answer depends on it
		ch.policy = &towardForeignClient{ch: ch, since: time.Now()}
		l.RequestTick()
	} else {
		policy := &towardXprtClient{ch: ch}
		ch.policy, ch.keys = policy, keyIssuer{ch: ch, control: &policy.control}
	}
	if l.Shared() {
		ch.lender = &lender{link: l, granted: firstReceives}
	}
	return ch
}

// holdArena returns the link's arena for use until ch.memory.Release, or nil if the domain is gone.
func (ch *ServerChannel) holdArena() *region.Arena {
	arena := ch.memory.Hold()
	if arena != nil {
		arena.KeepAtMost(ch.server.SpareMemory)
	}
	return arena
}

// Block implements [rpcwire.ServeWire].
func (ch *ServerChannel) Block(n int) (*region.Block, error) {
	var arena *region.Arena
	if !ch.backward { // such a reply is copied, and the link's arena is a client's
		arena = ch.holdArena()
	}
	if arena != nil {
		defer ch.memory.Release()
	}
	return arena.Get(n, ch.session.Serial())
}

// NotifyLocked implements [rpcwire.ServeWire].
func (ch *ServerChannel) NotifyLocked(n codec.Notice) { ch.policy.notify(n) }

// AnnounceClosingLocked implements [rpcwire.ServeWire].
func (ch *ServerChannel) AnnounceClosingLocked() (inUse bool) {
	inUse = ch.policy.announceClosing() || ch.unanswered > 0 || ch.transfers.running > 0
	ch.PumpLocked()
	return inUse
}

// Receive implements [resume.Channel].
func (ch *ServerChannel) Receive(msg []byte) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.receiveLocked(ch.policy, msg)
}

// Polled implements [resume.Channel].
func (ch *ServerChannel) Polled() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.state != closed {
		ch.service.PolledLocked()
	}
}

// Tick implements [resume.Channel].
func (ch *ServerChannel) Tick(ping bool) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.state != closed {
		ch.service.TickLocked()
		ch.transfers.tick(ch.link, ch.server.Links)
		ch.policy.tick(ping)
		ch.PumpLocked()
	}
}

// Close implements [resume.Channel].
func (ch *ServerChannel) Close() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.closeLocked()
}

// RetireLocked closes the channel, and any other on its link, without waiting for the session to. It
// takes the link down.
func (ch *ServerChannel) RetireLocked() {
	ch.link.Fail(errRetired)
	if ch.beside != nil {
		ch.beside.closeLocked()
	}
	ch.closeLocked()
}

func (ch *ServerChannel) closeLocked() {
	if ch.state == closed {
		return
	}
	ch.state = closed
	for ch.outbox.Len() > 0 {
		ch.retireLocked()
	}
	ch.keys.closeLocked()
	ch.memory.Close()
	ch.service.DetachedLocked()
}

// Owed implements [resume.Channel]. A client that waits for a transfer watches the link itself.
func (*ServerChannel) Owed() (owed bool, bytes int) { return false, 0 }

// Due implements [link.Source].
func (ch *ServerChannel) Due() bool {
	return ch.state != closed && (ch.hasWorkLocked() || ch.armed != ch.service.WaryLocked())
}

// Fill implements [link.Source].
func (ch *ServerChannel) Fill(batch *sendctx.Ring) (added bool) {
	ch.armed = ch.service.WaryLocked()
	ch.link.KeepArmed(ch.armed)
	for ; batch.Room() > 0 && ch.hasWorkLocked(); added = true {
		ch.borrower.spend() // only callbacks have one, and all their work is messages
		switch {
		case ch.windows.Len() > 0:
			ch.addWindowRequest(batch)
		case ch.policy.due():
			ch.policy.add(batch)
		default:
			ch.addLocked(batch, ch.outbox.Peek())
		}
	}
	return added
}

func (ch *ServerChannel) hasWorkLocked() bool {
	return (ch.outbox.Len() > 0 || ch.windows.Len() > 0 || ch.policy.due()) && ch.borrower.maySend()
}

// addLocked adds what is next of the first exchange in the outbox.
func (ch *ServerChannel) addLocked(batch *sendctx.Ring, x *exchange) {
	if x.transfer.unposted() {
		x.transfer.addTo(batch)
		if x.phase == reading && !x.transfer.unposted() {
			ch.retireLocked()
		}
		return
	}
	x.header.Credits = ch.creditWord()
	ch.send(batch, append(x.header.Append(ch.buffer(batch)), x.body...))
	ch.unanswered--
	if x.Slot != noSlot {
		ch.service.AnsweredLocked(&x.Exchange, x.header.Fault != codec.FaultRoom)
	}
	ch.retireLocked()
}

// retireLocked takes the first exchange out of the outbox, and passes it on if it has a transfer.
func (ch *ServerChannel) retireLocked() {
	x := ch.outbox.Pop()
	switch {
	case x.queued:
		x.queued = false
		x.settledLocked()
	case ch.state != closed:
		x.recycle()
	}
}
