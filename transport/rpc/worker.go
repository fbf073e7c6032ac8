package rpc

import (
	"time"

	"github.com/goxprt/xprt/internal/link"
)

const (
	// loneCalls is how many calls in a row on one slot show that a client makes one at a time.
	loneCalls = 64
	// A handler that takes slowHandler or more keeps the CQ armed for the next waryCalls calls.
	slowHandler = 100 * time.Microsecond
	waryCalls   = 1024
)

// A crew is the goroutines that run one client's calls. It is guarded by the peer's mu.
//
// While tasks wait, some worker is on its way to them. A worker that takes a task and leaves others
// rouses the next, so a slow handler holds nothing up, while quick ones all run on the first worker
// before the second has woken. Posting the replies is a task too, behind the calls that came with
// them: so a batch of calls is answered with one post.
//
// A worker that stops polling to run a handler leaves the CQ unwatched for up to a lease, which
// saves the cost of notifications. Where calls overlap and a handler has been slow, the CQ is kept
// armed instead.
type crew struct {
	tasks     queue[*exchange] // nil stands for posting
	flushDue  bool             // that is among them
	roused    bool             // a worker is on its way
	poller    *worker          // the idle worker that polls the link, so that a call needs no hand-off
	idle      []*worker        // the others, the warmest last
	leastIdle int              // since the last tick
	worked    bool             // since the last tick
	lastSlot  *slot            // of the latest call
	overlap   int              // calls to come before the client counts as a lone caller
	wary      int              // calls to come before its handlers count as quick
	transfers int              // workers that wait for RDMA Reads or Writes
	movedAt   time.Time        // when one of them last ended, or the first began
	largest   int              // of those transfers, in bytes
}

type worker struct {
	signal    link.Signal
	dismissed bool
}

// noteSlotLocked learns from a new call's slot whether calls overlap: a lone caller keeps to one.
func (p *peer) noteSlotLocked(s *slot) {
	if p.overlap = max(0, p.overlap-1); s != p.lastSlot && p.lastSlot != nil {
		p.overlap = loneCalls
	}
	p.lastSlot, p.wary = s, max(0, p.wary-1)
}

func (p *peer) rouseLocked() {
	if p.roused || p.tasks.len() == 0 {
		return
	}
	p.roused = true
	switch n := len(p.idle); {
	case p.poller != nil:
		p.poller.signal.Notify()
		p.poller = nil
	case n > 0:
		p.idle[n-1].signal.Notify()
		p.idle[n-1], p.idle, p.leastIdle = nil, p.idle[:n-1], min(p.leastIdle, n-1)
	default:
		p.workers.Go(func() {
			p.mu.Lock()
			p.roused = false
			p.workLocked()
		})
	}
}

// workLocked is a worker's life. It unlocks.
func (p *peer) workLocked() {
	for w := new(worker); ; {
		for p.tasks.len() > 0 {
			if x := p.tasks.pop(); x != nil {
				p.rouseLocked()
				p.serveLocked(x)
			} else {
				p.flushDue = false
				p.pumpLocked()
			}
		}
		l := p.link
		if l == nil {
			break
		}
		p.worked = true
		l.RequestTick()
		if p.poller == nil {
			p.poller = w
		} else {
			p.idle, l = append(p.idle, w), nil
		}
		w.signal.Reset()
		p.mu.Unlock()
		w.signal.Wait(l, nil)
		p.mu.Lock()
		if w.dismissed {
			break
		}
		p.roused = false
	}
	p.mu.Unlock()
}

func (w *worker) dismiss() {
	w.dismissed = true
	w.signal.Notify()
}

func (p *peer) dismissIdleLocked() {
	p.worked = false
	p.trimCrewLocked()
}

// trimCrewLocked ends the workers that a whole tick had no use for.
func (p *peer) trimCrewLocked() {
	spare := p.leastIdle
	if !p.worked {
		p.overlap, p.wary, p.argBuffers = 0, 0, nil
		if spare = len(p.idle); p.poller != nil {
			p.poller.dismiss()
			p.poller = nil
		}
	}
	for _, w := range p.idle[:spare] {
		w.dismiss()
	}
	p.idle = p.idle[spare:]
	if p.worked {
		p.link.RequestTick()
	} else {
		p.idle = nil
	}
	p.worked, p.leastIdle = false, len(p.idle)
}
