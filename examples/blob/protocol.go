package main

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/goxprt/xprt/transport/rpc"
)

const blockSize = 256 << 10

// A sum names a block by its content, so a cached block is never stale.
type sum = [sha256.Size]byte

func proc(n uint32) rpc.Proc { return rpc.Proc{Program: 0x20000b10, Version: 1, Procedure: n} }

var (
	procList   = proc(1) // takes a name, and returns those of the files at or below it, each ended by a NUL
	procSums   = proc(2) // takes a name, and returns the sum of each of the file's blocks
	procOpen   = proc(3) // takes a ref, and returns the block's size as a word, and the handle of an export of it
	procFetch  = proc(4) // takes a ref, and returns the block as bulk data
	procBegin  = proc(5) // starts an upload, in place of any unfinished one
	procAppend = proc(6) // takes the upload's next block as Data
	procCommit = proc(7) // takes the sum of the whole upload, and its name

	procEvicted = proc(8) // the client's: takes the sum of a block whose export is about to close
)

// A ref says which block is wanted, and where to find it if it is not cached.
type ref struct {
	sum   sum
	index uint32
	name  string
}

func (r ref) encode() []byte {
	return append(binary.BigEndian.AppendUint32(r.sum[:], r.index), r.name...)
}

func decodeRef(b []byte) (ref, error) {
	if len(b) < sha256.Size+4 {
		return ref{}, rpc.ErrGarbageArgs
	}
	return ref{sum(b), binary.BigEndian.Uint32(b[sha256.Size:]), string(b[sha256.Size+4:])}, nil
}
