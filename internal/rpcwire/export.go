package rpcwire

import (
	"errors"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
)

// An Export is memory that a [Service] lets its peer reach.
type Export struct {
	Handle codec.Handle
	Mem    []byte
	Buffer *region.Buffer // that holds Mem
	Users  sync.WaitGroup // the keys, and copies in progress; added to only while the export is listed

	Keys []Key // guarded by the engine's mutex
}

// A Key opens an [Export] on one wire.
type Key interface {
	// RecallLocked starts to revoke the key, which then leaves Keys and Users within a bounded time. It
	// may release the lock meanwhile.
	RecallLocked()
}

// Results of an [Access] that has not been made.
var (
	ErrWireEnded = errors.New("the link failed")
	ErrNoKey     = errors.New("the export can be reached only by calls")
)

// An Access is reads or writes of exports that a [CallWire] makes in one go.
type Access struct {
	Write bool
	Parts []Part
	Bytes int // of all parts

	Posted bool // set by the wire: some of it may have left
}

// A Part is one range of an [Access]. It is not empty.
type Part struct {
	Handle codec.Handle
	Offset int64
	Data   []byte
	Buffer *region.Buffer // that holds Data, or nil
	Range  int            // the index of the caller's range that it is from
}

// A DeniedError is the server's answer to one part of an [Access].
type DeniedError struct {
	Range  int
	Status codec.ExportStatus
}

// Error implements error.
func (*DeniedError) Error() string { return "the server denied the access" }
