package verbs

import "strconv"

// An Opcode says what a [SendWR] does.
type Opcode uint8

// Opcodes.
const (
	OpSend       Opcode = iota // deliver Buf into the peer's next receive
	OpWrite                    // RDMA Write: copy Buf to RemoteAddr under RKey
	OpRead                     // RDMA Read: fill Buf from RemoteAddr under RKey
	OpBind                     // bind Bind.Window to Buf, with RKey as its new key
	OpInvalidate               // revoke the local window whose key is RKey
)

// SendFlags modify a [SendWR].
type SendFlags uint8

// Flags of a [SendWR].
const (
	// SendSignaled asks for a completion on success. A failure always completes.
	SendSignaled SendFlags = 1 << iota
	// SendInline copies Buf during the post, so that it needs no LKey and is free at once.
	// It applies to OpSend and OpWrite of at most QP.MaxInline bytes.
	SendInline
	// SendSentinel declares that nothing will be posted to this queue afterwards. Devices ignore it;
	// the auditor of package verbstest checks it.
	SendSentinel
)

// A SendWR is a work request for a send queue. The device owns Buf until the request's
// completion, or a later one of the same queue, has been polled. Signal every Send and Write of
// 4 KiB or more: siw may read the Buf of an unsignalled one even after that.
type SendWR struct {
	ID         uint64 // returned in the completion
	Buf        []byte // within one region; may be empty for OpSend and OpWrite, which then need no keys
	RemoteAddr uint64
	Bind       *Bind // for OpBind; read during the post only
	LKey       uint32
	RKey       uint32
	Op         Opcode
	Flags      SendFlags
}

// Bind holds the arguments of an [OpBind].
type Bind struct {
	Window Window
	Region MR     // holds the request's Buf, and was registered with AccessBind
	Access Access // AccessRemoteRead, AccessRemoteWrite or both
}

// A RecvWR is a work request for a receive queue. The device owns Buf until the request's
// completion has been polled.
type RecvWR struct {
	ID       uint64 // returned in the completion
	Buf      []byte // not empty, and within one region that has AccessLocalWrite
	LKey     uint32
	Sentinel bool // declares the last post, as SendSentinel does
}

// A WC is a work completion. It does not say which queue it is from: put that in the ID.
type WC struct {
	ID     uint64
	QP     uint32 // the queue pair's number
	Len    uint32 // bytes received; garbage unless this is a receive with StatusOK
	Vendor uint32 // the device's own error code; garbage with StatusOK
	Status Status
}

// A Status is the outcome of a work request. Any but StatusOK means that the queue pair is in the
// error state. A send that failed may have reached the peer all the same.
type Status uint8

// Statuses.
const (
	StatusOK              Status = iota
	StatusFlushed                // the queue pair was in the error state
	StatusLocalLength            // the message was larger than the receive
	StatusLocalProtection        // Buf is not covered by LKey with the access needed
	StatusBindError              // a window could not be bound or invalidated
	StatusRemoteInvalid          // the peer refused the request, such as a Send too large for it
	StatusRemoteAccess           // the peer refused RKey, the range or the access
	StatusRNRExceeded            // the peer had no receive posted
	StatusRetryExceeded          // the peer did not answer
	StatusOther                  // any other failure
)

var statusText = [...]string{
	StatusOK:              "success",
	StatusFlushed:         "flushed",
	StatusLocalLength:     "message larger than the receive buffer",
	StatusLocalProtection: "local protection error",
	StatusBindError:       "memory window error",
	StatusRemoteInvalid:   "the peer refused the request",
	StatusRemoteAccess:    "remote access error",
	StatusRNRExceeded:     "the peer had no receive posted",
	StatusRetryExceeded:   "the peer did not answer",
	StatusOther:           "device error",
}

// String describes the status.
func (s Status) String() string {
	if int(s) < len(statusText) {
		return statusText[s]
	}
	return "status " + strconv.Itoa(int(s))
}
