package verbstest

import (
	"math"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// A network simulates the rate and delay of one path, and so decides when each shapedWR arrives. It
// works out what has happened since it last looked, so a late timer does not lower the rate.
type network struct {
	shaped atomic.Bool

	delivering sync.Mutex // keeps arrivals in order; taken before a QP's lock

	mu    sync.Mutex // taken after a QP's lock
	rate  float64    // bytes a second; 0 is no limit
	delay time.Duration
	pipes [2]pipe
	timer *time.Timer
	alarm time.Time // when the timer fires; zero if it is not set
}

// A direction is the index of a pipe.
type direction uint8

const (
	toListener direction = iota
	toDialer
)

func (d direction) reverse() direction { return 1 - d }

// A pipe is one direction of a path. Its flows share the rate as if they took turns with tiny packets,
// so a large transfer holds up only what is behind it in its own flow.
type pipe struct {
	now      time.Time   // the time to which the flows have been advanced
	flows    []*flow     // those with something to send
	inFlight []*shapedWR // by time of arrival
}

// A flow is what one QP has to send on one pipe: its requests, or the responses to its Reads.
type flow struct{ queued []*shapedWR }

func (n *network) shape(rate int64, delay time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	n.rate, n.delay = float64(rate), delay
	n.shaped.Store(rate > 0 || delay > 0)
	n.setTimerLocked()
}

func (n *network) oneWay() time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.delay
}

// send queues p, which has size bytes. An acknowledgement has no flow, and leaves at once.
func (n *network) send(d direction, f *flow, p *shapedWR, size int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	pp := &n.pipes[d]
	if p.unsent = float64(size); f == nil {
		pp.launch(p, n.delay)
	} else if f.queued = append(f.queued, p); len(f.queued) == 1 {
		pp.flows = append(pp.flows, f)
	}
	n.setTimerLocked()
}

// drop forgets what a flow has not sent.
func (n *network) drop(d direction, f *flow) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	f.queued = nil
	n.pipes[d].retire()
	n.setTimerLocked()
}

func (n *network) advanceLocked() {
	now := time.Now()
	for i := range n.pipes {
		n.pipes[i].advance(now, n.rate, n.delay)
	}
}

// setTimerLocked has deliver run no later than the next arrival.
func (n *network) setTimerLocked() {
	for i := range n.pipes {
		pp := &n.pipes[i]
		if len(pp.inFlight) > 0 {
			n.wakeAtLocked(pp.inFlight[0].arrives)
		} else if len(pp.flows) > 0 {
			leaves, _ := pp.next(n.rate)
			n.wakeAtLocked(leaves.Add(n.delay))
		}
	}
}

func (n *network) wakeAtLocked(at time.Time) {
	if !n.alarm.IsZero() && !at.Before(n.alarm) {
		return
	}
	if n.alarm = at; n.timer == nil {
		n.timer = time.AfterFunc(time.Until(at), n.deliver)
	} else {
		n.timer.Reset(time.Until(at))
	}
}

func (n *network) deliver() {
	n.delivering.Lock()
	defer n.delivering.Unlock()
	for p := n.arrival(); p != nil; p = n.arrival() {
		p.qp.arrive(p)
	}
}

// arrival takes a request that has arrived. If there is none it sets the timer.
func (n *network) arrival() *shapedWR {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	for i := range n.pipes {
		if pp := &n.pipes[i]; len(pp.inFlight) > 0 && !pp.inFlight[0].arrives.After(pp.now) {
			return shift(&pp.inFlight)
		}
	}
	n.alarm = time.Time{}
	n.setTimerLocked()
	return nil
}

// next returns when the next request will have left in full, and the bytes that each flow sends until
// then.
func (pp *pipe) next(rate float64) (time.Time, float64) {
	least := math.Inf(1)
	for _, f := range pp.flows {
		least = min(least, f.queued[0].unsent)
	}
	if rate == 0 {
		return pp.now, least
	}
	return pp.now.Add(time.Duration(math.Round(least * float64(len(pp.flows)) * float64(time.Second) / rate))), least
}

func (pp *pipe) advance(now time.Time, rate float64, delay time.Duration) {
	for len(pp.flows) > 0 {
		leaves, bytes := pp.next(rate)
		if leaves.After(now) {
			pp.transmit(now, min(bytes, now.Sub(pp.now).Seconds()*rate/float64(len(pp.flows))), delay)
			break
		}
		pp.transmit(leaves, bytes, delay)
	}
	pp.now = now
}

// transmit has each flow send that many bytes of its first request.
func (pp *pipe) transmit(until time.Time, bytes float64, delay time.Duration) {
	pp.now = until
	for _, f := range pp.flows {
		if f.queued[0].unsent -= bytes; f.queued[0].unsent <= 0 {
			pp.launch(shift(&f.queued), delay)
		}
	}
	pp.retire()
}

func (pp *pipe) retire() {
	pp.flows = slices.DeleteFunc(pp.flows, func(f *flow) bool { return len(f.queued) == 0 })
}

func (pp *pipe) launch(p *shapedWR, delay time.Duration) {
	p.arrives = pp.now.Add(delay) // if the delay has shrunk, it still waits for those ahead
	pp.inFlight = append(pp.inFlight, p)
}

// shift takes the first request off a queue.
func shift(queue *[]*shapedWR) *shapedWR {
	p := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return p
}

// A shapedWR is a work request on a shaped path. It crosses the network before it is posted to the
// inner QP. It then crosses back, as an acknowledgement or as a Read's data, before Poll returns its
// completion.
type shapedWR struct {
	qp *faultQP
	wr verbs.SendWR

	// Under the network's lock.
	unsent  float64
	arrives time.Time

	// Under the CQ's lock.
	back bool
	lost bool // the QP failed while it was on its way back
	wc   verbs.WC
}
