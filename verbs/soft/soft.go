// Package soft is a verbs device in pure Go, over TCP or in memory.
//
// It is as strict as the strictest real device, so that code which works on it works on hardware: a
// queue has exactly the depth asked for and frees an entry only when a completion is polled, every
// key, range and access right is checked, a completion queue overrun is fatal, the accepting side may
// not send first, and objects must be closed in order. A [Personality] adds the traits of particular
// devices.
//
// In memory, a work request runs inside PostSend and its errors are those of InfiniBand. Over TCP,
// as on iWARP, a Send or an RDMA Write completes once its bytes are written; if the peer then refuses
// it, both queue pairs fail and the connection ends.
//
// # The TCP wire, version 1
//
// One link is one TCP connection. Nothing is encrypted or authenticated. The dialer sends a greeting with the word
// "connect", and the listener answers with "accept" or "reject". A greeting is text that ends in an empty line, so that a
// line-based server such as HTTP's answers at once:
//
//	"XPRT/" version " " word " " hex CR LF CR LF
//	XPRT/1 connect 010203046869
//
// The version is decimal, 1 to 65535, without leading zeros. The hex is sent in lower case and read in either. Its first
// four bytes are the initiator depth, the responder depth, the retries (unused) and the RNR retries, all zero in a
// rejection. The rest is private data: at most 56 bytes to connect, 196 to accept and 148 to reject. A side may have
// as many Reads in progress as the smaller of its initiator depth and the peer's responder depth.
//
// After its greeting the dialer is silent until the answer, and the listener until the dialer's first frame. A listener
// that reads another version rejects with its own; one whose backlog is full rejects without data; and one that reads
// anything else closes the connection. A dialer fails with [verbs.ErrVersion] or [verbs.ErrForeignPeer].
//
// Binary frames follow, big-endian. Each starts with a kind (1 byte), a code (1), zeros (2) and a length (4) of up
// to 2^30. A Write and a Read add an rkey (4) and an address (8). If the payload has 512 bytes or more, the header is padded
// to 32, which makes the kernel's copies faster on some processors.
//
//	1 Send       the payload is for the next receive
//	2 Write      the payload is to be stored; an empty Write's key is not checked
//	3 Read       asks for length bytes, at least 1
//	4 Response   the payload answers the oldest unanswered Read
//	5 Terminate  the sender's queue pair has failed; only this kind has a code
//	6 Close      means the same as the end of the stream
//
// Frames are never interleaved. Requests take effect in the order posted, so a Send proves that the Writes before it
// have landed. A Read's bytes are fetched when its Response is written, so they may show later requests; if its key is
// revoked meanwhile, the stream ends there. Binding and invalidating a window send nothing. If a Send finds no
// receive, the receiver stops reading for up to 50 ms for each of its own RNR retries, or for ever with 7. No length
// makes a receiver allocate.
//
// A side that cannot honour a frame fails its queue pair, sends a Terminate if it can, and closes. The other side's
// oldest uncompleted request then gets the code's status, although the one at fault may have completed already:
//
//	0 StatusOther          a malformed frame, or a local fault
//	1 StatusRemoteInvalid  a Send larger than the receive, or too many Reads
//	2 StatusRemoteAccess   a bad or revoked key, range or right
//	3 StatusRNRExceeded    no receive was posted
//	4 StatusRetryExceeded  the queue pair had failed already
//
// To disconnect is to close the connection. The first side closes in the ordinary way, so that what it wrote still
// arrives, and the second answers with a reset, which leaves neither in TIME_WAIT. Two more rules spare a dialer's
// ports behind a proxy. On Linux the first side resets too, if all its bytes are acknowledged. Elsewhere a
// dialer sends a Close frame, and waits up to 2 s for the peer to close first.
//
// # Costs
//
// On Linux, Poll reads the sockets itself, and a CQ's goroutine takes over when nobody polls. A link costs one
// descriptor, and a CQ two. On other systems, or if no second descriptor is free while it starts, a link also has
// two goroutines. In memory there are neither.
package soft

import (
	"fmt"
	"syscall"

	"github.com/goxprt/xprt/verbs"
)

var (
	defaultTCP = NewTCP(Personality{})
	defaultMem = NewMem(Personality{})
)

// TCP returns the process-wide provider named "tcp".
func TCP() verbs.Provider { return defaultTCP }

// Mem returns the process-wide provider named "mem", which connects within the process.
func Mem() verbs.Provider { return defaultMem }

// NewTCP returns a provider named "tcp" with a device of its own.
func NewTCP(p Personality) verbs.Provider { return newTCP(p, havePoller) }

// NewMem returns a provider named "mem" with a device and a name space of its own.
func NewMem(p Personality) verbs.Provider {
	return &memProvider{dev: newDevice("mem", p, false), listeners: map[string]*memListener{}}
}

// invalid reports a call that a real device refuses with EINVAL.
func invalid(format string, args ...any) error {
	return fmt.Errorf("soft: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// busy reports a Close out of order.
func busy(what, users string) error {
	return fmt.Errorf("soft: the %s is in use; close its %s first: %w", what, users, syscall.EBUSY)
}

func closed(what string) error { return fmt.Errorf("soft: %s: %w", what, verbs.ErrClosed) }

func needsOwnPort(addr string) error {
	return fmt.Errorf("soft: listen on %q: %w", addr, verbs.ErrNeedsOwnPort)
}

// A pad is one cache line. It separates fields that different cores write, to avoid false sharing.
type pad [64]byte
