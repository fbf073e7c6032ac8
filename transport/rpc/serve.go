package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"runtime/debug"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/quota"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

var errPanic = errors.New("the handler panicked")

// A service is what runs the calls of a server's clients, or a client's callbacks.
type service struct {
	cfg     *settings
	handler Handler // nil if there is no Mux
	placers map[Proc]Placer
	hooks   hooks
	quota   *quota.Quota
	panics  atomic.Uint64
}

// newService takes a copy of mux, which may be nil.
func newService(cfg *settings, mux *Mux) *service {
	s := &service{cfg: cfg, quota: quota.New(cfg.MaxMemory)}
	if mux != nil {
		s.handler, s.placers = mux.handler(), maps.Clone(mux.placers)
	}
	return s
}

// wireConfig returns the settings of the session with p.
func (s *service) wireConfig(p *Peer, counters *wire.Counters) wire.Config {
	cfg := wire.Config{
		Credits: s.cfg.Credits, MaxPayload: s.cfg.MaxPayload, MaxStreams: s.cfg.MaxStreams,
		Quota: s.quota, ResumeWindow: s.cfg.links.ResumeWindow, Counters: counters,
	}
	if s.handler != nil {
		cfg.Serve = p.serve
	}
	if s.cfg.links.KeepAlive >= 0 {
		cfg.PeerTimeout = s.cfg.links.PeerTimeout
	}
	return cfg
}

// bulkConfig returns the settings of the one-sided transfers with p.
func (s *service) bulkConfig(p *Peer, share *region.Share) bulk.Config {
	cfg := bulk.Config{Trusted: s.cfg.TrustedPeers, Share: share}
	if p.exports != nil {
		cfg.Find = p.exports.find
	}
	if s.cfg.links.KeepAlive >= 0 {
		cfg.PeerTimeout = s.cfg.links.PeerTimeout
	}
	return cfg
}

func (s *service) warn(msg string, addr net.Addr, cause error) {
	if logger := s.cfg.links.Logger; logger != nil {
		logger.LogAttrs(context.Background(), slog.LevelWarn, msg, slog.Any("remote", addr), slog.String("cause", cause.Error()))
	}
}

// notePanic counts and logs a panic of the user's code. Call it from the deferred function.
func (s *service) notePanic(what string, cause any, attrs ...slog.Attr) {
	s.panics.Inc()
	if logger := s.cfg.links.Logger; logger != nil {
		attrs = append(attrs, slog.Any("panic", cause), slog.String("stack", string(debug.Stack())))
		logger.LogAttrs(context.Background(), slog.LevelError, "xprt: "+what+" panicked", attrs...)
	}
}

// serve is the life of a call of the peer's, on any wire. A panic or a runtime.Goexit fails that call alone.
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

// load fills in the request, once the client is admitted and the arguments have come. Data that has a Placer stays behind.
func (v *invocation) load() error {
	in, p, req := v.in, v.peer, &v.request
	if err := p.awaitVerdict(&v.ctx); err != nil {
		return err
	}
	req.Proc, req.XID, req.Remote, req.Peer, req.streaming = Proc(in.Proc), in.XID, in.Remote, p, in.Stream != nil
	if req.Remote == nil {
		req.Remote = p.Addr()
	}
	switch placer := p.service.placers[req.Proc]; {
	case placer == nil:
	case in.DataSize != wire.NoData:
		v.landing = &landing{placer: placer, size: in.DataSize}
	case in.Foreign: // it may have Data, somewhere in its arguments
		p.service.warn("xprt: refused", req.Remote, fmt.Errorf("%v: %w", req.Proc, errUnplaceable))
		return errUnplaceable
	}
	if err := in.Body.Load(&v.ctx, v.landing != nil); err != nil {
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
	v.landing.finish(err)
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
		in.Fail(codec.Status{Code: codec.StatusTooLarge}, overLimit(in.Limit))
	case isService:
		in.Fail(codec.Status{Code: codec.StatusService, A: service.Code}, "")
		_ = in.Write(v.peer.ctx, []byte(service.Message)) // it fails only if the peer has gone
	default:
		h, text := statusOf(err)
		status := codec.Status{Code: h.Status, A: cmp.Or(h.Low, h.Why), B: h.High}
		if status.Code == codec.SystemError && errors.Is(err, context.DeadlineExceeded) {
			status.Code = codec.StatusNestedDeadline
		}
		in.Fail(status, text)
	}
}
