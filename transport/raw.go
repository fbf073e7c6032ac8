package transport

import (
	"cmp"
	"context"
	"io"
	"net"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/sendctx"
)

func init() {
	rawconn.Of = func(c net.Conn) rawconn.Conn {
		if own, ok := c.(*Conn); ok {
			return (*rawConn)(own)
		}
		return nil
	}
	rawconn.Dial = func(ctx context.Context, addr string, cfg *resume.Config, svc rawconn.Service) (net.Conn, error) {
		c, err := dial(ctx, addr, cfg, rawService(cfg, svc))
		if err != nil || !c.everAttached() {
			return nil, err
		}
		return c, nil
	}
	rawconn.Listen = func(addr string, cfg *resume.Config, svc rawconn.Service) (net.Listener, error) {
		return listen(addr, cfg, rawService(cfg, svc))
	}
}

const (
	// readDepth is how many RDMA Reads either side may have in progress on a link for bulk data.
	readDepth = 16
	// bulkPayload is the buffer size of such a link. A call of 64 KiB fits with its header.
	bulkPayload = defaultPayload + 256
	// lowMemoryBulkPayload is the buffer size of such a link where little memory may be pinned. Bulk transfers need the
	// rest.
	lowMemoryBulkPayload = 8 << 10
)

func rawService(cfg *resume.Config, svc rawconn.Service) resume.Service {
	s := service(cfg)
	if !svc.Bulk {
		return s
	}
	s.ID, s.ReadDepth, s.Foreign = codec.ServiceRPC, readDepth, svc.Foreign
	s.Shape = dualShape(cfg, bulkPayload, svc.Foreign.Shape)
	s.LowMemory = dualShape(cfg, lowMemoryBulkPayload, svc.Foreign.LowMemory)
	return s
}

// dualShape returns the shape of a link that can serve an xprt peer or a foreign one. A dialer must make its link
// before it learns which kind its server is.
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

// rawConn is a Conn as a [rawconn.Conn], kept out of the API.
type rawConn Conn

// A delivery hands a Conn's input to a [rawconn.Receiver]. Conn.mu guards all but link.
type delivery struct {
	to          rawconn.Receiver    // nil if the input is for Read
	next        []byte              // input that is still in the receive buffer of the handler that holds mu
	busy        bool                // the Receiver is running; input from a newer link is queued meanwhile
	over        bool                // the Receiver has been told of the end
	newSideband rawconn.NewSideband // nil unless each link gets a Sideband
	refused     *link.Link          // the link on which the listener refused to resume, or nil
	link        atomic.Pointer[link.Link]
}

func (d *rawConn) Deliver(r rawconn.Receiver) {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.delivery.to = r
	c.deliverLocked()
	c.collectLocked()
	c.pumpLocked()
}

func (d *rawConn) Room() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.channel == nil {
		return 0
	}
	return (*Conn)(d).roomLocked()
}

func (d *rawConn) Compose(from rawconn.Composer, most int) (n int) {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	loan, ch := c.lendLocked(), c.channel
	if loan == nil {
		return 0
	}
	defer loan.Release()
	frames := ch.layOutLocked(loan, make([][]byte, 0, usualFrames), func(payload []byte) int {
		filled := from.Fill(payload[:min(len(payload), most-n)])
		n += filled
		return filled
	})
	if c.outputEndedLocked() { // Send has the error
		return n
	}
	for _, frame := range frames {
		// The bytes cannot be had again, so they are copied if the link has ended meanwhile. So are a few, which are
		// not worth a buffer.
		if payload := frame[codec.FrameHeaderSize:]; !ch.open || n < lendFrames {
			c.out.queue.push(payload)
		} else {
			c.out.queue.pushFrame(loan, frame)
		}
	}
	c.noteWrittenLocked(modeBytes, n)
	c.count.bytesSent += uint64(n)
	return n
}

func (d *rawConn) Send(p []byte) error {
	c := (*Conn)(d)
	c.mu.Lock()
	_, err := c.writeLocked(p)
	c.pumpLocked()
	c.endWrite(lendWrites) // with what was composed this is a large write, however short p is
	return c.opError("write", err)
}

func (d *rawConn) Link() *link.Link { return d.delivery.link.Load() }

func (d *rawConn) UpFor() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.channel == nil {
		return 0
	}
	return link.Now() - d.channel.since
}

func (d *rawConn) Refused() *link.Link {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.delivery.refused
}

func (d *rawConn) Abort() error { return (*Conn)(d).Abort() }

// deliverLocked passes all input to the Receiver, unless another goroutine is doing that. It releases mu meanwhile.
func (c *Conn) deliverLocked() {
	d := &c.delivery
	if d.busy {
		return
	}
	d.busy = true
	if next := d.next; next != nil {
		d.next = nil
		c.passToReceiverLocked(next)
	}
	for c.in.queue.len > 0 {
		buf := getBuffer(min(c.in.queue.len, piece))
		c.passToReceiverLocked(buf.B[:c.in.queue.pop(buf.B)])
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

func (c *Conn) passToReceiverLocked(p []byte) {
	c.mu.Unlock()
	c.delivery.to.Receive(p)
	c.mu.Lock()
	c.in.consumed += uint64(len(p))
	c.count.bytesReceived += uint64(len(p))
	if c.channel != nil {
		c.channel.burst = 0 // input ends a burst, as a Read that waits does
	}
}

// unlockAndTell unlocks, and tells any Receiver that the link or the room for writing may have changed.
func (c *Conn) unlockAndTell() {
	to := c.delivery.to
	c.mu.Unlock()
	if to != nil {
		to.Changed()
	}
}

func (d *rawConn) SetSideband(newSideband rawconn.NewSideband) {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.delivery.newSideband = newSideband; c.channel != nil {
		c.channel.openSidebandLocked()
	}
}

func (d *rawConn) Pump() {
	c := (*Conn)(d)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pumpLocked()
}

func (ch *channel) openSidebandLocked() {
	if newSideband := ch.conn.delivery.newSideband; newSideband != nil {
		ch.sideband = newSideband(ch.link, ch.carriesReads, int(ch.conn.window))
	}
}

func (ch *channel) sidebandDue() bool { return ch.sideband != nil && ch.sideband.Due() }

// addSidebandLocked adds the sideband's work requests and notices to the batch, and reports whether there was any.
func (ch *channel) addSidebandLocked(batch *sendctx.Ring) bool {
	added, left := ch.sideband.Fill(batch)
	for left > 0 && ch.credits.canSend() {
		buf := batch.Stage(0)
		if buf == nil {
			break
		}
		// Notices queued since Fill wait for the next batch: they may name a memory window whose bind is not posted
		// yet.
		n := ch.sideband.Notices(buf[codec.FrameHeaderSize:min(len(buf), ch.maxFrame, codec.FrameHeaderSize+left)])
		frame := codec.Frame{Flags: codec.FrameNotices, Seq: ch.conn.out.sent}
		ch.fillHeaderLocked(&frame)
		frame.Put(buf)
		batch.Send(codec.FrameHeaderSize+n, ch.completerOf(&frame, nil))
		added, left = true, left-n
	}
	return added
}

func (ch *channel) takeNoticesLocked(notices []byte) error {
	if ch.sideband == nil {
		return protocolError("it sends %d bytes of notices at %d, and this Conn takes none", uint64(len(notices)), ch.conn.in.received)
	}
	return ch.sideband.Take(notices)
}
