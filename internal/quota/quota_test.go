package quota

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// A failure prints the -rapid.seed that repeats it.

const testLimit = 16 << 20

type deafHolder struct{}

func (deafHolder) Shortage(time.Duration) {}

// A job is a call as the quota sees it. It takes memory for its arguments, may make a nested call, takes memory for
// its results and sends those. It runs a step at a time, so that the test chooses the order.
type job struct {
	claim   Claim
	granted <-chan struct{} // nil unless it has had to wait
	stage   stage
	nested  *job
	depth   int // of the calls still to be nested in it
}

type stage int

const (
	begun stage = iota
	fetching
	handling
	writing
	sending
	done
)

func (j *job) waits() bool {
	select {
	case <-j.granted:
		j.granted = nil
	default:
	}
	return j.granted != nil
}

func (j *job) canStep() bool {
	return j.stage != done && !j.waits() && (j.nested == nil || j.nested.stage == done)
}

type world struct {
	t        *rapid.T
	quota    *Quota
	accounts []*Account
	taken    []int // by each account, as an allowance
	jobs     []*job
	size     *rapid.Generator[int]
}

func newWorld(t *rapid.T, peers, largest int) *world {
	w := &world{t: t, quota: New(testLimit), taken: make([]int, peers)}
	w.size = rapid.OneOf(rapid.IntRange(1, Small), rapid.IntRange(largest/2, largest), rapid.Just(largest))
	for range peers {
		w.accounts = append(w.accounts, w.quota.Open(deafHolder{}))
	}
	return w
}

func (w *world) peer() int { return rapid.IntRange(0, len(w.accounts)-1).Draw(w.t, "peer") }

func (w *world) add(peer, level, depth int) *job {
	j := &job{claim: w.accounts[peer].Claim(level), depth: depth}
	w.jobs = append(w.jobs, j)
	return j
}

func (w *world) step(j *job) {
	c := &j.claim
	switch j.stage {
	case begun:
		j.granted = c.ask(int64(w.size.Draw(w.t, "arguments")), Inbound)
	case fetching:
		c.Moved(int(c.wants))
		c.Settle()
		if j.depth > 0 {
			j.nested = w.add(w.peer(), c.level+1, j.depth-1)
		}
	case handling:
		j.granted = c.ask(int64(w.size.Draw(w.t, "results")), Outbound)
	case writing:
		c.Settle()
		c.HoldUntilSent(int(c.wants))
	case sending:
		c.Release()
	}
	j.stage++
}

func (w *world) cancel(j *job) {
	if j.granted != nil {
		j.claim.withdraw()
	}
	j.claim.Release()
	j.granted, j.stage = nil, done
}

func (w *world) changeAllowance() {
	if i, n := w.peer(), rapid.IntRange(0, 128<<10).Draw(w.t, "allowance"); n < w.taken[i] {
		w.accounts[i].Give(n)
		w.taken[i] -= n
	} else if w.accounts[i].TryTake(n) {
		w.taken[i] += n
	}
}

// check compares the quota's books with the jobs, and returns the bytes in use.
func (w *world) check() int64 {
	var sum, reserved int64
	var waiting int
	for _, n := range w.taken {
		sum += int64(n)
	}
	for _, j := range w.jobs {
		held := j.claim.small + j.claim.large
		if sum += held; w.quota.reserve[j.claim.level] == &j.claim {
			reserved += held
		}
		if j.waits() {
			waiting++
		}
	}
	used, inLine := w.quota.Usage()
	if used != sum || inLine != waiting {
		w.t.Fatalf("the quota counts %d bytes and %d that wait, and the jobs %d and %d", used, inLine, sum, waiting)
	}
	if used-reserved > testLimit*7/8 {
		w.t.Fatalf("%d bytes are in use beside the reserve", used-reserved)
	}
	return used
}

// run does all the jobs in a random order, and returns the most that was in use.
func (w *world) run() (peak int64) {
	eager := rapid.Bool().Draw(w.t, "eager") // memory is freed only when nothing else can happen
	for {
		peak = max(peak, w.check())
		w.jobs = slices.DeleteFunc(w.jobs, func(j *job) bool { return j.stage == done })
		if len(w.jobs) == 0 {
			return peak
		}
		ready := slices.DeleteFunc(slices.Clone(w.jobs), func(j *job) bool { return !j.canStep() })
		if len(ready) == 0 {
			w.t.Fatalf("deadlock: all %d jobs wait", len(w.jobs))
		}
		if eager {
			earliest := slices.MinFunc(ready, func(a, b *job) int { return int(a.stage - b.stage) }).stage
			ready = slices.DeleteFunc(ready, func(j *job) bool { return j.stage > earliest })
		}
		switch rapid.IntRange(0, 40).Draw(w.t, "event") {
		case 17:
			w.cancel(w.jobs[rapid.IntRange(0, len(w.jobs)-1).Draw(w.t, "victim")])
		case 18, 19:
			w.changeAllowance()
		default:
			w.step(ready[rapid.IntRange(0, len(ready)-1).Draw(w.t, "job")])
		}
	}
}

func (w *world) requireNothingLeft() {
	for _, a := range w.accounts {
		require.Zero(w.t, a.running)
		require.Zero(w.t, a.transit)
		a.Close()
	}
	q := w.quota
	require.Zero(w.t, [...]int64{q.used, q.small, int64(q.holders), int64(q.waiting), int64(q.queue.Len())})
	require.Zero(w.t, q.reserve)
	require.Nil(w.t, q.check)
}

