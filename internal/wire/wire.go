// Package wire is where RPC's API meets the wires that carry it. As in net/http, a client's wire does a round
// trip, and a server's wire calls one function that serves. Each wire has its own lock.
package wire

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/quota"
)

// PayloadSlack is what bulk data adds to a payload: its length word and padding.
const PayloadSlack = 7

// Errors of a round trip. The API documents those that it exports.
var (
	ErrTooLarge       = errors.New("payload too large")
	ErrTooManyStreams = errors.New("too many streams are open")
	ErrAbsent         = errors.New("the server is out of reach or shutting down, and the call has NoWait")
	ErrGoingAway      = errors.New("the server is shutting down")
	ErrStalled        = errors.New("it held memory that others wait for, and moved none of it for Config.PeerTimeout")
)

// An Association is one connection that carries calls, or several to one peer. A call runs at most once within it.
type Association interface {
	// RoundTrip makes a call, and fills in its results. It fails with a [*Failure] that the peer has sent, with an
	// [*Ended], or with any other cause. When it returns, nothing touches the call's memory.
	RoundTrip(ctx context.Context, call *Call) error
	// Open makes a call that has a stream, and returns once that has been sent. The stream ends with ctx.
	Open(ctx context.Context, call *Call) (Stream, error)
	// GoAway has a server's association end once its calls have. It may be called again, and reports whether nothing
	// is left to wait for.
	GoAway() (idle bool)
	// End ends the association without waiting. A nil cause means an orderly close.
	End(cause error)
	// InFlight returns how many of this side's calls hold a credit.
	InFlight() int
}

// Config is one side's settings for an [Association].
type Config struct {
	Credits, MaxPayload, MaxStreams int

	Quota *quota.Quota
	// Serve runs a call of the peer's, and leaves the outcome in it. It may end its goroutine. It is nil on a side
	// that takes no calls.
	Serve func(*Incoming)
	// Leaving, if not nil, is called once when the association takes no more calls: at its end, or before. It must not
	// block, nor call the association.
	Leaving func(cause error)
	// Closed is called once the association has ended and closed its connection. idle waits until every Serve has returned.
	Closed func(cause error, idle func())
	// Lost is called, before Closed, for each of several connections that has ended alone, and has been closed. conn has no TLS.
	Lost func(conn net.Conn, cause error)

	// A peer that holds up others for PeerTimeout is dropped, or for ResumeWindow more if it has been away. A zero
	// PeerTimeout drops nobody.
	PeerTimeout, ResumeWindow time.Duration

	Counters *Counters
}

// TimedOut reports whether a peer that has held others up for this long is to be dropped.
func (c *Config) TimedOut(stalled time.Duration) bool {
	return c.PeerTimeout > 0 && stalled >= c.PeerTimeout
}

// Counters are the sums of all associations that share them.
type Counters struct {
	Sent, Received atomic.Uint64 // bytes
	CreditStalls   atomic.Uint64
	Resends        atomic.Uint64 // calls of a client that have gone on over a new link, or in a new association
}

// A Proc names a procedure.
type Proc struct{ Program, Version, Procedure uint32 }

// A Call is one call as its caller's wire sees it.
type Call struct {
	Proc
	Level            int    // the depth of nesting
	Credential       []byte // the body of an AUTH_SYS credential, or empty
	Metadata         map[string]string
	Args, Data, Into []byte
	MaxResults       int
	NoWait           bool

	// Set by the wire.
	XID                 uint32 // that of the last attempt on a standard wire, which a resend repeats; or 0
	Sent                bool   // some of it has left, so it may have run
	Results, ResultData []byte // the capacity of Results is used if it is enough
}

// Check refuses a call whose arguments are over limit.
func (c *Call) Check(limit int) error {
	if size := int64(len(c.Args)) + int64(len(c.Data)); size > int64(limit) {
		return TooLarge("arguments", size, limit)
	}
	return nil
}

// A Stream is messages both ways within one call. Package rpc documents the methods.
type Stream interface {
	Send(ctx context.Context, msg []byte) error
	// Recv with a nil buf returns memory from [GetBuffer], which package xgrpc gives back.
	Recv(ctx context.Context, buf []byte) ([]byte, error)
	CloseSend()
}

// A Failure is a status other than success.
type Failure struct {
	codec.Status
	Text []byte
}

// Error implements error.
func (f *Failure) Error() string { return fmt.Sprintf("status %d: %q", f.Code, f.Text) }

// Ended says that the association will not carry the call, or that the call's connection will not carry its reply.
type Ended struct {
	Cause error // nil after an orderly close by this side
}

// Error implements error.
func (e *Ended) Error() string { return fmt.Sprint("the association has ended: ", e.Cause) }

// TooLarge returns the error for a payload that is over the limit.
func TooLarge(what string, size int64, limit int) error {
	return fmt.Errorf("%w: %s of %d bytes are over the limit of %d; raise Config.MaxPayload on both sides", ErrTooLarge, what, size, limit)
}

// NotXDR returns the error for a payload that a peer which is not xprt cannot take.
func NotXDR(what string, size int, fix string) error {
	return fmt.Errorf("%s of %d bytes are not XDR, whose length is a multiple of 4, and this peer takes nothing else; %s", what, size, fix)
}

// Violation returns the error for something that the peer must not send.
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w from the peer: %s", codec.ErrMalformed, fmt.Sprintf(format, args...))
}
