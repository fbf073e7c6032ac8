package calls

import (
	"cmp"
	"crypto/tls"
	"math"
	"net"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/rawconn"
	"github.com/goxprt/xprt/internal/wire"
)

const (
	// closeWait is how long a goodbye may take to deliver.
	closeWait = time.Second
	// A reader on another net.Conn than xprt's waits with a small buffer, and takes a large one while input keeps coming.
	idleRead = 4 << 10
	busyRead = 128 << 10
)

// A carrier is the connection under a trunk.
type carrier struct {
	bare      net.Conn     // without any TLS
	remote    net.Addr     // the peer's first address
	conn      net.Conn     // without the TLS of cipher
	cipher    *cipher      // nil unless it is from Secure
	raw       rawconn.Conn // nil unless conn is xprt's; then nothing blocks on it
	resumable rawconn.Conn // raw, or the Conn under the user's own TLS; or nil
	lastLink  *link.Link   // the last that linkReplaced has seen; the trunk's lock guards it
}

func newCarrier(conn net.Conn) *carrier {
	c := &carrier{bare: Bare(conn), remote: conn.RemoteAddr(), conn: conn, cipher: cipherOf(conn), resumable: rawconn.Of(Bare(conn))}
	if c.cipher != nil {
		c.conn = c.cipher.Conn
	}
	c.raw = rawconn.Of(c.conn)
	return c
}

// Bare returns the connection that is under conn's TLS, or conn if it has none.
func Bare(conn net.Conn) net.Conn {
	if c := cipherOf(conn); c != nil {
		return c.Conn
	}
	if secure, ok := conn.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return conn
}

func (c *carrier) start(t *Trunk) {
	input := (*receiver)(t)
	if c.cipher != nil {
		c.cipher.detach()
		input.Receive(nil) // TLS may have read beyond the greeting
	}
	if c.raw != nil {
		c.raw.Deliver(input)
	} else {
		go c.read(input)
	}
	input.Changed()
}

func (c *carrier) read(input rawconn.Receiver) {
	small := make([]byte, idleRead)
	for {
		full, err := c.readInto(small, input)
		if full {
			large := wire.GetBuffer(busyRead)
			for full && err == nil {
				full, err = c.readInto(large, input)
			}
			wire.PutBuffer(large)
		}
		if err != nil {
			input.InputEnded(err)
			return
		}
	}
}

// readInto reports whether more is likely to follow.
func (c *carrier) readInto(buf []byte, input rawconn.Receiver) (busy bool, err error) {
	n, err := c.conn.Read(buf)
	input.Receive(buf[:n])
	input.Changed()
	return n >= idleRead && err == nil, err
}

// room returns how many bytes a write should have at most.
func (c *carrier) room() int {
	switch {
	case c.raw == nil:
		return math.MaxInt
	case c.cipher != nil:
		return plaintextFor(c.raw.Room())
	}
	return c.raw.Room()
}

// composes reports whether frames can be made in the Conn's send buffers.
func (c *carrier) composes() bool { return c.raw != nil && c.cipher == nil }

// write sends p, behind any bytes that have been composed.
func (c *carrier) write(p []byte, composed bool) error {
	switch {
	case c.cipher != nil:
		return c.cipher.encrypt(p)
	case composed:
		return c.raw.Send(p)
	}
	_, err := c.conn.Write(p)
	return err
}

func (c *carrier) connected() bool { return c.resumable == nil || c.resumable.Link() != nil }

// linkReplaced reports whether a new link has come since it was last called.
func (c *carrier) linkReplaced() bool {
	if c.resumable == nil {
		return false
	}
	last := c.lastLink
	c.lastLink = cmp.Or(c.resumable.Link(), last)
	return last != nil && last != c.lastLink
}

// refused is as in [rawconn.Conn].
func (c *carrier) refused() *link.Link {
	if c.raw == nil {
		return nil
	}
	return c.raw.Refused()
}

// remoteAddr returns the peer's address on the current link, or on the last.
func (c *carrier) remoteAddr() net.Addr {
	if c.resumable != nil {
		return c.bare.RemoteAddr()
	}
	return c.remote
}

// link returns the link that a waiter should poll, or nil.
func (c *carrier) link() *link.Link {
	if c.raw == nil {
		return nil
	}
	return c.raw.Link()
}

// close ends the connection. Its errors would add nothing to the trunk's cause.
func (c *carrier) close(orderly bool) {
	switch {
	case c.resumable == nil:
	case orderly && c.connected():
		defer time.AfterFunc(closeWait, func() { _ = c.resumable.Abort() }).Stop()
	default:
		_ = c.resumable.Abort()
		return
	}
	_ = c.conn.Close()
}
