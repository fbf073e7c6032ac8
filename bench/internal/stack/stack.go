// Package stack puts xprt and its peers behind one interface, so that each is measured by the same
// code, and runs their servers in this process, in a child or on another host.
package stack

import (
	"context"
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/bench/internal/check"
	"github.com/goxprt/xprt/bench/internal/fabric"
	"github.com/goxprt/xprt/transport"
)

// MaxSize is the largest request or reply.
const MaxSize = 16 << 20

// SmallSize is the size of the request or the reply when only the other one is measured.
const SmallSize = 8

// A Stack is a way to make calls.
type Stack struct {
	Name string
	// RPC says that it frames calls itself. Otherwise it is a byte stream, and its clients are
	// Streams.
	RPC bool
	// Shared says that concurrent callers do best on one client. Otherwise each has its own.
	Shared bool
	// Resumes says that a link failure must cost no call. Otherwise a call may fail, and the next
	// connects again.
	Resumes bool
	// TLS says that it heeds Spec.TLS.
	TLS bool

	Listen func(Spec, Handler) (Server, error)
	// Dial connects to a Server's URL. The path may be nil.
	Dial func(ctx context.Context, url string, spec Spec, path *Path) (Client, error)
	// Alloc, if not nil, makes the buffers that the stack moves fastest. The Closer may be nil.
	Alloc func(size int) ([]byte, io.Closer, error)
}

// Builtin returns the stacks that need no other module.
func Builtin() []Stack { return []Stack{Conn(), TCP(), RPC(), NetRPC()} }

// A Service is what a server does with its input.
type Service uint8

// These are the services. Sink and CopyBack are for byte streams.
const (
	Echo     Service = iota // answer each request with itself
	Fixed                   // answer each with Spec.Reply bytes
	Checked                 // echo, and enter each in a check.Ledger
	Sink                    // discard; when a read ends in Mark, answer with the count so far
	CopyBack                // copy back with io.Copy, which on a Conn holds no buffer while idle
)

// Mark asks a Sink how many bytes it has read. The answer is 8 bytes, little-endian.
const Mark = 0xff

// A Spec describes a server and its clients.
type Spec struct {
	Stack string
	// Addr is as for transport.Listen. The other stacks use TCP on its host.
	Addr string
	// Port is where the other stacks listen, or 0 for a free port.
	Port    int
	Service Service
	// Size is the size of a request.
	Size int
	// Reply is the size of a reply.
	Reply int

	Polling    transport.Polling
	Sharing    transport.Sharing
	CountPolls bool // count the provider's empty polls
	Standby    bool
	// Links is the number of links of an RPC client.
	Links int
	Keep  bool      // xprt-rpc's handler does not call Release
	TLS   *Identity // nil for no encryption

	// These are the clients' alone, and do not travel to a Host.
	fabric     *fabric.Fabric
	alternates []string
}

// Scheme returns the provider that the address names, or "" if it leaves the choice open.
func (s Spec) Scheme() string {
	if scheme, _, ok := strings.Cut(s.Addr, "://"); ok {
		return strings.ToLower(scheme)
	}
	return ""
}

// Host returns the address's host, or loopback for mem://.
func (s Spec) Host() (string, error) {
	if s.Scheme() == "mem" {
		return "127.0.0.1", nil
	}
	host, _, err := net.SplitHostPort(s.Addr[strings.LastIndexByte(s.Addr, '/')+1:])
	return host, err
}

// At returns s with a server of any stack at the given port. The address must have a host.
func (s Spec) At(port int) Spec {
	s.Addr = s.Addr[:strings.LastIndexByte(s.Addr, ':')+1] + strconv.Itoa(port)
	s.Port = port
	return s
}

// Over returns s for clients that dial the first of a fabric's routes, and have the rest as alternates.
func (s Spec) Over(f *fabric.Fabric, routes []string) Spec {
	s.fabric, s.alternates = f, routes[1:]
	return s
}

// ListenTCP listens for a peer.
func (s Spec) ListenTCP() (net.Listener, error) {
	host, err := s.Host()
	if err != nil {
		return nil, err
	}
	return net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(s.Port)))
}

// A Handler returns the reply to a request: the request itself, or bytes that never change.
type Handler func(request []byte) []byte

// A Server serves a Handler.
type Server interface {
	URL() string
	Counters() Counters
	// Close ends the server and its connections.
	Close() error
}

// A Client is a connection to a Server.
type Client interface {
	// Call returns the reply to a request, in buf if it likes. buf has the reply's size.
	Call(request, buf []byte) ([]byte, error)
	// Break kills the link, as a failure would.
	Break()
	Counters() Counters
	// Close also ends the calls in progress.
	Close() error
}

// A Stream is the Client of a byte stream.
type Stream interface {
	Client
	Conn() net.Conn
}

// A Multipath is the Client of a stack that resumes.
type Multipath interface {
	Paths() []transport.PathStats
}

// Counters are a client's or a server's own statistics.
type Counters struct {
	Provider      string        `json:"provider"`
	Reconnects    uint64        `json:"reconnects"`
	DialAttempts  uint64        `json:"dial_attempts"`
	ReplayedBytes uint64        `json:"replayed_bytes"`
	Resends       uint64        `json:"resends"`
	DrainTime     time.Duration `json:"drain_time_ns"`
	DrainTimeouts uint64        `json:"drain_timeouts"`
}

// Plus returns the sum of c and o.
func (c Counters) Plus(o Counters) Counters {
	return Counters{
		max(c.Provider, o.Provider), c.Reconnects + o.Reconnects, c.DialAttempts + o.DialAttempts,
		c.ReplayedBytes + o.ReplayedBytes, c.Resends + o.Resends,
		c.DrainTime + o.DrainTime, c.DrainTimeouts + o.DrainTimeouts,
	}
}

// Handler returns what a server of s runs. Only the Checked service needs a ledger.
func (s Spec) Handler(ledger *check.Ledger) Handler {
	switch s.Service {
	case Fixed:
		reply := Payload(s.Reply)
		return func([]byte) []byte { return reply }
	case Checked:
		return func(request []byte) []byte {
			ledger.See(request)
			return request
		}
	}
	return func(request []byte) []byte { return request }
}

// Payload returns n bytes, none of them Mark, in pages that have been written to.
func Payload(n int) []byte {
	p := make([]byte, n)
	const period = 251
	for i := range min(n, period) {
		p[i] = byte(i)
	}
	for filled := period; filled < n; filled *= 2 {
		copy(p[filled:], p[:filled])
	}
	return p
}
