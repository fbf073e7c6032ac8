package main

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/goxprt/xprt/transport/rpc"
)

const blockSize = 256 << 10

// A sum is a block's SHA-256 checksum. The cache finds blocks by it, so a cached block is never stale.
type sum = [sha256.Size]byte

func proc(n uint32) rpc.Proc { return rpc.Proc{Program: 0x20000b10, Version: 1, Procedure: n} }

// These are the procedures. All but the last are the server's.
var (
	procList   = proc(1) // takes a name; returns the names of the files at or below it, each ended by a NUL
	procSums   = proc(2) // takes a file's name; returns the sum of each of its blocks
	procOpen   = proc(3) // takes a blockRef; returns the block's size in 4 bytes, and a handle to read it by
	procFetch  = proc(4) // takes a blockRef; returns the block as bulk data
	procBegin  = proc(5) // starts an upload, and discards any unfinished one
	procAppend = proc(6) // takes the upload's next block as Data
	procCommit = proc(7) // takes the sum of the whole upload, and the name to store it under

	procEvicted = proc(8) // a callback to the client; takes the sum of a block whose export is about to close
)

// A blockRef says which block is wanted, and where to find it if it is not cached.
type blockRef struct {
	sum   sum
	index uint32
	name  string
}

func (r blockRef) encode() []byte {
	return append(binary.BigEndian.AppendUint32(r.sum[:], r.index), r.name...)
}

func decodeBlockRef(b []byte) (blockRef, error) {
	if len(b) < sha256.Size+4 {
		return blockRef{}, rpc.ErrGarbageArgs
	}
	return blockRef{sum(b), binary.BigEndian.Uint32(b[sha256.Size:]), string(b[sha256.Size+4:])}, nil
}
