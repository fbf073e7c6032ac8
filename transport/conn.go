package transport

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// A Conn is a connection that outlives its links. It implements [net.Conn], [io.ReaderFrom] and
// [io.WriterTo], and is safe for concurrent use. While it has no link, calls block or time out as
// they would with a slow peer.
//
// Each direction carries either bytes or messages, whichever is sent first.
type Conn struct {
	session  *resume.Session
	cfg      *resume.Config
	listener *Listener // nil on the dialing side

	// mu comes after the session's lock, so no method of the session that locks may be called under it. Completion
	// handlers take mu, so nothing waits, polls or posts under it.
	mu      sync.Mutex
	channel *channel // nil between links
	out     outbound
	in      inbound
	readers turns
	writers turns
	changed chan struct{} // closed at the next change that Flush may wait for

	window     uint64 // the initial and smallest window, agreed with the peer; 0 before the first link
	maxWindow  uint64
	maxMessage int
	roundTrip  time.Duration // the path's, as a handshake or the rttSampler last measured it
	movedTo    uint16        // the private port of its closed Listener, or 0
	unaccepted bool          // it waits for Accept
	user       userState
	ended      bool        // the session is over
	err        error       // why the session is over; nil after a clean end
	closer     *closer     // nil unless Close is waiting
	linger     *time.Timer // ends the session after Close or Abort, if the peer does not
	progress   progress
	moved      bool // data has moved since the last tick
	count      counters

	delivery delivery
}

// A userState says whether the Conn's user is done with it.
type userState uint8

const (
	userOpen    userState = iota
	userClosed            // by Close
	userAborted           // by Abort, or with its Listener before Accept returned it
)

// linkLocked returns the link for a waiter to poll, or nil.
func (c *Conn) linkLocked() *link.Link {
	if c.channel == nil {
		return nil
	}
	return c.channel.link
}

// LocalAddr returns the local address of the current link, or of the last.
func (c *Conn) LocalAddr() net.Addr {
	local, _ := c.session.Addrs()
	return local
}

// RemoteAddr returns the peer's address on the current link, or on the last.
func (c *Conn) RemoteAddr() net.Addr {
	_, remote := c.session.Addrs()
	return remote
}

// Reconnect drops the link now, as a failure would. The Conn resumes on a new one.
func (c *Conn) Reconnect() { c.session.Reconnect() }

// opError wraps what a method returns. The caller does not hold mu.
func (c *Conn) opError(op string, err error) error {
	if err == nil || err == io.EOF { //nolint:errorlint // only a true end of stream goes unwrapped
		return err
	}
	local, remote := c.session.Addrs()
	return &net.OpError{Op: op, Net: resume.Network, Source: local, Addr: remote, Err: err}
}
