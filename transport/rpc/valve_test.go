package rpc

import (
	"crypto/tls"
	"math"
	"net"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goxprt/xprt/transport"
)

// A lab is a rig on a fake clock, whose clients can be slowed down or stopped. synctest.Wait shows that nothing
// more will happen there, and time passes only while all is idle.
type lab struct {
	*rig
	tls *tls.Config // or nil
}

// The settings of a lab's links.
const (
	labWindow       = 64 << 10
	labPeerTimeout  = time.Second
	labResumeWindow = 4 * time.Second
)

// inLabs runs test without TLS, and with it.
func inLabs(t *testing.T, test func(*testing.T, lab)) {
	softwareOnly(t)
	authority := testAuthority() // its certificate must be dated by the real clock
	for _, name := range []string{overConn, overTLS} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T) {
				l := lab{rig: newRig(t, connDevice())}
				l.links.Polling, l.links.Window = transport.PollEvents, labWindow
				l.links.PeerTimeout, l.links.ResumeWindow = labPeerTimeout, labResumeWindow
				if name == overTLS {
					l.tls = authority.config("localhost")
				}
				test(t, l)
			})
		})
	}
}

// emptyPools keeps pooled channels from crossing the edge of a bubble.
func emptyPools() {
	runtime.GC()
	runtime.GC()
}

func (l lab) listen(cfg Config) *Server {
	cfg.TLS = l.tls
	return l.rig.listen(cfg)
}

func (l lab) dial(cfg Config) *Client {
	cfg.TLS = l.tls
	return l.rig.dial(cfg)
}

func (l lab) start() *Client {
	l.listen(Config{})
	return l.dial(Config{})
}

// dialValved returns a client whose valves are open.
func (l lab) dialValved() (*Client, *valvedConn) {
	conn, err := transport.Dial(l.ctx(), l.addr, &l.links)
	require.NoError(l.t, err)
	v := withValves(conn)
	c, err := NewClient(v, l.config(Config{TLS: l.tls}))
	require.NoError(l.t, err)
	l.t.Cleanup(func() { _ = c.Close() })
	return c, v
}

// A valvedConn has a valve for what it reads, and one for what it writes.
type valvedConn struct {
	net.Conn
	in, out *valve
}

func withValves(conn net.Conn) *valvedConn { return &valvedConn{conn, newValve(), newValve()} }

func (c *valvedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p[:min(len(p), valveStep)])
	c.in.pass(n)
	return n, err
}

func (c *valvedConn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n := min(len(p)-written, valveStep)
		c.out.pass(n)
		n, err = c.Conn.Write(p[written:][:n])
		written += n
	}
	return written, err
}

func (c *valvedConn) Close() error {
	c.in.open()
	c.out.open()
	if own, ok := c.Conn.(*transport.Conn); ok {
		return own.Abort() // Close would linger after the test
	}
	return c.Conn.Close()
}

// valveStep is the most that passes a valve at once.
const valveStep = 16 << 10

// A valve holds up bytes.
type valve struct {
	mu      sync.Mutex
	changed sync.Cond
	left    int // it shuts when these have passed
	rate    int // bytes a second, or 0 for any
}

func newValve() *valve {
	v := &valve{left: math.MaxInt}
	v.changed.L = &v.mu
	return v
}

func (v *valve) set(left, rate int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.left, v.rate = left, rate
	v.changed.Broadcast()
}

func (v *valve) open()                   { v.set(math.MaxInt, 0) }
func (v *valve) shutAfter(n int)         { v.set(n, 0) }
func (v *valve) slow(bytesPerSecond int) { v.set(math.MaxInt, bytesPerSecond) }

func (v *valve) pass(n int) {
	v.mu.Lock()
	for v.left < n {
		v.changed.Wait()
	}
	v.left -= n
	rate := v.rate
	v.mu.Unlock()
	if rate > 0 {
		time.Sleep(time.Duration(n) * time.Second / time.Duration(rate))
	}
}

// settle lets a lab do all that it can, what waits for a short timer included.
func settle() {
	time.Sleep(50 * time.Millisecond)
	synctest.Wait()
}
