package rpc

import (
	"sync"

	"github.com/goxprt/xprt/codec"
)

// A result is what a call came to: an RPC reply, or a fault. It does not change once its handler has
// returned, and is shared by the slot that keeps it and the exchanges that send it.
type result struct {
	fault       codec.Fault
	stream      []byte // the reply without data, or the text of a fault; in streamBlock, or else in heap
	heap        []byte
	streamBlock *block
	data        []byte // for the Write chunk
	dataBlock   *block

	// Guarded by the peer's mu.
	refs    int
	charged int64  // to the reply cache
	rank    uint64 // the lowest is evicted first
}

var results = sync.Pool{New: func() any { return new(result) }}

func newResult() *result {
	r := results.Get().(*result)
	r.stream, r.refs = r.heap[:0], 1
	return r
}

// empty drops what was written.
func (r *result) empty() {
	if r.streamBlock == nil {
		r.heap = r.stream
	}
	r.streamBlock.release()
	r.dataBlock.release()
	r.stream, r.streamBlock, r.data, r.dataBlock = r.heap[:0], nil, nil, nil
}

func (r *result) fail(fault codec.Fault, text string) {
	r.empty()
	r.fault, r.stream = fault, appendText(r.stream, text)
}

func (r *result) unrefLocked() {
	if r.refs--; r.refs == 0 {
		r.empty()
		r.fault = 0
		results.Put(r)
	}
}

// size returns the memory that keeping r holds on to.
func (r *result) size() int64 {
	if r.streamBlock == nil {
		r.heap = r.stream
	}
	n := cap(r.heap)
	for _, b := range [...]*block{r.streamBlock, r.dataBlock} {
		if b != nil {
			n += len(b.mem)
		}
	}
	return int64(max(n, 1))
}
