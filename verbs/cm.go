package verbs

import (
	"context"
	"net"
	"net/netip"
	"time"
)

// The most private data that every transport carries. The receiver may see it padded with zeros.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// A Provider is a family of devices with their connection manager. Providers are comparable.
//
// An address is a literal "ip:port", as [netip.AddrPort] prints it; the provider named "mem" takes
// any name instead. To listen, ":port" means every address of both families, and port 0 picks one.
type Provider interface {
	// Name returns the scheme of the provider's URLs: "rdma", "tcp" or "mem".
	Name() string
	// Listen starts to take connection requests. A port or name that is taken gives an error that
	// matches syscall.EADDRINUSE.
	Listen(addr string, opt ListenOptions) (Listener, error)
	// Resolve finds the device and the route to addr, and returns an endpoint ready to Connect.
	// That nobody listens there may be reported here or by Connect.
	Resolve(ctx context.Context, addr string, opt PathOptions) (Endpoint, error)
}

// PathOptions tune one connection. The zero value leaves each choice to the provider, which
// ignores those that mean nothing to it.
type PathOptions struct {
	Source     netip.Addr    // local address to connect from
	Device     string        // name of the device to use
	TOS        uint8         // IP type of service
	AckTimeout time.Duration // wait for an acknowledgement before a retry; rounded up
	// PlainAfter, if not 0, is how long a peer that has taken a TCP connection may be silent before
	// it counts as a plain TCP server.
	PlainAfter time.Duration
}

// ListenOptions tune a [Listener]. The zero value leaves each choice to the provider.
type ListenOptions struct {
	// Path applies to accepted connections. Its Source is ignored; with a Device, requests that
	// arrive on other devices are rejected.
	Path PathOptions
	// Backlog limits the requests that Next has not returned yet, incomplete ones included.
	Backlog int
	// Timeout limits how long a peer may take to state its request.
	Timeout time.Duration
	// BesideTCP says that the caller serves TCP on the same address and port. If that would clash,
	// Listen takes nothing, and fails with an error that matches ErrNeedsOwnPort.
	BesideTCP bool
	// Plain, if not nil, is given the TCP connections that bring no request, where the provider has any.
	Plain PlainTaker
}

// A PlainTaker takes the connections of plain TCP clients that share a listener's port.
type PlainTaker interface {
	// TakePlain takes over conn, from which the client's first byte is still to be read. It does not
	// block, and is not called after the listener's Close has returned.
	TakePlain(conn net.Conn)
}

// A Listener takes connection requests.
type Listener interface {
	// Next waits for a request. The caller owns the endpoint, and accepts or rejects it. An error
	// is final: it matches ErrClosed, or ErrDeviceGone if the caller should close the listener and
	// listen again, because the device is gone or the address has left it.
	Next() (Endpoint, ConnParams, error)
	// Addr returns the bound address: a *net.TCPAddr, unless addresses are names.
	Addr() net.Addr
	// Close frees the address, ends a Next and rejects waiting requests. Endpoints live on.
	Close() error
}

// An Endpoint is one end of one connection, with at most one queue pair. It is not reused.
type Endpoint interface {
	// Device returns the device that the connection runs on.
	Device() Device
	// LocalAddr returns this end's address. It is never nil, but is final only once connected.
	LocalAddr() net.Addr
	// RemoteAddr returns the peer's address. It is never nil.
	RemoteAddr() net.Addr
	// CreateQP creates the endpoint's queue pair, ready for receives to be posted. It lets the
	// peer use RDMA Read and Write on memory that allows them.
	CreateQP(pd PD, cfg QPConfig) (QP, error)
	// Connect asks the peer to accept and returns its parameters, with the QP ready to send. A
	// rejection gives a *RejectError, and no listener an error that matches syscall.ECONNREFUSED.
	// A rejection without data from a listener that is not xprt's may pass for the latter.
	// When ctx ends, the error matches ctx.Err().
	Connect(ctx context.Context, p ConnParams) (ConnParams, error)
	// Accept answers a request, without waiting for the peer. Messages may arrive before it returns.
	// Post no send until the first message has arrived: on iWARP the connecting side must send first.
	Accept(p ConnParams) error
	// Reject refuses a request and gives the peer data to say why.
	Reject(data []byte) error
	// Disconnect tells the peer, without waiting for it. Work in progress may be lost. It may be
	// called in any state, and again; it need not move the QP to the error state.
	Disconnect() error
	// Close frees the endpoint, after its QP. It disconnects, or rejects an unanswered request.
	Close() error
}

// ConnParams are what one side states when it connects or accepts. In the parameters that a
// provider returns, the two depths are already swapped to the local view, and are the most that
// this side may use.
//
// iWARP ignores RNRRetries: a Send that finds no receive ends the connection. Its listener may also
// serve more Reads at a time than the ResponderDepth that it accepted with.
type ConnParams struct {
	Data           []byte // private data; the receiver owns its copy
	InitiatorDepth uint8  // RDMA Reads that this side may have in progress
	ResponderDepth uint8  // RDMA Reads that this side serves at a time; 0 refuses them
	Retries        uint8  // resends after an acknowledgement time-out, 0 to 7; set by the connecting side
	RNRRetries     uint8  // the peer's resends when this side has no receive posted, 0 to 7; 7 is for ever
}
