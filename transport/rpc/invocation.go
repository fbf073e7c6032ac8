package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/wire"
)

var errPanic = errors.New("the handler panicked")

// An invocation is all that a handler is given pointers to, in one allocation. It is never reused,
// so a pointer that outlives the handler still leads to that handler's own call.
type invocation struct {
	ctx     wire.Context
	request Request
	reply   Reply
	peer    *Peer
	placing *placing    // nil unless the call's Data has a Placer
	caller  *credential // room for the Request's Auth, or nil

	// mu is held throughout each method of the Reply. It comes before all other locks.
	mu       sync.Mutex
	in       *wire.Incoming // nil once the handler has returned
	err      error          // the first error of the Reply's methods
	released bool
}

// A credential is the memory behind a [Request].Auth.
type credential struct {
	auth   AuthSys
	groups [codec.MaxGroups]uint32
}

// newInvocation makes room for a credential in the same allocation if p has ever sent one.
func (p *Peer) newInvocation(in *wire.Incoming) (v *invocation) {
	if p.machine.Load() == nil {
		v = new(invocation)
	} else {
		both := new(struct {
			invocation
			credential
		})
		v, both.caller = &both.invocation, &both.credential
	}
	v.in, v.peer, v.request.call, v.reply.call = in, p, v, v
	return v
}

// authenticate decodes the call's credential. It returns nil for AUTH_NONE.
func (v *invocation) authenticate(flavor uint32, body []byte) (*AuthSys, error) {
	switch {
	case flavor == codec.AuthNone:
		return nil, nil
	case flavor != codec.AuthSys:
		return nil, AuthRejectedCredential
	case v.caller == nil:
		v.caller = new(credential)
	}
	sys := codec.SysCredential{Groups: v.caller.groups[:0]}
	if sys.Parse(body) != nil {
		return nil, AuthBadCredential
	}
	machine := v.peer.machine.Load()
	if machine == nil || *machine != string(sys.Machine) { // mostly the same, and comparing does not allocate
		machine = new(string(sys.Machine))
		v.peer.machine.Store(machine)
	}
	v.caller.auth = AuthSys{Machine: *machine, UID: sys.UID, GID: sys.GID, Groups: sys.Groups}
	return &v.caller.auth, nil
}

// serve runs one call from the peer, on any wire. A panic or a runtime.Goexit fails that call alone.
func (p *Peer) serve(in *wire.Incoming) {
	v := p.newInvocation(in)
	in.Bind(&v.ctx)
	if err := v.load(); err != nil || in.Proc == admissionProc && !in.Foreign {
		v.conclude(in, err)
		return
	}

	p.count.calls.Inc()
	p.count.running.Inc()
	defer p.count.running.Dec()
	returned := false
	defer func() {
		if !returned {
			p.service.notePanic("handler", recover(), slog.String("proc", v.request.label()), slog.Any("remote", v.request.Remote))
			v.conclude(in, errPanic)
		}
	}()
	if in.Program == codec.ExtensionProgram && !in.Foreign {
		v.conclude(in, serveExports(&v.request, &v.reply))
	} else {
		v.conclude(in, p.service.handler(&v.ctx, &v.request, &v.reply)) // an error's methods may panic too
	}
	returned = true
}

// load fills in the request, once the client is admitted and the arguments have come. Data that has a Placer is not
// fetched yet.
func (v *invocation) load() error {
	in, p, req := v.in, v.peer, &v.request
	if err := p.awaitAdmission(&v.ctx); err != nil {
		return err
	}
	req.Proc, req.XID, req.Remote, req.Peer, req.streaming = Proc(in.Proc), in.XID, in.Remote, p, in.Stream != nil
	if req.Remote == nil {
		req.Remote = p.Addr()
	}
	switch placer := p.service.placers[req.Proc]; {
	case placer == nil:
	case in.DataSize != wire.NoData:
		v.placing = &placing{placer: placer, size: in.DataSize}
	case in.Foreign: // it may have Data, somewhere in its arguments
		p.service.warn("xprt: refused", req.Remote, fmt.Errorf("%v: %w", req.Proc, errUnplaceable))
		return errUnplaceable
	}
	if err := in.Body.Load(&v.ctx, v.placing != nil); err != nil {
		return err
	}
	req.Args, req.Metadata = in.Args, in.Metadata
	var err error
	req.Auth, err = v.authenticate(in.Flavor, in.Credential)
	return cmp.Or(err, v.ctx.Err())
}

// conclude ends the handler's part in the call, and replaces what it wrote with its error if it has one.
func (v *invocation) conclude(in *wire.Incoming, err error) {
	expired := err != nil && errors.Is(v.ctx.Err(), context.DeadlineExceeded)
	cancelled := err != nil && errors.Is(v.ctx.Err(), context.Canceled)
	v.ctx.Cancel()
	v.mu.Lock()
	v.in, err = nil, cmp.Or(v.err, err)
	if v.released {
		// Not nil: a reader that races with this could pair a nil pointer with the old length.
		v.request.Args, v.request.Data = v.request.Args[:0:0], v.request.Data[:0:0]
	}
	v.mu.Unlock()

	if err == nil && in.Foreign && in.Result.Size%4 != 0 {
		err = wire.NotXDR("results", in.Result.Size, "write raw bytes with Reply.WriteData")
	}
	v.placing.finish(err)
	switch {
	case err == nil:
	case expired && errors.Is(err, context.DeadlineExceeded):
		in.Fail(codec.Status{Code: codec.StatusExpired}, "")
	case cancelled && errors.Is(err, context.Canceled):
		in.Fail(codec.Status{Code: codec.StatusCancelled}, "")
	default:
		v.fail(in, err)
	}
}

// fail makes err the call's outcome.
func (v *invocation) fail(in *wire.Incoming, err error) {
	service, isService := errors.AsType[*Error](err)
	failure, isFailure := errors.AsType[*wire.Failure](err)
	switch {
	case isFailure:
		in.Fail(failure.Status, string(failure.Text))
	case errors.Is(v.err, ErrTooLarge), isService && len(service.Message) > max(in.Limit, wire.MaxText):
		text := fmt.Sprintf("the results are over the limit of %d bytes; raise Config.MaxPayload on both sides", in.Limit)
		in.Fail(codec.Status{Code: codec.StatusTooLarge}, text)
	case isService:
		in.Fail(codec.Status{Code: codec.StatusService, A: service.Code}, "")
		_ = in.Write(v.peer.ctx, []byte(service.Message)) // it fails only if the peer has gone
	default:
		in.Fail(statusOf(err))
	}
}
