package resume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// headStart is how long an attempt runs alone before the next target is tried beside it. An RDMA
// connect that nobody answers would otherwise take over a minute to fail.
const headStart = 500 * time.Millisecond

// firstLookup is how long a redial waits for a name at first. It doubles with each failed round.
const firstLookup = 500 * time.Millisecond

// sourcePortTries is how many links are tried in search of a free source port.
const sourcePortTries = 4

type outcome struct {
	target target
	leg    *leg
	err    error
}

// connect resolves the addresses afresh and returns the first link that connects, not yet
// committed. With upgrade set it leaves the fallbacks out.
func (d *dialer) connect(ctx context.Context, upgrade bool) (*leg, error) {
	ctx, cancel := context.WithTimeout(ctx, d.s.cfg.HandshakeTimeout)
	defer cancel()
	targets, errs := d.resolve(ctx)
	targets = slices.DeleteFunc(targets, func(t target) bool { return upgrade && t.fallback })
	d.order(targets)

	var failed []outcome
	listed := slices.ContainsFunc(targets, func(t target) bool { return t.addr == d.last.addr })
	won := d.race(ctx, targets, func(o outcome) {
		if listed && final(o.err) && o.target.addr != d.last.addr {
			o.err = errors.New(o.err.Error()) // a stranger's answer; ours may only be out of reach
		}
		// Of several failures on RDMA, one that got as far as a device says the most.
		if !o.target.fallback && (len(failed) == 0 || !errors.Is(o.err, verbs.ErrNoDevice)) {
			d.fallback, d.hopeless = o.err.Error(), errors.Is(o.err, verbs.ErrUnsupported)
		}
		failed = append(failed, o)
	})
	if won != nil {
		if !won.target.fallback || d.fallback == "" {
			d.fallback = fmt.Sprintf("RDMA did not connect within %v", headStart)
		}
		return won, nil
	}
	d.lookupLimit = min(2*d.lookupLimit, d.s.cfg.HandshakeTimeout)
	return nil, summarize(errs, failed)
}

// resolve looks the addresses up. A silent resolver, likely in an outage, must not use up the round
// when there is something else to try: another address, or what this one resolved to before.
func (d *dialer) resolve(ctx context.Context) (targets []target, errs []error) {
	for i := range d.addrs {
		a, limit := &d.addrs[i], d.s.cfg.HandshakeTimeout
		if len(d.addrs) > 1 || a.known != nil {
			limit /= time.Duration(2 * len(d.addrs))
		}
		if d.lookupLimit > 0 {
			limit = min(limit, d.lookupLimit)
		}
		lookup, cancel := context.WithTimeout(ctx, limit)
		ts, err := a.targets(lookup, d.s.cfg.Source)
		if cancel(); err != nil {
			errs = append(errs, err)
		} else {
			a.known = ts
		}
		targets = append(targets, a.known...)
	}
	return targets, errs
}

// race starts each target when the one before has failed or had its head start. It reports the
// failures before the first success to note.
func (d *dialer) race(ctx context.Context, targets []target, note func(outcome)) *leg {
	if len(targets) == 1 {
		o := d.attempt(ctx, targets[0], func() {})
		if o.err != nil {
			note(o)
		}
		return o.leg
	}
	results := make(chan outcome, len(targets))
	next := time.NewTimer(headStart)
	defer next.Stop()
	for running := 0; running > 0 || len(targets) > 0; {
		if len(targets) > 0 {
			t := targets[0]
			targets, running = targets[1:], running+1
			next.Reset(headStart)
			d.s.refs.Inc()
			// Setting up this side's first link on a device is not the path's fault.
			go func() { results <- d.attempt(ctx, t, func() { next.Reset(headStart) }) }()
		}
		select {
		case <-next.C:
		case o := <-results:
			d.s.unref()
			if running--; o.err != nil {
				note(o)
				if !final(o.err) || o.target.addr != d.last.addr { // else no other can say better
					continue
				}
			}
			if running > 0 {
				go d.discard(results, running) // the caller ends ctx, which ends them
			}
			return o.leg
		}
	}
	return nil
}

func (d *dialer) discard(results <-chan outcome, n int) {
	for range n {
		if o := <-results; o.err == nil {
			o.leg.link.Fail(errDisplaced)
		}
		d.s.unref()
	}
}

// attempt connects one link. It calls ready just before it asks the peer. The session is referenced.
func (d *dialer) attempt(ctx context.Context, t target, ready func()) outcome {
	for try := 1; ; try++ {
		o := d.attemptOnce(ctx, t, ready)
		// On iWARP the connection manager picks a source port without asking TCP, which may have it.
		taken := errors.Is(o.err, syscall.EADDRNOTAVAIL) || errors.Is(o.err, syscall.EADDRINUSE)
		if !taken || errors.Is(o.err, verbs.ErrNoDevice) || try == sourcePortTries {
			return o
		}
	}
}

func (d *dialer) attemptOnce(ctx context.Context, t target, ready func()) outcome {
	s := d.s
	s.mu.Lock()
	s.stats.DialAttempts++
	resuming, instance := s.attached, d.instance
	s.mu.Unlock()

	ep, err := t.provider.Resolve(ctx, t.addr, s.cfg.path())
	if err != nil {
		return outcome{target: t, err: err}
	}
	g := &leg{target: t}
	if err = s.cfg.fits(ep.Device().Attr()); err == nil {
		g.link, err = s.set.Open(ctx, ep, link.Dialed, g)
	}
	if err != nil {
		return outcome{target: t, err: errors.Join(err, ep.Close())}
	}
	g.join(s)
	p := g.params(s.cfg, d.svc, codec.Hello{Resume: resuming})
	p.ResponderDepth = uint8(min(int(d.svc.ReadDepth), g.link.Domain().Attr.MaxReadDepth))
	ready()
	if p, err = g.link.Connect(ctx, p); err != nil {
		return outcome{target: t, err: rejectError(err)}
	}
	var verdict codec.Verdict
	if g.peer, verdict, err = readPeer(p, d.svc); err != nil {
		err = verdictError(verdict, err.Error())
	} else if resuming && g.peer.Hello.Instance != instance {
		// Found out before the commit, this costs neither a working link nor the other targets.
		err = verdictError(codec.Unknown, "")
	}
	if err != nil {
		g.link.Fail(err)
		return outcome{target: t, err: err}
	}
	return outcome{target: t, leg: g}
}

// summarize makes one error of a round's failures, with each target's cause. That RDMA is absent
// is left out when something else was tried, since it is not why the dial failed.
func summarize(errs []error, failed []outcome) error {
	absent := func(o outcome) bool {
		return errors.Is(o.err, verbs.ErrUnsupported) || errors.Is(o.err, verbs.ErrNoDevice)
	}
	if slices.ContainsFunc(failed, func(o outcome) bool { return !absent(o) }) {
		failed = slices.DeleteFunc(failed, absent)
	} else if len(failed) > 0 {
		failed = failed[:1]
	}
	if len(errs) == 0 && len(failed) == 1 {
		return failed[0].err
	}
	for _, o := range failed {
		errs = append(errs, fmt.Errorf("%v: %w", o.target, o.err))
	}
	if len(errs) == 0 {
		return verbs.ErrNoDevice
	}
	err := errs[0]
	for _, more := range errs[1:] {
		err = fmt.Errorf("%w; %w", err, more)
	}
	return err
}
