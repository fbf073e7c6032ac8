package rpc

import (
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
)

var (
	errReplaced = fmt.Errorf("%w: another kind of server answers at the address", resume.ErrLost)
	errClosing  = fmt.Errorf("%w: the server is shutting down", resume.ErrRefused)
)

// joinLocked takes what the server has said on a new wire, which may be the first of a session.
func (d *dispatcher) joinLocked(s session, foreign bool, state codec.RPCState) error {
	if foreign {
		state = codec.RPCState{Slots: codec.MaxSlots, MaxPayload: maxPayload}
	}
	switch {
	case d.closed:
		return net.ErrClosed
	case d.session != nil && d.foreign != foreign:
		return errReplaced
	case d.session == nil && state.Closing:
		return errClosing
	case d.session == nil:
		d.beginSessionLocked(s, foreign, state)
	}
	d.leaving = d.leaving || state.Closing
	return nil
}

func (d *dispatcher) beginSessionLocked(s session, foreign bool, state codec.RPCState) {
	d.session, d.foreign, d.server, d.leaving = s, foreign, state, false
	d.maxPayload = int(min(uint32(d.cfg.MaxPayload), state.MaxPayload))
	d.slots = make([]callSlot, min(d.cfg.Credits, int(state.Slots)))
	for i := len(d.slots) - 1; i >= 0; i-- {
		d.slots[i] = callSlot{index: i, xid: codec.SlotXID(i)}
		d.free = append(d.free, &d.slots[i])
	}
	d.count.sessions++
}

// endSessionLocked fails the calls that may have run, and leaves the others for the next session.
func (d *dispatcher) endSessionLocked(cause error) {
	d.lastEnd = cause
	unknown := ErrOutcomeUnknown
	if cause != nil {
		unknown = fmt.Errorf("%w: %w", ErrOutcomeUnknown, cause)
	}
	for _, s := range d.slots {
		p := s.call
		if p == nil {
			continue
		}
		p.slot = nil
		if p.exposure != neverSent && !p.idempotent && p.err == nil {
			p.err = unknown
		}
		d.wakeLocked(p)
	}
	d.session, d.slots, d.free, d.retired, d.maxPayload = nil, nil, nil, nil, d.cfg.MaxPayload
	d.wakeLineLocked()
	if d.line.Len() > 0 {
		d.needServer()
	}
}

// attachLocked opens l on wire. Unless it has joined others, its commit has retired every earlier link.
func (d *dispatcher) attachLocked(l *lane, wire rpcwire.CallWire, joined bool) {
	l.wire, l.poison.calm = wire, time.Now()
	d.lanes = append(slices.Clip(d.lanes), l)
	if !joined {
		d.retired = nil
	}
	for _, id := range d.retired {
		wire.NotifyLocked(codec.Notice{Kind: codec.NoticeRetire, XID: uint32(id)})
	}
	for i := range d.slots {
		s := &d.slots[i]
		s.fenced = s.fenced && joined
		d.catchUpLocked(s, l)
	}
	d.admitLocked()
	d.wakeAllLocked()
}

// catchUpLocked has l tell the server what a lost link may have failed to, about a slot that is on no lane.
func (d *dispatcher) catchUpLocked(s *callSlot, l *lane) {
	p := s.call
	if p != nil && p.lane != nil {
		return
	}
	if s.xid != codec.SlotXID(s.index) {
		l.wire.NotifyLocked(codec.Notice{Kind: codec.NoticeRelease, XID: s.xid})
	}
	if p != nil && p.Abandoned() {
		d.settleLocked(p, l)
	}
}

// detachLocked gives the calls on l back to their callers.
func (d *dispatcher) detachLocked(l *lane, how rpcwire.Ending) {
	d.lanes = slices.DeleteFunc(slices.Clone(d.lanes), func(other *lane) bool { return other == l })
	d.lostAt = time.Now()
	next, fenced := d.firstLaneLocked(), false
	for i := range d.slots {
		s := &d.slots[i]
		p := s.call
		if p == nil || p.lane != l && next != nil {
			continue
		}
		if p.state == stateSent {
			s.fenced, s.behind, fenced = true, l.id, true
		}
		l.takeBackLocked(p, how)
		if p.Abandoned() {
			d.settleLocked(p, nil)
		}
	}
	d.wakeLineLocked()
	l.poison.reset()
	if fenced {
		d.retired = append(d.retired, l.id)
		d.notifyAllLocked(codec.Notice{Kind: codec.NoticeRetire, XID: uint32(l.id)})
	}
	switch { // the caller may hold the session's lock
	case next != nil:
		d.carryOnLocked(next)
		go d.pump()
	case d.closed:
		go d.session.End(nil)
	}
}

// carryOnLocked follows the loss of one lane among several. next is one of the rest.
func (d *dispatcher) carryOnLocked(next *lane) {
	for i := range d.slots {
		d.catchUpLocked(&d.slots[i], next)
	}
	for _, l := range d.lanes {
		if len(l.poison.waiting) == 0 { // the next suspect's quiet time starts after the loss, as on a new link
			l.poison.calm = d.lostAt
		}
	}
}

// unfenceLocked lets the calls that were on a link go on, now that the server has said on l that it has retired it.
func (d *dispatcher) unfenceLocked(id rpcwire.LinkID, l *lane) {
	d.retired = slices.DeleteFunc(d.retired, func(other rpcwire.LinkID) bool { return other == id })
	for i := range d.slots {
		s := &d.slots[i]
		if !s.fenced || s.behind != id {
			continue
		}
		s.fenced = false
		d.wakeLocked(s.call)
		d.catchUpLocked(s, l)
	}
}
