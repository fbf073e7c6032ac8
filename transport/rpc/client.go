package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

const (
	// closeWait is how long Close waits for the peer, and then for the drain.
	closeWait = time.Second
	// The pause between attempts to start a new session doubles between these.
	minRedial = 2 * time.Millisecond
	maxRedial = time.Second
)

var (
	errFence      = errors.New("a call's memory could not be fenced in any other way")
	errUnanswered = errors.New("a call went unanswered for Config.ResendTimeout")
)

// A Client calls procedures on one server. It outlives links, and restarts of the server too. It is
// safe for concurrent use.
type Client struct {
	addr     string
	cfg      *settings
	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	tasks    sync.WaitGroup // the dialing, and each session until its resources are freed
	failures atomic.Uint64

	// mu comes after the session's lock: no method of the session that locks is called under it.
	// Handlers take it, so nothing waits, polls or posts under it.
	mu      sync.Mutex
	closed  bool
	dialing bool
	lostAt  time.Time // when the last link went
	waiting queue[*pending]
	woken   int // callers that are about to run, and so to post what is queued
	nextXID uint32
	hints   map[Proc]int
	count   clientCounters
	history sessionHistory

	// These start anew with each session.
	starting   *resume.Session // is being dialed
	session    *resume.Session // has had a link, and has not ended
	foreign    bool
	leaving    bool // no more calls start on this session
	maxPayload int
	slots      []callSlot
	free       []*callSlot // a stack, so that the next call releases the latest reply

	// These start anew with each link.
	link    *link.Link // nil between links
	channel *channel
	clientFlow
	ops       queue[op] // posted ahead of calls
	ready     queue[*pending]
	probation probation
	scratch   codec.RDMAHeader
}

// A callSlot is the right to have one call unanswered.
type callSlot struct {
	call   *pending
	xid    uint32           // of the last call that had a final reply
	kept   bool             // the server may be keeping that reply
	notice codec.NoticeKind // to send, about call or else about xid
}

