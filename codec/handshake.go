package codec

import (
	"errors"
	"net/netip"
	"strings"
)

// Version is the version of the protocol that this package speaks.
const Version = 2

const (
	magic       = "xprt"
	helloSize   = 16
	addrSize    = 18
	refusalHead = 7
	commitHead  = 32
	confirmHead = 8
	beatSize    = 20

	// MaxReason is the longest text in a Refusal. Longer text is cut.
	MaxReason = 140
)

// ErrNoMagic means that private data is not xprt's.
var ErrNoMagic = errors.New("no xprt private data")

// A Service is a protocol that runs on a link.
type Service uint8

// Services.
const (
	ServiceConn Service = 1
	ServiceRPC  Service = 2
)

// A Hello is what each side states in its private data when a link is connected.
type Hello struct {
	Version  uint8
	Service  Service
	Resume   bool   // the dialer means to resume, so limits on new peers do not apply
	RecvSize uint32 // the largest message that the sender can receive
	Credits  uint16 // messages that the peer may send before it is granted more
	Instance uint16 // random for each listener, so that a dialer can tell listeners apart

	// Only a listener sets the rest. An address that is not IP is zero.
	OnTCP    bool           // it listens on TCP at this address, whatever the link runs on
	From, To netip.AddrPort // the dialer's address and its own, as it sees them
}

// Append appends the encoded hello to b.
func (h Hello) Append(b []byte) []byte {
	start := len(b)
	flags := flag(h.Resume) | flag(h.OnTCP)<<1
	b = append(append(b, magic...), h.Version, helloSize, byte(h.Service), flags)
	b = be.AppendUint32(b, h.RecvSize)
	b = be.AppendUint16(be.AppendUint16(b, h.Credits), h.Instance)
	if h.To.IsValid() {
		b = appendAddr(appendAddr(b, h.From), h.To)
	}
	b[start+5] = byte(len(b) - start)
	return b
}

func appendAddr(b []byte, a netip.AddrPort) []byte {
	ip := a.Addr().As16()
	return be.AppendUint16(append(b, ip[:]...), a.Port())
}

func parseAddr(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), be.Uint16(b[16:]))
}

// ParseHello decodes a hello, which may be followed by padding.
// Of a hello with another version it decodes only Version.
func ParseHello(b []byte) (Hello, error) {
	if !hasMagic(b) || len(b) < 5 {
		return Hello{}, ErrNoMagic
	}
	if b[4] != Version {
		return Hello{Version: b[4]}, nil
	}
	if len(b) < helloSize || b[5] < helloSize || int(b[5]) > len(b) {
		return Hello{}, malformed("a hello of %d bytes is cut short", len(b))
	}
	h := Hello{
		Version: Version, Service: Service(b[6]), Resume: b[7]&1 != 0, OnTCP: b[7]&2 != 0,
		RecvSize: be.Uint32(b[8:]), Credits: be.Uint16(b[12:]), Instance: be.Uint16(b[14:]),
	}
	if more := b[helloSize:b[5]]; len(more) >= 2*addrSize {
		h.From, h.To = parseAddr(more), parseAddr(more[addrSize:])
	}
	return h, nil
}

// A Verdict is a listener's answer to a connection request or to a commit.
type Verdict uint8

// Verdicts. One that a dialer does not know counts as Busy.
const (
	Accepted     Verdict = iota
	Busy                 // past a limit or short of resources; a resuming dialer tries again
	WrongVersion         // the listener does not speak the hello's version
	WrongService         // the listener runs another service, or could not read the hello
	Unknown              // the listener does not know the id
	Expired              // the listener gave up waiting for the dialer
	Finished             // the listener has all it needs and has closed; its last state follows
	Stale                // a later commit has been seen
)

// A Refusal is the private data of a rejected connection request. Its layout is the same in every
// version.
type Refusal struct {
	Version uint8 // the listener's
	Verdict Verdict
	Reason  string // for people; it is the peer's text, so quote it
}

// Append appends the encoded refusal to b.
func (r Refusal) Append(b []byte) []byte {
	reason := r.Reason
	if len(reason) > MaxReason {
		reason = strings.ToValidUTF8(reason[:MaxReason], "")
	}
	b = append(append(b, magic...), r.Version, byte(r.Verdict), byte(len(reason)))
	return append(b, reason...)
}

