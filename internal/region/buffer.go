package region

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
)

// ErrExposed means that a device would not let go of a Buffer.
var ErrExposed = errors.New("the device would not let go of the Buffer, so the peer may still reach it; use another")

// closedBuffer is the count of a Buffer's uses after Close.
const closedBuffer = -1

// A Buffer is a block that the user owns, and that calls find by address. The methods for
// calls accept a nil Buffer.
type Buffer struct {
	Block
	uses   atomic.Int64 // by calls, replies and exports
	pinner runtime.Pinner
}

// buffers finds the Buffer that holds a slice, without a lock.
var buffers struct {
	open atomic.Pointer[index] // replaced under mu

	mu          sync.Mutex
	quarantined []*Buffer // closed, but a device may reach them, so they are kept from the garbage collector
}

// Open maps size bytes, all zero, for a Buffer that is not yet open.
func (b *Buffer) Open(size int) error {
	buf, err := mem.Map(size)
	if err != nil {
		return err
	}
	b.mem, b.origin = buf, mappedForUser
	if err := b.list(); err != nil {
		return errors.Join(err, mem.Unmap(buf))
	}
	mapped.Add(int64(size))
	return nil
}

// Adopt is Open for the user's own memory, which is not empty.
func (b *Buffer) Adopt(p []byte) error {
	if err := mem.CheckPinnable(p); err != nil {
		return err
	}
	b.mem, b.origin = slices.Clip(p), adopted
	if err := b.list(); err != nil {
		return err
	}
	b.pinner.Pin(unsafe.SliceData(p))
	return nil
}

func (b *Buffer) list() error {
	buffers.mu.Lock()
	defer buffers.mu.Unlock()
	open := buffers.open.Load()
	if other := open.floor(Address(b.mem[len(b.mem)-1:])); other != nil && (other.Holds(b.mem[:1]) || b.Holds(other.mem[:1])) {
		return errors.New("the memory overlaps a Buffer that is open; use that one, or close it first")
	}
	buffers.open.Store(open.with(b))
	return nil
}

// Bytes returns the memory, or nil after Close.
func (b *Buffer) Bytes() []byte {
	if b.uses.Load() == closedBuffer {
		return nil
	}
	return b.mem
}

// Close deregisters the memory, and unmaps what Open has mapped. It fails while the Buffer is in use, and if
// it is closed already.
func (b *Buffer) Close() error {
	if err := b.unlist(); err != nil {
		return err
	}
	memory.slow.Lock()
	b.destroy()
	memory.slow.Unlock()
	if b.origin == adopted && b.Quarantined() {
		buffers.mu.Lock()
		defer buffers.mu.Unlock()
		buffers.quarantined = append(buffers.quarantined, b)
		return ErrExposed
	}
	b.pinner.Unpin()
	return nil
}

func (b *Buffer) unlist() error {
	buffers.mu.Lock()
	defer buffers.mu.Unlock()
	open := buffers.open.Load()
	switch {
	case open.floor(Address(b.mem)) != b:
		return errors.New("the buffer is closed already")
	case !b.uses.CompareAndSwap(0, closedBuffer):
		return errors.New("a call is using the buffer, or a lent reply or an export is; close it after those have ended")
	}
	buffers.open.Store(open.without(b))
	return nil
}

// AnyBuffer reports whether a Buffer is open.
func AnyBuffer() bool { return buffers.open.Load() != nil }

// UseBuffer returns the Buffer that holds p, counted as in use until Done, or nil.
func UseBuffer(p []byte) *Buffer {
	if len(p) == 0 {
		return nil
	}
	b := buffers.open.Load().floor(Address(p))
	if b == nil || !b.Holds(p) {
		return nil
	}
	for {
		uses := b.uses.Load()
		if uses == closedBuffer {
			return nil
		}
		if b.uses.CompareAndSwap(uses, uses+1) {
			return b
		}
	}
}

// BufferOf returns the Buffer that holds p, or nil. It counts no use, so the caller must know that the Buffer stays open.
func BufferOf(p []byte) *Buffer {
	b := UseBuffer(p)
	b.Done()
	return b
}

// Done ends a use.
func (b *Buffer) Done() {
	if b != nil {
		b.uses.Dec()
	}
}

// Quarantined is the Block's method, for a Buffer that may be nil.
func (b *Buffer) Quarantined() bool { return b != nil && b.quarantined.Load() }
