package rpc

import (
	"cmp"
	"context"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

// A piece is reads or writes of exports that are made in one go.
type piece struct {
	Write bool
	Parts []part
	Bytes int // of all parts
}

// A part is one range of a piece. It is not empty.
type part struct {
	Handle codec.Handle
	Offset int64
	Data   []byte
	Buffer *region.Buffer // that holds Data, or nil
	Range  int            // the index of the caller's range that it is from
}

// A deniedError is the server's answer to one part.
type deniedError struct {
	Range  int
	Status codec.ExportStatus
}

func (*deniedError) Error() string { return "the server denied the access" }

// copyPiece makes a piece by a call.
func (p *Peer) copyPiece(ctx context.Context, piece *piece) error {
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
func takePiece(piece *piece, call *Call) error {
	switch verdict, err := codec.ParseExportResult(call.Results); {
	case err != nil:
		return err
	case verdict.Status != codec.ExportOK && int64(verdict.Index) < int64(len(piece.Parts)):
		return &deniedError{Range: piece.Parts[verdict.Index].Range, Status: verdict.Status}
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
