package suite

import (
	"cmp"
	"errors"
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

// A stormRun is a storm on one stack. Each of its clients has a goroutine that makes verified calls.
type stormRun struct {
	*stormCommand
	resumes     bool
	path        *stack.Path
	fixture     *fixture
	clients     []*stormClient
	running     sync.WaitGroup
	ending      atomic.Bool
	replies     check.Ledger
	failed      atomic.Uint64
	failure     atomic.Error
	outages     []OutageCPU  // one for each round
	movesBefore fabric.Moves // counted before the first round
	silentRoute atomic.String
	// scenarioErr is a failure to carry out the scenario itself.
	scenarioErr error

	mu sync.Mutex
	// began is the start of the round, and zero outside one.
	began time.Time
	down  int
	// allUp is signalled when down may have reached 0.
	allUp chan struct{}
	times meter.Histogram
	// pauses holds the longest call of each client that a round hit.
	pauses meter.Histogram
	// changes has a Sample for each break and recovery, with Working as -1 or +1.
	changes []Sample
}

// A stormClient is one client of a stormRun.
type stormClient struct {
	stack.Client
	wake chan struct{}
	// linksBefore is how many links the client had made on a path when that went silent.
	linksBefore atomic.Uint64

	// Only the client's goroutine uses these.
	sent         uint64
	onSilentPath bool

	// stormRun.mu guards these.
	breaks  int
	brokeAt time.Time // zero while it works
	backAt  time.Time
	// hit says that this round has broken or stalled the client.
	hit bool
	// longest is the longest call that ended in this round.
	longest time.Duration
}

// A Sample says how many clients worked at a time in a round.
type Sample struct {
	At      time.Duration `json:"at_ns"`
	Working int           `json:"working"`
}

// play connects the clients, plays the rounds and closes everything.
func (r *stormRun) play(st stack.Stack, result *StormResult) error {
	s := r.stormCommand
	if s.scenario.path {
		r.path = new(stack.Path)
	}
	f, err := s.launch(st, s.spec, s.conns, r.path)
	if err != nil {
		return err
	}
	r.fixture = f
	r.start(f.clients)
	stormErr := r.await()
	var connectedErr, recoveredErr error
	result.Connected, connectedErr = s.host.BothHeld()
	first := f.counters()
	r.movesBefore = f.fabric.Moves()

	workBefore, beforeErr := s.host.BothSpent()
	var backs []time.Duration
	var busy time.Duration
	for len(backs) < s.rounds && stormErr == nil {
		if stormErr = s.awaitLinks(f); stormErr != nil {
			break
		}
		// Let the old links finish draining, as they would have long before the next storm.
		time.Sleep(min(20*time.Millisecond+busy/time.Duration(4*max(len(backs), 1)), time.Second))
		began := r.beginRound()
		cleared := s.scenario.play(r)
		if stormErr = r.scenarioErr; stormErr == nil {
			stormErr = r.await()
		}
		var last time.Time
		result.Curve, last = r.endRound()
		backs, busy = append(backs, max(last.Sub(cleared), 0)), busy+last.Sub(began)
	}
	workAfter, afterErr := s.host.BothSpent()
	result.Recovered, recoveredErr = s.host.BothHeld()
	sent := r.stop(f.closeClients, stormErr != nil)
	result.Counters = f.counters()
	served, err := f.close()
	result.Counters.DialAttempts -= first.DialAttempts
	result.Counters.Reconnects -= first.Reconnects
	served.Counters.Reconnects, served.Counters.DialAttempts = 0, 0
	result.Counters = result.Counters.Plus(served.Counters)

	result.Breaks, result.Histogram = r.times.Count(), r.times.Bars()
	result.P50, result.P99, result.Max = r.times.Quantile(0.5), r.times.Quantile(0.99), r.times.Quantile(1)
	result.Pauses = Pauses{r.pauses.Quantile(0.5), r.pauses.Quantile(0.99), r.pauses.Quantile(1)}
	result.AllBack = meter.Median(backs, func(d time.Duration) time.Duration { return d })
	result.CPU = workAfter.Since(workBefore).CPU / time.Duration(max(result.Breaks, 1))
	result.ReconnectsPerSecond = float64(result.Counters.Reconnects) / max(busy, 1).Seconds()
	if len(r.outages) > 0 {
		result.OutageCPU = &OutageCPU{
			Whole:      meter.Median(r.outages, func(o OutageCPU) float64 { return o.Whole }),
			SecondHalf: meter.Median(r.outages, func(o OutageCPU) float64 { return o.SecondHalf }),
		}
	}
	result.FailedCalls, result.Requests, result.Replies = r.failed.Load(), served.Requests, r.replies.Tally()
	if stormErr != nil {
		result.Problems = append(result.Problems, stormErr.Error())
	}
	result.verify(sent, st.Resumes, r.failure.Load())
	return errors.Join(connectedErr, beforeErr, afterErr, recoveredErr, err)
}

// start counts each client as down until its first reply.
func (r *stormRun) start(clients []stack.Client) {
	r.allUp = make(chan struct{}, 1)
	for i, client := range clients {
		c := &stormClient{Client: client, wake: make(chan struct{}, 1)}
		r.clients = append(r.clients, c)
		r.markDown(c, time.Now())
		r.running.Go(func() { r.work(c, uint32(i)) })
	}
}

func notify(ch chan struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// markDown notes that c's link is dead by now, and has it make a call. A break of a client that has
// not recovered prolongs the first.
func (r *stormRun) markDown(c *stormClient, at time.Time) {
	r.mu.Lock()
	c.breaks++
	c.hit = true
	if c.brokeAt.IsZero() {
		if at.Before(c.backAt) { // it recovered while the others were being killed
			at = c.backAt
		}
		c.brokeAt = at
		r.down++
		r.changes = append(r.changes, Sample{at.Sub(r.began), -1})
	}
	r.mu.Unlock()
	notify(c.wake)
}

// answered counts c as recovered, unless it broke again since the call began, or still uses the silent path.
func (r *stormRun) answered(c *stormClient, breaks int, asked time.Time) {
	now := time.Now()
	c.onSilentPath = r.fixture.links > 1 && r.usesSilentPath(c)
	r.mu.Lock()
	defer r.mu.Unlock()
	c.longest = max(c.longest, now.Sub(asked))
	if c.brokeAt.IsZero() || c.breaks != breaks || c.onSilentPath {
		return
	}
	if !r.began.IsZero() {
		r.times.Add(now.Sub(c.brokeAt))
		r.changes = append(r.changes, Sample{now.Sub(r.began), +1})
	}
	c.brokeAt, c.backAt = time.Time{}, now
	if r.down--; r.down == 0 {
		notify(r.allUp)
	}
}

func (r *stormRun) work(c *stormClient, id uint32) {
	request, buf := make([]byte, r.spec.Size), make([]byte, r.spec.Size)
	pace := time.NewTimer(0)
	defer pace.Stop()
	for {
		select {
		case <-c.wake:
		case <-pace.C:
		}
		if r.ending.Load() {
			return
		}
		check.Fill(request, id, c.sent)
		c.sent++
		if !r.call(c, request, buf) {
			return
		}
		switch {
		case c.onSilentPath:
			pace.Reset(silentCallGap)
		case r.traffic > 0:
			pace.Reset(rand.N(2*time.Second*time.Duration(r.conns)/time.Duration(r.traffic) + 1))
		default:
			pace.Stop()
		}
	}
}

// call reports whether the client can go on. Where the stack does not resume, it tries again as
// an application would: at once, and then at doubling intervals.
func (r *stormRun) call(c *stormClient, request, buf []byte) bool {
	asked := time.Now()
	for pause := time.Duration(0); ; pause = min(max(2*pause, time.Millisecond), time.Second) {
		time.Sleep(pause/2 + rand.N(pause/2+1))
		r.mu.Lock()
		breaks := c.breaks
		r.mu.Unlock()
		reply, err := c.Call(request, buf)
		if err == nil {
			r.replies.See(reply)
			r.answered(c, breaks, asked)
			return true
		}
		r.failed.Inc()
		r.failure.CompareAndSwap(nil, err)
		if r.resumes || r.ending.Load() {
			notify(r.allUp)
			return false
		}
	}
}

// await waits until every client works.
func (r *stormRun) await() error {
	limit := time.NewTimer(r.patience)
	defer limit.Stop()
	for {
		r.mu.Lock()
		down := r.down
		r.mu.Unlock()
		switch {
		case down == 0:
			return nil
		case r.resumes && r.failed.Load() > 0:
			return fmt.Errorf("%d clients were not back when a call failed", down)
		}
		select {
		case <-r.allUp:
		case <-limit.C:
			r.dumpGoroutines()
			return fmt.Errorf("hang: %d clients were not back after %v", down, r.patience)
		}
	}
}

func (r *stormRun) beginRound() time.Time {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.began, r.changes = time.Now(), slices.Grow(r.changes[:0], 2*r.conns)
	for _, c := range r.clients {
		c.hit, c.longest = false, 0
	}
	return r.began
}

// curvePoints is about the most samples that a curve keeps.
const curvePoints = 500

// endRound returns the round's curve and the time of its last recovery.
func (r *stormRun) endRound() ([]Sample, time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.clients {
		if c.hit {
			r.pauses.Add(c.longest)
		}
	}
	slices.SortStableFunc(r.changes, func(a, b Sample) int { return cmp.Compare(a.At, b.At) })
	var end time.Duration
	if len(r.changes) > 0 { // none if every client had failed before the round
		end = r.changes[len(r.changes)-1].At
	}
	var curve []Sample
	working, step := r.conns, end/curvePoints+1
	for i, change := range r.changes {
		working += change.Working
		if working == 0 || i == len(r.changes)-1 || r.changes[i+1].At/step != change.At/step {
			curve = append(curve, Sample{change.At, working})
		}
	}
	last := r.began.Add(end)
	r.began = time.Time{}
	return curve, last
}

// stop ends the traffic and returns the number of requests made. Calls in progress may finish,
// unless the storm has failed already or they hang.
func (r *stormRun) stop(closeClients func(), failed bool) (sent uint64) {
	r.ending.Store(true)
	for _, c := range r.clients {
		notify(c.wake)
	}
	if failed {
		closeClients()
	}
	defer time.AfterFunc(r.patience, closeClients).Stop()
	r.running.Wait()
	for _, c := range r.clients {
		sent += c.sent
	}
	return sent
}
