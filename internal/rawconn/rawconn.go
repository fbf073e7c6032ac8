// Package rawconn is raw access to a transport.Conn, for the library's own protocols. It spares them a goroutine
// that reads and one that writes: bytes are handed over from the receive buffer, and a write can be sized so that
// it never blocks.
package rawconn

import (
	"context"
	"net"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/sendctx"
)

// MinLoan is the least data that is worth one of a link's large send buffers, which stays taken until it is acknowledged.
const MinLoan = 16 << 10

// A Conn is a transport.Conn as such a protocol sees it. Room, Compose, Link, UpFor and Refused may be called under
// the protocol's lock.
type Conn interface {
	// Deliver has all further input go to r, and none to Read.
	Deliver(r Receiver)
	// Room returns how many bytes a Write takes at once. That is none while no link could post them.
	Room() int
	// Compose has from write its next bytes straight into a send buffer, and returns how many. It takes no more
	// than most, which must be within Room, and none if the link has no buffer to lend. Send must follow.
	Compose(from Composer, most int) int
	// Send is Write, which also sends what has been composed.
	Send(p []byte) error
	// Link returns the link that a waiter should poll, or nil while there is none.
	Link() *link.Link
	// UpFor returns the age of the present link, or 0 while there is none.
	UpFor() time.Duration
	// SetSideband has newSideband called for the present link, and for each later one.
	SetSideband(newSideband NewSideband)
	// Pump posts what the Sideband has. It may be called in a completion handler, but not under the Sideband's lock.
	Pump()
	// Refused returns the last link, if the listener has refused to resume on it. Nothing has arrived that was written
	// since Link first returned that one.
	Refused() *link.Link
	// Abort is transport.Conn.Abort.
	Abort() error
}

// A Composer has bytes for a Conn.
type Composer interface {
	// Fill moves as many of them to p as fit, or nearly, and returns how many. It must not block.
	Fill(p []byte) int
}

// A Receiver takes a Conn's input. Its methods may run in a completion handler, so they must not block, write or
// run user code.
type Receiver interface {
	// Receive takes the next bytes, which are valid until it returns. Calls of it do not overlap.
	Receive(p []byte)
	// Changed is called after a batch of input, and after any change of Room or Link.
	Changed()
	// Awaits reports whether the peer owes an answer to bytes that it may have acknowledged.
	Awaits() bool
	// InputEnded is called after the last Receive, with io.EOF or the cause of the Conn's end.
	InputEnded(err error)
}

// A NewSideband makes the Sideband for a link. window is the Conn's first flow-control window.
type NewSideband func(l *link.Link, carriesReads bool, window int) Sideband

// A Sideband is traffic on one link of a Conn that is outside the byte stream: work requests of its own, and notices for
// the peer's Sideband. Notices take none of the flow-control window, and are never sent again. A Sideband is made and
// called under the Conn's lock, and must not block.
type Sideband interface {
	// Due reports whether it has anything for the link.
	Due() bool
	// Fill adds work requests to the batch, and says how many bytes of notices may follow those.
	Fill(batch *sendctx.Ring) (added bool, noticeBytes int)
	// Notices moves the next whole notices to buf, and returns their size.
	Notices(buf []byte) int
	// Take handles the peer's notices. An error ends the link.
	Take(notices []byte) error
	// Owed and Traffic are as in [resume.Channel].
	Owed() (owed bool, bytes int)
	Traffic() (sent, received uint64)
	// Close is called when the link is lost.
	Close()
}

// A Service says what the Conns of a dialer or a listener are for. With the zero Service they are like any user's.
type Service struct {
	// Bulk makes them RPC's own, whose links also carry RDMA Reads and Writes.
	Bulk bool
	// Foreign, which goes with Bulk, takes the peers that are not xprt. Each link can get as many receives as its shapes have.
	Foreign *resume.Foreign
}

// Package transport sets these, which keeps them out of its API.
var (
	// Of returns the way into c, or nil if that is not a transport.Conn.
	Of = func(net.Conn) Conn { return nil }
	// Dial returns a transport.Conn, or nil if the service's Foreign has taken the server.
	Dial func(ctx context.Context, addr string, cfg *resume.Config, svc Service) (net.Conn, error)
	// Listen returns a transport.Listener.
	Listen func(addr string, cfg *resume.Config, svc Service) (net.Listener, error)
)
