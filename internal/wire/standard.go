package wire

import (
	"encoding/binary"
	"time"

	"github.com/goxprt/xprt/codec"
)

// This file is for the wires that carry RFC 5531's messages, to peers that are not xprt.

// ForeignLinger is how long a server that is shutting down keeps such a client after its last reply, which
// nothing acknowledges.
const ForeignLinger = 100 * time.Millisecond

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
