package rpc

import (
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/region"
	"github.com/goxprt/xprt/internal/rpcwire"
)

// A result is what a call came to: an RPC reply, or a fault. It does not change once its handler has
// returned, and is shared by the slot that keeps it and the answers that send it.
type result struct {
	rpcwire.Reply
	heap   []byte        // for a Stream that needs no block
	budget *memoryBudget // that its blocks are charged to
	lent   lending       // of Data, if that is the service's own

	// Guarded by the peer's mu.
	refs    int
	charged int64  // to the reply cache
	rank    uint64 // the lowest is evicted first
}

// A lending is the service's own memory in a result. The zero lending is none.
type lending struct {
	buffer *region.Buffer
	done   func()
}

func (l *lending) end() {
	l.buffer.Done()
	if l.done != nil {
		go l.done()
	}
	*l = lending{}
}

var results = sync.Pool{New: func() any { return new(result) }}

func newResult() *result {
	r := results.Get().(*result)
	r.Stream, r.refs = r.heap[:0], 1
	return r
}

// empty drops what was written.
func (r *result) empty() {
	if r.StreamBlock == nil {
		r.heap = r.Stream
	}
	r.StreamBlock.Release()
	r.DataBlock.Release()
	r.lent.end()
	r.Stream, r.StreamBlock, r.Data, r.DataBlock = r.heap[:0], nil, nil, nil
}

func (r *result) fail(fault codec.Fault, text string) {
	r.empty()
	r.Fault, r.Stream = fault, rpcwire.AppendText(r.Stream, text)
}

func (r *result) unrefLocked() {
	r.refs--
	if r.refs == 0 {
		charged := r.blockBytes()
		r.empty()
		r.budget.charge(-charged)
		r.Fault, r.budget = 0, nil
		results.Put(r)
	}
}

// size returns the memory that keeping r holds on to.
func (r *result) size() int64 {
	if r.StreamBlock == nil {
		r.heap = r.Stream
	}
	return max(int64(cap(r.heap))+r.blockBytes(), 1)
}

func (r *result) blockBytes() int64 { return r.StreamBlock.Size() + r.DataBlock.Size() }
