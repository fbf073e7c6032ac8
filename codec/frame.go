package codec

import (
	"math"
	"time"
)

// Sizes in a Conn's protocol.
const (
	FrameHeaderSize    = 32
	FragmentHeaderSize = 4
	// MaxFragment is the most bytes that a fragment header can announce.
	MaxFragment = 1<<30 - 1

	streamStateSize = 28
	roundTripUnit   = 16 * time.Microsecond
)

// FrameFlags are the flags of a [Frame].
type FrameFlags uint16

// Flags. A receiver ignores those that it does not know.
const (
	FrameMessages   FrameFlags = 1 << iota // the payload is part of a stream of fragments
	FrameFIN                               // the stream ends after the payload; the end takes one sequence number
	FrameClosed                            // the sender takes no more data
	FrameClosedSeen                        // the sender has seen FrameClosed
	FramePing                              // answer with any frame
	FrameRecall                            // give up the credits and the window that you are not using, and say FrameYield
	FrameBye                               // from the listener: both directions are finished, so hang up
	FrameReset                             // the sender has aborted the connection, or never accepted it, so end it with an error
	FrameMoved                             // from the listener: it has given up its port, so resume at Port
	FrameNotices                           // the payload is KeyMessages for this link, and no part of the stream
	FrameBlocked                           // the sender is short of credits or of window
	FrameYield                             // the answer to FrameRecall: the sender keeps no more than a first window beyond this frame's payload
)

// A Frame is the header of every message on a Conn's link after the commit and its confirmation.
// Ack and Limit are cumulative, so a frame with no payload need never be replayed.
type Frame struct {
	Flags     FrameFlags
	Grant     uint16        // further messages that the receiver may send
	Seq       uint64        // sequence number of the payload's first byte, or of the next to be sent
	Ack       uint64        // the sender has everything before this
	Limit     uint64        // the sender has room for everything before this
	Port      uint16        // with FrameMoved
	RoundTrip time.Duration // with FrameBlocked: the idle path's round trip, rounded up to 16 µs; about a second at most
}

// Put encodes the header into the first [FrameHeaderSize] bytes of b.
func (f *Frame) Put(b []byte) {
	_ = b[FrameHeaderSize-1]
	roundTrip := min((f.RoundTrip+roundTripUnit-1)/roundTripUnit, math.MaxUint16)
	be.PutUint64(b, uint64(f.Flags)<<48|uint64(f.Grant)<<32|uint64(roundTrip)<<16|uint64(f.Port))
	be.PutUint64(b[8:], f.Seq)
	be.PutUint64(b[16:], f.Ack)
	be.PutUint64(b[24:], f.Limit)
}

// Parse decodes the header of b into f and returns the payload.
func (f *Frame) Parse(b []byte) ([]byte, error) {
	if len(b) < FrameHeaderSize {
		return nil, malformed("a frame of %d bytes is shorter than its header", len(b))
	}
	f.Flags, f.Grant, f.Port = FrameFlags(be.Uint16(b)), be.Uint16(b[2:]), be.Uint16(b[6:])
	f.RoundTrip = time.Duration(be.Uint16(b[4:])) * roundTripUnit
	f.Seq, f.Ack, f.Limit = be.Uint64(b[8:]), be.Uint64(b[16:]), be.Uint64(b[24:])
	return b[FrameHeaderSize:], nil
}

// StreamState is a Conn's state in a [Commit] or a [Confirm].
type StreamState struct {
	Ack        uint64 // as in a Frame; the peer replays from here
	Limit      uint64
	Window     uint32 // the unread bytes that the sender holds at first; the smaller side's applies
	MaxMessage uint32 // the largest message that the sender takes; the smaller side's applies
	MaxWindow  uint32 // what the window may grow to; the smaller side's applies
}

// Append appends the encoded state to b.
func (s StreamState) Append(b []byte) []byte {
	b = be.AppendUint64(be.AppendUint64(b, s.Ack), s.Limit)
	return be.AppendUint32(be.AppendUint32(be.AppendUint32(b, s.Window), s.MaxMessage), s.MaxWindow)
}

// ParseStreamState decodes a state, which may be followed by fields of a later release.
func ParseStreamState(b []byte) (StreamState, error) {
	if len(b) < streamStateSize {
		return StreamState{}, malformed("a stream state of %d bytes is cut short", len(b))
	}
	return StreamState{
		Ack: be.Uint64(b), Limit: be.Uint64(b[8:]),
		Window: be.Uint32(b[16:]), MaxMessage: be.Uint32(b[20:]), MaxWindow: be.Uint32(b[24:]),
	}, nil
}

// A FragmentKind says what follows a fragment of a message.
type FragmentKind uint8

// Kinds of fragment.
const (
	FragmentMore  FragmentKind = iota // the message goes on
	FragmentLast                      // the message ends with this fragment
	FragmentAbort                     // the sender withdrew the message; this fragment is empty
)

// FragmentHeader encodes the header of a fragment of n bytes, at most [MaxFragment].
func FragmentHeader(kind FragmentKind, n int) (h [FragmentHeaderSize]byte) {
	be.PutUint32(h[:], uint32(kind)<<30|uint32(n))
	return h
}

// ParseFragmentHeader decodes the header of a fragment.
func ParseFragmentHeader(h [FragmentHeaderSize]byte) (kind FragmentKind, n int, err error) {
	word := be.Uint32(h[:])
	kind, n = FragmentKind(word>>30), int(word&MaxFragment)
	if kind > FragmentAbort || kind == FragmentAbort && n != 0 {
		return 0, 0, malformed("fragment header %#08x", word)
	}
	return kind, n, nil
}
