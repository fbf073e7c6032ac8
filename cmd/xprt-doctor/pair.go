package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goxprt/xprt/verbs"
)

const (
	queueDepth = 8
	regionSize = 128 << 10 // a Read of it takes many packets
	wantInline = 220       // what xprt asks for on its own queue pairs
)

// A target is where the self-test runs.
type target struct {
	provider verbs.Provider
	device   string
	ip       netip.Addr
}

func (t target) path() verbs.PathOptions { return verbs.PathOptions{Source: t.ip, Device: t.device} }

// An end is a queue pair with a CQ and a region of its own.
type end struct {
	ep      verbs.Endpoint
	pd      verbs.PD
	cq      verbs.CQ
	srq     verbs.SRQ
	mr      verbs.MR
	qp      verbs.QP
	lastWQE chan struct{} // closed by the event
	done    []verbs.WC    // completions that were polled, but not yet awaited
}

// A pair is two ends in this process, connected to each other.
type pair struct {
	client, server end
	attr           verbs.DeviceAttr
	windows        []io.Closer
	pinner         runtime.Pinner
}

// withPair runs f on a new pair whose client has sent first, as iWARP demands. With useSRQ, the server
// receives from an SRQ if the device has them.
func (t target) withPair(ctx context.Context, useSRQ bool, f func(*pair) (string, error)) (string, error) {
	p := new(pair)
	var result string
	err := p.connect(ctx, t, useSRQ)
	if err == nil {
		err = p.greet(ctx)
	}
	if err == nil {
		result, err = f(p)
	}
	return result, errors.Join(err, p.close())
}

func (p *pair) connect(ctx context.Context, t target, useSRQ bool) error {
	path := t.path()
	ln, err := t.provider.Listen(netip.AddrPortFrom(t.ip, 0).String(), verbs.ListenOptions{Path: path})
	if err != nil {
		return err
	}
	defer ln.Close()
	if p.client.ep, err = t.provider.Resolve(ctx, ln.Addr().String(), path); err != nil {
		return err
	}
	p.attr = p.client.ep.Device().Attr()
	if err := p.open(&p.client, false); err != nil {
		return err
	}
	params := verbs.ConnParams{InitiatorDepth: 1, ResponderDepth: 1, Retries: 6, RNRRetries: 6}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	accepted := make(chan error, 1)
	go func() {
		var err error
		if p.server.ep, _, err = ln.Next(); err == nil {
			err = p.open(&p.server, useSRQ && p.attr.MaxSRQWR > 0)
		}
		if err == nil {
			err = p.server.ep.Accept(params)
		}
		if err != nil {
			cancel()
		}
		accepted <- err
	}()
	if _, err = p.client.ep.Connect(ctx, params); err != nil {
		_ = ln.Close() // ends Next
	}
	if acceptErr := <-accepted; acceptErr != nil && !errors.Is(acceptErr, verbs.ErrClosed) {
		return acceptErr
	}
	return err
}

func (p *pair) open(e *end, useSRQ bool) (err error) {
	if e.pd, err = e.ep.Device().AllocPD(); err != nil {
		return err
	}
	if e.cq, err = e.ep.Device().CreateCQ(2 * queueDepth); err != nil {
		return err
	}
	if useSRQ {
		if e.srq, err = e.pd.CreateSRQ(queueDepth); err != nil {
			return err
		}
	}
	// The client's memory gets only the rights that xprt gives the target of a Read, since more could
	// hide a fault.
	buf, access := make([]byte, regionSize), verbs.AccessLocalWrite|verbs.AccessReadTarget
	if e == &p.server {
		if access |= verbs.AccessRemoteRead | verbs.AccessRemoteWrite; p.attr.Windows {
			access |= verbs.AccessBind
		}
	}
	p.pinner.Pin(&buf[0])
	if e.mr, err = e.pd.Register(buf, access); err != nil {
		return err
	}
	e.lastWQE = make(chan struct{})
	raised := sync.OnceFunc(func() { close(e.lastWQE) })
	e.qp, err = e.ep.CreateQP(e.pd, verbs.QPConfig{
		CQ: e.cq, SRQ: e.srq, SendDepth: queueDepth, RecvDepth: queueDepth, MaxInline: wantInline,
		OnEvent: func(ev verbs.Event) {
			if ev == verbs.EventLastWQE {
				raised()
			}
		},
	})
	return err
}

