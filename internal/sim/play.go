package sim

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"testing/synctest"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/verbs/soft"
	"github.com/goxprt/xprt/verbs/verbstest"
)

// A Failure is the first check that a run has failed.
type Failure struct {
	Check  Check
	Detail string
}

// A Check is something that must hold.
type Check string

// Each check is named for the failure that it finds.
const (
	Wrong     Check = "data was lost, changed or repeated"
	Failed    Check = "an operation failed"
	Leaked    Check = "something was leaked or misused"
	OverLimit Check = "memory was over its limit"
	Late      Check = "a healthy peer's work was late"
	Unacked   Check = "data stayed unacknowledged"
	Dropped   Check = "a link was dropped on a healthy path"
	Crashed   Check = "the process crashed or hung"
)

func (f *Failure) Error() string { return string(f.Check) + ": " + f.Detail }

// A run is one playing of a plan.
type run struct {
	plan    *Plan
	began   time.Time
	trace   func(string)
	failure chan *Failure

	faults     *verbstest.Faults
	audit      *verbstest.Auditor
	serverSide *serverSide
	peers      []*peer

	ending  context.Context // when it ends, stopped receivers go on
	stopped sync.WaitGroup  // the jobs that wait for that
}

// Play runs a plan, and returns nil if it passes. trace, which may be nil, is told what happens.
//
// It must have the process to itself, in a bubble of testing/synctest. After a failure the cluster is
// left running, so the process must end.
func Play(plan Plan, trace func(string)) *Failure {
	runtime.GOMAXPROCS(cmp.Or(plan.Procs, 1))
	mem.Process = mem.NewBudget(mem.Unlimited)
	if plan.lowMemory() {
		mem.Process = mem.NewBudget(250 * mib)
	}
	r := &run{plan: &plan, began: time.Now(), trace: trace, failure: make(chan *Failure, 1)}
	r.faults = verbstest.Inject(soft.NewMem(plan.personality()))
	r.audit = verbstest.Audit(r.faults)
	go r.play()
	return <-r.failure
}

func (r *run) play() {
	synctest.Wait()
	goroutines := len(bubbleStacks())
	var end context.CancelFunc
	r.ending, end = context.WithCancel(context.Background())
	r.serverSide = r.newServerSide()
	r.addPeers()

	r.phase("connect", time.Minute, func(p *peer) {
		if !p.group.Late {
			p.connect()
		}
	})
	if r.plan.stormy() {
		r.storm()
	}
	r.calm()

	end()
	r.faults.Restore()
	r.await("the stopped receivers", time.Hour, r.stopped.Wait)
	r.phase("close", 5*time.Minute, (*peer).close)
	r.await("the servers' end", 5*time.Minute, r.serverSide.close)
	time.Sleep(2 * time.Minute) // wait until dialers have forgotten their paths, and background frees are done
	r.checkLeaks(goroutines)
	r.report(nil)
}

// storm has each peer do its work through the faults, and waits until their effects must have passed.
func (r *run) storm() {
	over := r.startFaults().Add(r.plan.recovery())
	r.work("storm", func(p *peer) {
		switch {
		case p.group.Late:
		case p.vanishes():
			r.stopped.Go(func() { p.work(stormRound) })
		default:
			p.work(stormRound)
			p.checkTime(over)
		}
	})
	time.Sleep(time.Until(over))
	// What callers gave up may still be on its way, or in a handler.
	time.Sleep(r.plan.total(r.plan.abandonedTime))
}

// calm has each healthy peer do its work again, with nothing to excuse a delay or the loss of a link.
func (r *run) calm() {
	for _, p := range r.peers {
		p.watchLinks()
	}
	r.work("calm", func(p *peer) {
		if p.vanishes() {
			return
		}
		p.group.Start.sleep()
		began := time.Now()
		if p.group.Late {
			p.connect()
			began = began.Add(r.plan.allowedToDial(p.group))
		}
		p.work(calmRound)
		p.checkTime(began)
		p.checkAcknowledged()
	})
	time.Sleep(r.plan.Settings.peerTimeout() * 3 / 2) // idle links must last too
	for _, p := range r.peers {
		p.checkLinks()
	}
}

// work is a phase in which peers check their own times. It waits well beyond those, to tell slow from stuck.
func (r *run) work(name string, do func(*peer)) {
	var longest time.Duration
	for i := range r.plan.Groups {
		longest = max(longest, r.plan.allowed(&r.plan.Groups[i]))
	}
	r.phase(name, 2*longest+r.plan.recovery()+time.Minute, do)
}

