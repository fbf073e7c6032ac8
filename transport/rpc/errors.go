package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/oncrdma"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// The statuses of RFC 5531 that carry no detail, to match with [errors.Is]. A handler returns one,
// wrapped or not, to answer with that status. Any other error of a handler but an [*Error]
// becomes ErrSystem.
var (
	// ErrProgramUnavailable is PROG_UNAVAIL.
	ErrProgramUnavailable = errors.New("the server does not have the program")
	// ErrProcedureUnavailable is PROC_UNAVAIL.
	ErrProcedureUnavailable = errors.New("the program does not have the procedure")
	// ErrGarbageArgs is GARBAGE_ARGS.
	ErrGarbageArgs = errors.New("the arguments could not be decoded")
	// ErrSystem is SYSTEM_ERR. From an xprt server it comes with the text of the handler's error,
	// or says that the server is out of memory.
	ErrSystem = errors.New("the call failed on the server")
)

// Errors of the transport, to match with [errors.Is]. A call may also fail with its context's
// error, with [net.ErrClosed], and with the errors of package transport.
var (
	// ErrOutcomeUnknown means that the call may or may not have run, and was not sent again: the
	// server was restarted, the resume window passed, or the link to a server that is not xprt failed.
	ErrOutcomeUnknown = errors.New("outcome unknown: the call may have run")
	// ErrTooLarge means that the arguments or the results are over [Config].MaxPayload on either side,
	// or that a call's metadata is over its limit.
	ErrTooLarge = wire.ErrTooLarge
	// ErrTooManyStreams means that the client has the server's [Config].MaxStreams open.
	ErrTooManyStreams = wire.ErrTooManyStreams
	// ErrNoCallbacks means that a [Peer] takes no calls: it has no [Config].Callbacks, or is not xprt.
	ErrNoCallbacks = errors.New("the client serves no callbacks; set its Config.Callbacks")
	// ErrChunk is ERR_CHUNK: the server could not use the call's chunks.
	ErrChunk = oncrdma.ErrChunk
)

// An Error is a service's own error. One that a handler returns, wrapped or not, reaches the caller
// whole, where [errors.As] finds it. Callers that are not xprt get [ErrSystem].
type Error struct {
	Code    uint32 // the service chooses its meaning
	Message string
}

// Error implements error. It quotes Message, which may be a peer's text.
func (e *Error) Error() string { return fmt.Sprintf("error %d: %q", e.Code, e.Message) }

// Is makes errors with the same Code match.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && other != nil && other.Code == e.Code
}

// A Layer is a protocol that has versions.
type Layer string

// Values of [VersionError].Layer.
const (
	LayerProgram   Layer = "the program"   // PROG_MISMATCH
	LayerRPC       Layer = "ONC RPC"       // RPC_MISMATCH
	LayerTransport Layer = "RPC-over-RDMA" // ERR_VERS
)

// A VersionError says which versions the server has, the one asked for not being among them.
type VersionError struct {
	Layer     Layer
	Low, High uint32
}

// Error implements error.
func (e *VersionError) Error() string {
	return fmt.Sprintf("the server has only versions %d to %d of %s", e.Low, e.High, e.Layer)
}

// An AuthError is AUTH_ERROR, with the reason. A handler returns one to deny a call.
type AuthError uint32

// Reasons to deny a call.
const (
	AuthBadCredential      AuthError = 1
	AuthRejectedCredential AuthError = 2
	AuthBadVerifier        AuthError = 3
	AuthRejectedVerifier   AuthError = 4
	AuthTooWeak            AuthError = 5
)

// Error implements error.
func (e AuthError) Error() string {
	why := [...]string{"", "bad credential", "rejected credential", "bad verifier", "rejected verifier", "credential too weak"}
	if e == 0 || e >= AuthError(len(why)) {
		return fmt.Sprintf("the server denied the call: reason %d", uint32(e))
	}
	return "the server denied the call: " + why[e]
}

var plainStatuses = map[codec.ReplyStatus]error{
	codec.ProgramUnavailable:   ErrProgramUnavailable,
	codec.ProcedureUnavailable: ErrProcedureUnavailable,
	codec.GarbageArgs:          ErrGarbageArgs,
	codec.SystemError:          ErrSystem,
}

