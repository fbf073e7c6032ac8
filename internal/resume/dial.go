package resume

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A dialer is what a session needs to look up and dial.
type dialer struct {
	dest    *destination
	ctx     context.Context // ends with the session
	cancel  context.CancelFunc
	decided chan struct{} // closed when the first dial has succeeded or failed

	// Guarded by the session's lock.
	addrs []address
	wait  *outageWait // its part in an outage, until the round that follows the pause has a result
}

// endWait takes the session out of its outage, if it is in one.
func (d *dialer) endWait() {
	d.dest.endWait(d.wait, outageKey{})
	d.wait = nil
}

// Dial starts a session with the listener at addr, and makes its protocol with start. If Dial fails after that, the
// protocol's End is called. If the listener is foreign, svc.Foreign replaces the protocol and End is not called.
func Dial(ctx context.Context, addr string, cfg *Config, svc Service, start func(*Session) Protocol) error {
	err := dialSession(ctx, addr, cfg, svc, cfg.Links(svc), start)
	if errors.Is(err, errNotPrivate) { // a QP's domain is fixed before the listener says that it is foreign
		err = dialSession(ctx, addr, cfg, svc, cfg.privateLinks(svc), start)
	}
	return err
}

func dialSession(ctx context.Context, addr string, cfg *Config, svc Service, links link.Config, start func(*Session) Protocol) error {
	texts := append([]string{addr}, cfg.Alternates...)
	addrs, err := parseAddresses(cfg.Provider, texts...)
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	d := &dialer{addrs: addrs, decided: make(chan struct{})}
	d.ctx, d.cancel = context.WithCancel(context.Background())
	s := newSession(cfg, &svc, link.DialResources(links, cmp.Or(cfg.Provider, addrs[0].providers[0])))
	s.dialer = d
	d.dest = holdDestination(destinationKey{s.resources, cfg.pathOptions(), cfg.HandshakeTimeout, cfg.Network, strings.Join(texts, " ")})
	s.machine.dialing = &dialing{refusalGrace: cfg.RefusalGrace, standby: cfg.Standby, takesPlain: cfg.PlainAfter > 0}
	_, _ = rand.Read(s.id[:]) // never fails
	s.proto = start(s)
	cfg.Sibling.apply(s.machine.dialing)

	s.step(event{kind: evStart})
	select {
	case <-d.decided:
	case <-ctx.Done():
		s.step(event{kind: evGiveUp, err: ctx.Err()})
	}
	s.mu.Lock()
	connected, err := s.machine.stats.Provider != "", s.machine.cause
	listener := s.machine.dialing.listener
	s.mu.Unlock()
	if connected {
		cfg.Sibling.publish(listener)
		return nil
	}
	select { // leave nothing behind, unless the caller has no time for that
	case <-s.done:
	case <-ctx.Done():
	case <-time.After(time.Second):
	}
	return cmp.Or(err, errFinished)
}

// lookUpLocked resolves the addresses afresh.
func (s *Session) lookUpLocked(a *action) {
	d, result := s.dialer, event{kind: evResolved, attempt: a.attempt}
	if !slices.ContainsFunc(d.addrs, address.needsResolver) {
		result.paths, result.lookupErrs = resolve(d.ctx, d.addrs, s.cfg, 0)
		s.stepLocked(result)
		return
	}
	addrs, limit := slices.Clone(d.addrs), a.after
	go func() {
		result.paths, result.lookupErrs = resolve(d.ctx, addrs, s.cfg, limit)
		s.mu.Lock()
		defer s.mu.Unlock()
		d.addrs = addrs
		s.stepLocked(result)
	}()
}

