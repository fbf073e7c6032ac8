package rpc

import (
	"fmt"
	"net"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// maxCorked is how many calls may wait for a woken caller to post them.
const maxCorked = 32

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
	d.session, d.slots, d.free, d.maxPayload = nil, nil, nil, d.cfg.MaxPayload
	if d.line.Len() > 0 {
		d.needServer()
	}
}

func (d *dispatcher) attachLocked(wire rpcwire.CallWire) {
	d.wire = wire
	d.poison.calm = time.Now()
	for _, s := range d.slots {
		if s.xid != codec.SlotXID(s.index) { // its release may have gone down with the last link
			wire.NotifyLocked(codec.Notice{Kind: codec.NoticeRelease, XID: s.xid})
		}
		if s.call != nil && s.call.Abandoned() {
			d.settleLocked(s.call)
		}
	}
	d.admitLocked()
	d.wakeAllLocked()
}

// The methods below make a dispatcher an [rpcwire.Caller].

func (d *dispatcher) DetachedLocked(how rpcwire.Ending) {
	d.wire, d.lostAt = nil, time.Now()
	for i := range d.slots {
		p := d.slots[i].call
		if p == nil {
			continue
		}
		switch {
		case p.state != stateSent || p.Abandoned():
		case how == rpcwire.Refused:
			p.exposure = p.before
		case how == rpcwire.Failed && d.poison.blame(p, d.lostAt):
			p.err = errBreaksLink
		}
		if p.exposure == needsRoom {
			p.exposure = sentBefore
		}
		if p.state != stateAnswered {
			p.state = stateHeld
		}
		d.wakeLocked(p)
		if p.Abandoned() {
			d.settleLocked(p)
		}
	}
	d.wakeLineLocked()
	d.poison.reset()
	d.ready.Reset()
	if d.closed {
		go d.session.End(nil) // the caller holds the session's lock
	}
}

// CorkedLocked leaves posting to the last of the callers that a batch of replies has woken. They
// tend to call again at once, and so their calls share one post.
func (d *dispatcher) CorkedLocked() bool { return d.woken > 0 && d.ready.Len() < maxCorked }

func (d *dispatcher) WaitingLocked() *rpcwire.Call {
	switch {
	case d.ready.Len() > 0:
		return &d.ready.Peek().Call
	case len(d.poison.waiting) > 0:
		return &d.poison.waiting[0].Call
	}
	return nil
}

func (d *dispatcher) NextLocked() *rpcwire.Call {
	p := d.poison.next()
	switch {
	case p != nil:
		d.poison.begin(p)
	case d.ready.Len() > 0:
		p = d.ready.Pop()
	default:
		return nil
	}
	if p.exposure == sentBefore && !p.Abandoned() {
		d.count.resends++
	}
	if p.losses > 0 {
		p.sentAt = time.Now()
	}
	if !p.posted { // once it is set, the caller reads it without the lock
		p.posted = true
	}
	p.state, p.before, p.exposure = stateSent, p.exposure, sentBefore
	return &p.Call
}

func (d *dispatcher) AnsweredLocked(call *rpcwire.Call, final bool) {
	p := d.slots[call.Slot].call
	if p.losses > 0 {
		d.poison.remove(p)
	}
	d.wakeLocked(p)
	p.state = stateAnswered
	switch {
	case final:
		p.slot.xid = p.XID
		d.vacateLocked(p)
	case p.Abandoned():
		d.settleLocked(p)
	default:
		p.exposure = needsRoom
	}
}

func (d *dispatcher) NewXIDLocked() uint32 {
	d.lastXID++
	return d.lastXID
}

func (d *dispatcher) NoticeLocked(n codec.Notice) {
	switch i := codec.XIDSlot(n.XID); {
	case n.Kind == codec.NoticeClosing:
		d.leaveLocked()
	case n.Kind == codec.NoticeRunning && i < len(d.slots):
		if p := d.slots[i].call; p != nil && p.XID == n.XID && p.state == stateSent {
			d.poison.acquit(p)
		}
	}
}
