package rpc

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

var errAdmitTimeout = errors.New("the server's Admit has not returned within Config.HandshakeTimeout")

// A member is one server of a Pool. Its Client never dials for a call: run does that for it.
type member struct {
	target
	pool   *Pool
	client *Client
	ctx    context.Context // ends when the Pool no longer lists it
	retire context.CancelFunc
	idle   chan struct{} // signalled when a call or a stream ends after it has retired

	server         atomic.Pointer[Peer] // the latest that has admitted the client, or nil
	calls, streams atomic.Int64
	abandoned      abandonedCalls
	attempts       atomic.Uint64 // counts the attempts to connect
	chosenAt       atomic.Uint64 // the Pool's turn when it was last chosen

	// Guarded by the Pool's lock.
	tried bool  // the first attempt to connect is over
	err   error // the result of the latest attempt
}

func (p *Pool) newMember(t target) *member {
	cfg, links := *p.cfg, *p.cfg.links
	cfg.links, cfg.foreign.Links = &links, &links
	links.OnChange = func(change resume.Change) {
		p.wake()
		if tell := p.cfg.links.OnChange; tell != nil {
			tell(change)
		}
	}
	if cfg.TLS != nil && cfg.TLS.ServerName == "" {
		cfg.TLS = cfg.TLS.Clone()
		cfg.TLS.ServerName = t.name
	}
	m := &member{target: t, pool: p, client: newDialer(t.addr, &cfg, p.service), idle: make(chan struct{}, 1)}
	m.client.changed = make(chan struct{}, 1)
	m.ctx, m.retire = context.WithCancel(p.ctx)
	return m
}

// ready returns the server if a call could leave for it now, and else nil.
func (m *member) ready() *Peer {
	if server := m.server.Load(); server != nil && server == m.client.current.Load() && server.assoc.linked() {
		return server
	}
	return nil
}

// run keeps the member connected until it retires, and then closes it once its calls and streams have ended.
func (m *member) run() {
	for wait := minRedial; m.ctx.Err() == nil; sleep(m.ctx, wait) {
		if wait = min(2*wait, maxRedial); m.stayConnected() {
			wait = minRedial
		}
	}
	m.server.Store(nil)
	for m.calls.Load()+m.streams.Load() > 0 && m.pool.ctx.Err() == nil {
		select {
		case <-m.idle:
		case <-m.pool.ctx.Done():
		}
	}
	_ = m.client.Close()
	m.pool.forget(m)
}

// stayConnected connects, and returns when the server takes no more calls. It reports whether the server has shown any life, since
// a plain ONC RPC dial succeeds even at a proxy that only hangs up.
func (m *member) stayConnected() (lived bool) {
	before, began := m.client.count.Received.Load(), time.Now()
	server, err := m.connect()
	if m.noteAttempt(server, err); err != nil {
		return false
	}
	for m.client.current.Load() == server && m.ctx.Err() == nil {
		select {
		case <-m.client.changed:
			m.pool.wake()
		case <-m.ctx.Done():
		}
	}
	return m.client.count.Received.Load() != before || time.Since(began) > maxRedial
}

// connect returns a server that has admitted the client.
func (m *member) connect() (*Peer, error) {
	if err := m.client.dial(m.ctx); err != nil {
		return nil, err
	}
	server := m.client.current.Load()
	if server == nil {
		return nil, errServerLeft
	}
	if !server.assoc.hasFlag(codec.GreetingScreens) {
		return server, nil
	}
	ctx, cancel := withHandshakeTimeout(m.ctx, m.pool.cfg)
	defer cancel()
	ended, err := admissionCall().roundTrip(ctx, server)
	if err == nil {
		return server, nil
	}
	server.assoc.End(nil)
	switch {
	case ended == nil && errors.Is(err, resume.ErrRefused):
		return nil, rejection{err}
	case ended == nil && errors.Is(err, context.DeadlineExceeded):
		return nil, errAdmitTimeout
	}
	return nil, errServerLeft
}

func (m *member) noteAttempt(server *Peer, err error) {
	if m.ctx.Err() != nil {
		return
	}
	m.attempts.Inc()
	m.server.Store(server)
	p := m.pool
	p.mu.Lock()
	isNews := err != nil && m.err == nil && !errors.Is(err, errClosing)
	if m.tried, m.err = true, nil; err != nil {
		m.err = resume.OpError("dial", m.addr, err)
		p.refreshLocked(m.target)
	}
	p.wakeLocked()
	p.mu.Unlock()
	if isNews {
		p.service.warn("xprt: server out of reach", resume.Addr(m.addr), err)
	}
}

// load returns how much is outstanding at the server. Streams may rest for ever, so they weigh only against streams.
func (m *member) load(forStream bool) int64 {
	n := m.calls.Load() + m.abandoned.unanswered(m.heard())
	if forStream {
		n += m.streams.Load()
	}
	return n
}

// heard changes whenever the server says something, and with each association, so that a new one starts with no abandoned calls.
func (m *member) heard() uint64 { return m.client.count.Received.Load() + m.attempts.Load() }

// release ends a call's or a stream's part in the load.
func (m *member) release(count *atomic.Int64) {
	if count.Dec() == 0 && m.server.Load() == nil {
		link.Wake(m.idle)
	}
}

// abandonedCalls counts the calls that were given up since a server last said anything. They stay in its load, or one that is
// paused would look idle after each time-out.
type abandonedCalls struct {
	mu    sync.Mutex // for writers
	since atomic.Uint64
	calls atomic.Int64
}

// note counts a call that has ended, if the server was silent throughout. before and after are values of member.heard.
func (s *abandonedCalls) note(before, after uint64) {
	if before != after {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.since.Swap(after) != after {
		s.calls.Store(0)
	}
	s.calls.Inc()
}

func (s *abandonedCalls) unanswered(heard uint64) int64 {
	if s.since.Load() != heard {
		return 0
	}
	return s.calls.Load()
}

func (m *member) roundTrip(ctx context.Context, o *pendingCall, server *Peer) (*wire.Ended, error) {
	m.calls.Inc()
	defer m.release(&m.calls)
	if o.Sent = false; m.server.Load() == nil { // it has retired since it was chosen, and may not wait for this call
		return nil, wire.ErrAbsent
	}
	heard := m.heard()
	ended, err := o.roundTrip(ctx, server)
	m.noteEnd(o.Sent, heard, err)
	return ended, err
}

func (m *member) open(s *Stream, o *pendingCall, server *Peer) (*wire.Ended, error) {
	m.streams.Inc()
	if m.server.Load() == nil { // as in roundTrip
		m.release(&m.streams)
		return nil, wire.ErrAbsent
	}
	heard := m.heard()
	ended, err := o.open(s, server)
	m.noteEnd(o.Sent, heard, err)
	if err != nil {
		m.release(&m.streams)
		return ended, err
	}
	context.AfterFunc(s.ctx, func() {
		m.abandoned.note(heard, m.heard())
		m.release(&m.streams)
	})
	return nil, nil
}

// noteEnd counts an attempt. heard is the value of m.heard from before the attempt.
func (m *member) noteEnd(sent bool, heard uint64, err error) {
	if !sent {
		return
	}
	m.client.count.calls.Inc()
	if err != nil {
		m.client.count.failures.Inc()
		m.abandoned.note(heard, m.heard())
	}
}
