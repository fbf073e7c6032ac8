package rpc

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime/debug"
	"sync"
	"time"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

var errPanic = errors.New("the handler panicked")

// A step is what a worker is to do with an exchange.
type step uint8

const (
	stepLoad  step = iota // fetch the Read chunks, then run
	stepRun               // run the handler
	stepWrite             // write the result into the chunks, and answer
)

// An exchange is one message of a client on one link, up to its answer. A call that outlives its
// link runs on in the first exchange and is answered in a later one.
type exchange struct {
	peer   *peer
	link   *link.Link
	remote net.Addr
	slot   *slot
	header codec.RDMAHeader // the call's, and then the answer's
	inline []byte           // a copy of what followed it, in one of the peer's argBuffers

	// The running worker's.
	call    *invocation
	draft   draft
	cred    codec.SysCredential
	machine string // of the last credential

	// Guarded by the peer's mu.
	step      step
	cancelled bool    // the client has given up, so its chunks are not to be touched
	result    *result // holds a reference
	body      []byte  // follows the answer's header
	transfer
}

var exchanges = sync.Pool{New: func() any { return new(exchange) }}

// recycle ends an exchange that nobody else has, and that holds no result.
func (x *exchange) recycle() {
	x.peer, x.link, x.remote, x.slot, x.call = nil, nil, nil, nil, nil
	x.body, x.cancelled = nil, false
	exchanges.Put(x)
}

// serveLocked does x's step. It releases mu meanwhile.
func (p *peer) serveLocked(x *exchange) {
	if x.step == stepWrite {
		p.writeLocked(x)
		return
	}
	res, msg, loaded := newResult(), x.inline, true
	x.draft.result, x.draft.peer, x.draft.link = res, p, x.link
	if x.step == stepLoad {
		msg = p.loadLocked(x, res)
		loaded = msg != nil
		if x.slot.waiter != x || x.link.Err() != nil && !loaded { // the client will send it again
			x.draft.end()
			p.keepArgBufferLocked(x)
			res.unrefLocked()
			return
		}
		p.beginLocked(x)
		if x.cancelled {
			x.call.ctx.cancel()
		}
	}
	native, timed := !p.foreign, p.overlap > 0
	p.mu.Unlock()
	var began time.Duration
	if timed {
		began = time.Since(p.srv.started) // reads one clock, where time.Now reads two
	}
	if loaded {
		x.run(msg, native)
	}
	slow := timed && time.Since(p.srv.started)-began >= slowHandler
	if p.finish(x, native); slow {
		p.wary = waryCalls
	}
}

// finish follows the handler, and returns with mu locked.
func (p *peer) finish(x *exchange, keep bool) {
	res := x.draft.result
	x.draft.end()
	x.call.ctx.cancel()
	if keep {
		p.srv.admit(res)
	}
	p.mu.Lock()
	p.keepArgBufferLocked(x)
	s := x.slot
	s.running, s.kept = nil, res // takes over the reference
	p.running--
	waiter := s.waiter
	if waiter != nil {
		p.answerLocked(waiter, res)
	}
	if !keep || p.ended || waiter == nil && res.charged == 0 {
		p.forgetLocked(s)
	}
	p.noteHeldLocked()
	if waiter != x {
		x.recycle()
	}
}

// takeArgBufferLocked returns an empty buffer that no other client's call has used or will use,
// because a handler may keep a slice of it.
func (p *peer) takeArgBufferLocked() []byte {
	n := len(p.argBuffers)
	if n == 0 {
		return nil
	}
	buf := p.argBuffers[n-1]
	p.argBuffers = p.argBuffers[:n-1]
	return buf
}

func (p *peer) keepArgBufferLocked(x *exchange) {
	if p.link != nil {
		p.argBuffers = append(p.argBuffers, x.inline[:0])
	}
	x.inline = nil
}

