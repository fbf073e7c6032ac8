package rpcrdma

import (
	"errors"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
	"github.com/goxprt/xprt/sendctx"
)

// A Requester is what the channels of one client share. Set its fields before the first Attach.
type Requester struct {
	Mu            *sync.Mutex
	MaxPayload    int
	ResendTimeout time.Duration // for a foreign server; negative for none
	Traffic       *rpcwire.Traffic
	// ConfirmedLocked takes the server's state for a channel that was attached early.
	ConfirmedLocked func(state []byte) error

	hints  replyHints
	pinned region.Account
}

// A clientPolicy is a [policy] towards a server.
type clientPolicy interface {
	policy
	// allowance returns the largest reply that call should be ready for, and what the policy adds
	// to the call's header.
	allowance(call *rpcwire.Call) (reply, header int)
	// sending notes that call is being sent, and returns the time-out for its header.
	sending(call *rpcwire.Call) (timeout uint64)
	// notify tells the server something, if it can be told.
	notify(n codec.Notice)
	// owed reports whether a notice waits to be acknowledged.
	owed() bool
}

// A ClientChannel is a client on one link: its [resume.Channel] and its [link.Source].
type ClientChannel struct {
	channel
	client *Requester
	caller rpcwire.Caller
	policy clientPolicy

	credits  int              // calls that may be in flight
	inFlight int              // calls that are sent and unanswered
	sent     []*rpcwire.Call  // those, by slot
	header   codec.RDMAHeader // of the message being received
	goodbye  goodbyeState
	commit   commitState
	revoking bool // invalidates are queued, which callers will wait for

	keys       keyring
	accesses   []*access // in progress
	toPost     fifo.Queue[*access]
	accessWent bool // since the last call
}

type goodbyeState uint8

const (
	staying goodbyeState = iota
	goodbyeDue
	goodbyeSent
	goodbyeAnswered
)

// AttachLocked opens a channel on l for calls in the given number of slots.
func (r *Requester) AttachLocked(caller rpcwire.Caller, s *resume.Session, l *link.Link, peer resume.Peer, slots int) *ClientChannel {
	ch := &ClientChannel{
		channel: newChannel(r.Mu, r.Traffic, s, l, peer, slots),
		client:  r, caller: caller, sent: make([]*rpcwire.Call, slots),
	}
	ch.sender, ch.memory = new(l.Sender(ch, r.Mu)), &region.Holder{Link: l, Share: region.Clients}
	if peer.Foreign {
		ch.policy = &towardForeignServer{ch: ch, sentAt: make([]time.Time, slots)}
	} else {
		policy := &towardXprtServer{ch: ch, slots: make([]slotNews, slots)}
		ch.policy, ch.keys = policy, keyring{ch: ch, control: &policy.control}
		ch.credits = max(1, min(ch.backed, grant(ch.commonDepth(peer))))
		if serverShares(peer) {
			ch.borrower = &borrower{link: l, receives: firstReceives}
		}
	}
	return ch
}

// Connected implements [rpcwire.CallWire].
func (ch *ClientChannel) Connected() bool { return ch.commit == confirmed && ch.link.Err() == nil }

// SpareCreditsLocked implements [rpcwire.CallWire].
func (ch *ClientChannel) SpareCreditsLocked() int { return ch.credits - ch.inFlight }

// NotifyLocked implements [rpcwire.CallWire]. A release waits for the next tick, since the
// slot's next call usually makes it needless.
func (ch *ClientChannel) NotifyLocked(n codec.Notice) { ch.policy.notify(n) }

// Receive implements [resume.Channel].
func (ch *ClientChannel) Receive(msg []byte) {
	ch.mu.Lock()
	ch.receiveLocked(ch.policy, msg)
	over := ch.goodbye == goodbyeAnswered
	ch.mu.Unlock()
	if over {
		ch.session.End(nil)
	}
}

// sentLocked returns the call to an xprt server that waits for an answer with this XID, or nil.
func (ch *ClientChannel) sentLocked(xid uint32) *rpcwire.Call {
	if i := codec.XIDSlot(xid); i < len(ch.sent) && ch.sent[i] != nil && ch.sent[i].XID == xid {
		return ch.sent[i]
	}
	return nil
}

// answerLocked hands a call the message that is being received.
func (ch *ClientChannel) answerLocked(call *rpcwire.Call, body []byte) {
	h := &ch.header
	final := h.Fault != codec.FaultRoom
	ch.inFlight--
	ch.sent[call.Slot] = nil
	ch.link.Note(link.Delivered)
	if !call.Abandoned() {
		for _, chunk := range h.Writes {
			ch.countReceived(uint64(chunk.Size()))
		}
		ch.countReceived(uint64(h.Reply.Size()))
		call.Answer = rpcwire.Answer{XID: h.XID, Message: call.Keep(body)}
		chunks, _ := call.Loan.(*Chunks)
		call.Answer.Err = chunks.read(&call.Answer, h)
		chunks.invalidateLocked() // so that they are done by the time that the caller runs
	}
	ch.caller.AnsweredLocked(call, final)
}

