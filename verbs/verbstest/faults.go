package verbstest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// ErrInjected is matched by the error of every call that [Faults.FailCall] or [Faults.Chaos] fails.
var ErrInjected = errors.New("injected fault")

// Faults is a provider that passes every call to another, until told to fail. Its methods may be
// called at any time, from any goroutine. Each fault is one that package verbs allows a device.
//
// Put an [Auditor] outside, so that it sees what the code under test sees: Audit(Inject(p)).
type Faults struct {
	inner verbs.Provider
	name  atomic.String
	hook  atomic.Pointer[func(Call) error]
	chaos atomic.Pointer[chaos]
	delay atomic.Duration

	calls  atomic.Int64
	failAt atomic.Int64
	failed atomic.String

	direct   *Path // the path of the links that are on no added Path
	connects connectBlocker

	mu       sync.Mutex
	gen      *generation
	qps      map[*faultQP]struct{}
	made     uint64                    // how many QPs have been made
	mute     map[string]*muteListener  // by port
	paths    map[string]*Path          // by the address that is dialed
	accepted map[string]*faultEndpoint // by remote address, so that a dialer can tell its peer the path
}

// A Call is a verbs call that is about to be made.
type Call struct {
	// Name is the interface and the method, such as "QP.PostSend", "CQ.Arm" or "Drainer.Drain".
	Name  string
	QP    uint32         // the queue pair's number, for its own methods
	Sends []verbs.SendWR // of a PostSend; valid until the hook returns
	Recvs []verbs.RecvWR // of a PostRecv; valid until the hook returns
}

// A generation lasts from a device's arrival to its removal. Objects of an earlier one stay dead.
type generation struct {
	ctx    context.Context
	remove context.CancelFunc
	gone   atomic.Bool
}

func newGeneration() *generation {
	gen := &generation{}
	gen.ctx, gen.remove = context.WithCancel(context.Background())
	return gen
}

var errRemoved = fmt.Errorf("%w: %w", ErrInjected, verbs.ErrDeviceGone)

// Inject returns a fault injector for p, with p's name and optional interfaces.
func Inject(p verbs.Provider) *Faults {
	f := &Faults{
		inner: p, gen: newGeneration(), qps: map[*faultQP]struct{}{}, mute: map[string]*muteListener{},
		paths: map[string]*Path{}, accepted: map[string]*faultEndpoint{},
	}
	f.direct = &Path{f: f}
	f.name.Store(p.Name())
	return f
}

// Rename changes what Name returns, so that a software device can stand in for "rdma". It
// returns f.
func (f *Faults) Rename(name string) *Faults {
	f.name.Store(name)
	return f
}

// Calls returns the number of calls so far that [Faults.FailCall] counts.
func (f *Faults) Calls() int { return int(f.calls.Load()) }

// FailCall makes the n-th call from now fail, counting from 1. With 0, none will.
//
// Each work request of a post counts as a call, so a batch can fail part way. An empty poll does
// not count. Nor does Close, except on a QP or an MR, which then stays open. A failed Poll or Wait
// is an overrun of the CQ, and a failed Next is the listener's loss of its device.
func (f *Faults) FailCall(n int) {
	f.failed.Store("")
	if n <= 0 {
		f.failAt.Store(0)
		return
	}
	f.failAt.Store(f.calls.Load() + int64(n))
}

// Failed returns the name of the call that the last FailCall hit, or "" if it has hit none. A
// sweep over n is done when a run ends with "".
func (f *Faults) Failed() string { return f.failed.Load() }

// SetHook has hook called before every call that can fail, empty polls included, on the caller's
// goroutine. It may block, to force an order. If it returns an error the call fails with it, as
// for FailCall. A nil hook removes it.
func (f *Faults) SetHook(hook func(Call) error) {
	if hook == nil {
		f.hook.Store(nil)
		return
	}
	f.hook.Store(&hook)
}

// KillLinks moves every connected queue pair to the error state and disconnects it. It returns how
// many were working.
func (f *Faults) KillLinks() int { return killAll(f.working()) }

func killAll(qps []*faultQP) int {
	for _, qp := range qps {
		qp.kill(verbs.EventQPError)
	}
	return len(qps)
}

// BlackHoleLinks silences the links that are connected now, until Restore: their sends do not
// leave, and they get no completions or events. A queue pair that its owner moves to the error
// state still flushes, and a peer outside f still learns of a Disconnect. New links work.
func (f *Faults) BlackHoleLinks() {
	for _, qp := range f.working() {
		qp.blackHole()
	}
}

// BlackHoleConnects leaves connection requests unanswered, in and out, until Restore.
func (f *Faults) BlackHoleConnects() { f.connects.block() }

