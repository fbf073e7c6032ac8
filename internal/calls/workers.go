package calls

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
)

const (
	// idleTimeout is the period at which parked workers are ended. The polling one ends after a whole period of no work.
	idleTimeout = time.Second
	// After a handler that took slowHandler or more, the next callsAfterSlow handlers run with the CQ armed, so that new
	// calls are noticed. Otherwise the CQ may go unpolled for a poller's lease, which saves a notification for each call.
	slowHandler    = 100 * time.Microsecond
	callsAfterSlow = 1024
)

// workers are the goroutines that run the peer's calls, and write what no user's goroutine does.
//
// While work waits, some worker is on its way to it. One that takes a call and leaves other work wakes the next. So
// a slow handler holds nothing up, while quick ones all run on the first worker before the second has woken.
type workers struct {
	running sync.WaitGroup // also counts the replies that are being withdrawn

	ready      fifo.Queue[*incoming]
	waking     bool      // a worker has been woken or started, and has not run yet
	polling    *worker   // the idle worker that polls the link, so that a call needs no hand-off
	parked     []*worker // the other idle ones, the latest last; they are kept since a new goroutine must grow its stack
	timer      *time.Timer
	worked     bool // a worker has gone idle since the timer was set
	unwritten  int  // calls that have run since the last write
	armedCalls int  // how many more handlers run with the CQ armed

	woken int // waiters that are about to run, and so to write what is due
}

type worker struct {
	signal    link.Signal
	dismissed bool
}

// wakeWorkerLocked wakes or starts a worker, if there is work and none is on its way.
func (s *Session) wakeWorkerLocked() {
	w := &s.workers
	if w.waking || w.ready.Len() == 0 && (!s.writableLocked() || s.corkedLocked()) {
		return
	}
	w.waking = true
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

// work is a worker's main loop.
func (s *Session) work() {
	w, me := &s.workers, new(worker)
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.wakeWorkerLocked() // a handler may end the goroutine with work left
	for served := false; !me.dismissed; s.awaitWorkLocked(me) {
		w.waking = false
		for w.ready.Len() > 0 || s.writableLocked() {
			if w.ready.Len() > 0 && (w.unwritten < maxCorked || !s.writableLocked()) {
				s.runLocked(w.ready.Pop())
				served = true
				continue
			}
			w.unwritten = 0
			if w.ready.Len() > 0 { // the write may block
				s.wakeWorkerLocked()
			}
			s.writeLocked()
		}
		// Callers poll and write for themselves, and an idle worker that polled beside them would only get in their way.
		needless := !served && !s.writer.blocked && s.carrier.direct != nil
		if s.phase == ended || needless {
			return
		}
	}
}

// runLocked serves a call, and queues its reply. It releases mu meanwhile.
func (s *Session) runLocked(call *incoming) {
	w := &s.workers
	s.wakeWorkerLocked()
	if w.armedCalls > 0 {
		w.armedCalls, call.timer.armed = w.armedCalls-1, s.carrier.link()
	}
	s.mu.Unlock()
	call.Remote = s.carrier.remoteAddr()
	if call.eager == call.size() { // otherwise fetch starts it, once the payload has come
		call.timer.begin()
	}
	defer func() { // also if the handler ends its goroutine
		slow := call.timer.end() >= slowHandler
		call.offerReply()
		s.mu.Lock()
		if slow {
			w.armedCalls = callsAfterSlow
		}
		w.unwritten++
		call.answerLocked()
	}()
	s.cfg.Serve(&call.Incoming)
}

// A handlerTimer measures how long a worker runs a handler, during which it does not poll.
type handlerTimer struct {
	armed *link.Link // the link whose CQ is kept armed meanwhile, or nil
	since time.Duration
	on    bool
}

func (t *handlerTimer) begin() {
	t.armed.AddWaiter()
	t.since, t.on = link.Now(), true
}

// end returns the time since begin, or 0 if the timer is not running.
func (t *handlerTimer) end() time.Duration {
	if !t.on {
		return 0
	}
	t.on = false
	t.armed.RemoveWaiter()
	return link.Now() - t.since
}

// awaitWorkLocked waits until the worker is woken or dismissed. It releases mu meanwhile.
func (s *Session) awaitWorkLocked(me *worker) {
	w := &s.workers
	var l *link.Link
	if w.polling == nil {
		w.polling, l = me, s.carrier.link()
	} else {
		w.parked = append(w.parked, me)
	}
	if w.worked = true; w.timer == nil {
		w.timer = time.AfterFunc(idleTimeout, s.trim)
	}
	me.signal.Reset()
	s.mu.Unlock()
	me.signal.Wait(l, nil)
	s.mu.Lock()
}

// trim ends idle workers. It spares the polling one while there has been work.
func (s *Session) trim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if w := &s.workers; w.worked && w.timer != nil {
		w.worked = false
		w.timer.Reset(idleTimeout)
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
	w.timer, w.polling, w.armedCalls = nil, nil, 0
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
	woken // it has not run yet, and counts in workers.woken
)

// waitLocked writes what is due, and waits until w is woken or ctx ends. It releases mu meanwhile.
func (s *Session) waitLocked(ctx context.Context, w *waiter) {
	w.signal.Reset()
	w.state = asleep
	s.flushLocked()
	if w.state == asleep {
		l, crowd := s.carrier.link(), s.workers.woken > 0
		s.mu.Unlock()
		if crowd { // spinning would keep the others from their processor
			l.WhileArmed(func() { w.signal.Wait(nil, ctx) })
		} else {
			w.signal.Wait(l, ctx)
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

// leave unlocks mu for a user's goroutine. It writes first, since others may have left their payloads for it.
func (s *Session) leave() {
	s.flushLocked()
	s.mu.Unlock()
}
