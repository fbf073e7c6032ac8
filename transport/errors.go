package transport

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/mem"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/verbs"
)

// Errors to match with [errors.Is]. They come wrapped in a [*net.OpError], with the cause and the fix.
var (
	// ErrConnLost ends a Conn that cannot be resumed: the server has died or was restarted, or the peer
	// has aborted it. It matches syscall.ECONNRESET.
	ErrConnLost = resume.ErrLost
	// ErrResumeExpired ends a Conn that was without a link for [Config].ResumeWindow. It matches
	// syscall.ETIMEDOUT, but is final, so its Timeout method does not report true.
	ErrResumeExpired = resume.ErrExpired
	// ErrVersion means that the peer speaks another version of the protocol.
	ErrVersion = verbs.ErrVersion
	// ErrForeignPeer means that what answered is not an xprt listener of this kind.
	ErrForeignPeer = verbs.ErrForeignPeer
	// ErrRefused means that the listener is past one of its limits.
	ErrRefused = resume.ErrRefused
	// ErrMemoryLimit means that this process may not pin the memory needed; see ulimit -l.
	ErrMemoryLimit = mem.ErrLimit
	// ErrMessageTooLarge means that a message is larger than [Config].MaxMessage on either side.
	// Nothing was sent, and the Conn works on.
	ErrMessageTooLarge = errors.New("message too large")
)

var (
	errPeerClosed  = fmt.Errorf("the peer has closed the connection: %w", syscall.EPIPE)
	errReset       = fmt.Errorf("%w: it was aborted there, or its listener was closed before Accept", ErrConnLost)
	errAborted     = errors.New("the connection was aborted")
	errNoCredits   = errors.New("both sides spent their last credit on closing")
	errWriteClosed = fmt.Errorf("write after CloseWrite: %w", syscall.EPIPE)

	errStalled          = fmt.Errorf("it has acknowledged nothing for %v; delivery goes on while this process runs, and Flush before Close waits longer", stallLimit)
	errWriteInterrupted = errors.New("a Write was in progress, so Close did not wait; delivery goes on while this process runs")

	errWroteBytes    = errors.New("this direction carries bytes since the first Write; use another Conn for messages")
	errSentMessages  = errors.New("this direction carries messages since the first SendMessage; use another Conn for bytes")
	errPeerSendsData = errors.New("the peer sends bytes, not messages; use Read")
	errPeerSendsMsgs = errors.New("the peer sends messages; use ReceiveMessage")
)

// protocolError describes a violation by the peer.
func protocolError(format string, a, b uint64) error {
	return fmt.Errorf("%w from the peer: %s", codec.ErrMalformed, fmt.Sprintf(format, a, b))
}
