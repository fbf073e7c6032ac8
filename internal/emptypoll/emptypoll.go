// Package emptypoll lets benchmarks act on the polls that find nothing. It does not wrap posting, and so adds nothing
// to its cost.
package emptypoll

import (
	"context"

	"github.com/goxprt/xprt/verbs"
)

// A Hook follows each poll that has found nothing. It must be comparable, as providers and devices are.
type Hook interface {
	// Empty returns the result that the poll is to have.
	Empty(cq verbs.CQ, wcs []verbs.WC) (int, error)
}

// Wrap returns p with hook on all its completion queues.
func Wrap(p verbs.Provider, hook Hook) verbs.Provider { return provider{p, hook} }

// The first four types only lead to the queue.
type (
	provider struct {
		verbs.Provider
		hook Hook
	}
	listener struct {
		verbs.Listener
		hook Hook
	}
	endpoint struct {
		verbs.Endpoint
		hook Hook
	}
	device struct {
		verbs.Device
		hook Hook
	}
	queue struct {
		verbs.CQ
		hook Hook
	}
)

func (p provider) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := p.Provider.Listen(addr, opt)
	if err != nil {
		return nil, err
	}
	return listener{ln, p.hook}, nil
}

func (p provider) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	e, err := p.Provider.Resolve(ctx, addr, opt)
	if err != nil {
		return nil, err
	}
	return endpoint{e, p.hook}, nil
}

func (l listener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	e, params, err := l.Listener.Next()
	if err != nil {
		return nil, params, err
	}
	return endpoint{e, l.hook}, params, nil
}

func (e endpoint) Device() verbs.Device { return device{e.Endpoint.Device(), e.hook} }

func (e endpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	cfg.CQ = cfg.CQ.(*queue).CQ
	return e.Endpoint.CreateQP(pd, cfg)
}

func (d device) CreateCQ(size int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(size)
	if err != nil {
		return nil, err
	}
	return &queue{cq, d.hook}, nil
}

func (q *queue) Poll(wcs []verbs.WC) (int, error) {
	if n, err := q.CQ.Poll(wcs); n > 0 || err != nil {
		return n, err
	}
	return q.hook.Empty(q.CQ, wcs)
}
