package verbstest

import (
	"math"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A network keeps the time for one path: it decides when each parcel arrives. It works out what has
// happened since it last looked, so a late timer costs the path none of its rate.
type network struct {
	shaped atomic.Bool

	delivering sync.Mutex // keeps arrivals in order; taken before a QP's lock

	mu    sync.Mutex // taken after a QP's lock
	rate  float64    // bytes a second; 0 is no limit
	delay time.Duration
	lanes [2]lane
	timer *time.Timer
	alarm time.Time // when the timer fires; zero if it is not set
}

// A direction is the index of a lane.
type direction uint8

const (
	toListener direction = iota
	toDialer
)

func (d direction) reverse() direction { return 1 - d }

// A lane is one direction of a path. Its flows share the rate as if they took turns with tiny
// packets, so a large transfer holds up only what is behind it in its own flow.
type lane struct {
	now    time.Time // to which the flows have been advanced
	flows  []*flow   // those with something to send
	flying []*parcel // by time of arrival
}

// A flow is what one QP has to send on one lane: its requests, or the answers to its Reads.
type flow struct{ parcels []*parcel }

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

// send queues a parcel that has size bytes. One without a flow, an acknowledgement, leaves at once.
func (n *network) send(d direction, f *flow, p *parcel, size int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	l := &n.lanes[d]
	if p.unsent = float64(size); f == nil {
		l.launch(p, n.delay)
	} else if f.parcels = append(f.parcels, p); len(f.parcels) == 1 {
		l.flows = append(l.flows, f)
	}
	n.setTimerLocked()
}

// drop forgets what a flow has not sent.
func (n *network) drop(d direction, f *flow) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	f.parcels = nil
	n.lanes[d].retire()
	n.setTimerLocked()
}

func (n *network) advanceLocked() {
	now := time.Now()
	for i := range n.lanes {
		n.lanes[i].advance(now, n.rate, n.delay)
	}
}

// setTimerLocked has deliver run no later than the next arrival.
func (n *network) setTimerLocked() {
	for i := range n.lanes {
		l := &n.lanes[i]
		if len(l.flying) > 0 {
			n.wakeAtLocked(l.flying[0].arrives)
		} else if len(l.flows) > 0 {
			leaves, _ := l.next(n.rate)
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

// arrival takes a parcel that has arrived. If there is none it sets the timer.
func (n *network) arrival() *parcel {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.advanceLocked()
	for i := range n.lanes {
		if l := &n.lanes[i]; len(l.flying) > 0 && !l.flying[0].arrives.After(l.now) {
			return shift(&l.flying)
		}
	}
	n.alarm = time.Time{}
	n.setTimerLocked()
	return nil
}

// next returns when a parcel will next have left, and the bytes that each flow sends until then.
func (l *lane) next(rate float64) (time.Time, float64) {
	least := math.Inf(1)
	for _, f := range l.flows {
		least = min(least, f.parcels[0].unsent)
	}
	if rate == 0 {
		return l.now, least
	}
	return l.now.Add(time.Duration(math.Round(least * float64(len(l.flows)) * float64(time.Second) / rate))), least
}

func (l *lane) advance(now time.Time, rate float64, delay time.Duration) {
	for len(l.flows) > 0 {
		leaves, bytes := l.next(rate)
		if leaves.After(now) {
			l.transmit(now, min(bytes, now.Sub(l.now).Seconds()*rate/float64(len(l.flows))), delay)
			break
		}
		l.transmit(leaves, bytes, delay)
	}
	l.now = now
}

// transmit has each flow send that many bytes of its first parcel.
func (l *lane) transmit(until time.Time, bytes float64, delay time.Duration) {
	l.now = until
	for _, f := range l.flows {
		if f.parcels[0].unsent -= bytes; f.parcels[0].unsent <= 0 {
			l.launch(shift(&f.parcels), delay)
		}
	}
	l.retire()
}

func (l *lane) retire() {
	l.flows = slices.DeleteFunc(l.flows, func(f *flow) bool { return len(f.parcels) == 0 })
}

func (l *lane) launch(p *parcel, delay time.Duration) {
	p.arrives = l.now.Add(delay) // if the delay has shrunk, it still waits for those ahead
	l.flying = append(l.flying, p)
}

// shift takes the first parcel off a queue.
func shift(queue *[]*parcel) *parcel {
	p := (*queue)[0]
	(*queue)[0] = nil
	*queue = (*queue)[1:]
	return p
}
