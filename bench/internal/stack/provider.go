package stack

import (
	"fmt"
	"net/netip"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/emptypoll"
	"github.com/goxprt/xprt/internal/standin"
	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/ibv"
	"github.com/goxprt/xprt/verbs/soft"
)

// Provider returns the provider that the address names.
func (s Spec) Provider() (verbs.Provider, error) {
	switch s.Scheme() {
	case "mem":
		return soft.Mem(), nil
	case "tcp":
		return soft.TCP(), nil
	case "rdma":
		return ibv.Provider(), nil
	}
	return nil, fmt.Errorf("this measurement wraps a provider, so %q must start with rdma://, tcp:// or mem://", s.Addr)
}

// Config returns xprt's settings: the defaults, unless the spec or a path asks for more.
func (s Spec) Config(path *Path) (_ *transport.Config, err error) {
	cfg := &transport.Config{Polling: s.Polling, Sharing: s.Sharing, Standby: s.Standby, Alternates: s.alternates}
	if standin.Running() && s.Scheme() == "rdma" {
		// The stand-in has every address, but the routing table may have none that leads there.
		host, _ := s.Host()
		cfg.Source, _ = netip.ParseAddr(host) // Listen and Dial report a bad address
	}
	if s.fabric != nil {
		cfg.Provider, cfg.OnChange = s.fabric.Provider, s.fabric.OnChange
	}
	if path == nil && !s.CountPolls {
		return cfg, nil
	}
	if cfg.Provider == nil {
		if cfg.Provider, err = s.Provider(); err != nil {
			return nil, err
		}
	}
	if s.CountPolls {
		cfg.Provider = emptypoll.Wrap(cfg.Provider, &emptyPolls)
	}
	if path != nil {
		cfg.Provider = path.over(cfg.Provider)
	}
	return cfg, nil
}

// emptyPolls counts the polls that found nothing, if the spec asks for that. Each is one cgo call on the real provider.
var emptyPolls pollCounter

type pollCounter struct{ atomic.Int64 }

func (c *pollCounter) Empty(verbs.CQ, []verbs.WC) (int, error) {
	c.Inc()
	return 0, nil
}
