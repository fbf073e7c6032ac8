package rpc

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcrdma"
	"github.com/goxprt/xprt/internal/rpcwire"
)

const (
	// closeWait is how long Close waits for the peer, and then for the drain.
	closeWait = time.Second
	// The pause between attempts to start a new session doubles between these.
	minRedial = 2 * time.Millisecond
	maxRedial = time.Second
)

// A Client calls procedures on one server. It outlives links, and restarts of the server too. It is
// safe for concurrent use.
type Client struct {
	conns *connClient // nil if it is on links, which the rest but for middleware is about

	addr   string
	cfg    *settings
	ctx    context.Context // ends at Close
	cancel context.CancelFunc
	tasks  sync.WaitGroup // the dialing, and each session until its resources are freed

	middleware atomic.Pointer[[]Middleware] // replaced under mu

	callbacks *shared // nil without Config.Callbacks

	mu    sync.Mutex // see dispatcher.mu
	calls dispatcher

	// Guarded by mu.
	traffic   rpcwire.Traffic
	served    *peer // the server, as the caller of callbacks in this session; or nil
	dialing   bool
	history   sessionHistory
	requester rpcrdma.Requester
}

// Dial connects to a server. Like [net.Dial] it fails if nobody listens; only a Client that is
// established tries again. ctx covers the dial alone. Addresses are those of package transport. If
// the server's [Mux.Admit] refuses the client, the error matches [transport.ErrRefused].
func Dial(ctx context.Context, addr string, cfg *Config) (*Client, error) {
	s, err := cfg.resolve()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	if _, plain := oncAddress(addr); plain || s.TLS != nil {
		conns, err := dialConns(ctx, addr, s)
		if err != nil {
			return nil, resume.OpError("dial", addr, err)
		}
		return &Client{conns: conns}, nil
	}
	c := newClient(addr, s)
	if err := c.start(ctx, c.dial); err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return c, nil
}

func newClient(addr string, cfg *settings) *Client {
	c := &Client{addr: addr, cfg: cfg}
	c.calls.init(&c.mu, cfg, c.redialLocked)
	if cfg.Callbacks != nil {
		c.callbacks = new(shared)
		c.callbacks.init(cfg, cfg.Callbacks)
	}
	c.requester = rpcrdma.Requester{
		Mu: &c.mu, Traffic: &c.traffic, MaxPayload: cfg.MaxPayload, ResendTimeout: cfg.ResendTimeout,
		ConfirmedLocked: c.confirmedLocked,
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// start opens the first session, and waits until the server has admitted the client.
func (c *Client) start(ctx context.Context, open func(context.Context) error) error {
	if err := open(ctx); err != nil {
		c.cancel()
		return err
	}
	err := c.calls.awaitAdmission(ctx)
	if err != nil {
		_ = c.Close()
	}
	return err
}

// dial starts a session. The last one has ended.
func (c *Client) dial(ctx context.Context) error {
	return withTLSHint(resume.Dial(ctx, c.addr, c.cfg.links, c.cfg.service(c.callbacks != nil), func(s *resume.Session) resume.Protocol {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.followLocked(s)
		return clientSession{client: c, session: s}
	}))
}

// followLocked counts s in the stats, and among the tasks until it is done.
func (c *Client) followLocked(s session) {
	c.history.live = append(c.history.live, s)
	c.tasks.Go(func() {
		<-s.Done()
		stats, paths := s.Stats(), s.Paths()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.history.retire(s, stats, paths)
	})
}

func (c *Client) redialLocked() {
	if !c.dialing && !c.calls.closed {
		c.dialing = true
		c.tasks.Go(c.redial)
	}
}

// redial starts a new session for the calls that wait. Within the resume window of the last link it
// waits for the server to come back; after that the calls get the error of one attempt.
func (c *Client) redial() {
	d := &c.calls
	for pause := minRedial; ; pause = min(2*pause, maxRedial) {
		err := c.dial(c.ctx)
		d.mu.Lock()
		if err != nil && time.Since(d.lostAt) >= c.cfg.links.ResumeWindow {
			d.failLineLocked(resume.OpError("dial", c.addr, err))
		}
		again := d.session == nil && !d.closed && d.line.Len() > 0
		c.dialing = again
		d.mu.Unlock()
		if !again {
			return
		}
		select {
		case <-time.After(resume.Jitter(pause)):
		case <-c.ctx.Done():
		}
	}
}

// Reconnect drops the active links now, as a failure would. Calls go on over new ones. It does nothing to a
// connection from [NewClient], unless that is a [transport.Conn].
func (c *Client) Reconnect() {
	if c.conns != nil {
		c.conns.reconnect()
		return
	}
	c.mu.Lock()
	s := c.calls.session
	c.mu.Unlock()
	if s != nil {
		s.Reconnect()
	}
}

// Close ends the client. Calls in progress fail with [net.ErrClosed], and an xprt server cancels
// their handlers: at once if there is a link, and else when the resume window has passed.
func (c *Client) Close() error {
	if c.conns != nil {
		return c.conns.close()
	}
	d := &c.calls
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return fmt.Errorf("rpc: close: %w", net.ErrClosed)
	}
	d.closeLocked()
	c.cancel()
	s, l := d.session, d.firstLaneLocked()
	saysGoodbye := l != nil && !d.foreign
	d.pumpAndUnlock()

	freed, markFreed := context.WithCancel(context.Background())
	go func() {
		c.tasks.Wait()
		markFreed()
	}()
	if saysGoodbye { // the answer to the goodbye ends the session
		answered, cancel := context.WithTimeout(freed, closeWait)
		defer cancel()
		l.wire.Sleep(new(link.Signal), answered.Done())
	}
	if s != nil {
		s.End(nil)
	}
	select {
	case <-freed.Done():
	case <-time.After(closeWait):
	}
	return nil
}
