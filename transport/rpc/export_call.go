package rpc

import (
	"github.com/goxprt/xprt/codec"
)

// This file serves the calls that reach exports where no key can.

// serveExports serves codec.ExtensionProgram.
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

// withExtents writes the verdict on the extents to reply. If all are good it runs use on their memory, and
// meanwhile keeps their exports from closing.
func (t *exportTable) withExtents(extents []codec.Extent, write bool, reply *Reply, use func(spans [][]byte) error) error {
	var verdict codec.ExportResult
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
			verdict = codec.ExportResult{Status: status, Index: uint32(i)}
			break
		}
		defer export.Done()
		export.AwaitFence()
		spans = append(spans, mem[extent.Offset:][:extent.Length])
	}
	if _, err := reply.Write(verdict.Append(nil)); err != nil || verdict.Status != codec.ExportOK {
		return err
	}
	return use(spans)
}
