package suite

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
)

// A crowd is the clients of a storm, each with a goroutine that makes verified calls.
type crowd struct {
	*stormer
	resumes     bool
	path        *stack.Path
	fleet       *fleet
	members     []*member
	running     sync.WaitGroup
	ending      atomic.Bool
	replies     check.Ledger
	failed      atomic.Uint64
	failure     atomic.Error
	outages     []OutageCPU  // one for each round
	movesBefore fabric.Moves // counted before the first round
	silentRoute atomic.String
	mishap      error // of the scenario itself

	mu      sync.Mutex
	began   time.Time // of the round; zero outside one
	down    int
	allUp   chan struct{} // a hint that down reached 0
	times   meter.Histogram
	pauses  meter.Histogram // of each client that a round hit, its longest call
	changes []Sample        // with Working as +1 or -1
}

type member struct {
	stack.Client
	wake        chan struct{}
	linksBefore atomic.Uint64 // that it had made on a path when that went silent

	// Its goroutine's.
	sent      uint64
	lingering bool

	// Guarded by crowd.mu.
	breaks  int
	brokeAt time.Time // zero while it works
	backAt  time.Time
	hit     bool          // by this round
	longest time.Duration // call that ended in this round
}

// A Sample says how many clients worked at a time in a round.
type Sample struct {
	At      time.Duration `json:"at_ns"`
	Working int           `json:"working"`
}

// start counts each client as down until its first reply.
func (c *crowd) start(clients []stack.Client) {
	c.allUp = make(chan struct{}, 1)
	for i, client := range clients {
		m := &member{Client: client, wake: make(chan struct{}, 1)}
		c.members = append(c.members, m)
		c.broke(m, time.Now())
		c.running.Go(func() { c.work(m, uint32(i)) })
	}
}

func hint(ch chan struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// broke notes that m's link is dead by now, and has it make a call. A break of a client that has
// not recovered prolongs the first.
func (c *crowd) broke(m *member, at time.Time) {
	c.mu.Lock()
	m.breaks++
	m.hit = true
	if m.brokeAt.IsZero() {
		if at.Before(m.backAt) { // it recovered while the others were being killed
			at = m.backAt
		}
		m.brokeAt = at
		c.down++
		c.changes = append(c.changes, Sample{at.Sub(c.began), -1})
	}
	c.mu.Unlock()
	hint(m.wake)
}

// answered counts m as recovered, unless it broke again since the call began, or lingers.
func (c *crowd) answered(m *member, breaks int, asked time.Time) {
	now := time.Now()
	m.lingering = c.fleet.links > 1 && c.lingers(m)
	c.mu.Lock()
	defer c.mu.Unlock()
	m.longest = max(m.longest, now.Sub(asked))
	if m.brokeAt.IsZero() || m.breaks != breaks || m.lingering {
		return
	}
	if !c.began.IsZero() {
		c.times.Add(now.Sub(m.brokeAt))
		c.changes = append(c.changes, Sample{now.Sub(c.began), +1})
	}
	m.brokeAt, m.backAt = time.Time{}, now
	if c.down--; c.down == 0 {
		hint(c.allUp)
	}
}

func (c *crowd) work(m *member, id uint32) {
	request, buf := make([]byte, c.spec.Size), make([]byte, c.spec.Size)
	pace := time.NewTimer(0)
	defer pace.Stop()
	for {
		select {
		case <-m.wake:
		case <-pace.C:
		}
		if c.ending.Load() {
			return
		}
		check.Fill(request, id, m.sent)
		m.sent++
		if !c.call(m, request, buf) {
			return
		}
		switch {
		case m.lingering:
			pace.Reset(lingerPace)
		case c.traffic > 0:
			pace.Reset(rand.N(2*time.Second*time.Duration(c.conns)/time.Duration(c.traffic) + 1))
		default:
			pace.Stop()
		}
	}
}

// call reports whether the member can go on. Where the stack does not resume, it tries again as
// an application would: at once, and then at doubling intervals.
func (c *crowd) call(m *member, request, buf []byte) bool {
	asked := time.Now()
	for pause := time.Duration(0); ; pause = min(max(2*pause, time.Millisecond), time.Second) {
		time.Sleep(pause/2 + rand.N(pause/2+1))
		c.mu.Lock()
		breaks := m.breaks
		c.mu.Unlock()
		reply, err := m.Call(request, buf)
		if err == nil {
			c.replies.See(reply)
			c.answered(m, breaks, asked)
			return true
		}
		c.failed.Inc()
		c.failure.CompareAndSwap(nil, err)
		if c.resumes || c.ending.Load() {
			hint(c.allUp)
			return false
		}
	}
}

// await waits until every client works.
func (c *crowd) await() error {
	limit := time.NewTimer(c.patience)
	defer limit.Stop()
	for {
		c.mu.Lock()
		down := c.down
		c.mu.Unlock()
		switch {
		case down == 0:
			return nil
		case c.resumes && c.failed.Load() > 0:
			return fmt.Errorf("%d clients were not back when a call failed", down)
		}
		select {
		case <-c.allUp:
		case <-limit.C:
			c.dumpGoroutines()
			return fmt.Errorf("hang: %d clients were not back after %v", down, c.patience)
		}
	}
}

func (c *crowd) beginRound() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.began, c.changes = time.Now(), slices.Grow(c.changes[:0], 2*c.conns)
	for _, m := range c.members {
		m.hit, m.longest = false, 0
	}
	return c.began
}

// curvePoints is about the most samples that a curve keeps.
const curvePoints = 500

// endRound returns the round's curve and the time of its last recovery.
func (c *crowd) endRound() ([]Sample, time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.members {
		if m.hit {
			c.pauses.Add(m.longest)
		}
	}
	slices.SortStableFunc(c.changes, func(a, b Sample) int { return cmp.Compare(a.At, b.At) })
	var end time.Duration
	if len(c.changes) > 0 { // none if every client had failed before the round
		end = c.changes[len(c.changes)-1].At
	}
	var curve []Sample
	working, step := c.conns, end/curvePoints+1
	for i, change := range c.changes {
		working += change.Working
		if working == 0 || i == len(c.changes)-1 || c.changes[i+1].At/step != change.At/step {
			curve = append(curve, Sample{change.At, working})
		}
	}
	last := c.began.Add(end)
	c.began = time.Time{}
	return curve, last
}

// stop ends the traffic and returns the number of requests made. Calls in progress may finish,
// unless the storm has failed already or they hang.
func (c *crowd) stop(hangUp func(), failed bool) (sent uint64) {
	c.ending.Store(true)
	for _, m := range c.members {
		hint(m.wake)
	}
	if failed {
		hangUp()
	}
	defer time.AfterFunc(c.patience, hangUp).Stop()
	c.running.Wait()
	for _, m := range c.members {
		sent += m.sent
	}
	return sent
}
