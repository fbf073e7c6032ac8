package stack

import (
	"context"
	"fmt"
	"net/netip"

	"go.uber.org/atomic"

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
		cfg.Provider = countedProvider{cfg.Provider}
	}
	if path != nil {
		cfg.Provider = path.over(cfg.Provider)
	}
	return cfg, nil
}

// emptyPolls counts the polls, of counted providers, that found nothing. Each is one cgo call on
// the real provider. The types below only lead to the CQ; posting is not wrapped.
var emptyPolls atomic.Int64

type (
	countedProvider struct{ verbs.Provider }
	countedListener struct{ verbs.Listener }
	countedEndpoint struct{ verbs.Endpoint }
	countedDevice   struct{ verbs.Device }
	countedCQ       struct{ verbs.CQ }
)

func (p countedProvider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := p.Provider.Listen(addr, opt)
	if err != nil {
		return nil, err
	}
	return countedListener{ln}, nil
}

func (p countedProvider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	return countedEndpoint{e}, nil
}

func (l countedListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	e, params, err := l.Listener.Next()
	if err != nil {
		return nil, params, err
	}
	return countedEndpoint{e}, params, nil
}

func (e countedEndpoint) Device() verbs.Device { return countedDevice{e.Endpoint.Device()} }

func (e countedEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	cfg.CQ = cfg.CQ.(countedCQ).CQ
	return e.Endpoint.CreateQP(pd, cfg)
}

func (d countedDevice) CreateCQ(size int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(size)
	if err != nil {
		return nil, err
	}
	return countedCQ{cq}, nil
}

func (c countedCQ) Poll(wcs []verbs.WC) (int, error) {
	n, err := c.CQ.Poll(wcs)
	if n == 0 {
		emptyPolls.Inc()
	}
	return n, err
}
