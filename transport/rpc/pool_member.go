package rpc

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/resume"
)

var errNoVerdict = errors.New("the server's Admit has not returned within Config.HandshakeTimeout")

// A member is one server of a Pool. Its Client never dials for a call: run does that for it.
type member struct {
	target
	pool   *Pool
	client *Client
	ctx    context.Context // ends when the Pool no longer lists it
	retire context.CancelFunc
	idle   chan struct{} // nudged when a call or a stream ends after that

	server         atomic.Pointer[Peer] // the latest that has admitted the client, or nil
	calls, streams atomic.Int64
	silence        silence
	attempts       atomic.Uint64 // to connect
	chosenAt       atomic.Uint64 // the Pool's turn

	// Guarded by the Pool's lock.
	tried bool  // the first attempt to connect is over
	err   error // of the latest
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
	m.client.news = make(chan struct{}, 1)
	m.ctx, m.retire = context.WithCancel(p.ctx)
	return m
}

// ready returns the server if a call could leave for it now, and else nil.
func (m *member) ready() *Peer {
	if server := m.server.Load(); server != nil && server == m.client.current.Load() && server.conn.linked() {
		return server
	}
	return nil
}

// run is the member's life.
func (m *member) run() {
	for wait := minRedial; m.ctx.Err() == nil; sleep(m.ctx, wait) {
		if wait = min(2*wait, maxRedial); m.session() {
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

// session connects, and returns when the server takes no more calls. It reports whether that has shown any life, since
// a plain ONC RPC dial succeeds even at a proxy that only hangs up.
func (m *member) session() (lived bool) {
	before, began := m.client.count.Received.Load(), time.Now()
	server, err := m.connect()
	if m.noteAttempt(server, err); err != nil {
		return false
	}
	for m.client.current.Load() == server && m.ctx.Err() == nil {
		select {
		case <-m.client.news:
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
	if !server.screens {
		return server, nil
	}
	ctx, cancel := withHandshakeTimeout(m.ctx, m.pool.cfg)
	defer cancel()
	ended, err := newAdmission().roundTrip(ctx, server)
	if err == nil {
		return server, nil
	}
	server.conn.End(nil)
	switch {
	case ended == nil && errors.Is(err, resume.ErrRefused):
		return nil, rejection{err}
	case ended == nil && errors.Is(err, context.DeadlineExceeded):
		return nil, errNoVerdict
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
		p.doubtLocked(m.target)
	}
	p.wakeLocked()
	p.mu.Unlock()
	if isNews {
		p.service.warn("xprt: server out of reach", resume.Addr(m.addr), err)
	}
}

// load returns how much is outstanding at the server. Streams may rest for ever, so they weigh only against streams.
func (m *member) load(forStream bool) int64 {
	n := m.calls.Load() + m.silence.unanswered(m.heard())
	if forStream {
		n += m.streams.Load()
	}
	return n
}

// heard changes whenever the server says something, and with each session: none answers for the silence of another.
func (m *member) heard() uint64 { return m.client.count.Received.Load() + m.attempts.Load() }

// release ends a call's or a stream's part in the load.
func (m *member) release(count *atomic.Int64) {
	if count.Dec() == 0 && m.server.Load() == nil {
		nudge(m.idle)
	}
}

// A silence counts the calls that were given up since a server last said anything. They stay in its load, or one that is
// paused would look idle after each time-out.
type silence struct {
	mu    sync.Mutex // for writers
	since atomic.Uint64
	calls atomic.Int64
}

// note follows the end of a call that was sent. before and after are what had been heard at its two ends.
func (s *silence) note(before, after uint64) {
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

func (s *silence) unanswered(heard uint64) int64 {
	if s.since.Load() != heard {
		return 0
	}
	return s.calls.Load()
}
