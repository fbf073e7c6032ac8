package verbstest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

const (
	waitLimit = 60 * time.Second // only a failing check waits this long
	bufSize   = 256
	// recvBit marks the ids of receives, since a completion does not name its queue.
	recvBit = 1 << 63
	// readID is the id of a Read that a check adds to its other requests.
	readID    = 1 << 62
	allAccess = verbs.AccessLocalWrite | verbs.AccessRemoteRead | verbs.AccessRemoteWrite
)

// The order in which a rig closes its objects.
const (
	rankQP = iota
	rankEndpoint
	rankQueue
	rankWindow
	rankRegion
	rankPD
	rankListener
)

// A rig owns the objects of one check. Its methods fail the test on any error.
type rig struct {
	testing.TB
	p      verbs.Provider
	listen string
	target string // to dial, if not the listener's own address
	attr   verbs.DeviceAttr
	depth  int // of the queues, by default
	ctx    context.Context

	ln     verbs.Listener
	open   []owned
	queues []*queue
	ends   []*end
}

type owned struct {
	io.Closer
	rank int
}

func newRig(t testing.TB, p verbs.Provider, listen string, attr verbs.DeviceAttr) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), 2*waitLimit)
	r := &rig{TB: t, p: p, listen: listen, attr: attr, ctx: ctx}
	r.depth = min(16, attr.MaxQPWR, attr.MaxCQE/4)
	t.Cleanup(func() {
		cancel()
		r.close()
	})
	return r
}

// sub runs a case on a rig of its own.
func (r *rig) sub(name string, check func(*rig)) {
	r.TB.(*testing.T).Run(name, func(t *testing.T) { check(newRig(t, r.p, r.listen, r.attr)) })
}

// lacks skips a check. The test runner of scripts/softroce accepts a skip only in these words.
func (r *rig) lacks(feature string) {
	r.Helper()
	r.Skip("the device lacks " + feature)
}

// iwarp reports whether the device may act as iWARP does: with no RNR retries, and ending the
// connection on a refused request without saying which it was. NoLateFlush is its only mark.
func (r *rig) iwarp() bool { return r.attr.NoLateFlush }

func (r *rig) must(err error, what string) {
	r.Helper()
	if err != nil {
		r.Fatalf("%s: %v", what, err)
	}
}

func (r *rig) is(err, want error, what string) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Fatalf("%s: got error %v, want one that matches %q", what, err, want)
	}
}

func (r *rig) same(got, want []byte, what string) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Fatalf("%s: got %d bytes %.24x, want %d bytes %.24x", what, len(got), got, len(want), want)
	}
}

func (r *rig) own(rank int, c io.Closer) { r.open = append(r.open, owned{c, rank}) }

// release closes an object before the end of the check.
func (r *rig) release(c io.Closer) {
	r.Helper()
	r.open = slices.DeleteFunc(r.open, func(o owned) bool { return o.Closer == c })
	r.queues = slices.DeleteFunc(r.queues, func(q *queue) bool { return q.CQ == c })
	r.ends = slices.DeleteFunc(r.ends, func(e *end) bool { return e.qp == c })
	r.must(c.Close(), fmt.Sprintf("close %T", c))
}

// close closes everything, in the documented order. The rig can then be used again.
func (r *rig) close() {
	for _, e := range r.ends {
		_ = e.qp.SetError() // checked elsewhere; it may fail after an overrun
	}
	slices.SortStableFunc(r.open, func(a, b owned) int { return a.rank - b.rank })
	for _, o := range r.open {
		if err := o.Close(); err != nil {
			r.Errorf("close %T: %v", o.Closer, err)
		}
	}
	r.ln, r.open, r.queues, r.ends = nil, nil, nil, nil
}

// poll empties every CQ that is not paused: a software device may need that to make progress.
func (r *rig) poll() {
	r.Helper()
	var wcs [8]verbs.WC
	for _, q := range r.queues {
		for n := len(wcs); n == len(wcs) && !q.paused; {
			var err error
			n, err = q.Poll(wcs[:])
			r.must(err, "poll")
			q.got = append(q.got, wcs[:n]...)
		}
	}
}

// until polls until done reports true.
func (r *rig) until(what string, done func() bool) {
	r.Helper()
	deadline := time.Now().Add(waitLimit)
	for spins := 0; !done(); spins++ {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting for %s", what)
		}
		if runtime.Gosched(); spins > 20 {
			time.Sleep(200 * time.Microsecond)
		}
		r.poll()
	}
}

// pause polls for a moment, to give something that must not happen its chance. Too short a time cannot
// fail a check.
func (r *rig) pause() {
	r.Helper()
	stop := time.Now().Add(20 * time.Millisecond)
	r.until("time to pass", func() bool { return time.Now().After(stop) })
}

// start runs f on a goroutine, and returns a function that polls until f has returned.
func (r *rig) start(what string, f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error {
		r.Helper()
		r.until(what, func() bool { return len(done) > 0 })
		return <-done
	}
}

func (r *rig) listener() verbs.Listener {
	r.Helper()
	if r.ln == nil {
		ln, err := r.p.Listen(r.listen, verbs.ListenOptions{})
		r.must(err, "listen")
		r.ln = ln
		r.own(rankListener, ln)
	}
	return r.ln
}

func (r *rig) resolve() verbs.Endpoint {
	r.Helper()
	ep, err := r.p.Resolve(r.ctx, cmp.Or(r.target, r.listener().Addr().String()), verbs.PathOptions{})
	r.must(err, "resolve")
	r.own(rankEndpoint, ep)
	return ep
}

func (r *rig) next() (ep verbs.Endpoint, p verbs.ConnParams) {
	r.Helper()
	ln := r.listener()
	r.must(r.start("a request", func() (err error) {
		ep, p, err = ln.Next()
		return err
	})(), "next")
	r.own(rankEndpoint, ep)
	return ep, p
}

func (r *rig) allocPD(dev verbs.Device) verbs.PD {
	r.Helper()
	pd, err := dev.AllocPD()
	r.must(err, "allocate a PD")
	r.own(rankPD, pd)
	return pd
}

func (r *rig) register(pd verbs.PD, size int, access verbs.Access) *mem.Slab {
	r.Helper()
	s, err := mem.Source{PD: pd}.New(size, access)
	r.must(err, "register")
	r.own(rankRegion, s)
	return s
}
