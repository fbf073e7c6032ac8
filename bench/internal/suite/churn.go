package suite

import (
	"cmp"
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
	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/bench/internal/meter"
	"github.com/goxprt/xprt/bench/internal/stack"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A churn is one run of a soak: pairs of Conns that stream both ways while their links are broken,
// or while their paths fail. RPC clients may call beside them.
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

	heap, registered []int64 // the two parts of Memory

	// These are used if the soak counts moves.
	fabric     *fabric.Fabric
	travellers []traveller
	board      switchboard
}

// A flow is one direction of a pair.
type flow struct {
	from, to      *transport.Conn
	sent, arrived check.Stream // the writer's and the reader's
	flushes       progress
}

// A progress counts the steps of a goroutine that must not stand still.
type progress struct {
	steps atomic.Uint64

	// The watchdog's.
	seen  uint64
	moved time.Time
}

func (p *progress) stuck(limit time.Duration) bool {
	if n := p.steps.Load(); n != p.seen || p.moved.IsZero() {
		p.seen, p.moved = n, time.Now()
	}
	return time.Since(p.moved) > limit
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

// run goes on for a number of reconnects, or of moves. It returns an error if it cannot start.
// What goes wrong later is in Problems.
func (c *churn) run(goal uint64) error {
	// The libraries keep some descriptors from their first use.
	if _, err := c.serve(1, func() {}); err != nil || len(c.Problems) > 0 {
		return err
	}
	before := stack.Held()
	stats, err := c.serve(c.conns, func() { c.traffic(goal) })
	if err != nil {
		return err
	}
	c.WorkRequests, c.Kills = stats.Posted, c.kills.Load()
	if n := c.Counters.DrainTimeouts; n > 0 {
		c.problem(fmt.Errorf("%d drains hit their time limit", n))
	}
	warm := c.moves == 0 || goal >= uint64(warmMoves*c.conns)
	if warm && (grew(c.heap) || climbed(c.registered)) {
		c.problem(fmt.Errorf("memory grows; in bytes, the heap: %v, and registered: %v", c.heap, c.registered))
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
	provider := verbs.Provider(c.faults)
	if c.moves > 0 {
		c.fabric = c.wiring.lay(c.faults, soakPaths, true)
		defer func() {
			c.problem(c.fabric.Close())
			c.fabric, c.travellers, c.board = nil, nil, switchboard{}
		}()
		provider = cmp.Or(c.fabric.Provider, provider)
	}
	c.auditor = verbstest.Audit(provider)
	// A closed Conn may linger for the resume window, which must not pass for a leak.
	cfg := &transport.Config{Provider: c.auditor, Sharing: c.sharing, Polling: c.polling, ResumeWindow: c.patience / 2}
	ln, err := transport.Listen(c.addr, cfg)
	if err != nil {
		return stats, err
	}
	routes := []string{ln.URL()}
	if c.fabric != nil {
		routes, err = c.fabric.Routes(ln.URL())
	}
	for i := 0; i < n && err == nil; i++ {
		err = c.connect(ln, routes, c.dialConfig(cfg, routes, i))
	}
	if err == nil && c.links > 0 {
		err = c.openSwitchboard(cfg, max(n/connsPerClient, 1))
	}
	if err == nil {
		use()
	}
	_ = each(len(c.flows), fanOut, func(i int) error {
		_ = c.flows[i].from.Close() // what matters shows as a loss or a leak
		return nil
	})
	c.problem(ln.Close())
	rpcCounters, rpcErr := c.board.close()
	c.problem(rpcErr)
	deadline := time.Now().Add(c.patience)
	for c.auditor.Stats().Open != (verbstest.Counts{}) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	c.problem(c.auditor.Close())
	c.Counters, c.Moves = rpcCounters, c.fabric.Moves()
	for _, l := range c.board.lines {
		c.Verified += l.verified
	}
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

// dialConfig returns the settings of the i-th dialer. Every fourth has no standby, and leaves a path the slower way.
func (c *churn) dialConfig(listener *transport.Config, routes []string, i int) *transport.Config {
	cfg := *listener
	cfg.Alternates, cfg.Standby = routes[1:], c.standby && i%4 != 3
	if c.fabric != nil {
		cfg.OnChange = c.fabric.OnChange
	}
	return &cfg
}

func (c *churn) connect(ln *transport.Listener, routes []string, cfg *transport.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), c.patience)
	defer cancel()
	dialed, err := transport.Dial(ctx, routes[0], cfg)
	if err != nil {
		return err
	}
	conn, err := ln.Accept()
	if err != nil {
		return errors.Join(err, dialed.Close())
	}
	accepted := conn.(*transport.Conn)
	if c.fabric != nil {
		c.travellers = append(c.travellers, traveller{dialed.Paths, routes})
	}
	for _, f := range []*flow{{from: dialed, to: accepted}, {from: accepted, to: dialed}} {
		f.sent = check.NewStream(c.seed + uint64(len(c.flows)))
		f.arrived = f.sent
		c.flows = append(c.flows, f)
	}
	if accepted.Stats().Shared != c.SRQ {
		return errors.New("the device did not give the sharing asked for; choose with -sharing")
	}
	return nil
}

func (c *churn) traffic(goal uint64) {
	began := time.Now()
	ctx, fail := context.WithCancelCause(context.Background())
	var wg sync.WaitGroup
	start := func(name string, work func() error) {
		wg.Go(func() {
			if err := work(); err != nil {
				fail(fmt.Errorf("%s: %w", name, err))
			}
		})
	}
	for i, f := range c.flows {
		random := rand.New(rand.NewPCG(c.seed, uint64(i)))
		start(fmt.Sprint("flow ", i), func() error { return c.write(ctx, f, random) })
		start(fmt.Sprint("flow ", i), f.read)
	}
	for i, l := range c.board.lines {
		random := rand.New(rand.NewPCG(c.seed, uint64(len(c.flows)+i)))
		start(fmt.Sprint("caller ", i), func() error { return c.call(ctx, l, random) })
	}
	if c.fabric != nil {
		start("paths", func() error { return c.weather(ctx) })
	}
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	if err := c.watch(goal, ctx.Done(), done); err != nil {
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
	var err error
	if c.Calls, err = c.board.judge(); len(c.Problems) == 0 {
		c.problem(err)
	}
}

// watch samples memory, stops the writers at the goal, and returns when the flows
// have ended or failed. Its error is a hang or a violation.
func (c *churn) watch(goal uint64, failed, done <-chan struct{}) error {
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
			if f.flushes.stuck(c.patience) {
				return fmt.Errorf("hang: flow %d stood still for %v\nfrom %+v\nto   %+v", i, c.patience, f.from.Stats(), f.to.Stats())
			}
			if i%2 == 0 {
				count += f.from.Stats().Reconnects
			}
		}
		for i, l := range c.board.lines {
			if l.answered.stuck(c.patience) {
				return fmt.Errorf("hang: caller %d stood still for %v\n%+v", i, c.patience, l.client.Stats())
			}
		}
		if c.fabric != nil {
			count = c.fabric.Moves().All
		}
		if c.auditor.Err() != nil {
			return errors.New("the auditor found a violation")
		}
		if step := uint64(len(c.Memory)) + 1; step <= memorySteps && count >= goal*step/memorySteps {
			held := stack.Held()
			c.Memory = append(c.Memory, held.Heap+held.Registered)
			c.heap, c.registered = append(c.heap, held.Heap), append(c.registered, held.Registered)
		}
		c.stopping.Store(count >= goal)
		if time.Since(shown) > 5*time.Second {
			shown = time.Now()
			c.Progress("soak: %v: %s of %s", c, meter.Count(count), meter.Count(goal))
		}
	}
}

// write sends bursts, and breaks the link in the middle of most, unless paths fail. Waiting for each
// to arrive keeps breaks from falling on a Conn that has no link yet, though the other side's still do.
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
			case i != breakAt || c.fabric != nil:
			case random.IntN(16*c.conns) == 0:
				c.kills.Add(uint64(c.faults.KillLinks()))
			default:
				f.from.Reconnect()
			}
		}
		if err := f.from.Flush(ctx); err != nil {
			return err
		}
		f.flushes.steps.Inc()
		c.nap(random)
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