// statusOf returns the status that stands for a handler's error, and any text that the status does not imply.
func statusOf(err error) (status codec.Status, text string) {
	if v, ok := errors.AsType[*VersionError](err); ok && v.Layer != LayerTransport {
		status = codec.Status{Code: codec.ProgramMismatch, A: v.Low, B: v.High}
		if v.Layer == LayerRPC {
			status.Code = codec.RPCMismatch
		}
		return status, ""
	}
	if why, ok := errors.AsType[AuthError](err); ok {
		return codec.Status{Code: codec.AuthFailed, A: uint32(why)}, ""
	}
	status.Code = codec.SystemError
	for _, code := range []codec.ReplyStatus{codec.ProgramUnavailable, codec.ProcedureUnavailable, codec.GarbageArgs} {
		if errors.Is(err, plainStatuses[code]) {
			status.Code = code
		}
	}
	text = strings.TrimPrefix(strings.TrimPrefix(err.Error(), plainStatuses[status.Code].Error()), ": ")
	if status.Code == codec.SystemError && errors.Is(err, context.DeadlineExceeded) {
		status.Code = codec.StatusNestedDeadline
	}
	return status, text
}

// callError turns what a wire has returned for a call into the API's error.
func callError(err error) error {
	if ended, ok := errors.AsType[*wire.Ended](err); ok {
		return fmt.Errorf("%w: %w", ErrOutcomeUnknown, cmp.Or(ended.Cause, errLeft))
	}
	if v, ok := errors.AsType[*oncrdma.VersionError](err); ok {
		return &VersionError{Layer: LayerTransport, Low: v.Low, High: v.High}
	}
	f, ok := errors.AsType[*wire.Failure](err)
	if !ok {
		return err
	}
	switch err = plainStatuses[f.Code]; f.Code {
	case codec.ProgramMismatch:
		return &VersionError{Layer: LayerProgram, Low: f.A, High: f.B}
	case codec.RPCMismatch:
		return &VersionError{Layer: LayerRPC, Low: f.A, High: f.B}
	case codec.AuthFailed:
		return AuthError(f.A)
	case codec.StatusService:
		return &Error{Code: f.A, Message: string(f.Text)}
	case codec.StatusCancelled:
		return context.Canceled
	case codec.StatusExpired:
		return context.DeadlineExceeded
	case codec.StatusWentAway:
		return errServerLeft
	case codec.StatusNestedDeadline:
		err = fmt.Errorf("%w: %w", ErrSystem, context.DeadlineExceeded)
	case codec.StatusTooLarge:
		err = ErrTooLarge
	case codec.StatusRefused:
		err = resume.ErrRefused
	}
	switch {
	case err == nil:
		return wire.Violation("a reply has the unknown status %d", f.Code)
	case len(f.Text) == 0:
		return err
	}
	return fmt.Errorf("%w: %q", err, f.Text[:min(len(f.Text), wire.MaxText)])
}

// withCause adds cause, which says why no server was reached and may be nil, to the error of a call. The result must
// not match the end of the call's context, or of the client, just because the cause does.
func withCause(err, cause error) error {
	switch {
	case cause == nil:
		return err
	case errors.Is(cause, context.DeadlineExceeded), errors.Is(cause, context.Canceled), errors.Is(cause, net.ErrClosed):
		return fmt.Errorf("%w; %s", err, cause.Error())
	}
	return fmt.Errorf("%w; %w", err, cause)
}

// ErrNotSent matches the error of a call that never left this process, beside the error's cause. Such a
// call has not run and never will, so it is safe to make again. No other call's error matches.
var ErrNotSent = errors.New("the call was not sent")

// markSent returns err such that it matches ErrNotSent exactly if the call was not sent.
func markSent(err error, sent bool) error {
	switch claimed := errors.Is(err, ErrNotSent); {
	case sent && claimed:
		return hidingError{err, ErrNotSent}
	case !sent && !claimed:
		return notSentError{err}
	}
	return err
}

type notSentError struct{ error }

func (e notSentError) Unwrap() error      { return e.error }
func (notSentError) Is(target error) bool { return target == ErrNotSent }

// A hidingError matches all that its cause does, except hidden. So it cannot have an Unwrap.
type hidingError struct {
	error
	hidden error
}

func (e hidingError) Is(target error) bool { return target != e.hidden && errors.Is(e.error, target) }
func (e hidingError) As(target any) bool   { return errors.As(e.error, target) }
