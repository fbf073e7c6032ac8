package rpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

var (
	errPanic     = errors.New("the handler panicked")
	errNotACall  = errors.New("the chunks do not hold a call with the header's XID")
	errOverLimit = errors.New("the arguments are too large")
)

// unsized stands for the size of Data that a caller has not stated.
const unsized = -1

// A runner turns RPC messages into results, one at a time. Each worker has one.
type runner struct {
	server   *shared
	explain  bool // the client understands the text of an error, and faults in place of replies
	extended bool // it has codec.RPCExtended
	draft    draft
	cred     codec.SysCredential
	machine  string // of the last credential
}

// run makes res the result of the call in msg.
func (r *runner) run(t *task, msg []byte, res *result) {
	v := t.call
	r.draft.result, r.draft.server, r.draft.wire, r.draft.takesData = res, r.server, t.wire, t.takesData
	dataSize, err := r.parse(t, msg)
	switch {
	case err == nil:
	case errors.Is(err, errNotACall):
		res.fail(codec.FaultChunk, err.Error())
		return
	case errors.Is(err, errOverLimit):
		res.fail(codec.FaultTooLarge, rpcwire.OverLimit("arguments", r.server.cfg.MaxPayload))
		return
	default:
		r.conclude(v, v.request.XID, err)
		return
	}
	if dataSize != unsized && t.placement == nil {
		if placer := r.server.placers[v.request.Proc]; placer != nil {
			t.placement = &placement{placer: placer, size: dataSize, call: v}
		}
	}
	header := codec.ReplyHeader{XID: v.request.XID}
	res.Stream = header.Append(res.Stream)
	r.invoke(v, t.placement)
}

// parse fills in the request from msg, unless the call is not to run.
func (r *runner) parse(t *task, msg []byte) (dataSize int64, err error) {
	req := &t.call.request
	var call codec.CallHeader
	args, err := call.Parse(msg)
	if err != nil || call.XID != req.XID {
		return 0, errNotACall
	}
	dataSize = unsized
	if r.extended && call.Verifier == codec.VerifierSized && len(args) >= 4 {
		dataSize, args = int64(binary.BigEndian.Uint32(args)), args[4:]
	}
	if r.extended && (call.Verifier == codec.VerifierEnvelope || call.Verifier == codec.VerifierSized) {
		req.Metadata, args, err = codec.ParseEnvelope(args)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrGarbageArgs, err)
	case len(args) > r.server.cfg.MaxPayload+rpcwire.PayloadSlack:
		err = errOverLimit
	case call.RPCVersion != codec.RPCVersion:
		err = &VersionError{Layer: LayerRPC, Low: codec.RPCVersion, High: codec.RPCVersion}
	case call.Flavor != codec.AuthNone:
		req.Auth, err = r.authenticate(&call, t.credential)
	}
	if err != nil {
		return 0, err
	}
	req.Proc, req.Args = Proc{call.Program, call.Version, call.Procedure}, args
	return dataSize, t.call.ctx.Err()
}

// authenticate decodes the call's credential into room, or into new memory if that is nil.
func (r *runner) authenticate(call *codec.CallHeader, room *credential) (*AuthSys, error) {
	switch {
	case call.Flavor != codec.AuthSys:
		return nil, AuthRejectedCredential
	case r.cred.Parse(call.Credential) != nil:
		return nil, AuthBadCredential
	case room == nil:
		room = new(credential)
	}
	if r.machine != string(r.cred.Machine) { // mostly the same, and comparing does not allocate
		r.machine = string(r.cred.Machine)
	}
	room.auth = AuthSys{Machine: r.machine, UID: r.cred.UID, GID: r.cred.GID, Groups: append(room.groups[:0], r.cred.Groups...)}
	return &room.auth, nil
}

// invoke calls the handler. Its panic or its runtime.Goexit fails the call.
func (r *runner) invoke(v *invocation, pl *placement) {
	xid, returned := v.request.XID, false
	defer func() {
		if !returned {
			v.seal()
			r.server.notePanic("handler", recover(), slog.String("proc", v.request.label()), slog.Any("remote", v.request.Remote))
			r.conclude(v, xid, errPanic)
		}
	}()
	v.open(&r.draft)
	var err error
	switch {
	case pl != nil:
		err = pl.serve(r.server.handler)
	case v.request.Program == codec.ExtensionProgram && r.extended:
		err = serveExports(&v.request, &v.reply)
	default:
		err = r.server.handler(&v.ctx, &v.request, &v.reply)
	}
	v.seal()
	r.conclude(v, xid, err) // calls the error's methods, which may panic too
	returned = true
}

// notePanic counts and logs a panic of the user's code. Call it from the deferred function.
func (s *shared) notePanic(what string, cause any, attrs ...slog.Attr) {
	s.panics.Inc()
	if logger := s.cfg.links.Logger; logger != nil {
		attrs = append(attrs, slog.Any("panic", cause), slog.String("stack", string(debug.Stack())))
		logger.LogAttrs(context.Background(), slog.LevelError, "xprt: "+what+" panicked", attrs...)
	}
}

// conclude replaces what the handler wrote with its error, if it has one.
func (r *runner) conclude(v *invocation, xid uint32, err error) {
	res := r.draft.result
	if r.draft.err != nil {
		err = r.draft.err
	} else if n := len(res.Stream) - codec.ReplyHeaderSize; err == nil && n%4 != 0 && !r.extended {
		err = fmt.Errorf("results of %d bytes are not XDR, whose length is a multiple of 4, and this client takes "+
			"nothing else; write raw bytes with Reply.WriteData", n)
	}
	if err == nil {
		return
	}
	res.DataBlock = nil // the draft still owns it
	if own, ok := errors.AsType[*Error](err); ok && r.extended {
		res.empty()
		header := codec.ReplyHeader{XID: xid, Status: codec.SystemError}
		res.Stream = header.Append(res.Stream)
		if _, err = r.draft.write(codec.AppendServiceError(nil, own.Code, own.Message)); err == nil {
			return
		}
	}
	switch {
	case r.explain && errors.Is(r.draft.err, ErrTooLarge):
		res.fail(codec.FaultTooLarge, rpcwire.OverLimit("results", r.server.cfg.MaxPayload))
	case errors.Is(err, context.DeadlineExceeded) && errors.Is(v.ctx.Err(), context.DeadlineExceeded):
		res.fail(codec.FaultDeadline, "")
	default:
		header, text := statusOf(err)
		header.XID = xid
		res.empty()
		res.Stream = header.Append(res.Stream)
		if r.explain {
			res.Stream = rpcwire.AppendText(res.Stream, text)
		}
	}
}
