package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// maxReruns limits how often an idempotent call runs again because its reply was lost.
const maxReruns = 3

// do sends the call as often as it takes.
func (d *dispatcher) do(ctx context.Context, p *pending, call *Call) error {
	d.mu.Lock()
	d.count.calls++
	for reruns := 0; ; {
		loan, err := d.sendLocked(ctx, p)
		if err != nil {
			return d.giveUp(ctx, p, loan, err)
		}
		answered, final := p.state == stateAnswered, false
		p.state = stateHeld
		d.pumpAndUnlock()

		loan.Revoke(ctx)
		if answered {
			final, err = p.collect(call, d.cfg.MaxPayload)
		}
		loan.Free()
		if final {
			if !p.idempotent || reruns == maxReruns || !errors.Is(err, ErrReplyLost) {
				return err
			}
			reruns++
			err = nil
		}
		d.mu.Lock()
		if err != nil {
			return d.giveUp(ctx, p, rpcwire.NoLoan{}, err)
		}
	}
}

// sendLocked sends the call once, and waits until it is answered or its link has gone. The caller
// disposes of the loan, after an error too.
func (d *dispatcher) sendLocked(ctx context.Context, p *pending) (rpcwire.Loan, error) {
	if err := d.awaitTurnLocked(ctx, p); err != nil {
		return rpcwire.NoLoan{}, err
	}
	if err := p.address(d.server.Features); err != nil {
		return rpcwire.NoLoan{}, err
	}
	l := d.chooseLaneLocked()
	l.load(p)
	loan, ready, err := l.wire.PrepareLocked(ctx, &p.Call)
	if err != nil && p.exposure != neverSent {
		err = fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
	}
	if ready {
		l.enqueueLocked(p)
	} else {
		l.unload(p)
	}
	for err == nil && (p.state == stateQueued || p.state == stateSent) {
		err = d.interruptedLocked(ctx)
		if err == nil {
			d.waitLocked(p, ctx.Done())
		}
	}
	return loan, err
}

// awaitTurnLocked waits until the call has a slot and there is a link.
func (d *dispatcher) awaitTurnLocked(ctx context.Context, p *pending) error {
	size := len(p.Args) + len(p.Data)
	for {
		switch err := d.interruptedLocked(ctx); {
		case err != nil:
			return err
		case p.err != nil:
			return p.err
		case size > d.maxPayload:
			return tooLarge("arguments", int64(size), d.maxPayload)
		case p.within != nil && (p.within != d.session || d.leaving && p.slot == nil):
			return errServerLeft // and it may be waiting for the callback that makes this call
		}
		if p.noWait && !p.posted && (!slices.ContainsFunc(d.lanes, (*lane).connected) || d.leaving && p.slot == nil) {
			if d.session == nil {
				d.needServer() // for the next call
			}
			return errAbsent
		}
		if p.slot == nil && p.state != stateInLine {
			d.seatLocked(p)
			if p.err != nil { // no server can be had
				return p.err
			}
		}
		if p.slot != nil && !p.slot.fenced && len(d.lanes) > 0 {
			return nil
		}
		d.waitLocked(p, ctx.Done())
	}
}

// awaitAdmission returns a new client's refusal, if the server screens its clients.
func (d *dispatcher) awaitAdmission(ctx context.Context) error {
	d.mu.Lock()
	screens := d.server.Features.Has(codec.RPCAdmission)
	d.mu.Unlock()
	if !screens {
		return nil
	}
	call := Call{Proc: Proc{codec.ExtensionProgram, codec.ExtensionVersion, codec.ProcAdmission}, Idempotent: true}
	_, err := d.attempt(ctx, &call, nil)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.count.calls-- // it was not the user's
	return err
}

func (d *dispatcher) interruptedLocked(ctx context.Context) error {
	if d.closed {
		return net.ErrClosed
	}
	return ctx.Err()
}

// waitLocked waits until p is woken or cancel is closed. It releases mu meanwhile.
func (d *dispatcher) waitLocked(p *pending, cancel <-chan struct{}) {
	p.signal.Reset()
	p.caller = callerAsleep
	d.pumpLocked()
	l, crowd := p.lane, d.woken > 0
	if l == nil && p.slot != nil { // it waits for a retirement, which any lane may bring
		l = d.firstLaneLocked()
	}
	d.mu.Unlock()
	switch {
	case l == nil:
		p.signal.Wait(nil, cancel)
	case crowd: // spinning would keep the others from their processor
		l.wire.Sleep(&p.signal, cancel)
	default:
		l.wire.Wait(&p.signal, cancel)
	}
	d.mu.Lock()
	if p.caller == callerWoken {
		d.woken--
	}
	p.caller = callerRunning
}

// giveUp ends the caller's part in a call that has no final answer, and returns cause. It is called
// with mu locked, and unlocks it.
func (d *dispatcher) giveUp(ctx context.Context, p *pending, loan rpcwire.Loan, cause error) error {
	d.abandonLocked(p, errors.Is(cause, context.DeadlineExceeded))
	if loan.Direct() && p.state == stateSent {
		grace, cancel := context.WithTimeout(context.Background(), rpcwire.CancelGrace)
		defer cancel()
		for p.state == stateSent && grace.Err() == nil {
			d.waitLocked(p, grace.Done())
		}
	}
	inUse := loan != (rpcwire.NoLoan{}) && p.state == stateSent
	d.pumpAndUnlock()
	if inUse {
		loan.RevokeUnanswered(ctx)
		go d.freeWhenAnswered(p, loan)
	} else {
		loan.Revoke(ctx)
		loan.Free()
	}
	return cause
}

func (d *dispatcher) freeWhenAnswered(p *pending, loan rpcwire.Loan) {
	d.mu.Lock()
	for p.state == stateSent {
		d.waitLocked(p, nil)
	}
	d.pumpAndUnlock()
	loan.Free()
}
