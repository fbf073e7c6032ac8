package verbstest

import (
	"context"
	"errors"

	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/verbs"
)

// errForeign is returned for an object that was not made through the wrapper that it is given to.
var errForeign = errors.New("verbstest: the object is missing, or belongs to another provider")

type auditListener struct {
	verbs.Listener
	object
}

// Next may overlap or follow Close, which is how it ends.
func (l *auditListener) Next() (verbs.Endpoint, verbs.ConnParams, error) {
	ep, p, err := l.Listener.Next()
	if err != nil {
		return nil, p, err
	}
	return l.a.endpoint(ep), p, nil
}

func (l *auditListener) Close() error { return l.end(l.Listener.Close) }

type auditEndpoint struct {
	verbs.Endpoint
	object
}

func (a *Auditor) endpoint(inner verbs.Endpoint) verbs.Endpoint {
	e := &auditEndpoint{Endpoint: inner}
	a.adopt(&e.object, "Endpoint", Counts{Endpoints: 1})
	return e
}

func (e *auditEndpoint) Device() verbs.Device { return auditDevice{e.Endpoint.Device(), e.a} }

func (e *auditEndpoint) Connect(ctx context.Context, p verbs.ConnParams) (verbs.ConnParams, error) {
	if err := e.enter("Connect"); err != nil {
		return verbs.ConnParams{}, err
	}
	defer e.leave()
	return e.Endpoint.Connect(ctx, p)
}

func (e *auditEndpoint) Accept(p verbs.ConnParams) error {
	if err := e.enter("Accept"); err != nil {
		return err
	}
	defer e.leave()
	return e.Endpoint.Accept(p)
}

func (e *auditEndpoint) Reject(data []byte) error {
	if err := e.enter("Reject"); err != nil {
		return err
	}
	defer e.leave()
	return e.Endpoint.Reject(data)
}

func (e *auditEndpoint) Disconnect() error {
	if err := e.enter("Disconnect"); err != nil {
		return err
	}
	defer e.leave()
	return e.Endpoint.Disconnect()
}

func (e *auditEndpoint) Close() error { return e.end(e.Endpoint.Close) }

// An auditDevice is a value, so that it compares as the device inside does.
type auditDevice struct {
	verbs.Device
	a *Auditor
}

func (d auditDevice) AllocPD() (verbs.PD, error) {
	inner, err := d.Device.AllocPD()
	if err != nil {
		return nil, err
	}
	pd := &auditPD{inner: inner, regions: map[uint32]*auditMR{}}
	d.a.adopt(&pd.object, "PD", Counts{PDs: 1})
	if _, ok := inner.(verbs.WindowAllocator); ok {
		return auditWindowPD{pd}, nil
	}
	return pd, nil
}

func (d auditDevice) CreateCQ(size int) (verbs.CQ, error) {
	inner, err := d.Device.CreateCQ(size)
	if err != nil {
		return nil, err
	}
	cq := &auditCQ{CQ: inner, qps: map[uint32]*auditQP{}}
	d.a.adopt(&cq.object, "CQ", Counts{CQs: 1})
	return cq, nil
}

type auditPD struct {
	object
	inner   verbs.PD
	regions map[uint32]*auditMR // by LKey
}

func (pd *auditPD) audited() *auditPD { return pd }

func (pd *auditPD) Register(buf []byte, access verbs.Access) (verbs.MR, error) {
	if err := pd.enter("Register"); err != nil {
		return nil, err
	}
	defer pd.leave()
	inner, err := pd.inner.Register(buf, access)
	if err != nil {
		return nil, err
	}
	mr := &auditMR{MR: inner, pd: pd, extent: extentOf(buf), lkey: inner.LKey(), access: access}
	pd.a.adopt(&mr.object, "MR", Counts{MRs: 1, Bytes: int64(len(buf))}, &pd.object)
	pd.a.mu.Lock()
	defer pd.a.mu.Unlock()
	pd.regions[mr.lkey] = mr
	return mr, nil
}

func (pd *auditPD) CreateSRQ(depth int) (verbs.SRQ, error) {
	if err := pd.enter("CreateSRQ"); err != nil {
		return nil, err
	}
	defer pd.leave()
	inner, err := pd.inner.CreateSRQ(depth)
	if err != nil {
		return nil, err
	}
	srq := &auditSRQ{inner: inner, pd: pd, posted: map[uint64]sharedRecv{}}
	pd.a.adopt(&srq.object, "SRQ", Counts{SRQs: 1}, &pd.object)
	return srq, nil
}

func (pd *auditPD) Close() error { return pd.end(pd.inner.Close) }

type auditWindowPD struct{ *auditPD }

func (pd auditWindowPD) AllocWindow() (verbs.Window, error) {
	if err := pd.enter("AllocWindow"); err != nil {
		return nil, err
	}
	defer pd.leave()
	inner, err := pd.inner.(verbs.WindowAllocator).AllocWindow()
	if err != nil {
		return nil, err
	}
	w := &auditWindow{Window: inner}
	pd.a.adopt(&w.object, "Window", Counts{Windows: 1}, &pd.object)
	return w, nil
}

type auditWindow struct {
	verbs.Window
	object
}

func (w *auditWindow) Close() error { return w.end(w.Window.Close) }

type auditMR struct {
	verbs.MR
	object
	pd     *auditPD
	extent extent
	lkey   uint32
	access verbs.Access
	gone   bool // the memory may be unmapped; guarded by a.mu
}

func (mr *auditMR) Close() error {
	return mr.end(func() error {
		if err := mr.MR.Close(); err != nil {
			return err
		}
		a := mr.a
		a.mu.Lock()
		defer a.mu.Unlock()
		if s, ok := a.ownerLocked(mr.extent, func(s span) bool { return s.mr == mr }); ok {
			a.violateLocked("a region was deregistered while the device owns the buffer of %v", s)
		}
		a.owned.trim(mr.extent)
		mr.gone = true
		if mr.pd.regions[mr.lkey] == mr { // the key may have a new region already
			delete(mr.pd.regions, mr.lkey)
		}
		return nil
	})
}

// unwrapSlab returns the provider's own region, which may be inside a mem.Slab.
func unwrapSlab(mr verbs.MR) verbs.MR {
	if s, ok := mr.(*mem.Slab); ok {
		return s.MR
	}
	return mr
}
