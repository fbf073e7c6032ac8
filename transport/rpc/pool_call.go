package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/wire"
)

// This file takes a call of a Pool from one server to the next.

var (
	errNoServer = errors.New("no server is ready")
	errNoAddrs  = errors.New("the Pool has no addresses; give it some with SetAddrs")
)

// A search is one call's way through the servers.
type search struct {
	pool           *Pool
	stream, noWait bool
	passed         []*member // those that have not taken the call
	refusal        error     // why one of those never will; nil if waiting may help with all
}

func (p *Pool) call(ctx context.Context, call *Call) error {
	p.count.calls.Inc()
	o, err := prepare(ctx, call, p.cfg)
	if err == nil {
		err = p.deliver(ctx, o)
	}
	if err != nil {
		p.count.failures.Inc()
	}
	return o.finish(call, err)
}

// deliver makes the call at one server after another, for as long as that is safe.
func (p *Pool) deliver(ctx context.Context, o *pendingCall) error {
	s := search{pool: p, noWait: o.NoWait}
	o.NoWait = true // a server that loses its link gives back what has not left
	for resends := 0; ; {
		m, server, err := s.next(ctx)
		if err != nil {
			return o.unsent(err)
		}
		ended, err := m.roundTrip(ctx, o, server)
		switch {
		case err == nil:
			p.budget.earn()
			return nil
		case ended != nil && p.ctx.Err() != nil:
			return net.ErrClosed
		case !o.Sent:
			if !s.pass(m, ended, err) {
				return o.unsent(err)
			}
		case ended == nil || !o.idempotent || resends == maxResends || resends > 0 && !p.budget.spend():
			return err
		default:
			resends, s.noWait = resends+1, false
			p.count.resends.Inc()
		}
	}
}

func (p *Pool) open(ctx context.Context, call *Call) (*Stream, error) {
	p.count.calls.Inc()
	stream, err := openStream(ctx, p.ctx, call, p.cfg, func(stream *Stream, o *pendingCall) error {
		s := search{pool: p, stream: true, noWait: o.NoWait}
		for o.NoWait = true; ; {
			m, server, err := s.next(ctx)
			if err != nil {
				return err
			}
			if ended, err := m.open(stream, o, server); err == nil || o.Sent || !s.pass(m, ended, err) {
				return err
			}
		}
	})
	if err != nil {
		p.count.failures.Inc()
	}
	return stream, err
}

// pass notes that m has not sent the call, and reports whether another server may do better.
func (s *search) pass(m *member, ended *wire.Ended, err error) bool {
	switch {
	case ended != nil, errors.Is(err, wire.ErrAbsent):
	case errors.Is(err, ErrTooManyStreams), errors.Is(err, ErrTooLarge), errors.Is(err, errors.ErrUnsupported):
		s.refusal = err
	default:
		return false
	}
	s.passed = append(s.passed, m)
	return true
}

// next returns the server to try, once there is one.
func (s *search) next(ctx context.Context) (*member, *Peer, error) {
	for {
		if m, server := s.choose(); m != nil {
			return m, server, nil
		}
		if s.refusal != nil {
			return nil, nil, s.refusal
		}
		if len(s.passed) > 0 { // one of them may look ready for a moment longer
			s.passed = s.passed[:0]
			sleep(ctx, minRedial)
		}
		if err := s.pool.await(ctx, s.noWait); err != nil {
			return nil, nil, err
		}
	}
}

// choose returns the ready server with the least load, or nil. It compares them all, since a sample might hold only
// paused ones.
func (s *search) choose() (best *member, server *Peer) {
	members := *s.pool.members.Load()
	var least int64
	var oldest uint64
	for _, m := range members {
		load := m.load(s.stream)
		chosenAt := m.chosenAt.Load() // equals take turns
		if best != nil && (load > least || load == least && chosenAt >= oldest) || slices.Contains(s.passed, m) {
			continue
		}
		if ready := m.ready(); ready != nil {
			best, server, least, oldest = m, ready, load, chosenAt
		}
	}
	if best != nil {
		best.chosenAt.Store(s.pool.turn.Inc())
	}
	return best, server
}

// await returns when a server may be ready, or with why the call should not wait for one.
func (p *Pool) await(ctx context.Context, noWait bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ctx.Err() != nil:
		return net.ErrClosed
	case ctx.Err() != nil:
		return p.whyNotLocked(ctx.Err())
	case !p.started:
		p.started = true
		p.reconcileLocked()
	case p.anyReady():
		return nil
	}
	if p.outage.IsZero() {
		p.outage = time.Now()
	}
	var windowEnd <-chan time.Time
	if !p.startingLocked() {
		left := p.cfg.links.ResumeWindow - time.Since(p.outage)
		if noWait || left <= 0 || p.rejectedLocked() {
			return p.whyNotLocked(errNoServer)
		}
		windowEnd = time.After(left)
	}
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	changed := p.changed
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-changed:
	case <-windowEnd:
	case <-ctx.Done():
	}
	return nil
}

// startingLocked reports whether a first look-up or a first attempt to connect is under way. Each has its time limit.
func (p *Pool) startingLocked() bool {
	return slices.ContainsFunc(*p.members.Load(), func(m *member) bool { return !m.tried }) ||
		slices.ContainsFunc(p.poolAddrs, func(s *poolAddr) bool { return s.targets == nil && s.err == nil })
}

// rejectedLocked reports whether every server has been reached, and would not have the client.
func (p *Pool) rejectedLocked() bool {
	members := *p.members.Load()
	return len(members) > 0 && !slices.ContainsFunc(members, func(m *member) bool { return !isRejection(m.err) })
}

// whyNotLocked adds to err what has become of the servers.
func (p *Pool) whyNotLocked(err error) error {
	const shown = 3
	var causes []error
	if len(p.poolAddrs) == 0 {
		causes = append(causes, errNoAddrs)
	}
	for _, s := range p.poolAddrs {
		if s.err != nil {
			causes = append(causes, s.err)
		}
	}
	for _, m := range *p.members.Load() {
		if isRejection(m.err) {
			causes = slices.Insert(causes, 0, m.err)
		} else if m.err != nil {
			causes = append(causes, m.err)
		}
	}
	for _, cause := range causes[:min(shown, len(causes))] {
		err = withCause(err, cause)
	}
	if len(causes) > shown {
		err = fmt.Errorf("%w; and %d more", err, len(causes)-shown)
	}
	return err
}

// resendCost is how many calls must succeed to earn one resend.
const resendCost = 10

// A retryBudget limits the resends of calls that have outlived two servers or more, and may be what ends them. A call's
// first resend is free, so that the death of one server fails none.
type retryBudget struct {
	size  int64        // in resends
	spent atomic.Int64 // in calls that must succeed
}

func (b *retryBudget) spend() bool {
	if b.spent.Add(resendCost) > b.size*resendCost {
		b.spent.Sub(resendCost)
		return false
	}
	return true
}

func (b *retryBudget) earn() {
	if spent := b.spent.Load(); spent > 0 {
		b.spent.CompareAndSwap(spent, spent-1)
	}
}