// phase has all peers do something at once.
func (r *run) phase(name string, limit time.Duration, do func(*peer)) {
	r.log("--- %s", name)
	var all sync.WaitGroup
	for _, p := range r.peers {
		all.Go(func() { r.await(fmt.Sprintf("%v, in the %s phase,", p, name), limit, func() { do(p) }) })
	}
	all.Wait()
}

// await runs f, and fails the run if that outlasts the limit.
func (r *run) await(what string, limit time.Duration, f func()) {
	defer time.AfterFunc(limit, func() {
		r.log("%s", stacks())
		r.fail(Late, "%s is not done after %v", what, limit)
	}).Stop()
	f()
}

func (r *run) checkLeaks(goroutines int) {
	synctest.Wait()
	switch err := r.audit.Close(); {
	case err != nil:
		r.fail(Leaked, "%v", err)
	case mem.Registered() != 0, region.Mapped() != 0, mem.Process.Used() != 0:
		r.fail(Leaked, "%d bytes are still registered, %d mapped and %d charged", mem.Registered(), region.Mapped(), mem.Process.Used())
	case len(bubbleStacks()) > goroutines:
		r.fail(Leaked, "goroutines are left:\n%s", stacks())
	}
}

// bubbleStacks returns the stack of each goroutine in the synctest bubble.
func bubbleStacks() []string {
	var text strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&text, 2) // a Builder takes all
	return slices.DeleteFunc(strings.Split(text.String(), "\n\n"), func(stack string) bool { return !strings.Contains(stack, "synctest bubble") })
}

// stacks returns the stacks of all goroutines, with equal ones counted together.
func stacks() string {
	var text strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&text, 1) // a Builder takes all
	return text.String()
}

func (r *run) log(format string, args ...any) {
	if r.trace != nil {
		r.trace(fmt.Sprintf("%12.6f  %s", time.Since(r.began).Seconds(), fmt.Sprintf(format, args...)))
	}
}

func (r *run) report(f *Failure) {
	select {
	case r.failure <- f:
	default:
	}
}

// fail ends the run, and does not return.
func (r *run) fail(check Check, format string, args ...any) {
	r.report(&Failure{check, fmt.Sprintf("at %v, ", time.Since(r.began)) + fmt.Sprintf(format, args...)})
	select {}
}

func (r *run) must(err error, what string) {
	if err != nil {
		r.fail(Failed, "%s: %v", what, err)
	}
}

// startFaults schedules the plan's faults, and returns the time at which the last will have ended.
func (r *run) startFaults() time.Time {
	var last Duration
	start := func(f Fault, victim string, inject func() (undo func())) {
		last = max(last, f.At+f.For)
		time.AfterFunc(time.Duration(f.At), func() {
			r.log("%s: %s, for %v", victim, f.Kind, time.Duration(f.For))
			if undo := inject(); undo != nil {
				time.AfterFunc(time.Duration(f.For), undo)
			}
		})
	}
	for _, f := range r.plan.Faults {
		start(f, "the device", func() func() { return r.inject(f) })
	}
	for _, p := range r.peers {
		if p.host.first != p {
			continue
		}
		for _, f := range p.group.Faults {
			start(f, p.String(), func() func() { return p.host.inject(f) })
		}
	}
	return time.Now().Add(time.Duration(last))
}

func (r *run) inject(f Fault) (undo func()) {
	switch f.Kind {
	case Lag:
		r.faults.DelayCompletions(time.Duration(f.For) / 4)
		return func() { r.faults.DelayCompletions(0) }
	case Remove:
		r.faults.RemoveDevice()
		return r.faults.RestoreDevice
	case FailCalls:
		return r.faults.Chaos(verbstest.ChaosConfig{Seed: uint64(f.At), Faults: verbstest.FaultCall, Every: 200})
	}
	r.faults.KillLinks()
	return nil
}

func (h *host) inject(f Fault) (undo func()) {
	g := h.first.group
	i := f.Path % len(h.paths)
	switch {
	case f.Kind == Kill:
		h.paths[i].KillLinks()
	case f.Kind == Throttle:
		h.shape(i, Path{Rate: max(slowest, g.Paths[i].Rate/100), Delay: min(Duration(farthest), 10*g.Paths[i].Delay)})
		return func() { h.shape(i, g.Paths[i]) }
	case f.Kind == Silence && h.healthy(i):
		h.paths[i].BlackHole()
		return h.paths[i].Restore
	case f.Kind == Cut && g.cut():
		h.paths[0].BlackHole()
	case f.Kind == Vanish:
		for _, path := range h.paths {
			path.BlackHole()
		}
	}
	return nil
}
