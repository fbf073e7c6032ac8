package transport

import (
	"context"
	"net"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/resume"
)

// plainAfter is how long a server of unknown kind may leave the greeting unanswered.
const plainAfter = time.Second

// A Dialer dials for software that takes a function like [net.Dialer.DialContext], such as package
// net/http. The zero Dialer is ready to use. It is safe for concurrent use, and must not be copied.
//
// With [Config].Plain it also reaches plain TCP servers. It first greets a server as xprt. If that one
// answers with something else, hangs up or is silent for a second, it dials again with plain TCP, and
// for the next minute does so at once. So about once a minute, the dials that start before the answer
// is in send a plain server a line of text that it does not know.
type Dialer struct {
	Config *Config

	servers      resume.Recent[string, serverKind] // by address
	conns, plain atomic.Uint64
}

// DialerStats counts the connections that a [Dialer] has made.
type DialerStats struct {
	Conns uint64 // to xprt servers
	Plain uint64 // to plain TCP servers
}

// A serverKind says what kind of server was last found at an address.
type serverKind uint8

const (
	kindUnknown serverKind = iota
	kindXprt
	kindPlain
)

// DialContext connects to addr, which is written as for [Dial]. The network is "tcp" or "xprt", which
// mean the same, or "tcp4" or "tcp6" for one family of addresses. The result is a *[Conn], or a
// *[net.TCPConn] to a plain server.
func (d *Dialer) DialContext(ctx context.Context, network, addr string) (net.Conn, error) {
	cfg, err := d.Config.resolved()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	switch network {
	case "tcp", resume.Network:
		cfg.Network = "tcp"
	case "tcp4", "tcp6":
		cfg.Network = network
	default:
		return nil, resume.OpError("dial", addr, net.UnknownNetworkError(network+`; use "tcp"`))
	}
	hostPort, mayBePlain := resume.PlainAddress(addr)
	mayBePlain = mayBePlain && cfg.Plain
	switch kind := d.servers.Get(addr, time.Now()); {
	case !mayBePlain:
	case kind == kindPlain:
		return d.dialPlain(ctx, addr, hostPort, cfg)
	case kind == kindUnknown: // from a server known to be xprt, silence is only a pause
		cfg.PlainAfter = plainAfter
	}
	c, err := dial(ctx, addr, cfg, service(cfg))
	switch {
	case err == nil:
		d.servers.Put(addr, kindXprt, time.Now())
		d.conns.Inc()
		return c, nil
	case mayBePlain && resume.NotXprt(err):
		d.servers.Put(addr, kindPlain, time.Now())
		return d.dialPlain(ctx, addr, hostPort, cfg)
	}
	return nil, err
}

func (d *Dialer) dialPlain(ctx context.Context, addr, hostPort string, cfg *resume.Config) (net.Conn, error) {
	plain := net.Dialer{Timeout: cfg.HandshakeTimeout}
	if cfg.Source.IsValid() {
		plain.LocalAddr = &net.TCPAddr{IP: cfg.Source.AsSlice(), Zone: cfg.Source.Zone()}
	}
	c, err := plain.DialContext(ctx, cfg.Network, hostPort)
	if err != nil {
		d.servers.Put(addr, kindUnknown, time.Now()) // it may be restarting as xprt
		return nil, err
	}
	d.plain.Inc()
	return c, nil
}

// Stats returns a snapshot of the counters.
func (d *Dialer) Stats() DialerStats {
	return DialerStats{Conns: d.conns.Load(), Plain: d.plain.Load()}
}

// Dial connects to a [Listener]. Like [net.Dial] it fails if nobody listens; only a Conn that is
// established tries again. ctx covers the dial alone. See the package's comment for addresses.
func Dial(ctx context.Context, addr string, cfg *Config) (*Conn, error) {
	r, err := cfg.resolved()
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return dial(ctx, addr, r, service(r))
}

func dial(ctx context.Context, addr string, cfg *resume.Config, svc resume.Service) (*Conn, error) {
	var c *Conn
	err := resume.Dial(ctx, addr, cfg, svc, func(s *resume.Session) resume.Protocol {
		c = &Conn{session: s, cfg: cfg}
		return (*protocol)(c)
	})
	if err != nil {
		return nil, resume.OpError("dial", addr, err)
	}
	return c, nil
}
