package rpc

import (
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A dispatcher gives a client's calls, or a server's callbacks to one client, their slots,
// and keeps them through links and sessions. This
// file has its slots, dispatcher_call.go the caller's side, dispatcher_wire.go its sessions and wires, and
// lane.go what each wire sees of it.
type dispatcher struct {
	cfg        *settings
	failures   atomic.Uint64
	needServer func() // runs under mu when a call waits and there is no session

	// mu is the client's or the peer's: both directions of a session share one.
	// It comes after the session's lock: no method of the session that locks is called under it.
	// The link's handlers take it, so nothing waits, polls or posts under it.
	mu      *sync.Mutex
	closed  bool
	lastEnd error                // of the last session
	line    fifo.Queue[*pending] // the calls that wait for a slot
	woken   int                  // callers that are about to run, and so to post what is queued
	lostAt  time.Time            // when the last link went
	lastXID uint32               // for a foreign server
	trials  uint64               // begun by the lanes' poison detectors
	count   clientCounters
	changed chan struct{} // closed for the accesses that wait for a lane; nil if none does

	// These start anew with each session.
	session    session        // has had a link, and has not ended
	foreign    bool           // the server is not xprt, so it remembers no call
	leaving    bool           // no more calls start on this session
	server     codec.RPCState // as it was stated first
	maxPayload int
	slots      []callSlot
	free       []*callSlot // a stack, so that the next call releases the latest reply

	lanes   []*lane          // empty between links; replaced, never changed in place, since a pump releases mu
	retired []rpcwire.LinkID // links that have gone with calls on them, and that the server may still be reading
}

// A callSlot is the right to have one call unanswered.
type callSlot struct {
	index int
	call  *pending
	xid   uint32 // of the last call that had a final answer

	// A call that was on a lost link is sent on no other until the server has retired that.
	fenced bool
	behind rpcwire.LinkID
}

func (d *dispatcher) init(mu *sync.Mutex, cfg *settings, needServer func()) {
	d.mu, d.cfg, d.needServer, d.maxPayload = mu, cfg, needServer, cfg.MaxPayload
	d.lastXID = rand.Uint32()
}

func (d *dispatcher) pump() {
	d.mu.Lock()
	d.pumpAndUnlock()
}

// pumpAndUnlock is how a caller lets go of mu: others may have left their calls for it to post.
func (d *dispatcher) pumpAndUnlock() {
	d.pumpLocked()
	d.mu.Unlock()
}

func (d *dispatcher) pumpLocked() {
	for _, l := range d.lanes {
		l.wire.PumpLocked()
	}
}

// seatLocked gives p a slot, or a place in the line for one.
func (d *dispatcher) seatLocked(p *pending) {
	p.exposure = neverSent
	if len(d.free) > 0 && !d.leaving {
		d.assignLocked(p)
		return
	}
	p.state = stateInLine
	d.line.Push(p)
	if d.session != nil {
		d.noteStallLocked(p)
	} else {
		d.needServer()
	}
}

func (d *dispatcher) noteStallLocked(p *pending) {
	if !p.stalled {
		p.stalled = true
		d.count.stalls++
	}
}

func (d *dispatcher) assignLocked(p *pending) {
	s := d.free[len(d.free)-1]
	d.free = d.free[:len(d.free)-1]
	s.call = p
	p.state, p.slot, p.Slot = stateHeld, s, s.index
	if d.foreign {
		p.XID = d.newXIDLocked()
	} else {
		p.XID = codec.NextXID(s.xid)
	}
}

func (d *dispatcher) newXIDLocked() uint32 {
	d.lastXID++
	return d.lastXID
}

// admitLocked gives free slots to the calls in line, or says goodbye if the session has done its work.
func (d *dispatcher) admitLocked() {
	for d.line.Len() > 0 && len(d.free) > 0 && !d.leaving {
		p := d.line.Pop()
		d.assignLocked(p)
		d.wakeLocked(p)
	}
	if d.leaving && (d.closed || len(d.free) == len(d.slots)) {
		d.notifyAllLocked(codec.Notice{Kind: codec.NoticeBye})
	}
}

func (d *dispatcher) notifyAllLocked(n codec.Notice) {
	for _, l := range d.lanes {
		l.wire.NotifyLocked(n)
	}
}

// vacateLocked frees p's slot.
func (d *dispatcher) vacateLocked(p *pending) {
	d.free = append(d.free, p.slot)
	p.slot.call, p.slot.fenced, p.slot = nil, false, nil
	d.admitLocked()
}

// abandonLocked takes a call from its caller. One that the server may have keeps its slot until the
// final answer: the slot's next XID depends on it, and so does the credit.
func (d *dispatcher) abandonLocked(p *pending, expired bool) {
	switch p.state {
	case stateInLine:
		fifo.Remove(&d.line, p)
	case stateQueued:
		p.state = stateHeld
		fifo.Remove(&p.lane.ready, p)
		p.lane.poison.remove(p)
		p.lane.unload(p)
	case stateSent:
		p.lane.poison.remove(p)
	}
	if p.slot == nil {
		return
	}
	if p.exposure == neverSent {
		d.vacateLocked(p)
		return
	}
	p.AbandonLocked()
	switch {
	case p.state != stateSent:
		d.settleLocked(p, d.firstLaneLocked())
	case expired:
		p.lane.wire.NotifyLocked(codec.Notice{Kind: codec.NoticeDeadline, XID: p.XID})
	default:
		p.lane.wire.NotifyLocked(codec.Notice{Kind: codec.NoticeCancel, XID: p.XID})
	}
}

// settleLocked deals with an abandoned call that is not on a link. An xprt server must be told of it: on
// l, or if that is nil, later.
func (d *dispatcher) settleLocked(p *pending, l *lane) {
	switch {
	case d.foreign:
		d.vacateLocked(p)
	case l != nil && !p.slot.fenced:
		l.load(p)
		l.enqueueLocked(p)
	}
}

// failLineLocked ends the calls that wait for a slot.
func (d *dispatcher) failLineLocked(err error) {
	for d.line.Len() > 0 {
		p := d.line.Pop()
		p.state, p.err = stateHeld, err
		d.wakeLocked(p)
	}
}

// leaveLocked follows the news that the server is closing.
func (d *dispatcher) leaveLocked() {
	d.leaving = true
	d.admitLocked()
	d.wakeLineLocked()
}

// closeLocked fails all calls, and says goodbye.
func (d *dispatcher) closeLocked() {
	d.closed, d.leaving = true, true
	d.admitLocked()
	d.wakeAllLocked()
}

// wakeLocked tells whoever waits for p to look again.
func (d *dispatcher) wakeLocked(p *pending) {
	if p.caller == callerAsleep {
		p.caller = callerWoken
		d.woken++
		p.signal.Notify()
	}
}

func (d *dispatcher) wakeAllLocked() {
	for _, s := range d.slots {
		if s.call != nil {
			d.wakeLocked(s.call)
		}
	}
	d.wakeLineLocked()
}

// wakeLineLocked wakes those who have no slot.
func (d *dispatcher) wakeLineLocked() {
	if d.changed != nil {
		close(d.changed)
		d.changed = nil
	}
	for _, p := range d.line.All() {
		d.wakeLocked(p)
	}
}
