package transport

import (
	"cmp"
	"log/slog"
	"net/netip"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/verbs"
)

// Config holds the settings of a dialer or a listener. A nil *Config and a zero field mean the default, which suits
// most uses; the fields that programs do set are in the first group. The two ends need not agree. Set fields by name:
// more may be added.
type Config struct {
	// Common settings. Most programs need no others.

	// OnChange, if not nil, is told of changes of state. Calls for one Conn come in order, from a
	// goroutine that holds nothing up; calls for different Conns may overlap. If it falls 1,024
	// changes behind, the oldest are dropped.
	OnChange func(Change)
	// Logger, if not nil, is told of changes of state and of refused peers.
	Logger *slog.Logger
	// ResumeWindow is how long a Conn may be without a link before it ends: 30 s by default.
	ResumeWindow time.Duration
	// MaxMessage is the largest message: up to 1 GiB, and 64 MiB by default. The smaller side's
	// value applies.
	MaxMessage int
	// MaxConns limits a listener's Conns, accepted or waiting: 65,536 by default.
	MaxConns int
	// Plain lets a fleet move to xprt one process at a time. A [Listener] then also accepts plain TCP
	// clients on its port: those that start with anything but xprt's greeting, or are silent for a
	// second. A [Dialer] also reaches plain TCP servers. [Dial] and package rpc ignore it.
	Plain bool

	// Several paths, for hosts with more than one adapter or address.

	// Alternates are further addresses of the same Listener, which a dialer tries in order.
	// With more than one path, it leaves one that goes silent while it has data on it.
	Alternates []string
	// Standby has a dialer keep a second link ready, on another path if there is one. Traffic moves
	// there within milliseconds when the first link fails or goes silent, and returns to the preferred
	// path once that has been steady. It costs each side the buffers of one more link.
	Standby bool
	// Source is the local address to dial from.
	Source netip.Addr
	// Device names the RDMA device to use, such as "mlx5_0". By default the route decides.
	Device string

	// Time-outs.

	// KeepAlive is how long the peer may be silent before it is asked to answer: 10 s by default,
	// or half of a shorter PeerTimeout. A negative value turns keepalives off.
	KeepAlive time.Duration
	// PeerTimeout is how long the peer may be silent before the link is dropped: 20 s by default, or
	// three times a KeepAlive that you set.
	PeerTimeout time.Duration
	// RefusalGrace is how long a dialer's redials may be refused before it takes the server for dead,
	// and the Conn ends. By default that is 250 ms on TCP and 2 s on RDMA alone. Where a proxy or NAT
	// is seen in the path it is the whole ResumeWindow, or 2 s if the proxy accepts and hangs up at
	// once. A value that you set applies to both, on any path, and a negative one means the whole
	// window: use that behind a transparent proxy or balancer.
	RefusalGrace time.Duration
	// HandshakeTimeout limits connecting a link, and again committing to it: 10 s by default.
	HandshakeTimeout time.Duration
	// DrainTimeout limits the wait for a device to give back a failed link's work: 10 s by default.
	DrainTimeout time.Duration

	// A listener's other limits.

	// MaxHandshakes limits a listener's pending handshakes: 4,096 by default.
	MaxHandshakes int
	// MaxAbsentBytes is how much data a listener may hold, for Conns that have no link or wait for
	// Accept, before it refuses new ones: 1 GiB by default.
	MaxAbsentBytes int64

	// Performance. The default sizes adapt to the path, and a size that you set is fixed.

	// Window is how many bytes may be written and not yet read before Write blocks: 4 KiB to
	// 1 GiB. By default it starts at 1 MiB, and grows to fill a path, up to 64 MiB. The smaller
	// side's value applies.
	Window int
	// BufferSize is the payload of one buffer: 1 KiB to 4 MiB. The default is 64 KiB, or 32 KiB on
	// RDMA where ulimit -l is under 256 MiB. A sender never exceeds its peer's size.
	BufferSize int
	// SendDepth is how many sends may be outstanding on a link: 4 to 4096. By default that is 30, which
	// grows to fill a path on the software device. An adapter's send queue cannot grow.
	SendDepth int
	// RecvDepth is how many receive buffers a link has: 4 to 4096. By default it starts with 16,
	// and borrows more to fill a path.
	RecvDepth int
	// Polling says how a goroutine waits for the device. The default is PollAdaptive.
	Polling Polling
	// Sharing says when a listener's links share receive buffers. The default is ShareAuto.
	Sharing Sharing

	// The fabric. Set these if its administrator says so.

	// TOS is the IP type of service, 0 to 255: the DSCP value times four, plus the ECN bits.
	TOS int
	// AckTimeout is how long an RDMA device waits for an acknowledgement before it resends,
	// rounded up to 4.096 µs times a power of two. By default the kernel decides.
	AckTimeout time.Duration
	// Retries is how often the device resends before the link fails: up to 7, the default, or -1 for
	// never. The dialer's value applies.
	Retries int
	// RNRRetries is how often the peer resends when this side has no receive posted, which credits
	// rule out among honest peers: 6 by default, 7 for ever, -1 for never.
	RNRRetries int

	// Tests.

	// Provider stands in for the built-in provider of the same name, for example to inject faults
	// with package verbstest.
	Provider verbs.Provider
}

