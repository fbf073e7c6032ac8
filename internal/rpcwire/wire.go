// Package rpcwire is the boundary between RPC's engine, package rpc, and the wires that carry its
// messages: RDMA links in package rpcrdma, and byte streams in package rpcstream.
//
// One direction of calls has two ends. A [Caller] sends calls on a [CallWire], and a [ServeWire]
// brings them to a [Service]. Callbacks are the same four, the other way round.
//
// A wire is closed for good when it fails, so whatever comes late finds it closed. It has no lock of
// its own: the engine's mutex guards it, and methods whose names end in Locked run under that.
package rpcwire

import (
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

const (
	// MaxText limits the text that explains an error to the peer, so that it fits any inline threshold.
	MaxText = 512
	// PayloadSlack is what bulk data adds to a payload: its length word and padding.
	PayloadSlack = 7
	// CallOverhead is the most by which a call is larger than its payload.
	CallOverhead = codec.MaxCallHeader + codec.MaxEnvelope + PayloadSlack
)

// A Wire is what both ends can do.
type Wire interface {
	// PumpLocked sends what is due, or has it sent. It may release the lock meanwhile.
	PumpLocked()
	// Wait returns when s is notified or cancel is closed. Meanwhile it may do the wire's receiving,
	// which saves a hand-off. The caller holds no lock.
	Wait(s *link.Signal, cancel <-chan struct{})
	// Sleep is Wait for a goroutine that should leave the processor to others.
	Sleep(s *link.Signal, cancel <-chan struct{})
}

// A LinkID names one of a session's links to both sides: the low bits of its generation.
type LinkID uint32

// Traffic counts the bytes of messages and chunks, over all wires that share it.
type Traffic struct{ Sent, Received uint64 }

// ProtocolError returns the error for something that the peer must not send.
func ProtocolError(format string, args ...any) error {
	return fmt.Errorf("%w from the peer: %s", codec.ErrMalformed, fmt.Sprintf(format, args...))
}

// AppendText appends the explanation of an error, if there is one.
func AppendText(b []byte, text string) []byte {
	if text == "" {
		return b
	}
	return codec.AppendOpaque(b, []byte(text[:min(len(text), MaxText)]))
}

// OverLimit returns the text of a FaultTooLarge.
func OverLimit(what string, limit int) string {
	return fmt.Sprintf("the %s are over the server's Config.MaxPayload of %d bytes", what, limit)
}
