package verbstest

import (
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

// An Auditor is a provider that passes every call to another and records a violation for:
//
//   - a post after a sentinel on the same queue;
//   - a buffer that is posted again, overlapped, changed or deregistered while the device owns it
//     (RDMA Writes may share their source, and Sends one of read-only zeros), or that no open region
//     covers;
//   - a completion that is out of order or of nothing posted (with NoLateFlush, one Read of a queue
//     pair may be flushed twice);
//   - closing a working queue pair that has work requests outstanding;
//   - an object that is used during or after its Close, closed before its users, or never closed.
//
// A call on a closed object is not passed on; it fails with verbs.ErrClosed. Memory use follows
// the number of open objects and outstanding requests, and posting and polling do not allocate.
type Auditor struct {
	inner verbs.Provider
	seed  maphash.Seed

	mu         sync.Mutex // also guards what is recorded in every object; never held across a call to inner
	stats      Stats
	open       map[*object]struct{}
	owned      spans
	violations []error
}

// Counts are numbers of verbs objects.
type Counts struct {
	Listeners, Endpoints, PDs, CQs, QPs, SRQs, MRs, Windows int64 //nolint:revive // the plural of QP

	Bytes int64 // registered
}

// Stats are what an [Auditor] has counted.
type Stats struct {
	Open Counts // now
	Made Counts // since the start

	Posted      int64 // work requests, since the start
	Outstanding int64 // work requests that the device owns now
	// Reclaimed counts the work requests that ended only because their queue pair was closed. It
	// stays 0 if every drain completes, on a device that takes sentinels in the error state.
	Reclaimed int64
	// Abandoned counts such work requests instead of Reclaimed when the queue pair had failed on a
	// device with NoLateFlush, where closing it is how a drain ends.
	Abandoned int64
	// Recovered counts the SRQ receives that were lost with a closed queue pair and then reused.
	Recovered  int64
	Violations int64
}

// maxReported bounds the violations that are kept, and the leaks that are listed.
const maxReported = 16

// Audit returns an auditor for p, with p's name and optional interfaces.
func Audit(p verbs.Provider) *Auditor {
	return &Auditor{inner: p, seed: maphash.MakeSeed(), open: map[*object]struct{}{}, owned: spans{}}
}

// Audited is [Audit] for a test, which fails at its end on any violation or leak. Objects that
// are closed in the background get ten seconds.
func Audited(tb testing.TB, p verbs.Provider) *Auditor {
	tb.Helper()
	a := Audit(p)
	tb.Cleanup(func() {
		tb.Helper()
		for stop := time.Now().Add(10 * time.Second); a.Stats().Open != (Counts{}) && !tb.Failed() && time.Now().Before(stop); {
			time.Sleep(time.Millisecond)
		}
		if err := a.Close(); err != nil {
			tb.Error(err)
		}
	})
	return a
}

// Stats returns the counts as they are now.
func (a *Auditor) Stats() Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.stats
}

// Err describes the first violations so far, or is nil.
func (a *Auditor) Err() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	err := errors.Join(a.violations...)
	if more := a.stats.Violations - int64(len(a.violations)); more > 0 {
		return fmt.Errorf("%w\naudit: and %d more violations", err, more)
	}
	return err
}

// Close is Err, but also reports each open object as a leak, with where it was made. It closes
// nothing, and may be called again.
func (a *Auditor) Close() error {
	errs := []error{a.Err()}
	a.mu.Lock()
	defer a.mu.Unlock()
	leaks := map[string]int{}
	for o := range a.open {
		leaks[o.kind+", made at "+o.origin.String()]++
	}
	for _, what := range slices.Sorted(maps.Keys(leaks))[:min(len(leaks), maxReported)] {
		errs = append(errs, fmt.Errorf("audit: leaked %d %s", leaks[what], what))
	}
	return errors.Join(errs...)
}

// Name implements verbs.Provider.
func (a *Auditor) Name() string { return a.inner.Name() }

