package rpc

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// maxRooms limits how often a call may be told to offer more. Once for each run is the rule.
const maxRooms = 8

// A callState says where a call is.
type callState uint8

const (
	stateHeld     callState = iota // not on a link: it is the caller's move
	stateInLine                    // waits for a slot
	stateQueued                    // waits for a credit or for its trial
	stateSent                      // waits for the server
	stateAnswered                  // has an answer; a final one has freed its slot
)

// An exposure says what the session's server may have seen of a call.
type exposure uint8

const (
	neverSent  exposure = iota
	sentBefore          // so it may have run, and the next sending is a resend
	needsRoom           // it has run, and the next sending on this link fetches its reply
)

// A callerState says what the goroutine that waits for a call is doing.
type callerState uint8

const (
	callerRunning callerState = iota
	callerAsleep
	callerWoken // and counted in dispatcher.woken
)

// A pending is a call in progress. Its caller's goroutine takes it from state to state, since that
// may block; the link's handlers only send it and store its answer. Once it is abandoned they do the rest.
type pending struct {
	rpcwire.Call
	signal     link.Signal
	credential []byte
	fields     codec.CallHeader
	metadata   map[string]string
	header     []byte
	idempotent bool
	noWait     bool
	within     session // or nil; see dispatcher.call
	rooms      int     // times that it was told to offer more

	// Guarded by the dispatcher's mu.
	state    callState
	exposure exposure
	before   exposure // its latest sending
	caller   callerState
	slot     *callSlot
	lane     *lane  // that it is prepared for, queued on or sent on; else nil
	burden   burden // on that lane
	posted   bool   // to any session
	stalled  bool   // and counted as a credit stall
	err      error  // a verdict that the caller has yet to see
	suspicion
}

var pendings = sync.Pool{New: func() any { return new(pending) }}

func (p *pending) init(ctx context.Context, call *Call, cfg *settings) error {
	if call.MaxResults < 0 || call.MaxResults > cfg.MaxPayload {
		return fmt.Errorf("invalid Call.MaxResults %d: use 0 to Config.MaxPayload, %d", call.MaxResults, cfg.MaxPayload)
	}
	h := codec.CallHeader{RPCVersion: codec.RPCVersion, Program: call.Program, Version: call.Version, Procedure: call.Procedure}
	if auth := cmp.Or(call.Auth, cfg.Auth); auth != nil {
		if err := auth.check(); err != nil {
			return err
		}
		cred := codec.SysCredential{Machine: []byte(auth.Machine), UID: auth.UID, GID: auth.GID, Groups: auth.Groups}
		p.credential = cred.Append(p.credential[:0])
		h.Flavor, h.Credential = codec.AuthSys, p.credential
	}
	if err := checkMetadata(call.Metadata); err != nil {
		return err
	}
	p.fields, p.metadata = h, call.Metadata
	p.Proc = rpcwire.Proc(call.Proc)
	p.Args, p.Data, p.Into, p.MaxResults = call.Args, call.Data, call.Into, call.MaxResults
	p.Deadline, _ = ctx.Deadline()
	p.idempotent, p.noWait, p.rooms = call.Idempotent, call.NoWait, 0
	p.state, p.exposure, p.stalled, p.err, p.suspicion = stateHeld, neverSent, false, nil, suspicion{}
	return nil
}

func checkMetadata(metadata map[string]string) error {
	if len(metadata) == 0 {
		return nil
	}
	size := 0
	for key, value := range metadata {
		size += len(key) + len(value)
	}
	if size > codec.MaxMetadata {
		return fmt.Errorf("%w: Call.Metadata of %d bytes is over the limit of %d; move some of it into the arguments",
			ErrTooLarge, size, codec.MaxMetadata)
	}
	return nil
}

// address makes the header for a server with the given features.
func (p *pending) address(server codec.RPCFeatures) error {
	h, ragged := &p.fields, len(p.Args)%4 != 0
	switch {
	case p.Data != nil && server.Has(codec.RPCPlacing):
		h.Verifier = codec.VerifierSized
		p.header = binary.BigEndian.AppendUint32(h.Append(p.header[:0]), uint32(len(p.Data)))
		p.header = codec.AppendEnvelope(p.header, p.metadata, len(p.Args))
	case (ragged || len(p.metadata) > 0) && server.Has(codec.RPCExtended):
		h.Verifier = codec.VerifierEnvelope
		p.header = codec.AppendEnvelope(h.Append(p.header[:0]), p.metadata, len(p.Args))
	case ragged:
		return fmt.Errorf("arguments of %d bytes are not XDR, whose length is a multiple of 4, and this server takes "+
			"nothing else; pass raw bytes as Call.Data", len(p.Args))
	default:
		h.Verifier = codec.AuthNone
		p.header = h.Append(p.header[:0])
	}
	p.Head = p.header
	return nil
}

// recycle ends the caller's use of p. An abandoned call stays with the dispatcher.
func (p *pending) recycle() {
	p.metadata = nil
	if !p.Abandoned() {
		p.Reset()
		p.within = nil
		p.posted = false
		pendings.Put(p)
	}
}

// collect turns the answer into the call's results or its error. If the server wants larger chunks
// it is not final, and without an error the call is to be sent again.
func (p *pending) collect(call *Call, maxPayload int) (final bool, err error) {
	answer := &p.Answer
	switch {
	case answer.Err != nil:
		return true, answer.Err
	case !answer.Faulty:
		return true, decode(answer, call, maxPayload)
	case answer.Fault != codec.FaultRoom:
		return true, faultError(answer)
	}
	reply, data := int64(answer.Detail[0]), int64(answer.Detail[1])
	if size := max(0, reply-codec.ReplyHeaderSize) + data; size > int64(maxPayload)+rpcwire.PayloadSlack {
		return false, tooLarge("results", size, maxPayload)
	}
	p.rooms++
	if p.rooms > maxRooms { // a server that never has enough would keep the call going for ever
		return false, rpcwire.ProtocolError("it keeps asking for more room")
	}
	p.ReplyRoom, p.DataRoom = max(p.ReplyRoom, int(reply)), max(p.DataRoom, int(data))
	return false, nil
}

func decode(answer *rpcwire.Answer, call *Call, maxPayload int) error {
	var reply codec.ReplyHeader
	results, err := reply.Parse(answer.Message)
	data := answer.Data
	switch size := int64(len(results)) + int64(len(data)); {
	case err != nil:
		return err
	case reply.XID != answer.XID:
		return rpcwire.ProtocolError("a reply has the XIDs %#x and %#x", answer.XID, reply.XID)
	case reply.Status != codec.Success:
		return errorOf(&reply, results)
	case size > int64(maxPayload)+rpcwire.PayloadSlack:
		return tooLarge("results", size, maxPayload)
	}
	call.Results = append(call.Results[:0], results...)
	switch {
	case data == nil:
		call.ResultData = nil
	case len(data) > len(call.Into):
		call.ResultData = slices.Clone(data)
	default:
		call.ResultData = call.Into[:len(data)]
		if region.Address(data) != region.Address(call.Into) {
			copy(call.ResultData, data)
		}
	}
	return nil
}
