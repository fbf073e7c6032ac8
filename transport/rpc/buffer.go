package rpc

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/goxprt/xprt/internal/mem"
)

var errExposed = errors.New("the device would not let go of the Buffer, so the server may still reach it; use another")

// A Buffer is memory that a device can reach. Any part of it that is a [Call]'s Data or Into moves
// without a copy. It is registered at its first use, as a whole, and works with any Client.
type Buffer struct {
	block  block
	closed atomic.Bool
	calls  atomic.Int32 // in progress, with memory in it
}

// buffers finds the Buffer that holds a slice.
var buffers struct {
	sync.RWMutex
	open []*Buffer   // by address
	any  atomic.Bool // spares the lock to programs that have none
}

// NewBuffer returns a Buffer of size zero bytes. It is outside the Go heap, so Close it.
func NewBuffer(size int) (*Buffer, error) {
	if size <= 0 {
		return nil, fmt.Errorf("rpc: invalid size of buffer %d: use at least 1", size)
	}
	buf, err := mem.Map(size)
	if err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	mapped.Add(int64(size))
	b := &Buffer{block: block{mem: buf}}
	buffers.Lock()
	defer buffers.Unlock()
	i, _ := searchBuffersLocked(buf)
	buffers.open = slices.Insert(buffers.open, i, b)
	buffers.any.Store(true)
	return b, nil
}

// Bytes returns the memory, or nil after Close.
//
// Close unmaps the memory, and with it every slice of it, a [Call]'s ResultData included. Using such
// a slice afterwards crashes the program, or reads or corrupts whatever has been mapped there since,
// which may be another call's data.
func (b *Buffer) Bytes() []byte {
	if b.closed.Load() {
		return nil
	}
	return b.block.mem
}

// Close frees the memory. It fails while a call is in progress whose Args, Data, Into or Results is
// in the Buffer, and if the Buffer is closed already.
func (b *Buffer) Close() error {
	buffers.Lock()
	var err error
	if i, found := searchBuffersLocked(b.block.mem); !found || buffers.open[i] != b {
		err = errors.New("rpc: the buffer is closed already")
	} else if b.calls.Load() > 0 {
		err = errors.New("rpc: a call is using the buffer; close it after the call returns")
	} else {
		b.closed.Store(true)
		buffers.open = slices.Delete(buffers.open, i, i+1)
		buffers.any.Store(len(buffers.open) > 0)
	}
	buffers.Unlock()
	if err == nil {
		memory.slow.Lock()
		defer memory.slow.Unlock()
		b.block.destroy()
	}
	return err
}

func searchBuffersLocked(p []byte) (int, bool) {
	return slices.BinarySearchFunc(buffers.open, address(p), func(b *Buffer, at uintptr) int {
		return cmp.Compare(address(b.block.mem), at)
	})
}

// useBuffer returns the Buffer that holds p, counted as in use until done, or nil.
func useBuffer(p []byte) *Buffer {
	if len(p) == 0 || !buffers.any.Load() {
		return nil
	}
	buffers.RLock()
	defer buffers.RUnlock()
	i, found := searchBuffersLocked(p)
	if !found {
		i--
	}
	if i < 0 || !buffers.open[i].block.holds(p) {
		return nil
	}
	buffers.open[i].calls.Inc()
	return buffers.open[i]
}

func (b *Buffer) done() {
	if b != nil {
		b.calls.Dec()
	}
}

// stuck reports whether a registration or a window of b, which may be nil, could not be closed.
func (b *Buffer) stuck() bool {
	if b == nil {
		return false
	}
	memory.mu.Lock()
	defer memory.mu.Unlock()
	return b.block.stuck
}
