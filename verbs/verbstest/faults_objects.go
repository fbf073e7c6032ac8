package verbstest

import (
	"cmp"
	"context"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/verbs"
)

type faultEndpoint struct {
	verbs.Endpoint
	injector
	direction direction // of what it sends
	path      atomic.Pointer[Path]
	connected atomic.Bool
}

func newFaultEndpoint(s injector, inner verbs.Endpoint, p *Path, d direction) *faultEndpoint {
	e := &faultEndpoint{Endpoint: inner, injector: s, direction: d}
	e.path.Store(p)
	return e
}

func (e *faultEndpoint) Device() verbs.Device { return faultDevice{e.Endpoint.Device(), e.injector} }

func (e *faultEndpoint) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	if err := e.call(Call{Name: "Endpoint.Connect"}); err != nil {
		return verbs.ConnParams{}, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(e.gen.ctx, cancel)()
	p, err := e.connect(ctx, p)
	if e.gen.gone.Load() {
		err = errRemoved
	}
	if err != nil {
		return verbs.ConnParams{}, err
	}
	e.connected.Store(true)
	return p, nil
}

func (e *faultEndpoint) connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	path := e.path.Load()
	if err := e.f.connects.wait(ctx); err != nil {
		return p, err
	}
	if err := path.cross(ctx); err != nil {
		return p, err
	}
	p, err := e.Endpoint.Connect(ctx, p)
	if err == nil {
		e.f.mu.Lock()
		if peer := e.f.accepted[e.LocalAddr().String()]; peer != nil {
			peer.path.Store(path)
		}
		e.f.mu.Unlock()
	}
	return p, cmp.Or(path.cross(ctx), err)
}

func (e *faultEndpoint) Accept(p verbs.ConnParams) error {
	if err := e.call(Call{Name: "Endpoint.Accept"}); err != nil {
		return err
	}
	// This is set first, because the peer may be connected, and call KillLinks, before Accept returns.
	e.connected.Store(true)
	e.f.mu.Lock()
	e.f.accepted[e.RemoteAddr().String()] = e
	e.f.mu.Unlock()
	return e.Endpoint.Accept(p)
}

func (e *faultEndpoint) Reject(data []byte) error {
	if err := e.call(Call{Name: "Endpoint.Reject"}); err != nil {
		return err
	}
	return e.Endpoint.Reject(data)
}

func (e *faultEndpoint) Disconnect() error {
	if err := e.call(Call{Name: "Endpoint.Disconnect"}); err != nil {
		return err
	}
	return e.Endpoint.Disconnect()
}

func (e *faultEndpoint) Close() error {
	e.f.mu.Lock()
	if addr := e.RemoteAddr().String(); e.f.accepted[addr] == e {
		delete(e.f.accepted, addr)
	}
	e.f.mu.Unlock()
	return e.closing("Endpoint.Close", e.Endpoint.Close)
}

// A faultDevice is a value, equal to another for the same device in the same generation.
type faultDevice struct {
	verbs.Device
	injector
}

func (d faultDevice) AllocPD() (verbs.PD, error) {
	if err := d.call(Call{Name: "Device.AllocPD"}); err != nil {
		return nil, err
	}
	inner, err := d.Device.AllocPD()
	if err != nil {
		return nil, err
	}
	pd := &faultPD{inner, d.injector}
	if _, ok := inner.(verbs.WindowAllocator); ok {
		return faultWindowPD{pd}, nil
	}
	return pd, nil
}

func (d faultDevice) CreateCQ(size int) (verbs.CQ, error) {
	if err := d.call(Call{Name: "Device.CreateCQ"}); err != nil {
		return nil, err
	}
	inner, err := d.Device.CreateCQ(size)
	if err != nil {
		return nil, err
	}
	return newFaultCQ(d.injector, inner), nil
}

type faultPD struct {
	inner verbs.PD
	injector
}

func (pd *faultPD) faulty() *faultPD { return pd }

func (pd *faultPD) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	if err := pd.call(Call{Name: "PD.Register"}); err != nil {
		return nil, err
	}
	inner, err := pd.inner.Register(buf, access)
	if err != nil {
		return nil, err
	}
	return &faultMR{inner, pd.injector}, nil
}

func (pd *faultPD) CreateSRQ(depth int) (verbs.SRQ, error) {
	if err := pd.call(Call{Name: "PD.CreateSRQ"}); err != nil {
		return nil, err
	}
	inner, err := pd.inner.CreateSRQ(depth)
	if err != nil {
		return nil, err
	}
	return &faultSRQ{inner, pd.injector}, nil
}

func (pd *faultPD) Close() error { return pd.closing("PD.Close", pd.inner.Close) }

type faultWindowPD struct{ *faultPD }

func (pd faultWindowPD) AllocWindow() (verbs.Window, error) {
	if err := pd.call(Call{Name: "WindowAllocator.AllocWindow"}); err != nil {
		return nil, err
	}
	inner, err := pd.inner.(verbs.WindowAllocator).AllocWindow()
	if err != nil {
		return nil, err
	}
	return &faultWindow{inner, pd.injector}, nil
}

type faultWindow struct {
	verbs.Window
	injector
}

func (w *faultWindow) Close() error { return w.closing("Window.Close", w.Window.Close) }

type faultMR struct {
	verbs.MR
	injector
}

func (mr *faultMR) Close() error {
	if err := mr.checkDestroy(Call{Name: "MR.Close"}); err != nil {
		return err
	}
	return mr.MR.Close()
}

type faultSRQ struct {
	inner verbs.SRQ
	injector
}

func (s *faultSRQ) PostRecv(wrs []verbs.RecvWR) (int, error) {
	return s.postRecv(Call{Name: "SRQ.PostRecv", Recvs: wrs}, s.inner)
}

func (s *faultSRQ) Close() error { return s.closing("SRQ.Close", s.inner.Close) }

// postRecv serves QPs too, whose methods include an SRQ's.
func (s injector) postRecv(c Call, inner verbs.SRQ) (int, error) {
	n, fault := s.checkBatch(c, len(c.Recvs))
	if n > 0 || fault == nil {
		if n, err := inner.PostRecv(c.Recvs[:n]); err != nil {
			return n, err
		}
	}
	return n, fault
}
