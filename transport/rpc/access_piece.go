package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/resume"
	"github.com/goxprt/xprt/internal/wire"
)

// A piece is the part of a batch that moves at one time, on one connection.
type piece struct {
	write bool
	parts []bulk.Part
	size  int // the bytes of all parts
}

// movePiece moves a piece on one of the connections. If only that one ends, a read goes on in another. A write does
// not, since nothing shows that what it has sent so far can no longer land.
func (p *Peer) movePiece(ctx context.Context, piece *piece) error {
	for repeated := false; ; repeated = true {
		assigned, err := p.assoc.group.Choose(piece.size)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrBadHandle, errServerLeft)
		}
		if repeated && piece.write {
			assigned.Done(false)
			return fmt.Errorf("%w: one of Config.Links ended during the write, so parts of it may still land", resume.ErrLost)
		}
		err = assigned.Trunk.Bulk().Move(ctx, piece.parts, piece.write)
		assigned.Done(err == nil)
		if errors.Is(err, bulk.ErrNoKey) {
			err = p.copyPiece(ctx, piece)
		}
		if !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
}

// copyPiece moves a piece by a call. It returns [net.ErrClosed] if the call's connection ends.
func (p *Peer) copyPiece(ctx context.Context, piece *piece) error {
	call := piece.call()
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
	return piece.takeResults(&o.Call)
}

// takeResults checks the results of the piece's call, and copies what was read into place.
func (piece *piece) takeResults(call *wire.Call) error {
	switch result, err := codec.ParseExportResult(call.Results); {
	case err != nil:
		return err
	case result.Status != codec.ExportOK && int64(result.Index) < int64(len(piece.parts)):
		return &bulk.DeniedError{Range: piece.parts[result.Index].Range, Status: result.Status}
	case result.Status != codec.ExportOK || len(call.ResultData) != len(call.Into):
		return wire.Violation("the answer to an access does not fit its ranges")
	}
	if rest := call.ResultData; !piece.write && len(piece.parts) > 1 {
		for _, part := range piece.parts {
			rest = rest[copy(part.Data, rest):]
		}
	}
	return nil
}

// call returns the call that stands for a piece. That of a single part uses the part's own memory.
func (piece *piece) call() Call {
	call := Call{Proc: Proc{codec.ExtensionProgram, codec.ExtensionVersion, codec.ProcReadExport}, Idempotent: true}
	extents := make([]codec.Extent, len(piece.parts))
	for i, part := range piece.parts {
		extents[i] = codec.Extent{Handle: part.Handle, Offset: part.Offset, Length: uint32(len(part.Data))}
	}
	call.Args = codec.AppendExtents(nil, extents)
	data := piece.parts[0].Data
	if len(piece.parts) > 1 {
		data = make([]byte, piece.size)
	}
	if !piece.write {
		call.Into = data
		return call
	}
	if rest := data; len(piece.parts) > 1 {
		for _, part := range piece.parts {
			rest = rest[copy(rest, part.Data):]
		}
	}
	call.Procedure, call.Data = codec.ProcWriteExport, data
	return call
}

// movePieces starts no more pieces after one has failed. It lets the others end, since taking one back may cost its link.
func (p *Peer) movePieces(ctx context.Context, pieces []piece, atOnce int) (first error) {
	var mu sync.Mutex
	var workers sync.WaitGroup
	for range min(len(pieces), atOnce) {
		workers.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			for first == nil && len(pieces) > 0 {
				next := &pieces[0]
				pieces = pieces[1:]
				mu.Unlock()
				err := p.movePiece(ctx, next)
				mu.Lock()
				first = cmp.Or(first, err)
			}
		})
	}
	workers.Wait()
	return first
}
