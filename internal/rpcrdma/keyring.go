package rpcrdma

import (
	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A keyring is a client's keys to exports on one link. The channel's lock guards it.
type keyring struct {
	ch         *ClientChannel
	control    *control
	byHandle   map[codec.Handle]*heldKey // those that new accesses may use
	byTicket   map[uint32]*heldKey       // those, and the recalled ones that are still in use
	lastTicket uint32
	fences     map[uint32]bool // asked for and unanswered, by link
}

type keyState uint8

const (
	keyAsked keyState = iota
	keyHeld
	keyRecalled // it works until it is returned, which follows its last use
	keyDenied
)

type heldKey struct {
	ticket uint32
	handle codec.Handle
	state  keyState
	users  int
	answer codec.KeyNotice
}

// use returns the key to an export, which it asks for if need be; or nil if the ring is full of keys in use.
func (r *keyring) use(h codec.Handle) *heldKey {
	k := r.byHandle[h]
	if k == nil {
		if len(r.byTicket) >= MaxKeys && !r.evict() {
			return nil
		}
		k = r.ask(h)
	}
	k.users++
	return k
}

func (r *keyring) ask(h codec.Handle) *heldKey {
	if r.byHandle == nil {
		r.byHandle, r.byTicket = make(map[codec.Handle]*heldKey), make(map[uint32]*heldKey)
	}
	r.lastTicket++
	for r.byTicket[r.lastTicket] != nil {
		r.lastTicket++
	}
	k := &heldKey{ticket: r.lastTicket, handle: h}
	r.byHandle[h], r.byTicket[k.ticket] = k, k
	r.control.tellKey(codec.KeyNotice{Kind: codec.NoticeAskKey, Ticket: k.ticket, Handle: h})
	return k
}

// evict returns any idle key, and reports whether there was one.
func (r *keyring) evict() bool {
	for _, k := range r.byHandle {
		if k.state == keyHeld && k.users == 0 {
			r.withdraw(k)
			return true
		}
	}
	return false
}

// withdraw keeps a held key from new accesses.
func (r *keyring) withdraw(k *heldKey) {
	k.state = keyRecalled
	delete(r.byHandle, k.handle)
	r.returnIfDone(k)
}

// done ends a use, after the completion of all its work requests.
func (r *keyring) done(k *heldKey) {
	k.users--
	r.returnIfDone(k)
}

func (r *keyring) returnIfDone(k *heldKey) {
	if k.state == keyRecalled && k.users == 0 {
		delete(r.byTicket, k.ticket)
		r.control.tellKey(codec.KeyNotice{Kind: codec.NoticeReturnKey, Ticket: k.ticket})
	}
}

func (r *keyring) heed(n codec.KeyNotice) error {
	k := r.byTicket[n.Ticket]
	switch {
	case n.Kind == codec.NoticeKey && k != nil && k.state == keyAsked:
		k.state, k.answer = keyHeld, n
		if n.Status != codec.ExportOK {
			k.state = keyDenied
			delete(r.byHandle, k.handle)
			delete(r.byTicket, k.ticket)
		}
		r.ch.wakeAccessesLocked()
	case n.Kind == codec.NoticeRecallKey && (k == nil || k.state == keyRecalled): // it has crossed the return
	case n.Kind == codec.NoticeRecallKey && k.state == keyHeld:
		r.withdraw(k)
	case n.Kind == codec.NoticeFenced && r.fences[n.Ticket]:
		delete(r.fences, n.Ticket)
		r.ch.wakeAccessesLocked()
	default:
		return rpcwire.ProtocolError("the notice %d about the key %d is out of turn", n.Kind, n.Ticket)
	}
	return nil
}
