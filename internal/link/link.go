// Package link runs one connected queue pair from connect to the end of its drain, on resources
// that outlive it.
//
// [Resources] have a [Domain] for each device in use. A domain owns the protection domain, the shared
// completion queues with their pollers, and the registered buffers. A [Link] borrows buffers and
// room on a completion queue, and returns them only after its drain.
//
// docs/architecture.md has the lock order. Nobody polls or waits while holding a lock that a
// [Handler] takes.
package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	stdatomic "sync/atomic"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/recvpool"
	"github.com/goxprt/xprt/verbs"
)

// Causes of a link's end.
var (
	ErrSilent       = errors.New("the peer did not answer keepalives")
	ErrDrainTimeout = errors.New("the drain hit its time limit")
	ErrQuarantined  = errors.New("the queue pair could not be destroyed, so its buffers are quarantined")

	errNotReceiving = errors.New("the peer asks for answers and does not receive them")
	errQPFailed     = errors.New(verbs.EventQPError.String())
)

// A Handler is the protocol on a link. Receive, Polled, Tick, Silent and Heard run under the poller's lock, one
// at a time; they must not block, poll, register memory or run user code.
type Handler interface {
	// Receive gets each message in order, during the drain too. It must not keep msg, except by
	// [Link.LendReceived].
	Receive(msg []byte)
	// Polled follows each batch that held completions of the link: the moment to send.
	Polled()
	// Tick follows RequestTick within a second. With ping set, the peer has been silent and
	// should be asked to speak.
	Tick(ping bool)
	// Awaits reports whether the peer owes an answer. It is asked only after [Link.WatchSilence].
	Awaits() bool
	// Silent reports that a ping has gone unanswered for the time-out.
	Silent(timeout time.Duration)
	// Heard reports the first arrival after Silent.
	Heard()
	// Stopped runs once, as the drain begins: nothing more is posted, and what had arrived has been
	// handled. The drain stops the queue pair only after it returns, so it may hold the drain up, but briefly.
	Stopped()
	// Down runs once, when the link has failed and its buffers are recycled, or it has been draining
	// for a second. It must not block.
	Down()
	// Drained reports the end of the drain, just before Done is closed. It must not block.
	Drained(took time.Duration, err error)
}

// A Link is one life of a queue pair. Its methods stay safe to call after that life.
type Link struct {
	dom      *Domain
	poller   *poller
	entries  int // reserved on the poller's CQ
	buffers  *linkBuffers
	member   *recvpool.Member // nil unless receives come from an SRQ
	handler  Handler
	ep       verbs.Endpoint
	qp       verbs.QP
	num      uint32
	epoch    uint32
	accepted bool
	deliver  func([]byte)

	local, remote net.Addr // final once ready is closed

	// Guarded by the poller's lock.
	extra         *mem.Slab // see Deepen; nil if there is none
	touched       bool      // it has a completion in the current batch
	reading       bool      // a Read has completed since the last tick
	quiet         int       // ticks of silence
	borrowedSends int       // contexts beyond the shape's

	watch     watch
	marks     stdatomic.Uint32
	loans     loans
	activity  stdatomic.Uint32
	keptArmed atomic.Bool // see KeepArmed
	starved   atomic.Bool // it waits for a buffer pool to grow
	tickDue   atomic.Bool // see RequestTick
	keepalive atomic.Bool
	lastWQE   atomic.Bool // the QP will take no more receives from its SRQ
	failed    atomic.Bool

	borrowedReceives atomic.Int32 // beyond InitialCredits; written under the poller's lock

	mu       sync.Mutex
	cause    error
	reserved int32              // 1 between Reserve and Unreserve; the free list counts it once the link has failed
	abort    context.CancelFunc // of a Connect in progress

	ready    chan struct{} // closed when Connect or Accept returns; the drain waits for it
	progress chan struct{} // wakes the drain to check again
	unlisted chan struct{} // closed when the QP's number may be listed again
	done     chan struct{}
}

func (l *Link) createQP() error {
	shape := l.buffers.shape
	cfg := verbs.QPConfig{
		CQ: l.poller.cq, OnEvent: l.event,
		SendDepth: shape.MaxSendDepth + 1, // room for the sentinels, even when the queues are full
		RecvDepth: max(shape.recvQueue(), shape.MaxRecvDepth+1),
		MaxInline: shape.inline(),
	}
	if l.member != nil {
		cfg.SRQ, cfg.RecvDepth = l.poller.group.srq, 0
	}
	qp, err := l.ep.CreateQP(l.dom.PD, cfg)
	if err != nil {
		return fmt.Errorf("create a queue pair on %s: %w", l.dom.Attr.Name, err)
	}
	l.qp, l.num = qp, qp.Num()
	return nil
}

// start posts the receives. A failure fails the link, so that there is one way to take back work requests.
func (l *Link) start() {
	l.deliver = func(msg []byte) {
		l.noteArrival()
		l.handler.Receive(msg)
	}
	l.buffers.ring.Open(l.qp, l.epoch)
	if err := errors.Join(l.poller.list(l), l.dom.err.Load()); err != nil {
		l.Fail(err)
	}
}

