package rpc

import (
	"errors"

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
	v := r.lock()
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
	v := r.lock()
	if v == nil {
		return nil, errReplied
	}
	defer v.mu.Unlock()
	return v.allocLocked(n)
}

// WriteData appends p to the results as an opaque<>: its length word, itself and its padding. The
// first such opaque is the bulk result, which goes straight to the caller's [Call].Into. It is not
// copied if it is part of what Alloc returned or of large arguments; leave it unchanged then.
func (r *Reply) WriteData(p []byte) error {
	v := r.lock()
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
	v := r.lock()
	if v == nil {
		endLending(nil, done)
		return errReplied
	}
	defer v.mu.Unlock()
	return v.lendLocked(p, done)
}

// Len returns how many bytes of results have been written, bulk data included. After the handler it is 0.
func (r *Reply) Len() int {
	v := r.lock()
	if v == nil {
		return 0
	}
	defer v.mu.Unlock()
	return v.in.Result.Size + len(v.in.Result.Data)
}

// stream returns the call's stream, or nil.
func (r *Reply) stream() wire.Stream {
	v := r.lock()
	if v == nil {
		return nil
	}
	defer v.mu.Unlock()
	return v.in.Stream
}

// lock returns the invocation with its mu locked. Outside the handler it returns nil.
func (r *Reply) lock() *invocation { return r.call.lockIfOpen() }

// lockIfOpen returns v with its mu locked, or nil if v is or its handler has returned.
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
