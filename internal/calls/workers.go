package calls

import (
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
)

const (
	// restLimit is how long a worker waits for more to do, or up to twice that.
	restLimit = time.Second
	// After a handler that took slowHandler or more, the next waryCalls run with the CQ armed. Else nobody may look
	// at it for a poller's lease, which saves a notification for each call.
	slowHandler = 100 * time.Microsecond
	waryCalls   = 1024
)

// workers are the goroutines that run the peer's calls, and write what no user's goroutine does.
//
// While there is work, one is on its way to it. A worker that takes a call and leaves other work rouses the next. So
// a slow handler holds nothing up, while quick ones all run on the first worker before the second has woken.
type workers struct {
	running sync.WaitGroup // also counts the replies that are being withdrawn

	ready     fifo.Queue[*incoming]
	roused    bool
	polling   *worker   // rests and polls the link, so that a call needs no hand-off
	parked    []*worker // the others that rest, the latest last; a new goroutine would have to grow its stack
	timer     *time.Timer
	worked    bool // since the timer was set
	unwritten int  // calls that have run since the last write
	wary      int

	woken int // waiters that are about to run, and so to write what is due
}

type worker struct {
	signal    link.Signal
	dismissed bool
}

// rouseLocked sees to it that a worker is on its way, if there is work.
func (s *Session) rouseLocked() {
	w := &s.workers
	if w.roused || w.ready.Len() == 0 && (!s.writableLocked() || s.corkedLocked()) {
		return
	}
	w.roused = true
	switch last := len(w.parked) - 1; {
	case w.polling != nil:
		w.polling.signal.Notify()
		w.polling = nil
	case last >= 0:
		w.parked[last].signal.Notify()
		w.parked = slices.Delete(w.parked, last, last+1)
	default:
		w.running.Go(s.work)
	}
}

// work is a worker's life.
func (s *Session) work() {
	w, me := &s.workers, new(worker)
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.rouseLocked() // a handler may end the goroutine with work left
	for served := false; !me.dismissed; s.restLocked(me) {
		w.roused = false
		for w.ready.Len() > 0 || s.writableLocked() {
			if w.ready.Len() > 0 && (w.unwritten < maxCorked || !s.writableLocked()) {
				s.runLocked(w.ready.Pop())
				served = true
				continue
			}
			w.unwritten = 0
			if w.ready.Len() > 0 { // the write may block
				s.rouseLocked()
			}
			s.writeLocked()
		}
		// Callers poll and write for themselves, and one that rests beside them would only get in their way.
		needless := !served && !s.writer.blocked && s.carrier.direct != nil
		if s.phase == ended || needless {
			return
		}
	}
}

// runLocked serves a call, and queues its reply. It releases mu meanwhile.
func (s *Session) runLocked(call *incoming) {
	w := &s.workers
	s.rouseLocked()
	if w.wary > 0 {
		w.wary, call.absence.armed = w.wary-1, s.carrier.link()
	}
	s.mu.Unlock()
	call.Remote = s.carrier.remoteAddr()
	if call.eager == call.size() { // else fetch comes first
		call.absence.begin()
	}
	defer func() { // also if the handler ends its goroutine
		slow := call.absence.end() >= slowHandler
		call.offerReply()
		s.mu.Lock()
		if slow {
			w.wary = waryCalls
		}
		w.unwritten++
		call.answerLocked()
	}()
	s.cfg.Serve(&call.Incoming)
}

// An absence is a time in which a worker runs a handler, and so does not poll.
type absence struct {
	armed *link.Link // is kept armed meanwhile; may be nil
	since time.Duration
	on    bool
}

func (a *absence) begin() {
	a.armed.AddWaiter()
	a.since, a.on = link.Now(), true
}

// end returns how long it has lasted, if it had begun.
func (a *absence) end() time.Duration {
	if !a.on {
		return 0
	}
	a.on = false
	a.armed.RemoveWaiter()
	return link.Now() - a.since
}

// restLocked waits until the worker is roused or dismissed. It releases mu meanwhile.
func (s *Session) restLocked(me *worker) {
	w := &s.workers
	var l *link.Link
	if w.polling == nil {
		w.polling, l = me, s.carrier.link()
	} else {
		w.parked = append(w.parked, me)
	}
	if w.worked = true; w.timer == nil {
		w.timer = time.AfterFunc(restLimit, s.trim)
	}
	me.signal.Reset()
	s.mu.Unlock()
	me.signal.Wait(l, nil)
	s.mu.Lock()
}

func (s *Session) trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := &s.workers; w.worked && w.timer != nil {
		w.worked = false
		w.timer.Reset(restLimit)
		w.dismissParked()
	} else {
		s.dismissWorkersLocked()
	}
}

func (me *worker) dismiss() {
	me.dismissed = true
	me.signal.Notify()
}

func (w *workers) dismissParked() {
	for _, idle := range w.parked {
		idle.dismiss()
	}
	w.parked = nil
}

func (s *Session) dismissWorkersLocked() {
	w := &s.workers
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.polling != nil {
		w.polling.dismiss()
	}
	w.dismissParked()
	w.timer, w.polling, w.wary = nil, nil, 0
}

// A waiter is a user's goroutine that waits for the session, and meanwhile polls the link.
type waiter struct {
	signal link.Signal
	state  waiterState
}

type waiterState uint8

const (
	awake waiterState = iota
	asleep
	woken // and counted in workers.woken
)

// waitLocked writes what is due, and waits until w is woken or cancel is closed. It releases mu meanwhile.
func (s *Session) waitLocked(w *waiter, cancel <-chan struct{}) {
	w.signal.Reset()
	w.state = asleep
	s.flushLocked()
	if w.state == asleep {
		l, crowd := s.carrier.link(), s.workers.woken > 0
		s.mu.Unlock()
		if crowd { // spinning would keep the others from their processor
			l.WhileArmed(func() { w.signal.Wait(nil, cancel) })
		} else {
			w.signal.Wait(l, cancel)
		}
		s.mu.Lock()
	}
	if w.state == woken {
		s.workers.woken--
	}
	w.state = awake
}

func (s *Session) wakeLocked(w *waiter) {
	if w.state == asleep {
		w.state = woken
		s.workers.woken++
		w.signal.Notify()
	}
}

// leave is how a user's goroutine lets go of mu: others may have left their payloads for it to write.
func (s *Session) leave() {
	s.flushLocked()
	s.mu.Unlock()
}
