package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/verbs"
)

const transferCheck = "transfer"

// optionalWait is how long a check waits for something that a healthy device need not do.
const optionalWait = 300 * time.Millisecond

// selfTest connects a device to itself, on its address ip. A check passes if xprt copes with what
// the device does, and its result says what that is.
func selfTest(provider verbs.Provider, device string, ip netip.Addr, timeout time.Duration) *testRun {
	t, run := target{provider, device, ip}, &testRun{Address: ip.String()}
	run.Limits, _ = within(timeout, t.limits) // if this fails, so does the first check, which reports it
	for i, c := range []struct {
		name string
		run  func(context.Context) (string, error)
	}{
		{transferCheck, t.checkTransfer},
		{"completion order", t.checkOrder},
		{"flush after error", t.checkFlush},
		{"Last WQE Reached", t.checkLastWQE},
		{"memory windows", t.checkWindows},
		{"plain address", t.checkPlainAddress},
		{"reconnect", t.checkReconnect},
	} {
		outcome := runCheck(c.run, timeout)
		outcome.Name = c.name
		run.Checks = append(run.Checks, outcome)
		if i == 0 && !outcome.Passed {
			break // the others would fail in the same way
		}
	}
	return run
}

func runCheck(f func(context.Context) (string, error), timeout time.Duration) check {
	result, err := within(timeout, f)
	if err != nil {
		return check{Result: err.Error()}
	}
	return check{Passed: true, Result: result}
}

// within runs f with a time-out. It abandons f if that is stuck in the driver, so that the report is
// still printed.
func within[T any](timeout time.Duration, f func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	var result, none T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = f(ctx)
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-time.After(timeout + max(timeout, 10*time.Second)):
		return none, errors.New("a call into the driver did not return")
	}
}

func (t target) limits(ctx context.Context) (*limits, error) {
	ep, err := t.provider.Resolve(ctx, netip.AddrPortFrom(t.ip, 1).String(), t.path()) // sends no request
	if err != nil {
		return nil, err
	}
	a := ep.Device().Attr()
	return &limits{Queue: a.MaxQPWR, CQ: a.MaxCQE, SRQ: a.MaxSRQWR, Reads: a.MaxReadDepth}, ep.Close()
}

func (t target) checkPlainAddress(context.Context) (string, error) {
	ln, err := t.provider.Listen(netip.AddrPortFrom(t.ip, 0).String(), verbs.ListenOptions{Path: t.path(), BesideTCP: true})
	switch {
	case errors.Is(err, verbs.ErrNeedsOwnPort):
		return "serves TCP alone, as the device cannot share a port with TCP; listen on and dial rdma://", nil
	case err != nil:
		return "", err
	}
	return "serves RDMA and TCP on one port", ln.Close()
}

func (t target) checkTransfer(ctx context.Context) (string, error) {
	return t.withPair(ctx, false, func(p *pair) (string, error) {
		const half = regionSize / 2
		out, back, remote := p.client.mr.Bytes()[:half], p.client.mr.Bytes()[half:], p.server.mr
		_, _ = rand.Read(out) // never fails
		if err := p.run(ctx, &p.client, verbs.SendWR{Op: verbs.OpWrite, Buf: out, RemoteAddr: remote.Addr(), RKey: remote.RKey()}); err != nil {
			return "", fmt.Errorf("RDMA Write: %w", err)
		}
		if err := p.run(ctx, &p.client, verbs.SendWR{Op: verbs.OpRead, Buf: back, RemoteAddr: remote.Addr(), RKey: remote.RKey()}); err != nil {
			return "", fmt.Errorf("RDMA Read: %w", err)
		}
		if !bytes.Equal(out, back) {
			return "", errors.New("an RDMA Read did not return what a Write had put there")
		}
		return fmt.Sprintf("Send, RDMA Write and RDMA Read carry data intact; %d bytes may go inline", p.client.qp.MaxInline()), nil
	})
}

func (t target) checkFlush(ctx context.Context) (string, error) {
	return t.withPair(ctx, false, func(p *pair) (string, error) {
		const queued = 4
		e := &p.server
		for i := range uint64(queued) {
			if err := e.receive(idReceive + i); err != nil {
				return "", err
			}
		}
		if err := e.qp.SetError(); err != nil {
			return "", err
		}
		last, err := p.await(ctx, e, idReceive+queued-1)
		if err != nil {
			return "", fmt.Errorf("receives posted before the error were not flushed: %w", err)
		}
		flushed := append(slices.Clone(e.done), last)
		for i := range uint64(queued) {
			if len(flushed) != queued || flushed[i].ID != idReceive+i || flushed[i].Status != verbs.StatusFlushed {
				return "", fmt.Errorf("receives posted before the error did not flush in order: %v", flushed)
			}
		}
		receive, err := p.latePostOutcome(ctx, e, idReceive+queued, e.receive(idReceive+queued))
		if err != nil {
			return "", err
		}
		send, err := p.latePostOutcome(ctx, e, idSend, e.send(verbs.SendWR{Op: verbs.OpWrite}))
		return fmt.Sprintf("queued receives flush in order; a late receive %s; a late send %s", receive, send), err
	})
}

