package region

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
)

// A Buffer is a block that the user has mapped, and that calls find by address. The methods for
// calls accept a nil Buffer.
type Buffer struct {
	Block
	closed atomic.Bool
	calls  atomic.Int32 // in progress, with memory in it
}

// buffers finds the Buffer that holds a slice.
var buffers struct {
	sync.RWMutex
	open []*Buffer // by address
	any  atomic.Bool
}

// Open maps size bytes, all zero, for a Buffer that is not yet open.
func (b *Buffer) Open(size int) error {
	buf, err := mem.Map(size)
	if err != nil {
		return err
	}
	mapped.Add(int64(size))
	b.mem = buf
	buffers.Lock()
	defer buffers.Unlock()
	i, _ := searchBuffersLocked(buf)
	buffers.open = slices.Insert(buffers.open, i, b)
	buffers.any.Store(true)
	return nil
}

// Bytes returns the memory, or nil after Close.
func (b *Buffer) Bytes() []byte {
	if b.closed.Load() {
		return nil
	}
	return b.mem
}

// Close frees the memory. It fails while a call uses the Buffer, and if it is closed already.
func (b *Buffer) Close() error {
	buffers.Lock()
	var err error
	if i, found := searchBuffersLocked(b.mem); !found || buffers.open[i] != b {
		err = errors.New("the buffer is closed already")
	} else if b.calls.Load() > 0 {
		err = errors.New("a call is using the buffer; close it after the call returns")
	} else {
		b.closed.Store(true)
		buffers.open = slices.Delete(buffers.open, i, i+1)
		buffers.any.Store(len(buffers.open) > 0)
	}
	buffers.Unlock()
	if err == nil {
		memory.slow.Lock()
		defer memory.slow.Unlock()
		b.destroy()
	}
	return err
}

func searchBuffersLocked(p []byte) (int, bool) {
	return slices.BinarySearchFunc(buffers.open, Address(p), func(b *Buffer, at uintptr) int {
		return cmp.Compare(Address(b.mem), at)
	})
}

// AnyBuffer reports, without a lock, whether a Buffer is open.
func AnyBuffer() bool { return buffers.any.Load() }

// UseBuffer returns the Buffer that holds p, counted as in use until Done, or nil.
func UseBuffer(p []byte) *Buffer {
	if len(p) == 0 {
		return nil
	}
	buffers.RLock()
	defer buffers.RUnlock()
	i, found := searchBuffersLocked(p)
	if !found {
		i--
	}
	if i < 0 || !buffers.open[i].Holds(p) {
		return nil
	}
	buffers.open[i].calls.Inc()
	return buffers.open[i]
}

// Done ends a use.
func (b *Buffer) Done() {
	if b != nil {
		b.calls.Dec()
	}
}

// Stuck reports whether a registration or a window of b could not be closed.
func (b *Buffer) Stuck() bool {
	if b == nil {
		return false
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return b.stuck
}