// Listen implements verbs.Provider.
func (a *Auditor) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	inner, err := a.inner.Listen(addr, opt)
	if err != nil {
		return nil, err
	}
	l := &auditListener{Listener: inner}
	a.adopt(&l.object, "Listener", Counts{Listeners: 1})
	return l, nil
}

// Resolve implements verbs.Provider.
func (a *Auditor) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	inner, err := a.inner.Resolve(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	return a.endpoint(inner), nil
}

func (a *Auditor) violate(format string, args ...any) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.violateLocked(format, args...)
}

func (a *Auditor) violateLocked(format string, args ...any) {
	if a.stats.Violations++; len(a.violations) < maxReported {
		a.violations = append(a.violations, fmt.Errorf("audit: %s, at %s", fmt.Sprintf(format, args...), here()))
	}
}

func (c *Counts) add(d Counts, sign int64) {
	c.Listeners += sign * d.Listeners
	c.Endpoints += sign * d.Endpoints
	c.PDs += sign * d.PDs
	c.CQs += sign * d.CQs
	c.QPs += sign * d.QPs
	c.SRQs += sign * d.SRQs
	c.MRs += sign * d.MRs
	c.Windows += sign * d.Windows
	c.Bytes += sign * d.Bytes
}

// An object tracks one verbs object from its creation to its Close.
type object struct {
	a      *Auditor
	kind   string
	counts Counts
	origin trace
	calls  atomic.Int64 // calls in progress, plus closedMark once Close has begun, unless that fails

	parents  []*object // must outlive this one
	children int       // guarded by a.mu
}

const closedMark = 1 << 40

func (a *Auditor) adopt(o *object, kind string, counts Counts, parents ...*object) {
	o.a, o.kind, o.counts, o.parents, o.origin = a, kind, counts, parents, here()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.open[o] = struct{}{}
	a.stats.Open.add(counts, 1)
	a.stats.Made.add(counts, 1)
	for _, p := range parents {
		p.children++
	}
}

// enter starts a call, or records a violation if the object is closed. Unless it fails, leave must
// follow.
func (o *object) enter(call string) error {
	if o.calls.Inc() < closedMark {
		return nil
	}
	o.calls.Dec()
	o.a.violate("%s on a closed %s", call, o.kind)
	return fmt.Errorf("%s: %w", call, verbs.ErrClosed)
}

func (o *object) leave() { o.calls.Dec() }

// end runs destroy as the object's Close, and checks that nothing still uses the object.
func (o *object) end(destroy func() error) error {
	a := o.a
	switch calls := o.calls.Add(closedMark) - closedMark; {
	case calls >= closedMark:
		o.calls.Sub(closedMark)
		a.violate("Close on a closed %s", o.kind)
		return fmt.Errorf("Close: %w", verbs.ErrClosed)
	case calls > 0:
		a.violate("a %s was closed during another call on it", o.kind)
	}
	if err := destroy(); err != nil {
		o.calls.Sub(closedMark)
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if o.children > 0 {
		a.violateLocked("a %s was closed before the objects that use it", o.kind)
	}
	for _, p := range o.parents {
		p.children--
	}
	delete(a.open, o)
	a.stats.Open.add(o.counts, -1)
	return nil
}

// A trace is a call stack, resolved only if it is reported.
type trace [12]uintptr

func here() (t trace) {
	runtime.Callers(3, t[:])
	return t
}

// String lists the innermost callers outside the wrappers.
func (t trace) String() string {
	n := slices.Index(t[:], 0)
	if n < 0 {
		n = len(t)
	}
	var places []string
	frames := runtime.CallersFrames(t[:n])
	for more := n > 0; more && len(places) < 4; {
		var f runtime.Frame
		f, more = frames.Next()
		wrapper := strings.Contains(f.Function, "/verbstest.") && !strings.HasSuffix(f.File, "_test.go")
		if !wrapper && !strings.HasPrefix(f.Function, "runtime.") {
			parts := strings.Split(f.File, "/")
			places = append(places, fmt.Sprintf("%s:%d", strings.Join(parts[max(0, len(parts)-2):], "/"), f.Line))
		}
	}
	return strings.Join(places, " < ")
}
