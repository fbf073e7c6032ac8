package resume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
)

const (
	schemeRDMA = "rdma"
	schemeTCP  = "tcp"
	schemeMem  = "mem"
)

// An address is what the user typed, parsed.
type address struct {
	scheme     string           // empty for a plain host:port
	providers  []verbs.Provider // in order of preference
	host, port string           // the host is the whole name on mem://
	route      route
	afterRDMA  bool   // this address or a better one offers RDMA
	known      []path // what a dialer last resolved it to
}

// A path is a provider and an address on it, to connect to or listen at.
type path struct {
	provider verbs.Provider
	addr     string
	fallback bool // TCP, where RDMA is preferred
	route
}

// A route is the part of an address that says how to get there, and not where to.
type route struct {
	order  int        // of the address among the dialer's
	source netip.Addr // these two replace the Config's, if they are set
	device string
}

func (p path) String() string {
	var options []string
	if p.source.IsValid() {
		options = append(options, "source="+p.source.String())
	}
	if p.device != "" {
		options = append(options, "device="+p.device)
	}
	return strings.TrimSuffix(p.provider.Name()+"://"+p.addr+"?"+strings.Join(options, "&"), "?")
}

func (p path) onTCP() bool { return p.provider.Name() == schemeTCP }

// parseAddresses parses the addresses of one listener, best first. A provider from the Config stands
// in for the built-in one of its name.
func parseAddresses(custom verbs.Provider, texts ...string) ([]address, error) {
	var addrs []address
	used, rdma := custom == nil, false
	for i, text := range texts {
		a, err := parseAddress(text, custom)
		if err != nil {
			return nil, err
		}
		used = used || slices.Contains(a.providers, custom)
		rdma = rdma || a.providers[0].Name() == schemeRDMA
		a.afterRDMA, a.route.order = rdma, i
		addrs = append(addrs, a)
	}
	if !used {
		return nil, fmt.Errorf("invalid Config.Provider: it serves %s:// addresses, and %q is not one", custom.Name(), texts[0])
	}
	return addrs, nil
}

func parseAddress(text string, custom verbs.Provider) (address, error) {
	bad := func(why string) (address, error) {
		return address{}, &net.AddrError{
			Addr: text, Err: why + `; write "host:port", "rdma://host:port", "tcp://host:port" or "mem://name"`,
		}
	}
	var a address
	rest, names := strings.TrimSpace(text), []string{schemeRDMA, schemeTCP}
	if scheme, after, ok := strings.Cut(rest, "://"); ok {
		a.scheme, rest = strings.ToLower(scheme), after
		names = []string{a.scheme}
	}
	for _, name := range names {
		p := providerNamed(name, custom)
		if p == nil {
			return bad(fmt.Sprintf("unknown scheme %q", name))
		}
		a.providers = append(a.providers, p)
	}
	if a.scheme == schemeMem {
		a.host = rest
		if rest == "" {
			return bad("missing name")
		}
		return a, nil
	}
	rest, options, _ := strings.Cut(rest, "?")
	err := a.route.parse(options)
	if err != nil {
		return address{}, &net.AddrError{Addr: text, Err: err.Error()}
	}
	a.host, a.port, err = net.SplitHostPort(strings.TrimSuffix(rest, "/"))
	if syntax, ok := errors.AsType[*net.AddrError](err); ok {
		return bad(syntax.Err)
	}
	return a, err
}

// parse reads what follows the "?" of an address.
func (r *route) parse(options string) (err error) {
	for option := range strings.FieldsFuncSeq(options, func(c rune) bool { return c == '&' }) {
		switch key, value, _ := strings.Cut(option, "="); {
		case key == "source":
			r.source, err = netip.ParseAddr(strings.Trim(value, "[]"))
			if err != nil {
				return fmt.Errorf("the source %q is not an IP address", value)
			}
			r.source = r.source.Unmap()
		case key == "device" && value != "":
			r.device = value
		default:
			return fmt.Errorf(`unknown option %q; write "?source=IP", "?device=NAME" or both, joined by "&"`, option)
		}
	}
	return nil
}

func providerNamed(name string, custom verbs.Provider) verbs.Provider {
	switch {
	case custom != nil && custom.Name() == name:
		return custom
	case name == schemeRDMA:
		return ibv.Provider()
	case name == schemeTCP:
		return soft.TCP()
	case name == schemeMem:
		return soft.Mem()
	}
	return nil
}

// PlainAddress returns text as package net would dial it, or false if it rules out TCP.
func PlainAddress(text string) (hostPort string, ok bool) {
	a, err := parseAddress(text, nil)
	return net.JoinHostPort(a.host, a.port), err == nil && a.offersTCP()
}

