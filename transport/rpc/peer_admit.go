package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/rpcwire"
)

var errHookPanic = errors.New("the server's Admit panicked")

// hooks are the user's functions at the two ends of a peer's life. Either may be nil.
type hooks struct {
	admit func(*Peer) error
	leave func(*Peer)
}

type admissionState uint8

const (
	unjudged admissionState = iota
	admitted
	refused
)

// An admission is the verdict on a peer. It is guarded by the peer's mu.
type admission struct {
	state   admissionState
	reason  string        // if it is refused
	decided chan struct{} // closed when a hook has given the verdict
}

// judgeLocked starts the admission of a peer that has its first link.
func (p *peer) judgeLocked() {
	if p.server.hooks.admit == nil {
		p.admission.state = admitted
		return
	}
	p.admission.decided = make(chan struct{})
	p.pool.running.Go(p.judge)
}

func (p *peer) judge() {
	state, reason := refused, errHookPanic.Error()
	p.runHook("Admit", func() {
		if err := p.server.hooks.admit(&p.identity); err != nil {
			reason = cmp.Or(err.Error(), "no reason was given")
		} else {
			state = admitted
		}
	})
	p.mu.Lock()
	p.admission.state, p.admission.reason = state, reason
	close(p.admission.decided)
	p.mu.Unlock()
	if state == admitted {
		return
	}
	// The client has as long as any handshake to hear why.
	select {
	case <-p.identity.ctx.Done():
	case <-time.After(p.server.cfg.links.HandshakeTimeout):
		p.session.End(fmt.Errorf("%w: %s", resume.ErrRefused, reason))
	}
}

// runHook gives hook a goroutine, which it may end by a panic or by runtime.Goexit, and waits for it.
func (p *peer) runHook(name string, hook func()) {
	done := make(chan struct{})
	go func() {
		returned := false
		defer close(done)
		defer func() {
			if !returned {
				p.server.notePanic(name, recover(), slog.Any("remote", p.identity.Addr()))
			}
		}()
		hook()
		returned = true
	}()
	<-done
}

// screenLocked returns the answer to a call of a refused peer, or nil. It releases mu while it waits
// for the verdict.
func (p *peer) screenLocked(xid uint32) *rpcwire.Reply {
	if p.admission.state == unjudged {
		p.mu.Unlock()
		<-p.admission.decided
		p.mu.Lock()
	}
	if p.admission.state == admitted {
		return nil
	}
	header := codec.ReplyHeader{XID: xid, Status: codec.AuthFailed, Why: uint32(AuthRejectedCredential)}
	denial := &rpcwire.Reply{Stream: header.Append(nil)}
	if p.extended {
		denial.Stream = rpcwire.AppendText(denial.Stream, p.admission.reason)
	}
	return denial
}

// greetLocked answers a call of codec.ProcAdmission. It releases mu meanwhile.
func (p *peer) greetLocked(w *worker) {
	header := codec.ReplyHeader{XID: w.task.call.request.XID}
	p.runLocked(w, nil, cmp.Or(p.screenLocked(header.XID), &rpcwire.Reply{Stream: header.Append(nil)}))
}

// awaitEnd returns when the peer's session is done, and its handlers and hooks have returned.
func (p *peer) awaitEnd() {
	<-p.session.Done()
	p.identity.exports.closeAll()
	p.pool.running.Wait()
	p.slots.leave()
	if leave := p.server.hooks.leave; leave != nil && p.admission.state == admitted {
		p.runHook("OnLeave", func() { leave(&p.identity) })
	}
}
