package transport

import (
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/resume"
)

// A Listener accepts Conns, and the new links with which they resume. It implements [net.Listener].
type Listener struct {
	server *resume.Server

	mu      sync.Mutex
	arrived sync.Cond
	waiting []net.Conn // for Accept; at most MaxConns, ended ones included
	plain   uint64     // plain TCP clients so far
	conns   map[*Conn]struct{}
	ended   Stats // the sums of the Conns that have left conns
	closed  bool

	windows mem.Quota // limits how much its Conns' windows grow, together
}

// Listen starts to listen. Port 0 picks a port that is free on every provider used. See the
// package's comment for addresses.
func Listen(addr string, cfg *Config) (*Listener, error) {
	r, err := cfg.resolved()
	if err != nil {
		return nil, resume.OpError("listen", addr, err)
	}
	return listen(addr, r, service(r))
}

func listen(addr string, r *resume.Config, svc resume.Service) (_ *Listener, err error) {
	ln := &Listener{conns: make(map[*Conn]struct{}), windows: mem.Quota{Limit: windowQuota}}
	ln.arrived.L = &ln.mu
	if r.Plain {
		svc.Plain = (*plainTaker)(ln)
	}
	ln.server, err = resume.Listen(addr, r, svc, func(s *resume.Session) resume.Protocol {
		return &protocol{session: s, cfg: r, listener: ln}
	})
	if err != nil {
		return nil, resume.OpError("listen", addr, err)
	}
	return ln, nil
}

// plainTaker is a Listener as a [verbs.PlainTaker], kept out of the API.
type plainTaker Listener

func (ln *plainTaker) TakePlain(c net.Conn) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if check, ok := c.(interface{ Left() bool }); !ok || !check.Left() { // a health check is no client
		ln.plain++
	}
	ln.waiting = append(ln.waiting, c)
	ln.arrived.Signal()
}

// offer queues a new Conn for Accept. It runs in a completion handler.
func (ln *Listener) offer(c *Conn) {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	ln.conns[c] = struct{}{}
	c.session.AwaitAccept(true)
	ln.waiting = append(ln.waiting, c)
	ln.arrived.Signal()
}

// retire folds an ended Conn into the totals.
func (ln *Listener) retire(c *Conn) {
	<-c.session.Done()
	stats := c.Stats()
	ln.mu.Lock()
	defer ln.mu.Unlock()
	delete(ln.conns, c)
	ln.ended.add(stats)
}

// Accept waits for the next new Conn, and returns it as a *[Conn]. A resumed Conn is not new. With
// [Config].Plain it also returns the connections of plain TCP clients, which are of another type.
func (ln *Listener) Accept() (net.Conn, error) {
	ln.mu.Lock()
	for len(ln.waiting) == 0 && !ln.closed {
		ln.arrived.Wait()
	}
	if ln.closed {
		ln.mu.Unlock()
		return nil, ln.opError("accept", net.ErrClosed)
	}
	c := ln.waiting[0]
	ln.waiting[0], ln.waiting = nil, ln.waiting[1:]
	ln.mu.Unlock()
	ln.claim(c)
	return c, nil
}

// claim notes that a connection no longer waits for Accept.
func (ln *Listener) claim(waiting net.Conn) {
	c, ok := waiting.(*Conn)
	if !ok {
		ln.server.ClaimPlain()
		return
	}
	c.session.AwaitAccept(false)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unaccepted = false
	c.reportHeldLocked()
}

// Close frees the address, and aborts the Conns that were never accepted. Accepted Conns work on.
//
// They can still resume, at a private port that the Listener opens on the same host until the last of
// them has ended. That takes a dialer that has a link now, with no proxy or NAT in its path. Any other
// Conn ends with [ErrConnLost] when it is without a link.
func (ln *Listener) Close() error {
	if err := ln.server.Close(); err != nil { // no more are offered after this
		return ln.opError("close", err)
	}
	ln.mu.Lock()
	waiting := ln.waiting
	ln.waiting, ln.closed = nil, true
	ln.arrived.Broadcast()
	ln.mu.Unlock()
	for _, c := range waiting {
		ln.claim(c)
		if own, ok := c.(*Conn); ok {
			_ = own.Abort()
		} else {
			_ = c.Close()
		}
	}
	return nil
}

// Addr returns the address as package net would: a plain host and port, or the name on mem://.
func (ln *Listener) Addr() net.Addr { return ln.server.Addr() }

// URL returns what to pass to [Dial].
func (ln *Listener) URL() string { return ln.server.URL() }

// Stats returns a snapshot of the listener. It works after Close too.
func (ln *Listener) Stats() ListenerStats {
	s := ln.server.Stats()
	ln.mu.Lock()
	total, conns := ln.ended, slices.Collect(maps.Keys(ln.conns))
	waiting, plain := len(ln.waiting), ln.plain
	ln.mu.Unlock()
	for _, c := range conns {
		total.add(c.Stats())
	}
	total.RegisteredBytes = mem.Registered()
	return ListenerStats{
		Fallback: s.Fallback, Conns: s.Sessions, Absent: s.Absent, Waiting: waiting, HeldBytes: s.Held,
		Handshakes: s.Handshakes, Refused: s.Refused, Plain: plain, Total: total,
	}
}

func (ln *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: resume.Network, Addr: ln.Addr(), Err: err}
}
