// Package direct is the way into a transport.Conn for the library's own protocols. It spares them a goroutine
// that reads and one that writes: bytes are handed over from the receive buffer, and a write can be sized so that
// it never blocks.
package direct

import (
	"context"
	"net"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/sendctx"
)

// A Conn is a transport.Conn as such a protocol sees it. Room, Compose, Link, UpFor and Refused may be called under
// the protocol's lock.
type Conn interface {
	// Deliver has all further input go to r, and none to Read.
	Deliver(r Receiver)
	// Room returns how many bytes a Write takes at once. That is none while no link could post them.
	Room() int
	// Compose has from write its next bytes straight into a send buffer, and returns how many. They are at most most,
	// which is within Room, and none if the link has no buffer to lend. Send must follow.
	Compose(from Composer, most int) int
	// Send is Write, which also sends what has been composed.
	Send(p []byte) error
	// Link returns the link that a waiter should poll, or nil while there is none.
	Link() *link.Link
	// UpFor returns the age of that link, or 0.
	UpFor() time.Duration
	// Share has board make a Passenger for the present link, and for each later one.
	Share(board Boarder)
	// Pump posts what the Passenger has. It may be called in a completion handler, but not under the Passenger's lock.
	Pump()
	// Refused returns the last link, if the listener has refused to resume on it. Nothing has arrived that was written
	// since Link first returned that one.
	Refused() *link.Link
	// Abort is the Conn's own.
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
	// Changed follows a batch of input, and any change of Room or Link.
	Changed()
	// Awaits reports whether the peer owes an answer to bytes that it may have acknowledged.
	Awaits() bool
	// InputEnded follows the last Receive, with io.EOF or the cause of the Conn's end.
	InputEnded(err error)
}

// A Boarder makes the Passenger for a link. window is the Conn's.
type Boarder func(l *link.Link, carriesReads bool, window int) Passenger

// A Passenger shares one link with a Conn. It has work requests of its own, and notices for the peer's Passenger that
// are outside the window and are never sent again. It is made and called under the Conn's lock, and must not block.
type Passenger interface {
	// Due reports whether it has anything for the link.
	Due() bool
	// Fill adds work requests to the batch, and says how many bytes of notices may follow those.
	Fill(batch *sendctx.Ring) (added bool, noticeBytes int)
	// Notices moves the next whole notices to buf, and returns their size.
	Notices(buf []byte) int
	// Take takes the peer's. An error ends the link.
	Take(notices []byte) error
	// Owed and Traffic are as in [resume.Channel].
	Owed() (owed bool, bytes int)
	Traffic() (sent, received uint64)
	// Close follows the loss of the link.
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
