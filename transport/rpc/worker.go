package rpc

import (
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/fifo"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rpcwire"
)

const (
	// loneCalls is how many calls in a row on one slot show that a client makes one at a time.
	loneCalls = 64
	// A handler that takes slowHandler or more keeps the CQ armed for the next waryCalls calls.
	slowHandler = 100 * time.Microsecond
	waryCalls   = 1024
)

type taskKind uint8

const (
	taskLoad    taskKind = iota // fetch the rest of a call, then run it
	taskPlace                   // ask where its data goes, then load it
	taskLoaded                  // run a call whose rest has been fetched
	taskRun                     // run a call
	taskGreet                   // tell the client whether it is admitted
	taskWrite                   // write a result into the client's memory, and answer
	taskWritten                 // let go of that result
	taskFlush                   // post the answers that are queued
)

// A task is a piece of work that may block.
type task struct {
	kind     taskKind
	wire     rpcwire.ServeWire // that brought the exchange
	exchange *rpcwire.Exchange // not for taskRun, which may outlive it
	result   *result           // a reference, for taskWrite and taskWritten

	// For a call.
	slot       *slot
	call       *invocation
	credential *credential // may be nil
	inline     []byte      // a copy of its inline part
	takesData  bool
	memory     *reservation // nil for a small call
	placement  *placement   // nil unless a Placer has a say
}

// A workerPool is the goroutines that run one client's calls.
//
// While tasks wait, some worker is on its way to them. A worker that takes a task and leaves others
// rouses the next, so a slow handler holds nothing up, while quick ones all run on the first worker
// before the second has woken. Posting is a task too, behind the calls that came together: so a batch
// of calls is fetched with one post, and answered with another.
//
// A worker that stops polling to run a handler leaves the CQ unwatched for up to a lease, which
// saves the cost of notifications. Where calls overlap and a handler has been slow, the CQ is kept
// armed instead.
type workerPool struct {
	do      func(*worker) // does its task, under mu, and may release it meanwhile
	running sync.WaitGroup

	mu          *sync.Mutex       // the peer's; it guards the rest
	wire        rpcwire.ServeWire // the oldest; nil between links, when workers do not wait for more
	tasks       fifo.Queue[task]
	flushQueued bool      // a taskFlush is in tasks
	roused      bool      // a worker is on its way to tasks
	polling     *worker   // the idle worker that polls the link, so that a call needs no hand-off
	idle        []*worker // the others, the warmest last
	leastIdle   int       // since the last tick
	worked      bool      // since the last tick

	lastSlot int // of the latest call
	overlap  int // calls to come before the client counts as a lone caller
	wary     int // calls to come before its handlers count as quick
}

type worker struct {
	runner    runner
	task      task
	watch     stopwatch
	signal    link.Signal
	dismissed bool
}

func (w *worker) dismiss() {
	w.dismissed = true
	w.signal.Notify()
}

// noteCallLocked learns from a new call's slot whether calls overlap: a lone caller keeps to one.
func (p *workerPool) noteCallLocked(slot int) {
	p.overlap, p.wary = max(0, p.overlap-1), max(0, p.wary-1)
	if slot != p.lastSlot {
		p.lastSlot, p.overlap = slot, loneCalls
	}
}

func (p *workerPool) queueFlushLocked() {
	if !p.flushQueued {
		p.flushQueued = true
		p.tasks.Push(task{kind: taskFlush})
	}
}

// A suspension is a task that waits for the device, without a goroutine. It is an [rpcwire.Sequel].
type suspension struct {
	pool *workerPool
	task task
}

var suspensions = sync.Pool{New: func() any { return new(suspension) }}

// suspendLocked has a worker's task go on as next, when its exchange's data has moved. The transfer is
// posted together with those of the tasks that are waiting.
func (p *workerPool) suspendLocked(t *task, next taskKind) {
	s := suspensions.Get().(*suspension)
	s.pool, s.task = p, *t
	s.task.kind, t.exchange.Then = next, s
	p.running.Add(1)
	p.queueFlushLocked()
}

func (s *suspension) MovedLocked() {
	p := s.pool
	p.tasks.Push(s.task)
	p.rouseLocked()
	p.running.Done()
	*s = suspension{}
	suspensions.Put(s)
}

// rouseLocked sees to it that a worker is on its way, if there are tasks.
func (p *workerPool) rouseLocked() {
	if p.roused || p.tasks.Len() == 0 {
		return
	}
	p.roused = true
	switch n := len(p.idle); {
	case p.polling != nil:
		p.polling.signal.Notify()
		p.polling = nil
	case n > 0:
		p.idle[n-1].signal.Notify()
		p.idle = slices.Delete(p.idle, n-1, n)
		p.leastIdle = min(p.leastIdle, n-1)
	default:
		p.running.Go(p.work)
	}
}

// work is a worker's life.
func (p *workerPool) work() {
	w := new(worker)
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.rouseLocked() // a handler may end the goroutine with tasks left
	for !w.dismissed {
		p.roused = false
		for p.tasks.Len() > 0 {
			w.task = p.tasks.Pop()
			if w.task.kind != taskRun {
				w.watch.stop()
			}
			if w.task.kind == taskFlush {
				p.flushQueued = false
			} else {
				p.rouseLocked()
			}
			p.do(w)
		}
		if p.wire == nil {
			return
		}
		p.restLocked(w)
	}
}

// restLocked waits until w is roused or dismissed. It releases mu meanwhile.
func (p *workerPool) restLocked(w *worker) {
	w.watch.stop()
	p.worked = true
	p.wire.RequestTickLocked()
	wire, polls := p.wire, p.polling == nil
	if polls {
		p.polling = w
	} else {
		p.idle = append(p.idle, w)
	}
	w.signal.Reset()
	p.mu.Unlock()
	if polls {
		wire.Wait(&w.signal, nil)
	} else {
		w.signal.Wait(nil, nil)
	}
	p.mu.Lock()
}

// trimLocked ends the workers that a whole tick had no use for, and reports whether any has worked.
func (p *workerPool) trimLocked() (worked bool) {
	worked, spare := p.worked, p.leastIdle
	if !worked {
		p.overlap, p.wary, spare = 0, 0, len(p.idle)
		if p.polling != nil {
			p.polling.dismiss()
			p.polling = nil
		}
	}
	for _, w := range p.idle[:spare] {
		w.dismiss()
	}
	p.idle = slices.Delete(p.idle, 0, spare)
	p.worked, p.leastIdle = false, len(p.idle)
	return worked
}

// detachLocked ends the idle workers, and starts one for the calls that came during the drain.
func (p *workerPool) detachLocked() {
	p.wire, p.worked = nil, false
	p.trimLocked()
	p.rouseLocked()
}
