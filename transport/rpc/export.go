package rpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/bulk"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/resume"
)

// Access says what a client may do with an [Export].
type Access uint8

// The kinds of access.
const (
	ReadOnly Access = iota + 1
	ReadWrite
)

var errNoAccess = fmt.Errorf("%w: only a server exports, and only to an xprt client", errors.ErrUnsupported)

// An Export is a range of a server's memory that one client reaches with [Client.ReadAt] and
// [Client.WriteAt]. It is safe for concurrent use.
type Export struct {
	table  *exportTable
	shared *bulk.Export
	buffer *region.Buffer // holds its memory
	once   sync.Once
	err    error
}

// An exportTable is one client's exports.
type exportTable struct {
	token uint64 // in all its handles

	mu     sync.Mutex // completion handlers take it
	serial uint64     // of the latest export
	all    map[uint64]*Export
}

// Export opens mem, which lies in a [Buffer], to this client. It lasts through link failures, until it is
// closed or the client has gone for good; meanwhile the Buffer cannot be closed. Send its Handle to the
// client in a reply or a callback. Nothing is registered until the client first uses it.
//
// It fails with [errors.ErrUnsupported] for a client that is not xprt, and with
// [transport.ErrConnLost] for one that has gone.
func (p *Peer) Export(mem []byte, access Access) (*Export, error) {
	e, err := p.export(mem, access)
	if err != nil {
		return nil, fmt.Errorf("rpc: export: %w", err)
	}
	return e, nil
}

func (p *Peer) export(mem []byte, access Access) (*Export, error) {
	switch {
	case access != ReadOnly && access != ReadWrite:
		return nil, fmt.Errorf("invalid access %d: use ReadOnly or ReadWrite", access)
	case len(mem) == 0:
		return nil, errors.New("the memory is empty; pass at least 1 byte")
	case p.exports == nil:
		return nil, errNoAccess
	}
	b := region.UseBuffer(mem)
	if b == nil {
		return nil, errors.New("the memory does not lie within one open Buffer; get that from Register or NewBuffer")
	}
	t := p.exports
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case p.ctx.Err() != nil: // checked under the lock, so that closeAll misses no export
		b.Done()
		return nil, fmt.Errorf("%w: the client has gone (%w)", resume.ErrLost, context.Cause(p.ctx))
	case b.Quarantined():
		b.Done()
		return nil, ErrBufferExposed
	}
	t.serial++
	handle := codec.Handle{Token: t.token, Serial: t.serial, Size: int64(len(mem)), Writable: access == ReadWrite}
	e := &Export{table: t, shared: bulk.NewExport(handle, slices.Clip(mem)), buffer: b}
	t.all[t.serial] = e
	return e, nil
}

// Handle returns the export's name, 24 bytes that only its own client can use. It is not a key: it stays
// the same through reconnects, and no later export has it.
func (e *Export) Handle() []byte { return e.shared.Handle.Append(make([]byte, 0, codec.HandleSize)) }

// Close revokes the export. Once it has returned nil, nobody can read or write the range through it.
// Accesses in progress end first, or fail.
//
// If the client has used the export, Close takes a round trip. A client that does not answer within a
// second loses its link instead. The only error is [ErrBufferExposed]. Close may be called again, and
// after the client has gone.
func (e *Export) Close() error {
	e.once.Do(e.revoke)
	return e.err
}

func (e *Export) revoke() {
	if !e.shared.Close() {
		e.err = fmt.Errorf("rpc: close export: %w", ErrBufferExposed)
	}
	e.buffer.Done()
	t := e.table
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.all, e.shared.Handle.Serial)
}

// newExportTable returns an empty table. Its token is never 0, since that marks the handle of a call's payload.
func newExportTable() *exportTable {
	return &exportTable{token: rand.Uint64() | 1, all: make(map[uint64]*Export)}
}

// closeAll is called when the association has ended. t may be nil.
func (t *exportTable) closeAll() {
	if t == nil {
		return
	}
	t.mu.Lock()
	all := slices.Collect(maps.Values(t.all))
	t.mu.Unlock()
	for _, e := range all {
		_ = e.Close() // its owner's Close returns the same
	}
}

// count returns how many exports are open. t may be nil.
func (t *exportTable) count() int {
	if t == nil {
		return 0
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.all)
}

// find returns the export that h names, or why there is none.
func (t *exportTable) find(h codec.Handle) (*bulk.Export, codec.ExportStatus) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch e := t.all[h.Serial]; {
	case h.Token != t.token, h.Serial == 0, h.Serial > t.serial, e != nil && e.shared.Handle != h:
		return nil, codec.ExportUnknown
	case e == nil:
		return nil, codec.ExportClosed
	default:
		return e.shared, codec.ExportOK
	}
}

// serveExports serves codec.ExtensionProgram, whose calls reach exports where no key can be had.
func serveExports(req *Request, reply *Reply) error {
	defer req.Release()
	t := req.Peer.exports
	switch {
	case t == nil || req.Version != codec.ExtensionVersion:
		return ErrProgramUnavailable
	case req.Procedure == codec.ProcReadExport:
		return t.serveRead(req.Args, reply)
	case req.Procedure == codec.ProcWriteExport:
		return t.serveWrite(req.Args, reply)
	}
	return ErrProcedureUnavailable
}

func (t *exportTable) serveRead(args []byte, reply *Reply) error {
	extents, rest, err := codec.ParseExtents(args)
	if err != nil || len(rest) > 0 {
		return ErrGarbageArgs
	}
	// The wait for memory comes first, so that it does not keep an export from closing.
	data, err := reply.Alloc(int(min(codec.ExtentsLength(extents), maxPayload+1)))
	if err != nil {
		return err
	}
	return t.withExtents(extents, false, reply, func(spans [][]byte) error {
		rest := data
		for _, span := range spans {
			rest = rest[copy(rest, span):]
		}
		return reply.WriteData(data)
	})
}

func (t *exportTable) serveWrite(args []byte, reply *Reply) error {
	extents, rest, err := codec.ParseExtents(args)
	if err != nil {
		return ErrGarbageArgs
	}
	data, _, err := codec.ParseOpaque(rest)
	if err != nil || int64(len(data)) != codec.ExtentsLength(extents) {
		return ErrGarbageArgs
	}
	return t.withExtents(extents, true, reply, func(spans [][]byte) error {
		for _, span := range spans {
			data = data[copy(span, data):]
		}
		return nil
	})
}

// withExtents writes the result of checking the extents to reply. If all are good it runs use on their memory, and
// meanwhile keeps their exports from closing.
func (t *exportTable) withExtents(extents []codec.Extent, write bool, reply *Reply, use func(spans [][]byte) error) error {
	var result codec.ExportResult
	spans := make([][]byte, 0, len(extents))
	for i, extent := range extents {
		export, status := t.find(extent.Handle)
		if status == codec.ExportOK {
			status = extent.Handle.Allows(extent.Offset, int64(extent.Length), write)
		}
		var mem []byte
		if status == codec.ExportOK {
			if mem = export.Use(); mem == nil {
				status = codec.ExportClosed
			}
		}
		if status != codec.ExportOK {
			result = codec.ExportResult{Status: status, Index: uint32(i)}
			break
		}
		defer export.Done()
		export.AwaitLostKeys()
		spans = append(spans, mem[extent.Offset:][:extent.Length])
	}
	if _, err := reply.Write(result.Append(nil)); err != nil || result.Status != codec.ExportOK {
		return err
	}
	return use(spans)
}
