package verbstest

import (
	"errors"
	"net"
	"net/netip"
	"strconv"

	"github.com/goxprt/xprt/verbs"
)

// bound returns the address of the rig's listener, on a provider whose addresses are not names.
func (r *rig) bound() netip.AddrPort {
	r.Helper()
	at, err := netip.ParseAddrPort(r.listener().Addr().String())
	r.must(err, "parse the listener's address")
	return at
}

// sibling returns ip if it is of the family asked for, or else such an address of its interface.
func sibling(ip netip.Addr, v6 bool) netip.Addr {
	if ip.Is6() == v6 {
		return ip
	}
	interfaces, _ := net.Interfaces() // without them there is no sibling
	for _, ifi := range interfaces {
		addrs, _ := ifi.Addrs()
		own, other := false, netip.Addr{}
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			switch each := prefix.Addr(); {
			case err != nil:
			case each == ip:
				own = true
			case each.Is6() == v6 && !each.IsLinkLocalUnicast() && !other.IsValid():
				other = each
			}
		}
		if own {
			return other
		}
	}
	return netip.Addr{}
}

func checkWildcard(r *rig) {
	for name, v6 := range map[string]bool{"IPv4": false, "IPv6": true} {
		r.sub(name, func(r *rig) {
			ip := sibling(r.bound().Addr(), v6)
			if !ip.IsValid() {
				r.lacks("an " + name + " address")
			}
			r.release(r.ln)
			r.ln, r.listen = nil, ":0"
			r.target = netip.AddrPortFrom(ip, r.bound().Port()).String()
			c, s := r.pair(shape{}, shape{})
			s.tell(c, 0)
			if got := s.ep.LocalAddr().String(); got != r.target {
				r.Errorf("dialed %s, but the accepted endpoint is at %s", r.target, got)
			}
		})
	}
}

// Beside a TCP listener, a provider either works or asks for a port of its own.
func checkBesideTCP(r *rig) {
	for _, name := range []string{"Address", "Wildcard"} {
		r.sub(name, func(r *rig) {
			ip := r.bound().Addr()
			r.release(r.ln)
			host := ip.String()
			if name == "Wildcard" {
				host = ""
			}
			tcp, err := new(net.ListenConfig).Listen(r.ctx, "tcp", net.JoinHostPort(host, "0"))
			if err != nil {
				r.lacks("an address that TCP can use: " + err.Error())
			}
			r.own(rankListener, tcp)
			port := tcp.Addr().(*net.TCPAddr).Port
			r.listen = net.JoinHostPort(host, strconv.Itoa(port))
			r.target = netip.AddrPortFrom(ip, uint16(port)).String()

			r.ln, err = r.p.Listen(r.listen, verbs.ListenOptions{BesideTCP: true})
			if errors.Is(err, verbs.ErrNeedsOwnPort) {
				r.release(tcp)
				r.ln = nil // the refusal took nothing, so the pair can listen there
			} else {
				r.must(err, "listen beside TCP")
				r.own(rankListener, r.ln)
			}
			r.pair(shape{}, shape{})
		})
	}
}
