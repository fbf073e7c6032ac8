package transport

import (
	"context"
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

	// mu comes after the session's lock: no method of the session that locks is called under it.
	// Handlers take it, so nothing waits, polls or posts under it.
	mu      sync.Mutex
	channel *channel // nil between links
	out     outbound
	in      inbound
	readers turns
	writers turns
	changed chan struct{} // closed at the next change that Flush may wait for

	window     uint64 // the first and least, agreed with the peer; 0 before the first link
	maxWindow  uint64
	maxMessage int
	roundTrip  time.Duration // of the last handshake that measured one
	movedTo    uint16        // the private port of its closed Listener, or 0
	unaccepted bool          // it waits for Accept
	user       userState
	ended      bool        // the session is over
	err        error       // why, unless its end was clean
	closer     *closer     // nil unless Close is waiting
	linger     *time.Timer // ends a Conn that its user has left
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

// Dial connects to a [Listener]. Like [net.Dial] it fails if nobody listens; only a Conn that is
// established tries again. ctx covers the dial alone. See the package's comment for addresses.
func Dial(ctx context.Context, addr string, cfg *Config) (*Conn, error) {
	r, err := cfg.resolved()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return dial(ctx, addr, r, service(r))
}

func dial(ctx context.Context, addr string, cfg *resume.Config, svc resume.Service) (*Conn, error) {
	var c *Conn
	err := resume.Dial(ctx, addr, cfg, svc, func(s *resume.Session) resume.Protocol {
		c = &Conn{session: s, cfg: cfg}
		return (*protocol)(c)
	})
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return c, nil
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
