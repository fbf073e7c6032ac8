package wire

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goxprt/xprt/codec"
)

// This file is for the wires that carry RFC 5531's messages, to peers that are not xprt.

// linger is how long a server that is shutting down keeps such a client after its last reply, which nothing acknowledges.
const linger = 100 * time.Millisecond

var errNoStreams = fmt.Errorf("%w: plain ONC RPC has no streams", errors.ErrUnsupported)

// StandardClient has the methods of an [Association] that a client of a standard wire has no use for.
type StandardClient struct{}

// Open implements [Association].
func (StandardClient) Open(context.Context, *Call) (Stream, error) { return nil, errNoStreams }

// GoAway implements [Association]. A client has nothing to wait for.
func (StandardClient) GoAway() bool { return true }

// StandardServer has the methods of an [Association] that a server of a standard wire has no use for, since it makes no calls.
type StandardServer struct{}

// RoundTrip implements [Association].
func (StandardServer) RoundTrip(context.Context, *Call) error { return errors.ErrUnsupported }

// Open implements [Association].
func (StandardServer) Open(context.Context, *Call) (Stream, error) { return nil, errNoStreams }

// InFlight implements [Association].
func (StandardServer) InFlight() int { return 0 }

// A Shutdown is the state of such a server's GoAway. The server's lock guards it.
type Shutdown struct {
	idleSince time.Time // zero until the first Step
}

// Begun reports whether new calls are to be dropped, for the client to send to the next server.
func (s *Shutdown) Begun() bool { return !s.idleSince.IsZero() }

// Step notes whether calls are still in progress, and reports whether the association may end.
func (s *Shutdown) Step(busy bool) (idle bool) {
	if busy || !s.Begun() {
		s.idleSince = time.Now()
	}
	return time.Since(s.idleSince) >= linger
}

// CheckStandard is [Call.Check] for a server that takes only XDR.
func (c *Call) CheckStandard(limit int) error {
	if err := c.Check(limit); err != nil || len(c.Args)%4 == 0 {
		return err
	}
	return NotXDR("arguments", len(c.Args), "pass raw bytes as Call.Data")
}

// AppendArgs appends the call's Args to b, and then its Data as an opaque.
func (c *Call) AppendArgs(b []byte) []byte {
	if b = append(b, c.Args...); c.Data == nil {
		return b
	}
	return codec.AppendOpaque(b, c.Data)
}

// Header returns what precedes the call's arguments.
func (c *Call) Header(xid uint32) codec.CallHeader {
	h := codec.CallHeader{XID: xid, RPCVersion: codec.RPCVersion, Program: c.Program, Version: c.Version, Procedure: c.Procedure}
	if len(c.Credential) > 0 {
		h.Flavor, h.Credential = codec.AuthSys, c.Credential
	}
	return h
}

// ParseReply returns the results in msg, or the call's error.
func ParseReply(msg []byte, limit int) (results []byte, err error) {
	var h codec.ReplyHeader
	switch results, err = h.Parse(msg); {
	case err != nil:
		return nil, err
	case h.Status == codec.AuthFailed:
		return nil, &Failure{Status: codec.Status{Code: h.Status, A: h.Why}}
	case h.Status != codec.Success:
		return nil, &Failure{Status: codec.Status{Code: h.Status, A: h.Low, B: h.High}}
	case len(results) > limit+PayloadSlack:
		return nil, TooLarge("results", int64(len(results)), limit)
	}
	return results, nil
}

// ParseCall fills in the call from msg, for which [codec.IsCall] holds, and returns where its arguments start. A call
// that cannot run gets its status. The Credential lies in msg.
func (in *Incoming) ParseCall(msg []byte) (headerSize int) {
	var h codec.CallHeader
	args, err := h.Parse(msg)
	in.Header = Header{Proc: Proc{h.Program, h.Version, h.Procedure}, XID: binary.BigEndian.Uint32(msg), DataSize: NoData, Foreign: true}
	in.Flavor, in.Credential = h.Flavor, h.Credential
	switch {
	case err != nil:
		in.Fail(codec.Status{Code: codec.GarbageArgs}, "")
	case h.RPCVersion != codec.RPCVersion:
		in.Fail(codec.Status{Code: codec.RPCMismatch, A: codec.RPCVersion, B: codec.RPCVersion}, "")
	}
	return len(msg) - len(args)
}

// ReplyHeader appends what precedes the results to b. It drops the text of a status, which the standard lacks.
func (in *Incoming) ReplyHeader(b []byte) []byte {
	status := in.Result.Status
	h := codec.ReplyHeader{XID: in.XID, Status: status.Code, Low: status.A, High: status.B, Why: status.A}
	switch {
	case status.Code == codec.StatusRefused:
		const rejectedCredential = 2
		h.Status, h.Why = codec.AuthFailed, rejectedCredential
	case status.Code > codec.AuthFailed:
		h.Status = codec.SystemError
	}
	if status.Code != codec.Success {
		in.Fail(status, "")
	}
	return h.Append(b)
}