func (p *pair) greet(ctx context.Context) error {
	const greeting = "xprt-doctor"
	if err := p.server.receive(idGreeting); err != nil {
		return err
	}
	out := p.client.mr.Bytes()[:len(greeting)]
	copy(out, greeting)
	if err := p.run(ctx, &p.client, verbs.SendWR{Buf: out}); err != nil {
		return fmt.Errorf("send a message: %w", err)
	}
	wc, err := p.await(ctx, &p.server, idGreeting)
	if err != nil {
		return fmt.Errorf("receive a message: %w", err)
	}
	if got := p.server.mr.Bytes()[:min(wc.Len, regionSize)]; wc.Status != verbs.StatusOK || string(got) != greeting {
		return fmt.Errorf("receive a message: %v, with %d bytes that are not those sent", wc.Status, len(got))
	}
	return nil
}

func (p *pair) close() error {
	c, s := &p.client, &p.server
	var errs []error
	for _, object := range slices.Concat([]io.Closer{c.qp, s.qp, c.ep, s.ep, s.srq, c.cq, s.cq}, p.windows, []io.Closer{c.mr, s.mr, c.pd, s.pd}) {
		if object != nil {
			errs = append(errs, object.Close())
		}
	}
	p.pinner.Unpin()
	return errors.Join(errs...)
}

// These are the work request IDs. A check that posts several receives counts up from idReceive.
const (
	idGreeting = iota + 1
	idSend
	idRead
	idReceive
)

func (e *end) receive(id uint64) error {
	post := e.qp.PostRecv
	if e.srq != nil {
		post = e.srq.PostRecv
	}
	_, err := post([]verbs.RecvWR{{ID: id, Buf: e.mr.Bytes(), LKey: e.mr.LKey()}})
	return err
}

func (e *end) send(wr verbs.SendWR) error {
	wr.ID, wr.LKey, wr.Flags = idSend, e.mr.LKey(), verbs.SendSignaled
	_, err := e.qp.PostSend([]verbs.SendWR{wr})
	return err
}

// A statusError is a work request's failure.
type statusError verbs.Status

func (s statusError) Error() string { return verbs.Status(s).String() }

// run posts wr and waits for it to succeed.
func (p *pair) run(ctx context.Context, e *end, wr verbs.SendWR) error {
	if err := e.send(wr); err != nil {
		return err
	}
	wc, err := p.await(ctx, e, idSend)
	if err == nil && wc.Status != verbs.StatusOK {
		return statusError(wc.Status)
	}
	return err
}

// await polls until e has the completion of id.
func (p *pair) await(ctx context.Context, e *end, id uint64) (verbs.WC, error) {
	return p.awaitFunc(ctx, e, func(wc verbs.WC) bool { return wc.ID == id })
}

// awaitFunc returns the oldest completion of e that matches. It does not sleep on the CQ, because
// some devices flush without a notification.
func (p *pair) awaitFunc(ctx context.Context, e *end, match func(verbs.WC) bool) (verbs.WC, error) {
	var wcs [2 * queueDepth]verbs.WC
	for {
		late := ctx.Err() // read first, so that there is one more poll after the deadline
		for _, each := range []*end{&p.client, &p.server} {
			n, err := each.cq.Poll(wcs[:])
			if err != nil {
				return verbs.WC{}, err
			}
			each.done = append(each.done, wcs[:n]...)
		}
		if i := slices.IndexFunc(e.done, match); i >= 0 {
			wc := e.done[i]
			e.done = slices.Delete(e.done, i, i+1)
			return wc, nil
		}
		if late != nil {
			return verbs.WC{}, fmt.Errorf("no completion came: %w", late)
		}
		time.Sleep(200 * time.Microsecond)
	}
}
