package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/region"
)

// Errors of an access to an [Export], to match with [errors.Is]. None of them costs the link.
var (
	// ErrExportClosed means that the server has closed the export.
	ErrExportClosed = errors.New("the export is closed; ask the server for a new one")
	// ErrBadHandle means that the bytes are not the handle of an export to this client. So it is
	// with all earlier handles after a restart of the server, or once the resume window has passed.
	ErrBadHandle = errors.New("the handle is not of an export that this client has; ask the server for a new one")
	// ErrOutOfRange means that the range does not lie within the export.
	ErrOutOfRange = errors.New("the range is outside the export")
	// ErrReadOnly means that the export is [ReadOnly].
	ErrReadOnly = errors.New("the export is read-only; the server must make it ReadWrite")
)

// How ranges are cut into pieces, each of which goes on one link.
const (
	maxPiece       = 1 << 20
	maxSpreadPiece = 256 << 10 // with several links, so that a megabyte uses more than one
	maxPieceParts  = 32
	piecesPerLink  = 2 // in progress at once
)

// A Range is one of the reads or writes of a batch.
type Range struct {
	Handle []byte // from [Export.Handle]
	Offset int64  // in the export
	Data   []byte // what is filled, or written
}

// ReadAt fills p from the export that handle names, starting at off. On RDMA no handler runs and, after
// the first access on a link, the server's processor has no part in it. If p lies in a [Buffer] nothing is
// copied. Where no key can be had, as with TLS, it is a call, which copies.
//
// It waits through link failures, and a large p is spread over all the client's links. It is not atomic:
// bytes that change meanwhile may be read in any order. When it returns, for whatever reason, nothing
// touches p any more, unless its error matches [ErrBufferExposed]. After an error p's content is undefined.
func (c *Client) ReadAt(ctx context.Context, handle, p []byte, off int64) error {
	return c.access(ctx, []Range{{handle, off, p}}, false)
}

// WriteAt is [Client.ReadAt] the other way. When it returns nil, all of p is in the server's memory and
// none of it is still on its way.
//
// A link failure can make it write the same bytes twice, over what another writer has put there in between.
// After an error any part of p may have been written, or may still be, until the export is closed.
func (c *Client) WriteAt(ctx context.Context, handle, p []byte, off int64) error {
	return c.access(ctx, []Range{{handle, off, p}}, true)
}

// ReadRanges is [Client.ReadAt] for any number of ranges of any exports, which share their round trips.
// The error is that of one range that failed; the others may or may not have been read.
func (c *Client) ReadRanges(ctx context.Context, ranges []Range) error {
	return c.access(ctx, ranges, false)
}

// WriteRanges is [Client.ReadRanges] the other way. The ranges are written in any order.
func (c *Client) WriteRanges(ctx context.Context, ranges []Range) error {
	return c.access(ctx, ranges, true)
}

// A batch is the ranges of one access, on their way.
type batch struct {
	whole  []bulk.Part // the ranges that are not empty
	parts  []bulk.Part // those, cut up
	pieces []piece
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (c *Client) access(ctx context.Context, ranges []Range, write bool) error {
	b := batches.Get().(*batch)
	err := b.take(ranges, write)
	if err == nil && !b.exposed() {
		err = c.runBatch(ctx, b, write)
	}
	if b.exposed() {
		err = errors.Join(ErrBufferExposed, err)
	}
	b.recycle()
	if err != nil {
		return accessError(err, ranges, write)
	}
	return nil
}

// take checks each range against its handle, and keeps the Buffers that they lie in open.
func (b *batch) take(ranges []Range, write bool) error {
	for i, r := range ranges {
		h, rest, err := codec.ParseHandle(r.Handle)
		status := h.Allows(r.Offset, int64(len(r.Data)), write)
		if err != nil || len(rest) > 0 {
			status = codec.ExportUnknown
		}
		if status != codec.ExportOK {
			return &bulk.DeniedError{Range: i, Status: status}
		}
		if len(r.Data) > 0 {
			b.whole = append(b.whole, bulk.Part{Handle: h, Offset: r.Offset, Data: r.Data, Buffer: region.UseBuffer(r.Data), Range: i})
		}
	}
	return nil
}

func (b *batch) exposed() bool {
	return slices.ContainsFunc(b.whole, func(part bulk.Part) bool { return part.Buffer.Quarantined() })
}

// cut makes pieces of at most size bytes, each of which fits a call.
func (b *batch) cut(write bool, size, maxPayload int) {
	half := maxPayload / 2 // for the bytes of a piece that goes as a call, and again for its extents
	size, count := max(1, min(size, half)), max(1, min(maxPieceParts, half/codec.ExtentSize-1))
	for _, part := range b.whole {
		for rest := part.Data; len(rest) > 0; {
			n := min(len(rest), size, int(bulk.ExportSegment-part.Offset%bulk.ExportSegment))
			part.Data, rest = rest[:n], rest[n:]
			b.parts = append(b.parts, part)
			part.Offset += int64(n)
		}
	}
	for rest := b.parts; len(rest) > 0; {
		n, bytes := 0, 0
		for ; n < min(len(rest), count) && bytes+len(rest[n].Data) <= size; n++ {
			bytes += len(rest[n].Data)
		}
		b.pieces = append(b.pieces, piece{write: write, parts: rest[:n], size: bytes})
		rest = rest[n:]
	}
}

func (b *batch) recycle() {
	for _, part := range b.whole {
		part.Buffer.Done()
	}
	clear(b.whole)
	clear(b.parts)
	b.whole, b.parts, b.pieces = b.whole[:0], b.parts[:0], b.pieces[:0]
	batches.Put(b)
}

func (c *Client) runBatch(ctx context.Context, b *batch, write bool) error {
	c.count.accesses.Inc()
	server := c.current.Load()
	switch {
	case c.ctx.Err() != nil:
		return net.ErrClosed
	case server == nil:
		return fmt.Errorf("%w: %w", ErrBadHandle, errServerLeft)
	case server.assoc.foreign():
		return fmt.Errorf("%w; this server is not xprt", ErrBadHandle)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	size, links := maxPiece, server.assoc.group.Len()
	if links > 1 {
		size = maxSpreadPiece
	}
	b.cut(write, size, server.assoc.group.Limit())
	var err error
	if len(b.pieces) == 1 {
		err = server.movePiece(ctx, &b.pieces[0])
	} else {
		err = server.movePieces(ctx, b.pieces, piecesPerLink*links)
	}
	if err != nil && c.ctx.Err() != nil {
		return net.ErrClosed
	}
	return err
}

// accessError returns the error for the caller of an access.
func accessError(err error, ranges []Range, write bool) error {
	op := "read"
	if write {
		op = "write"
	}
	denied, ok := errors.AsType[*bulk.DeniedError](err)
	if !ok {
		return fmt.Errorf("rpc: %s export: %w", op, err)
	}
	r, cause := ranges[denied.Range], ErrBadHandle
	switch denied.Status {
	case codec.ExportClosed:
		cause = ErrExportClosed
	case codec.ExportReadOnly:
		cause = ErrReadOnly
	case codec.ExportOutOfRange:
		h, _, _ := codec.ParseHandle(r.Handle)
		cause = fmt.Errorf("%w of %d bytes", ErrOutOfRange, h.Size)
	}
	if len(ranges) > 1 {
		return fmt.Errorf("rpc: %s export: range %d, %d bytes at %d: %w", op, denied.Range, len(r.Data), r.Offset, cause)
	}
	return fmt.Errorf("rpc: %s export: %d bytes at %d: %w", op, len(r.Data), r.Offset, cause)
}
