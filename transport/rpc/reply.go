package rpc

import "errors"

var errReplied = errors.New("rpc: the Reply was used after its handler returned")

// A Reply collects a handler's results. For a client that is not xprt, or is an older one, they are
// XDR: in all, a multiple of 4 bytes. Once one of its methods has failed, the call fails.
//
// Its methods may be called from any goroutine, and take turns. After the handler has returned they
// do nothing and return an error.
type Reply struct {
	call *invocation
}

// Write appends p to the results. It implements [io.Writer].
func (r *Reply) Write(p []byte) (int, error) {
	d := r.lock()
	if d == nil {
		return 0, errReplied
	}
	defer r.unlock()
	return d.write(p)
}

// Alloc returns n bytes that the device can reach, for the handler to fill and pass, whole or in
// part, to [Reply.WriteData]. They are zeros, or left from earlier calls of the same client.
//
// Do not keep the slice. After the handler returns its memory serves other calls, of any client,
// and is later unmapped: using it then reads or corrupts their data, or crashes the program.
func (r *Reply) Alloc(n int) ([]byte, error) {
	d := r.lock()
	if d == nil {
		return nil, errReplied
	}
	defer r.unlock()
	return d.alloc(n)
}

// WriteData appends p to the results as an opaque<>: its length word, itself and its padding. The
// first such opaque is the bulk result, which goes straight to the caller's [Call].Into. It is not
// copied if it is part of what Alloc returned or of large arguments; leave it unchanged then.
func (r *Reply) WriteData(p []byte) error {
	d := r.lock()
	if d == nil {
		return errReplied
	}
	defer r.unlock()
	return d.writeData(p)
}

// Lend is [Reply.WriteData] for the service's own memory. If p lies in a [Buffer] and is the bulk result,
// it is sent from where it is, and again if a link fails; otherwise it is copied.
//
// Leave p unchanged until done is called. That happens once in every case, errors included, on a goroutine
// of its own: when the client has acknowledged the reply, which it does with a later call or within about
// a second, or has gone for good. done may be nil, for memory that never changes.
func (r *Reply) Lend(p []byte, done func()) error {
	own := lending{done: done}
	d := r.lock()
	if d == nil {
		own.end()
		return errReplied
	}
	defer r.unlock()
	return d.lend(p, own)
}

// lock returns the draft for use until unlock. Outside the handler it returns nil and holds nothing.
func (r *Reply) lock() *draft {
	if r.call == nil {
		return nil
	}
	r.call.mu.Lock()
	d := r.call.draft
	if d == nil {
		r.unlock()
	}
	return d
}

func (r *Reply) unlock() { r.call.mu.Unlock() }
