package resume

import (
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// A Protocol is what a session carries: the state that outlives links. Its methods run under the
// session's lock. They must not block or run user code, and may call only those methods of the
// session that take no lock.
type Protocol interface {
	// AppendState appends what the peer needs to resume: at most 64 bytes. No channel is open, unless a
	// listener is answering a new standby.
	AppendState(b []byte) []byte
	// Attach opens a channel on l, whose only sender the protocol is from now on. It does not send, since
	// Polled follows; only a dialer with [Peer].Early does. An error, which comes with a nil Channel, ends the session.
	Attach(l *link.Link, peer Peer) (Channel, error)
	// End is the last call. No channel is open. The error is nil after a clean end.
	End(err error)
}

// A Resumer is the [Protocol] of a session whose peer is not foreign.
type Resumer interface {
	// Finish gives a dialer the last state of a listener that has finished with the session, and returns the error for End.
	Finish(peer Peer) error
	// Move tells a closed listener's dialer, on this link and on later ones, to resume at port. The dialer's protocol
	// passes that to [Session.ListenerMoved].
	Move(port uint16)
}

// A Channel is a protocol's state on one link. Receive, Polled and Tick are as in [link.Handler].
// They may still come after Close, and then do nothing. A protocol has one channel at a time. A dialer's
// may be attached early: before its commit is answered.
type Channel interface {
	Receive(msg []byte)
	Polled()
	Tick(ping bool)
	// Close follows the link's failure or displacement. It runs under the session's lock.
	Close()
	// Confirmed brings the listener's state to a dialer's channel that was attached early. It runs under
	// the session's lock, before any Receive. An error ends the session.
	Confirmed(state []byte) error
	// Refused replaces Confirmed if the listener refuses the commit, and so discards all that followed it.
	Refused()
	// Owed reports whether the peer owes an answer, and how many bytes may be ahead of that.
	Owed() (owed bool, bytes int)
	// Traffic returns the bytes that the channel has carried. It may come after Close.
	Traffic() (sent, received uint64)
}

// Peer is what the other side said when a link was set up.
type Peer struct {
	Foreign   bool // it sent no hello, so there is no commit and no State
	Hello     codec.Hello
	Params    verbs.ConnParams // with the read depths that this side may use
	State     []byte           // from its AppendState; valid during the call
	RoundTrip time.Duration    // of the handshake's last exchange; 0 if there was none

	// Early says that the dialer sends without waiting for the answer to its commit. Its Attach then has
	// no State, and does send. The listener may be sent what it has already.
	Early bool

	direct  bool // see peerTraits
	spent   int  // messages of the handshake, in each direction
	stoodBy bool // the link has been the standby
}

// Left returns how many of the credits in a hello, this side's or the peer's, the handshake has left.
func (p Peer) Left(credits int) int {
	if p.stoodBy { // heartbeats are not counted: a quarter of the receives may await reposting, and two be in flight
		return credits - credits/4 - 2
	}
	return credits - p.spent
}

func (p Peer) traits() peerTraits {
	return peerTraits{foreign: p.Foreign, direct: p.direct, onTCP: p.Hello.OnTCP, instance: p.Hello.Instance}
}

// A Service describes the protocol that sessions run.
type Service struct {
	ID               codec.Service
	Shape, LowMemory link.Shape

	// Foreign, if not nil, has the service talk to peers that are not xprt too.
	Foreign *Foreign
	// ReadDepth is how many RDMA Reads either side may have in progress on a link.
	ReadDepth uint8
	// Plain, if not nil, takes the connections of a listener's plain TCP clients.
	Plain verbs.PlainTaker
}

const preambleSize = 8

// Foreign describes the protocol for peers that send no hello. They cannot resume or use an SRQ; see [link.Link.Deepen]
// for their receives. They are given keys, so on a device without memory windows each gets a private protection domain.
type Foreign struct {
	Preamble         [preambleSize]byte // the private data that precedes the hello
	Shape, LowMemory link.Shape         // of a link in a private domain
	// Start makes a session's protocol, in place of the service's own. It runs under the session's lock, so it must not block.
	Start func(*Session) Protocol
}
