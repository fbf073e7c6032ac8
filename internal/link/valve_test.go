package link

import (
	"context"
	"slices"
	"sync"

	"github.com/goxprt/xprt/internal/epoch"
	"github.com/goxprt/xprt/verbs"
)

// A valve makes a device slow in a chosen way: while it is shut, the chosen completions and Last
// WQE Reached have not happened yet. Opening it raises no notification, as on some real devices.
type valve struct {
	verbs.Provider

	mu        sync.Mutex
	hide      func(verbs.WC) bool // nil while open
	events    []func()
	afterPoll func() // runs once, when the next poll has its result
	held      map[*valveCQ][]verbs.WC
	shown     []verbs.WC
}

func (v *valve) shut(hide func(verbs.WC) bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.hide = hide
}

func (v *valve) open() {
	v.mu.Lock()
	events := v.events
	v.hide, v.events = nil, nil
	v.mu.Unlock()
	for _, raise := range events {
		raise()
	}
}

func (v *valve) openAfterNextPoll() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.afterPoll = v.open
}

// purge drops what is held, as a device that purges on destroy would.
func (v *valve) purge() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.held = nil
}

func (v *valve) shownOf(qp uint32) []verbs.WC {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(v.shown), func(wc verbs.WC) bool { return wc.QP != qp })
}

// failedShared counts the SRQ receives that completed with an error.
func (v *valve) failedShared() (n int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, wc := range v.shown {
		if kind, _, _ := epoch.Split(wc.ID); kind == epoch.SharedRecv && wc.Status != verbs.StatusOK {
			n++
		}
	}
	return n
}

func (v *valve) Resolve(ctx context.Context, addr string, opt verbs.PathOptions) (verbs.Endpoint, error) {
	ep, err := v.Provider.Resolve(ctx, addr, opt)
	return valveEndpoint{ep, v}, err
}

func (v *valve) Listen(addr string, opt verbs.ListenOptions) (verbs.Listener, error) {
	ln, err := v.Provider.Listen(addr, opt)
	return valveListener{ln, v}, err
}

type valveListener struct {
	verbs.Listener
	v *valve
}

func (l valveListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	ep, p, err := l.Listener.Next()
	return valveEndpoint{ep, l.v}, p, err
}

type valveEndpoint struct {
	verbs.Endpoint
	v *valve
}

func (e valveEndpoint) Device() verbs.Device { return valveDevice{e.Endpoint.Device(), e.v} }

func (e valveEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	raise := cfg.OnEvent
	cfg.CQ = cfg.CQ.(*valveCQ).CQ
	cfg.OnEvent = func(ev verbs.Event) {
		e.v.mu.Lock()
		hold := e.v.hide != nil && ev == verbs.EventLastWQE
		if hold {
			e.v.events = append(e.v.events, func() { raise(ev) })
		}
		e.v.mu.Unlock()
		if !hold {
			raise(ev)
		}
	}
	return e.Endpoint.CreateQP(pd, cfg)
}

type valveDevice struct {
	verbs.Device
	v *valve
}

func (d valveDevice) CreateCQ(size int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(size)
	return &valveCQ{cq, d.v}, err
}

type valveCQ struct {
	verbs.CQ
	v *valve
}

func (cq *valveCQ) Poll(wcs []verbs.WC) (n int, err error) {
	v := cq.v
	v.mu.Lock()
	held := v.held[cq]
	v.mu.Unlock()
	for n = len(wcs); n == len(wcs) && err == nil; {
		n, err = cq.CQ.Poll(wcs)
		held = append(held, wcs[:n]...)
	}

	v.mu.Lock()
	n = 0
	if v.held == nil {
		v.held = map[*valveCQ][]verbs.WC{}
	}
	v.held[cq] = slices.DeleteFunc(held, func(wc verbs.WC) bool {
		if n == len(wcs) || v.hide != nil && v.hide(wc) {
			return false
		}
		wcs[n] = wc
		n++
		return true
	})
	v.shown = append(v.shown, wcs[:n]...)
	after := v.afterPoll
	v.afterPoll = nil
	v.mu.Unlock()
	if after != nil {
		after()
	}
	return n, err
}

// A watchedEndpoint makes the QP that a link itself holds.
type watchedEndpoint struct {
	verbs.Endpoint
	p *peer
}

func (e watchedEndpoint) CreateQP(pd verbs.PD, cfg verbs.QPConfig) (verbs.QP, error) {
	qp, err := e.Endpoint.CreateQP(pd, cfg)
	if err != nil {
		return nil, err
	}
	if d, ok := qp.(verbs.Drainer); ok {
		return struct {
			watchedQP
			verbs.Drainer
		}{watchedQP{qp, e.p}, d}, nil
	}
	return watchedQP{qp, e.p}, nil
}

type watchedQP struct {
	verbs.QP
	p *peer
}

// InError is the state query that package verbs leaves out. Only a mutant calls it.
func (q watchedQP) InError() bool { return q.p.inError.Load() }

func (q watchedQP) SetError() error {
	defer q.p.inError.Store(true)
	return q.QP.SetError()
}

func (q watchedQP) Close() error {
	err := q.QP.Close()
	if err == nil && q.p.afterClose != nil {
		q.p.afterClose()
	}
	return err
}
