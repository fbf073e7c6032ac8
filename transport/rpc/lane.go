package rpc

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// maxCorked is how many calls may wait for a woken caller to post them.
const maxCorked = 32

// A lane is a dispatcher on one wire: that wire's [rpcwire.Caller]. The dispatcher's mu guards it.
type lane struct {
	d      *dispatcher
	id     rpcwire.LinkID
	wire   rpcwire.CallWire
	ready  fifo.Queue[*pending]
	poison poisonDetector
	pace   pace
}

// newLane returns a lane for attachLocked.
func (d *dispatcher) newLane(id rpcwire.LinkID) *lane {
	return &lane{d: d, id: id, poison: poisonDetector{turns: &d.trials, retry: d.pump}}
}

// firstLaneLocked returns the oldest lane, or nil.
func (d *dispatcher) firstLaneLocked() *lane {
	if len(d.lanes) == 0 {
		return nil
	}
	return d.lanes[0]
}

func (l *lane) connected() bool { return l.wire.Connected() }

// load puts p on the lane for one sending.
func (l *lane) load(p *pending) {
	p.lane = l
	if len(l.d.lanes) > 1 {
		l.pace.add(&p.burden, p.Volume())
	}
}

// unload takes p off the lane, if it is still on it.
func (l *lane) unload(p *pending) {
	l.pace.remove(&p.burden)
	p.lane = nil
}

// enqueueLocked offers p, which is loaded, to the wire.
func (l *lane) enqueueLocked(p *pending) {
	p.state = stateQueued
	if p.losses >= suspectAfter && !p.Abandoned() {
		l.poison.waiting = append(l.poison.waiting, p)
		return
	}
	if l.ready.Len() >= l.wire.SpareCreditsLocked() {
		l.d.noteStallLocked(p)
	}
	l.ready.Push(p)
}

// takeBackLocked makes it the caller's move again, at the end of the wire.
func (l *lane) takeBackLocked(p *pending, how rpcwire.Ending) {
	switch {
	case p.state != stateSent || p.Abandoned():
	case how == rpcwire.Refused:
		p.exposure = p.before
	case how == rpcwire.Failed && l.poison.blame(p, l.d.lostAt):
		p.err = errBreaksLink
	}
	if p.exposure == needsRoom {
		p.exposure = sentBefore
	}
	if p.state != stateAnswered {
		p.state = stateHeld
	}
	l.unload(p)
	l.d.wakeLocked(p)
}

func (l *lane) DetachedLocked(how rpcwire.Ending) { l.d.detachLocked(l, how) }

func (l *lane) RetiredLocked(id rpcwire.LinkID) { l.d.unfenceLocked(id, l) }

// CorkedLocked leaves posting to the last of the callers that a batch of replies has woken. They
// tend to call again at once, and so their calls share one post.
func (l *lane) CorkedLocked() bool { return l.d.woken > 0 && l.ready.Len() < maxCorked }

func (l *lane) FlushLocked() { l.d.pumpLocked() }

func (l *lane) WaitingLocked() *rpcwire.Call {
	switch {
	case l.ready.Len() > 0:
		return &l.ready.Peek().Call
	case len(l.poison.waiting) > 0:
		return &l.poison.waiting[0].Call
	}
	return nil
}

func (l *lane) NextLocked() *rpcwire.Call {
	p := l.poison.next()
	switch {
	case p != nil:
		l.poison.begin(p)
	case l.ready.Len() > 0:
		p = l.ready.Pop()
	default:
		return nil
	}
	if p.exposure == sentBefore && !p.Abandoned() {
		l.d.count.resends++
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

func (l *lane) AnsweredLocked(call *rpcwire.Call, final bool) {
	d := l.d
	p := d.slots[call.Slot].call
	if p.losses > 0 {
		l.poison.remove(p)
	}
	l.pace.measure(&p.burden)
	l.unload(p)
	d.wakeLocked(p)
	p.state = stateAnswered
	switch {
	case final:
		p.slot.xid = p.XID
		d.vacateLocked(p)
	case p.Abandoned():
		d.settleLocked(p, l)
	default:
		p.exposure = needsRoom
	}
}

func (l *lane) NewXIDLocked() uint32 { return l.d.newXIDLocked() }

func (l *lane) NoticeLocked(n codec.Notice) {
	switch d, i := l.d, codec.XIDSlot(n.XID); {
	case n.Kind == codec.NoticeClosing:
		d.leaveLocked()
	case n.Kind == codec.NoticeRunning && i < len(d.slots):
		if p := d.slots[i].call; p != nil && p.XID == n.XID && p.state == stateSent {
			p.lane.poison.acquit(p)
		}
	}
}