func TestAllWorkEndsWhateverItsSize(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, rapid.IntRange(1, 6).Draw(t, "peers"), rapid.SampledFrom([]int{2 * testLimit, testLimit / 2, testLimit / 8}).Draw(t, "largest"))
		for range rapid.IntRange(1, 24).Draw(t, "jobs") {
			w.add(w.peer(), 0, rapid.IntRange(0, Levels-1).Draw(t, "depth"))
		}
		w.run()
		w.requireNothingLeft()
	})
}

func TestLimitHoldsWhileOneCallOfEachLevelFitsTheReserve(t *testing.T) {
	var highest int64
	rapid.Check(t, func(t *rapid.T) {
		levels := rapid.IntRange(1, 3).Draw(t, "levels")
		w := newWorld(t, rapid.IntRange(1, 20).Draw(t, "peers"), testLimit/8/levels/2)
		for range 60 {
			w.add(w.peer(), 0, rapid.IntRange(0, levels-1).Draw(t, "depth"))
		}
		peak := w.run()
		require.LessOrEqual(t, peak, int64(testLimit))
		w.requireNothingLeft()
		highest = max(highest, peak)
	})
	require.Greater(t, highest, int64(testLimit*7/8), "the reserve was never needed")
}

// Greedy peers ask for more whenever they can.
func TestEachPeerGetsAShare(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const largest = testLimit / 32
		greedy := rapid.IntRange(1, 6).Draw(t, "greedy")
		w := newWorld(t, greedy+1, largest)
		fetchAll := func() {
			for i := 0; i < len(w.jobs); i++ {
				if j := w.jobs[i]; j.stage < handling && j.canStep() {
					w.step(j)
					i = -1
				}
			}
		}
		for peer := range greedy {
			for range 40 {
				w.add(peer, 0, 0)
			}
			fetchAll()
		}
		for _, a := range w.accounts {
			require.LessOrEqual(t, a.large, int64(testLimit*3/8+largest), "one peer holds over its share")
		}

		newcomer := w.add(greedy, 0, 0)
		fetchAll()
		require.True(t, newcomer.stage == handling || greedy > 2, "there is room for it at once")
		for freed := int64(0); newcomer.stage < handling; fetchAll() {
			require.Less(t, freed, int64((greedy+2)*largest), "the newcomer's turn does not come")
			j := w.jobs[slices.IndexFunc(w.jobs, func(j *job) bool { return j.stage == handling })]
			freed += j.claim.large
			w.cancel(j)
			w.add(slices.Index(w.accounts, j.claim.account), 0, 0)
		}
		for _, j := range w.jobs {
			w.cancel(j)
		}
		w.check()
		w.requireNothingLeft()
	})
}

// hold returns the claim of a new peer, which has n bytes at once.
func hold(t *testing.T, q *Quota, n int64) *Claim {
	t.Helper()
	c := q.Open(deafHolder{}).Claim(0)
	t.Cleanup(c.account.Close)
	require.Nil(t, c.ask(n, Inbound))
	c.Settle()
	return &c
}

// fill takes all the room for large amounts, and the reserve with one of n bytes.
func fill(t *testing.T, q *Quota, n int64) (general *Claim) {
	general, reserve := hold(t, q, q.largeCeiling()), hold(t, q, n)
	require.Same(t, reserve, q.reserve[0])
	return general
}

func TestTheReserveTakesNoRoomFromSmallAmounts(t *testing.T) {
	q := New(testLimit)
	fill(t, q, 2*testLimit)
	require.EqualValues(t, Small, hold(t, q, Small).small)
}

func TestASmallAmountThatWaitsNeedsOnlySmallRoom(t *testing.T) {
	q := New(testLimit)
	fill(t, q, testLimit/8)
	other := q.Open(deafHolder{})
	require.False(t, other.Crowded())
	require.True(t, other.TryTake(int(q.smallPerPeer())))
	require.True(t, other.Crowded(), "the allowances of idle peers would keep the last room")

	j := job{claim: q.Open(deafHolder{}).Claim(0)}
	defer j.claim.account.Close()
	j.granted = j.claim.ask(100, Inbound)
	require.True(t, j.waits())
	other.Close()
	require.False(t, j.waits())
}

// A long poll may come in a shortage, and stay for hours.
func TestTheReserveIsFreeAgainOnceItsClaimFitsWithoutIt(t *testing.T) {
	q := New(testLimit)
	fill(t, q, 2*Small).Release()

	c := hold(t, q, q.largeCeiling()-2*Small)
	require.Nil(t, c.ask(2*Small, Outbound), "its results wait for the long poll")
}

func TestALongHandlerInTheReserveHoldsUpNoResults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const result = testLimit / 32
		q := New(testLimit)
		first, second := hold(t, q, q.largeCeiling()/2), hold(t, q, q.largeCeiling()/2)
		poll := hold(t, q, 2*Small)
		require.Same(t, poll, q.reserve[0])
		ctx, cancel := context.WithTimeout(t.Context(), 3*checkEvery)
		defer cancel()

		done := make(chan error)
		for _, c := range []*Claim{first, second} {
			go func() {
				err := errors.Join(c.Acquire(ctx, result, Outbound), c.Acquire(ctx, result, Outbound))
				c.Release()
				done <- err
			}()
		}
		require.NoError(t, errors.Join(<-done, <-done), "they wait for the long poll")
		require.Nil(t, q.borrower)
	})
}

func TestNoBorrowerExceedsTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := New(testLimit)
		general := fill(t, q, testLimit/16)
		ctx, cancel := context.WithTimeout(t.Context(), 10*checkEvery)
		defer cancel()
		require.NoError(t, general.Acquire(ctx, testLimit/16, Outbound))
		require.ErrorIs(t, general.Acquire(ctx, testLimit/16, Outbound), context.DeadlineExceeded)
	})
}