// CheckAddress returns what [Dial] would find wrong with the form of an address. The provider may be nil.
func CheckAddress(text string, custom verbs.Provider) error {
	_, err := parseAddresses(custom, text)
	return err
}

// Host returns the host of an address, which on mem:// is its name. The provider may be nil.
func Host(text string, custom verbs.Provider) string {
	a, _ := parseAddress(text, custom) // a malformed one has none
	return a.host
}

func (a address) offersTCP() bool { return a.scheme == "" || a.scheme == schemeTCP }

// needsResolver reports whether it takes more than a's text to tell what it stands for now.
func (a address) needsResolver() bool {
	if a.scheme == schemeMem {
		return false
	}
	ip, badHost := netip.ParseAddr(a.host)
	_, badPort := strconv.Atoi(a.port)
	return badHost != nil || ip.IsUnspecified() || badPort != nil && a.known == nil
}

// resolve looks addrs up, each within limit unless that is 0, and returns the paths known for them. A resolver is
// likely to be silent in an outage. It gets only part of the time if there is something else to try: another address,
// or what this one resolved to before.
func resolve(ctx context.Context, addrs []address, cfg *Config, limit time.Duration) (paths []path, errs []error) {
	for i := range addrs {
		a := &addrs[i]
		each := cfg.HandshakeTimeout
		if len(addrs) > 1 || a.known != nil {
			each /= time.Duration(2 * len(addrs))
		}
		if err := a.refresh(ctx, cfg, min(each, cmp.Or(limit, each))); err != nil {
			errs = append(errs, err)
		}
		paths = append(paths, a.known...)
	}
	return paths, errs
}

func (a *address) refresh(ctx context.Context, cfg *Config, limit time.Duration) error {
	if a.known != nil && !a.needsResolver() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	paths, err := a.paths(ctx, cfg)
	if err == nil {
		a.known = paths
	}
	return err
}

// lookup resolves the host and the port. An empty host has no addresses.
func (a address) lookup(ctx context.Context) ([]netip.Addr, uint16, error) {
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", a.port)
	if err != nil || a.host == "" {
		return nil, uint16(port), err
	}
	if ip, err := netip.ParseAddr(a.host); err == nil {
		return []netip.Addr{ip.Unmap()}, uint16(port), nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", a.host)
	for i := range ips {
		ips[i] = ips[i].Unmap()
	}
	return ips, uint16(port), err
}

// paths resolves a for a dial.
func (a address) paths(ctx context.Context, cfg *Config) ([]path, error) {
	if a.scheme == schemeMem {
		return []path{{provider: a.providers[0], addr: a.host, route: a.route}}, nil
	}
	ips, port, err := a.lookup(ctx)
	if err != nil {
		return nil, err
	}
	if port == 0 {
		return nil, &net.AddrError{Addr: net.JoinHostPort(a.host, a.port), Err: "cannot dial port 0; use the listener's URL"}
	}
	var paths []path
	source := cmp.Or(a.route.source, cfg.Source)
	for _, p := range a.providers {
		fallback := a.afterRDMA && p.Name() == schemeTCP
		hosts := ips
		if len(ips) == 0 || ips[0].IsUnspecified() {
			hosts = thisHost(p)
		}
		for _, ip := range hosts {
			if cfg.canReach(source, ip) {
				paths = append(paths, path{provider: p, addr: netip.AddrPortFrom(ip, port).String(), fallback: fallback, route: a.route})
			}
		}
	}
	switch {
	case len(paths) > 0:
		return paths, nil
	case source.IsValid():
		return nil, fmt.Errorf("invalid Config.Source %v: %q has no address of that family", source, a.host)
	}
	return nil, &net.AddrError{Addr: a.host, Err: "no address for the network " + cfg.Network}
}

// thisHost returns what an empty or unspecified host means to a dialer. RDMA devices do not serve
// loopback addresses, so for them it is the addresses of the interfaces.
func thisHost(p verbs.Provider) []netip.Addr {
	var ips []netip.Addr
	if p == ibv.Provider() {
		addrs, _ := net.InterfaceAddrs() // without them, loopback gives the error
		for _, addr := range addrs {
			if prefix, err := netip.ParsePrefix(addr.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				ips = append(ips, prefix.Addr())
			}
		}
	}
	if len(ips) == 0 {
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}
	}
	return ips
}

// local resolves a for a listener, preferring IPv4 as package net does.
func (a address) local(ctx context.Context) (resolved address, port uint16, err error) {
	if a.scheme == schemeMem {
		return a, 0, nil
	}
	ips, port, err := a.lookup(ctx)
	if len(ips) > 0 {
		a.host = ips[max(0, slices.IndexFunc(ips, netip.Addr.Is4))].String()
	}
	return a, port, err
}