// run turns the RPC message into a result.
func (x *exchange) run(msg []byte, native bool) {
	var call codec.CallHeader
	res, cfg := x.draft.result, x.peer.srv.cfg
	args, err := call.Parse(msg)
	switch {
	case err != nil || call.XID != x.header.XID || x.header.Proc == codec.ProcNoMsg && len(x.header.Reads) == 0:
		res.fail(codec.FaultChunk, "the chunks do not hold a call with the header's XID")
		return
	case len(args) > cfg.MaxPayload+payloadSlack:
		res.fail(codec.FaultTooLarge, overLimit("arguments", cfg.MaxPayload))
		return
	case call.RPCVersion != codec.RPCVersion:
		err = &VersionError{Layer: LayerRPC, Low: codec.RPCVersion, High: codec.RPCVersion}
	default:
		x.call.request = Request{Proc: Proc{call.Program, call.Version, call.Procedure}, Args: args, XID: call.XID, Remote: x.remote}
		if err = x.authenticate(&call); err == nil {
			err = x.call.ctx.Err()
		}
	}
	if err != nil {
		x.conclude(err, native)
		return
	}
	header := codec.ReplyHeader{XID: call.XID}
	res.stream = header.Append(res.stream)
	x.draft.chunked = len(x.header.Writes) > 0 && len(x.header.Writes[0]) > 0
	x.invoke(native)
}

func overLimit(what string, limit int) string {
	return fmt.Sprintf("the %s are over the server's Config.MaxPayload of %d bytes", what, limit)
}

func (x *exchange) authenticate(call *codec.CallHeader) error {
	switch {
	case call.Flavor == codec.AuthNone:
		return nil
	case call.Flavor != codec.AuthSys:
		return AuthRejectedCredential
	case x.cred.Parse(call.Credential) != nil:
		return AuthBadCredential
	}
	if x.machine != string(x.cred.Machine) { // mostly the same, and comparing does not allocate
		x.machine = string(x.cred.Machine)
	}
	v := x.call
	v.auth = AuthSys{Machine: x.machine, UID: x.cred.UID, GID: x.cred.GID, Groups: append(v.groups[:0], x.cred.Groups...)}
	v.request.Auth = &v.auth
	return nil
}

// invoke calls the handler, and survives its panic or its runtime.Goexit.
func (x *exchange) invoke(native bool) {
	p, exiting := x.peer, true
	defer func() {
		if exiting { // so another goroutine goes on
			p.workers.Go(func() {
				p.finish(x, native)
				p.workLocked()
			})
		}
	}()
	x.guard(native)
	exiting = false
}

func (x *exchange) guard(native bool) {
	srv, v, returned := x.peer.srv, x.call, false
	defer func() {
		if returned {
			return
		}
		cause := recover()
		v.seal()
		srv.panics.Inc()
		if logger := srv.cfg.links.Logger; logger != nil {
			logger.LogAttrs(context.Background(), slog.LevelError, "xprt: handler panicked", slog.String("proc", v.request.String()),
				slog.Any("remote", x.remote), slog.Any("panic", cause), slog.String("stack", string(debug.Stack())))
		}
		x.conclude(errPanic, native)
	}()
	v.open(&x.draft)
	err := srv.handler(&v.ctx, &v.request, &v.reply)
	v.seal()
	x.conclude(err, native)
	returned = true
}

// conclude replaces what the handler wrote with its error, if it has one.
func (x *exchange) conclude(err error, native bool) {
	res := x.draft.result
	if x.draft.err != nil {
		err = x.draft.err
	} else if n := len(res.stream) - codec.ReplyHeaderSize; err == nil && n%4 != 0 {
		err = fmt.Errorf("results of %d bytes are not XDR, whose length is a multiple of 4; write raw bytes with Reply.WriteData", n)
	}
	if err == nil {
		return
	}
	res.dataBlock = nil // the draft still owns it
	switch {
	case native && errors.Is(x.draft.err, ErrTooLarge):
		res.fail(codec.FaultTooLarge, overLimit("results", x.peer.srv.cfg.MaxPayload))
	case native && errors.Is(err, context.DeadlineExceeded) && errors.Is(x.call.ctx.Err(), context.DeadlineExceeded):
		res.fail(codec.FaultDeadline, "")
	default:
		header, text := statusOf(err)
		header.XID = x.header.XID
		res.empty()
		if res.stream = header.Append(res.stream); native {
			res.stream = appendText(res.stream, text)
		}
	}
}
