package xgrpc

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/goxprt/xprt/transport"
	"github.com/goxprt/xprt/transport/rpc"
)

// An ending is how a handler has failed.
type ending struct {
	status          *status.Status
	header, trailer metadata.MD
}

// handlerError returns the status error that stands for a handler's error, which is not nil.
func handlerError(err error) error {
	switch s, ok := status.FromError(err); {
	case !ok:
		return status.FromContextError(err).Err()
	case s.Code() == codes.OK:
		return status.Error(codes.Unknown, err.Error())
	}
	return err
}

// pack returns the error that carries e. Package rpc's middleware can read its code and its text; all else follows a NUL.
func (e ending) pack() *rpc.Error {
	p := e.status.Proto()
	text, _, cut := strings.Cut(p.Message, "\x00")
	if !cut && len(p.Details)+len(e.header)+len(e.trailer) == 0 {
		return &rpc.Error{Code: uint32(p.Code), Message: text}
	}
	b := appendString(append([]byte(text), 0), p.Message[len(text):])
	b = appendMetadata(appendMetadata(b, e.header), e.trailer)
	b, err := proto.MarshalOptions{}.MarshalAppend(b, &spb.Status{Details: p.Details})
	if err != nil {
		return &rpc.Error{Code: uint32(codes.Internal), Message: "xgrpc: cannot marshal the status's details: " + err.Error()}
	}
	return &rpc.Error{Code: uint32(p.Code), Message: string(b)}
}

func unpack(err *rpc.Error) (e ending) {
	s := new(spb.Status)
	text, tail, more := strings.Cut(err.Message, "\x00")
	if more {
		p := parser{rest: []byte(tail)}
		text += p.string()
		e.header, e.trailer = p.metadata(), p.metadata()
		if proto.Unmarshal(p.rest, s) != nil {
			p.fail(errMalformed)
		}
		if p.err != nil {
			return ending{status: status.Convert(p.err)}
		}
	}
	if s.Code, s.Message = int32(err.Code), text; s.Code == 0 { // from middleware; a failure cannot be OK
		s.Code = int32(codes.Unknown)
	}
	e.status = status.FromProto(s)
	return e
}

// A transportError is an error of package rpc with the status that stands for it. It matches either.
type transportError struct {
	status *status.Status
	cause  error
}

func (e *transportError) Error() string              { return e.status.String() }
func (e *transportError) GRPCStatus() *status.Status { return e.status }
func (e *transportError) As(target any) bool         { return errors.As(e.cause, target) }

// Is hides a connection's io.EOF, which interceptors would take for success.
func (e *transportError) Is(target error) bool {
	return target != io.EOF && errors.Is(e.cause, target) || errors.Is(e.status.Err(), target)
}

// withStatus gives a status to an error of package rpc, from a call under ctx.
func withStatus(ctx context.Context, err error) error {
	if own, ok := errors.AsType[interface {
		error
		GRPCStatus() *status.Status
	}](err); ok && own.GRPCStatus() != nil {
		return &transportError{own.GRPCStatus(), err}
	}
	if ended := ctx.Err(); ended != nil && errors.Is(err, ended) {
		s := status.FromContextError(ended)
		if errors.Is(err, rpc.ErrNotSent) { // it may say what it was waiting for
			s = status.New(s.Code(), err.Error())
		}
		return &transportError{s, err}
	}
	return &transportError{status.New(codeOf(err), err.Error()), err}
}

// codeOf tries the more telling matches first: a lost connection may also be closed, or have timed out.
func codeOf(err error) codes.Code {
	is := func(targets ...error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
	_, noVersion := errors.AsType[*rpc.VersionError](err)
	_, denied := errors.AsType[rpc.AuthError](err)
	_, noDial := errors.AsType[*net.OpError](err)
	switch {
	case noDial, is(rpc.ErrOutcomeUnknown, transport.ErrConnLost, transport.ErrRefused):
		return codes.Unavailable
	case noVersion, is(rpc.ErrProgramUnavailable, rpc.ErrProcedureUnavailable, errors.ErrUnsupported):
		return codes.Unimplemented
	case denied:
		return codes.Unauthenticated
	case is(rpc.ErrTooLarge, rpc.ErrTooManyStreams, transport.ErrMemoryLimit):
		return codes.ResourceExhausted
	case is(context.DeadlineExceeded):
		return codes.DeadlineExceeded
	case is(context.Canceled, net.ErrClosed):
		return codes.Canceled
	case is(rpc.ErrSystem, rpc.ErrGarbageArgs, rpc.ErrBufferExposed):
		return codes.Internal
	case is(rpc.ErrNotSent):
		return codes.Unavailable
	}
	return codes.Unknown
}
