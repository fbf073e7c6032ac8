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
func (t *Trunk) wakeWorkerLocked() {
	w := &t.workers
	if w.waking || w.ready.Len() == 0 && (!t.writableLocked() || t.corkedLocked()) {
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
		w.running.Go(t.work)
	}
}

// work is a worker's main loop.
func (t *Trunk) work() {
	w, me := &t.workers, new(worker)
	t.mu.Lock()
	defer t.mu.Unlock()
	defer t.wakeWorkerLocked() // a handler may end the goroutine with work left
	for served := false; !me.dismissed; t.awaitWorkLocked(me) {
		w.waking = false
		for w.ready.Len() > 0 || t.writableLocked() {
			if w.ready.Len() > 0 && (w.unwritten < maxCorked || !t.writableLocked()) {
				t.runLocked(w.ready.Pop())
				served = true
				continue
			}
			w.unwritten = 0
			if w.ready.Len() > 0 { // the write may block
				t.wakeWorkerLocked()
			}
			t.writeLocked()
		}
		// Callers poll and write for themselves, and an idle worker that polled beside them would only get in their way.
		needless := !served && !t.writer.blocked && t.carrier.raw != nil
		if t.phase == ended || needless {
			return
		}
	}
}

// runLocked serves a call, and queues its reply. It releases mu meanwhile.
func (t *Trunk) runLocked(call *incoming) {
	w := &t.workers
	t.wakeWorkerLocked()
	if w.armedCalls > 0 {
		w.armedCalls, call.timer.armed = w.armedCalls-1, t.carrier.link()
	}
	t.mu.Unlock()
	call.Remote = t.carrier.remoteAddr()
	if call.eager == call.size() { // otherwise fetch starts it, once the payload has come
		call.timer.begin()
	}
	defer func() { // also if the handler ends its goroutine
		slow := call.timer.end() >= slowHandler
		call.offerReply()
		t.mu.Lock()
		if slow {
			w.armedCalls = callsAfterSlow
		}
		w.unwritten++
		call.answerLocked()
	}()
	t.cfg.Serve(&call.Incoming)
}

// A handlerTimer measures how long a worker runs a handler, during which it does not poll.
type handlerTimer struct {
	armed *link.Link // the link whose CQ is kept armed meanwhile, or nil
	since time.Duration
	on    bool
}

func (h *handlerTimer) begin() {
	h.armed.AddWaiter()
	h.since, h.on = link.Now(), true
}

// end returns the time since begin, or 0 if the timer is not running.
func (h *handlerTimer) end() time.Duration {
	if !h.on {
		return 0
	}
	h.on = false
	h.armed.RemoveWaiter()
	return link.Now() - h.since
}

// awaitWorkLocked waits until the worker is woken or dismissed. It releases mu meanwhile.
func (t *Trunk) awaitWorkLocked(me *worker) {
	w := &t.workers
	var l *link.Link
	if w.polling == nil {
		w.polling, l = me, t.carrier.link()
	} else {
		w.parked = append(w.parked, me)
	}
	if w.worked = true; w.timer == nil {
		w.timer = time.AfterFunc(idleTimeout, t.trim)
	}
	me.signal.Reset()
	t.mu.Unlock()
	me.signal.Wait(l, nil)
	t.mu.Lock()
}

// trim ends idle workers. It spares the polling one while there has been work.
func (t *Trunk) trim() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if w := &t.workers; w.worked && w.timer != nil {
		w.worked = false
		w.timer.Reset(idleTimeout)
		w.dismissParked()
	} else {
		t.dismissWorkersLocked()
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

func (t *Trunk) dismissWorkersLocked() {
	w := &t.workers
	if w.timer != nil {
		w.timer.Stop()
	}
	if w.polling != nil {
		w.polling.dismiss()
	}
	w.dismissParked()
	w.timer, w.polling, w.armedCalls = nil, nil, 0
}

// A waiter is a user's goroutine that waits for the trunk, and meanwhile polls the link.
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
func (t *Trunk) waitLocked(ctx context.Context, w *waiter) {
	w.signal.Reset()
	w.state = asleep
	t.flushLocked()
	if w.state == asleep {
		l, crowd := t.carrier.link(), t.workers.woken > 0
		t.mu.Unlock()
		if crowd { // spinning would keep the others from their processor
			l.WhileArmed(func() { w.signal.Wait(nil, ctx) })
		} else {
			w.signal.Wait(l, ctx)
		}
		t.mu.Lock()
	}
	if w.state == woken {
		t.workers.woken--
	}
	w.state = awake
}

func (t *Trunk) wakeLocked(w *waiter) {
	if w.state == asleep {
		w.state = woken
		t.workers.woken++
		w.signal.Notify()
	}
}

// flushAndUnlock unlocks mu for a user's goroutine. It writes first, since others may have left their payloads for it.
func (t *Trunk) flushAndUnlock() {
	t.flushLocked()
	t.mu.Unlock()
}
