package resume

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// Config has the fields of transport.Config, which documents them and converts to it.
type Config struct {
	Provider   verbs.Provider
	Alternates []string
	Source     netip.Addr
	Device     string
	TOS        int
	AckTimeout time.Duration
	Retries    int
	RNRRetries int

	SendDepth  int
	RecvDepth  int
	BufferSize int
	Window     int
	MaxMessage int
	Polling    link.Polling
	Sharing    link.Sharing

	KeepAlive        time.Duration
	PeerTimeout      time.Duration
	ResumeWindow     time.Duration
	HandshakeTimeout time.Duration
	DrainTimeout     time.Duration

	MaxConns       int
	MaxHandshakes  int
	MaxAbsentBytes int64

	Logger   *slog.Logger
	OnChange func(Change)
}

// Limits that both a Config and a peer are held to.
const (
	MinBufferSize = 1 << 10
	MinWindow     = 4 << 10
	MaxDepth      = 4096

	maxBufferSize = 4 << 20
	maxWindow     = 1 << 30
	maxMessage    = 1 << 30
)

// Resolved checks c, which may be nil, and returns a copy with the defaults filled in. Queue depths
// and the buffer size stay zero if unset: their defaults are the service's.
func (c *Config) Resolved() (*Config, error) {
	var r Config
	if c != nil {
		r = *c
	}
	const forever = time.Duration(1<<63 - 1)
	for _, err := range []error{
		within("TOS", r.TOS, 0, 255),
		within("AckTimeout", r.AckTimeout, time.Microsecond, time.Hour),
		within("Retries", r.Retries, -1, 7),
		within("RNRRetries", r.RNRRetries, -1, 7),
		within("SendDepth", r.SendDepth, 4, MaxDepth),
		within("RecvDepth", r.RecvDepth, 4, MaxDepth),
		within("BufferSize", r.BufferSize, MinBufferSize, maxBufferSize),
		within("Window", r.Window, MinWindow, maxWindow),
		within("MaxMessage", r.MaxMessage, 1, maxMessage),
		within("Polling", r.Polling, 0, link.PollEvents),
		within("Sharing", r.Sharing, 0, link.ShareNever),
		within("KeepAlive", max(r.KeepAlive, 0), time.Millisecond, forever/4),
		within("PeerTimeout", r.PeerTimeout, time.Millisecond, forever),
		within("ResumeWindow", r.ResumeWindow, time.Millisecond, forever),
		within("HandshakeTimeout", r.HandshakeTimeout, time.Millisecond, forever),
		within("DrainTimeout", r.DrainTimeout, time.Millisecond, forever),
		within("MaxConns", r.MaxConns, 1, 1<<30),
		within("MaxHandshakes", r.MaxHandshakes, 1, 1<<30),
		within("MaxAbsentBytes", r.MaxAbsentBytes, 1, 1<<62),
	} {
		if err != nil {
			return nil, err
		}
	}
	r.Alternates = slices.Clone(r.Alternates)
	r.Source = r.Source.Unmap()
	r.Retries = cmp.Or(r.Retries, 7)
	r.RNRRetries = cmp.Or(r.RNRRetries, 6)
	r.Window = cmp.Or(r.Window, 1<<20)
	r.MaxMessage = cmp.Or(r.MaxMessage, 64<<20)
	if r.KeepAlive == 0 {
		r.PeerTimeout = cmp.Or(r.PeerTimeout, 20*time.Second)
		r.KeepAlive = min(10*time.Second, max(time.Millisecond, r.PeerTimeout/2))
	}
	r.PeerTimeout = cmp.Or(r.PeerTimeout, 3*max(r.KeepAlive, time.Millisecond))
	r.ResumeWindow = cmp.Or(r.ResumeWindow, 30*time.Second)
	r.HandshakeTimeout = cmp.Or(r.HandshakeTimeout, 10*time.Second)
	r.DrainTimeout = cmp.Or(r.DrainTimeout, 10*time.Second)
	r.MaxConns = cmp.Or(r.MaxConns, 65536)
	r.MaxHandshakes = cmp.Or(r.MaxHandshakes, 4096)
	r.MaxAbsentBytes = cmp.Or(r.MaxAbsentBytes, 1<<30)
	if r.PeerTimeout <= r.KeepAlive {
		return nil, fmt.Errorf("invalid Config.PeerTimeout %v: make it longer than KeepAlive, %v", r.PeerTimeout, r.KeepAlive)
	}
	return &r, nil
}

func within[T cmp.Ordered](field string, v, lo, hi T) error {
	var zero T
	switch {
	case v == zero:
	case v < lo:
		return fmt.Errorf("invalid Config.%s %v: use at least %v, or 0 for the default", field, v, lo)
	case v > hi:
		return fmt.Errorf("invalid Config.%s %v: use at most %v, or 0 for the default", field, v, hi)
	}
	return nil
}

// fits checks what the user chose against a device. Defaults shrink to fit instead.
func (c *Config) fits(attr verbs.DeviceAttr) error {
	field, depth := "SendDepth", c.SendDepth
	if c.RecvDepth > depth {
		field, depth = "RecvDepth", c.RecvDepth
	}
	if most := link.MaxDepth(attr); depth > most {
		return fmt.Errorf("invalid Config.%s %d: device %s allows at most %d", field, depth, attr.Name, most)
	}
	return nil
}

func (c *Config) path() verbs.PathOptions {
	return verbs.PathOptions{Source: c.Source, Device: c.Device, TOS: uint8(c.TOS), AckTimeout: c.AckTimeout}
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
}

const preambleSize = 8

// Links returns the configuration of the service's links.
func (c *Config) Links(svc Service) link.Config {
	return link.Config{
		Shape: svc.Shape, Lean: svc.Lean, Sharing: c.Sharing, Polling: c.Polling,
		DrainTimeout: c.DrainTimeout, KeepAlive: c.KeepAlive, PeerTimeout: c.PeerTimeout,
	}
}
