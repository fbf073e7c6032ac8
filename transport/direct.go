package transport

import (
	"cmp"
	"context"
	"io"
	"net"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/direct"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

func init() {
	direct.Of = func(c net.Conn) direct.Conn {
		if own, ok := c.(*Conn); ok {
			return (*directConn)(own)
		}
		return nil
	}
	direct.Dial = func(ctx context.Context, addr string, cfg *resume.Config, svc direct.Service) (net.Conn, error) {
		c, err := dial(ctx, addr, cfg, directService(cfg, svc))
		if err != nil || !c.everAttached() {
			return nil, err
		}
		return c, nil
	}
	direct.Listen = func(addr string, cfg *resume.Config, svc direct.Service) (net.Listener, error) {
		return listen(addr, cfg, directService(cfg, svc))
	}
}

const (
	// readDepth is how many RDMA Reads either side may have in progress on a link for bulk data.
	readDepth = 16
	// leanBulkPayload is the size of such a link's buffers where pinned memory is scarce: its transfers need the room.
	leanBulkPayload = 8 << 10
)

func directService(cfg *resume.Config, svc direct.Service) resume.Service {
	s := service(cfg)
	if !svc.Bulk {
		return s
	}
	s.ID, s.ReadDepth, s.Foreign = codec.ServiceRPC, readDepth, svc.Foreign
	s.Shape = dualShape(cfg, defaultPayload, svc.Foreign.Shape)
	s.Lean = dualShape(cfg, leanBulkPayload, svc.Foreign.Lean)
	return s
}

// dualShape returns the shape of a Conn's link that can also serve as foreign. A dialer must make its link before it
// learns what its server is.
func dualShape(cfg *resume.Config, payload int, foreign link.Shape) link.Shape {
	s := shape(cfg, max(payload, foreign.RecvSize))
	s.DeepDepth, s.ExtraSize = foreign.RecvDepth, foreign.RecvSize
	return s
}

func (c *Conn) everAttached() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.window != 0
}

// directConn is a Conn as a [direct.Conn], kept out of the API.
type directConn Conn

// A delivery hands a Conn's input to a [direct.Receiver]. Conn.mu guards all but link.
type delivery struct {
	to      direct.Receiver // nil if the input is for Read
	next    []byte          // lies in the receive buffer of the handler that holds mu
	busy    bool            // it has input now; what comes meanwhile, on a newer link, is queued
	over    bool            // it has been told of the end
	board   direct.Boarder  // or nil
	refused *link.Link      // see [direct.Conn]
	link    atomic.Pointer[link.Link]
}

func (d *directConn) Deliver(r direct.Receiver) {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.delivery.to = r
	c.deliverLocked()
	c.collectLocked()
	c.pumpLocked()
}

func (d *directConn) Room() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.channel == nil {
		return 0
	}
	return (*Conn)(d).roomLocked()
}

func (d *directConn) Link() *link.Link { return d.delivery.link.Load() }

func (d *directConn) UpFor() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.channel == nil {
		return 0
	}
	return link.Now() - d.channel.since
}

func (d *directConn) Refused() *link.Link {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.delivery.refused
}

func (d *directConn) Abort() error { return (*Conn)(d).Abort() }

// deliverLocked hands over all that has come, unless another goroutine is doing that. It releases mu meanwhile.
func (c *Conn) deliverLocked() {
	d := &c.delivery
	if d.busy {
		return
	}
	d.busy = true
	if next := d.next; next != nil {
		d.next = nil
		c.handLocked(next)
	}
	for c.in.queue.len > 0 {
		buf := getBuffer(min(c.in.queue.len, piece))
		c.handLocked(buf.B[:c.in.queue.pop(buf.B)])
		putBuffer(buf)
	}
	d.busy = false
	if (c.in.fin || c.ended) && !d.over {
		d.over = true
		err := cmp.Or(c.err, io.EOF)
		if c.err == nil && !c.in.fin { // this side has ended it
			err = net.ErrClosed
		}
		c.unlocked(func() { d.to.InputEnded(err) })
	}
}

func (c *Conn) handLocked(p []byte) {
	c.mu.Unlock()
	c.delivery.to.Receive(p)
	c.mu.Lock()
	c.in.consumed += uint64(len(p))
	c.count.bytesReceived += uint64(len(p))
	if c.channel != nil {
		c.channel.burst = 0 // as for a Read that waits
	}
}

// unlockAndTell unlocks after something that may have changed the room or the link.
func (c *Conn) unlockAndTell() {
	to := c.delivery.to
	c.mu.Unlock()
	if to != nil {
		to.Changed()
	}
}
