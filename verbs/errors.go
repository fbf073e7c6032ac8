package verbs

import "errors"

// Errors that providers wrap, adding the cause and its fix.
var (
	// ErrUnsupported means that the provider cannot work in this process: it was built without
	// it, or the libraries are missing.
	ErrUnsupported = errors.New("RDMA is not available")
	// ErrNoDevice means that no usable device exists, or none has or reaches the address.
	ErrNoDevice = errors.New("no RDMA device")
	// ErrDeviceGone means that the device was removed or has failed.
	ErrDeviceGone = errors.New("the RDMA device is gone")
	// ErrNeedsOwnPort means that the device takes its ports from TCP's, as iWARP does, and so
	// cannot listen beside a TCP listener.
	ErrNeedsOwnPort = errors.New("iWARP cannot share a port with TCP")
	// ErrOverrun means that a completion queue overflowed.
	ErrOverrun = errors.New("completion queue overrun")
	// ErrQueueFull means that a work request found no room in its queue.
	ErrQueueFull = errors.New("work queue full")
	// ErrClosed means that the object was closed.
	ErrClosed = errors.New("verbs object closed")
	// ErrForeignPeer means that something answered at the address, in another protocol.
	ErrForeignPeer = errors.New("not an xprt peer")
	// ErrVersion means that the peer speaks a version of the protocol that this side does not.
	ErrVersion = errors.New("protocol version mismatch")
)

// A RejectError says that a listener refused a connection request.
type RejectError struct {
	Data []byte // the listener's private data; empty or all zeros if it gave none
}

// Error implements error.
func (*RejectError) Error() string { return "the peer rejected the connection" }