// Dial connects to a server. Like [net.Dial] it fails if nobody listens; only a Client that is
// established tries again. ctx covers the dial alone. Addresses are those of package transport.
func Dial(ctx context.Context, addr string, cfg *Config) (*Client, error) {
	s, err := cfg.resolve()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	c := &Client{addr: addr, cfg: s, maxPayload: s.MaxPayload, nextXID: rand.Uint32()}
	c.probation.retry = func() {
		c.mu.Lock()
		c.unlock()
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	if err := c.dial(ctx); err != nil {
		c.cancel()
		return nil, err
	}
	return c, nil
}

// dial starts a session. The last one has ended.
func (c *Client) dial(ctx context.Context) error {
	err := resume.Dial(ctx, c.addr, c.cfg.links, c.cfg.service, func(s *resume.Session) resume.Protocol {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.starting = s
		c.history.add(s)
		c.tasks.Go(func() {
			<-s.Done()
			stats := s.Stats()
			c.mu.Lock()
			defer c.mu.Unlock()
			c.history.retire(s, stats)
		})
		return (*clientProtocol)(c)
	})
	if err != nil {
		return resume.OpError("dial", c.addr, err)
	}
	return nil
}

// redial starts a new session for the calls that wait. Within the resume window of the last link it
// waits for the server to come back; after that the calls get the error of one attempt.
func (c *Client) redial() {
	for pause := minRedial; ; pause = min(2*pause, maxRedial) {
		err := c.dial(c.ctx)
		c.mu.Lock()
		if err != nil && time.Since(c.lostAt) >= c.cfg.links.ResumeWindow {
			for c.waiting.len() > 0 {
				p := c.waiting.pop()
				p.listed, p.err = false, err
				c.wakeLocked(p)
			}
		}
		again := c.session == nil && !c.closed && c.waiting.len() > 0
		c.dialing = again
		c.mu.Unlock()
		if !again {
			return
		}
		select {
		case <-time.After(pause/2 + rand.N(pause/2)):
		case <-c.ctx.Done():
		}
	}
}

func (c *Client) redialLocked() {
	if c.session == nil && !c.dialing && !c.closed {
		c.dialing = true
		c.tasks.Go(c.redial)
	}
}

// seatLocked gives p a slot, or a place in the line for one.
func (c *Client) seatLocked(p *pending) {
	p.sent = false
	if len(c.free) > 0 && !c.leaving {
		c.assignLocked(p)
		return
	}
	p.listed = true
	c.waiting.push(p)
	if c.session != nil {
		c.stallLocked(p)
	}
	c.redialLocked()
}

func (c *Client) stallLocked(p *pending) {
	if !p.stalled {
		p.stalled = true
		c.count.stalls++
	}
}

func (c *Client) assignLocked(p *pending) {
	s := c.free[len(c.free)-1]
	c.free = c.free[:len(c.free)-1]
	if s.call, p.slot, p.xid = p, s, codec.NextXID(s.xid); c.foreign {
		p.xid = c.newXIDLocked()
	}
}

func (c *Client) newXIDLocked() uint32 {
	c.nextXID++
	return c.nextXID
}

// admitLocked gives free slots to the calls that wait.
func (c *Client) admitLocked() {
	for c.waiting.len() > 0 && len(c.free) > 0 && !c.leaving {
		p := c.waiting.pop()
		p.listed = false
		c.assignLocked(p)
		c.wakeLocked(p)
	}
}

// vacateLocked frees p's slot.
func (c *Client) vacateLocked(p *pending) {
	s := p.slot
	if s.call, p.slot = nil, nil; s.notice != codec.NoticeRelease {
		s.notice = 0
	}
	c.free = append(c.free, s)
	c.admitLocked()
}

func (c *Client) enqueueLocked(p *pending) {
	if p.state = stateQueued; p.losses >= suspectAfter && !p.abandoned {
		c.probation.waiting = append(c.probation.waiting, p)
		return
	}
	if c.inFlight+c.ready.len() >= c.credits {
		c.stallLocked(p)
	}
	c.ready.push(p)
}

// abandonLocked takes a call from its caller. One that the server may have keeps its slot until the
// final reply: the slot's next XID depends on it, and so does the credit.
func (c *Client) abandonLocked(p *pending, expired bool) {
	if p.listed {
		p.listed = false
		unqueue(&c.waiting, p)
	}
	if p.slot == nil {
		return
	}
	c.probation.remove(p)
	if p.state == stateQueued {
		p.state = stateHeld
		unqueue(&c.ready, p)
	}
	if !p.sent || c.foreign && p.state != stateSent {
		c.vacateLocked(p)
		return
	}
	p.abandoned, p.args, p.data = true, nil, nil
	switch {
	case c.foreign:
	case p.state == stateSent:
		if p.slot.notice, c.noticesDue = codec.NoticeCancel, true; expired {
			p.slot.notice = codec.NoticeDeadline
		}
	case c.link != nil:
		c.enqueueLocked(p)
	}
}

// wakeLocked tells whoever waits for p to look again.
func (c *Client) wakeLocked(p *pending) {
	if p.asleep && !p.woken {
		p.woken = true
		c.woken++
		p.signal.Notify()
	}
}

func (c *Client) wakeAllLocked() {
	for i := range c.slots {
		if p := c.slots[i].call; p != nil {
			c.wakeLocked(p)
		}
	}
	for _, p := range c.waiting.all() {
		c.wakeLocked(p)
	}
}

// waitLocked waits until p is woken or cancel is closed. It releases mu.
func (c *Client) waitLocked(p *pending, cancel <-chan struct{}) {
	p.signal.Reset()
	p.asleep = true
	c.pumpLocked()
	l, crowd := c.link, c.woken > 0
	if p.slot == nil {
		l = nil
	}
	c.mu.Unlock()
	if crowd { // spinning would keep the others from their processor
		l.Await(func() { p.signal.Wait(nil, cancel) })
	} else {
		p.signal.Wait(l, cancel)
	}
	c.mu.Lock()
	if p.asleep = false; p.woken {
		p.woken = false
		c.woken--
	}
}

// unlock is how a caller lets go of mu: others may have left their calls for it to post.
func (c *Client) unlock() {
	c.pumpLocked()
	c.mu.Unlock()
}

// Reconnect drops the link now, as a failure would. Calls go on over a new one.
func (c *Client) Reconnect() {
	c.mu.Lock()
	s := c.session
	c.dropped = true
	c.mu.Unlock()
	if s != nil {
		s.Reconnect()
	}
}

// Close ends the client. Calls in progress fail with [net.ErrClosed], and an xprt server cancels
// their handlers: at once if there is a link, and else when the resume window has passed.
func (c *Client) Close() error {
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	c.closed, c.leaving = true, true
	c.cancel()
	c.wakeAllLocked()
	s, l := c.session, c.link
	polite := l != nil && !c.foreign
	c.unlock()

	done := make(chan struct{})
	go func() {
		c.tasks.Wait()
		close(done)
	}()
	wait := func() {
		select {
		case <-done:
		case <-time.After(closeWait):
		}
	}
	if polite { // the answer to the goodbye ends the session
		l.Await(wait)
	}
	if s != nil {
		s.End(nil)
	}
	wait()
	return nil
}