// Restore ends every black hole, and delivers what was held back.
func (f *Faults) Restore() {
	f.connects.unblock()
	f.mu.Lock()
	for _, p := range f.paths {
		p.connects.unblock()
	}
	f.mu.Unlock()
	for _, qp := range f.all() {
		qp.restore()
	}
}

// DelayCompletions makes each completion from now on appear d later, in order. Closing a queue
// pair and EventLastWQE cut the delay short, since both promise that its completions are there.
func (f *Faults) DelayCompletions(d time.Duration) { f.delay.Store(d) }

// RemoveDevice removes the provider's devices. Queue pairs get EventDeviceGone, calls other than
// Close fail with verbs.ErrDeviceGone, and Listen and Resolve with verbs.ErrNoDevice. Requests to
// its listeners are not refused but go unanswered, for as long as their owners try to listen again.
func (f *Faults) RemoveDevice() {
	gen := f.current()
	gen.gone.Store(true)
	for _, qp := range f.all() {
		if qp.gen == gen {
			qp.kill(verbs.EventDeviceGone)
		}
	}
	gen.remove()
}

// RestoreDevice brings removed devices back, as new Device values. Old objects stay dead.
func (f *Faults) RestoreDevice() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.gen.gone.Load() {
		f.gen = newGeneration()
	}
}

// Name implements verbs.Provider.
func (f *Faults) Name() string { return f.name.Load() }

// Listen implements verbs.Provider.
func (f *Faults) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	s, err := f.begin("Provider.Listen")
	f.beforeListen(addr, err == nil)
	if err != nil {
		return nil, err
	}
	inner, err := f.inner.Listen(addr, opt)
	if err != nil {
		return nil, err
	}
	return newFaultListener(s, inner, opt), nil
}

// Resolve implements verbs.Provider.
func (f *Faults) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	s, err := f.begin("Provider.Resolve")
	if err != nil {
		return nil, err
	}
	path, addr := f.route(addr)
	inner, err := f.inner.Resolve(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	return newFaultEndpoint(s, inner, path, toListener), nil
}

func (f *Faults) begin(name string) (injector, error) {
	s := injector{f, f.current()}
	if s.gen.gone.Load() {
		return s, fmt.Errorf("%w: %w", ErrInjected, verbs.ErrNoDevice)
	}
	return s, s.call(Call{Name: name})
}

func (f *Faults) current() *generation {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.gen
}

// all returns the open QPs, oldest first.
func (f *Faults) all() []*faultQP {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.SortedFunc(maps.Keys(f.qps), func(a, b *faultQP) int { return cmp.Compare(a.serial, b.serial) })
}

func (f *Faults) working() []*faultQP {
	return slices.DeleteFunc(f.all(), func(qp *faultQP) bool { return !qp.ep.connected.Load() || qp.failed.Load() })
}

// count counts n calls, and returns how many of them succeed.
func (f *Faults) count(name string, n int) (int, error) {
	before := f.calls.Add(int64(n)) - int64(n)
	ok := n
	if at := f.failAt.Load() - before; at > 0 && at <= int64(n) {
		f.failed.Store(name)
		ok = int(at) - 1
	} else if c := f.chaos.Load(); c != nil {
		ok = c.draw(n)
	}
	if ok < n {
		return ok, fmt.Errorf("%s: %w", name, ErrInjected)
	}
	return n, nil
}

// An injector is embedded in every wrapped object, and decides which of its calls fail.
type injector struct {
	f   *Faults
	gen *generation
}

func (s injector) runHook(c Call) error {
	if hook := s.f.hook.Load(); hook != nil {
		return (*hook)(c)
	}
	return nil
}

// check runs the hook and fails if the device is gone. It does not count the call.
func (s injector) check(c Call) error {
	if err := s.runHook(c); err != nil {
		return err
	}
	if s.gen.gone.Load() {
		return errRemoved
	}
	return nil
}

// checkBatch checks and counts a post of n work requests, and returns how many of them to pass on.
func (s injector) checkBatch(c Call, n int) (int, error) {
	if err := s.check(c); err != nil {
		return 0, err
	}
	return s.f.count(c.Name, n)
}

func (s injector) call(c Call) error {
	_, err := s.checkBatch(c, 1)
	return err
}

// checkDestroy checks and counts the Close of a QP or an MR, which cannot fail once the device is
// gone.
func (s injector) checkDestroy(c Call) error {
	if err := s.call(c); !s.gen.gone.Load() {
		return err
	}
	return nil
}

// closing runs any other Close, which only the hook can fail.
func (s injector) closing(name string, inner func() error) error {
	if err := s.runHook(Call{Name: name}); err != nil {
		return err
	}
	return inner()
}
