package rpc

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/resume"
)

// lookUpEvery is how often a Pool looks a name up, unless a server of that name is out of reach. Package net does not
// tell an answer's time to live.
const lookUpEvery = 5 * time.Second

const memScheme = "mem://"

// A target is one server of a Pool.
type target struct {
	addr string // what to dial
	name string // the host name that it was found by, for TLS; or empty
}

// A poolAddr is one of a Pool's addresses.
type poolAddr struct {
	text          string // the address in canonical form
	scheme, name  string // name is empty unless the host needs looking up
	port, options string
	stale         chan struct{} // asks for a look-up soon

	// Guarded by the Pool's lock.
	stop    context.CancelFunc // nil until the name is followed
	targets []target
	err     error // of the latest look-up
}

func (s *poolAddr) equal(other *poolAddr) bool { return s.text == other.text }

func parsePoolAddrs(addrs []string, cfg *settings) ([]*poolAddr, error) {
	var poolAddrs []*poolAddr
	for _, addr := range addrs {
		s, err := parsePoolAddr(addr, cfg)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(poolAddrs, s.equal) {
			poolAddrs = append(poolAddrs, s)
		}
	}
	return poolAddrs, nil
}

func parsePoolAddr(addr string, cfg *settings) (*poolAddr, error) {
	s, rest := new(poolAddr), strings.TrimSpace(addr)
	if scheme, after, ok := strings.Cut(rest, "://"); ok {
		s.scheme, rest = strings.ToLower(scheme)+"://", after
	}
	if strings.Contains(rest, ",") && s.scheme != memScheme {
		return nil, &net.AddrError{Addr: addr, Err: "it is a list; give each address as a string of its own"}
	}
	if s.scheme != oncScheme {
		if err := resume.CheckAddress(addr, cfg.links.Provider); err != nil {
			return nil, err
		}
	}
	if s.scheme == memScheme {
		s.text = s.scheme + rest
		s.targets = []target{{addr: s.text}}
		return s, nil
	}
	if i := strings.IndexByte(rest, '?'); i >= 0 {
		rest, s.options = rest[:i], rest[i:]
	}
	host, port, err := net.SplitHostPort(strings.TrimSuffix(rest, "/"))
	if err != nil {
		return nil, err
	}
	if n, err := net.LookupPort("tcp", port); err != nil || n == 0 {
		return nil, &net.AddrError{Addr: addr, Err: "invalid port; use 1 to 65535, or the name of a service"}
	}
	s.port = port
	s.text = s.at(host)
	if _, err := netip.ParseAddr(host); err == nil || host == "" {
		s.targets = []target{{addr: s.text}}
	} else {
		s.name, s.stale = host, make(chan struct{}, 1)
	}
	return s, nil
}

// at returns the address with host in it.
func (s *poolAddr) at(host string) string {
	return s.scheme + net.JoinHostPort(host, s.port) + s.options
}

// follow looks a name up until ctx ends. While that fails, the name keeps its servers.
func (p *Pool) follow(ctx context.Context, s *poolAddr) {
	for {
		limit, cancel := withHandshakeTimeout(ctx, p.cfg)
		ips, err := p.lookUp(limit, "ip", s.name)
		cancel()
		if ctx.Err() != nil {
			return
		}
		p.noteLookUp(s, ips, err)
		if !sleep(ctx, maxRedial) {
			return
		}
		if err == nil {
			select {
			case <-time.After(lookUpEvery - maxRedial):
			case <-s.stale:
			case <-ctx.Done():
			}
		}
	}
}

func (p *Pool) noteLookUp(s *poolAddr, ips []net.IP, err error) {
	p.mu.Lock()
	isNews := err != nil && s.err == nil
	if s.err = err; err == nil {
		s.targets = nil
		for _, ip := range ips {
			s.targets = append(s.targets, target{addr: s.at(ip.String()), name: s.name})
		}
		slices.SortFunc(s.targets, func(a, b target) int { return cmp.Compare(a.addr, b.addr) })
	}
	p.reconcileLocked()
	p.mu.Unlock()
	if isNews {
		p.service.warn("xprt: look-up failed", resume.Addr(s.text), err)
	}
}

// refreshLocked has the name of a server that is out of reach looked up soon.
func (p *Pool) refreshLocked(t target) {
	for _, s := range p.poolAddrs {
		if s.name == t.name {
			link.Wake(s.stale)
		}
	}
}
