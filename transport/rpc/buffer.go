package rpc

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/region"
)

// ErrBufferExposed means that the device failed to revoke the server's access to a [Buffer]. Calls
// refuse that Buffer from then on.
var ErrBufferExposed = errors.New("the device would not let go of the Buffer, so the server may still reach it; use another")

// A Buffer is memory that a device can reach. Any part of it that is a [Call]'s Data or Into moves
// without a copy. It is registered at its first use, as a whole, and works with any Client.
type Buffer struct{ mem region.Buffer }

// NewBuffer returns a zeroed Buffer of the given size. It is outside the Go heap, so Close it.
func NewBuffer(size int) (*Buffer, error) {
	if size <= 0 {
		return nil, fmt.Errorf("rpc: invalid size of buffer %d: use at least 1", size)
	}
	b := new(Buffer)
	if err := b.mem.Open(size); err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	return b, nil
}

// Bytes returns the memory, or nil after Close.
//
// Close unmaps the memory, and with it every slice of it, a [Call]'s ResultData included. Using such
// a slice afterwards crashes the program, or reads or corrupts whatever has been mapped there since,
// which may be another call's data.
func (b *Buffer) Bytes() []byte { return b.mem.Bytes() }

// Close frees the memory. It fails while a call is in progress whose Args, Data, Into or Results is
// in the Buffer, and if the Buffer is closed already.
func (b *Buffer) Close() error {
	if err := b.mem.Close(); err != nil {
		return fmt.Errorf("rpc: %w", err)
	}
	return nil
}
