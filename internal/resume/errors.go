package resume

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/verbs"
	"github.com/goxprt/xprt/verbs/soft"
)

// Errors that package transport exports, and documents.
var (
	ErrLost    error = &endError{"connection lost: the peer no longer knows it", syscall.ECONNRESET}
	ErrExpired error = &endError{"connection lost: not resumed within the resume window", syscall.ETIMEDOUT}
	ErrRefused       = errors.New("the listener refused the connection")
)

// An endError matches the errno that TCP would give in its place, but does not wrap it. ETIMEDOUT reports Timeout,
// which callers take for a deadline after which they may try again.
type endError struct {
	text  string
	onTCP syscall.Errno
}

func (e *endError) Error() string        { return e.text }
func (e *endError) Is(target error) bool { return target == e.onTCP }

// ErrDropped is the cause of a link's end after [Session.Reconnect].
var ErrDropped = errors.New("the link was dropped on request")

var (
	errDisplaced      = errors.New("another link took over")
	errOver           = errors.New("the connection has ended")
	errFinished       = errors.New("the listener has finished with the connection")
	errUnconfirmed    = errors.New("the link failed during the handshake")
	errUnproven       = errors.New("the path connects, but a full-size message does not cross it")
	errPathSilent     = errors.New("the path went silent, and another answered")
	errNotNeeded      = errors.New("the link is no longer needed")
	errNoAnswer       = errors.New("no answer came")
	errOutOfTurn      = fmt.Errorf("%w: the peer spoke out of turn", codec.ErrMalformed)
	errOtherListener  = fmt.Errorf("%w (was the server restarted?); dial again", ErrLost)
	errListenerClosed = fmt.Errorf("%w: the link failed, and the listener is closed", ErrLost)
)

// Network is the network's name in errors.
const Network = "xprt"

// OpError wraps the failure of a dial or a listen on addr, as package net would.
func OpError(op, addr string, err error) error {
	if inner, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost repeats the address
		err = inner.Err
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = timeoutError{err}
	}
	return &net.OpError{Op: op, Net: Network, Addr: Addr(addr), Err: err}
}

// timeoutError makes a wrapped time-out visible to net.OpError, which does not unwrap.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }

// An Addr is an address as the user wrote it.
type Addr string

// Network implements [net.Addr].
func (Addr) Network() string  { return Network }
func (a Addr) String() string { return string(a) }

// verdictError turns a listener's answer into an error. The reason is the peer's text.
func verdictError(v codec.Verdict, reason string) error {
	switch v {
	case codec.WrongVersion:
		return fmt.Errorf("%w: %q; run releases of xprt that share a version", verbs.ErrVersion, reason)
	case codec.WrongService:
		return fmt.Errorf("%w of this kind: %q", verbs.ErrForeignPeer, reason)
	case codec.Unknown:
		return fmt.Errorf("%w: it has ended there; dial again", ErrLost)
	case codec.Expired:
		return fmt.Errorf("%w of the listener; dial again, or raise its Config.ResumeWindow", ErrExpired)
	}
	return fmt.Errorf("%w: %q", ErrRefused, reason)
}

// rejectError explains a failed Connect with the listener's refusal, if it gave one.
func rejectError(err error) error {
	reject, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		return err
	}
	if r, bad := codec.ParseRefusal(reject.Data); bad == nil {
		return verdictError(r.Verdict, r.Reason)
	}
	return fmt.Errorf("%w and gave no reason: it has too many pending handshakes, is closing, or is not an xprt peer", ErrRefused)
}

// final reports whether a redial that met err can never succeed.
func final(err error) bool {
	return errors.Is(err, ErrLost) || errors.Is(err, ErrExpired) || errors.Is(err, verbs.ErrVersion)
}

// isAnswer reports whether a dial that failed with err did reach a listener.
func isAnswer(err error) bool {
	return final(err) || errors.Is(err, ErrRefused) || errors.Is(err, verbs.ErrForeignPeer) ||
		errors.Is(err, errUnconfirmed) || errors.Is(err, errUnproven) || errors.Is(err, errOutOfTurn)
}

// NotXprt reports whether a dial failed because something else than xprt has the TCP port.
func NotXprt(err error) bool { return errors.Is(err, soft.ErrPlainPeer) }

// sourcePortTaken reports whether another source port might work. On iWARP the connection manager
// picks one without asking TCP, which may have it.
func sourcePortTaken(err error) bool {
	return (errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, syscall.EADDRINUSE)) && !errors.Is(err, verbs.ErrNoDevice)
}

// probeError explains a probe that got no answer. It does not wrap the cause, which callers must not match.
func probeError(cause error) error {
	return fmt.Errorf("%w (%s); check that both ends and all between have one MTU", errUnproven, cause.Error())
}

// A failure is why one path of a round came to nothing.
type failure struct {
	path path
	err  error
}

func (f failure) lacksRDMA() bool {
	return errors.Is(f.err, verbs.ErrUnsupported) || errors.Is(f.err, verbs.ErrNoDevice)
}

// summarize makes one error of a round's look-ups and failures. That RDMA is absent is left out when
// something else was tried, since it is not why the round failed.
func summarize(errs []error, failures []failure) error {
	if tried := slices.DeleteFunc(slices.Clone(failures), failure.lacksRDMA); len(tried) > 0 {
		failures = tried
	} else if len(failures) > 0 {
		failures = failures[:1]
	}
	if len(errs) == 0 && len(failures) == 1 {
		return failures[0].err
	}
	for _, f := range failures {
		errs = append(errs, fmt.Errorf("%v: %w", f.path, f.err))
	}
	if len(errs) == 0 {
		return verbs.ErrNoDevice
	}
	err := errs[0]
	for _, more := range errs[1:] {
		err = fmt.Errorf("%w; %w", err, more)
	}
	return err
}
