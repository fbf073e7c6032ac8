package verbstest

import (
	"math/bits"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/goxprt/xprt/verbs"
)

// A Fault is a set of kinds of fault, for [Faults.Chaos].
type Fault uint8

// Kinds of fault. The last three are temporary: they end after a pause.
const (
	FaultCall      Fault = 1 << iota // the call fails, as for FailCall
	FaultKill                        // one link is killed
	FaultDelay                       // completions are delayed
	FaultBlackHole                   // links and connects are black-holed
	FaultRemove                      // the device is removed

	allFaults = FaultCall | FaultKill | FaultDelay | FaultBlackHole | FaultRemove
)

// ChaosConfig describes random faults.
type ChaosConfig struct {
	Seed   uint64
	Faults Fault         // to choose among; 0 means all
	Every  int           // mean number of calls between faults; 0 means 500
	Pause  time.Duration // the longest that a fault lasts; 0 means 10 ms
}

// Chaos injects random faults until stop is called, which also ends the fault in progress. The seed
// decides which fault comes at which call; the order in which goroutines make their calls is still the
// scheduler's. Temporary faults do not overlap: one that would is left out.
func (f *Faults) Chaos(cfg ChaosConfig) (stop func()) {
	if cfg.Faults &= allFaults; cfg.Faults == 0 {
		cfg.Faults = allFaults
	}
	if cfg.Every <= 0 {
		cfg.Every = 500
	}
	if cfg.Pause <= 0 {
		cfg.Pause = 10 * time.Millisecond
	}
	c := &chaos{ChaosConfig: cfg, f: f, rand: rand.New(rand.NewPCG(cfg.Seed, 0)), stopped: make(chan struct{})}
	f.chaos.Store(c)
	return sync.OnceFunc(func() {
		f.chaos.CompareAndSwap(c, nil)
		c.mu.Lock()
		close(c.stopped)
		c.mu.Unlock()
		c.running.Wait()
	})
}

// Seed returns the number in the environment variable XPRT_SEED, or else a random one. If the test
// fails, it prints how to run it with the same seed.
func Seed(tb testing.TB) uint64 {
	tb.Helper()
	seed := rand.Uint64()
	if s := os.Getenv("XPRT_SEED"); s != "" {
		var err error
		if seed, err = strconv.ParseUint(s, 10, 64); err != nil {
			tb.Fatalf("XPRT_SEED is %q; it must be a decimal number", s)
		}
	}
	tb.Cleanup(func() {
		if tb.Failed() {
			tb.Logf("to get the same faults, set XPRT_SEED=%d", seed)
		}
	})
	return seed
}

type chaos struct {
	ChaosConfig
	f         *Faults
	stopped   chan struct{}
	running   sync.WaitGroup
	temporary sync.Mutex // held while a temporary fault lasts

	mu   sync.Mutex
	rand *rand.Rand
}

// draw picks the faults for n calls, and returns how many of the calls succeed.
func (c *chaos) draw(n int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.stopped:
		return n
	default:
	}
	ok := n
	for i := range n {
		if c.rand.IntN(c.Every) != 0 {
			continue
		}
		kinds := c.Faults
		for range c.rand.IntN(bits.OnesCount8(uint8(kinds))) {
			kinds &= kinds - 1
		}
		if kind, size := kinds&-kinds, c.rand.Float64(); kind == FaultCall {
			ok = min(ok, i)
		} else {
			// The caller is inside a verbs call and must not pause, so the fault gets a goroutine.
			c.running.Go(func() { c.inject(kind, size) })
		}
	}
	return ok
}

// inject injects one fault. size is a random number from 0 up to 1, which picks the link or the pause.
func (c *chaos) inject(kind Fault, size float64) {
	f := c.f
	if kind == FaultKill {
		if qps := f.working(); len(qps) > 0 {
			qps[int(size*float64(len(qps)))].kill(verbs.EventQPError)
		}
		return
	}
	if !c.temporary.TryLock() {
		return
	}
	defer c.temporary.Unlock()
	pause := time.Duration(size * float64(c.Pause))
	switch kind {
	case FaultDelay:
		defer f.delay.Store(f.delay.Swap(pause))
	case FaultBlackHole:
		f.BlackHoleConnects()
		f.BlackHoleLinks()
		defer f.Restore()
	default:
		f.RemoveDevice()
		defer f.RestoreDevice()
	}
	select {
	case <-time.After(pause):
	case <-c.stopped:
	}
}