// Connect connects a link from [Resources.Open]. On an error the link has failed.
func (l *Link) Connect(ctx context.Context, p verbs.ConnParams) (peer verbs.ConnParams, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l.mu.Lock()
	l.abort, err = cancel, l.cause
	l.mu.Unlock()
	if err == nil {
		peer, err = l.ep.Connect(ctx, p)
		if cause := l.Err(); cause != nil && errors.Is(err, context.Canceled) {
			err = cause
		}
	}
	if err == nil {
		l.local = l.ep.LocalAddr()
	}
	return peer, l.connected(err)
}

// Accept accepts the request of a link from [Resources.Open]. On an error the link has failed. The
// handler may run before Accept returns.
func (l *Link) Accept(p verbs.ConnParams) error {
	err := l.Err()
	if err == nil {
		err = l.ep.Accept(p)
	}
	return l.connected(err)
}

func (l *Link) connected(err error) error {
	if err != nil {
		l.Fail(err)
	}
	l.mu.Lock()
	l.abort = nil
	l.mu.Unlock()
	close(l.ready)
	return err
}

// Fail ends the link, unless it has ended. It only asks for the drain, so anyone may call it
// holding any lock: a handler that waited for the sentinel would wait for itself.
func (l *Link) Fail(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	first := l.cause == nil
	if first || errors.Is(l.cause, errQPFailed) { // errQPFailed explains nothing, so any other cause replaces it
		l.cause = cause
	}
	// On iWARP a rejection fails the QP first. Connect goes on, to learn the reason.
	if l.abort != nil && !errors.Is(cause, errQPFailed) {
		l.abort()
	}
	if first {
		l.failed.Store(true)
		l.dom.freeList(l.Shared()).reserved.Add(l.reserved)
		l.dom.draining.Inc()
		go l.teardown()
	}
}

// Err returns why the link failed, or nil.
func (l *Link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cause
}

// Done is closed when the drain has ended and the link's resources are recycled or quarantined.
func (l *Link) Done() <-chan struct{} { return l.done }

func (l *Link) event(e verbs.Event) {
	switch e {
	case verbs.EventLastWQE:
		l.dom.raisedLastWQE.Store(true)
		l.lastWQE.Store(true)
		Wake(l.progress)
		l.Fail(errQPFailed)
	case verbs.EventQPError:
		l.Fail(errQPFailed)
	case verbs.EventDeviceGone:
		l.dom.fail(verbs.ErrDeviceGone)
		l.Fail(verbs.ErrDeviceGone)
	case verbs.EventDisconnected, verbs.EventAddrChange:
		l.Fail(errors.New(e.String()))
	}
}

// complete handles a completion on the link's own queues, under the poller's lock.
func (l *Link) complete(wc *verbs.WC, kind epoch.Kind) {
	var err error
	if kind == epoch.Send || kind == epoch.SendSentinel {
		err = l.buffers.ring.Complete(wc)
	} else {
		err = l.buffers.pool.Complete(wc, l.deliver)
	}
	if err != nil {
		l.Fail(err)
	}
}

// failBy fails the link on a failed completion. A flush says nothing of the cause, which may still
// be on its way from the other queue.
func (l *Link) failBy(wc *verbs.WC) {
	switch wc.Status {
	case verbs.StatusFlushed:
		l.Fail(errQPFailed)
	case verbs.StatusRetryExceeded:
		l.Fail(fmt.Errorf("work request failed: %v (vendor code %#x): the path is down, or its MTUs differ", wc.Status, wc.Vendor))
	default:
		l.Fail(fmt.Errorf("work request failed: %v (vendor code %#x)", wc.Status, wc.Vendor))
	}
}

// Shape returns the link's sizes, within the device's limits.
func (l *Link) Shape() Shape { return l.buffers.shape }

// Shared reports whether the link's receives come from an SRQ.
func (l *Link) Shared() bool { return l.member != nil }

// Private reports whether the link's protection domain is its peer's alone.
func (l *Link) Private() bool { return l.dom.resources.cfg.Private }

// Domain returns the resources that the link runs on.
func (l *Link) Domain() *Domain { return l.dom }

// Addrs returns the addresses of the two ends.
func (l *Link) Addrs() (local, remote net.Addr) { return l.local, l.remote }

// Activity is what a protocol has done on a link. A dialer uses it to tell a path that works from one that only
// connects.
type Activity uint32

// Kinds of activity. Keepalives and credits are none of them.
const (
	Sent      Activity = 1 << iota // data or a call was posted
	Delivered                      // the peer has answered or acknowledged some of that, on this link
	Advanced                       // anything else has moved on: data arrived, or an earlier link's was acknowledged
)

// Note adds to the link's activity.
func (l *Link) Note(a Activity) {
	if Activity(l.activity.Load())&a != a {
		l.activity.Or(uint32(a))
	}
	if a == Sent && l.watch.idle.Load() {
		l.startChecks()
	}
}

// Activity returns all that has been noted.
func (l *Link) Activity() Activity { return Activity(l.activity.Load()) }

// GrowStack is for the start of a goroutine that sets a link up or takes it down. Its stack would otherwise
// be doubled twice or more, deep in calls, where each move costs as much as a system call.
//
//go:noinline
func GrowStack() {
	var frame [5 << 10]byte
	use(frame[:])
}

//go:noinline
func use([]byte) {}
