package rpc

import (
	"errors"
	"fmt"

	"github.com/goxprt/xprt/internal/region"
)

// ErrBufferExposed means that the device failed to revoke a peer's access to a [Buffer]. Calls, accesses
// and exports refuse that Buffer from then on.
var ErrBufferExposed = region.ErrExposed

// A Buffer is memory that a device can reach. Any part of it moves without a copy as a [Call]'s Data or
// Into, in [Reply.Lend], as a [Placement], as an [Export] and in an access to one. It works with any
// Client and Server, and is registered with each device at its first use there.
type Buffer struct{ mem region.Buffer }

// Register returns a Buffer of the caller's own memory: an anonymous or private mapping, a shared one of
// a file on tmpfs or hugetlbfs, or a Go slice, which it pins. The memory must stay mapped until Close, which
// leaves it so.
//
// Register refuses memory that overlaps an open Buffer. On Linux it also refuses what a device cannot
// safely pin: a read-only mapping, and a shared mapping of a file on a disk.
func Register(mem []byte) (*Buffer, error) {
	if len(mem) == 0 {
		return nil, errors.New("rpc: register: the memory is empty; pass at least 1 byte")
	}
	b := new(Buffer)
	if err := b.mem.Adopt(mem); err != nil {
		return nil, fmt.Errorf("rpc: register: %w", err)
	}
	return b, nil
}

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
// Close unmaps the memory of [NewBuffer], and with it every slice of it, a [Call]'s ResultData included. Using such
// a slice afterwards crashes the program, or reads or corrupts whatever has been mapped there since,
// which may be another call's data.
func (b *Buffer) Bytes() []byte { return b.mem.Bytes() }

// Close deregisters the memory, and frees that of [NewBuffer]. It fails while any part is in use by a
// call, a lent reply, a placement, an export or an access, and if the Buffer is closed already. If it fails
// with [ErrBufferExposed], keep the memory of [Register] mapped and use it for nothing else.
func (b *Buffer) Close() error {
	if err := b.mem.Close(); err != nil {
		return fmt.Errorf("rpc: %w", err)
	}
	return nil
}
