package suite

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"math/rand/v2"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A churn is one run of a soak: pairs of Conns that stream both ways while their links are broken.
type churn struct {
	*soaker
	SoakRun
	device  device
	sharing transport.Sharing

	faults   *verbstest.Faults
	auditor  *verbstest.Auditor
	flows    []*flow // even ones leave a dialed Conn, odd ones an accepted one
	stopping atomic.Bool
	kills    atomic.Uint64
}

// A flow is one direction of a pair.
type flow struct {
	from, to      *transport.Conn
	sent, arrived check.Stream // the writer's and the reader's
	flushes       atomic.Uint64

	// The watchdog's.
	seen  uint64
	moved time.Time
}

func (c *churn) String() string {
	if c.SRQ {
		return c.Device + " with SRQ"
	}
	return c.Device + " without SRQ"
}

func (c *churn) problem(err error) {
	if err != nil {
		c.Problems = append(c.Problems, err.Error())
	}
}

// run returns an error if it cannot start. What goes wrong later is in Problems.
func (c *churn) run(reconnects uint64) error {
	// The libraries keep some descriptors from their first use.
	if _, err := c.serve(1, func() {}); err != nil || len(c.Problems) > 0 {
		return err
	}
	before := stack.Held()
	stats, err := c.serve(c.conns, func() { c.traffic(reconnects) })
	if err != nil {
		return err
	}
	c.WorkRequests, c.Kills = stats.Posted, c.kills.Load()
	if n := c.Counters.DrainTimeouts; n > 0 {
		c.problem(fmt.Errorf("%d drains hit their time limit", n))
	}
	if grew(c.Memory) {
		c.problem(fmt.Errorf("memory grows; in bytes: %v", c.Memory))
	}
	if len(c.Problems) == 0 {
		held := func() (meter.Resources, error) { return stack.Held(), nil }
		if _, c.Problems, _ = settle(held, before, c.patience); len(c.Problems) > 0 {
			c.dumpGoroutines()
		}
	}
	return nil
}

// serve connects n pairs on a new, audited device, calls use, and closes them all.
func (c *churn) serve(n int, use func()) (stats verbstest.Stats, _ error) {
	c.faults = verbstest.Inject(c.device.open())
	c.auditor = verbstest.Audit(c.faults)
	// A closed Conn may linger for the resume window, which must not pass for a leak.
	cfg := &transport.Config{Provider: c.auditor, Sharing: c.sharing, Polling: c.polling, ResumeWindow: c.patience / 2}
	ln, err := transport.Listen(c.addr, cfg)
	if err != nil {
		return stats, err
	}
	for i := 0; i < n && err == nil; i++ {
		err = c.connect(ln, cfg)
	}
	if err == nil {
		use()
	}
	_ = each(len(c.flows), fanOut, func(i int) error {
		_ = c.flows[i].from.Close() // what matters shows as a loss or a leak
		return nil
	})
	c.problem(ln.Close())
	deadline := time.Now().Add(c.patience)
	for c.auditor.Stats().Open != (verbstest.Counts{}) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	c.problem(c.auditor.Close())
	c.Counters = stack.Counters{}
	for i, f := range c.flows {
		counters := stack.ConnCounters(f.from.Stats())
		if i%2 == 1 {
			counters.Reconnects = 0
		}
		c.Counters, c.Verified = c.Counters.Plus(counters), c.Verified+f.arrived.Offset
	}
	stats = c.auditor.Stats()
	c.flows, c.faults, c.auditor = nil, nil, nil
	return stats, err
}

func (c *churn) connect(ln *transport.Listener, cfg *transport.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.patience)
	defer cancel()
	dialed, err := transport.Dial(ctx, ln.URL(), cfg)
	if err != nil {
		return err
	}
	conn, err := ln.Accept()
	if err != nil {
		return errors.Join(err, dialed.Close())
	}
	accepted := conn.(*transport.Conn)
	for _, f := range []*flow{{from: dialed, to: accepted}, {from: accepted, to: dialed}} {
		f.sent = check.NewStream(c.seed + uint64(len(c.flows)))
		f.arrived, f.moved = f.sent, time.Now()
		c.flows = append(c.flows, f)
	}
	if accepted.Stats().Shared != c.SRQ {
		return errors.New("the device did not give the sharing asked for; choose with -sharing")
	}
	return nil
}