// latePostOutcome says what becomes of a request that was posted in the error state.
func (p *pair) latePostOutcome(ctx context.Context, e *end, id uint64, postErr error) (string, error) {
	if postErr != nil {
		return "is refused", nil //nolint:nilerr // a refusal is one of the answers
	}
	flushes := func() (bool, error) {
		brief, cancel := context.WithTimeout(ctx, optionalWait)
		defer cancel()
		wc, err := p.await(brief, e, id)
		switch {
		case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
			return false, nil
		case err == nil && wc.Status == verbs.StatusOK:
			return false, errors.New("a request succeeded on a queue pair in the error state")
		}
		return err == nil, err
	}
	if ok, err := flushes(); ok || err != nil {
		return "flushes", err
	}
	if hook, ok := e.qp.(verbs.Drainer); ok {
		if err := hook.Drain(); err != nil {
			return "", err
		}
		if ok, err := flushes(); ok || err != nil {
			return "flushes only after the drain hook", err
		}
	}
	if p.attr.NoLateFlush {
		return "never flushes, as xprt expects", nil
	}
	return "never flushes, which slows each drain", nil
}

func (t target) checkLastWQE(ctx context.Context) (string, error) {
	return t.withPair(ctx, true, func(p *pair) (string, error) {
		if p.server.srq == nil {
			return "does not apply: the device has no shared receive queues", nil
		}
		if err := p.server.qp.SetError(); err != nil {
			return "", err
		}
		var optional <-chan time.Time
		if !p.attr.LastWQE {
			optional = time.After(optionalWait)
		}
		select {
		case <-p.server.lastWQE:
			return "raised", nil
		case <-optional:
			return "not raised; xprt does not wait for it on this device", nil
		case <-ctx.Done():
			return "", errors.New("not raised, though xprt waits for it on this kind of device; set Config.Sharing to ShareNever")
		}
	})
}

func (t target) checkWindows(ctx context.Context) (string, error) {
	// A refused access ends the connection, so each takes a pair of its own.
	offered := true
	refuses := func(offset uint64, revoke bool) (refused bool, err error) {
		_, err = t.withPair(ctx, false, func(p *pair) (_ string, err error) {
			if offered = p.attr.Windows; offered {
				refused, err = p.windowRefuses(ctx, offset, revoke)
			}
			return "", err
		})
		return refused, err
	}
	switch refused, err := refuses(0, true); {
	case err != nil:
		return "", err
	case !offered:
		return "not available; xprt registers memory for each transfer instead", nil
	case !refused:
		return "", errors.New("a window's key still worked after it was invalidated")
	}
	bounded, err := refuses(windowSize, false)
	if !bounded {
		return "bind and invalidate work, but a window's key reaches its whole region", err
	}
	return "bind and invalidate work, and bounds are enforced", err
}

const windowSize = 64

// windowRefuses binds a window, reads through it, and invalidates it if revoke is set. It then reports
// whether a Read at offset is refused.
func (p *pair) windowRefuses(ctx context.Context, offset uint64, revoke bool) (bool, error) {
	s := &p.server
	w, err := s.pd.(verbs.WindowAllocator).AllocWindow()
	if err != nil {
		return false, err
	}
	p.windows = append(p.windows, w)
	key, shown := w.RKey()^1, s.mr.Bytes()[:windowSize]
	_, _ = rand.Read(shown) // never fails
	bind := &verbs.Bind{Window: w, Region: s.mr, Access: verbs.AccessRemoteRead}
	if err := p.run(ctx, s, verbs.SendWR{Op: verbs.OpBind, Bind: bind, Buf: shown, RKey: key}); err != nil {
		return false, fmt.Errorf("bind a window: %w", err)
	}
	read := verbs.SendWR{Op: verbs.OpRead, Buf: p.client.mr.Bytes()[:windowSize], RemoteAddr: s.mr.Addr(), RKey: key}
	if err := p.run(ctx, &p.client, read); err != nil {
		return false, fmt.Errorf("read through a window: %w", err)
	}
	if !bytes.Equal(read.Buf, shown) {
		return false, errors.New("a read through a window returned other bytes")
	}
	if revoke {
		if err := p.run(ctx, s, verbs.SendWR{Op: verbs.OpInvalidate, RKey: key}); err != nil {
			return false, fmt.Errorf("invalidate a window: %w", err)
		}
	}
	read.RemoteAddr += offset
	if err = p.run(ctx, &p.client, read); errors.As(err, new(statusError)) {
		return true, nil
	}
	return false, err
}

