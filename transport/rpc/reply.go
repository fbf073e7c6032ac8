package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/wire"
)

var errReplied = errors.New("rpc: the Reply was used after its handler returned")

// A Reply collects a handler's results. For a client that is not xprt they are
// XDR: in all, a multiple of 4 bytes. Once one of its methods has failed, the call fails.
//
// Its methods may be called from any goroutine, and take turns. They wait for room in [Config].MaxMemory, until the
// handler's context ends. After the handler has returned they do nothing and return an error.
type Reply struct {
	call *invocation
}

// Write appends p to the results. It implements [io.Writer].
func (r *Reply) Write(p []byte) (int, error) {
	v := r.call.lockIfOpen()
	if v == nil {
		return 0, errReplied
	}
	defer v.mu.Unlock()
	if err := v.writeLocked(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Alloc returns n bytes for the handler to fill and pass, whole or in part, to [Reply.WriteData], which then copies
// nothing. They are zeros. The rules of [Request].Args apply to keeping them.
func (r *Reply) Alloc(n int) ([]byte, error) {
	v := r.call.lockIfOpen()
	if v == nil {
		return nil, errReplied
	}
	defer v.mu.Unlock()
	switch {
	case n < 0:
		return nil, v.noteLocked(fmt.Errorf("invalid size %d for Reply.Alloc", n))
	case n > v.in.Limit:
		return nil, v.noteLocked(wire.TooLarge("results", int64(n), v.in.Limit))
	}
	b, err := v.in.Alloc(&v.ctx, n)
	return b, v.noteLocked(err)
}

// WriteData appends p to the results as an opaque<>: its length word, itself and its padding. The
// first such opaque is the bulk result, which goes straight to the caller's [Call].Into. It is not
// copied if it is part of what Alloc returned or of large arguments; leave it unchanged then.
func (r *Reply) WriteData(p []byte) error {
	v := r.call.lockIfOpen()
	if v == nil {
		return errReplied
	}
	defer v.mu.Unlock()
	return v.writeDataLocked(p, false)
}

// Lend is [Reply.WriteData] for the service's own memory, which does not count against [Config].MaxMemory.
//
// Leave p unchanged until done is called. That happens once in every case, errors included, on a goroutine
// of its own: when the reply needs p no more, or the client has gone for good. done may be nil, for memory that never changes.
func (r *Reply) Lend(p []byte, done func()) error {
	v := r.call.lockIfOpen()
	if v == nil {
		endLending(nil, done)
		return errReplied
	}
	defer v.mu.Unlock()
	buffer := region.UseBuffer(p)
	v.in.WhenSent(func() { endLending(buffer, done) })
	return v.writeDataLocked(p, true)
}

// Len returns how many bytes of results have been written, bulk data included. After the handler it is 0.
func (r *Reply) Len() int {
	v := r.call.lockIfOpen()
	if v == nil {
		return 0
	}
	defer v.mu.Unlock()
	return v.in.Result.Size + len(v.in.Result.Data)
}

// stream returns the call's stream, or nil.
func (r *Reply) stream() wire.Stream {
	v := r.call.lockIfOpen()
	if v == nil {
		return nil
	}
	defer v.mu.Unlock()
	return v.in.Stream
}

// lockIfOpen returns v with its mu locked, or nil if v is nil or its handler has returned.
func (v *invocation) lockIfOpen() *invocation {
	if v == nil {
		return nil
	}
	v.mu.Lock()
	if v.in == nil {
		v.mu.Unlock()
		return nil
	}
	return v
}

// checkLocked returns the call's first error, after it has checked that the results may grow by n bytes.
func (v *invocation) checkLocked(n int) error {
	result := &v.in.Result
	if size := int64(result.Size) + int64(len(result.Data)) + int64(n); size > int64(v.in.Limit)+wire.PayloadSlack {
		return v.noteLocked(wire.TooLarge("results", size, v.in.Limit))
	}
	return v.err
}

// noteLocked keeps the first error, which fails the call.
func (v *invocation) noteLocked(err error) error {
	if v.err == nil {
		v.err = err
	}
	return err
}

func (v *invocation) writeLocked(p []byte) error {
	if err := v.checkLocked(len(p)); err != nil {
		return err
	}
	return v.noteLocked(v.in.Write(&v.ctx, p))
}

// writeDataLocked adds p as an opaque. If that is lent, it is sent from where it is.
func (v *invocation) writeDataLocked(p []byte, lent bool) error {
	in, apart := v.in, v.in.TakesData
	padding := make([]byte, 3)[:codec.Pad(len(p))]
	if apart {
		padding = nil
	}
	if err := v.checkLocked(4 + len(p) + len(padding)); err != nil {
		return err
	}
	if err := v.writeLocked(binary.BigEndian.AppendUint32(make([]byte, 0, 4), uint32(len(p)))); err != nil {
		return err
	}
	in.TakesData = false
	// A small copy is cheap, and frees the handler to change its arguments.
	inPlace := lent || len(p) > maxCopied && in.Holds(p)
	switch {
	case apart && inPlace:
		in.Result.Data = p
	case apart:
		return v.noteLocked(in.CopyData(&v.ctx, p))
	case inPlace:
		in.Result.Append(p)
	default:
		_ = v.writeLocked(p) // its error comes again
	}
	return v.writeLocked(padding)
}

// maxCopied is the most that WriteData copies of the call's own memory.
const maxCopied = 4 << 10

// endLending gives lent memory back to the service. Either argument may be nil.
func endLending(buffer *region.Buffer, done func()) {
	buffer.Done()
	if done != nil {
		go done()
	}
}
