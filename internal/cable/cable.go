// Package cable gives tests and benchmarks a TCP path that can be slow, go silent or be cut.
package cable

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"time"
)

const (
	// A relay with no limit has small buffers, since it may have thousands.
	smallBuffer = 8 << 10
	largeBuffer = 64 << 10
	// Below slowRate a relay's kernel would take seconds' worth, which on a real path stays with the sender.
	slowRate = 1 << 20
	// burst is how much unused time a limited path can make up for. Sleeps overshoot by about that.
	burst = 4 * time.Millisecond
)

// A Cable is one path through TCP relays on this host. While it is silent it holds back bytes and
// hang-ups alike, and delivers them late.
type Cable struct {
	// URL is what to dial for the server that was given to New.
	URL string

	out, back pacer
	running   sync.WaitGroup

	mu        sync.Mutex
	listeners []net.Listener
	// connCtx ends the connections. It stays cancelled while the cable is cut.
	connCtx context.Context
	kill    context.CancelFunc
	mended  chan struct{} // nil unless it is silent
}

// New lays a cable to a host and port. The end of the test closes it.
func New(t testing.TB, to string) *Cable {
	c := WithRate(0)
	t.Cleanup(func() { _ = c.Close() })
	var err error
	if c.URL, err = c.Route("tcp://" + to); err != nil {
		t.Fatal(err)
	}
	return c
}

// WithRate returns a cable with no routes yet. It carries rate bytes a second each way, for all its
// connections together; 0 means no limit.
func WithRate(rate int) *Cable {
	c := &Cable{out: pacer{rate: rate}, back: pacer{rate: rate}}
	c.connCtx, c.kill = context.WithCancel(context.Background())
	return c
}

// Route returns what to dial in place of url, which is a host and port with or without "tcp://".
func (c *Cable) Route(url string) (string, error) {
	target := strings.TrimPrefix(url, "tcp://")
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listeners = append(c.listeners, ln)
	c.running.Go(func() {
		for {
			front, err := ln.Accept()
			if err != nil {
				return
			}
			c.running.Go(func() { c.serve(front, target) })
		}
	})
	return strings.TrimSuffix(url, target) + ln.Addr().String(), nil
}

func (c *Cable) serve(front net.Conn, target string) {
	defer front.Close()
	connCtx := c.waitOutSilence()
	back, err := new(net.Dialer).DialContext(connCtx, "tcp", target)
	if err != nil {
		return
	}
	hangUp := func() { _, _ = front.Close(), back.Close() }
	defer hangUp()
	defer context.AfterFunc(connCtx, hangUp)()
	var wg sync.WaitGroup
	wg.Go(func() { c.carry(back, front, &c.out) })
	c.carry(front, back, &c.back)
	wg.Wait()
}

func (c *Cable) carry(to, from net.Conn, p *pacer) {
	defer to.(*net.TCPConn).CloseWrite() //nolint:errcheck // it may be closed already
	size := smallBuffer
	if p.rate > 0 {
		size = largeBuffer
	}
	if p.rate > 0 && p.rate < slowRate {
		_ = from.(*net.TCPConn).SetReadBuffer(2 * largeBuffer) // a failure only leaves more queued here
	}
	buf := make([]byte, size)
	for {
		n, readErr := from.Read(buf)
		c.waitOutSilence()
		p.wait(n)
		if readErr != nil {
			return
		}
		// What the other end has sent must still arrive, so a failure here is left for its reader to find.
		_, _ = to.Write(buf[:n])
	}
}

// waitOutSilence blocks while the cable is silent, and returns the context of a connection that is made now.
func (c *Cable) waitOutSilence() context.Context {
	c.mu.Lock()
	mended, connCtx := c.mended, c.connCtx
	c.mu.Unlock()
	if mended != nil {
		<-mended
	}
	return connCtx
}

// Silence lasts until Mend or Cut.
func (c *Cable) Silence() { c.set(true, false) }

// Cut ends every connection, and each new one until Mend or Silence.
func (c *Cable) Cut() { c.set(false, true) }

// Mend ends a silence or a cut, if there is one.
func (c *Cable) Mend() { c.set(false, false) }

func (c *Cable) set(silent, cut bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case cut:
		c.kill()
	case c.connCtx.Err() != nil:
		c.connCtx, c.kill = context.WithCancel(context.Background())
	}
	switch {
	case silent && c.mended == nil:
		c.mended = make(chan struct{})
	case !silent && c.mended != nil:
		close(c.mended)
		c.mended = nil
	}
}

// Close cuts the cable for good, and waits for its goroutines.
func (c *Cable) Close() (err error) {
	c.Cut()
	c.mu.Lock()
	for _, ln := range c.listeners {
		err = errors.Join(err, ln.Close())
	}
	c.mu.Unlock()
	c.running.Wait()
	return err
}

// A pacer limits one direction of a path.
type pacer struct {
	rate int

	mu   sync.Mutex
	free time.Time // when all that it was given has crossed
}

func (p *pacer) wait(bytes int) {
	if p.rate == 0 {
		return
	}
	p.mu.Lock()
	if earliest := time.Now().Add(-burst); p.free.Before(earliest) {
		p.free = earliest
	}
	p.free = p.free.Add(time.Duration(bytes) * time.Second / time.Duration(p.rate))
	due := p.free
	p.mu.Unlock()
	time.Sleep(time.Until(due))
}
