package transport

import (
	"context"
	"maps"
	"net"
	"sync"
	"time"

	"github.com/goxprt/xprt/internal/resume"
)

const (
	// plainAfter is how long a server of unknown kind may leave the greeting unanswered.
	plainAfter = time.Second
	// kindMemory is how long a Dialer remembers the kind of a server.
	kindMemory = time.Minute
)

// A Dialer dials for software that takes a function like [net.Dialer.DialContext], such as package
// net/http. The zero Dialer is ready to use. It is safe for concurrent use, and must not be copied.
//
// With [Config].Plain it also reaches plain TCP servers. It first greets a server as xprt. If that one
// answers with something else, hangs up or is silent for a second, it dials again with plain TCP, and
// for the next minute does so at once. So about once a minute, the dials that start before the answer
// is in send a plain server a line of text that it does not know.
type Dialer struct {
	Config *Config

	mu      sync.Mutex
	servers map[string]knownServer // by address
	sweptAt time.Time
	stats   DialerStats
}

// DialerStats counts the connections that a [Dialer] has made.
type DialerStats struct {
	Conns uint64 // to xprt servers
	Plain uint64 // to plain TCP servers
}

// A serverKind says what has a port.
type serverKind uint8

const (
	kindUnknown serverKind = iota
	kindXprt
	kindPlain
)

type knownServer struct {
	kind  serverKind
	until time.Time
}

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
	switch kind := d.kindOf(addr); {
	case !mayBePlain:
	case kind == kindPlain:
		return d.dialPlain(ctx, addr, hostPort, cfg)
	case kind == kindUnknown: // from a server known to be xprt, silence is only a pause
		cfg.PlainAfter = plainAfter
	}
	c, err := dial(ctx, addr, cfg)
	switch {
	case err == nil:
		d.remember(addr, kindXprt)
		d.count(&d.stats.Conns)
		return c, nil
	case mayBePlain && resume.NotXprt(err):
		d.remember(addr, kindPlain)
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
		d.remember(addr, kindUnknown) // it may be restarting as xprt
		return nil, err
	}
	d.count(&d.stats.Plain)
	return c, nil
}

func (d *Dialer) kindOf(addr string) serverKind {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := d.servers[addr]; time.Now().Before(s.until) {
		return s.kind
	}
	return kindUnknown
}

func (d *Dialer) remember(addr string, kind serverKind) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	if d.servers == nil {
		d.servers = make(map[string]knownServer)
	}
	if now.Sub(d.sweptAt) > kindMemory {
		d.sweptAt = now
		maps.DeleteFunc(d.servers, func(_ string, s knownServer) bool { return now.After(s.until) })
	}
	d.servers[addr] = knownServer{kind, now.Add(kindMemory)}
}

func (d *Dialer) count(n *uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	*n++
}

// Stats returns a snapshot of the counters.
func (d *Dialer) Stats() DialerStats {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stats
}
