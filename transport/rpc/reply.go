package rpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goxprt/xprt/codec"
	"github.com/goxprt/xprt/internal/link"
)

var errReplied = errors.New("rpc: the Reply was used after its handler returned")

// A Reply collects a handler's results, which are XDR: in all, a multiple of 4 bytes. Once one of
// its methods has failed, the call fails. It is not for concurrent use.
type Reply struct {
	result  *result // nil outside the handler
	peer    *peer
	link    *link.Link // whose domain is likely to send the reply
	chunked bool       // the caller offered a Write chunk, and it is unused
	blocks  []*block   // the arguments' and those from Alloc
	err     error
}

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

// Write appends p to the results. It implements [io.Writer].
func (r *Reply) Write(p []byte) (int, error) {
	if err := r.grow(len(p), 0); err != nil {
		return 0, err
	}
	r.result.stream = append(r.result.stream, p...)
	return len(p), nil
}

// Alloc returns n bytes that the device can reach, for the handler to fill and pass, whole or in
// part, to [Reply.WriteData]. They are zeros, or left from earlier calls of the same client.
func (r *Reply) Alloc(n int) ([]byte, error) {
	switch {
	case r.result == nil:
		return nil, errReplied
	case n < 0:
		return nil, r.refuse(fmt.Errorf("invalid size %d for Reply.Alloc", n))
	case n > r.peer.srv.cfg.MaxPayload:
		return nil, r.refuse(tooLarge("results", int64(n), r.peer.srv.cfg.MaxPayload))
	}
	b, err := r.block(n)
	if err != nil {
		return nil, err
	}
	r.blocks = append(r.blocks, b)
	return b.mem[:n:n], nil
}

// WriteData appends p to the results as an opaque<>: its length word, itself and its padding. The
// first such opaque is the bulk result, which goes straight to the caller's [Call].Into. It is not
// copied if it is part of what Alloc returned or of large arguments; leave it unchanged then.
func (r *Reply) WriteData(p []byte) error {
	if !r.chunked {
		if err := r.grow(4+len(p)+codec.Pad(len(p)), 0); err != nil {
			return err
		}
		r.result.stream = codec.AppendOpaque(r.result.stream, p)
		return nil
	}
	if err := r.grow(4, len(p)); err != nil {
		return err
	}
	res := r.result
	if r.chunked, res.stream = false, binary.BigEndian.AppendUint32(res.stream, uint32(len(p))); len(p) == 0 {
		return nil
	}
	if i := slices.IndexFunc(r.blocks, func(b *block) bool { return b.holds(p) }); i >= 0 {
		res.data, res.dataBlock = p, r.blocks[i]
		return nil
	}
	b, err := r.block(len(p))
	if err == nil {
		r.blocks = append(r.blocks, b)
		res.data, res.dataBlock = b.mem[:copy(b.mem, p)], b
	}
	return err
}

// grow makes room for n more bytes in the stream, if they and data more are within the limit.
func (r *Reply) grow(n, data int) error {
	res := r.result
	switch {
	case res == nil:
		return errReplied
	case r.err != nil:
		return r.err
	}
	cfg, need := r.peer.srv.cfg, len(res.stream)+n
	if size := int64(need) - codec.ReplyHeaderSize + int64(len(res.data)+data); size > int64(cfg.MaxPayload)+payloadSlack {
		return r.refuse(tooLarge("results", size, cfg.MaxPayload))
	}
	if need <= cap(res.stream) || need <= cfg.Inline {
		return nil
	}
	b, err := r.block(max(need, min(2*len(res.stream), cfg.MaxPayload+headroom)))
	if err != nil {
		return err
	}
	if res.streamBlock == nil {
		res.heap = res.stream
	}
	res.stream = append(b.mem[:0], res.stream...)
	res.streamBlock.release()
	res.streamBlock = b
	return nil
}

func (r *Reply) block(n int) (*block, error) {
	a := holdArena(r.link, serverSide)
	if a != nil {
		defer a.dom.Release()
	}
	b, err := a.get(n, r.peer.session.Serial())
	if err != nil {
		return nil, r.refuse(err)
	}
	return b, nil
}

func (r *Reply) refuse(err error) error {
	if r.err == nil {
		r.err = err
	}
	return err
}

// end frees the blocks that the result does not need. Until then the Reply owns the data's too.
func (r *Reply) end() {
	for _, b := range r.blocks {
		if r.result == nil || b != r.result.dataBlock {
			b.release()
		}
	}
	clear(r.blocks)
	*r = Reply{blocks: r.blocks[:0]}
}
