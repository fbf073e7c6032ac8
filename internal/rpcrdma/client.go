package rpcrdma

import (
	"errors"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/sendctx"
)

// A Caller has the calls that a [ClientChannel] sends.
type Caller interface {
	// CorkedLocked reports whether to put posting off, because more calls are about to come.
	CorkedLocked() bool
	// WaitingLocked returns any call that waits to be sent, or nil.
	WaitingLocked() *Call
	// NextLocked returns the call to send now, or nil. From then on it counts as sent.
	NextLocked() *Call
	// AnsweredLocked reports a call's answer. One that is not final asks for larger chunks.
	AnsweredLocked(call *Call, final bool)
	// ServerClosingLocked reports that the server wants no more calls.
	ServerClosingLocked()
	// DetachedLocked reports the channel's end. It is deliberate if this side dropped a working link.
	DetachedLocked(deliberate bool)
}

// A Requester is what the channels of one client share. Set its fields before the first Attach.
type Requester struct {
	Mu            *sync.Mutex
	Caller        Caller
	MaxPayload    int
	ResendTimeout time.Duration // for a foreign server; negative for none
	Traffic       Traffic
	LastXID       uint32 // for a foreign server; start it at random

	hints replyHints
}

// NewXIDLocked returns the XID of a call to a foreign server.
func (r *Requester) NewXIDLocked() uint32 {
	r.LastXID++
	return r.LastXID
}

// A clientPolicy is a [policy] towards a server.
type clientPolicy interface {
	policy
	// allowance returns the largest reply that call should be ready for, and what the policy adds
	// to the call's header.
	allowance(call *Call) (reply, header int)
	// sending completes the header of a call that is being sent.
	sending(call *Call)
	// notify tells the server something, if it can be told.
	notify(n codec.Notice)
}

// A ClientChannel is a client on one link: its [resume.Channel] and its [link.Source].
type ClientChannel struct {
	channel
	client *Requester
	policy clientPolicy

	credits  int     // calls that may be in flight
	inFlight int     // calls that are sent and unanswered
	sent     []*Call // those, by slot
	windows  fifo.Queue[windowRequest]
	header   codec.RDMAHeader // of the message being received
	goodbye  goodbyeState
}

type goodbyeState uint8

const (
	staying goodbyeState = iota
	goodbyeDue
	goodbyeSent
	goodbyeAnswered
)

// AttachLocked opens a channel on l for calls in the given number of slots.
func (r *Requester) AttachLocked(s *resume.Session, l *link.Link, peer resume.Peer, slots int) *ClientChannel {
	ch := &ClientChannel{channel: newChannel(r.Mu, &r.Traffic, s, l, peer, slots), client: r, sent: make([]*Call, slots)}
	ch.sender = l.Sender(ch, r.Mu)
	if peer.Foreign {
		ch.policy = &towardForeignServer{ch: ch}
	} else {
		ch.policy = &towardXprtServer{ch: ch, slots: make([]slotNews, slots)}
		ch.credits = max(1, min(ch.backed, grant(int(peer.Hello.Credits))))
	}
	return ch
}

// SpareCreditsLocked returns how many more calls could be sent now.
func (ch *ClientChannel) SpareCreditsLocked() int { return ch.credits - ch.inFlight }

// NotifyLocked passes a notice to an xprt server. A release waits for the next tick, since the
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

// answerLocked hands a call the message that is being received.
func (ch *ClientChannel) answerLocked(call *Call, body []byte) {
	h := &ch.header
	final := h.Fault != codec.FaultRoom
	ch.inFlight--
	ch.sent[call.Slot] = nil
	ch.link.Note(link.Delivered)
	if !call.abandoned {
		for _, chunk := range h.Writes {
			ch.traffic.Received += uint64(chunk.Size())
		}
		ch.traffic.Received += uint64(h.Reply.Size())
		call.body = append(call.body[:0], body...)
		call.answer, *h = *h, call.answer
	}
	ch.client.Caller.AnsweredLocked(call, final)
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
	ch.state = closed
	cause := ch.link.Err()
	ch.client.Caller.DetachedLocked(errors.Is(cause, resume.ErrDropped) || errors.Is(cause, errUnanswered) || errors.Is(cause, errFence))
	if ch.goodbye >= goodbyeSent {
		go ch.session.End(nil) // the caller holds the session's lock
	}
}

// Due implements [link.Source].
func (ch *ClientChannel) Due() bool {
	caller := ch.client.Caller
	if ch.state == closed || caller.CorkedLocked() {
		return false
	}
	return ch.inFlight < ch.credits && caller.WaitingLocked() != nil || ch.windows.Len() > 0 || ch.policy.due()
}

// Fill implements [link.Source].
func (ch *ClientChannel) Fill(batch *sendctx.Ring) (added bool) {
	for batch.Room() > 0 && ch.addLocked(batch) {
		added = true
	}
	return added
}

// addLocked adds one work request to a batch that has room, and reports whether it did.
func (ch *ClientChannel) addLocked(batch *sendctx.Ring) bool {
	switch {
	case ch.windows.Len() > 0: // a call's binds must be ahead of it
		next := ch.windows.Pop()
		batch.Add(next.wr, next.done)
	case ch.policy.due():
		ch.policy.add(batch)
	case ch.inFlight >= ch.credits:
		return false
	default:
		call := ch.client.Caller.NextLocked()
		if call == nil {
			return false
		}
		ch.addCallLocked(batch, call)
	}
	return true
}

func (ch *ClientChannel) addCallLocked(batch *sendctx.Ring, call *Call) {
	ch.inFlight++
	ch.sent[call.Slot] = call
	ch.link.Note(link.Sent)
	ch.policy.sending(call)
	if call.abandoned {
		ch.send(batch, ch.stage(batch, call.XID, codec.ProcAbandon))
		return
	}
	h := &call.header
	h.XID, h.Version, h.Credits = call.XID, codec.RDMAVersion, uint32(ch.backed)
	for _, s := range h.Reads {
		ch.traffic.Sent += uint64(s.Length)
	}
	msg := h.Append(batch.Stage(0)[:0])
	if h.Proc == codec.ProcMsg {
		msg = call.appendMessage(msg, call.XID, len(h.Reads) == 0)
	}
	ch.send(batch, msg)
}
