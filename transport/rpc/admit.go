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

// admissionProc is answered once the server has judged the client.
var admissionProc = wire.Proc{Program: codec.ExtensionProgram, Version: codec.ExtensionVersion, Procedure: codec.ProcAdmission}

func newAdmission() *outbound {
	return &outbound{Call: wire.Call{Proc: admissionProc}, idempotent: true}
}

var errHookPanic = errors.New("the server's Admit panicked")

// hooks are the user's functions at the two ends of a peer's life. Either may be nil.
type hooks struct {
	admit func(*Peer) error
	leave func(*Peer)
}

// A verdict is that of [Mux.Admit] on a client.
type verdict struct {
	given   chan struct{}
	refusal string // empty if it is admitted
}

// judge runs the server's Admit, if it has one.
func (p *Peer) judge() {
	v := p.verdict
	if v == nil {
		return
	}
	v.refusal = errHookPanic.Error()
	p.runHook("Admit", func() {
		refusal := ""
		if err := p.service.hooks.admit(p); err != nil {
			refusal = cmp.Or(err.Error(), "no reason was given")
		}
		v.refusal = refusal
	})
	close(v.given)
	if v.refusal == "" {
		return
	}
	// The client has as long as any handshake to hear why.
	select {
	case <-p.ctx.Done():
	case <-time.After(p.service.cfg.links.HandshakeTimeout):
		p.conn.End(fmt.Errorf("%w: %s", resume.ErrRefused, v.refusal))
	}
}

// awaitVerdict returns the error for a call of a client that is refused.
func (p *Peer) awaitVerdict(ctx context.Context) error {
	v := p.verdict
	if v == nil {
		return nil
	}
	select {
	case <-v.given: // which spares ctx its channel
	default:
		select {
		case <-v.given:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if v.refusal == "" {
		return nil
	}
	return &wire.Failure{Status: codec.Status{Code: codec.StatusRefused}, Text: []byte(v.refusal)}
}

// leave runs the server's OnLeave for a client that was admitted.
func (p *Peer) leave() {
	if leave := p.service.hooks.leave; p.awaitVerdict(context.Background()) == nil && leave != nil {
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
