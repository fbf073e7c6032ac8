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

// A soakRun is one run of a soak: pairs of Conns that stream both ways while their links are broken,
// or while their paths fail. RPC clients may call beside them.
type soakRun struct {
	*soakCommand
	SoakResult
	device  device
	sharing transport.Sharing

	faults   *verbstest.Faults
	auditor  *verbstest.Auditor
	flows    []*flow // even ones leave a dialed Conn, odd ones an accepted one
	stopping atomic.Bool
	kills    atomic.Uint64

	// heap and registered are the two parts of Memory.
	heap, registered []int64

	// These are used if the soak counts moves.
	fabric  *fabric.Fabric
	dialers []dialer
	load    rpcLoad
}

// A flow is one direction of a pair.
type flow struct {
	from, to *transport.Conn
	// sent is the writer's position, and arrived the reader's.
	sent, arrived check.Stream
	flushes       progress
}

// A progress counts the steps of a goroutine that must not stand still.
type progress struct {
	steps atomic.Uint64

	// Only the watchdog uses these.
	seen  uint64
	moved time.Time
}

func (p *progress) stuck(limit time.Duration) bool {
	if n := p.steps.Load(); n != p.seen || p.moved.IsZero() {
		p.seen, p.moved = n, time.Now()
	}
	return time.Since(p.moved) > limit
}

func (r *soakRun) String() string {
	if r.SRQ {
		return r.Device + " with SRQ"
	}
	return r.Device + " without SRQ"
}

func (r *soakRun) problem(err error) {
	if err != nil {
		r.Problems = append(r.Problems, err.Error())
	}
}

// run goes on for a number of reconnects, or of moves. It returns an error if it cannot start.
// What goes wrong later is in Problems.
func (r *soakRun) run(goal uint64) error {
	// The libraries keep some descriptors from their first use.
	if _, err := r.serve(1, func() {}); err != nil || len(r.Problems) > 0 {
		return err
	}
	before := stack.Held()
	stats, err := r.serve(r.conns, func() { r.traffic(goal) })
	if err != nil {
		return err
	}
	r.WorkRequests, r.Kills = stats.Posted, r.kills.Load()
	if n := r.Counters.DrainTimeouts; n > 0 {
		r.problem(fmt.Errorf("%d drains hit their time limit", n))
	}
	warm := r.moves == 0 || goal >= uint64(warmMoves*r.conns)
	if warm && (grew(r.heap) || grewSteadily(r.registered)) {
		r.problem(fmt.Errorf("memory grows; in bytes, the heap: %v, and registered: %v", r.heap, r.registered))
	}
	if len(r.Problems) == 0 {
		held := func() (meter.Resources, error) { return stack.Held(), nil }
		if _, r.Problems, _ = awaitRelease(held, before, r.patience); len(r.Problems) > 0 {
			r.dumpGoroutines()
		}
	}
	return nil
}

// serve connects n pairs on a new, audited device, calls use, and closes them all.
func (r *soakRun) serve(n int, use func()) (stats verbstest.Stats, _ error) {
	r.faults = verbstest.Inject(r.device.open())
	provider := verbs.Provider(r.faults)
	if r.moves > 0 {
		r.fabric = r.pathFlags.newFabric(r.faults, soakPaths, true)
		defer func() {
			r.problem(r.fabric.Close())
			r.fabric, r.dialers, r.load = nil, nil, rpcLoad{}
		}()
		provider = cmp.Or(r.fabric.Provider, provider)
	}
	r.auditor = verbstest.Audit(provider)
	// A closed Conn may linger for the resume window, which must not pass for a leak.
	cfg := &transport.Config{Provider: r.auditor, Sharing: r.sharing, Polling: r.polling, ResumeWindow: r.patience / 2}
	ln, err := transport.Listen(r.addr, cfg)
	if err != nil {
		return stats, err
	}
	routes := []string{ln.URL()}
	if r.fabric != nil {
		routes, err = r.fabric.Routes(ln.URL())
	}
	for i := 0; i < n && err == nil; i++ {
		err = r.connect(ln, routes, r.dialConfig(cfg, routes, i))
	}
	if err == nil && r.links > 0 {
		err = r.startRPCLoad(cfg, max(n/connsPerClient, 1))
	}
	if err == nil {
		use()
	}
	_ = each(len(r.flows), fanOut, func(i int) error {
		_ = r.flows[i].from.Close() // what matters shows as a loss or a leak
		return nil
	})
	r.problem(ln.Close())
	rpcCounters, rpcErr := r.load.close()
	r.problem(rpcErr)
	deadline := time.Now().Add(r.patience)
	for r.auditor.Stats().Open != (verbstest.Counts{}) && time.Now().Before(deadline) {
		time.Sleep(time.Millisecond)
	}
	r.problem(r.auditor.Close())
	r.Counters, r.Moves = rpcCounters, r.fabric.Moves()
	for _, c := range r.load.callers {
		r.Verified += c.verified
	}
	for i, f := range r.flows {
		counters := stack.ConnCounters(f.from.Stats())
		if i%2 == 1 {
			counters.Reconnects = 0
		}
		r.Counters, r.Verified = r.Counters.Plus(counters), r.Verified+f.arrived.Offset
	}
	stats = r.auditor.Stats()
	r.flows, r.faults, r.auditor = nil, nil, nil
	return stats, err
}

