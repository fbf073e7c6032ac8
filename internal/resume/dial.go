package resume

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mrand "math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

const (
	// firstCommits is how often Dial commits when links connect and then fail.
	firstCommits = 5
	// The back-off doubles from minBackoff up to maxBackoff while dials fail, and for flapLimit
	// steps while links are confirmed but make no progress.
	minBackoff = time.Millisecond
	maxBackoff = time.Second
	flapLimit  = 8
	// fruitlessLimit is how many links may fail without progress before their path goes last.
	fruitlessLimit = 3
	// steadyAfter is how long an idle link must last to count as progress.
	steadyAfter = 100 * time.Millisecond
	// On TCP behind a plain address, RDMA is tried again at doubling intervals: up to probeAgain
	// if it has worked before, else up to probeNever.
	probeFirst = 500 * time.Millisecond
	probeAgain = 4 * time.Second
	probeNever = time.Minute
)

// A dialer keeps a session connected. At most one goroutine dials for it at a time, and none while
// the link is up and the best there is.
type dialer struct {
	s      *Session
	svc    Service
	addrs  []address
	ctx    context.Context // ends with the session
	cancel context.CancelFunc

	// The dialing goroutine's.
	confirmed   bool   // the listener knows the id
	last        target // connected most recently
	shunLast    bool   // and then failed to commit or to carry data
	fallback    string // why RDMA last failed
	hopeless    bool   // this process cannot do RDMA at all
	hadRDMA     bool
	lookupLimit time.Duration // 0 in the first dial

	// Guarded by s.mu.
	working   bool
	failures  int
	fruitless int    // links in a row that were given work and did none
	instance  uint16 // of the listener that confirmed
	lostAt    time.Time
	cause     error
	probe     *time.Timer
	probeWait time.Duration
	stopProbe context.CancelFunc
}

// Dial starts a session with the listener at addr. It makes the protocol with start, whose End is
// called if Dial fails after that. cfg is resolved.
func Dial(ctx context.Context, addr string, cfg *Config, svc Service, start func(*Session) Protocol) error {
	addrs, err := parseAddresses(cfg.Provider, append([]string{addr}, cfg.Alternates...)...)
	if err != nil {
		return err
	}
	d := &dialer{svc: svc, addrs: addrs, working: true}
	s := newSession(cfg, link.DialSet(cfg.Links(svc), cmp.Or(cfg.Provider, addrs[0].providers[0])))
	d.s, s.dialer = s, d
	d.ctx, d.cancel = context.WithCancel(context.Background())
	_, _ = rand.Read(s.id[:]) // never fails
	s.proto = start(s)

	s.refs.Inc()
	for range firstCommits {
		var g *leg
		if g, err = d.connect(ctx, false); err != nil {
			break
		}
		// The listener may have made its end already, so a link that fails now is worth another.
		if err = d.commit(ctx, g); err == nil || ctx.Err() != nil || !errors.Is(err, errUnconfirmed) {
			break
		}
	}
	if err == nil {
		if d.rest() {
			s.unref()
		} else {
			go d.work()
		}
		return nil
	}
	s.End(err)
	s.unref()
	select { // leave nothing behind, unless the caller has no time for that
	case <-s.done:
	case <-ctx.Done():
	case <-time.After(time.Second):
	}
	return err
}

// lostLocked prepares the redialing.
func (d *dialer) lostLocked(g *leg, cause error) {
	d.lostAt, d.cause = time.Now(), cause
	if d.s.progressed.Load() || d.lostAt.Sub(g.since) >= steadyAfter || errors.Is(cause, errDropped) {
		d.failures = 0
	} else {
		d.failures = min(d.failures+1, flapLimit)
	}
	if d.s.progressed.Load() {
		d.fruitless = 0
	} else if d.s.strained.Load() && !errors.Is(cause, errDropped) {
		d.fruitless++
	}
	if d.stopProbe != nil {
		d.stopProbe()
	}
}

// claimLocked reports whether the caller has become the dialing goroutine, and must call work.
func (d *dialer) claimLocked() bool {
	if d.working || d.s.ended {
		return false
	}
	d.working = true
	d.s.refs.Inc()
	return true
}

func (d *dialer) stopLocked() {
	d.cancel()
	if d.probe != nil {
		d.probe.Stop()
	}
}

// work owns a reference to the session.
func (d *dialer) work() {
	defer d.s.unref()
	for {
		d.s.mu.Lock()
		g, ended := d.s.leg, d.s.ended
		ctx, cancel := context.WithCancel(d.ctx)
		d.stopProbe = cancel
		d.s.mu.Unlock()
		switch {
		case ended: // since this goroutine was started; the link was not lost
		case g == nil:
			d.redial()
		case g.target.fallback:
			d.upgrade(ctx)
		}
		cancel()
		if d.rest() {
			return
		}
	}
}

// rest ends the dialing goroutine's turn, unless the session is without a link.
func (d *dialer) rest() bool {
	s := d.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended && s.leg == nil {
		return false
	}
	d.working, d.stopProbe = false, nil
	switch {
	case s.ended:
	case !s.leg.target.fallback:
		d.hadRDMA, d.probeWait = true, 0
	case !d.hopeless && d.probe == nil:
		limit := probeNever
		if d.hadRDMA {
			limit = probeAgain
		}
		d.probeWait = min(max(2*d.probeWait, probeFirst), limit)
		d.probe = time.AfterFunc(jitter(d.probeWait), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if d.probe = nil; d.claimLocked() {
				go d.work()
			}
		})
	}
	return true
}

