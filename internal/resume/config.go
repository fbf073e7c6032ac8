package resume

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/verbs"
)

// Options has the fields of transport.Config, which documents them and converts to it. C is that
// package's Change.
type Options[C ~changeFields] struct {
	OnChange     func(C)
	Logger       *slog.Logger
	ResumeWindow time.Duration
	MaxMessage   int
	MaxConns     int
	Plain        bool

	Alternates []string
	Standby    bool
	Source     netip.Addr
	Device     string

	KeepAlive        time.Duration
	PeerTimeout      time.Duration
	RefusalGrace     time.Duration
	HandshakeTimeout time.Duration
	DrainTimeout     time.Duration

	MaxHandshakes  int
	MaxAbsentBytes int64

	Window     int
	BufferSize int
	SendDepth  int
	RecvDepth  int
	Polling    link.Polling
	Sharing    link.Sharing

	TOS        int
	AckTimeout time.Duration
	Retries    int
	RNRRetries int

	Provider verbs.Provider
}

// A Config is Options that have been checked, with the defaults filled in. Queue depths, the
// buffer size and the window stay zero if unset: their defaults are the service's.
type Config struct {
	Options[Change]

	Sibling Sibling // zero unless the client has several sessions

	// A transport.Dialer sets these for one dial.
	Network    string        // "tcp4" or "tcp6" rules out the other family
	PlainAfter time.Duration // if not 0, a TCP server that is silent for this long is not xprt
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

// Resolve checks o, which may be nil, and fills in the defaults.
func Resolve[C ~changeFields](o *Options[C]) (*Config, error) {
	if o == nil {
		o = new(Options[C])
	}
	if err := o.check(); err != nil {
		return nil, err
	}
	c := &Config{Options: Options[Change]{
		Provider:   o.Provider,
		Alternates: slices.Clone(o.Alternates),
		Standby:    o.Standby,
		Plain:      o.Plain,
		Source:     o.Source.Unmap(),
		Device:     o.Device,
		TOS:        o.TOS,
		AckTimeout: o.AckTimeout,
		Retries:    cmp.Or(o.Retries, 7),
		RNRRetries: cmp.Or(o.RNRRetries, 6),

		SendDepth:  o.SendDepth,
		RecvDepth:  o.RecvDepth,
		BufferSize: o.BufferSize,
		Window:     o.Window,
		MaxMessage: cmp.Or(o.MaxMessage, 64<<20),
		Polling:    o.Polling,
		Sharing:    o.Sharing,

		KeepAlive:        o.KeepAlive,
		PeerTimeout:      cmp.Or(o.PeerTimeout, 3*max(o.KeepAlive, time.Millisecond)),
		ResumeWindow:     cmp.Or(o.ResumeWindow, 30*time.Second),
		RefusalGrace:     o.RefusalGrace,
		HandshakeTimeout: cmp.Or(o.HandshakeTimeout, 10*time.Second),
		DrainTimeout:     cmp.Or(o.DrainTimeout, 10*time.Second),

		MaxConns:       cmp.Or(o.MaxConns, 65536),
		MaxHandshakes:  cmp.Or(o.MaxHandshakes, 4096),
		MaxAbsentBytes: cmp.Or(o.MaxAbsentBytes, 1<<30),

		Logger: o.Logger,
	}}
	if tell := o.OnChange; tell != nil {
		c.OnChange = func(change Change) { tell(C(change)) }
	}
	if c.KeepAlive == 0 {
		c.PeerTimeout = cmp.Or(o.PeerTimeout, 20*time.Second)
		c.KeepAlive = min(10*time.Second, max(time.Millisecond, c.PeerTimeout/2))
	}
	if c.PeerTimeout <= c.KeepAlive {
		return nil, fmt.Errorf("invalid Config.PeerTimeout %v: make it longer than KeepAlive, %v", c.PeerTimeout, c.KeepAlive)
	}
	return c, nil
}

func (o *Options[C]) check() error {
	const forever = time.Duration(1<<63 - 1)
	return cmp.Or(
		within("TOS", o.TOS, 0, 255),
		within("AckTimeout", o.AckTimeout, time.Microsecond, time.Hour),
		within("Retries", o.Retries, -1, 7),
		within("RNRRetries", o.RNRRetries, -1, 7),
		within("SendDepth", o.SendDepth, 4, MaxDepth),
		within("RecvDepth", o.RecvDepth, 4, MaxDepth),
		within("BufferSize", o.BufferSize, MinBufferSize, maxBufferSize),
		within("Window", o.Window, MinWindow, maxWindow),
		within("MaxMessage", o.MaxMessage, 1, maxMessage),
		within("Polling", o.Polling, 0, link.PollEvents),
		within("Sharing", o.Sharing, 0, link.ShareNever),
		within("KeepAlive", max(o.KeepAlive, 0), time.Millisecond, forever/4),
		within("PeerTimeout", o.PeerTimeout, time.Millisecond, forever),
		within("ResumeWindow", o.ResumeWindow, time.Millisecond, forever),
		within("RefusalGrace", max(o.RefusalGrace, 0), time.Millisecond, forever),
		within("HandshakeTimeout", o.HandshakeTimeout, time.Millisecond, forever),
		within("DrainTimeout", o.DrainTimeout, time.Millisecond, forever),
		within("MaxConns", o.MaxConns, 1, 1<<30),
		within("MaxHandshakes", o.MaxHandshakes, 1, 1<<30),
		within("MaxAbsentBytes", o.MaxAbsentBytes, 1, 1<<62),
	)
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

// canReach reports whether ip is of a family that may be dialed from source, which may be unset.
func (c *Config) canReach(source, ip netip.Addr) bool {
	if ip.Is4() {
		return !source.Is6() && c.Network != "tcp6"
	}
	return !source.Is4() && c.Network != "tcp4"
}

func (c *Config) pathOptions() verbs.PathOptions {
	return verbs.PathOptions{Source: c.Source, Device: c.Device, TOS: uint8(c.TOS), AckTimeout: c.AckTimeout}
}

// Links returns the configuration of the service's links.
func (c *Config) Links(svc Service) link.Config {
	return link.Config{
		Shape: svc.Shape, LowMemory: svc.LowMemory, Sharing: c.Sharing, Polling: c.Polling,
		DrainTimeout: c.DrainTimeout, KeepAlive: c.KeepAlive, PeerTimeout: c.PeerTimeout,
	}
}
