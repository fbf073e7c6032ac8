package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// admissionProc is answered once the server's Admit has returned.
var admissionProc = wire.Proc{Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcAdmission}

func admissionCall() *pendingCall {
	return &pendingCall{Call: wire.Call{Proc: admissionProc}, idempotent: true}
}

var errHookPanic = errors.New("the server's Admit panicked")

// hooks are the user's functions at the two ends of a peer's life. Either may be nil.
type hooks struct {
	admit func(*Peer) error
	leave func(*Peer)
}

// An admission is the result of [Mux.Admit] for a client.
type admission struct {
	decided chan struct{} // closed once refusal is set
	refusal string        // empty if it is admitted
}

// runAdmit runs the server's Admit, if it has one.
func (p *Peer) runAdmit() {
	a := p.admission
	if a == nil {
		return
	}
	a.refusal = errHookPanic.Error()
	p.runHook("Admit", func() {
		refusal := ""
		if err := p.service.hooks.admit(p); err != nil {
			refusal = cmp.Or(err.Error(), "no reason was given")
		}
		a.refusal = refusal
	})
	close(a.decided)
	if a.refusal == "" {
		return
	}
	// The client has as long as any handshake to hear why.
	select {
	case <-p.ctx.Done():
	case <-time.After(p.service.cfg.links.HandshakeTimeout):
		p.assoc.End(fmt.Errorf("%w: %s", resume.ErrRefused, a.refusal))
	}
}

// awaitAdmission waits for the result of Admit. If the client is refused, it returns the error for its calls.
func (p *Peer) awaitAdmission(ctx context.Context) error {
	a := p.admission
	if a == nil {
		return nil
	}
	select {
	case <-a.decided: // checked first, since ctx.Done allocates
	default:
		select {
		case <-a.decided:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if a.refusal == "" {
		return nil
	}
	return &wire.Failure{Status: codec.Status{Code: codec.StatusRefused}, Text: []byte(a.refusal)}
}

// leave runs the server's OnLeave for a client that was admitted.
func (p *Peer) leave() {
	if leave := p.service.hooks.leave; p.awaitAdmission(context.Background()) == nil && leave != nil {
		p.runHook("OnLeave", func() { leave(p) })
	}
}

// runHook gives hook a goroutine, which it may end by a panic or by runtime.Goexit, and waits for it.
func (p *Peer) runHook(name string, hook func()) {
	done := make(chan struct{})
	go func() {
		returned := false
		defer close(done)
		defer func() {
			if !returned {
				p.service.notePanic(name, recover(), slog.Any("remote", p.Addr()))
			}
		}()
		hook()
		returned = true
	}()
	<-done
}