func (c *churn) traffic(reconnects uint64) {
	began := time.Now()
	ctx, fail := context.WithCancelCause(context.Background())
	var wg sync.WaitGroup
	for i, f := range c.flows {
		random := rand.New(rand.NewPCG(c.seed, uint64(i)))
		for _, work := range []func() error{func() error { return c.write(ctx, f, random) }, f.read} {
			wg.Go(func() {
				if err := work(); err != nil {
					fail(fmt.Errorf("flow %d: %w", i, err))
				}
			})
		}
	}
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	if err := c.watch(reconnects, ctx.Done(), done); err != nil {
		c.dumpGoroutines()
		fail(err)
	}
	c.Elapsed = time.Since(began)
	c.problem(context.Cause(ctx))
	fail(nil)
	for _, f := range c.flows {
		_ = f.from.SetDeadline(began) // ends the calls of a failed run
	}
	<-done
	for i, f := range c.flows {
		if f.sent != f.arrived && len(c.Problems) == 0 {
			c.problem(fmt.Errorf("flow %d: %d bytes were written and %d read", i, f.sent.Offset, f.arrived.Offset))
		}
	}
}

// watch samples memory, stops the writers after enough reconnects, and returns when the flows
// have ended or failed. Its error is a hang or a violation.
func (c *churn) watch(reconnects uint64, failed, done <-chan struct{}) error {
	tick := time.NewTicker(20 * time.Millisecond)
	defer tick.Stop()
	for shown := (time.Time{}); ; {
		select {
		case <-failed:
			return nil
		case <-done:
			return nil
		case <-tick.C:
		}
		var count uint64
		for i, f := range c.flows {
			if n := f.flushes.Load(); n != f.seen {
				f.seen, f.moved = n, time.Now()
			} else if time.Since(f.moved) > c.patience {
				return fmt.Errorf("hang: flow %d stood still for %v\nfrom %+v\nto   %+v", i, c.patience, f.from.Stats(), f.to.Stats())
			}
			if i%2 == 0 {
				count += f.from.Stats().Reconnects
			}
		}
		if c.auditor.Err() != nil {
			return errors.New("the auditor found a violation")
		}
		if step := uint64(len(c.Memory)) + 1; step <= memorySteps && count >= reconnects*step/memorySteps {
			held := stack.Held()
			c.Memory = append(c.Memory, held.Heap+held.Registered)
		}
		c.stopping.Store(count >= reconnects)
		if time.Since(shown) > 5*time.Second {
			shown = time.Now()
			c.Progress("soak: %v: %s of %s", c, meter.Count(count), meter.Count(reconnects))
		}
	}
}

// write sends bursts, and breaks the link in the middle of most. Waiting for each to arrive keeps
// breaks from falling on a Conn that has no link yet, though the other side's still do.
func (c *churn) write(ctx context.Context, f *flow, random *rand.Rand) error {
	for !c.stopping.Load() {
		writes := 1 + random.IntN(3)
		breakAt := random.IntN(writes + 1)
		for i := range writes {
			// Sizes are even on a log scale, and now and then span several buffers.
			scale := random.IntN(14)
			if random.IntN(64) == 0 {
				scale = bits.Len(check.MaxChunk) - 1
			}
			if _, err := f.from.Write(f.sent.Next(1 + random.IntN(1<<scale))); err != nil {
				return err
			}
			switch {
			case i != breakAt:
			case random.IntN(16*c.conns) == 0:
				c.kills.Add(uint64(c.faults.KillLinks()))
			default:
				f.from.Reconnect()
			}
		}
		if err := f.from.Flush(ctx); err != nil {
			return err
		}
		f.flushes.Inc()
	}
	return f.from.CloseWrite()
}

func (f *flow) read() error {
	buf := make([]byte, 32<<10)
	for {
		n, err := f.to.Read(buf)
		if err := f.arrived.Verify(buf[:n]); err != nil {
			return err
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