// ParseRefusal decodes a refusal, which may be followed by padding.
func ParseRefusal(b []byte) (Refusal, error) {
	if !hasMagic(b) {
		return Refusal{}, ErrNoMagic
	}
	if len(b) < refusalHead || int(b[6]) > min(MaxReason, len(b)-refusalHead) {
		return Refusal{}, malformed("a refusal of %d bytes is cut short", len(b))
	}
	return Refusal{Version: b[4], Verdict: Verdict(b[5]), Reason: string(b[refusalHead:][:b[6]])}, nil
}

// IsProbe reports whether a message of the handshake is a probe: 1 KiB or more of zeros. A dialer may
// send one ahead of its commit, and the listener answers with another.
func IsProbe(b []byte) bool { return len(b) >= 1<<10 && be.Uint64(b) == 0 }

// A Commit is the dialer's first message on a link, a probe apart. It binds the link to a Conn or an RPC client.
type Commit struct {
	ID         [16]byte // random, and the only proof of ownership
	Generation uint64   // rises with each commit for the ID
	Resume     bool     // the listener has confirmed this ID before
	State      []byte   // the service's own
	Direct     bool     // both sides see the same addresses, so no proxy or NAT is between them

	Early   bool // the service's messages follow without waiting for the answer
	Standby bool // the link becomes the standby, in place of any other, and leaves the active one alone
}

// A Beat is a heartbeat message on a standby link.
type Beat struct {
	Kind BeatKind

	// A pong reports these counts of the data bytes on the active link.
	Arrived uint64 // received by the listener, in all
	Pending uint32 // sent by the listener, and not acknowledged
}

// A BeatKind says what a beat means.
type BeatKind uint8

// Kinds of beat. The dialer has one ping unanswered at most, and the listener sends no alarm until its last is acknowledged.
const (
	BeatPing  BeatKind = 'P' // from the dialer
	BeatAck   BeatKind = 'R' // a ping that also acknowledges an alarm
	BeatPong  BeatKind = 'Q' // answers a ping
	BeatAlarm BeatKind = 'W' // from the listener: it has heard nothing for a while, here or on the active link
)

// Append appends the encoded beat to b.
func (t Beat) Append(b []byte) []byte {
	return be.AppendUint32(be.AppendUint64(append(append(b, magic...), byte(t.Kind), 0, 0, 0), t.Arrived), t.Pending)
}

// ParseBeat returns the beat that b is, or the zero Beat.
func ParseBeat(b []byte) Beat {
	if len(b) != beatSize || !hasMagic(b) {
		return Beat{}
	}
	switch k := BeatKind(b[len(magic)]); k {
	case BeatPing, BeatAck, BeatPong, BeatAlarm:
		return Beat{Kind: k, Arrived: be.Uint64(b[8:]), Pending: be.Uint32(b[16:])}
	}
	return Beat{}
}

// Append appends the encoded commit to b.
func (c Commit) Append(b []byte) []byte {
	b = append(append(b, magic...), 'C', flag(c.Resume)|flag(c.Direct)<<1|flag(c.Early)<<2|flag(c.Standby)<<3, 0, 0)
	b = be.AppendUint64(append(b, c.ID[:]...), c.Generation)
	return append(b, c.State...)
}

// ParseCommit decodes a commit.
func ParseCommit(b []byte) (Commit, error) {
	if len(b) < commitHead || !hasMagic(b) || b[4] != 'C' {
		return Commit{}, malformed("the first message, of %d bytes, is not a commit", len(b))
	}
	return Commit{
		ID: [16]byte(b[8:]), Generation: be.Uint64(b[24:]), Resume: b[5]&1 != 0, Direct: b[5]&2 != 0, State: b[commitHead:],
		Early: b[5]&4 != 0, Standby: b[5]&8 != 0,
	}, nil
}

// A Confirm is the listener's first message on a link: its answer to the commit.
type Confirm struct {
	Verdict Verdict
	Body    []byte // the service's state with Accepted and Finished; otherwise a reason in text
}

// Append appends the encoded confirmation to b.
func (c Confirm) Append(b []byte) []byte {
	return append(append(append(b, magic...), 'A', byte(c.Verdict), 0, 0), c.Body...)
}

// ParseConfirm decodes a confirmation.
func ParseConfirm(b []byte) (Confirm, error) {
	if len(b) < confirmHead || !hasMagic(b) || b[4] != 'A' {
		return Confirm{}, malformed("the first message, of %d bytes, does not answer the commit", len(b))
	}
	return Confirm{Verdict: Verdict(b[5]), Body: b[confirmHead:]}, nil
}

func hasMagic(b []byte) bool { return len(b) >= len(magic) && string(b[:len(magic)]) == magic }

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}
