package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// maxAccessLosses is how many links may fail under one piece before it goes as a call, for which the poison
// detector can tell whether it is to blame.
const maxAccessLosses = 4

// runPieceLocked makes one piece of an access, on whichever link of the session within it takes. It releases
// mu meanwhile.
func (d *dispatcher) runPieceLocked(ctx context.Context, within session, piece *rpcwire.Access) error {
	for range maxAccessLosses {
		l, err := d.awaitLaneLocked(ctx, within)
		if err != nil {
			return err
		}
		var load burden
		piece.Posted = false
		if len(d.lanes) > 1 {
			l.pace.add(&load, piece.Bytes)
		}
		if err = l.wire.AccessLocked(ctx, piece); err == nil {
			l.pace.measure(&load)
		}
		l.pace.remove(&load)
		if errors.Is(err, rpcwire.ErrNoKey) {
			break
		}
		if !errors.Is(err, rpcwire.ErrWireEnded) {
			return err
		}
		if piece.Write && piece.Posted { // it could land after the repeat, and after whatever follows that
			if err := d.fenceLocked(ctx, within, l.id); err != nil {
				return err
			}
		}
	}
	return d.copyPieceLocked(ctx, within, piece)
}

// fenceLocked waits until nothing can land through a link that has ended. It releases mu meanwhile.
func (d *dispatcher) fenceLocked(ctx context.Context, within session, id rpcwire.LinkID) error {
	for {
		l, err := d.awaitLaneLocked(ctx, within)
		if err == nil {
			err = l.wire.FenceLocked(ctx, id)
		}
		if !errors.Is(err, rpcwire.ErrWireEnded) {
			return err
		}
	}
}

// awaitLaneLocked returns the lane for a piece. It releases mu while there is none.
func (d *dispatcher) awaitLaneLocked(ctx context.Context, within session) (*lane, error) {
	for {
		switch err := d.interruptedLocked(ctx); {
		case err != nil:
			return nil, err
		case within == nil || within != d.session:
			return nil, d.forgottenLocked()
		case !d.server.Features.Has(codec.RPCExports):
			return nil, fmt.Errorf("%w; this server is not xprt, or is an older one", ErrBadHandle)
		case len(d.lanes) > 0:
			return d.chooseLaneLocked(), nil
		}
		if d.changed == nil {
			d.changed = make(chan struct{})
		}
		changed := d.changed
		d.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		d.mu.Lock()
	}
}

// forgottenLocked returns the error of an access whose session has ended, and its exports with it.
func (d *dispatcher) forgottenLocked() error {
	if d.lastEnd == nil {
		return fmt.Errorf("%w: %w", ErrBadHandle, errServerLeft)
	}
	return fmt.Errorf("%w: %w", ErrBadHandle, d.lastEnd)
}

// copyPieceLocked makes a piece by a call. It releases mu meanwhile.
func (d *dispatcher) copyPieceLocked(ctx context.Context, within session, piece *rpcwire.Access) error {
	d.mu.Unlock()
	defer d.mu.Lock()
	call := pieceCall(piece)
	if _, err := d.attempt(ctx, &call, within); errors.Is(err, errServerLeft) {
		return fmt.Errorf("%w: %w", ErrBadHandle, err)
	} else if err != nil {
		return err
	}
	return takePiece(piece, &call)
}

// copyPiece makes a piece by a call.
func (p *Peer) copyPiece(ctx context.Context, piece *rpcwire.Access) error {
	call := pieceCall(piece)
	o, err := prepare(ctx, &call, p.service.cfg)
	defer o.free()
	if err != nil {
		return err
	}
	p.made.Inc()
	if ended, err := o.roundTrip(ctx, p.conn); ended != nil {
		return fmt.Errorf("%w: %w", ErrBadHandle, cmp.Or(ended.Cause, errLeft))
	} else if err != nil {
		return err
	}
	call.Results, call.ResultData = o.Results, o.ResultData
	return takePiece(piece, &call)
}

// takePiece takes the results of the call that stood for a piece.
func takePiece(piece *rpcwire.Access, call *Call) error {
	switch verdict, err := codec.ParseExportResult(call.Results); {
	case err != nil:
		return err
	case verdict.Status != codec.ExportOK && int64(verdict.Index) < int64(len(piece.Parts)):
		return &rpcwire.DeniedError{Range: piece.Parts[verdict.Index].Range, Status: verdict.Status}
	case verdict.Status != codec.ExportOK || len(call.ResultData) != len(call.Into):
		return rpcwire.ProtocolError("the answer to an access does not fit its ranges")
	}
	if rest := call.ResultData; !piece.Write && len(piece.Parts) > 1 {
		for _, part := range piece.Parts {
			rest = rest[copy(part.Data, rest):]
		}
	}
	return nil
}

// pieceCall returns the call that stands for a piece. That of a single part uses the part's own memory.
func pieceCall(piece *rpcwire.Access) Call {
	call := Call{Proc: Proc{codec.ExtensionProgram, codec.ExtensionVersion, codec.ProcReadExport}, Idempotent: true}
	extents := make([]codec.Extent, len(piece.Parts))
	for i, part := range piece.Parts {
		extents[i] = codec.Extent{Handle: part.Handle, Offset: part.Offset, Length: uint32(len(part.Data))}
	}
	call.Args = codec.AppendExtents(nil, extents)
	data := piece.Parts[0].Data
	if len(piece.Parts) > 1 {
		data = make([]byte, piece.Bytes)
	}
	if !piece.Write {
		call.Into = data
		return call
	}
	if rest := data; len(piece.Parts) > 1 {
		for _, part := range piece.Parts {
			rest = rest[copy(rest, part.Data):]
		}
	}
	call.Procedure, call.Data = codec.ProcWriteExport, data
	return call
}