// dialConfig returns the settings of the i-th dialer. Every fourth has no standby, and leaves a path the slower way.
func (r *soakRun) dialConfig(listener *transport.Config, routes []string, i int) *transport.Config {
	cfg := *listener
	cfg.Alternates, cfg.Standby = routes[1:], r.standby && i%4 != 3
	if r.fabric != nil {
		cfg.OnChange = r.fabric.OnChange
	}
	return &cfg
}

func (r *soakRun) connect(ln *transport.Listener, routes []string, cfg *transport.Config) error {
	ctx, cancel := context.WithTimeout(context.Background(), r.patience)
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
	if r.fabric != nil {
		r.dialers = append(r.dialers, dialer{dialed.Paths, routes})
	}
	for _, f := range []*flow{{from: dialed, to: accepted}, {from: accepted, to: dialed}} {
		f.sent = check.NewStream(r.seed + uint64(len(r.flows)))
		f.arrived = f.sent
		r.flows = append(r.flows, f)
	}
	if accepted.Stats().Shared != r.SRQ {
		return errors.New("the device did not give the sharing asked for; choose with -sharing")
	}
	return nil
}

func (r *soakRun) traffic(goal uint64) {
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
	for i, f := range r.flows {
		random := rand.New(rand.NewPCG(r.seed, uint64(i)))
		start(fmt.Sprint("flow ", i), func() error { return r.write(ctx, f, random) })
		start(fmt.Sprint("flow ", i), f.read)
	}
	for i, c := range r.load.callers {
		random := rand.New(rand.NewPCG(r.seed, uint64(len(r.flows)+i)))
		start(fmt.Sprint("caller ", i), func() error { return r.call(ctx, c, random) })
	}
	if r.fabric != nil {
		start("paths", func() error { return r.injectFaults(ctx) })
	}
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	if err := r.watch(goal, ctx.Done(), done); err != nil {
		r.dumpGoroutines()
		fail(err)
	}
	r.Elapsed = time.Since(began)
	r.problem(context.Cause(ctx))
	fail(nil)
	for _, f := range r.flows {
		_ = f.from.SetDeadline(began) // ends the calls of a failed run
	}
	<-done
	for i, f := range r.flows {
		if f.sent != f.arrived && len(r.Problems) == 0 {
			r.problem(fmt.Errorf("flow %d: %d bytes were written and %d read", i, f.sent.Offset, f.arrived.Offset))
		}
	}
	var err error
	if r.Calls, err = r.load.verify(); len(r.Problems) == 0 {
		r.problem(err)
	}
}

// watch samples memory, stops the writers at the goal, and returns when the flows
// have ended or failed. Its error is a hang or a violation.
func (r *soakRun) watch(goal uint64, failed, done <-chan struct{}) error {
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
		for i, f := range r.flows {
			if f.flushes.stuck(r.patience) {
				return fmt.Errorf("hang: flow %d stood still for %v\nfrom %+v\nto   %+v", i, r.patience, f.from.Stats(), f.to.Stats())
			}
			if i%2 == 0 {
				count += f.from.Stats().Reconnects
			}
		}
		for i, c := range r.load.callers {
			if c.answered.stuck(r.patience) {
				return fmt.Errorf("hang: caller %d stood still for %v\n%+v", i, r.patience, c.client.Stats())
			}
		}
		if r.fabric != nil {
			count = r.fabric.Moves().All
		}
		if r.auditor.Err() != nil {
			return errors.New("the auditor found a violation")
		}
		if step := uint64(len(r.Memory)) + 1; step <= memorySteps && count >= goal*step/memorySteps {
			held := stack.Held()
			r.Memory = append(r.Memory, held.Heap+held.Registered)
			r.heap, r.registered = append(r.heap, held.Heap), append(r.registered, held.Registered)
		}
		r.stopping.Store(count >= goal)
		if time.Since(shown) > 5*time.Second {
			shown = time.Now()
			r.Progress("soak: %v: %s of %s", r, meter.Count(count), meter.Count(goal))
		}
	}
}

// write sends bursts, and breaks the link in the middle of most, unless paths fail. Waiting for each
// to arrive keeps breaks from falling on a Conn that has no link yet, though the other side's still do.
func (r *soakRun) write(ctx context.Context, f *flow, random *rand.Rand) error {
	for !r.stopping.Load() {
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
			case i != breakAt || r.fabric != nil:
			case random.IntN(16*r.conns) == 0:
				r.kills.Add(uint64(r.faults.KillLinks()))
			default:
				f.from.Reconnect()
			}
		}
		if err := f.from.Flush(ctx); err != nil {
			return err
		}
		f.flushes.steps.Inc()
		r.nap(random)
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