const orderRounds = 8

func (t target) checkOrder(ctx context.Context) (string, error) {
	return t.withPair(ctx, false, func(p *pair) (string, error) {
		for range orderRounds {
			if err := p.readThenSend(ctx); err != nil {
				return "", err
			}
		}
		return "a Send completes after the RDMA Read before it, whose data is then in place", nil
	})
}

// readThenSend posts a large Read and then an empty Send. The Send is much quicker, so a device that
// does not keep the order completes it first.
func (p *pair) readThenSend(ctx context.Context) error {
	c, remote := &p.client, p.server.mr
	_, _ = rand.Read(remote.Bytes()) // never fails
	if err := p.server.receive(idReceive); err != nil {
		return err
	}
	_, err := c.qp.PostSend([]verbs.SendWR{
		{
			ID: idRead, Op: verbs.OpRead, Flags: verbs.SendSignaled,
			Buf: c.mr.Bytes(), LKey: c.mr.LKey(), RemoteAddr: remote.Addr(), RKey: remote.RKey(),
		},
		{ID: idSend, Flags: verbs.SendSignaled},
	})
	if err != nil {
		return err
	}
	for _, id := range []uint64{idRead, idSend} {
		wc, err := p.awaitFunc(ctx, c, func(verbs.WC) bool { return true })
		switch {
		case err != nil:
			return err
		case wc.Status != verbs.StatusOK:
			return fmt.Errorf("an RDMA Read with a Send behind it: %w", statusError(wc.Status))
		case wc.ID != id:
			return errors.New("a Send completed ahead of the RDMA Read that was posted before it")
		case !bytes.Equal(c.mr.Bytes(), remote.Bytes()):
			return errors.New("an RDMA Read completed before its data was in place")
		}
	}
	_, err = p.await(ctx, &p.server, idReceive)
	return err
}

const (
	breaks    = 10
	blockSize = 256 << 10 // well under the default window, so a block is written before its echo is read
)

// checkReconnect echoes data over a Conn, dropping the link from either side while data is in flight.
func (t target) checkReconnect(ctx context.Context) (string, error) {
	cfg := &transport.Config{Provider: t.provider, Device: t.device}
	ln, err := transport.Listen(t.provider.Name()+"://"+netip.AddrPortFrom(t.ip, 0).String(), cfg)
	if err != nil {
		return "", err
	}
	defer ln.Close()
	defer context.AfterFunc(ctx, func() { _ = ln.Close() })()
	client, err := transport.Dial(ctx, ln.URL(), &transport.Config{Provider: t.provider, Device: t.device, Source: t.ip})
	if err != nil {
		return "", err
	}
	defer client.Close()
	accepted, err := ln.Accept()
	if err != nil {
		return "", err
	}
	defer accepted.Close()
	ends := []*transport.Conn{client, accepted.(*transport.Conn)}
	deadline, _ := ctx.Deadline()
	if err := errors.Join(client.SetDeadline(deadline), accepted.SetDeadline(deadline)); err != nil {
		return "", err
	}

	out, in := make([]byte, blockSize), make([]byte, blockSize)
	for round := range uint64(breaks) {
		_, _ = rand.Read(out) // never fails
		for i, from := range ends {
			if _, err := from.Write(out); err != nil {
				return "", err
			}
			if i == 0 {
				ends[round%2].Reconnect()
			}
			if _, err := io.ReadFull(ends[1-i], in); err != nil {
				return "", fmt.Errorf("after %d reconnects: %w", client.Stats().Reconnects, err)
			}
			if !bytes.Equal(in, out) {
				return "", fmt.Errorf("data was corrupted after %d reconnects", client.Stats().Reconnects)
			}
		}
		// The data may have outrun the break, and the next break must hit a new link.
		for client.Stats().Reconnects <= round || ends[1].Stats().Reconnects <= round {
			if ctx.Err() != nil {
				return "", fmt.Errorf("no new link came after %d reconnects: %w", round, ctx.Err())
			}
			time.Sleep(time.Millisecond)
		}
	}

	c, s := client.Stats(), ends[1].Stats()
	drain := (c.DrainTime + s.DrainTime) / time.Duration(c.Reconnects+s.Reconnects)
	if c.DrainTimeouts+s.DrainTimeouts > 0 {
		return "", fmt.Errorf("%d drains timed out: the device did not give back its work requests", c.DrainTimeouts+s.DrainTimeouts)
	}
	return fmt.Sprintf("%s echoed intact through %d link failures; a drain takes %v",
		size(breaks*blockSize), c.Reconnects, drain.Round(time.Microsecond)), nil
}
