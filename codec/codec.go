// Package codec encodes and decodes every byte that xprt puts in a message or in connection private
// data. Its functions do no I/O and allocate nothing on the data path. Decoded slices alias the
// input, so they are valid only until its buffer is reposted. All integers are big-endian.
//
// docs/protocol.md and docs/rpc-wire.md have the protocols' rules. The layouts follow, with each field's
// size in bytes; the types say what the fields mean. Reserved bytes and unknown flags are sent as 0 and ignored.
//
// # A Conn
//
//	Hello        "xprt", version 1, length 1, service 1, flags 1, receive size 4, credits 2, instance 2;
//	             from a listener on IP also the dialer's address and its own, each as IPv6 16, port 2
//	Refusal      "xprt", version 1, verdict 1, length 1, the reason in UTF-8
//	probe        zeros: 16 KiB, or what both sides' buffers take if that is less
//	Commit       "xprtC", flags 1, reserved 2, id 16, generation 8, the state
//	Confirm      "xprtA", verdict 1, reserved 2, the state or a reason
//	StreamState  ack 8, limit 8, first window 4, largest message 4, largest window 4
//	Beat         "xprt", kind 1, reserved 3, arrived 8, pending 4
//	Frame        flags 2, grant 2, round trip 2 (in units of 16 µs), port 2, seq 8, ack 8, limit 8, the payload
//	fragment     4 bytes with the kind in the top two bits and the length in the rest, the bytes
//
// From bit 0 up, a hello's flags are Resume and OnTCP, and a commit's are Resume, Direct, Early and Standby.
// A hello is at offset 0 of the private data, or at 8 behind that of RFC 8797. A dialer's has at most 48 bytes, and a
// listener's 188. Its receive size is at least 1,024, and its credits are 3 to 4,096. A state's first window is at least
// 4,096, its largest is no less, and its limit is 0 until the windows are agreed.
//
// # RPC between xprt peers
//
// Fields have 4 bytes unless a size is given. The [Greeting] is the arguments and the results of [ProcGreeting], with
// record marking. Each [CallFrame] after it has a common start, its kind's fields, and length bytes of payload.
//
//	Greeting      credits, largest payload, flags, version, streams, allowance, secret 16
//	CallFrame     kind 1, flags 1, level 1, status 1, id, length
//	  call        prefix, size, data, program, version, procedure, offer, time-out 8
//	  reply       size, data, a, b, offer
//	  message     size, offer
//	  grant       offset, count
//	  consumed, allow, recall, return: count
//	prefix        nothing; or an AUTH_SYS credential as an XDR opaque, and metadata
//	metadata      entries 2; for each, key length 2, value length 2, key, value; n 1; n zeros, to a multiple of 4
//	KeyMessage    action 1, status 1, used 1, reserved 1, id, handle 24, segment, rkey, address 8
//	Handle        session 8, serial 8, size 8, whose top bit means writable
//	extents       count; for each, handle 24, offset 8, length
//	ExportResult  status, index
//
// A call's payload is its prefix, its arguments and its data, in that order. Metadata's keys are distinct. The handle of
// an offered section has session 0, and as its serial twice the offer, plus 1 for the section of data.
package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// ErrMalformed is matched by every error that bad input causes.
var ErrMalformed = errors.New("malformed message")

var be = binary.BigEndian

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: "+format, append([]any{ErrMalformed}, args...)...)
}
