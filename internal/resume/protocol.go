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
	// AppendState appends what the peer needs to resume: at most 64 bytes. No channel is open.
	AppendState(b []byte) []byte
	// Attach opens a channel on l, whose only sender the protocol is from now on. It does not send:
	// Polled follows. An error ends the session.
	Attach(l *link.Link, peer Peer) (Channel, error)
	// End is the last call. No channel is open. The error is nil after a clean end.
	End(err error)
}

// A Finisher is a dialer's [Protocol] that can end well without a link. Any other ends with [ErrLost]
// when the listener has finished with the session.
type Finisher interface {
	// Finish takes the listener's last state, and returns the error for End.
	Finish(peer Peer) error
}

// A Mover is a listener's [Protocol] that can go on resuming after the listener is closed.
type Mover interface {
	// Move has the dialer told, on this link and on later ones, to resume at port. There the
	// protocol passes it to [Session.ListenerMoved].
	Move(port uint16)
}

// A Channel is a protocol's state on one link. Receive, Polled and Tick are as in [link.Handler].
// They may still come after Close, and then do nothing.
type Channel interface {
	Receive(msg []byte)
	Polled()
	Tick(ping bool)
	// Close follows the link's failure or displacement. It runs under the session's lock.
	Close()
}

// Peer is what the other side said when a link was set up.
type Peer struct {
	Foreign   bool // it sent no hello, so there is no commit and no State
	Hello     codec.Hello
	Spent     int              // credits that the handshake has used, in each direction
	Params    verbs.ConnParams // with the read depths that this side may use
	State     []byte           // from its AppendState; valid during the call
	RoundTrip time.Duration    // of the handshake's last exchange

	direct bool
}

// Has reports whether the peer has a feature.
func (p Peer) Has(f codec.Features) bool { return p.Hello.Features&f != 0 }

func (p Peer) traits() peerTraits {
	return peerTraits{
		foreign: p.Foreign, probes: p.Has(codec.FeatureProbe), direct: p.direct, onTCP: p.Hello.OnTCP,
		follows: p.direct && p.Has(codec.FeatureEndings), instance: p.Hello.Instance,
	}
}

// A Service describes the protocol that sessions run.
type Service struct {
	ID          codec.Service
	Shape, Lean link.Shape

	// Preamble, if not nil, returns the 8 bytes of private data that precede the hello. Such a
	// service also talks to foreign peers, which send no hello and cannot resume.
	Preamble func(link.Shape) [preambleSize]byte
	// ReadDepth is how many RDMA Reads the listener may have in progress on a link.
	ReadDepth uint8
	// Features are the protocol's own, which its hellos state.
	Features codec.Features
	// ForSharing, if not zero, is the feature without which a dialer gets receives of its own.
	ForSharing codec.Features
	// Plain, if not nil, takes the connections of a listener's plain TCP clients.
	Plain verbs.PlainTaker
}

const preambleSize = 8