// Polled implements [resume.Channel].
func (ch *ClientChannel) Polled() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.PumpLocked()
}

// Tick implements [resume.Channel].
func (ch *ClientChannel) Tick(ping bool) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.state != closed {
		ch.policy.tick(ping)
		ch.PumpLocked()
	}
}

// Close implements [resume.Channel].
func (ch *ClientChannel) Close() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.closeLocked()
}

func (ch *ClientChannel) closeLocked() {
	if ch.state == closed {
		return
	}
	ch.state = closed
	ch.wakeAccessesLocked()
	ch.memory.Close()
	ch.caller.DetachedLocked(ch.ending())
	if ch.goodbye >= goodbyeSent {
		go ch.session.End(nil) // the caller holds the session's lock
	}
}

func (ch *ClientChannel) ending() rpcwire.Ending {
	switch cause := ch.link.Err(); {
	case ch.commit == refused:
		return rpcwire.Refused
	case cause == nil: // the session has left it, as for silence, which a large call can pass for
		return rpcwire.Dropped
	case errors.Is(cause, resume.ErrDropped), errors.Is(cause, errUnanswered), errors.Is(cause, errFence):
		return rpcwire.Dropped
	}
	return rpcwire.Failed
}

// Owed implements [resume.Channel].
func (ch *ClientChannel) Owed() (owed bool, bytes int) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.state == closed {
		return false, 0
	}
	for _, call := range ch.sent {
		if call != nil {
			bytes += call.Volume()
		}
	}
	for _, a := range ch.accesses {
		bytes += a.bytes
	}
	return ch.inFlight > 0 || len(ch.accesses) > 0 || ch.policy.owed(), bytes
}

// Due implements [link.Source].
func (ch *ClientChannel) Due() bool {
	if ch.state == closed || !ch.revoking && ch.caller.CorkedLocked() {
		return false
	}
	return ch.inFlight < ch.credits && ch.caller.WaitingLocked() != nil && ch.borrower.maySend() ||
		ch.windows.Len() > 0 || ch.toPost.Len() > 0 || ch.policy.due()
}

// Fill implements [link.Source].
func (ch *ClientChannel) Fill(batch *sendctx.Ring) (added bool) {
	for batch.Room() > 0 && ch.addLocked(batch) {
		added = true
	}
	ch.revoking = ch.revoking && ch.windows.Len() > 0
	return added
}

// addLocked adds one work request to a batch that has room, and reports whether it did.
func (ch *ClientChannel) addLocked(batch *sendctx.Ring) bool {
	switch {
	case ch.windows.Len() > 0:
		ch.addWindowRequest(batch)
	case ch.policy.due():
		ch.policy.add(batch)
	case (ch.accessWent || ch.toPost.Len() == 0) && ch.addNextCallLocked(batch): // calls and accesses take turns
		ch.accessWent = false
	case ch.toPost.Len() > 0:
		ch.addAccessLocked(batch)
		ch.accessWent = true
	default:
		return false
	}
	return true
}

func (ch *ClientChannel) addNextCallLocked(batch *sendctx.Ring) (added bool) {
	if ch.inFlight >= ch.credits || ch.borrower != nil && ch.borrower.receives == 0 {
		return false
	}
	call := ch.caller.NextLocked()
	if call != nil {
		ch.addCallLocked(batch, call)
	}
	return call != nil
}

func (ch *ClientChannel) addCallLocked(batch *sendctx.Ring, call *rpcwire.Call) {
	ch.inFlight++
	ch.borrower.spend()
	ch.sent[call.Slot] = call
	ch.link.Note(link.Sent)
	timeout := ch.policy.sending(call)
	if call.Abandoned() {
		ch.send(batch, ch.stage(batch, call.XID, codec.ProcAbandon))
		return
	}
	var h codec.RDMAHeader
	if chunks, ok := call.Loan.(*Chunks); ok {
		h = chunks.header
	}
	h.XID, h.Version, h.Credits, h.Timeout = call.XID, codec.RDMAVersion, uint32(ch.backed), timeout
	for _, s := range h.Reads {
		ch.countSent(uint64(s.Length))
	}
	msg := h.Append(ch.buffer(batch))
	if h.Proc == codec.ProcMsg {
		msg = call.AppendMessage(msg, call.XID, len(h.Reads) == 0)
	}
	ch.send(batch, msg)
}
