package soft

import "sync"

const (
	batchFrames  = 128
	batchBuffers = 64
	batchScratch = 32 << 10
	batchBytes   = 1 << 20 // bounds the time for which a write holds its locks
	copyBelow    = 512     // smaller payloads are cheaper to copy than to give a buffer of their own
)

// A vector is the argument of one gathering write.
type vector struct {
	bufs [][]byte
	sys  sysVector // room to build the system call's iovecs without allocating
}

type batchFrame struct {
	kind frameKind
	size int // bytes of it left to write
}

// A batch gathers frames for one write. Headers and small payloads are copied into its scratch space.
// Larger payloads stay where they are, and the batch holds their mkeys.
type batch struct {
	vec     vector
	frames  []batchFrame
	keys    []*mkey
	scratch []byte // may be reallocated as it grows; vec then still points into the old array
	sealed  int    // bytes of scratch that are in vec
	size    int
}

var batches = sync.Pool{New: func() any {
	return &batch{
		vec:    vector{bufs: make([][]byte, 0, batchBuffers)},
		frames: make([]batchFrame, 0, batchFrames),
		keys:   make([]*mkey, 0, batchBuffers),
	}
}}

// getBatch prefers the CQ's own spare, which unlike the pool survives garbage collection.
func (c *cq) getBatch() *batch {
	if b := c.batch.Swap(nil); b != nil {
		return b
	}
	return batches.Get().(*batch)
}

func (c *cq) putBatch(b *batch) {
	clear(b.vec.bufs)
	b.vec.bufs, b.frames, b.scratch, b.sealed, b.size = b.vec.bufs[:0], b.frames[:0], b.scratch[:0], 0, 0
	if !c.batch.CompareAndSwap(nil, b) {
		batches.Put(b)
	}
}

func (b *batch) full() bool {
	return len(b.frames) == batchFrames || len(b.vec.bufs)+3 > batchBuffers ||
		len(b.scratch)+paddedHeader+copyBelow > batchScratch || b.size >= batchBytes
}

// add appends a frame without its first skip bytes, which were written earlier. The batch releases mk.
func (b *batch) add(h *header, payload []byte, mk *mkey, skip int) {
	start, headerSize := len(b.scratch), h.size()
	size := headerSize + len(payload) - skip
	b.frames = append(b.frames, batchFrame{h.kind, size})
	if skip < headerSize {
		b.scratch = h.append(b.scratch)
		if skip > 0 {
			b.scratch = append(b.scratch[:start], b.scratch[start+skip:]...)
		}
	} else {
		payload = payload[skip-headerSize:]
	}
	if len(payload) < copyBelow {
		b.scratch = append(b.scratch, payload...)
		b.size += size
		mk.release()
		return
	}
	b.seal()
	later := max(len(payload)-batchBytes, 0) // what is left for a later batch; this one is then full
	b.vec.bufs = append(b.vec.bufs, payload[:len(payload)-later])
	b.keys = append(b.keys, mk)
	b.size += size - later
}

// seal adds the rest of the scratch space to the vector, and returns the vector.
func (b *batch) seal() *vector {
	if b.sealed < len(b.scratch) {
		b.vec.bufs = append(b.vec.bufs, b.scratch[b.sealed:])
		b.sealed = len(b.scratch)
	}
	return &b.vec
}

func (b *batch) release() {
	for i, mk := range b.keys {
		mk.release()
		b.keys[i] = nil
	}
	b.keys = b.keys[:0]
}
