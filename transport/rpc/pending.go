package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// A pendingCall is a [Call] in progress, as a wire takes it.
type pendingCall struct {
	wire.Call
	idempotent bool
	onSend     func(*Peer) error // may be nil
	mayHaveRun bool              // it was sent in some association
	buffers    [4]*region.Buffer // those that hold any of its memory, which keeps them open
}

var freePendingCalls = sync.Pool{New: func() any { return new(pendingCall) }}

// prepare returns the pendingCall for call, after an error too. Its free must follow.
func prepare(ctx context.Context, call *Call, cfg *settings) (*pendingCall, error) {
	o := freePendingCalls.Get().(*pendingCall)
	o.idempotent, o.onSend, o.mayHaveRun = call.Idempotent, call.OnSend, false
	o.Call = wire.Call{
		Proc: wire.Proc(call.Proc), Level: wire.Level(ctx), Credential: o.Credential[:0], Metadata: call.Metadata,
		Args: call.Args, Data: call.Data, Into: call.Into, MaxResults: call.MaxResults, NoWait: call.NoWait,
	}
	// Results land as they come, and the arguments may have to be sent again after that.
	room := call.Results[:cap(call.Results)]
	if !wire.Overlap(room, call.Args) && !wire.Overlap(room, call.Data) {
		o.Results = room[:0]
	}
	if region.AnyBuffer() { // else none is open in the process, which spares the look-ups
		for i, p := range [...][]byte{call.Args, call.Data, call.Into, room} {
			o.buffers[i] = region.UseBuffer(p)
		}
	}
	if slices.ContainsFunc(o.buffers[:], (*region.Buffer).Quarantined) {
		return o, ErrBufferExposed
	}
	if call.MaxResults < 0 || call.MaxResults > cfg.MaxPayload {
		return o, fmt.Errorf("invalid Call.MaxResults %d: use 0 to Config.MaxPayload, %d", call.MaxResults, cfg.MaxPayload)
	}
	if auth := cmp.Or(call.Auth, cfg.Auth); auth != nil {
		if err := auth.check(); err != nil {
			return o, err
		}
		credential := codec.SysCredential{Machine: []byte(auth.Machine), UID: auth.UID, GID: auth.GID, Groups: auth.Groups}
		o.Credential = credential.Append(o.Credential)
	}
	return o, checkMetadata(call.Metadata)
}

// roundTrip makes the call in the association with p. If that ends first, it also returns how.
func (o *pendingCall) roundTrip(ctx context.Context, p *Peer) (*wire.Ended, error) {
	if err := o.begin(p); err != nil {
		return nil, err
	}
	return o.classify(p.assoc.RoundTrip(ctx, &o.Call))
}

// open is roundTrip for the call of s.
func (o *pendingCall) open(s *Stream, p *Peer) (_ *wire.Ended, err error) {
	if err := o.begin(p); err != nil {
		return nil, err
	}
	s.wire, err = p.assoc.Open(s.ctx, &o.Call)
	return o.classify(err)
}

func (o *pendingCall) begin(p *Peer) error {
	if o.Sent = false; o.onSend == nil {
		return nil
	}
	return o.onSend(p)
}

// unsent returns the error of a call whose last attempt failed with err before it was sent. An earlier one may have run.
func (o *pendingCall) unsent(err error) error {
	if o.mayHaveRun {
		return fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
	}
	return err
}

func (o *pendingCall) classify(err error) (*wire.Ended, error) {
	o.mayHaveRun = o.mayHaveRun || o.Sent
	if err == nil {
		return nil, nil
	}
	if errors.Is(err, ErrBufferExposed) { // no other attempt may follow, whose outcome would hide this
		return nil, o.exposed(err)
	}
	ended, _ := errors.AsType[*wire.Ended](err)
	return ended, callError(err)
}

// exposed returns the error of an attempt that could not take its memory back.
func (o *pendingCall) exposed(err error) error {
	if !o.Sent {
		return ErrBufferExposed
	}
	if err = callError(err); errors.Is(err, ErrBufferExposed) {
		return err
	}
	return errors.Join(ErrBufferExposed, err)
}

// finish gives call its results, or returns its error.
func (o *pendingCall) finish(call *Call, err error) error {
	defer o.free()
	if err != nil {
		return call.fail(err, o.mayHaveRun)
	}
	call.Results, call.ResultData = o.Results, o.ResultData
	return nil
}

func (o *pendingCall) free() {
	for _, b := range o.buffers {
		b.Done()
	}
	*o = pendingCall{Call: wire.Call{Credential: o.Credential}}
	freePendingCalls.Put(o)
}

func checkMetadata(metadata map[string]string) error {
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