// redial tries until it has a link, the listener's answer is final or the resume window is over.
func (d *dialer) redial() {
	s := d.s
	s.mu.Lock()
	failures, cause := d.failures, d.cause
	d.lookupLimit = firstLookup
	if d.fruitless >= fruitlessLimit {
		d.fruitless, d.shunLast = 0, true
		if !d.last.fallback {
			d.fallback = fmt.Sprintf("%v connects but carries no data: %v", d.last, cause)
			d.hadRDMA, d.probeWait = false, probeAgain // a probe would connect, so do not hurry back
		}
	}
	ctx, cancel := context.WithDeadline(d.ctx, d.lostAt.Add(s.cfg.ResumeWindow))
	s.mu.Unlock()
	defer cancel()
	for ; sleep(ctx, backoff(failures)); failures++ {
		g, err := d.connect(ctx, false)
		if err == nil {
			err = d.commit(ctx, g)
		}
		switch {
		case err == nil:
			return
		case final(err), s.settled.Load() && errors.Is(err, syscall.ECONNREFUSED):
			s.End(err)
			return
		case ctx.Err() == nil:
			cause = err
		}
	}
	s.End(s.expired(cause))
}

// upgrade moves the session from TCP to RDMA, if that connects. Until then the TCP link works on.
func (d *dialer) upgrade(ctx context.Context) {
	g, err := d.connect(ctx, true)
	if err == nil {
		if err = d.commit(d.ctx, g); err == nil {
			return
		}
	}
	s := d.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leg != nil && ctx.Err() == nil {
		s.stats.Fallback = d.fallback
	}
}

func backoff(failures int) time.Duration {
	if failures == 0 {
		return 0
	}
	return jitter(min(minBackoff<<min(failures-1, 16), maxBackoff))
}

// jitter keeps the dialers of one outage from coming back in step.
func jitter(d time.Duration) time.Duration { return d/2 + mrand.N(d/2) }

func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		t := time.NewTimer(d)
		defer t.Stop()
		select {
		case <-t.C:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

var errUnconfirmed = errors.New("the link failed during the handshake")

// commit makes g the session's link. On an error g has failed.
func (d *dialer) commit(ctx context.Context, g *leg) error {
	s := d.s
	if g.target.fallback {
		g.fallback = d.fallback
	}
	d.last, d.shunLast = g.target, false
	s.mu.Lock()
	if s.leg != nil {
		d.lostAt, d.cause = time.Now(), errDisplaced
	}
	// Cut the old link off first, so that the state sent cannot go stale.
	s.displaceLocked(g)
	if g.peer.Foreign {
		err := d.attachLocked(g, nil)
		s.mu.Unlock()
		if err == nil {
			s.proto.Polled(g.link)
		}
		return err
	}
	s.generation++
	commit := codec.Commit{ID: s.id, Generation: s.generation, Resume: d.confirmed}
	if !s.ended {
		commit.State = s.proto.AppendState(nil)
	}

	// Guarded by s.mu. Whoever sets decided first settles the matter: the handler, or a time-out.
	var result error
	decided := false
	confirm := func(msg []byte) {
		s.mu.Lock()
		if !decided {
			decided, result = true, d.confirmLocked(g, msg)
		}
		s.mu.Unlock()
		g.answer.Notify()
	}
	g.first.Store(&confirm)
	g.send(commit.Append(nil)) // under the lock, or the protocol could start a batch before this one ends
	s.mu.Unlock()
	wait, cancel := context.WithTimeout(ctx, s.cfg.HandshakeTimeout)
	defer cancel()
	g.answer.Wait(g.link, wait.Done())

	s.mu.Lock()
	defer s.mu.Unlock()
	if !decided {
		cause := g.link.Err()
		if cause == nil {
			cause = fmt.Errorf("no answer to the commit: %w", wait.Err())
		}
		decided, result = true, fmt.Errorf("%v: %w: %w", g.target, errUnconfirmed, cause)
		if d.shunLast = true; g.target.provider.Name() == schemeRDMA {
			d.fallback = result.Error()
		}
	}
	if result != nil {
		g.link.Fail(result)
	} else {
		d.confirmed = true
	}
	return result
}

func (d *dialer) confirmLocked(g *leg, msg []byte) error {
	s := d.s
	c, err := codec.ParseConfirm(msg)
	switch {
	case err != nil:
		return fmt.Errorf("%w: %w", verbs.ErrForeignPeer, err)
	case c.Verdict == codec.Accepted:
		return d.attachLocked(g, c.Body)
	case c.Verdict == codec.Finished && !s.ended:
		s.endLocked(s.proto.Attach(nil, Peer{Hello: g.peer.Hello, State: c.Body}))
		return errFinished
	}
	err = verdictError(c.Verdict, string(c.Body[:min(len(c.Body), codec.MaxReason)]))
	if final(err) {
		s.endLocked(err)
	}
	return err
}

func (d *dialer) attachLocked(g *leg, state []byte) error {
	switch {
	case d.s.ended:
		g.link.Fail(errOver)
		return errOver
	case g.down.Load(): // its Down has come and gone, and would not detach it
		return fmt.Errorf("%v: %w: %w", g.target, errUnconfirmed, g.link.Err())
	}
	d.instance = g.peer.Hello.Instance
	return d.s.attachLocked(g, state)
}

// order puts RDMA before TCP. What worked last goes first, or last if it is shunned.
func (d *dialer) order(ts []target) {
	rank := func(t target) int {
		switch {
		case t == d.last && d.shunLast:
			return 3
		case t == d.last:
			return 0
		case t.fallback:
			return 2
		}
		return 1
	}
	slices.SortStableFunc(ts, func(a, b target) int { return rank(a) - rank(b) })
}
