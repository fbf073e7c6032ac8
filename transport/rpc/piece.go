package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// A piece is reads or writes of exports that are made in one go.
type piece struct {
	Write bool
	Parts []bulk.Part
	Bytes int // of all parts
}

// movePiece makes a piece on one of the connections. If only that one ends, a read goes on in another. A write does
// not, since nothing shows that what it has sent so far can no longer land.
func (p *Peer) movePiece(ctx context.Context, piece *piece) error {
	for repeated := false; ; repeated = true {
		load, err := p.conn.group.Choose(piece.Bytes)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrBadHandle, errServerLeft)
		}
		if repeated && piece.Write {
			load.Done(false)
			return fmt.Errorf("%w: one of Config.Links ended during the write, so parts of it may still land", resume.ErrLost)
		}
		err = load.Session.Bulk().Move(ctx, piece.Parts, piece.Write)
		load.Done(err == nil)
		if errors.Is(err, bulk.ErrNoKey) {
			err = p.copyPiece(ctx, piece)
		}
		if !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
}

// copyPiece makes a piece by a call. It returns [net.ErrClosed] if the call's connection ends.
func (p *Peer) copyPiece(ctx context.Context, piece *piece) error {
	call := pieceCall(piece)
	o, err := prepare(ctx, &call, p.service.cfg)
	defer o.free()
	if err != nil {
		return err
	}
	p.made.Inc()
	if ended, err := o.roundTrip(ctx, p); ended != nil {
		return net.ErrClosed
	} else if err != nil {
		return err
	}
	call.Results, call.ResultData = o.Results, o.ResultData
	return takePiece(piece, &call)
}

// takePiece takes the results of the call that stood for a piece.
func takePiece(piece *piece, call *Call) error {
	switch verdict, err := codec.ParseExportResult(call.Results); {
	case err != nil:
		return err
	case verdict.Status != codec.ExportOK && int64(verdict.Index) < int64(len(piece.Parts)):
		return &bulk.DeniedError{Range: piece.Parts[verdict.Index].Range, Status: verdict.Status}
	case verdict.Status != codec.ExportOK || len(call.ResultData) != len(call.Into):
		return wire.Violation("the answer to an access does not fit its ranges")
	}
	if rest := call.ResultData; !piece.Write && len(piece.Parts) > 1 {
		for _, part := range piece.Parts {
			rest = rest[copy(part.Data, rest):]
		}
	}
	return nil
}

// pieceCall returns the call that stands for a piece. That of a single part uses the part's own memory.
func pieceCall(piece *piece) Call {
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