func (s *Session) dialLocked(a *action) {
	s.endTakeover() // the drains must go on, since their buffers are wanted
	var draining []<-chan struct{}
	for _, old := range s.candidates {
		if old.channel.Load() != nil && old.cause != nil {
			draining = append(draining, old.recycled)
		}
	}
	c := &candidate{id: a.attempt, path: a.path, recycled: make(chan struct{})}
	c.session.Store(s)
	s.candidates = append(s.candidates, c)
	ctx, cancel := context.WithTimeout(context.Background(), s.cfg.HandshakeTimeout)
	c.stopDial = cancel
	hello, role := codec.Hello{Resume: a.resume}, link.Dialed
	if a.resume && s.machine.state == absent {
		role = link.Redialed
	}
	go func() {
		defer cancel()
		link.GrowStack()
		s.dial(ctx, c, hello, role, draining)
	}()
}

// dial takes one link from nothing to the end of its handshake.
func (s *Session) dial(ctx context.Context, c *candidate, hello codec.Hello, role link.Role, draining []<-chan struct{}) {
	l, err := s.open(ctx, c, hello.Resume, role, draining)
	s.mu.Lock()
	if err != nil {
		s.retireLocked(c, event{kind: evFailed, attempt: c.id, err: err})
		s.mu.Unlock()
		return
	}
	c.link = l
	s.stepLocked(event{kind: evRequested, attempt: c.id, datagram: l.Domain().Attr.DatagramConnect})
	params := c.params(s.cfg, s.svc, hello)
	s.mu.Unlock()

	peer, err := connect(ctx, l, params, s.svc)
	if err != nil {
		s.step(event{kind: evFailed, attempt: c.id, err: err})
		return
	}
	s.mu.Lock()
	c.peer = peer
	c.timing = s.dialer.dest.timings.Get(c.path, time.Now())
	s.stepLocked(event{kind: evConnected, attempt: c.id, peer: peer.traits(), timing: c.timing})
	s.mu.Unlock()
	if peer.Foreign { // no answer will come whose handler would start the sending
		c.Polled()
		return
	}
	s.awaitAnswers(c)
}

// connect connects l, and returns what the listener has said of itself.
func connect(ctx context.Context, l *link.Link, params verbs.ConnParams, svc *Service) (Peer, error) {
	answer, err := l.Connect(ctx, params)
	if err != nil {
		return Peer{}, rejectError(err)
	}
	peer, verdict, err := readPeer(answer, svc)
	if err != nil {
		return Peer{}, verdictError(verdict, err.Error())
	}
	if peer.Foreign {
		return peer, l.Deepen()
	}
	local, remote := ipAddrs(l)
	peer.direct = peer.Hello.From == local && peer.Hello.To == remote
	return peer, nil
}

// open finds the route while earlier links drain, and then takes over their buffers.
func (s *Session) open(ctx context.Context, c *candidate, resume bool, role link.Role, draining []<-chan struct{}) (*link.Link, error) {
	options := s.cfg.pathOptions()
	options.Source, options.Device = cmp.Or(c.path.source, options.Source), cmp.Or(c.path.device, options.Device)
	if !resume {
		options.PlainAfter = s.cfg.PlainAfter
	}
	ep, err := c.path.provider.Resolve(ctx, c.path.addr, options)
	if err != nil {
		return nil, err
	}
	if err := s.cfg.fits(ep.Device().Attr()); err != nil {
		return nil, errors.Join(err, ep.Close())
	}
	for _, recycled := range draining {
		<-recycled // within a second
	}
	l, err := s.resources.Open(ctx, ep, role, c)
	if err != nil {
		return nil, errors.Join(err, ep.Close())
	}
	return l, nil
}

// awaitAnswers polls for the answers to the probe and the commit, and limits the time for them.
func (s *Session) awaitAnswers(c *candidate) {
	limit, cancel := context.WithTimeout(context.Background(), s.cfg.HandshakeTimeout)
	defer cancel()
	if c.settled.Wait(c.link, limit) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.channel.Load() == nil && !c.peer.stoodBy {
		s.stepLocked(event{kind: evFailed, attempt: c.id, err: fmt.Errorf("%w: %w", errNoAnswer, limit.Err())})
	}
}