// Polling says how a goroutine waits for the device. Idle Conns use no CPU with any of them.
type Polling = link.Polling

// Values of [Config].Polling.
const (
	// PollAdaptive spins for some tens of microseconds while that pays, and otherwise sleeps.
	PollAdaptive = link.PollAdaptive
	// PollBusy spins for up to 20 ms before it sleeps: the lowest latency, for a core per waiter.
	PollBusy = link.PollBusy
	// PollEvents never spins.
	PollEvents = link.PollEvents
)

// Sharing says when a listener's links take small buffers from a shared receive queue (SRQ),
// which makes idle Conns cheap, rather than having large ones of their own, which is faster.
type Sharing = link.Sharing

// Values of [Config].Sharing. On a device without SRQs, links never share.
const (
	// ShareAuto shares from the 17th link on, or from the 5th where ulimit -l is under 256 MiB.
	ShareAuto = link.ShareAuto
	// ShareAlways serves every link from the SRQ.
	ShareAlways = link.ShareAlways
	// ShareNever gives every link its own buffers.
	ShareNever = link.ShareNever
)

func (c *Config) resolved() (*resume.Config, error) {
	return resume.Resolve((*resume.Options[Change])(c))
}

// The default BufferSize, and the default where little memory may be pinned.
const (
	defaultPayload   = 64 << 10
	lowMemoryPayload = 32 << 10
)

// service describes a Conn's protocol to package resume.
func service(cfg *resume.Config) resume.Service {
	return resume.Service{ID: codec.ServiceConn, Shape: shape(cfg, defaultPayload), LowMemory: shape(cfg, lowMemoryPayload)}
}

func shape(cfg *resume.Config, payload int) link.Shape {
	// Room for a frame's and a fragment's header, so that a write of BufferSize is one frame.
	size := cmp.Or(cfg.BufferSize, payload) + 2*codec.FrameHeaderSize
	depth := cmp.Or(cfg.RecvDepth, 16)
	return link.Shape{
		RecvDepth: depth, RecvSize: size, RecvBatch: depth / 4,
		SendDepth:     cmp.Or(cfg.SendDepth, 30), // with the sentinel, this fits a device's ring of 32
		SmallSendSize: 512, LargeSendSize: size,
		MaxRecvDepth: cmp.Or(cfg.RecvDepth, resume.MaxDepth), MaxSendDepth: cmp.Or(cfg.SendDepth, resume.MaxDepth),
	}
}

// Capacity returns how many Conns this process could dial over RDMA with cfg under its limit on
// locked memory, or -1 if it has none, and the bytes that each pins. Accepted Conns need no more.
// The rings of the device's queues are counted, at the size that mlx5 gives them.
func Capacity(cfg *Config) (conns int, pinned int64, err error) {
	r, err := cfg.resolved()
	if err != nil {
		return 0, 0, err
	}
	links := r.Links(service(r))
	common, each := links.Pinned()
	limit := mem.Process.Limit()
	if limit == mem.Unlimited {
		return -1, each, nil
	}
	return int(max(0, limit-common) / each), each, nil
}
